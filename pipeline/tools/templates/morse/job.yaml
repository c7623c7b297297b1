# Two stages, each in its own process: one reads Morse code, and the next restores capitals.
# Paths are relative to this file. Any key can be changed for one run: --set stages.0.slots=16
input: queries.jsonl # One query a line. Also .json .csv .tsv .txt .parquet .npz .safetensors
output: results.jsonl # One record for each query, in the same order. Also .parquet
stages:
  - name: morse
    model: models.py:Morse # A class or a factory, in a file or as package.module:name
    takes: int64 # The type of one input step, such as int64 or float32[80]
    # weights: morse.safetensors  # A trained model's weights; also .pt
    # device: cuda:0              # By default a GPU if there is one, and else the CPU
    # dtype: bfloat16             # By default the model's own
    # slots: 64                   # Queries in one batched step
  - name: capitals
    model: models.py:Capitals
    args: { sentence_ends: ".?!" } # Passed to the constructor
