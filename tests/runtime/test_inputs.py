import numpy as np
import pytest

from stepline.ipc.layout import Layout
from stepline.runtime.inputs import InputError, InputType, infer, max_steps


def convert(value, takes):
    layout = Layout.parse(takes)
    return layout.unpack(layout.pack(InputType(layout).convert(value)))


@pytest.mark.parametrize(
    "value", [[1, 2], [1.0, 2.0], "1 2", "01 +2.", "1, 2", "[1, 2]", " 1\t2 ", np.array([1, 2], np.uint8)]
)
def test_tokens_read_the_same_in_any_spelling(value):
    assert convert(value, "int64").tolist() == [1, 2]


@pytest.mark.parametrize(
    ("value", "takes", "cause"),
    [
        ([1, 2.5], "int64", "holds 2.5"),
        ([float("nan")], "int64", "holds nan"),
        ([300], "uint8", "holds 300"),
        ([2**63], "int64", "cannot hold"),
        ([2**70], "int64", "at most 64 bits"),
        ([2**53 + 1, 2.0], "int64", "too large"),
        ([1e300], "float32", "cannot hold"),
        ([1, None], "float32", "null"),
        ([[1, 2], [3]], "float32[2]", "differ in shape"),
        ([[1, 2, 3]], "float32[2]", r"shape \[1, 3\]"),
        (5, "int64", r"shape \[\]"),
        ("1,,2", "int64", "lacks a number"),
        ("hello", "int64", "no encode"),
        ("1,5 2,5", "float32", "decimals with a point"),
        (np.broadcast_to(np.int64(1), 2**27 + 1), "int64", "over the limit of 1024 MiB"),
        ({"a": [1]}, "int64", "not of objects"),
        ({"a": [1], "b": [1, 2]}, {"a": "int64", "b": "int64"}, "differ in length"),
    ],
)
def test_nothing_is_rounded_or_guessed(value, takes, cause):
    with pytest.raises(InputError, match=cause):
        convert(value, takes)


def test_dict_steps_may_come_by_step_or_by_key():
    takes = {"flag": "bool", "x": "float32[2]"}
    for value in ([{"x": [1, 2], "flag": True}], {"flag": [1], "x": [[1, 2]]}):
        assert {name: part.tolist() for name, part in convert(value, takes).items()} == {"flag": [True], "x": [[1, 2]]}


def test_the_type_is_that_of_most_samples_and_a_fraction_puts_floats_first():
    candidates, lengths = infer([[], "junk", [[1, 2, 3]], [[1, 2]] * 3, [[1, 2]] * 3, [[0.5, 1]]], "bfloat16")
    assert list(map(str, candidates)) == ["float32[2]", "int64[2]", "int64[3]", "float32[3]"]
    assert lengths == [1, 3, 3, 1]


@pytest.mark.parametrize("given", [3, 3.0, "3", " 3.0 ", np.int32(3)])
def test_max_steps_reads_the_same_in_any_spelling(given):
    assert max_steps({"max_steps": given}) == 3


@pytest.mark.parametrize("given", [0, "-1", 2.5, "x", [1, 2], {"a": 1}, True, np.True_, 2**63, float("nan")])
def test_a_bad_max_steps_is_quoted(given):
    with pytest.raises(InputError) as caught:
        max_steps({"max_steps": given})
    assert str(caught.value) == f"max_steps should be a whole number, 1 or more, not {given!r}"
