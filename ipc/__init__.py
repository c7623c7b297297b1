"""Moving rows between processes. Nothing here knows of models."""
