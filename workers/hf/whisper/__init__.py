"""Whisper on audio of any length. `codec.py` cuts it into windows, and each runs as a query of an encoder-decoder."""
