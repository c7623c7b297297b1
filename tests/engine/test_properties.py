"""Random chains, through real processes, against the plain loop."""

import random

import pytest
import torch
import zoo
from plain import assert_matches, plain, stages, tokens

from stepline import Pipeline, QueryError

FORMS = [
    (zoo.Hash, {}),
    (zoo.FloatHash, {}),
    (zoo.OnSelf, {"state": ["total", "recent"]}),
    (zoo.InPlace, {}),
    (zoo.Dropper, {}),
    (zoo.Burster, {}),
    (zoo.Double, {}),
    (lambda: zoo.mirror, {"per": "query"}),
    (zoo.Talker, {"generate": {"max_steps": 23, "stop": [3, 50]}}),
    (zoo.Prefilled, {"generate": {"max_steps": 17, "stop": 9}}),
    (zoo.Dice, {}),
    (zoo.Dice, {"generate": {"max_steps": 12}}),
    (zoo.Speaker, {"context": {"speaker": "int64[2]"}}),
    (lambda: zoo.mirror_batch, {"per": "batch"}),
]


def random_chain(seed):
    chance = random.Random(seed)
    # Each form comes up in turn, so that a few seeds cover them all.
    forms = [FORMS[seed % len(FORMS)], *chance.choices(FORMS, k=chance.randint(1, 3))]
    chance.shuffle(forms)
    return [
        (
            build(),
            {
                "slots": chance.choice([1, 2, 3, 7, 20]),
                "chunk": chance.choice([1, 2, 3, 5, 16]),
                "replicas": chance.choice([1, 1, 1, 2, 3]),
                "keep": "last" if chance.random() < 0.15 else "all",
                **settings,
            },
        )
        for build, settings in forms
    ]


def check_random_queries(pipe, chain, seed):
    chance = random.Random(seed)
    has_speaker = any("context" in settings for _, settings in chain)
    queries = []
    for number in range(40):
        sequence = tokens(chance.choice([0, 1, 2, chance.randrange(20), chance.randrange(80)]), seed * 100 + number)
        fields = {"id": number, "max_steps": chance.choice([None, 1, 6, 1000])}
        if has_speaker:
            fields["speaker"] = tokens(2, number)
        queries.append((sequence, fields, pipe.submit(sequence, **fields)))
        if chance.random() < 0.2:
            chance.choice(queries)[2].cancel()
        if chance.random() < 0.1 and not (earlier := chance.choice(queries)[2]).cancelled():
            earlier.exception(60)
    checked = 0
    for sequence, fields, future in queries:
        if future.cancelled():
            continue
        if future.exception(60):
            with pytest.raises(QueryError, match="its input is empty"):
                future.result()
            with pytest.raises(ValueError, match="at least one input step"):
                plain(chain, sequence, **fields)
        elif not reaches_per_query_empty(chain, sequence, fields):
            assert_matches(future.result(), chain, sequence, truncated=future.truncated, **fields)
            checked += 1
    assert checked
    assert pipe.report().restarts == 0


def reaches_per_query_empty(chain, sequence, fields):
    """The plain loop's list of no steps has no type to call a per-query stage with; another test covers that."""
    return any(
        "per" in settings and not plain(chain[:i], sequence, **fields)[0] for i, (_, settings) in enumerate(chain)
    )


@pytest.mark.parametrize("seed", range(14))
@pytest.mark.sweep(first=7)
def test_any_chain_equals_the_plain_loop(seed):
    chain = random_chain(seed)
    with Pipeline(stages(chain), placement="streams" if seed % 4 == 3 else "processes") as pipe:
        check_random_queries(pipe, chain, seed)


@pytest.mark.parametrize("seed", range(14, 28))
@pytest.mark.sweep(first=6)
def test_order_holds_when_the_device_lags_behind_the_host(seed):
    chain = random_chain(seed)
    with Pipeline(stages([(zoo.with_late_fences(model), settings) for model, settings in chain])) as pipe:
        check_random_queries(pipe, chain, seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(14))
def test_any_chain_equals_the_plain_loop_on_a_gpu(seed):
    chain = [(model, {**settings, "replicas": min(settings["replicas"], 2)}) for model, settings in random_chain(seed)]
    setup = [{}, {"mps": "off"}, {"placement": "streams"}][seed % 3]
    if seed % 5 == 4:
        chain[1][1]["device"] = "cpu"
    with Pipeline(stages(chain, "cuda"), **setup) as pipe:
        check_random_queries(pipe, chain, seed)
        for (_, settings), stage in zip(chain, pipe.report().stages, strict=True):
            assert stage.graphs == (settings.get("device") != "cpu" and settings.get("per") != "query")


def test_a_live_stream_equals_the_plain_loop_beside_a_batch(device):
    chain = [(zoo.FloatHash(), {"chunk": 4}), (zoo.Burster(), {"chunk": 3}), (zoo.InPlace(), {"chunk": 8})]
    with Pipeline(stages(chain, device, slots=4)) as pipe:
        others = [pipe.submit(tokens(90, seed)) for seed in range(6)]
        for length in (1, 2, 37):
            output = torch.cat(list(pipe.stream(iter(tokens(length)))))
            assert_matches(output, chain, tokens(length))
        for seed, future in enumerate(others):
            assert_matches(future.result(), chain, tokens(90, seed))
