"""An id comes back as it came: from the input file, through the journal, to each kind of output."""

import json
import pickle
from datetime import date
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from input_files import config_for, read

from stepline.formats import Result, output_format
from stepline.job.journal import Journal
from stepline.runtime.inputs import query_key
from stepline.serve.channel import Answer
from stepline.serve.wire import Records, answer_json

SPELLINGS = ["1.10", "1.1", "1e3", "1000.0", "1E+3", "-0.0", "-0", "0", "1e999", "0." + "123456789" * 5, "null", "true"]
SPELLINGS += ['[1.10,null,"a"]', '{"id":2.50,"b":[100000000000000000000,-0]}']


def written(source, name):
    """Passes the file's ids on as a job does, and returns the output file."""
    ids = pickle.loads(pickle.dumps([query_id for query_id, _ in read(source)]))
    journal = Journal(source.with_name(f"{name}.journal"), range(len(ids)))
    with journal.appending():
        for row, query_id in enumerate(ids):
            journal.add(row, Result(query_id, 0))
    with (output := source.with_name(name)).open("wb") as file:
        output_format(output).write(file, [saved.result for saved in journal.saved(journal.rows)])
    return output


def written_ids(source):
    return [json.loads(line)["id"] for line in written(source, "out.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize(
    "record",
    [
        '{"id": %s, "input": [1.50]}',
        '{"meta": {"id": 1.100}, "input": "id", "id"\t:%s}',
        '{"meta": {"id": 1.100}, "input": [NaN], "\\u0069d": %s}',
        '{"ID": %s, "input": "\\"ID\\": 7"}',
    ],
)
@pytest.mark.parametrize("name", ["in.jsonl", "in.json"])
def test_json_numbers_keep_their_spelling(file, name, record):
    records = [record % spelling for spelling in SPELLINGS]
    source = file(name, "\n".join(records) if name == "in.jsonl" else f"[{', '.join(records)}]")
    assert written(source, "out.jsonl").read_text().split() == [f'{{"id":{each},"output":0}}' for each in SPELLINGS]
    in_parquet = pq.read_table(written(source, "out.parquet"))["id"].to_pylist()
    assert in_parquet == [None if each == "null" else each for each in SPELLINGS]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_server_keeps_the_spelling_too(spelling):
    records = Records(config_for("in.jsonl"))
    for stream, rest in [(False, '"output":[null]'), (True, '"output":[null],"done":true')]:
        query = records.query(records.parse(f'{{"id": {spelling}, "input": [1]}}'), stream)
        assert b"".join(answer_json(Answer(*query.ids, [None]), {}, stream)).decode() == f'{{"id":{spelling},{rest}}}'


def test_an_id_fixes_the_same_draws_in_json_as_in_a_table(file):
    (first, _), (second, _) = read(file("in.jsonl", '{"id": 1.10, "input": 0}\n{"id": 1.1, "input": 0}'))
    assert (query_key(0, first), query_key(0, second)) == (query_key(0, "1.10"), query_key(0, "1.1"))


def test_an_id_that_is_nested_too_deeply_fails_its_record(file):
    ((query_id, error),) = read(file("in.jsonl", '{"input": 0, "id": ' + "[" * 1000 + "1.10" + "]" * 1000 + "}"))
    assert query_id == 0 and error.startswith("input: line 1: ") and error.endswith("nested too deeply")


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (
            pa.array(["é".encode(), b"\xff", b"\\xff", b"hex:ff", b"a\0"]),
            ["é", "hex:ff", "\\xff", "hex:6865783a6666", "hex:6100"],
        ),
        (
            pa.array([{"a": b"\xff", "b": [b"x"], "c": date(2024, 2, 1), "d": Decimal("1.10"), "e": [1]}]),
            [{"a": "hex:ff", "b": ["x"], "c": "2024-02-01", "d": "1.10", "e": [1]}],
        ),
        (pa.array([{"a": 1}], pa.map_(pa.string(), pa.int8())), [{"a": 1}]),
        (pa.array([{1: b"a"}], pa.map_(pa.int8(), pa.binary())), [[[1, "a"]]]),
        (pa.array([Decimal(10**20)]), [10**20]),
        (pa.array([Decimal("0.00000010"), None]), ["0.00000010", None]),
        (pa.array([2**64 - 1], pa.uint64()), [2**64 - 1]),
        (pa.array([0.1, 16777216], pa.float32()), [0.1, 16777216]),
        (pa.array([[0.1], [0.2, None]], pa.list_(pa.float32())), [[0.1], [0.2, None]]),
        (
            pa.array([0, 1, -1], pa.timestamp("ns", "+01:00")),
            ["1970-01-01 01:00:00+01:00", "1970-01-01 01:00:00.000000001+01:00", "1970-01-01 00:59:59.999999999+01:00"],
        ),
        (pa.array([1001, 1002], pa.time64("ns")), ["00:00:00.000001001", "00:00:00.000001002"]),
        (pa.array([1, 2], pa.duration("ns")), ["0:00:00.000000001", "0:00:00.000000002"]),
        *([(pa.array([UUID(int=7).bytes], pa.uuid()), [str(UUID(int=7))])] if hasattr(pa, "uuid") else []),
    ],
)
def test_parquet_ids_lose_nothing(tmp_path, column, expected):
    pq.write_table(pa.table({"id": column, "input": ["x"] * len(column)}), tmp_path / "in.parquet")
    assert written_ids(tmp_path / "in.parquet") == expected


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (np.array([b"a", b"\xff"]), ["a", "hex:ff"]),
        (np.array([[b"a", b"\xff"]]), [["a", "hex:ff"]]),
        (np.array([b"a\0"], "V2"), ["hex:6100"]),
        (np.array([(1, b"a")], "i4,S1"), [[1, "a"]]),
        (np.array([0.1], np.float32), [0.1]),
        (np.array(["2024-02-01"], "M8[D]"), ["2024-02-01"]),
        (np.array([1], "M8[ns]"), ["1970-01-01T00:00:00.000000001"]),
    ],
)
def test_array_ids_lose_nothing(tmp_path, ids, expected):
    np.savez(tmp_path / "in.npz", id=ids, input=np.zeros((len(ids), 1)))
    assert written_ids(tmp_path / "in.npz") == expected
