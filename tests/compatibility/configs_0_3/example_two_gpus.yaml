# The demo with a GPU for each stage.
input: demo/queries.jsonl
output: demo/results-two-gpus.jsonl
stages:
  - name: repair
    model: demo/models.py:Repair
    weights: demo/repair.safetensors
    takes: int64
    device: cuda:0
  - name: capitals
    model: demo/models.py:Capitals
    weights: demo/capitals.safetensors
    device: cuda:1
