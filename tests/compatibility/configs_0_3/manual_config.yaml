input: queries.jsonl
output: results.jsonl
stages:
  - model: models.py:Encoder
    weights: encoder.safetensors
  - model: models.py:Decoder
    args: {width: 512}
    dtype: bfloat16
