import torch

from stepline.workers.models.rng import Rng, stage_keys


def rng(keys, position=0):
    keys = torch.as_tensor(keys)
    return Rng(stage_keys(keys, 0), torch.full_like(keys, position))


def test_a_row_draws_the_same_in_any_batch_and_any_grouping():
    together, alone = rng([5, 6, 7]), rng([6])
    pieces = torch.cat([alone.uniform(3), alone.uniform(300), alone.uniform(1)], 1)
    assert torch.equal(together.uniform(304)[1:2], pieces)


def test_keys_positions_and_stages_give_unrelated_draws():
    other_stage = Rng(stage_keys(torch.tensor([1]), 1), torch.tensor([0]))
    draws = torch.cat([each.normal(20_000) for each in (rng([1]), rng([2]), rng([1], 1), other_stage)])
    torch.testing.assert_close(draws.cov(), torch.eye(4), atol=0.04, rtol=0)


def test_uniform_stays_below_one():
    draws = rng([1]).uniform(50_000)
    assert draws.min() >= 0 and draws.max() < 1 and abs(draws.float().mean() - 0.5) < 0.01


def test_categorical_follows_the_softmax_and_stays_in_range(device):
    chances = torch.tensor([0.0, 0.1, 0.0, 0.6, 0.3, 0.0], device=device)
    logits = chances.log().expand(20_000, -1).clone()
    logits[0] = torch.nan
    drawn = rng(torch.arange(20_000, device=device)).categorical(logits)
    assert 0 <= drawn[0] < 6
    shares = drawn[1:].bincount(minlength=6) / 20_000
    torch.testing.assert_close(shares, chances, atol=0.015, rtol=0)
    assert shares[chances == 0].sum() == 0
