# The demo in two processes that share one GPU.
input: demo/queries.jsonl
output: demo/results-one-gpu.jsonl
stages:
  - name: repair
    model: demo/models.py:Repair
    weights: demo/repair.safetensors
    takes: int64
    device: cuda:0
  - name: capitals
    model: demo/models.py:Capitals
    weights: demo/capitals.safetensors
    device: cuda:0
