"""Public-domain English prose, from three of NLTK's corpora. To get the text:

    pip install nltk && python -m nltk.downloader gutenberg inaugural state_union

That fills ~/nltk_data; set NLTK_DATA to read another folder, such as lib/nltk_data of conda-forge's `nltk_data`.
Run as a script, this prints the paragraphs with blank lines between them.

It is 8.3 MB: Project Gutenberg's editions of Jane Austen, Sara Cone Bryant, Thornton Burgess, Lewis Carroll, G. K.
Chesterton, Maria Edgeworth and Herman Melville, and the inaugural and State of the Union addresses of US presidents,
which Kathleen Ahrens compiled from C-SPAN. See https://www.nltk.org/nltk_data/.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

NOVELISTS = ("austen", "bryant", "burgess", "carroll", "chesterton", "edgeworth", "melville")
# Files, and what ends a paragraph in them. The Gutenberg selection's verse, plays and Bible are left out.
SOURCES = {
    **{f"gutenberg/{name}-*.txt": r"\n\s*\n" for name in NOVELISTS},
    "inaugural/*.txt": r"\n",
    "state_union/*.txt": r"\n",
}


def paragraphs() -> list[str]:
    """Every distinct paragraph of prose, each one line of ASCII, always in the same order."""
    tidied = (" ".join(re.sub(r"_|\(Applause\.?\)", "", block).split()) for block in _blocks())
    return list(dict.fromkeys(filter(_is_prose, tidied)))


def _blocks() -> Iterator[str]:
    corpora = Path(os.environ.get("NLTK_DATA", "~/nltk_data")).expanduser() / "corpora"
    for pattern, paragraph_end in SOURCES.items():
        files = sorted(corpora.glob(pattern))
        if not files:
            raise FileNotFoundError(
                f"no {pattern} in {corpora}; run `python -m nltk.downloader gutenberg inaugural state_union`, "
                "or set NLTK_DATA to the folder that has them"
            )
        for file in files:
            yield from re.split(paragraph_end, file.read_text(encoding="latin-1"))


def _is_prose(text: str) -> bool:
    """Headings and lists end without punctuation, or are set in capitals."""
    is_plain = text.isascii() and text.isprintable()
    return is_plain and text.endswith(tuple(".?!\"'")) and sum(map(str.islower, text)) > len(text) / 2


if __name__ == "__main__":
    print("\n\n".join(paragraphs()))
