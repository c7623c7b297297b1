"""Draws the figures of scripts/bench/matrix.py as a bar chart, each against the fastest baseline of its row."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import click
from matrix_rows import BASELINES, ROWS

from stepline.tools.profile.export import COLOURS, FAINT, INK, Canvas

WIDTH, LEFT, PLOT, MARGIN = 960, 290, 590, 24
BAR, PITCH = 20, 26

# Each group's heading, and a pattern for its rows' names.
GROUPS = {
    "Your own models, with defaults, against PyTorch at its best batch size": r"own-(?!feedback|residual).*-defaults",
    "The same, where each output feeds back into the next step": r"own-(feedback|residual).*-defaults",
    "Stock LSTM cells, at the same batch size": r"reference-.*",
}


class Bar(NamedTuple):
    title: str
    speedup: float


def draw(figures: dict[str, Any]) -> str:
    rows = {row.name: figures["rows"][row.name] for row in ROWS if row.name in figures["rows"]}
    groups = {
        heading: [
            Bar(row["title"].removesuffix(", defaults"), min(row["speedups"].get(each, math.inf) for each in BASELINES))
            for name, row in rows.items()
            if re.fullmatch(pattern, name)
        ]
        for heading, pattern in GROUPS.items()
    }
    if not any(groups.values()):
        raise click.ClickException("these figures have none of the chart's rows")
    unit = PLOT / max(1, *(bar.speedup for bars in groups.values() for bar in bars))
    canvas, y = Canvas(), 36.0
    canvas.text(MARGIN, y, "stepline's speed, where PyTorch's best is 1", font_weight="bold", font_size="16")
    canvas.text(WIDTH - MARGIN, y, figures["hardware"], "end", FAINT)
    for heading, bars in groups.items():
        if bars:
            canvas.text(MARGIN, y + 34, heading, font_weight="bold")
            y = draw_bars(canvas, bars, y + 46, unit)
    canvas.text(LEFT + unit, y + 14, "PyTorch", "middle", FAINT)
    return canvas.finish(WIDTH, y + 14 + MARGIN)


def draw_bars(canvas: Canvas, bars: list[Bar], top: float, unit: float) -> float:
    y = top
    for title, speedup in bars:
        canvas.text(LEFT - 10, y + 14.5, title, "end")
        canvas.box(LEFT, y, speedup * unit, BAR, COLOURS[0])
        canvas.text(LEFT + max(speedup, 1) * unit + 8, y + 14.5, f"{speedup:.2f}x", font_weight="bold")
        y += PITCH
    canvas.add("path", d=f"M{LEFT + unit:.1f} {top - 4}V{y - 2}", stroke=INK, stroke_dasharray="3 3")
    return y - 2


@click.command(help=__doc__)
@click.argument("figures", type=click.File())
@click.argument("picture", type=Path)
def main(figures: Any, picture: Path) -> None:
    picture.write_text(draw(json.load(figures)))


if __name__ == "__main__":
    main()
