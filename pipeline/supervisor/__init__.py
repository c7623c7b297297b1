"""Placing, starting, watching and stopping the workers."""
