input: in.jsonl
stages:
  - {model: "model.py:Scale", args: {tables: tables}, takes: int64, device: cpu, slots: 1, chunk: 1}
