"""Encoder-decoders, batched continuously.

`stage.py` loads one. `scheduler.py` chooses its batches, and `runner.py` launches them: the encoder of `network.py` on
queries that join, and then steps of its decoder, whose tokens `search.py` chooses under the `options.py` of the stage.
"""
