"""Writes large arrays of 16-bit floats as JSON, by looking each value's text up.

Finding a float's shortest digits is most of the cost of an answer, and these types have only 65,536 values.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

HALF_TYPES = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
FEWEST_VALUES = 2048
"""For fewer, the calls to NumPy cost more than they save."""
_VALUES = 2**16
_CELL_BYTES = 32
# The work on this many values stays in the processor's cache.
_BLOCK_VALUES = 16000


def half_json(array: np.ndarray, to_json: Callable[[np.ndarray], bytes]) -> bytes:
    """What `to_json` gives for the same values in float32. The array has one or two dimensions."""
    cells, sizes = _table(array.dtype, to_json)
    rows = array.view(np.uint16).reshape(len(array), -1)
    step, blocks = max(1, _BLOCK_VALUES // rows.shape[1]), list[Any]([b"[" * array.ndim])
    for start in range(0, len(rows), step):
        entries = rows[start : start + step].astype(np.intp)
        if array.ndim == 2:
            entries[:, -1] += _VALUES
        own = sizes.take(entries.ravel())
        ends = own.cumsum()
        text = np.empty(ends[-1] + _CELL_BYTES, np.uint8)
        # Cells that start at every byte. They are written in order, so each covers the padding of the one before.
        places = np.ndarray(ends[-1], cells.dtype, text, strides=(1,))
        places[ends - own] = cells.take(entries.ravel())
        blocks.append(text[: ends[-1]].data)
    blocks[-1] = blocks[-1][: -array.ndim]
    return b"".join([*blocks, b"]"])


@cache
def _table(dtype: np.dtype, to_json: Callable[[np.ndarray], bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Each value's text and its size: with a comma after it, and then again with the end of a row."""
    with np.errstate(invalid="ignore"):
        texts = to_json(np.arange(_VALUES, dtype=np.uint16).view(dtype).astype(np.float32))[1:-1].split(b",")
    cells = np.array([text + end for end in (b",", b"],[") for text in texts], f"S{_CELL_BYTES}")
    return cells.view(f"V{_CELL_BYTES}"), np.strings.str_len(cells)
