"""Splitting a text, also while it is being written."""

import random
import time

import pytest

from stepline.runtime.parts import Draft, Outcome, SplitRun, join_values
from stepline.runtime.tasks import Loop, Promise, QueryFailure
from stepline.workers.errors import ModelError
from stepline.workers.splitting import lines, sentences, split_text


@pytest.mark.parametrize(
    "parts",
    [
        ["Dr. Lee paid 3.50 for it, e.g. in coins.", "Why?!", "J. R. Smith knows…", "so do I.", "Well."],
        ['"Why?" he asked.', '"Because."', "She left (at last.)", "The end"],
        ["1. Buy milk.", "It was 1999.", "Go"],
        ["你好。", "「再见！」", "好"],  # noqa: RUF001
    ],
)
def test_sentences(parts):
    assert sentences(" ".join(parts)) == parts == sentences("\n \n".join(parts))


def test_a_splitter_must_return_pieces_of_the_text():
    assert split_text(lines, " a\r\n\nb ") == (["a", "b"], [" ", "\r\n\n", " "])
    for splitter in (str.upper, lambda text: [text.upper()], lambda text: text.split()[::-1]):
        with pytest.raises(ModelError, match="should return"):
            split_text(splitter, "a b")


@pytest.mark.parametrize("text", [".", "\n ", "a.", '."', " "])
def test_splitting_takes_linear_time(text):
    began = time.process_time()
    sentences(text * 200_000)
    assert time.process_time() - began < 5  # Quadratic time would be minutes.


@pytest.mark.parametrize("is_urgent", [False, True])
def test_any_drafts_give_the_result_of_the_finished_text(is_urgent):
    early = sum(_follow_drafts(random.Random(seed), is_urgent) for seed in range(400))
    assert early > 100


def _follow_drafts(draw, is_urgent):
    """Drafts are mostly the text's beginning, and parts end in any order. Returns whether a part ran early."""
    final = "".join(draw.choices(["a", "b", "c", "\n", "\n", "x"], [9, 9, 9, 9, 9, 1], k=draw.randint(0, 30)))
    loop, text, pending, heard, is_steady = Loop(), Draft(), [], [], True

    async def later(value):
        pending.append(promise := Promise())
        await promise
        return value

    async def run_part(number, part, listener):
        listener(await later(f"{number}{part}"))
        if "x" in part:
            raise QueryFailure("x")
        return Outcome(await later(part.upper()))

    run = SplitRun(loop, "stage", run_part, heard.append, is_urgent, 1 if is_urgent else draw.choice([1, 1, 3]))
    task = loop.spawn(run.run(text, lambda value: later(split_text(lines, value)), None), lambda: None)
    for size in range(len(final)):
        is_odd = draw.random() < 0.04
        is_steady &= not is_odd
        text.publish(final[:size].replace("a", "x\n") if is_odd else final[:size])
        for _ in range(draw.randint(0, 4)):
            loop.run()
            if pending:
                pending.pop(draw.randrange(len(pending))).set(None)
    ran_early = bool(run._launched)
    text.publish(final, is_final=True)
    while loop.run() or pending:
        pending.pop(draw.randrange(len(pending))).set(None)

    assert task.is_set
    if isinstance(task.value, QueryFailure):
        assert "x" in final if task.value.reason == "x" else is_urgent and not is_steady
    else:
        outcomes, found = task.value
        assert join_values([each.value for each in outcomes], found.separators) == final.upper() and "x" not in final
        assert heard == [f"{number}{part}" for number, part in enumerate(lines(final))]
    return ran_early
