import numpy as np
import pytest

from stepline.formats.half_json import HALF_TYPES
from stepline.formats.results import to_json


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_16_bit_float_is_written_as_its_float32_is(dtype):
    values = np.random.default_rng(0).permutation(2**16).astype(np.uint16).view(dtype)
    for array in (
        values,
        values[::-3],
        values[:, None],
        values[None],
        values.reshape(64, -1).T,
        values.reshape(4, 4, -1),
    ):
        assert to_json(array) == to_json(array.astype(np.float32))
