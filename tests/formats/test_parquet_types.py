from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from input_files import config_for, plain, read

from stepline.formats import read_queries

TEXT_MAP = pa.map_(pa.string(), pa.string())
TENSORS = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(4).reshape(2, 1, 2))


@pytest.fixture
def table(tmp_path):
    def table(**columns):
        pq.write_table(pa.table(columns), tmp_path / "in.parquet", row_group_size=3)
        return tmp_path / "in.parquet"

    return table


def test_fields_are_read_and_a_null_input_fails_alone(table):
    path = table(ID=["a", "b", "c"], input=[[1], None, [2]], max_steps=[3, None, None], other=["x"] * 3)
    assert read(path) == [("a", [1], {"max_steps": 3}), ("b", "input: row 1: input is null"), ("c", [2])]


@pytest.mark.parametrize("outer", [pa.list_, pa.large_list])
def test_a_list_of_numbers_is_an_array_whatever_it_holds(table, outer):
    cells = [[[1, 2], [3, 4]], [], [[], []], [[1], [2, 3]], [[None, 1]], [[1], None]]
    path = table(input=pa.array(cells, outer(pa.list_(pa.float32()))))
    arrays = [query.input for query in read_queries(config_for(path))]
    assert [(array.dtype, array.shape) for array in arrays] == [
        *[(np.float32, shape) for shape in [(2, 2), (0,), (2, 0)]],
        *[(object, shape) for shape in [(2,), (1,), (2,)]],
    ]
    assert list(map(plain, arrays)) == cells


@pytest.mark.parametrize(
    ("kind", "cells"),
    [
        (pa.list_(TEXT_MAP), [[{"role": "user", "content": "hi"}], [{}, None, {"role": None}], []]),
        (pa.map_(pa.int32(), TEXT_MAP), [{1: {"a": "b"}}, {2: None}]),
        (pa.map_(pa.string(), pa.list_(pa.int8())), [{"a": [1]}, {"b": [2, 3]}]),
        (pa.map_(pa.list_(pa.string()), pa.int8()), [[(["a"], 1)]]),
        (pa.struct({"a": pa.list_(pa.int8()), "b": TEXT_MAP}), [{"a": [1], "b": None}, {"a": [], "b": {"c": "d"}}]),
        (pa.list_(pa.struct({"a": pa.list_(pa.int8()), "b": TEXT_MAP})), [[{"a": [1, 2], "b": {"c": "d"}}]]),
        (pa.large_list(pa.list_(pa.int8(), 2)), [[[1, 2]], [[3, 4]]]),
        (pa.list_(pa.string()), [["a", None], []]),
        (pa.list_(pa.null()), [[], [None]]),
        (pa.dictionary(pa.int32(), pa.string()), ["a", "b"]),
        (pa.binary(), [b"\xff", b""]),
        (pa.decimal128(5, 2), [Decimal("1.10")]),
        (pa.date32(), [date(2024, 2, 1)]),
        (pa.timestamp("ns", "UTC"), [datetime(1960, 1, 1, 0, 0, 0, 5, UTC)]),
        (pa.time64("ns"), [time(1, 2, 3, 4)]),
        (pa.list_(pa.duration("ns")), [[timedelta(-1), None]]),
    ],
    ids=str,
)
def test_each_type_gives_its_natural_value(table, kind, cells):
    column = pa.array(cells, kind)
    rows = read(table(input=column, speaker=column))
    assert rows == [(row, cell, {"speaker": cell}) for row, cell in enumerate(cells)]
    assert type(rows[0][1]) is type(cells[0])


def test_extension_types_give_their_natural_value(table):
    assert read(table(input=TENSORS)) == [(0, [[0, 1]]), (1, [[2, 3]])]
    (query,) = read_queries(config_for(table(input=pa.ListArray.from_arrays([0, 2], TENSORS))))
    assert list(map(plain, query.input)) == [[[0, 1]], [[2, 3]]]
    if hasattr(pa, "uuid"):  # Since pyarrow 18.
        assert read(table(input=pa.array([UUID(int=7).bytes], pa.uuid()))) == [(0, UUID(int=7))]


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (pa.array([[("a", "1"), ("a", "2")], []], TEXT_MAP), "the same key twice"),
        (pa.array([1, 1000], pa.timestamp("ns")), "no nanoseconds"),
        (pa.array([1, 1000], pa.time64("ns")), "no nanoseconds"),
        (pa.array([10**8, 0], pa.date32()), "cannot be read as date32"),
        (pa.array([b"\xff", b"a"]).view(pa.string()), "cannot be read as string"),
        (pa.ExtensionArray.from_storage(TENSORS.type, pa.array([[1, None], [1, 2]], TENSORS.storage.type)), "null"),
    ],
)
def test_a_cell_that_python_cannot_hold_fails_alone(table, column, cause):
    path = table(id=["bad", "good"], input=column)
    query_id, error = read(path)[0]
    assert query_id == "bad"
    assert error.startswith("input: row 0: input cannot be read") and cause in error
    assert [query.id for query in read_queries(config_for(path))] == ["good"]
