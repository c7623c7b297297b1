# Each documented key and choice, in each documented spelling.
input: in.csv
output: out.parquet
fields: {id: name, input: text}
seed: 7
placement: streams
mps: off
tf32: true
stages:
  - &first
    model: models.py:Model
    name: first
    args: {rate: 1e-3, word: no, day: 2024-01-02, nothing: ~}
    weights: first.pt:model_state
    takes: {token: int64, frame: "float32[80]"}
    device: cuda:1
    dtype: float64
    slots: 65536
    chunk: 1024
    replicas: 64
    fuse: off
    context: {speaker: "float32[256]"}
    max_input: 500
    timeout: 2.5
  - {<<: *first, name: merged, takes: ~, dtype: float16, slots: auto, chunk: auto, fuse: auto}
  - {model: package.module:factory, state: [h, c], dtype: bfloat16, device: GPU-8a1f0c52-77aa-4bd1-9d3e-0123456789ab}
  - {model: models.py:function, per: step, dtype: float32, device: cpu}
  - {model: models.py:function, per: query}
  - {model: models.py:Model, generate: {max_steps: 200, stop: 3, feed: mel}}
  - model: hf:some/model
    args: {revision: main, generation_config: {repetition_penalty: 1.0, no_repeat_ngram_size: null}}
    generate: {max_steps: 9, stop: [1, 2], temperature: 0, top_k: 5, top_p: 0.5}
    prompt: 'Answer as {"mood": ...}: {input}'
    chat: true
  - {model: hf:other/model, generate: {stop: []}, keep: last}
