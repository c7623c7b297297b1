"""Encodes a column of float tensors as Parquet pages, at the cost of one copy of their bytes.

pyarrow works out the nesting of each single number, which takes many times longer than writing it. Here the nesting
follows from the shapes. A data page is `header | repetition levels | definition levels | values`, and the levels are
runs of equal numbers. The names and numbers below are those of `parquet.thrift` and `Encodings.md`.

Few readers have 16-bit floats, so they are written as float32. The dictionary of such a column lists all 65,536 of
them, in order. A number's own bits are then its index, and it still takes two bytes.
"""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import pyarrow as pa

from stepline.formats.parquet_join import Pages
from stepline.formats.thrift import I32, STRUCT, encoded, varint

_PLAIN, _RLE, _RLE_DICTIONARY = 0, 3, 8
_DATA_PAGE, _DICTIONARY_PAGE = 0, 2
_HEADER_FIELDS = {_DATA_PAGE: 5, _DICTIONARY_PAGE: 7}
_FLOATS = tuple(map(np.dtype, (ml_dtypes.bfloat16, "<f2", "<f4", "<f8")))
# With fewer numbers, the dictionary would take more room than it saves. In narrower rows, the runs would.
_FEWEST_NUMBERS, _NARROWEST = 1 << 17, 8
_MOST_BYTES = 3 << 29  # A page's size has 31 bits.


def tensor_pages(cells: list[Any], like: Any) -> Pages | None:
    """None where pyarrow does as well. Each cell is None, or an array that is empty or has the dimensions of `like`."""
    if not (isinstance(like, np.ndarray) and like.ndim and like.dtype in _FLOATS):
        return None
    arrays = [cell for cell in cells if cell is not None and cell.size]
    count, is_narrow = sum(array.size for array in arrays), like.ndim > 1 and like.shape[-1] < _NARROWEST
    if is_narrow or not _FEWEST_NUMBERS <= count < _MOST_BYTES // like.itemsize:
        return None
    if any(array.dtype != like.dtype for array in arrays):
        return None

    repetition, definition = list[bytes](), list[bytes]()
    for cell in cells:
        if cell is None or not cell.size:
            repetition.append(_run(1, 0))
            definition.append(_run(1, int(cell is not None)))
        else:
            repetition.append(_run(1, 0) + _repetition(cell.shape, 1))
            definition.append(_run(cell.size, 2 * cell.ndim + 1))  # Two levels for each list, and one for a number.
    body = b"".join(len(runs).to_bytes(4, "little") + runs for runs in map(b"".join, (repetition, definition)))

    dictionary, encoding, size = b"", _PLAIN, count * like.itemsize
    if like.itemsize == 2:
        eights = -(-count // 8)  # The indices are one bit-packed run, which holds whole groups of 8.
        dictionary, encoding, size = _dictionary(like.dtype), _RLE_DICTIONARY, 16 * eights
        body += bytes([16]) + varint(eights << 1 | 1)
    values = count + len(cells) - len(arrays)
    body = _header(_DATA_PAGE, len(body) + size, values, encoding, _RLE, _RLE) + body

    # Arrow's allocator reuses its memory, and the first touch of a new page costs more than the copy.
    page = np.frombuffer(pa.allocate_buffer(len(body) + size), np.uint8)
    parts = [np.frombuffer(body, np.uint8), *(array.ravel().view(np.uint8) for array in arrays)]
    np.concatenate([*parts, np.zeros(size - count * like.itemsize, np.uint8)], out=page)
    return Pages(dictionary, page, sorted({_PLAIN, _RLE, encoding}), values)


def _repetition(shape: tuple[int, ...], depth: int) -> bytes:
    """The levels of a list's numbers, but for the first. A number's level is the depth of the list that it extends."""
    if len(shape) == 1:
        return _run(shape[0] - 1, depth)
    inner = _repetition(shape[1:], depth + 1)
    return inner + (_run(1, depth) + inner) * (shape[0] - 1)


def _run(length: int, level: int) -> bytes:
    return varint(length << 1) + bytes([level]) if length else b""


@cache
def _dictionary(dtype: np.dtype[Any]) -> bytes:
    with np.errstate(invalid="ignore"):
        numbers = np.arange(1 << 16, dtype=np.uint16).view(dtype).astype("<f4")
    return _header(_DICTIONARY_PAGE, numbers.nbytes, len(numbers), _PLAIN) + numbers.tobytes()


def _header(kind: int, size: int, *details: int) -> bytes:
    """`details` are the number of values, and the encodings of the values and of any levels."""
    own = {field: (I32, detail) for field, detail in enumerate(details, 1)}
    return encoded(STRUCT, {1: (I32, kind), 2: (I32, size), 3: (I32, size), _HEADER_FIELDS[kind]: (STRUCT, own)})
