"""What names mean, and what travels on each edge."""

import pytest

from stepline.config import load_config
from stepline.config.graph import Graph, Members, columns_read, reads_query
from stepline.config.names import check_columns
from stepline.errors import SetupError

STEPS, TEXT = Members(False, False), Members(True, True)


@pytest.fixture
def load(tmp_path):
    def write(*stages):
        (tmp_path / "job.yaml").write_text("stages:\n" + "".join(f"  - {{{stage}}}\n" for stage in stages))
        return load_config(tmp_path / "job.yaml")

    return write


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ("model: m.py:B, reads: C", "reads names C, which is a later stage"),
        ("model: m.py:B, reads: [A, B]", "reads names B, which is the stage itself"),
        ("model: hf:B, prompt: '{input} {C}'", "prompt names C, which is a later stage"),
        ("model: m.py:A, reads: A", "means two things"),
        ("model: m.py:B, name: A", "two stages are called A"),
        ("model: m.py:B, reads: query, via: steps", "there is none"),
        ("model: m.py:B, reads: [A, A]", "names something twice"),
        ("model: m.py:B, reads: [A], split: lines", "split takes one text"),
        ("model: m.py:B, split: words", "not sentences, lines or file.py:function"),
        ("model: hf:B, split: lines, prompt: '{topic}'", "prompt must contain {input}"),
        ("model: m.py:B, per: value, slots: 2", "slots does not apply to per: value"),
        ("model: m.py:B, sample_rate: 8000", "only for a stage with save"),
        ("model: m.py:B, name: output, save: '{id}.npy'", "that name is taken"),
    ],
)
def test_a_graph_that_cannot_be_is_refused_with_its_line(load, second, cause):
    with pytest.raises(SetupError, match=f"job.yaml, line 3: .*{cause}"):
        load("model: m.py:A", second, "model: m.py:C")


def test_a_name_must_be_a_stage_or_a_column_and_not_both(load):
    config = load("model: hf:A, prompt: '{question} {{literal}}'", "model: m.py:B, reads: [A, topic]")
    assert columns_read(config) == ["question", "topic"] and not reads_query(config)
    check_columns(config, ["question", "topic", "B"], "in.csv")
    with pytest.raises(SetupError, match=r"line 2: A: prompt names question, .* did you mean questions\?"):
        check_columns(config, ["questions", "topic"], "in.csv")
    with pytest.raises(SetupError, match=r"line 3: B: reads names A, which is both a stage and a column of in.csv"):
        check_columns(config, ["question", "topic", "A"], "in.csv")


@pytest.mark.parametrize(
    ("first", "second", "members", "via", "in_ring"),
    [
        ("model: m.py:A", "model: hf:B", [STEPS, TEXT], "steps", True),
        ("model: m.py:A", "model: hf:B", [TEXT, TEXT], "value", False),
        ("model: hf:A", "model: hf:B, via: steps", [TEXT, TEXT], "steps", True),
        ("model: m.py:A", "model: m.py:B, split: lines", [TEXT, TEXT], "value", False),
        ("model: m.py:A, split: lines", "model: m.py:B", [TEXT, STEPS], "steps", False),
        ("model: m.py:A", "model: m.py:B", [Members(joins=True), STEPS], "steps", False),
        ("model: m.py:A", "model: m.py:B, per: value", [STEPS, TEXT], "value", False),
        ("model: m.py:A, per: value", "model: m.py:B", [TEXT, STEPS], "value", False),
    ],
)
def test_what_travels(load, first, second, members, via, in_ring):
    assert Graph.of(load(first, second), members).nodes[1].reads == (("A", 0, via, in_ring),)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ("model: m.py:B, split: lines", "split needs text, .* A has no decode"),
        ("model: hf:B, system: Be brief", "system needs text"),
        ("model: hf:B, reads: query, prompt: '{input} {A}'", "needs the text of A"),
    ],
)
def test_text_cannot_come_from_a_stage_without_decode(load, second, cause):
    with pytest.raises(SetupError, match=f"line 3: B: .*{cause}"):
        Graph.of(load("model: m.py:A", second), [STEPS, TEXT])


def test_rings_make_segments_and_a_stage_that_nothing_reads_is_carried(load):
    config = load("model: m.py:A", "model: m.py:B", "model: m.py:C, reads: query", "model: m.py:D, reads: A")
    graph = Graph.of(config, [STEPS] * 4)
    assert [[node.index for node in segment] for segment in graph.segments] == [[0, 1, 3], [2]]
    assert graph.carried == {"B": 1, "C": 2} and not graph.is_plain
    assert Graph.of(load("model: m.py:A", "model: m.py:B"), [STEPS] * 2).is_plain
