# A transformer writes each date out in words, and its characters stream into the demo's model of capitals.
input: demo/dates.jsonl
output: demo/results_of_dates.jsonl
stages:
  - name: writer
    model: demo/dates.py:Writer
    weights: demo/writer.safetensors
    generate: {max_steps: 70, stop: 10}  # 10 is a newline
  - name: capitals
    model: demo/dates.py:FlushingCapitals
    weights: demo/capitals.safetensors
