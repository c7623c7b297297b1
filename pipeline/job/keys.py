"""A record's key: a hash of all that its result depends on. It finds a saved result again after the input has changed.

The first bytes stand for the record's content. The rest stand for its default id, which fixes its random draws.
"""

import hashlib
import os
import zlib
from collections.abc import Iterator
from itertools import islice, starmap
from typing import Any

import msgpack
import numpy as np

from stepline.formats import InputFiles, Record
from stepline.formats.inputs import Entry
from stepline.runtime.save import FileNames

CONTENT_BYTES, KEY_BYTES = 12, 16


class KeyedInput:
    """Parses the input's records, and gives each its key."""

    def __init__(self, source: InputFiles) -> None:
        self._source = source
        self._pack = msgpack.Packer(default=_exactly, strict_types=True, unicode_errors="surrogatepass").pack

    def parse(self, row: int, entry: Entry) -> Record:
        record = self._source.parse(row, entry)
        value = self._source.portable(record.input) if entry[0].is_audio else record.input
        own_id, default_id = ([record.id], "") if record.has_own_id else ([], record.id)
        try:
            content = hashlib.sha256(self._pack([own_id, value, record.fields, record.error])).digest()
        except (ValueError, RecursionError):  # It is nested too deeply, and so equals no other.
            content = os.urandom(CONTENT_BYTES)
        record.key = content[:CONTENT_BYTES] + zlib.crc32(ascii(default_id).encode()).to_bytes(4)
        return record

    def records(self, most: int | None) -> Iterator[Record]:
        return starmap(self.parse, enumerate(islice(self._source.entries(), most)))

    def shared_names(self, most: int | None) -> set[str]:
        """The names that `save` would give to the files of different records. Every shard finds the same ones."""
        names = FileNames()
        for record in self.records(most):
            if record.error is None:
                names.add(record.id, record.key)
        return names.shared()


def _exactly(value: Any) -> Any:
    """Stands for a value that msgpack has no type for. No input has a list that mixes bytes and text."""
    if isinstance(value, np.ndarray):
        content = value.tolist() if value.dtype.hasobject else value.tobytes()
        return [b"array", value.dtype.str, *value.shape, content]
    if isinstance(value, tuple):
        return list(value)
    return [b"other", type(value).__name__, ascii(value)]
