# Whisper transcribes each recording, and T5 translates each sentence as soon as Whisper has heard it.
# Put your own recordings in talks/, of any length. The two that are there were spoken by espeak-ng.
# For other formats, such as .mp3 and .flac, write `input: talks/`. T5 also knows French and Romanian.
input: talks/*.wav
output: results.jsonl
columns: [transcript]
stages:
  - name: transcript
    model: hf:openai/whisper-small
  - name: german
    model: hf:google-t5/t5-small
    split: sentences
    prompt: "translate English to German: {input}"
