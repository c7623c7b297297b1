# One language model answers each question, and another judges the answer against the column `expected`.
# Both are small enough for a CPU, and both make mistakes. On a GPU, name larger ones.
input: questions.csv
output: results.jsonl
fields: {input: question}
columns: [answer]
stages:
  - name: answer
    model: hf:HuggingFaceTB/SmolLM2-135M-Instruct
    system: Answer in one sentence.
    dtype: float32 # Its own is bfloat16, which many CPUs run slowly.
    generate: {max_steps: 60, stop: "."}
  - name: judge
    model: hf:google/flan-t5-base
    prompt: '{answer}. Based on that text, is the answer to "{query}" {expected}? Answer yes or no.'
