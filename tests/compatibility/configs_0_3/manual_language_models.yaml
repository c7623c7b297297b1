stages:
  - model: hf:distilbert/distilgpt2
    generate: {max_steps: 40, temperature: 0.8, top_p: 0.95}
  - model: hf:HuggingFaceTB/SmolLM2-135M-Instruct
    prompt: "Summarise: {input}"
    chat: true
