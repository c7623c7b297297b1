"""Writes a stage's values to the files that its `save` names, such as `speech/{id}.wav`.

An id is data. Whatever it holds, it becomes one part of a path, and two records never get the same file.
"""

import hashlib
import io
import os
import re
import sqlite3
import struct
import threading
import unicodedata
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from stepline.errors import SetupError

_ID = "{id}"
# What some file system or shell gives a meaning to, and the two marks that are used here: % and ~.
_SPECIAL = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|%~\ud800-\udfff]|^[. ]|[. ]\Z')
_LONGEST_ID_BYTES = 150
_PCM, _FLOAT = 1, 3


class SaveError(ValueError):
    """A value does not fit the file's format. It fails its own record."""


class Saver:
    """The writer of one stage. Any thread may call it."""

    def __init__(self, template: str, folder: Path, sample_rate: int | None = None) -> None:
        """A relative `template` starts from `folder`. Raises SetupError if it cannot be used. Nothing is written."""
        try:
            check_template(template, sample_rate)
        except ValueError as error:
            raise SetupError(str(error)) from None
        self._template, self._folder, self._sample_rate = os.path.expanduser(template), folder, sample_rate  # noqa: PTH111
        root = folder / os.path.dirname(self._template.partition(_ID)[0])  # noqa: PTH120
        existing = next(each for each in (root, *root.parents) if os.path.lexists(each))
        if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
            raise SetupError(f"save: {existing} is not a folder that can be written to; choose another")
        self._names = FileNames()

    def write(self, value: Any, query_id: Any, is_shared: bool = False) -> str:
        """Write a file, whole or not at all, and return its path. Raises SaveError, or OSError if the disk fails.

        A name that another record has gets a suffix. This writer knows the names that it has used, and `is_shared`
        tells it of others: those of an earlier run, or of another shard.
        """
        data = _npy(value) if self._sample_rate is None else _wav(value, self._sample_rate)
        digest = hashlib.sha256(ascii(query_id).encode())
        digest.update(data)
        suffix = f"~{digest.hexdigest()[:16]}" if is_shared or self._names.add(query_id, digest.digest()) else ""
        path = self._template.replace(_ID, file_name(query_id) + suffix)
        _write_whole(self._folder / path, data)
        return path

    def remove(self, path: str) -> None:
        with suppress(OSError):
            (self._folder / path).unlink()


class FileNames:
    """Finds the records whose ids give one file name: `a` twice, `1` and `"1"`, or `a` and `A` on some file systems.

    The names lie in a temporary database, so that memory does not grow with their number.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE names (name PRIMARY KEY, first_owner, is_shared) WITHOUT ROWID")

    def add(self, query_id: Any, owner: bytes) -> bool:
        """Note that the record `owner` has this id, and return whether a different record has had its name."""
        with self._lock:
            return self._database.execute(
                "INSERT INTO names VALUES (?1, ?2, 0) "
                "ON CONFLICT (name) DO UPDATE SET is_shared = is_shared OR first_owner != ?2 RETURNING is_shared",
                (folded_name(query_id), owner),
            ).fetchone() == (1,)

    def shared(self) -> set[str]:
        """The folded names that different records have."""
        with self._lock:
            return {name for (name,) in self._database.execute("SELECT name FROM names WHERE is_shared")}


def check_template(template: str, sample_rate: int | None) -> None:
    """Raises ValueError with a message for the user."""
    ending = Path(template).suffix.lower()
    if template.count(_ID) != 1 or re.search(r"[{}\0]", template.replace(_ID, "")):
        raise ValueError(f"save needs {_ID} once and no other braces, as in speech/{_ID}.wav; got {template!r}")
    if ".." in template.partition(_ID)[2].split("/"):
        raise ValueError(f"save has .. after {_ID}, so all records would get one file; remove it")
    if ending not in (".wav", ".npy") or template.endswith("/"):
        raise ValueError(f"save must end in .wav or .npy; got {template!r}")
    if ending == ".wav" and not 0 < (sample_rate or 0) < 2**24:
        raise ValueError("a .wav file needs its rate; add sample_rate to the stage, such as sample_rate: 24000")
    if ending == ".npy" and sample_rate is not None:
        raise ValueError("a .npy file holds no rate; remove sample_rate, or save as .wav")


def file_name(query_id: Any) -> str:
    """The id as one part of a path. Special characters are escaped as in a URL, and a long id ends in its hash."""
    text = query_id if isinstance(query_id, str) else str(query_id)
    name = _SPECIAL.sub(lambda found: "%" + found[0].encode(errors="surrogatepass").hex("%").upper(), text) or "%"
    if len(data := name.encode()) <= _LONGEST_ID_BYTES:
        return name
    return f"{data[: _LONGEST_ID_BYTES - 17].decode(errors='ignore')}~{hashlib.sha256(data).hexdigest()[:16]}"


def folded_name(query_id: Any) -> str:
    """The id's file name, as a file system sees it that ignores letter case and the form of accents."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", file_name(query_id)).upper().casefold())


def _numbers(value: Any) -> np.ndarray:
    if isinstance(value, dict):
        raise SaveError(f"save takes one array, and the value is a mapping of {list(value)[:8]}; have decode pick one")
    try:
        array = np.asarray(value)
    except ValueError:
        raise SaveError("save takes one array, and the value's rows differ in length") from None
    if array.dtype == ml_dtypes.bfloat16:  # NumPy's format has no name for it.
        return array.astype(np.float32)
    if array.dtype.kind not in "biufc":
        raise SaveError(f"save takes an array of numbers, and the value is {value!r:.60}")
    return array


def _npy(value: Any) -> bytes:
    np.save(file := io.BytesIO(), _numbers(value))
    return file.getvalue()


def _wav(value: Any, rate: int) -> bytes:
    """One channel, with the steps end to end. It is 16-bit PCM, or float32 where that would clip a sample."""
    samples = _numbers(value).ravel()
    if samples.dtype == np.int16:
        kind, samples = _PCM, samples.astype("<i2")
    elif samples.dtype.kind != "f":
        raise SaveError(f"a .wav file takes floats from -1 to 1, or int16, and the value is {samples.dtype}")
    elif not np.isfinite(samples := samples.astype("<f4")).all():
        raise SaveError("the samples hold NaN or infinity, which no .wav file can play")
    elif np.abs(samples).max(initial=0) > 1:
        kind = _FLOAT
    else:
        kind, samples = _PCM, np.minimum(np.rint(samples * 2**15), 2**15 - 1).astype("<i2")
    size, width = samples.nbytes, samples.itemsize
    layout = struct.pack("<4sIHHIIHH", b"fmt ", 16, kind, 1, rate, rate * width, width, 8 * width)
    return b"RIFF%bWAVE%bdata%b%b" % (struct.pack("<I", 36 + size), layout, struct.pack("<I", size), samples.tobytes())


def _write_whole(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fdatasync(file.fileno())  # The journal is about to say that the file exists.
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
