"""Numbers that are written as text, as in a cell of a table."""

import json
from typing import Any


def parse_numbers(text: str) -> Any:
    """Reads JSON, or numbers between spaces or commas. Raises ValueError with a message for the user."""
    bare = not text.lstrip().startswith(("[", "{"))
    if bare and "," in text and any(len(part.split()) > 1 for part in text.split(",")):
        raise ValueError(f"{text[:40]!r} has both spaces and commas between numbers; write decimals with a point")
    if bare and "," in text and not all(part.strip() for part in text.split(",")[:-1]):
        raise ValueError(f"{text[:40]!r} lacks a number before a comma")
    try:
        if not bare:
            return json.loads(text)
        return [int(word) if word.lstrip("+-").isdigit() else float(word) for word in text.replace(",", " ").split()]
    except (ValueError, RecursionError):
        raise ValueError(
            f"{text[:40]!r} is not numbers, and the first stage has no encode method to read text"
        ) from None
