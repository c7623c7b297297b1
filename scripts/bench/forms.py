"""Times two chains beyond the reference workload: text to speech, and a heavy pair."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import baselines
import click
import torch
import workloads
from timing import DEVICE, check, hardware, timed
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stepline import Pipeline, Stage
from stepline.runtime.inputs import query_key
from stepline.workers.models.load import load_model
from stepline.workers.models.rng import Rng, stage_keys

SPEECH_MODELS = Path(__file__).parents[2] / "configs" / "speech" / "models.py"
SLOTS = 64


def eager_speech(decoder: Any, vocoder: Any, texts: list[str], speakers: Tensor) -> list[Tensor]:
    """The batched loop, on batches sorted by length, with the pipeline's random draws."""
    queries, outputs = [decoder.encode(text) for text in texts], {}
    for batch in baselines.batches(queries, SLOTS, by_length=True):
        xs = pad_sequence([queries[i] for i in batch], batch_first=True).to(DEVICE)
        lengths = torch.tensor([len(queries[i]) for i in batch])
        keys = stage_keys(torch.tensor([query_key(0, i) for i in batch], device=DEVICE), 1)
        with torch.device(DEVICE):
            frame, state = decoder.prefill(xs, lengths.to(DEVICE), decoder.initial_state(len(batch), speakers[batch]))
            voice, levels = vocoder.initial_state(len(batch)), []
            for position in range(int(lengths.max()) * decoder.frames_per_byte):
                samples, voice, _ = vocoder.step(frame, voice, Rng(keys, torch.full_like(keys, position)))
                levels.append(samples)
                frame, state = decoder.step(frame["mel"], state)
        padded = torch.stack(levels, 1).cpu()
        frames = (lengths * decoder.frames_per_byte).tolist()
        outputs.update({i: padded[row, 1 : frames[row]].flatten() for row, i in enumerate(batch)})
    return [vocoder.decode(outputs[i]) for i in range(len(texts))]


def speech(small: bool) -> None:
    sizes = [{"width": 64, "text_width": 32}, {"width": 32, "samples_per_frame": 8}] if small else [{}, {}]
    decoding = {"takes": "int64", "context": {"speaker": "float32[256]"}, "generate": {"max_steps": 999, "feed": "mel"}}
    stages = [
        Stage(f"{SPEECH_MODELS}:Decoder", args=sizes[0], slots=SLOTS, **decoding),
        Stage(f"{SPEECH_MODELS}:Vocoder", args=sizes[1], slots=SLOTS),
    ]
    decoder, vocoder = (load_model(stage.settings, 0).to(DEVICE) for stage in stages)
    texts = ["".join(chr(97 + token % 26) for token in query.tolist()) for query in workloads.token_queries(192, 4, 16)]
    speakers = torch.randn(len(texts), 256, generator=torch.Generator().manual_seed(0))
    eager_speech(decoder, vocoder, ["a"] * SLOTS, speakers.to(DEVICE))
    with Pipeline(stages) as pipe:
        eager_seconds, expected = timed(lambda: eager_speech(decoder, vocoder, texts, speakers.to(DEVICE)))

        def run() -> list[Any]:
            futures = [pipe.submit(text, id=i, speaker=speakers[i]) for i, text in enumerate(texts)]
            return [future.result() for future in futures]

        seconds, outputs = timed(run)
        report = pipe.report()
    # A draw near a boundary can fall either way, and then its next few samples differ too.
    equal = sum(a == b for got, want in zip(outputs, expected, strict=True) for a, b in zip(got, want, strict=True))
    samples = sum(map(len, expected))
    if equal < 0.99 * samples:
        raise click.ClickException(f"speech: only {equal / samples:.1%} of the samples equal the eager loop's")
    print(
        f"speech, {len(texts)} texts, {samples:,} samples, {equal / samples:.2%} equal: eager {eager_seconds:.2f} s, "
        f"stepline {seconds:.2f} s, {eager_seconds / seconds:.1f}x; start-up {report.startup_seconds:.1f} s; "
        f"occupancy {[f'{stage.occupancy:.0%}' for stage in report.stages]}"
    )


def heavy(small: bool) -> None:
    """N and M are each model's own time in CUDA graphs, so that only the overlap is left to gain."""
    width, layers, length = (64, 2, 50) if small else (1024, 12, 3500)
    models = workloads.chain((layers, layers), width, "custom")
    alone = [model.to(DEVICE, torch.bfloat16) for model in workloads.chain((layers,), width, "custom")]
    both = [copy.deepcopy(model).to(DEVICE, torch.bfloat16) for model in models]

    def baseline(chain: Sequence[Any], queries: list[Tensor]) -> Callable[[], list[Tensor]]:
        if DEVICE == "cpu":
            return lambda: baselines.eager(chain, queries, len(queries))
        return baselines.Graphed(chain, queries, len(queries)).prepare()

    stages = [Stage(m, dtype="bfloat16", slots=SLOTS, takes=None if i else "int64") for i, m in enumerate(models)]
    with Pipeline(stages) as pipe:
        for count in (1, SLOTS):
            queries = workloads.token_queries(count, length, length)
            one, _ = timed(baseline(alone, queries))
            series, expected = timed(baseline(both, queries))
            seconds, outputs = timed(lambda queries=queries: list(pipe.map(queries)))
            check("heavy", outputs, expected, "bfloat16")
            print(
                f"heavy pair, {count} at once, {length} steps: N + M {series:.2f} s, max(N, M) {one:.2f} s, "
                f"stepline {seconds:.2f} s, {series / seconds:.2f}x N + M; {count * length / seconds:,.0f} steps/s"
            )


CASES = {"speech": speech, "heavy": heavy}


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--small", is_flag=True, help="Sizes that a CPU can run, to try the script.")
def main(cases: Sequence[str], small: bool) -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    print(hardware())
    for case in cases or CASES:
        CASES[case](small)


if __name__ == "__main__":
    main()
