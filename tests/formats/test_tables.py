import csv
import io
import random

import pytest
from input_files import config_for, read

from stepline.errors import SetupError
from stepline.formats import InputFiles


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
