# A streaming detector: most steps emit nothing, and `flush` closes the last segment.
input: queries.jsonl
output: results.jsonl
stages:
  - name: loudness
    model: models.py:Loudness
    takes: float32[4]
  - name: segments
    model: models.py:Segments
    args: {threshold: 0.1, patience: 3}
