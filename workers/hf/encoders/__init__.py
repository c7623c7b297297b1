"""Classifiers and embedders: models that read a whole text, and give one value for it."""
