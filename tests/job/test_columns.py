"""The columns that stages read and that results carry."""

import csv
import datetime
import decimal
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from job_project import Doubler

from stepline.errors import SetupError
from stepline.formats import parquet_output
from stepline.job import Shard

TYPED = pa.table(
    {
        "input": [1, None, 3, 4, 5],
        "small": pa.array([1, 2, None, 4, 5], pa.uint8()),
        "at": pa.array(range(5), pa.timestamp("ns", "Europe/Paris")),
        "price": pa.array([decimal.Decimal("1.10")] * 5, pa.decimal128(5, 2)),
        "day": [datetime.date(2020, 1, 2)] * 5,
        "raw": [b"\x00\xff"] * 5,
        "label": pa.array(list("ababc")).dictionary_encode(),
        "long": pa.array(list("abcde"), pa.large_string()),
        "view": pa.array(list("abcde"), pa.string_view()),
        "vector": pa.array([[0.1, 2]] * 5, pa.list_(pa.float32(), 2)),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((5, 2, 2), np.int16)),
        "counts": pa.array([{"a": 1}] * 5, pa.map_(pa.string(), pa.int32())),
        "nested": [{"words": ["x"], "n": None}] * 5,
        "uuid": pa.array([bytes(16)] * 5, pa.uuid()),
    }
)


@pytest.mark.parametrize("shard", [None, Shard(1, 2)])
def test_parquet_columns_keep_their_types_also_in_a_failed_record(project, monkeypatch, shard):
    monkeypatch.setattr(parquet_output, "_GROUP_ROWS", 3)
    pq.write_table(TYPED, project.folder / "in.parquet", row_group_size=4)
    source = pq.read_table(project.folder / "in.parquet")
    summary = project.run("input=in.parquet", "output=out.parquet", "columns=*", shard=shard)
    found = pq.read_table(summary.output)
    assert found.column_names == ["id", "output", *TYPED.column_names, "truncated", "error"]
    assert (found.select(TYPED.column_names).schema.types, summary.failed) == (source.schema.types, 1)
    rows = range(1, 5, 2) if shard else range(5)
    for name in TYPED.column_names:
        assert list(found[name]) == [source[name][row] for row in rows] or name == "label"
    assert found["label"].to_pylist() == ["ababc"[row] for row in rows]


def test_parquet_columns_become_json_values(project):
    pq.write_table(TYPED, project.folder / "in.parquet")
    project.run("input=in.parquet", "columns=[at, price, day, raw, label, vector, tensor, counts, query]")
    assert project.records()[1] == {
        **{"id": 1, "error": "input: row 1: input is null", "at": "1970-01-01 01:00:00.000000001+01:00"},
        **{"price": "1.10", "day": "2020-01-02", "raw": "hex:00ff", "label": "b", "vector": [0.1, 2.0]},
        **{"tensor": [[1, 1], [1, 1]], "counts": {"a": 1}, "query": None},
    }


@pytest.mark.parametrize("output", ["out.parquet", "out.csv"])
@pytest.mark.parametrize("group_rows", [1, 100])
def test_files_with_other_columns_and_types_give_one_table(project, monkeypatch, output, group_rows):
    monkeypatch.setattr(parquet_output, "_GROUP_ROWS", group_rows)
    monkeypatch.setattr("stepline.formats.outputs._ROWS_BEFORE_HEADER", group_rows)
    (folder := project.folder / "data").mkdir()
    pq.write_table(pa.table({"input": [1], "n": pa.array([1], pa.int8()), "v": [1]}), folder / "a.parquet")
    pq.write_table(pa.table({"input": [2], "n": [300], "v": ["x"]}), folder / "b.parquet")
    (folder / "c.jsonl").write_text('{"input": 3, "late": true}')
    project.run("input=data", f"output={output}", "columns=[n, v, late]")
    if output == "out.csv":
        found = [row[2:5] for row in csv.reader((project.folder / output).open())]
        assert found == [["n", "v", "late"], ["1", "1", ""], ["300", "x", ""], ["", "", "true"]]
    else:
        found = pq.read_table(project.folder / output, columns=["n", "v", "late"]).to_pydict()
        assert found == {"n": [1, 300, None], "v": ["1", '"x"', None], "late": [None, None, True]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.csv", "id,input,output,Note\n007,a,b,\n"),
        ("in.jsonl", '{"id": "007", "input": "a", "output": "b", "Note": ""}'),
        ("in.json", '[{"id": "007", "input": "a", "output": "b", "Note": ""}]'),
    ],
)
def test_a_column_with_a_results_name_is_carried_under_another(project, name, text):
    (project.folder / name).write_text(text)
    project.run(f"input={name}", "columns=*")
    assert project.records() == [{"id": "007", "output": "aa", "input": "a", "input.output": "b", "Note": ""}]
    project.run(f"input={name}", "columns=[note, query]")
    assert project.records() == [{"id": "007", "output": "aa", "note": "", "query": "a"}]


def test_lines_and_arrays_carry_their_columns(project):
    (project.folder / "in.txt").write_text("a\n")
    np.savez(project.folder / "in.npz", input=[[1, 2]], speaker=["x"], vocabulary=[1, 2, 3])
    project.run("input=in.txt", "columns=query")
    assert project.records() == [{"id": 0, "output": "aa", "query": "a"}]
    project.run("input=in.npz", "columns=*", overwrite=True)
    assert project.records() == [{"id": 0, "output": [2, 4], "input": [1, 2], "speaker": "x"}]


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_a_deeply_nested_column_is_carried_as_text(project, output):
    deep = "[" * 400 + "]" * 400
    (project.folder / "in.jsonl").write_text(f'{{"input": 1, "deep": {deep}}}')
    project.run("columns=deep", f"output={output}")
    records = project.records() if output == "out.jsonl" else pq.read_table(project.folder / output).to_pylist()
    assert records[0]["deep"] == deep


class FieldsEcho(Doubler):
    def poll(self, timeout):
        for query in (finished := super().poll(timeout)):
            query.output = query.fields
        return finished


def test_stages_get_the_columns_that_they_read_and_no_others(project, monkeypatch):
    monkeypatch.setattr("stepline.formats.columns.columns_read", lambda config: ["topic"])
    records = [{"input": 1, "topic": [1.5], "note": "a"}, {"input": 2, "note": "b"}]
    (project.folder / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    project.run("columns=note", backend=FieldsEcho())
    assert project.records() == [
        {"id": 0, "output": {"topic": [1.5]}, "note": "a"},
        {"id": 1, "error": "input: line 2: a stage reads topic, which is missing or null", "note": "b"},
    ]
    (project.folder / "in.csv").write_text("input,topic\na,\n")
    project.run("input=in.csv", backend=FieldsEcho(), overwrite=True)
    assert project.records() == [{"id": 0, "output": {"topic": ""}}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["columns=topics"], "--set columns=topics: topics is neither a stage nor a column of .*; did you mean topic?"),
        (["columns=topic", "stages.0.name=topic"], "--set columns=topic: topic is both a stage and a column"),
        (["columns=query"], "also has a column of that name"),
    ],
)
def test_a_name_that_means_nothing_or_two_things_is_refused_at_start(project, options, message):
    (project.folder / "in.jsonl").write_text('{"input": 1, "topic": "a", "query": "b"}')
    with pytest.raises(SetupError, match=message):
        project.run(*options)
    assert project.backend.samples is None


def test_a_typo_in_columns_is_named_with_its_line(project):
    with (project.folder / "job.yaml").open("a") as config:
        config.write("columns:\n  - input\n  - Modle\n")
    with pytest.raises(SetupError, match=r"job.yaml, line 8: Modle is neither .* did you mean Model"):
        project.run()
