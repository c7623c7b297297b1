"""Cuts a text into the parts that `split` runs one by one."""

import io
import re
from collections.abc import Callable, Iterator
from itertools import pairwise

from stepline.ipc.control import SplitText
from stepline.ipc.settings import Pickled
from stepline.workers.errors import ModelError
from stepline.workers.models import pickling
from stepline.workers.models.importing import imported

_CLOSERS = "\"'\u201d\u2019\u00bb)\\]*_\u300d\u300f\uff09"
# A sentence ends at a blank line, at a full-width stop, or at any other stop with white space after it.
_END = re.compile(
    rf"\n[^\S\n]*+\n|[\u3002\uff01\uff1f]++[{_CLOSERS}]*+"
    rf"|(?<![.!?\u2026])(?P<stop>[.!?\u2026\u0964\u061f]++)(?P<closers>[{_CLOSERS}]*+)(?=\s++(?P<next>\S))"
)
_NO_END = re.compile(
    r"(?:(?<![\w.'\u2019])(?:Mrs?|Ms|Dr|Prof|Sr|Jr|St|Mt|vs|cf|Fig|approx|[A-HJ-Z]|(?:[^\W\d_]\.)+[^\W\d_])"
    r"|^[ \t]*\d{1,3})\Z",
    re.MULTILINE,
)
"""What stands before a full stop that ends no sentence: a title, an initial, `e.g`, or the number of a list's item."""
_LONGEST_ABBREVIATION = 12


def sentences(text: str) -> list[str]:
    return [part for start, end in pairwise([0, *_sentence_ends(text), None]) if (part := text[start:end].strip())]


def lines(text: str) -> list[str]:
    return [part for line in text.splitlines() if (part := line.strip())]


def load_splitter(name: str | Pickled) -> Callable[[str], list[str]]:
    if isinstance(name, Pickled):
        with imported(None):
            return pickling.load(io.BytesIO(name.data))
    if ":" not in name:
        return {"sentences": sentences, "lines": lines}[name]
    source, _, function = name.rpartition(":")
    with imported(source) as module:
        if not callable(found := getattr(module, function, None)):
            raise ModelError(f"split names {function!r}, and {source} has no such function")
        return found


def split_text(splitter: Callable[[str], list[str]], text: str) -> SplitText:
    """The parts, with what lies around them."""
    parts, separators, end = splitter(text), [], 0
    if isinstance(parts, str):
        raise ModelError("the function should return a list of strings, and it gave one string")
    for part in (parts := list(parts)):
        if not isinstance(part, str) or (start := text.find(part, end)) < 0:
            raise ModelError(f"the function should return pieces of the text, in order, and it gave {part!r:.60}")
        separators.append(text[end:start])
        end = start + len(part)
    return SplitText(parts, [*separators, text[end:]])


def _sentence_ends(text: str) -> Iterator[int]:
    for found in _END.finditer(text):
        is_quoted_speech = found["closers"] and found["next"].islower()
        start = found.start()
        if not (
            is_quoted_speech
            or (found["stop"] == "." and _NO_END.search(text, max(0, start - _LONGEST_ABBREVIATION), start))
        ):
            yield found.end()
