"""Translation with random weights, from text to text: stepline beside generate() and CTranslate2, in tokens a second.

Sentences have about 25 tokens, and a translation is within a quarter of its source's length. generate() gets batches
sorted by that length. CTranslate2 drops finished rows, so each translation gets the mean length of its batch. It
runs several batches at once, and its text is merely split at spaces.
"""

import gc
import random
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import click
import torch
import transformers
from encoder_models import (
    DTYPE,
    WORDS,
    best_rate,
    check_tokens,
    compare,
    converted,
    in_batches,
    save_translator,
    tokens_of,
    word,
)
from timing import DEVICE, hardware, timed

from stepline import Pipeline, Stage

LONGEST, CHECKED = 128, 6


def make_queries(count: int) -> list[tuple[str, int]]:
    draw = random.Random(0)
    lengths = [min(100, 3 + int(draw.lognormvariate(2.9, 0.6))) for _ in range(count)]
    return [(" ".join(map(word, draw.choices(WORDS, k=n))), round(n * draw.uniform(0.75, 1.25))) for n in lengths]


@click.command(help=__doc__)
@click.option("--shape", type=click.Choice(["marian", "nllb"]), default="marian")
@click.option("--beams", default=1)
@click.option("--count", default=16384)
@click.option("--peers", default="generate,ctranslate2")
@click.option("--batch", "sizes", type=int, multiple=True, help="The peers' batch sizes to try.")
@click.option("--workers", default=2, help="The batches that CTranslate2 runs at once.")
@click.option("--replicas", default=1, help="stepline's worker processes.")
@click.option("--small", is_flag=True, help="A tiny model, to try the script on a CPU.")
def main(
    shape: str, beams: int, count: int, peers: str, sizes: Sequence[int], workers: int, replicas: int, small: bool
) -> None:
    click.echo(f"{hardware()}; {shape}, {beams} beams, {count} sentences, {DTYPE}")
    queries, sizes = make_queries(count), sizes or ([4, 16] if small else [2048 // beams, 4096 // beams])
    asked = [steps for _, steps in queries]

    def check(name: str, texts: dict[int, str], lengths: list[int] = asked) -> float:
        if [len(texts[i].split()) for i in range(count)] != lengths:
            raise click.ClickException(f"{name}: the outputs have other lengths than were asked for")
        for i in range(0, count, max(1, count // CHECKED)):
            source, start = tokenizer(queries[i][0], return_tensors="pt").input_ids, model.config.decoder_start_token_id
            check_tokens(name, model, source, [start], tokens_of(texts[i]), beams)
        return sum(lengths)

    def generate(size: int, most: int = count) -> dict[int, str]:
        texts, ids = {}, tokenizer([text for text, _ in queries[:most]]).input_ids
        for batch in in_batches(sorted(range(most), key=lambda i: len(ids[i])), size):
            given = tokenizer.pad({"input_ids": [ids[i] for i in batch]}, return_tensors="pt").to(DEVICE)
            rows = model.generate(**given, max_new_tokens=max(queries[i][1] for i in batch), num_beams=beams).tolist()
            cut = [row[1 : 1 + queries[i][1]] for i, row in zip(batch, rows, strict=True)]
            texts |= zip(batch, tokenizer.backend_tokenizer.decode_batch(cut), strict=True)
        return texts

    with tempfile.TemporaryDirectory() as temporary:
        model = save_translator(folder := Path(temporary, shape), shape, small)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        keys = {"beams": beams, "max_steps": LONGEST}
        with Pipeline([Stage(f"hf:{folder}", device=DEVICE, replicas=replicas, generate=keys)]) as pipe:

            def run(most: int) -> dict[int, str]:
                records = pipe.run({"input": text, "max_steps": steps} for text, steps in queries[:most])
                return {each["id"]: each["output"] for each in records}

            def submit(most: int) -> dict[int, str]:
                futures = [pipe.submit(text, max_steps=steps) for text, steps in queries[:most]]
                return {i: future.result() for i, future in enumerate(futures)}

            run(min(count, 256))
            gc.freeze()
            rates = {}
            for way in (submit, run):
                seconds, texts = timed(partial(way, count))
                rates[way] = check("stepline", texts) / seconds
        click.echo(f"stepline: {(ours := rates[run]):,.0f} through run, and {rates[submit]:,.0f} through submit")

        if "generate" in peers:
            torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan anew for every length.
            generate(4, most=4)
            compare(
                "generate()", ours, best_rate("generate()", sizes, generate, lambda got: check("generate()", got)), 2
            )
        if "ctranslate2" in peers and (arguments := converted(folder)):
            import ctranslate2

            threads = {"inter_threads": workers, "intra_threads": max(1, torch.get_num_threads() // workers)}
            peer = ctranslate2.Translator(**arguments, **threads)
            options = {"beam_size": beams, "min_decoding_length": 0, "asynchronous": True}

            def translate(size: int, most: int = count) -> tuple[dict[int, str], list[int]]:
                futures, lengths = {}, [0] * most
                for batch in in_batches(sorted(range(most), key=asked.__getitem__, reverse=True), size):
                    given, steps = (
                        [[*queries[i][0].split(), "</s>"] for i in batch],
                        round(fmean(asked[i] for i in batch)),
                    )
                    futures |= zip(
                        batch, peer.translate_batch(given, max_decoding_length=steps, **options), strict=True
                    )
                    for i in batch:
                        lengths[i] = steps
                return {i: " ".join(future.result().hypotheses[0]) for i, future in futures.items()}, lengths

            translate(4, most=min(count, 16))
            compare(
                "CTranslate2",
                ours,
                best_rate("CTranslate2", sizes, translate, lambda got: check("CTranslate2", *got)),
                2,
            )


if __name__ == "__main__":
    main()
