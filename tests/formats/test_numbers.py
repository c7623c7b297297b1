import pickle

import pytest
from input_files import config_for, read

from stepline import Stage
from stepline.formats import read_queries
from stepline.ipc.layout import Layout
from stepline.runtime.inputs import InputError, InputType, pack_context
from stepline.workers.codec import Codec

REFUSED = "refused"
LAYOUTS = {
    "comma.csv": ("id,input\n", '1,"{}"\n'),
    "semicolon.csv": ("id;input\n", "1;{}\n"),
    "column.csv": ("input\n", "{}\n"),
    "in.tsv": ("id\tinput\n", "1\t{}\n"),
    "in.txt": ("", "{}\n"),
    "in.jsonl": ("", '{{"input": "{}"}}\n'),
}


def written(file, name, cells):
    header, row = LAYOUTS[name]
    return file(name, header + "".join(map(row.format, cells)))


def numbers(path):
    """Each input as a stage of floats gets it, by way of a large job's reading process."""
    layout, found = Layout.parse("float64"), []
    for query in read_queries(config_for(path), None):
        try:
            found.append(InputType(layout).convert(pickle.loads(pickle.dumps(query.input))).tolist())
        except InputError as error:
            assert "decimal" in str(error)
            found.append(REFUSED)
    return found


@pytest.mark.parametrize("name", LAYOUTS)
def test_one_number_never_becomes_several_steps(file, name):
    commas = ["1,5", " -3,75", "1,5E+03", "1,234", "1,234,567", "1,234.25", "1,23,456.5", "1.234,5", "1 234,5"]
    for cell in [*commas, "1 234.5", "12 000", "1\xa0234", "1\u202f234\u202f567.5"]:
        path = written(file, name, ["2", cell])
        assert numbers(path) == [[2], REFUSED], cell
        assert read(path)[1][1] == cell  # As `encode` gets it.


@pytest.mark.parametrize("name", LAYOUTS)
def test_encode_gets_a_doubtful_cell_as_a_plain_str(file, name):
    class Echo:
        def encode(self, value):
            return type(value), value

    (query,) = read_queries(config_for(written(file, name, ["1,5"])))
    assert Codec(Stage(Echo).settings, 0).encode(pickle.loads(pickle.dumps(query.input))) == (str, "1,5")


@pytest.mark.parametrize("name", LAYOUTS)
def test_lists_of_numbers_are_read(file, name):
    lists = {"1,2,3": [1, 2, 3], "1, 5": [1, 5], "1.5,2.5": [1.5, 2.5], "0.125,1": [0.125, 1], "[1,5]": [1, 5]}
    for cell, expected in (lists | {"104 105": [104, 105], "1.234": [1.234]}).items():
        assert numbers(written(file, name, [cell])) == [expected]


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_rest_of_a_column_settles_a_doubtful_cell(file, name):
    pair = REFUSED if name == "semicolon.csv" else [4, 5]
    cells = ["4,5", "104,101,108", "1,234.25", "1,2,3"]
    assert numbers(written(file, name, cells)) == [pair, [104, 101, 108], REFUSED, [1, 2, 3]]
    assert numbers(written(file, name, ["1 234.5", "1,5", "1 2"])) == [[1, 234.5], REFUSED, [1, 2]]
    assert numbers(written(file, name, ["1.234", "1 234", "1,5"])) == [REFUSED] * 3


def test_a_decimal_comma_is_noticed_late_in_a_file(file):
    assert numbers(written(file, "in.txt", ["2"] * 2000 + ["1,5"]))[-1] == REFUSED


def test_a_field_of_two_numbers_may_have_a_comma(file):
    config = config_for(file("in.csv", "input;speaker\n1;4,5\n"))
    assert pack_context(read_queries(config)[0].fields, {0: config.stages[0]}) == pack_context(
        {"speaker": [4, 5]}, {0: config.stages[0]}
    )
