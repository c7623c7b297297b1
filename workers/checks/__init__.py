"""Finding out what a model does, and refusing one that would run wrongly."""
