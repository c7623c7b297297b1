"""Short queries are admitted, sent and finished many at a time, and nothing but the speed may show that."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import zoo
from plain import assert_matches, stages, tokens

from stepline import Pipeline, QueryError

SIZES = {"takes": "int64", "slots": 32, "chunk": 4}
CHAIN = [(zoo.Hash(), SIZES)]


def short_sequences(count, seed=0):
    chance = random.Random(seed)
    return [tokens(chance.randint(1, 12), number, below=38) for number in range(count)]


def in_one_buffer(sequences):
    buffer = torch.zeros(max(map(len, sequences)), dtype=torch.long)
    return (buffer[: len(sequence)].copy_(sequence) for sequence in sequences)


FORMS = [
    list,
    in_one_buffer,
    lambda sequences: tuple(sequence.tolist() for sequence in sequences),
    lambda sequences: [sequence.int().numpy() for sequence in sequences],
]


def outcomes(outputs, count):
    for _ in range(count):
        try:
            yield next(outputs)
        except QueryError as error:
            yield error
    assert next(outputs, None) is None


@pytest.mark.parametrize(
    "chain",
    [
        [(zoo.Dice(), SIZES), (zoo.FloatHash(), {"slots": 5, "replicas": 2})],
        [(zoo.Hash(), SIZES), (zoo.Tagger(), {}), (zoo.Splitter(), {})],
        [(zoo.Tagger(), SIZES | {"replicas": 2}), (zoo.Splitter(), {"keep": "last"})],
        [(zoo.Dice(), SIZES | {"keep": "last"})],
    ],
    ids=["draws", "dicts", "last dict", "last"],
)
def test_short_queries_equal_the_plain_loop(chain):
    sequences = short_sequences(80)
    sequences[50] = tokens(1100)  # Longer than its window.
    with Pipeline(stages([(zoo.with_late_fences(model), settings) for model, settings in chain])) as pipe:
        first, *others = (list(pipe.map(form(sequences))) for form in FORMS)
    for number, (sequence, output) in enumerate(zip(sequences, first, strict=True)):
        assert_matches(output, chain, sequence, id=number)
    torch.testing.assert_close(others, [first] * len(others))


def test_all_queries_get_the_fields_of_their_map():
    chain, sequences = [(zoo.Speaker(), SIZES | {"context": {"speaker": "int64[2]"}})], short_sequences(50)
    with Pipeline(stages(chain)) as pipe:
        for sequence, output in zip(sequences, pipe.map(sequences, speaker=[3, 4]), strict=True):
            assert_matches(output, chain, sequence, speaker=torch.tensor([3, 4]))
        assert all("has no speaker" in str(error) for error in outcomes(pipe.map(sequences), 50))


def test_each_output_has_memory_of_its_own(device):
    sequences = short_sequences(100)
    with Pipeline(stages(CHAIN, device)) as pipe:
        outputs = list(pipe.map([sequence.to(device) for sequence in sequences]))
    for sequence, output in zip(sequences, outputs, strict=True):
        assert_matches(output, CHAIN, sequence)
        assert output.untyped_storage().nbytes() == output.nbytes


def test_an_odd_sequence_among_short_ones_is_treated_as_it_is_alone():
    odd = [[], [0.5], [400], [[1]], "1 2", None, {"a": [1]}, 3, [1, [2]], [2**63], [True], [2.0]]
    odd += [torch.tensor(each) for each in ([], [0.5], [400], [[1]], 3, [True], [2.0])]
    chain = [(zoo.Lookup(400), SIZES)]
    with Pipeline(stages(chain)) as pipe:
        for value, usual in itertools.product(odd, ([7, 8], torch.tensor([7, 8]))):
            alone = pipe.submit(value)
            *before, found, after = outcomes(pipe.map([*[usual] * 5, value, usual]), 7)
            assert all(output.tolist() == [7, 8] for output in (*before, after))
            assert str(found) == str(alone.exception() or alone.result())


@pytest.mark.parametrize(("how", "cause"), [("raise", "ValueError: poisoned"), ("die", "while this query ran alone")])
def test_a_query_that_fails_among_short_ones_fails_alone(how, cause):
    sequences = short_sequences(400)
    sequences[50] = torch.tensor([1] * 9 + [zoo.POISON])
    with Pipeline(stages([(zoo.Faulty(how), SIZES)])) as pipe:
        found = list(outcomes(pipe.map(sequences), len(sequences)))
    assert cause in str(found.pop(50))
    for sequence, output in zip(sequences[:50] + sequences[51:], found, strict=True):
        assert_matches(output, CHAIN, sequence)


def test_dropping_a_map_frees_its_indices():
    sequences = short_sequences(40)
    with Pipeline(stages(CHAIN)) as pipe:
        for _ in range(15):
            read = itertools.count()
            outputs = pipe.map(sequences[next(read) % 40] for _ in itertools.count())
            for sequence, output in zip(sequences, outputs, strict=False):
                assert_matches(output, CHAIN, sequence)
            assert next(read) < 2000
            del outputs
        assert len(list(pipe.map(sequences))) == 40


def test_an_endless_map_leaves_room_for_other_callers():
    with Pipeline(stages([(zoo.Slow(0.001), SIZES)])) as pipe, ThreadPoolExecutor(1) as thread:
        outputs = pipe.map(itertools.repeat([1, 2]))
        next(outputs)
        other = thread.submit(lambda: [pipe.submit([5]).result().item() for _ in range(5)])
        while not other.done():
            next(outputs)
    assert other.result() == [6] * 5


def test_a_slow_input_does_not_wait_for_others():
    def slowly():
        for number in range(1, 4):
            time.sleep(0.01)
            yield [number]
            while pipe.report().stages[0].steps < number:
                time.sleep(0.01)

    with Pipeline(stages(CHAIN)) as pipe:
        assert [output.item() for output in pipe.map(slowly())] == [2, 3, 4]
