input: queries.jsonl
output: results.jsonl
stages:
  - {model: models.py:Encoder, weights: encoder.safetensors}
  - {model: models.py:Tagger, weights: tagger.pt, dtype: bfloat16}
