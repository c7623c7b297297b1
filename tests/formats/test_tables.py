import csv
import io
import random

import numpy as np
import pytest
from input_files import config_for, read

from stepline.errors import SetupError
from stepline.formats import InputFiles
from stepline.runtime.number_text import parse_numbers


def inputs(path):
    return [value for _, value in read(path)]


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


QUOTATION = ['"Wait, he said', "second row", 'and left."']


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("in.tsv", "id\tinput", "1\t{}"),
        ("in.tsv", "input\tid\tnote", "{}\t1\tx"),
        ("in.tsv.gz", "input", "{}"),
        ("metadata.csv", "id|input", "1|{}"),
    ],
)
def test_a_quotation_over_several_rows_never_merges_them(file, name, header, row):
    def written(texts):
        return file(name, "\n".join([header, *map(row.format, texts)]))

    with pytest.raises(SetupError, match=r"line 3: a quote opens here and closes on line 5.*save the table as"):
        read(written(["first", *QUOTATION]))
    for sign_of_plain_quotes in ('a 5" disk', '"Hi," she said', '"never closed'):
        texts = [*QUOTATION, '"Whole."', sign_of_plain_quotes]
        assert inputs(written(texts)) == texts


def test_quotes_that_open_in_one_column_and_close_in_another_are_text(file):
    assert inputs(file("in.tsv", 'id\tinput\tnote\n1\t"a\tb"\n2\tc\td\n')) == ['"a', "c"]
    assert inputs(file("in.tsv", 'id\tinput\tnote\n1\t"a\tb\n2\tc\td"\n')) == ['"a', "c"]


@pytest.mark.parametrize(
    "texts",
    [["two\nlines"], ["a\tb"], ["a\tb\nc"], ["if x:\n\ty", 'say "hi"'], ["if x:\n\ty", "two\n\nparagraphs"]],
)
def test_quoted_tsv_keeps_its_tabs_and_line_breaks(file, texts):
    assert inputs(file("in.tsv", table([("id", "input"), *enumerate(texts)], delimiter="\t"))) == texts


def test_one_stray_quote_does_not_split_a_quoted_cell(file):
    assert inputs(file("in.tsv", 'id\tinput\n1\t5" disk\n2\t"two\nlines"\n')) == ['5" disk', "two\nlines"]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_whatever_the_csv_module_writes_is_read_back(file, separator, quoting):
    rng = random.Random(0)
    pieces = ["a", " ", '"', "\n", "\r\n", "\r", "\t", ",", ";", "|", "\xa0", "\f", "\u2028", "\x1f"]
    for _ in range(20):
        rows = [["".join(rng.choices(pieces, k=rng.randrange(4))) for _ in range(2)] for _ in range(30)]
        rows.append(["last", 'say "hi"'])
        content = table([("input", "note"), *rows], delimiter=separator, quoting=quoting)
        assert read(file("in.csv", content)) == [(number, row[0]) for number, row in enumerate(rows)]


def test_whatever_is_joined_with_tabs_is_read_back(file):
    rng = random.Random(0)
    for _ in range(50):
        texts = ["".join(rng.choices(['"a', 'b"', " c "], k=rng.randrange(1, 4))) for _ in range(40)]
        assert inputs(file("in.tsv", "id\tinput\n" + "".join(f"1\t{text}\n" for text in texts))) == texts


@pytest.mark.parametrize(
    ("name", "content", "expected", "first_renumbered"),
    [
        ("in.csv", "input,note\na,x\n,\n,\nb,y\n,\n\n,\n", ["a", "", "", "b"], 1),
        ("in.tsv", "input\tnote\n\t\nb\ty\n\t\n", ["", "b"], 0),
        ("in.csv", "input,note\na,x\n\n \t\nb,y\n,\n", ["a", "b"], None),
        ("in.csv", "id,input\n0,a\n,\n1,b\n", ["a", "b"], None),
        ("in.csv", 'input\na\n""\n" "\nb\n""\n', ["a", "", " ", "b", ""], 1),
        ("in.csv", "input\na\nb\n\xa0\n\f\n\u2028\nc\x1f\n", ["a", "b", "\xa0", "\f", "\u2028", "c\x1f"], 2),
        ("in.txt.gz", "a\n \t\n\u3000\n\f\nb\rc\n", ["a", "\u3000", "\f", "b", "c"], 1),
        ("in.txt", "a\r\n\r\nb\n", ["a", "b"], None),
        ("in.tsv", 'input\tnote\n5"\tx\n"a\tx\nb"\tx\n', ['5"', '"a', 'b"'], 1),
        ("in.jsonl", '{"input": "a"}\n\xa0\n{"input": "b"}', ["a", "b"], None),
    ],
)
def test_rows_are_numbered_as_other_readers_number_them(file, name, content, expected, first_renumbered):
    path = file(name, content)
    assert inputs(path) == expected
    assert InputFiles(config_for(path)).first_renumbered_row() == first_renumbered


def test_the_second_header_of_joined_files_is_no_query(file):
    first, header, second = read(file("in.csv", "\ufeffid,input\n1,a\n\ufeffid,input\n2,b\n"))
    assert (first, second) == (("1", "a"), ("2", "b"))
    assert "line 3: the row repeats the header" in header[1]
    assert inputs(file("words.csv", "input\noutput\ninput\n")) == ["output", "input"]


@pytest.mark.parametrize(
    "text",
    [
        '{"id": {"0": "a", "1": "b"}, "input": {"0": "hello", "1": "world"}}',
        '{\n"input": {"0": "hello"}\n}\n',
        '{"id": ["a", "b"], "input": [[1, 2], [3]]}',
    ],
)
def test_a_json_object_of_whole_columns_is_not_taken_for_one_query(file, text):
    with pytest.raises(SetupError, match=r'whole column under each key.*orient="records"'):
        read(file("in.json", text))
    assert read(file("one.json", '{"id": "a", "input": [[1, 2], [3]]}')) == [("a", [[1, 2], [3]])]


def test_lengths_under_another_name_do_not_leave_the_padding_in(tmp_path):
    np.savez(tmp_path / "in.npz", input=np.ones((2, 3)), seq_len=[1, 2])
    with pytest.raises(SetupError, match="seq_len is not used; call it lengths"):
        read(tmp_path / "in.npz")


@pytest.mark.parametrize("cell", ["[1.  2.5 3. ]", "[[1 2]\n [3 4]]", "(1.5, 2.5)", "tensor([1, 2])"])
def test_a_printed_array_is_named_as_such(cell):
    with pytest.raises(ValueError, match="is a printed array or tuple"):
        parse_numbers(cell)
    assert parse_numbers("[ 1 , 2.5 ]") == [1, 2.5]
