"""Train the demo's two models, and score them on held-out text beside doing nothing.

    python scripts/demo/train.py                    # train both, then score
    python scripts/demo/train.py capitals           # train one
    python scripts/demo/train.py --score-only       # score the weights in configs/demo

corpus.py says how to get the text. Training runs for 32 minutes by the clock, so its result depends on the machine. The
shipped weights saw 58M (repair) and 31M (capitals) characters on one AMD EPYC core with bfloat16 instructions.

They get these shares of words exactly right, in 478 held-out paragraphs. Those come from the same books and speeches,
so most of their names are familiar. Mistyped text has a mistake at 5% of its letters: four in five a wrong key, and the
rest a swap. The demo's queries are such sentences.

    model     input                 left unchanged  with the model
    repair    mistyped              80.7%           97.1%
    repair    clean                 100%            99.7%
    capitals  clean, lower case     89.7%           98.7%
    both      mistyped, lower case  72.3%           96.0%
"""

import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click
import torch
from corpus import paragraphs
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

DEMO = Path(__file__).resolve().parents[2] / "configs" / "demo"
sys.path.insert(0, str(DEMO))

from models import BEHIND, DELAY, PAD, WINDOW, Capitals, Editor, Repair, lower, within  # noqa: E402

MODELS = {"repair": Repair, "capitals": Capitals}
MINUTES = {"repair": 25.0, "capitals": 7.0}
ROWS, STEPS = 96, 64
HOLD_OUT_EVERY = 50
MAX_TRAINING_RATE, SCORING_RATE = 0.14, 0.05
KEYBOARD = ("qwertyuiop", "asdfghjkl", "zxcvbnm")

# What a model reads, what it should write, and the choice that gets it there; each [rows, T].
Lesson = tuple[Tensor, Tensor, Tensor]


def slip_odds() -> Tensor:
    """[26, 26]: how likely a finger aimed at one letter is to hit another. Mostly it is a neighbouring key."""
    places = {key: (row, column + row / 2) for row, keys in enumerate(KEYBOARD) for column, key in enumerate(keys)}
    points = torch.tensor([places[key] for key in sorted(places)])
    return torch.where(torch.cdist(points, points) < 1.2, 1.0, 0.02).fill_diagonal_(0)


SLIP_ODDS = slip_odds()


def mistype(text: Tensor, rate: Tensor | float) -> Tensor:
    """Make a mistake at about `rate` of the letters of `[rows, T]`: four in five a wrong key, the rest a swap."""
    is_letter = within(text, "a", "z")
    draw = torch.rand(text.shape)
    slips = is_letter & (draw < 0.8 * rate)
    swaps = is_letter & is_letter.roll(-1, 1) & (draw > 1 - 0.2 * rate)
    swaps &= ~swaps.roll(1, 1)
    swaps[:, -1] = False
    typed = text.clone()
    typed[slips] = torch.multinomial(SLIP_ODDS[text[slips] - ord("a")], 1)[:, 0] + ord("a")
    return torch.where(swaps, typed.roll(-1, 1), torch.where(swaps.roll(1, 1), typed.roll(1, 1), typed))


def repair_lesson(text: Tensor) -> Lesson:
    meant = lower(text)
    return mistype(meant, MAX_TRAINING_RATE * torch.rand(len(text), 1)), meant, meant - ord("a")


def capitals_lesson(text: Tensor) -> Lesson:
    typed = mistype(lower(text), 0.005)  # Repair leaves a few mistakes.
    return typed, typed, within(text, "A", "Z").long()


LESSONS = {"repair": repair_lesson, "capitals": capitals_lesson}


def vary(paragraph: str) -> str:
    """Add what users type and the corpus lacks: characters beyond ASCII, and no full stop at the end."""
    if random.random() < 0.2:
        paragraph = paragraph.replace("--", "\N{EM DASH}").replace("'", "\N{RIGHT SINGLE QUOTATION MARK}")
        paragraph = paragraph.replace('"', "\N{RIGHT DOUBLE QUOTATION MARK}")
    if random.random() < 0.1:
        paragraph = "".join("é" if char in "aeiou" and random.random() < 0.02 else char for char in paragraph)
    return paragraph.rstrip(".") if random.random() < 0.2 else paragraph


def loss_on(model: Editor, lstm: nn.LSTM, lesson: Lesson) -> Tensor:
    """`Editor.step` over whole rows at once, with the right answer fed back in place of the model's own."""
    typed, meant, choices = lesson
    seen = model.look(typed.unfold(1, WINDOW, 1), meant[:, BEHIND - 1 : -DELAY - 1])  # [rows, STEPS, width]
    editable = within(typed[:, BEHIND:-DELAY], "a", "z")
    scores = model.head(torch.cat([seen, lstm(seen)[0]], -1))
    return nn.functional.cross_entropy(scores[editable], choices[:, BEHIND:-DELAY][editable])


def train(model: Editor, lesson: Callable[[Tensor], Lesson], texts: list[str], minutes: float) -> None:
    stream = torch.tensor([*map(ord, (chr(PAD) * WINDOW).join(map(vary, texts)))])
    spans = stream.unfold(0, STEPS + WINDOW - 1, 1)
    # nn.LSTM runs whole sequences much faster than a loop over the cell, and here shares its parameters.
    lstm = nn.LSTM(model.cell.input_size, model.cell.hidden_size, batch_first=True)
    for name, parameter in model.cell.named_parameters():
        setattr(lstm, f"{name}_l0", parameter)
    hidden = [model.mix[1].weight, model.cell.weight_ih, model.cell.weight_hh, model.head[0].weight]
    others = [parameter for parameter in model.parameters() if all(parameter is not matrix for matrix in hidden)]
    optimizers = [
        torch.optim.Muon(hidden, weight_decay=0.05, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, weight_decay=0.01),
    ]

    start, updates = time.monotonic(), 0
    while (progress := (time.monotonic() - start) / (60 * minutes)) < 1:
        updates += 1
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_on(model, lstm, lesson(spans[torch.randint(len(spans), (ROWS,))]))
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 4e-3 * min(updates / 50, 1 - progress)
            optimizer.step()
        if updates % 200 == 0:
            print(f"{progress:4.0%}  {updates * ROWS * STEPS / 1e6:5.1f}M characters  loss {loss:.4f}", flush=True)


@torch.no_grad()
def run(model: Editor, text: Tensor) -> Tensor:
    """The plain loop over `[rows, T]`, with the delay taken out."""
    state, edited = model.initial_state(len(text)), []
    for char in nn.functional.pad(text, (0, DELAY), value=PAD).T:
        output, state = model.step(char, state)
        edited.append(output)
    return torch.stack(edited[DELAY:], 1)


def words_right(written: Tensor, meant: Tensor) -> float:
    word_numbers = ((meant == ord(" ")) | (meant == PAD)).flatten().cumsum(0)
    words = word_numbers[meant.flatten() > ord(" ")].unique()
    return 1 - len(word_numbers[(written != meant).flatten()].unique()) / len(words)


def score(texts: list[str]) -> None:
    torch.manual_seed(0)
    repair, capitals = (load(name) for name in MODELS)
    rows = [torch.tensor([*map(ord, text), PAD]) for text in texts]
    meant = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)
    plain = lower(meant)
    typed = mistype(plain, SCORING_RATE)
    repaired = run(repair, typed)
    print(f"Words exactly right in {len(texts)} held-out paragraphs\n{'':24}{'unchanged':>10}{'model':>10}")
    for task, given, written, wanted in [
        ("repair, mistyped text", typed, repaired, plain),
        ("repair, clean text", plain, run(repair, plain), plain),
        ("capitals, clean text", plain, run(capitals, plain), meant),
        ("both, mistyped text", typed, run(capitals, repaired), meant),
    ]:
        print(f"{task:24}{words_right(given, wanted):10.1%}{words_right(written, wanted):10.1%}")


def load(name: str) -> Editor:
    model = MODELS[name]()
    model.load_state_dict(load_file(DEMO / f"{name}.safetensors"))
    return model


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--score-only", is_flag=True, help="Train nothing.")
def main(names: tuple[str, ...], score_only: bool) -> None:
    texts = paragraphs()
    held_out = texts[::HOLD_OUT_EVERY]
    del texts[::HOLD_OUT_EVERY]
    for name in () if score_only else names or MODELS:
        print(f"Training {name} for {MINUTES[name]:g} minutes", flush=True)
        random.seed(0)
        torch.manual_seed(0)
        model = MODELS[name]()
        train(model, LESSONS[name], texts, MINUTES[name])
        save_file(model.half().state_dict(), DEMO / f"{name}.safetensors")
    score(held_out)


if __name__ == "__main__":
    main()
