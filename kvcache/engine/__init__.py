"""Many requests on one model and one pool. Tokens go in, and events come out."""
