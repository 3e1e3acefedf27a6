"""HTTP in front of the engine: from text to tokens, and from events to text."""
