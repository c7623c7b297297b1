"""Train the transformer, replace its weights, and score it on dates that it has not seen: `python train.py`.

It takes about a minute of one core, and needs no data. The weights that come with it get all 2,000 dates right.
"""

import random
from datetime import date
from pathlib import Path

import torch
from dates import POSITIONS, YEARS, Writer
from safetensors.torch import save_file
from torch import Tensor, nn

from stepline import KV

UPDATES, ROWS, SCORED = 2000, 32, 2000
HOLD_OUT_EVERY = 10
PROMPT = len("1987-03-21")

UNITS = ["", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
UNITS += ["thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"]
TENS = ["", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
ORDINALS = {"one": "first", "two": "second", "three": "third", "five": "fifth", "eight": "eighth", "nine": "ninth"}
ORDINALS |= {"twelve": "twelfth", "twenty": "twentieth", "thirty": "thirtieth"}


def cardinal(number: int) -> str:
    return UNITS[number] if number < 20 else f"{TENS[number // 10]}-{UNITS[number % 10]}".rstrip("-")


def in_words(day: date) -> str:
    tens, dash, last = cardinal(day.day).rpartition("-")
    century, rest = divmod(day.year, 100)
    year = "hundred" if rest == 0 else f"oh {cardinal(rest)}" if rest < 10 else cardinal(rest)
    return f"the {tens}{dash}{ORDINALS.get(last, f'{last}th')} of {day:%B}, {cardinal(century)} {year}.\n".lower()


def as_rows(days: list[date]) -> Tensor:
    """`[rows, T]`: each date and then its words, padded with zeros."""
    rows = [torch.tensor([*map(ord, f"{day}{in_words(day)}")]) for day in days]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


class WholeRows:
    """A `kv` for all steps of `rows` sequences at once, laid end to end, so that training runs the model's own code."""

    def __init__(self, rows: int, steps: int) -> None:
        self._rows, self.position = rows, torch.arange(steps).repeat(rows)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (each.unflatten(0, (self._rows, -1)).transpose(1, 2) for each in (q, k, v))
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(0, 1)


def train(model: Writer, days: list[date]) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    for update in range(1, UPDATES + 1):
        rows = as_rows(random.choices(days, k=ROWS))
        scores = model.scores(rows[:, :-1].flatten(), WholeRows(ROWS, rows.shape[1] - 1)).unflatten(0, (ROWS, -1))
        loss = nn.functional.cross_entropy(scores[:, PROMPT - 1 :].mT, rows[:, PROMPT:], ignore_index=0)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 1e-2 * min(update / 100, 1 - update / UPDATES)
        optimizer.step()
        if update % 200 == 0:
            print(f"update {update}: loss {loss:.4f}", flush=True)


@torch.no_grad()
def count_right(model: Writer, days: list[date]) -> int:
    """How many dates the plain loop writes without a mistake."""
    wanted, kv = as_rows(days), KV(len(days))
    written = list(wanted[:, :PROMPT].T)
    for t in range(min(wanted.shape[1] - 1, POSITIONS)):
        char = model.step(written[t], kv)
        kv.advance()
        written += [char] * (t >= PROMPT - 1)
    return int(((torch.stack(written, 1) == wanted) | (wanted == 0)).all(1).sum())


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    numbers = range(date(YEARS[0], 1, 1).toordinal(), date(YEARS[-1], 12, 31).toordinal() + 1)
    days = [date.fromordinal(number) for number in numbers if number % HOLD_OUT_EVERY]
    held_out = [date.fromordinal(number) for number in numbers if not number % HOLD_OUT_EVERY]
    train(model := Writer(), days)
    save_file(model.half().state_dict(), Path(__file__).with_name("writer.safetensors"))
    print(f"{count_right(model.float(), random.sample(held_out, SCORED)):,} of {SCORED:,} held-out dates are right")


if __name__ == "__main__":
    main()
