"""One file for each protocol. Each reads a body into a Query, and writes Parts as its reply."""
