# The demo, on the GPUs if there are any: one model mends typing mistakes, the next restores capitals.
input: demo/queries.jsonl
output: demo/results.jsonl
stages:
  - name: repair
    model: demo/models.py:Repair
    weights: demo/repair.safetensors
    takes: int64
    device: auto
  - name: capitals
    model: demo/models.py:Capitals
    weights: demo/capitals.safetensors
    device: auto
