# Two pretrained language models with different tokenizers; text travels between them.
# Needs the hf extra. The first run downloads about 620 MB from Hugging Face.
input: queries.jsonl
output: results.jsonl
stages:
  - name: continue
    model: hf:distilbert/distilgpt2
    generate: {max_steps: 16}
  - name: title
    model: hf:HuggingFaceTB/SmolLM2-135M-Instruct
    prompt: "Write a short title for this text: {input}"
    chat: true
    dtype: float32 # Its own is bfloat16, which many CPUs run slowly.
    generate: {max_steps: 32}
