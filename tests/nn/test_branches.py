"""Branches equals the loop, whatever the caller does with it."""

import io
import pickle
import threading
from copy import deepcopy

import pytest
import torch
from nn.twins import CALLS, Net, Plain, compare, convs, inference, loss_of, mlps, training
from torch import nn
from torch.utils.checkpoint import checkpoint

from stepline import Branches
from stepline.nn import gpu
from stepline.nn.branches import cache, graphs


def test_it_is_a_module_list_and_runs_on_the_cpu():
    modules, x = convs(), torch.randn(3, 5, 12)
    branches = Branches(modules, dim=1)
    assert list(branches.state_dict()) == list(nn.ModuleList(modules).state_dict())
    for _ in range(CALLS):
        assert torch.equal(branches(x), torch.cat([module(x) for module in modules], 1))
    assert torch.equal(branches[1:3](x), torch.cat([modules[1](x), modules[2](x)], 1))


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="3 branches take one input for all or one each; got 2"):
        Branches(mlps())(torch.ones(1, 6), torch.ones(1, 6))
    with pytest.raises(TypeError, match="dim must be"):
        Branches(mlps(), dim="1")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dim", [1, None])
def test_kept_outputs_equal_the_loops(graphed, mode, dim):
    compare(convs(), graphed, inference(3, 5, 12, mode=mode), dim)


@pytest.mark.parametrize(
    ("make", "shape", "inputs", "dim"),
    [
        (convs, (3, 5, 12), 1, 1),
        (lambda: [Net(), Net()], (3, 1, 12, 12), 1, None),
        (lambda: [Net(), Net()], (3, 1, 12, 12), 2, None),
        (lambda: [Net()] * 3, (3, 1, 12, 12), 3, None),
        (lambda: mlps(nn.Dropout(0.5), count=10), (4, 6), 1, 0),
        (lambda: mlps(nn.BatchNorm1d(8)), (9, 6), 1, None),
        (lambda: mlps(nn.BatchNorm1d(8), nn.Dropout(0.3), count=1) * 3, (9, 6), 3, None),
        (lambda: [nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)) for _ in range(2)], (4, 6), 1, 1),
        (lambda: [Branches(mlps(), 1), *mlps()], (4, 6), 1, 1),
        (lambda: [nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True) for _ in range(2)], (2, 5, 8), 1, 2),
    ],
    ids=[
        *("convs", "nets", "own inputs", "one net repeated", "dropout", "batch norm", "shared batch norm"),
        *("spectral norm", "nested", "attention"),
    ],
)
def test_training_follows_the_loop(graphed, make, shape, inputs, dim):
    compare(make(), graphed, training(*shape, inputs=inputs), dim)


def test_outputs_with_nodes_of_their_own_share_one_replay(graphed, monkeypatch):
    def script(model, randn):
        for _ in range(CALLS):
            x = randn(4, 6).requires_grad_()
            loss_of(model(x.exp(), x.sin(), x)).backward()
            yield x.grad

    monkeypatch.setattr(graphs, "_differentiate_eagerly", None)
    compare(mlps(count=1) * 2 + mlps(count=1), graphed, script)


def test_gradients_accumulate(graphed):
    def script(model, randn):
        for _ in range(CALLS + 2):
            loss_of(model(randn(4, 6))).backward()
            yield model[0][0].weight.grad.clone()

    compare(mlps(), graphed, script)


@pytest.mark.parametrize("calls", [2, 7])
def test_many_calls_before_one_backward(graphed, calls):
    def script(model, randn):
        for _ in range(CALLS + 1):
            x = first = randn(4, 6).requires_grad_()
            for _ in range(calls):
                x = model(x)
            loss_of(x).backward()
            yield x, first.grad

    model = compare(mlps(count=2), graphed, script, dim=1)
    assert 2 <= len(model.explain()) <= cache.MOST_AWAITING_BACKWARD


def test_a_retained_graph_outlives_later_calls(graphed):
    def script(model, randn):
        for _ in range(CALLS):
            (loss := loss_of(model(randn(4, 6)))).backward(retain_graph=True)
            loss_of(model(randn(4, 6))).backward()
            loss.backward()
            with pytest.raises(RuntimeError, match="a second time"):
                loss.backward()
            yield loss

    compare(mlps(), graphed, script, dim=1)


@pytest.mark.parametrize("shows", ["nothing", "a hook", "a graph behind"])
def test_each_output_has_a_backward_of_its_own(graphed, shows):
    def script(model, randn):
        if shows == "a hook":
            model[1][0].weight.register_hook(lambda gradient: 2 * gradient)
        for _ in range(CALLS):
            model.zero_grad()
            a, b = randn(4, 6).requires_grad_(), randn(4, 6).requires_grad_()
            first, second, _ = model(a, b.exp() if shows == "a graph behind" else b, a)
            loss_of(first).backward()
            yield [parameter.grad is None for parameter in model.parameters()], b.grad
            with torch.no_grad():
                model[0][2].weight.mul_(0.9)
            loss_of(second.mul_(3)).backward()
            with pytest.raises(RuntimeError, match="a second time"):
                loss_of(second).backward()
            yield a.grad, b.grad

    compare(mlps(), graphed, script)


@pytest.mark.parametrize("dim", [1, None])
def test_a_gradient_penalty(graphed, dim):
    def script(model, randn):
        for _ in range(CALLS):
            x = randn(9, 6).requires_grad_()
            loss = loss_of(model(x))
            (slope,) = torch.autograd.grad(loss, x, create_graph=True)
            (loss + 100 * slope.square().sum()).backward()
            yield slope, x.grad

    compare(mlps(nn.BatchNorm1d(8), nn.Dropout(0.2)), graphed, script, dim, atol=1e-3, rtol=1e-3)


def test_transforms_and_checkpoints(graphed):
    def script(model, randn):
        for _ in range(CALLS):
            x = randn(2, 6).requires_grad_()
            yield torch.autograd.functional.jacobian(model, x, vectorize=True)
            yield torch.func.vmap(model)(randn(3, 2, 6))
            for reentrant in (True, False):
                loss_of(checkpoint(model, x, use_reentrant=reentrant)).backward()
            yield x.grad

    compare(mlps(), graphed, script, dim=1)


def test_changing_what_backward_needs_raises_only_where_the_loop_does(graphed):
    def script(model, randn):
        for _ in range(CALLS):
            x = randn(4, 6)
            x += model(x)
            loss_of(x).backward()
            y = model(x.detach())
            with torch.no_grad():
                model[0][1][2].weight.add_(0.1)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss_of(y).backward()
            model.zero_grad()
            yield x

    compare([nn.Sequential(nn.Sigmoid(), mlp) for mlp in mlps(count=2)], graphed, script, dim=1)


def test_batch_sizes_and_modes_alternate(graphed):
    def script(model, randn):
        for _ in range(CALLS):
            for size in (4, 7):
                loss_of(model.train()(randn(size, 6))).backward()
                with torch.no_grad():
                    yield model.eval()(randn(size, 6)), model.train()(randn(6, size).t())

    model = compare(mlps(nn.BatchNorm1d(8), nn.Dropout(0.5)), graphed, script, dim=1)
    assert len(model.explain()) == 6


def test_autocast_sees_updated_weights(graphed):
    def script(model, randn):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for step in range(2 * CALLS):
            optimizer.zero_grad()
            with torch.autocast(graphed, torch.bfloat16, enabled=step % 2 == 0):
                y = model(randn(4, 6))
            loss_of(y).backward()
            optimizer.step()
            yield y

    compare(mlps(), graphed, script, dim=1, atol=1e-2, rtol=1e-2)


def test_one_long_autocast_block_gets_a_graph(graphed):
    with torch.autocast(graphed, torch.bfloat16):
        compare(mlps(), graphed, inference(4, 6), dim=1)


def test_it_compiles_as_the_loop():
    branches, x = Branches(mlps(), 1), torch.randn(4, 6)
    torch.testing.assert_close(torch.compile(branches, backend="eager", fullgraph=True)(x), branches(x))


def test_a_graph_that_measures_slower_is_not_used(graphed, monkeypatch):
    monkeypatch.setattr(gpu.Streams, "seconds", lambda *_: 1.0)
    compare(mlps(), graphed, training(4, 6), runs_as="plain loop, because a graph measured no faster")


def test_a_shape_that_runs_as_the_loop_skips_the_checks_and_leaves_others_their_graphs(graphed, monkeypatch):
    branches, looks, key = Branches(mlps(), 1).to(graphed), [], cache._signature
    small, large = (torch.randn(size, 6, device=graphed) for size in (1, 4))
    with torch.no_grad():
        [branches(large) for _ in range(CALLS)]
        monkeypatch.setattr(gpu.Streams, "seconds", lambda *_: 1.0)
        [branches(small) for _ in range(CALLS)]
        monkeypatch.setattr(cache, "_signature", lambda *call: looks.append(len(call[2][0])) or key(*call))
        [branches(x) for x in [small, large] * 9]
    assert looks == [4] * 9


def test_freezing_and_thawing(graphed):
    def script(model, randn):
        for frozen in (True, False, True):
            model[1].requires_grad_(not frozen)
            for _ in range(CALLS):
                model.zero_grad()
                loss_of(y := model(randn(4, 6))).backward()
                yield y[1].requires_grad, [parameter.grad for parameter in model.parameters()]

    compare(mlps(), graphed, script)


def test_moving_copying_and_saving(graphed):
    def script(model, randn):
        yield from training(4, 6)(model, randn)
        torch.save(model, file := io.BytesIO())
        for other in (deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
            yield from training(4, 6)(other, randn)
            model.load_state_dict(other.state_dict())
            yield model(randn(4, 6).requires_grad_())
        model.double()
        yield [model(randn(4, 6).double()) for _ in range(CALLS)]
        model.float().cpu().to(graphed)
        yield from training(4, 6)(model, randn)

    compare(mlps(), graphed, script, dim=1)


def test_a_module_that_release_0_3_saved_still_loads():
    cache_as_pickled = b"cstepline.nn.branches.cache\nCache\n)R."
    branches, x = Branches(mlps(), 1), torch.randn(4, 6)
    vars(branches)["_cache"] = pickle.loads(cache_as_pickled)
    assert torch.equal(branches(x), Plain(branches, 1)(x))


def test_threads_share_one_module(graphed):
    branches = Branches(mlps(), 1).to(graphed)
    plain, wrong = Plain(branches, 1), []

    @torch.no_grad()
    def work():
        stream = torch.cuda.Stream() if graphed == "cuda" else None
        with torch.cuda.stream(stream):
            pairs = [(x := torch.randn(4, 6, device=graphed), branches(x)) for _ in range(30)]
            wrong.append(sum(not torch.allclose(y, plain(x), atol=1e-5) for x, y in pairs))

    threads = [threading.Thread(target=work) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert wrong == [0] * 4
    assert "one graph" in branches.explain()[0]


def test_ever_new_shapes_keep_a_bounded_number_of_graphs(graphed, monkeypatch):
    monkeypatch.setattr(cache, "MOST_PLANS", 3)
    branches = Branches(mlps(count=2), 1).to(graphed)
    with torch.no_grad():
        for size in range(1, 30):
            for _ in range(10):
                branches(torch.randn(size, 6, device=graphed))
    # Two more were captured, and then it waits longer than any of these shapes lasts.
    assert [line.split(",")[0] for line in branches.explain()] == ["float32[3", "float32[4", "float32[5"]


def test_graphs_keep_to_their_share_of_memory(graphed, monkeypatch):
    branches = Branches(mlps(count=2), 1).to(graphed)
    monkeypatch.setattr(cache._streams_on(branches[0][0].weight.device), "budget", 50_000)
    with torch.no_grad():
        for size in (150, 151, 1000):
            for _ in range(10):
                branches(torch.randn(size, 6, device=graphed))
    assert branches.explain() == [
        "float32[151, 6] without gradients: one graph",
        "float32[1000, 6] without gradients: plain loop, because a graph would hold too much memory",
    ]
