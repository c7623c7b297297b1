"""Draws the figures of scripts/bench/matrix.py as a bar chart."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import click
from matrix_rows import BEST_CUDNN, ROWS

from stepline.tools.profile.export import COLOURS, FAINT, INK, Canvas

WIDTH, LEFT, PLOT, MARGIN = 960, 290, 590, 24
BAR, PITCH = 20, 26

# Each group's heading, its baseline, and how its rows' names start.
GROUPS = [
    ("Against CUDA graphs in series, at the same batch size", "series", ("reference", "variety")),
    ("With no settings, against graphs in series at their best batch size", "series", ("large",)),
    ("Without feedback, against cuDNN at its fastest", BEST_CUDNN, ("cudnn",)),
]


class Bar(NamedTuple):
    title: str
    speedup: float


def draw(figures: dict[str, Any]) -> str:
    # The variety rows stand as their mean, which has the group's own name.
    names = [*(row.name for row in ROWS if not row.name.startswith("variety")), "variety"]
    rows = {name: figures["rows"][name] for name in names if name in figures["rows"]}
    groups = {
        heading: [
            Bar(row["title"], row["speedups"][baseline])
            for start in starts
            for name, row in rows.items()
            if name.startswith(start)
        ]
        for heading, baseline, starts in GROUPS
    }
    if not any(groups.values()):
        raise click.ClickException("these figures have none of the chart's rows")
    unit = PLOT / max(1, *(bar.speedup for bars in groups.values() for bar in bars))
    canvas, y = Canvas(), 36.0
    canvas.text(MARGIN, y, "stepline's speed, where PyTorch's is 1", font_weight="bold", font_size="16")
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
