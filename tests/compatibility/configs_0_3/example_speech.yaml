# Text to speech with small, untrained models: a generating decoder feeds a vocoder.
input: queries.jsonl
output: results.jsonl
stages:
  - name: decoder
    model: models.py:Decoder
    args: {width: 64, text_width: 32, speaker_width: 4, mels: 16, max_text: 64, frames_per_byte: 2}
    takes: int64
    max_input: 64 # The state has room for max_text bytes, and no more.
    context: {speaker: "float32[4]"}
    generate: {max_steps: 200, feed: mel}
  - name: vocoder
    model: models.py:Vocoder
    args: {width: 32, mels: 16, samples_per_frame: 16}
