"""Continuous batching: the loop that runs a stage."""
