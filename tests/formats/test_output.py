import csv
import json
import math

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from stepline.formats import Result, output_format, parquet_output, parquet_tensors, result_json

NAN, INF = math.nan, math.inf


def strict_json(result):
    return json.loads(result_json(result).decode(), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (np.array([[0.1, NAN], [-INF, INF]], np.float32), [[0.1, "NaN"], ["-Infinity", "Infinity"]]),
        (np.array([1.5, NAN], ml_dtypes.bfloat16), [1.5, "NaN"]),
        (np.array(INF, np.float16), "Infinity"),
        (np.array(True), True),
        (np.array([1 + 2j], np.complex64), [[1, 2]]),
        (np.arange(6, dtype=np.int16).reshape(2, 3).T, [[0, 3], [1, 4], [2, 5]]),
        (np.zeros((0, 80), np.float32), []),
        ({"a": np.array(1), "null": np.array([NAN])}, {"a": 1, "null": ["NaN"]}),
        (
            {"text": 'NaN "Infinity" \\', "x": [None, NAN, -INF]},
            {"text": 'NaN "Infinity" \\', "x": [None, "NaN", "-Infinity"]},
        ),
        (["\ud800", 10**30], ["\ud800", 10**30]),
        (None, None),
    ],
)
def test_json_is_strict_and_loses_nothing(output, expected):
    assert strict_json(Result(10**20, output)) == {"id": 10**20, "output": expected}


def test_a_json_record_has_only_the_keys_that_apply():
    assert strict_json(Result("007", error="a: b")) == {"id": "007", "error": "a: b"}
    assert strict_json(Result(None, "x", truncated=True)) == {"id": None, "output": "x", "truncated": True}


@pytest.fixture(params=[1, 100], ids=["a group a row", "one group"])
def table(request, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_output, "_GROUP_ROWS", request.param)

    def table(results):
        path = tmp_path / "out.parquet"
        with path.open("wb") as file:
            output_format(path).write(file, results)
        return pq.read_table(path)

    return table


def test_parquet_keeps_tensors_as_typed_lists(table):
    steps = np.array([[1, INF], [3, 4]], ml_dtypes.bfloat16)
    written = table([Result(1, error="a: b"), Result(2, steps[:0]), Result(3, steps, truncated=True)])
    assert written["output"].type == pa.list_(pa.list_(pa.float32()))
    assert written.to_pylist() == [
        {"id": 1, "output": None, "truncated": False, "error": "a: b"},
        {"id": 2, "output": [], "truncated": False, "error": None},
        {"id": 3, "output": [[1, INF], [3, 4]], "truncated": True, "error": None},
    ]


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ([np.zeros(0, int), np.array(7)], [None, 7]),
        ([np.zeros((0, 2)), np.ones(2)], [[], [1, 1]]),
        ([{"a": np.array([True]), "b": np.ones((1, 1, 2))}], [{"a": [True], "b": [[[1, 1]]]}]),
        ([np.ones((1, 2)), np.ones((2, 1))], [[[1, 1]], [[1], [1]]]),
        ([np.int8([1, 2, 3]), np.array([0.5])], [[1, 2, 3], [0.5]]),
        ([np.array([0.5]), [2], None], [[0.5], [2], None]),
        ([[2], np.array([0.5], ml_dtypes.bfloat16)], [[2], [0.5]]),
        ([np.ones(1), np.ones((1, 1))], ["[1.0]", "[[1.0]]"]),
        ([np.ones(1), "a"], ["[1.0]", '"a"']),
        ([np.ones((2, 0))], [[[], []]]),
        ([np.ones(1, ">f4")], [[1]]),
        ([{"v": np.ones((1, 1)), "text": "a"}], [{"v": [[1]], "text": "a"}]),
        ([{"a": np.ones(1)}, {"b": np.ones(1)}], [{"a": [1], "b": None}, {"a": None, "b": [1]}]),
        ([[np.ones(1), np.ones(2)]], [[[1], [1, 1]]]),
        ([{1: np.ones(1)}], ['{"1":[1.0]}']),
        (["a", ""], ["a", ""]),
        ([{"p": 1, "words": []}, {"p": INF, "words": ["a"]}], [{"p": 1, "words": []}, {"p": INF, "words": ["a"]}]),
        (["a", [1]], ['"a"', "[1]"]),
        ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        ([{}], ["{}"]),
        ([], []),
    ],
)
def test_parquet_finds_one_type_for_all_outputs(table, outputs, expected):
    written = table([Result(0, error="a: b"), *(Result(0, output) for output in outputs)])
    assert written["output"].to_pylist() == [None, *expected]


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["007", None], ["007", None]),
        (["a", 1], ["a", "1"]),
        ([1, 10**20], ["1", str(10**20)]),
        ([1, 1.5], ["1", "1.5"]),
        ([], []),
    ],
)
def test_parquet_never_rounds_an_id(table, ids, expected):
    assert table([Result(id, "x") for id in ids])["id"].to_pylist() == expected


def test_row_groups_that_are_encoded_side_by_side_make_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_output, "_GROUP_ROWS", 3)
    results = [Result(row, np.full((row, 2), row, np.float32)) for row in range(100)] + [Result(100, error="a: b")]
    with (tmp_path / "out.parquet").open("wb") as file:
        parquet_output.write_parquet(file, results)
    assert (pq.read_metadata(file.name).num_rows, pq.read_metadata(file.name).num_row_groups) == (101, 34)
    found = pq.read_table(file.name, filters=[("id", ">", 49)]).to_pydict()
    assert found["output"] == [*(result.output.tolist() for result in results[50:100]), None]
    assert found["error"][-2:] == [None, "a: b"]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(), (9,), (2, 1, 8)])
def test_float_tensors_that_bypass_pyarrow_keep_every_bit(table, monkeypatch, dtype, shape):
    rng, item = np.random.default_rng(0), np.dtype(dtype).itemsize
    bits = [rng.bytes(steps * math.prod(shape) * item) for steps in (1, 0, 203, 70)]
    cells = [np.frombuffer(each, dtype).reshape(-1, *shape)[::-1] for each in bits]
    results = [Result(0, error="a: b"), *(Result(1, cell, values={"a": cell[:3], "b": "x"}) for cell in cells)]
    by_pyarrow = table(results)
    monkeypatch.setattr(parquet_tensors, "_FEWEST_NUMBERS", 1)
    written = table(results)

    def exactly(column):
        numbers = pc.list_flatten(column, recursive=True).to_numpy()
        return str(column.to_pylist()), numbers[~np.isnan(numbers)].tobytes()

    assert written.schema == by_pyarrow.schema
    assert written.drop_columns(["output", "a"]) == by_pyarrow.drop_columns(["output", "a"])
    assert [exactly(written[name]) for name in ("output", "a")] == [exactly(by_pyarrow[n]) for n in ("output", "a")]


def test_a_16_bit_float_takes_two_bytes_of_parquet(tmp_path):
    steps = np.random.default_rng(0).standard_normal((20_000, 80)).astype(ml_dtypes.bfloat16)
    with (path := tmp_path / "out.parquet").open("wb") as file:
        parquet_output.write_parquet(file, [Result(0, steps)])
    assert path.stat().st_size < 1.15 * steps.nbytes
    (result,) = parquet_output.read_results(path, [])
    assert result.output.dtype == np.float32
    assert (result.output == steps).all()


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        *((text, f"'{text}") for text in ("=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1")),
        *((text, text) for text in ("-1.5", "+7", "a=1", 'a,"b"\r\nc', "")),
        (-2, "-2"),
        (-INF, "-Infinity"),
        (None, ""),
        (np.float32([0.1, INF]), '[0.1,"Infinity"]'),
        ({"a": "=1"}, '{"a":"=1"}'),
    ],
)
def test_csv_runs_no_formula_and_keeps_other_cells(tmp_path, value, cell):
    with (path := tmp_path / "out.csv").open("wb") as file:
        output_format(path).write(file, [Result(value, value, columns={"=name": value})])
    with path.open(newline="", encoding="utf-8") as file:
        assert list(csv.reader(file)) == [["id", "output", "'=name", "truncated", "error"], [*[cell] * 3, "false", ""]]
