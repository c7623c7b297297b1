import json
import math
import random

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from input_files import config_for, read

from stepline.errors import SetupError
from stepline.formats import json_records, read_queries
from stepline.formats.records import MAX_RECORD_BYTES

ROWS = [("007", "a, b"), ("NA", 'say "hi";\nbye'), ("12345678901234567890", "é")]
CSV = 'id,input\n007,"a, b"\nNA,"say ""hi"";\nbye"\n12345678901234567890,é\n'
RECORDS = [{"id": id, "input": text} for id, text in ROWS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SAME_ROWS = {
    "clean.csv": CSV,
    "upper.CSV": CSV,
    "packed.csv.gz": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n").replace("\r\nbye", "\nbye"),
    "old-mac.csv": CSV.replace("\n", "\r").replace("\rbye", "\nbye"),
    "blanks.csv": "\n" + CSV.replace("\nNA", "\n\n  \n,,\nNA") + "\n\n",
    "title.csv": "Input\nexported today, by hand\n\n" + CSV.replace("id,input", " ID ,Input"),
    "semicolons.csv": 'sep=;\nid;input\n007;a, b\nNA;"say ""hi"";\nbye"\n12345678901234567890;é',
    "spaces.csv": 'id, input,\n007, "a, b",\nNA, "say ""hi"";\nbye",\n12345678901234567890, é,\n',
    "tabs.tsv": '\tinput\tid\n0\ta, b\t007\n1\t"say ""hi"";\nbye"\tNA\n2\té\t12345678901234567890\n',
    "clean.jsonl": JSONL,
    "packed.jsonl.gz": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n \r\n").replace('"input"', '"Input"'),
    "array.json": json.dumps(RECORDS),
    "indented.json.gz": "\ufeff" + json.dumps(RECORDS, indent=2),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_ordinary_variations_give_the_same_rows(file, name):
    assert read(file(name, SAME_ROWS[name])) == ROWS


def test_a_text_file_has_a_query_on_each_line(file):
    assert read(file("in.txt", '\ufeffone, "two" \r\n\r\n three\u2028four')) == [
        (0, 'one, "two"'),
        (1, " three\u2028four"),
    ]


def test_json_values_are_exact(file):
    lines = [
        '{"id": 123456789012345678901, "input": [-9223372036854775809, 1.5]}',
        '{"id": null, "input": [Infinity], "max_steps": 3, "speaker": null, "other": 1}',
        '{"input": {"a": [1]}}',
    ]
    assert read(file("in.jsonl", "\n".join(lines))) == [
        (123456789012345678901, [-9223372036854775809, 1.5]),
        (None, [math.inf], {"max_steps": 3}),
        (2, {"a": [1]}),
    ]


def test_a_malformed_json_line_fails_alone(file):
    lines = [b'{"input": [1', b"", b"[1]", b'{"id": "x"}', b'{"input": null}', b'{"input": "\xe9"}', b"[" * 5000]
    *bad, good = read(file("in.jsonl", b"\n".join([*lines, b'{"input": [2]}'])))
    assert good == (6, [2])
    expected = [
        "1: not valid JSON",
        "3: a record is",
        "4: no field",
        "5: input is null",
        "6: not UTF-8",
        "7: not valid",
    ]
    assert [id for id, _ in bad] == [0, 1, "x", 3, 4, 5]
    assert all(error.startswith(f"input: line {start}") for (_, error), start in zip(bad, expected, strict=True))


def test_a_malformed_csv_row_fails_alone(file):
    rows = read(file("in.csv", 'id,input,Max Steps\na,"open,\nb,fine,\nc,"two\nlines",4\nd,1,2,3\ne\nf,,\n'))
    assert [rows[1], rows[2], rows[5]] == [("b", "fine"), ("c", "two\nlines", {"max_steps": "4"}), ("f", "")]
    assert rows[0][1].startswith("input: line 2: a quote is out of place")
    assert rows[3][1].startswith("input: line 6: the row has 4 cells and the header has 3")
    assert rows[4] == ("e", "input: line 7: the row has 1 cells and the header has 3")


def test_commas_in_a_single_column_and_quotes_in_plain_tsv_are_text(file):
    assert read(file("in.csv", 'input\n1,2,3\n"4,5"\n')) == [(0, "1,2,3"), (1, "4,5")]
    assert read(file("in.tsv", 'id\tinput\na\t"Hi" she said\nb\t"open\nc\tx\n')) == [
        *[("a", '"Hi" she said'), ("b", '"open'), ("c", "x")]
    ]


def test_columns_can_have_other_names(file):
    assert read(file("in.csv", "id,key,text\n1,k,t\n"), id="key", input="text") == [("k", "t")]
    with pytest.raises(SetupError, match="no field is called 'key'"):
        read(file("in.csv", "id,input\n1,t\n"), id="key")


def test_a_json_array_reads_the_same_wherever_its_blocks_end(file, monkeypatch):
    values = [12345, 1.5e20, "a]\\", [1, [2]], True, -7]
    path = file("in.json", json.dumps(random.Random(0).choices(values, k=40), indent=1))
    for block in range(1, 12):
        monkeypatch.setattr(json_records, "_BLOCK", block)
        assert read(path) == list(enumerate(json.loads(path.read_text())))


@pytest.mark.parametrize(
    ("name", "head", "tail"),
    [("in.jsonl", '{"input": "', '"}\n{"input": "ok"}'), ("in.csv", "input\n", "\nok"), ("in.txt", "", "\nok")],
)
def test_a_record_past_the_limit_fails_alone(file, name, head, tail):
    (_, error), good = read(file(name, head + "x" * (MAX_RECORD_BYTES + 10) + tail))
    assert "larger than the limit of 64 MiB" in error
    assert good == (1, "ok")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.xlsx", "", "must end in"),
        ("in.csv", "Export\nkey,text\n1,a\n", "no field is called 'input' .found 'key', 'text'."),
        ("in.csv", "input,input\n1,2\n", "2 columns are called 'input'"),
        ("in.jsonl", '{"text": "a"}\n', "no record .* line 1: no field is called 'input'"),
        ("in.txt", "a\nb\n".encode("utf-16"), "save the file as UTF-8"),
        ("in.json", '[{"input": 1},\n{"input": oops},\n{"input": 1}]', "line 2: not valid JSON"),
        ("in.json", '[{"input": 1},\n', "did not expect the end of the file"),
        ("in.json", '[{"input": 1}]\n[{"input": 2}]', "line 2: not valid JSON"),
        ("in.parquet", "PAR1", "not a whole Parquet file"),
        ("in.npz", "PK", "not a whole .npz file"),
        ("in.safetensors", "{}", "not a whole .safetensors file"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(file, name, content, message):
    with pytest.raises(SetupError, match=message):
        read_queries(config_for(file(name, content)))


def test_a_cut_gzip_file_is_refused(file):
    path = file("in.jsonl.gz", JSONL)
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(SetupError, match="ended before"):
        read(path)


def test_damaged_parquet_metadata_is_refused_without_aborting(tmp_path):
    pq.write_table(pa.table({"id": [1, 2], "input": [[1, 2], [3]]}), path := tmp_path / "in.parquet")
    whole, refused = path.read_bytes(), 0
    footer = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little")
    for place in range(footer, footer + 330):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :])
        try:
            read(path)
        except SetupError:
            refused += 1
    assert refused > 100


@pytest.fixture(params=["npz", "safetensors"])
def archive(request, tmp_path):
    def archive(**arrays):
        path = tmp_path / f"in.{request.param}"
        if request.param == "npz":
            np.savez_compressed(path, **arrays)
        else:
            safetensors.numpy.save_file(arrays, path)
        return path

    return archive


def test_an_archive_may_hold_an_array_for_each_query(archive):
    path = archive(**{"007": np.arange(3), "b": np.zeros((0, 2)), "c": np.ones((1, 2), np.float16)})
    assert read(path) == [("007", [0, 1, 2]), ("b", []), ("c", [[1, 1]])]


def test_an_archive_may_hold_a_padded_table(archive):
    path = archive(
        input=np.arange(9).reshape(3, 3), id=np.array([7, 8, 9]), lengths=np.array([2, 0, 4]), speaker=np.ones((3, 2))
    )
    first, second, third = read(path)
    assert (first, second) == ((7, [0, 1], {"speaker": [1, 1]}), (8, [], {"speaker": [1, 1]}))
    assert third[1].startswith("input: row 2: lengths must be")
    with pytest.raises(SetupError, match="one row for each query"):
        read(archive(input=np.zeros((3, 3)), id=np.arange(2)))


def test_npz_keeps_text_and_column_order_and_never_unpickles(tmp_path):
    path = tmp_path / "in.npz"
    np.savez(path, id=np.array(["007", "NA"]), input=np.asfortranarray([[1, 2], [3, 4]]))
    assert read(path) == [("007", [1, 2]), ("NA", [3, 4])]
    np.savez(path, input=np.array([[1], [2, 3]], object))
    with pytest.raises(SetupError, match="pickled objects, which are never loaded"):
        read(path)


def test_safetensors_may_be_bfloat16(tmp_path):
    safetensors.numpy.save_file({"input": np.array([[1.5, 2]], ml_dtypes.bfloat16)}, tmp_path / "in.safetensors")
    assert read(tmp_path / "in.safetensors") == [(0, [1.5, 2])]


@pytest.mark.parametrize("names", [("input", "id"), ("first", "second")])
def test_damage_anywhere_in_an_archive_never_passes_for_other_data(archive, names):
    path = archive(**dict.fromkeys(names, np.arange(5, 8)))
    whole, sound, rng, refused = path.read_bytes(), read(path), random.Random(0), 0
    # A safetensors file has no checksum, so only damage to its header can be noticed.
    is_npz = path.suffix == ".npz"
    checked_bytes = len(whole) if is_npz else len(whole) - 2 * np.arange(3).nbytes
    for at in range(checked_bytes):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ rng.randrange(1, 256)]) + whole[at + 1 :])
        try:
            rows = read(path)
        except SetupError:
            refused += 1
            continue
        assert len(rows) == len(sound), at
        for row, expected in zip(rows, sound, strict=True):
            # A name in a safetensors header that changes to another name cannot be noticed.
            assert row == expected or str(row[1]).startswith("input: row") or (not is_npz and row[1] == expected[1]), at
    assert refused > 0
