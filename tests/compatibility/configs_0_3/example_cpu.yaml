# The demo on the CPU, whose cores the two stages divide.
input: demo/queries.jsonl
output: demo/results-cpu.jsonl
stages:
  - name: repair
    model: demo/models.py:Repair
    weights: demo/repair.safetensors
    takes: int64
    device: cpu
  - name: capitals
    model: demo/models.py:Capitals
    weights: demo/capitals.safetensors
    device: cpu
