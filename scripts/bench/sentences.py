"""One query of 40 sentences through two language models joined by `split`, beside each model's time alone."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import click
import transformers
from language import SHAPE, SMALL_SHAPE, save_model
from timing import fastest, hardware
from tokenizers import Tokenizer, models, pre_tokenizers

from stepline import Pipeline, Stage

TARGET = 1.25
PROMPT = "w0"


def save_writer(folder: Path, seed: int, shape: dict[str, int], words: int) -> None:
    """A model that mostly counts upwards, and whose every so many words end a sentence."""
    save_model(folder, seed, shape)
    names = {f"w{number}{'.' * (number % words == words - 1)}": number for number in range(shape["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(names, PROMPT))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def time_query(pipe: Pipeline, text: str, runs: int) -> tuple[float, str]:
    pipe.submit(text).result()
    return fastest(lambda: pipe.submit(text).result(), runs)


@click.command(help=__doc__)
@click.option("--sentences", default=40, show_default=True)
@click.option("--words", default=24, show_default=True, help="Tokens in a sentence, for each model.")
@click.option("--placement", type=click.Choice(["processes", "streams"]), default="processes", show_default=True)
@click.option("--small", is_flag=True, help="Tiny models, to try the script on a CPU.")
def main(sentences: int, words: int, placement: str, small: bool) -> None:
    transformers.logging.disable_progress_bar()
    runs, words = (1, 4) if small else (3, words)
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        for seed, name in enumerate(("first", "second")):
            save_writer(Path(root, name), seed, SMALL_SHAPE if small else SHAPE, words)
        keys = {"dtype": "bfloat16", "slots": 64, "max_input": 256, "compile": "auto" if small else "on"}
        writer = Stage(f"hf:{root}/first", generate={"max_steps": sentences * words - 1}, **keys)
        rewriter = Stage(f"hf:{root}/second", generate={"max_steps": words}, split="sentences", **keys)
        chains = [writer], [rewriter], [writer, rewriter]
        pipes = [stack.enter_context(closing(Pipeline(stages, placement=placement))) for stages in chains]
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda pipe: pipe.submit(PROMPT).result(), pipes))
        first, text = time_query(pipes[0], PROMPT, runs)
        second, expected = time_query(pipes[1], text, runs)  # It has all the sentences at once.
        both, output = time_query(pipes[2], PROMPT, runs)

    # Batches of other sizes round differently, which may change a word now and then.
    found, wanted = output.split(), expected.split()
    equal = sum(a == b for a, b in zip(found, wanted, strict=False)) / len(wanted)
    if len(found) != len(wanted) or equal < 0.9:
        raise click.ClickException(f"the output has {len(found)} words for {len(wanted)}, and {equal:.0%} are right")
    ratio = both / max(first, second)
    print(f"{hardware()}; {len(wanted) // words} sentences, {equal:.0%} of the words as from each model in turn")
    print(f"first alone {first * 1e3:.0f} ms, second alone {second * 1e3:.0f} ms, joined {both * 1e3:.0f} ms")
    print(f"{ratio:.2f}x the slower model's time, target at most {TARGET}x: {'met' if ratio <= TARGET else 'MISSED'}")


if __name__ == "__main__":
    main()
