"""`hf:` stages: Hugging Face checkpoints. `kinds.py` tells which kind of model one holds.

A causal model (`paged.py`) is a network that gives logits, and a sampler. `survey.py` finds out how the model attends,
and `network.py` runs transformers' modules with each token as a row of its own. At load, two queries of different ages
run together, and their logits must be those of the model's own forward. `fuse: off` leaves only the Triton kernels of
the paged cache.

`seq2seq/` has encoder-decoders, `whisper/` builds on it, and `encoders/` has classifiers and embedders.
"""
