# A transformer writes each date out in words, and its characters stream into a second model, which adds capitals.
input: queries.jsonl
output: results.jsonl
stages:
  - name: writer
    model: dates.py:Writer
    weights: writer.safetensors # train.py makes these
    # Read the date, and then feed each character back until it writes a newline, which is 10.
    generate: {max_steps: 70, stop: 10}
  - name: capitals
    model: dates.py:Capitals
