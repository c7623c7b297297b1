"""Compares hf: stages with transformers on real weights in float32, while queries join and leave the batch.

    python scripts/stress/pretrained.py [CHECK ...] [--device cuda] [--minutes 10]

It downloads the models, and needs espeak-ng for speech. Each stage has fewer slots than there are queries, and each
reference runs one query alone. It exits with 1 if any check fails.
"""

import argparse
import random
import sys

import numpy as np
import torch
import transformers
from speech import RATE, sentences, speak, word_error

from stepline import Pipeline, Stage

WHISPER = "openai/whisper-tiny"


def through(name, device, inputs, limits=None, **keys):
    with Pipeline([Stage(f"hf:{name}", device=device, dtype="float32", **{"slots": 3} | keys)], tf32=False) as pipe:
        futures = [pipe.submit(each, **({"max_steps": limits[i]} if limits else {})) for i, each in enumerate(inputs)]
        return [future.result() for future in futures]


def report(title, found, expected, agree=lambda a, b: a == b):
    wrong = [(a, b) for a, b in zip(found, expected, strict=True) if not agree(a, b)]
    print(f"{title}: {len(found) - len(wrong)} of {len(found)} equal, such as {found[0]!r:.90}", flush=True)
    for ours, theirs in wrong:
        print(f"  stepline:     {ours!r:.400}\n  transformers: {theirs!r:.400}")
    return not wrong


def texts(count, most):
    draw = random.Random(0)
    return [" ".join(sentences(draw.randint(1, most), seed)) for seed in range(count)]


def generation(name, prompt, count, limits):
    def check(options):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).to(options.device)
        inputs, own, passed = texts(count, 4), [limits[i % len(limits)] for i in range(count)], True
        for beams in (1, 4):
            found = through(name, options.device, inputs, own, prompt=prompt, generate={"beams": beams})
            expected = []
            for text, limit in zip(inputs, own, strict=True):
                given = tokenizer(prompt.format(input=text), return_tensors="pt").to(options.device)
                tokens = model.generate(**given, num_beams=beams, max_new_tokens=limit)[0]
                expected.append(tokenizer.decode(tokens, skip_special_tokens=True))
            passed &= report(f"{name}, {beams} beams", found, expected)
        return passed

    return check


def classification(name, pairs):
    def check(options):
        inputs = list(zip(texts(40, 1), texts(40, 6)[::-1], strict=True)) if pairs else texts(40, 6)
        classify = transformers.pipeline("text-classification", name, device=options.device, dtype=torch.float32)
        expected = classify([{"text": a, "text_pair": b} for a, b in inputs] if pairs else inputs)
        found = through(name, options.device, inputs, slots=8)
        return report(
            name, found, expected, lambda a, b: a["label"] == b["label"] and abs(a["score"] - b["score"]) < 1e-5
        )

    return check


def embedding(options, name="sentence-transformers/all-MiniLM-L6-v2"):
    """As its model card spells it out."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    inputs = texts(40, 30)
    means = [
        model(**tokenizer(text, truncation=True, max_length=256, return_tensors="pt"))[0].mean(1) for text in inputs
    ]
    expected = torch.nn.functional.normalize(torch.cat(means)).numpy()
    return report(
        name, through(name, options.device, inputs, slots=8), expected, lambda a, b: np.allclose(a, b, atol=1e-5)
    )


def transcriber(device):
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32).to(device)

    def transcribe(samples, **options):
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
        given = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
        result = model.generate(**given.to(device), return_segments=True, **options)
        segments = [
            {
                "start": round(float(each["start"]), 2),
                "end": round(min(float(each["end"]), len(samples) / RATE), 2),
                "text": processor.decode(each["tokens"], skip_special_tokens=True).strip(),
            }
            for each in result["segments"][0]
        ]
        return processor.decode(result["sequences"][0], skip_special_tokens=True).strip(), segments

    return transcribe


def short_speech(options):
    transcribe, passed = transcriber(options.device), True
    clips = [*map(speak, texts(5, 5)), speak("Guten Morgen. Der Zug nach Berlin kommt heute sehr spät.", "de")]
    for keys in ({}, {"beams": 3}, {"task": "translate", "language": "de"}, {"timestamps": True}):
        own = clips[-1:] if "task" in keys else clips
        found = through(WHISPER, options.device, own, generate=keys)
        names = {"beams": "num_beams", "timestamps": "return_timestamps"}
        expected = [transcribe(clip, **{names.get(key, key): value for key, value in keys.items()}) for clip in own]
        if "timestamps" in keys:
            passed &= report("languages", [each["language"] for each in found], ["en"] * 5 + ["de"])
            passed &= report(f"{WHISPER}, {keys}", [(each["text"], each["segments"]) for each in found], expected)
        else:
            passed &= report(f"{WHISPER}, {keys}", found, [text for text, _ in expected])
    noise = np.random.default_rng(0).standard_normal(40 * RATE, np.float32)
    quiet = [0 * noise, noise / 1000, noise[: 5 * RATE] / 100, np.sin(np.arange(9 * RATE) / 50) / 100]
    return passed & report("silence, hiss and hum", through(WHISPER, options.device, quiet), [""] * len(quiet))


def long_speech(options):
    truth = " ".join(sentences(round(15.2 * options.minutes)))
    samples = speak(truth)
    theirs = word_error(transcriber(options.device)(samples, return_timestamps=True)[0], truth)
    (plain,), (timed,) = (
        through(WHISPER, options.device, [samples], slots="auto", generate=keys) for keys in ({}, {"timestamps": True})
    )
    ours = word_error(plain, truth), word_error(timed["text"], truth)
    print(
        f"Word error on {len(samples) / RATE / 60:.1f} minutes: stepline {ours[0]:.1%}, with timestamps {ours[1]:.1%}, "
        f"and transformers' long form {theirs:.1%}"
    )
    return max(ours) <= theirs + 0.01


CHECKS = {
    "t5": generation("google-t5/t5-small", "translate English to German: {input}", 8, [80, 9, 30]),
    "flan-t5": generation("google/flan-t5-small", "Translate to French: {input}", 8, [60, 9, 30]),
    "bart": generation("facebook/bart-large-cnn", "{input}", 4, [62, 8, 14, 11]),
    "sst2": classification("distilbert/distilbert-base-uncased-finetuned-sst-2-english", pairs=False),
    "cross-encoder": classification("cross-encoder/ms-marco-MiniLM-L6-v2", pairs=True),
    "minilm": embedding,
    "whisper": short_speech,
    "long-speech": long_speech,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)}; the default is all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--minutes", type=float, default=10, help="of long speech")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failed = [name for name in options.checks or CHECKS if not CHECKS[name](options)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
