"""`hf:` stages: Hugging Face causal language models, run over a cache with one row per query."""
