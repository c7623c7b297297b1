"""A Whisper-shaped model on 30 s windows: stepline beside generate() and CTranslate2, in times real time.

stepline starts from samples on the host. The peers get their features on the device for free. A batch of generate()
runs to its longest window. CTranslate2 drops finished rows, so all of its windows get the mean length. Without beams,
stepline also runs alone with 100 tokens in every window.
"""

import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import click
import torch
import transformers
from encoder_models import (
    DTYPE,
    NO_FALLBACK,
    WHISPER_PROMPT,
    babble,
    best_rate,
    check_tokens,
    compare,
    converted,
    save_whisper,
    tokens_of,
)
from timing import DEVICE, hardware, timed

from stepline import Pipeline, Stage

SECONDS, RATE, CLIPS, CHECKED = 30, 16000, 8, 3
EVEN_TOKENS = 100


@click.command(help=__doc__)
@click.option("--shape", type=click.Choice(["large", "turbo"]), default="turbo")
@click.option("--beams", default=1)
@click.option("--tokens", type=(int, int), default=(20, 200), help="The fewest and the most in a window.")
@click.option("--windows", default=768)
@click.option("--peers", default="generate,ctranslate2")
@click.option("--batch", "sizes", type=int, multiple=True, help="The peers' batch sizes to try.")
@click.option("--small", is_flag=True, help="A tiny model, to try the script on a CPU.")
def main(
    shape: str, beams: int, tokens: tuple[int, int], windows: int, peers: str, sizes: Sequence[int], small: bool
) -> None:
    click.echo(f"{hardware()}; Whisper {shape}, {beams} beams, {tokens[0]} to {tokens[1]} tokens, {DTYPE}")
    draw = random.Random(0)
    clips = [babble(SECONDS, seed) for seed in range(CLIPS)]
    features = transformers.WhisperFeatureExtractor()(clips, sampling_rate=RATE, return_tensors="pt").input_features
    features, lengths = features.to(DEVICE, DTYPE), [draw.randint(*tokens) for _ in range(windows)]
    usual = [size * (2 if shape == "turbo" else 1) for size in ((128, 192) if beams == 1 else (24, 32))]
    sizes = sizes or ([2, 4] if small else usual)

    def check(name: str, outputs: list[list[int]], wanted: list[int]) -> float:
        if list(map(len, outputs)) != wanted[: len(outputs)]:
            raise click.ClickException(f"{name}: the outputs have other lengths than were asked for")
        for i in range(len(outputs))[-CHECKED:]:
            check_tokens(name, model, features[i % CLIPS, None], WHISPER_PROMPT, outputs[i], beams)
        return SECONDS * len(outputs)

    def batch(size: int) -> torch.Tensor:
        return features[torch.arange(size) % CLIPS]

    def generate(size: int, most: int | None = None) -> list[list[int]]:
        start, steps = torch.tensor([WHISPER_PROMPT] * size, device=DEVICE), most or max(lengths[:size])
        options = {"decoder_input_ids": start, "max_new_tokens": steps, "num_beams": beams}
        whole = transformers.GenerationMixin.generate(model, batch(size), **options)
        return [row[:count] for row, count in zip(whole[:, start.shape[1] :].tolist(), lengths, strict=False)]

    with tempfile.TemporaryDirectory() as temporary:
        model = save_whisper(folder := Path(temporary, "whisper"), shape, small)
        keys = {"beams": beams, "language": "en", "max_steps": tokens[1]}
        with Pipeline([Stage(f"hf:{folder}", device=DEVICE, generate=keys, args=NO_FALLBACK)]) as pipe:

            def run(steps: list[int]) -> list[str]:
                futures = [pipe.submit(clips[i % CLIPS], max_steps=count) for i, count in enumerate(steps)]
                return [future.result() for future in futures]

            def rate(steps: list[int]) -> float:
                seconds, texts = timed(lambda: run(steps))
                return check("stepline", list(map(tokens_of, texts)), steps) / seconds

            run(lengths[:8])
            click.echo(f"stepline: {(ours := rate(lengths)):,.0f}, with {pipe.report().stages[0].slots} slots")
            if beams == 1 and tokens[1] >= EVEN_TOKENS:
                click.echo(f"stepline at {EVEN_TOKENS} tokens a window: {rate([EVEN_TOKENS] * windows):,.0f}")

        if "generate" in peers:
            torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan anew for every length.
            generate(2, most=2)
            compare(
                "generate()",
                ours,
                best_rate("generate()", sizes, generate, lambda got: check("generate()", got, lengths)),
                2,
            )
        if "ctranslate2" in peers and (arguments := converted(folder)):
            import ctranslate2

            peer, mean = ctranslate2.models.Whisper(**arguments), round(fmean(lengths))
            options = {"beam_size": beams, "suppress_tokens": [], "suppress_blank": False}

            def translate(size: int, steps: int = mean) -> list[list[int]]:
                given = batch(size) if DEVICE == "cuda" else batch(size).numpy()
                view, prompts = ctranslate2.StorageView.from_array(given), [WHISPER_PROMPT] * size
                # It takes half of max_length for new tokens.
                return [each.sequences_ids[0] for each in peer.generate(view, prompts, max_length=2 * steps, **options)]

            translate(2, 8)
            theirs = best_rate(
                "CTranslate2", sizes, translate, lambda got: check("CTranslate2", got, [mean] * len(got))
            )
            compare("CTranslate2", ours, theirs, 2.5)


if __name__ == "__main__":
    main()
