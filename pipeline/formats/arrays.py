"""Reads `.npz` and `.safetensors` files, which hold either a row or a whole array for each query."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import safetensors
from numpy.lib import format as npy

from stepline.formats.columns import ID, INPUT, InputColumns, LazyRecord, RecordError
from stepline.formats.records import MAX_RECORD_BYTES, TOO_LARGE
from stepline.formats.results import table_id

_LENGTHS = "lengths"
_LIKE_LENGTHS = re.compile(r"(?i)(seq_|input_)?len(gth)?s?")
_DIRECTORY_ENTRY = b"PK\x01\x02"
_NAMES_CHECKED = 100
# What zipfile, and NumPy's reading of a header, raise on damaged bytes or on a password.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, TokenError, SyntaxError)


def read_npz(path: Path, columns: InputColumns) -> Iterator[LazyRecord]:
    with path.open("rb") as raw:
        try:
            yield from _records(_Npz(zipfile.ZipFile(raw)), columns)
        except _ZIP_ERRORS as error:
            raise RecordError(f"not a whole .npz file: {error}") from None


def read_safetensors(path: Path, columns: InputColumns) -> Iterator[LazyRecord]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield from _records(_Safetensors(file), columns)
    except safetensors.SafetensorError as error:
        raise RecordError(f"not a whole .safetensors file: {error}") from None


def _records(archive: "_Npz | _Safetensors", columns: InputColumns) -> Iterator[LazyRecord]:
    is_table = columns.find(tuple(archive.names)) or _LENGTHS in archive.names or columns.names[INPUT] != "input"
    if not is_table:
        for name in archive.names:
            load = partial(_parse_array, archive.whole, name)
            yield None, load, partial(_carried_of_array, load, columns)
        return
    names = {role: archive.names[place] for role, place in columns.require(archive.names).items()}
    if _LENGTHS not in archive.names:
        for name in filter(_LIKE_LENGTHS.fullmatch, archive.names):
            if name not in names.values() and archive.shape(name) == archive.shape(names[INPUT])[:1]:
                raise RecordError(f"{name} is not used; call it {_LENGTHS} to cut the rows' padding, or else remove it")
    shapes = {name: archive.shape(name) for name in archive.names if name in (*names.values(), _LENGTHS)}
    if () in shapes.values() or len({shape[0] for shape in shapes.values()}) > 1:
        found = ", ".join(f"{name} is {list(shape)}" for name, shape in shapes.items())
        raise RecordError(f"each array needs one row for each query, but {found}")
    lengths = archive.rows(_LENGTHS) if _LENGTHS in shapes else repeat(None)
    # An array with another number of rows, such as a vocabulary, is no column.
    count = shapes[names[INPUT]][:1]
    header = tuple(name for name in archive.names if columns.uses_names and archive.shape(name)[:1] == count)
    carried = {name: header[place] for name, place in columns.carried(header).items()}
    used = list({*names.values(), *carried.values()})
    for values in zip(*map(archive.rows, used), strict=True):
        row = dict(zip(used, values, strict=True))
        by_role = {role: row[name] for role, name in names.items()}
        yield None, partial(_parse_row, by_role, next(lengths)), partial(_carried_of_row, row, carried)


def _carried_of_row(row: dict[str, np.ndarray], carried: dict[str, str]) -> dict[str, Any]:
    return {name: table_id(row[source]) for name, source in carried.items()}


def _carried_of_array(load: Callable[[], dict[str, Any]], columns: InputColumns) -> dict[str, Any]:
    readable = {role: value for role, value in load().items() if not isinstance(value, RecordError)}
    return {name: table_id(value) for name, value in columns.pick_roles(readable).items()}


def _parse_array(load: Callable[[str], np.ndarray], name: str) -> dict[str, Any]:
    try:
        return {ID: name, INPUT: _plain(load(name))}
    except RecordError as error:
        return {ID: name, INPUT: error}
    except (ValueError, *_ZIP_ERRORS) as error:
        return {ID: name, INPUT: RecordError(f"the array is damaged: {str(error) or 'it ends early'}")}


def _parse_row(record: dict[str, Any], length: np.ndarray | None) -> dict[str, Any]:
    """Cuts the row's padding, if the file gives lengths."""
    if length is not None:
        steps = record[INPUT]
        fits = steps.ndim > 0 and length.ndim == 0 and length.dtype.kind in "iu" and 0 <= length <= len(steps)
        problem = f"{_LENGTHS} must be a whole number of steps within the input's {list(steps.shape)}"
        record[INPUT] = steps[:length] if fits else RecordError(problem)
    return {role: table_id(value) if role == ID else _plain(value) for role, value in record.items()}


def _plain(value: Any) -> Any:
    """Turns an array of no dimensions into a Python number or string."""
    return value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value


def _check_size(shape: tuple[int, ...], item_bytes: int) -> int:
    size = math.prod(shape) * item_bytes
    if size > MAX_RECORD_BYTES:
        raise RecordError(TOO_LARGE)
    return size


class _Npz:
    """An `.npz` file, read a row at a time. `numpy.load` would read each array whole, however large it is."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        self.names = [name.removesuffix(".npy") for name in file.namelist() if name.endswith(".npy")]
        if file.namelist() and not self.names:
            raise RecordError("the archive holds no NumPy arrays; write it with numpy.savez")
        self._check_directory()

    def _check_directory(self) -> None:
        """A zip file's list of members has no checksum, and damage to it would drop arrays in silence."""
        members = self._file.infolist()
        if any(_DIRECTORY_ENTRY in member.comment for member in members) or (not members and self._file.start_dir):
            raise zipfile.BadZipFile("its list of arrays is damaged")
        # Opening a member compares its name with the list's. Where each array is a query, that happens anyway.
        for member in members[:_NAMES_CHECKED] + [each for each in members if not each.filename.endswith(".npy")]:
            self._file.open(member).close()

    def shape(self, name: str) -> tuple[int, ...]:
        with self._file.open(f"{name}.npy") as member:
            return self._header(member, name)[0]

    def whole(self, name: str) -> np.ndarray:
        with self._file.open(f"{name}.npy") as member:
            shape, is_fortran, dtype = self._header(member, name)
            data = member.read(_check_size(shape, dtype.itemsize))
            return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")

    def rows(self, name: str) -> Iterator[np.ndarray]:
        with self._file.open(f"{name}.npy") as member:
            shape, is_fortran, dtype = self._header(member, name)
            if is_fortran:  # Its rows are not contiguous, so it must be read whole.
                if math.prod(shape) * dtype.itemsize > MAX_RECORD_BYTES:
                    raise RecordError(f"{name} is in Fortran order; save numpy.ascontiguousarray({name}) instead")
                array = self.whole(name)
                yield from (array[row, ...] for row in range(len(array)))
                return
            size = _check_size(shape[1:], dtype.itemsize)
            for _ in range(shape[0]):
                yield np.frombuffer(member.read(size), dtype).reshape(shape[1:])

    @staticmethod
    def _header(member: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        read = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(member)
        if dtype.hasobject:
            raise RecordError(
                f"{name} holds pickled objects, which are never loaded; "
                f"save one array for each query, or pad them and add an array called {_LENGTHS}"
            )
        return shape, is_fortran, dtype


class _Safetensors:
    """A `.safetensors` file, read a row at a time."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.names: list[str] = file.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._file.get_slice(name).get_shape())

    def whole(self, name: str) -> np.ndarray:
        _check_size(self.shape(name), self._item_bytes(name))
        return self._file.get_tensor(name)

    def rows(self, name: str) -> Iterator[np.ndarray]:
        shape, array = self.shape(name), self._file.get_slice(name)
        if not _check_size(shape[1:], self._item_bytes(name)):  # The library cannot slice an empty array.
            yield from self.whole(name)
            return
        for row in range(shape[0]):
            yield array[row : row + 1].reshape(shape[1:])

    def _item_bytes(self, name: str) -> int:
        dtype = self._file.get_slice(name).get_dtype()  # BOOL, I64, BF16, F8_E4M3
        if "_" in dtype or dtype == "F4":
            raise RecordError(f"{name} has the type {dtype}, which no stage takes; save it as float16 or wider")
        return 1 if dtype == "BOOL" else int(dtype.lstrip("BCFIU")) // 8
