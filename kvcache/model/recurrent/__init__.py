"""Recurrent state that can be trimmed and checkpointed, with no knowledge of its arithmetic."""
