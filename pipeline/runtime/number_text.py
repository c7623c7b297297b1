"""Reads numbers that are written as text, as in a cell of a table.

A comma or a space may separate numbers, but spreadsheets also write them inside one number, as in `1,5` or `1 234.5`.
Text that may be meant either way is refused, since reading it as two steps would give a wrong result in silence.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any


def _pattern(*forms: str) -> re.Pattern[str]:
    return re.compile(rf"\s*+[+-]?(?:{'|'.join(forms)})\s*")


def _thousands(mark: str) -> str:
    return rf"[1-9]\d{{0,2}}(?:{mark}\d{{3}}){{1,5}}"


_DECIMALS = r"\d++,\d++(?:[eE][+-]?\d+)?"
_NUMBER = r"[-+.\deE]++"

DECIMAL_COMMA = _pattern(_DECIMALS)
# These are hardly ever meant as a list: 1,234.25, 1,23,456.5, 1.234,5, and 1 234 with a no-break or thin space.
_ONE_NUMBER = _pattern(
    r"[1-9]\d{0,2}(?:,\d{2,3}){0,4},\d{3}\.\d+",
    _thousands(r"\.") + r",\d+",
    _thousands("[\xa0\u2009\u202f]") + r"(?:\.\d+)?",
)
# These depend on the rest of their column: 1,5, 1,234,567, 1 234.5 and 12 000.
_LIKELY_ONE_NUMBER = _pattern(_DECIMALS, _thousands(","), _thousands(" ") + r"\.\d+", "(?=.{1,20} 0)" + _thousands(" "))
# These are doubted only beside the forms above: 1.234 and 1 234.
_MAYBE_THOUSANDS = _pattern(_thousands("[. ]"))
_LIST = _pattern(rf"{_NUMBER}(?:\s*+,\s*+{_NUMBER})++\s*+,?", rf"{_NUMBER}(?:\s++{_NUMBER})++")
_PRINTED = re.compile(rf"\s*+(?:(?:array|tensor)?\([\[\s]*+{_NUMBER}|\[[\[\s]*+{_NUMBER}\s++{_NUMBER})")


class AmbiguousNumber(str):
    """A file's cell that could be one number or several. `parse_numbers` refuses it, and `encode` gets it as a `str`.

    A file is read before it is known whether the first stage takes text or numbers, so its reader only marks the cell.
    """


class NumberColumn:
    """Decides from a sample of a column what the commas and spaces in its numbers mean."""

    def __init__(self, read_sample: Callable[[], Iterable[str]]) -> None:
        self._read_sample = read_sample  # It is not called until some cell needs it.

    def is_ambiguous(self, cell: str) -> bool:
        """`4,5` is two numbers in a column that also has `1,2,3`. In a column without lists, it may be 4.5."""
        if _LIKELY_ONE_NUMBER.fullmatch(cell):
            return ("," if "," in cell else " ") not in self._marks[1]
        return bool(_MAYBE_THOUSANDS.fullmatch(cell) and self._marks[0] - self._marks[1])

    @cached_property
    def _marks(self) -> tuple[set[str], set[str]]:
        """Which of the comma and the space the sample has inside numbers, and which between them."""
        inside, between = set(), set()
        for cell in self._read_sample():
            if _LIKELY_ONE_NUMBER.fullmatch(cell) or _ONE_NUMBER.fullmatch(cell):
                inside.add("," if "," in cell else " ")
            elif _LIST.fullmatch(cell) and not _MAYBE_THOUSANDS.fullmatch(cell):
                between.add("," if "," in cell else " ")
        return inside, between


def parse_numbers(text: str) -> Any:
    """Reads JSON, or numbers between spaces or commas. Raises ValueError with a message for the user."""
    if isinstance(text, AmbiguousNumber) or _ONE_NUMBER.fullmatch(text):
        raise ValueError(
            f"{text[:40]!r} could be a number with a decimal comma or thousands separator; "
            "write one number as 1234.5, and several as [1, 234.5]"
        )
    bare = not text.lstrip().startswith(("[", "{"))
    if bare and "," in text and any(len(part.split()) > 1 for part in text.split(",")):
        raise ValueError(f"{text[:40]!r} has both spaces and commas between numbers; write decimals with a point")
    if bare and "," in text and not all(part.strip() for part in text.split(",")[:-1]):
        raise ValueError(f"{text[:40]!r} lacks a number before a comma")
    if _PRINTED.match(text):
        raise ValueError(
            f"{text[:40]!r} is a printed array or tuple, which may lack digits; write JSON, as in [1, 2.5]"
        )
    try:
        if not bare:
            return json.loads(text)
        return [int(word) if word.lstrip("+-").isdigit() else float(word) for word in text.replace(",", " ").split()]
    except (ValueError, RecursionError):
        raise ValueError(
            f"{text[:40]!r} is not numbers, and the first stage has no encode method to read text"
        ) from None
