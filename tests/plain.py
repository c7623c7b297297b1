"""Comparing a pipeline with the plain loop."""

import copy

import torch

from stepline import Stage
from stepline.runtime.inputs import query_key
from stepline.workers.models.plain_loop import PlainLoop, join, split
from stepline.workers.values import each


def plain(chain, sequence, id=0, max_steps=None, **context):
    """`chain` is (model, settings) pairs. Returns the output's steps, and whether any stage cut them short."""
    steps, truncated = split(each(lambda x: x[None], sequence)), False
    with torch.no_grad():
        for index, (model, settings) in enumerate(chain):
            loop = PlainLoop(copy.deepcopy(model), Stage("unused.py:model", **settings).settings, index)
            steps = loop(steps, query_key(0, id), context, max_steps)
            truncated |= loop.truncated
    return steps, truncated


def assert_matches(output, chain, sequence, tolerance=1e-5, truncated=None, **query):
    steps, was_cut = plain(chain, sequence, **query)
    assert truncated in (None, was_cut)
    if not steps:
        assert all(len(part) == 0 for part in (output.values() if isinstance(output, dict) else [output]))
        return
    expected = each(lambda x: x[0], join(steps)) if chain[-1][1].get("keep") == "last" else join(steps)
    widened = each(lambda x: x.float() if x.is_floating_point() else x, output)
    torch.testing.assert_close(widened, expected, atol=tolerance, rtol=0)


def stages(chain, device="cpu", **common):
    return [Stage(model, **{"device": device, **common, **settings}) for model, settings in chain]


def tokens(length, seed=0, below=50):
    return torch.randint(below, (length,), generator=torch.Generator().manual_seed(seed))
