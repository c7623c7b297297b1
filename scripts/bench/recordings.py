"""A folder of recordings through Whisper and translation, from files to a file, in times real time.

The plain script cuts the audio every 30 s, and gives each model all its work in sorted batches. Loading is not timed.
By default the models have random weights, in the shapes of Whisper turbo and Marian. `--real` runs whisper-tiny into
t5-small on sentences that espeak-ng speaks, and adds CTranslate2 if it is installed.
"""

import json
import random
import re
import shutil
import sys
import tempfile
import wave
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import transformers
from encoder_models import (
    DTYPE,
    NO_FALLBACK,
    WHISPER_PROMPT,
    babble,
    best_rate,
    converted,
    in_batches,
    save_translator,
    save_whisper,
)
from timing import DEVICE, hardware, timed, verdict

from stepline import Pipeline, Stage

sys.path.append(str(Path(__file__).parents[1] / "stress"))
from speech import RATE, sentences, speak, word_error

WINDOW = 30 * RATE
Transcribe = Callable[[list[np.ndarray]], list[str]]
Translate = Callable[[list[str]], list[str]]


def record(folder: Path, count: int, real: bool) -> tuple[list[Path], list[str], float]:
    """The files, what is said in each, and their seconds in all."""
    draw, noise = random.Random(0), babble(300, 0)
    paths, truths, seconds = [folder / f"{number}.wav" for number in range(count)], [], 0.0
    for number, path in enumerate(paths):
        truths.append(" ".join(sentences(draw.randint(1, 16), number)))
        # Cut at pauses, stepline's windows are a little shorter. These lengths give both sides as many.
        samples = speak(truths[-1]) if real else noise[: draw.randint(1, 10) * WINDOW - 10 * RATE]
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
        seconds += len(samples) / RATE
    return paths, truths, seconds


def read(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)


def plain_script(paths: list[Path], transcribe: Transcribe, translate: Translate, size: int) -> list[dict[str, str]]:
    def each_file(groups: list[list[Any]], work: Callable[[Any], list[str]], size: int) -> list[str]:
        items = [item for group in groups for item in group]
        order, texts = sorted(range(len(items)), key=lambda i: len(items[i])), {}
        for batch in in_batches(order, size):
            texts |= zip(batch, work([items[i] for i in batch]), strict=True)
        results = (texts[i].strip() for i in range(len(items)))
        return [" ".join(next(results) for _ in group) for group in groups]

    with ThreadPoolExecutor(8) as threads:
        transcripts = each_file([list(in_batches(x, WINDOW)) for x in threads.map(read, paths)], transcribe, size)
    outputs = each_file([re.split(r"(?<=[.?!]) ", text) for text in transcripts], translate, 8 * size)
    return [{"transcript": first, "output": second} for first, second in zip(transcripts, outputs, strict=True)]


@click.command(help=__doc__)
@click.option("--count", default=128)
@click.option("--real", is_flag=True)
@click.option("--small", is_flag=True, help="Tiny random models, to try the script on a CPU.")
def main(count: int, real: bool, small: bool) -> None:
    click.echo(f"{hardware()}; {count} recordings, {DTYPE}, {torch.get_num_threads()} threads")
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    folder = Path(click.get_current_context().with_resource(tempfile.TemporaryDirectory()))
    paths, truths, audio = record(folder, count, real)
    names = folder / "whisper", folder / "translator"
    if real:
        from huggingface_hub import snapshot_download

        for name, target in zip(("openai/whisper-tiny", "google-t5/t5-small"), names, strict=True):
            shutil.copytree(
                snapshot_download(name, allow_patterns=["*.json", "model.safetensors", "*.txt", "*.model"]), target
            )
    else:
        save_whisper(names[0], "turbo", small, counts=True), save_translator(names[1], "marian", small)
    prompt, steps = ("translate English to German: {input}", (200, 100)) if real else ("{input}", (100, 24))

    def to_file(records: Any) -> list[dict[str, str]]:
        (folder / "results.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        return list(map(json.loads, (folder / "results.jsonl").read_text().splitlines()))

    shared = {"device": DEVICE, "dtype": str(DTYPE).removeprefix("torch.")}
    speech_keys = {"generate": {"language": "en", "max_steps": steps[0]}, "args": {} if real else NO_FALLBACK}
    stages = [
        Stage(f"hf:{names[0]}", name="transcript", **shared, **speech_keys),
        Stage(f"hf:{names[1]}", split="sentences", prompt=prompt, generate={"max_steps": steps[1]}, **shared),
    ]
    with Pipeline(stages, columns=["transcript"]) as pipe:
        list(pipe.run([{"input": str(paths[0])}]))
        seconds, ours = timed(lambda: to_file(pipe.run({"input": str(path)} for path in paths)))

    def check(name: str, records: list[dict[str, str]]) -> float:
        """Random models must say what stepline's did. Real ones must say what was spoken, and translate it."""
        transcripts, outputs = ([each[key] for each in records] for key in ("transcript", "output"))
        if real:
            error, ratio = word_error(" ".join(transcripts), " ".join(truths)), len(str(outputs)) / len(str(truths))
            click.echo(f"{name}: word error {error:.1%}")
        else:
            error = np.mean([text != each["transcript"] for text, each in zip(transcripts, ours, strict=True)])
            ratio = len(str(outputs).split()) / len(str([each["output"] for each in ours]).split())
        if not (error < 0.3 and 0.8 < ratio < 1.5):
            raise click.ClickException(f"{name}: the transcripts or the translations are wrong")
        return audio

    click.echo(f"stepline: {check('stepline', ours) / seconds:,.1f}, on {audio / 60:.1f} minutes")
    listener, writer = (transformers.AutoTokenizer.from_pretrained(name) for name in names)
    whisper = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(names[0], dtype=DTYPE).to(DEVICE)
    translator = transformers.AutoModelForSeq2SeqLM.from_pretrained(names[1], dtype=DTYPE).to(DEVICE)
    extractor = transformers.WhisperFeatureExtractor()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan anew for every length.

    def features(windows: list[np.ndarray]) -> torch.Tensor:
        padded = np.zeros((len(windows), WINDOW), np.float32)
        for row, window in zip(padded, windows, strict=True):
            row[: len(window)] = window
        # Its public call pads in Python, which takes several times as long.
        return torch.from_numpy(extractor._torch_extract_fbank_features(padded, DEVICE))

    def transcribe(windows: list[np.ndarray]) -> list[str]:
        start = torch.tensor([WHISPER_PROMPT] * len(windows), device=DEVICE)
        options = {"decoder_input_ids": start, "max_new_tokens": steps[0]}
        tokens = transformers.GenerationMixin.generate(whisper, features(windows).to(DEVICE, DTYPE), **options)
        return listener.batch_decode(tokens, skip_special_tokens=True)

    def translate(texts: list[str]) -> list[str]:
        given = writer([prompt.format(input=text) for text in texts], padding=True, return_tensors="pt").to(DEVICE)
        tokens = translator.generate(given.input_ids, attention_mask=given.attention_mask, max_new_tokens=steps[1])
        return writer.batch_decode(tokens, skip_special_tokens=True)

    def beside(name: str, transcribe: Transcribe, translate: Translate, target: float | None) -> None:
        plain_script(paths[:1], transcribe, translate, 4)
        sizes = [128, 256] if DEVICE == "cuda" else [8, 32]
        rate = best_rate(
            name,
            sizes,
            lambda size: to_file(plain_script(paths, transcribe, translate, size)),
            lambda records: check(name, records),
        )
        click.echo(f"stepline beside {name}: {verdict(audio / seconds / rate, target)}")

    beside("transformers", transcribe, translate, None if small else 2 if DEVICE == "cuda" else 1.5)
    if real and (first := converted(names[0])) and (second := converted(names[1])):
        import ctranslate2

        threads = {"intra_threads": torch.get_num_threads()}
        peers = ctranslate2.models.Whisper(**first, **threads), ctranslate2.Translator(**second, **threads)

        def transcribe_there(windows: list[np.ndarray]) -> list[str]:
            view = ctranslate2.StorageView.from_array(features(windows).numpy())
            results = peers[0].generate(view, [WHISPER_PROMPT] * len(windows), beam_size=1, max_length=2 * steps[0])
            return listener.batch_decode([each.sequences_ids[0] for each in results], skip_special_tokens=True)

        def translate_there(texts: list[str]) -> list[str]:
            given = [writer.convert_ids_to_tokens(writer.encode(prompt.format(input=text))) for text in texts]
            results = peers[1].translate_batch(given, beam_size=1, max_decoding_length=steps[1])
            return [writer.convert_tokens_to_string(each.hypotheses[0]) for each in results]

        beside("CTranslate2", transcribe_there, translate_there, None)


if __name__ == "__main__":
    main()
