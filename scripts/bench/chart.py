"""Draws the README's chart from the performance page, so that the two cannot differ.

A table row with a gain in bold becomes a bar, under its section's heading.
"""

import math
import re
from pathlib import Path
from typing import NamedTuple

import click

from stepline.tools.profile.export import COLOURS, FAINT, INK, Canvas

DOCS = Path(__file__).parents[2] / "docs"
WIDTH, EVEN, DOUBLING, MARGIN = 960, 440, 62, 24
BAR, PITCH = 16, 21
USUAL_PEER = "compiled PyTorch"


class Bar(NamedTuple):
    title: str
    peer: str
    gain: str


def bars_of(page: str) -> dict[str, list[Bar]]:
    sections: dict[str, list[Bar]] = {}
    for section in page.replace("`", "").split("\n## ")[1:]:
        for table in re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE):
            header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
            for row in rows:
                if gain := re.search(r"\*\*([\d.]+)x\*\*", " ".join(row)):
                    peer = row[header.index("Peer")] if "Peer" in header else USUAL_PEER
                    sections.setdefault(section.partition("\n")[0], []).append(Bar(row[0], peer, gain[1]))
    return sections


def draw(page: str) -> str:
    canvas, y = Canvas(), 36.0
    canvas.text(MARGIN, y, "stepline's speed, where the best measured peer's is 1", font_weight="bold", font_size="16")
    canvas.text(WIDTH - MARGIN, y, "one GPU, logarithmic scale", "end", FAINT)
    for heading, bars in bars_of(page).items():
        canvas.text(MARGIN, y + 28, heading, font_weight="bold")
        y = draw_bars(canvas, bars, y + 36)
    return canvas.finish(WIDTH, y + MARGIN)


def draw_bars(canvas: Canvas, bars: list[Bar], top: float) -> float:
    """A gain goes to the right of the line, and a loss to the left."""
    y = top
    for title, peer, gain in bars:
        length = DOUBLING * math.log2(float(gain))
        canvas.text(MARGIN + 12, y + 12.5, title)
        canvas.box(EVEN + min(length, 0), y, abs(length), BAR, COLOURS[length < 0])
        canvas.text(EVEN + max(length, 0) + 8, y + 12.5, f"{gain}x", font_weight="bold")
        canvas.text(WIDTH - MARGIN, y + 12.5, peer, "end", FAINT)
        y += PITCH
    canvas.add("path", d=f"M{EVEN} {top - 4}V{y - 2}", stroke=INK)
    return y - 2


@click.command(help=__doc__)
def main() -> None:
    (DOCS / "benchmark.svg").write_text(draw((DOCS / "performance.md").read_text()))


if __name__ == "__main__":
    main()
