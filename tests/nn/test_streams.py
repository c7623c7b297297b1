"""What only a GPU can show: stream order, and captures beside other threads and other graphs."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from nn.twins import CALLS, compare, convs, loss_of, mlps
from torch import nn

from stepline import Branches, Shared
from stepline.workers.cuda import graphs

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("graphed", ["cuda"], indirect=True)]


def late(value):
    """A tensor that holds NaN until the current stream has idled for some milliseconds."""
    result = torch.full_like(value, float("nan"))
    torch.cuda._sleep(10_000_000)
    return result.copy_(value)


def warm_stream(work):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    stream.synchronize()
    return stream


def test_branches_wait_for_slow_inputs_and_gradients(graphed):
    def script(model, randn):
        stream = warm_stream(lambda: None)
        with torch.cuda.stream(stream):
            for _ in range(CALLS + 2):
                x = late(randn(3, 5, 12)).requires_grad_()
                (y := model(x)).backward(late(randn(3, 16, 1)))
                yield y.clone(), x.grad.clone()
        stream.synchronize()

    compare(convs(), graphed, script, dim=1)


def test_calls_from_two_streams_do_not_overlap(graphed):
    def script(model, randn):
        streams, results = [warm_stream(lambda: None) for _ in range(2)], []
        for step in range(4 * CALLS):
            with torch.no_grad(), torch.cuda.stream(streams[step % 2]):
                x = randn(2000, 6)
                results.append(model(x if step % 4 else late(x)))
        torch.cuda.synchronize()
        yield results

    compare(mlps(), graphed, script, dim=1)


def test_branches_inside_the_callers_own_graph(graphed):
    branches, x = Branches(mlps(), 1).cuda().requires_grad_(False), torch.randn(4, 6, device="cuda")
    stream = warm_stream(lambda: [branches(x) for _ in range(CALLS)])
    graph, y = graphs.capture(lambda: branches(x), stream)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, torch.cat([module(x) for module in branches], 1))


def test_graphs_survive_the_loss_of_cublas_workspaces(graphed):
    def script(model, randn):
        for _ in range(CALLS + 1):
            loss_of(y := model(randn(8, 4096))).backward()
            yield y
            torch._C._cuda_clearCublasWorkspaces()  # As torch.compile does.
            torch.cuda.synchronize()
        pools = {tuple(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot()}
        assert not isinstance(model, Branches) or graphs._workspace_pool() in pools

    compare([nn.Linear(4096, 8) for _ in range(2)], graphed, script, dim=1)


def test_dropped_branches_and_closed_shared_give_their_memory_back(graphed):
    def use_both():
        branches, x = Branches(mlps(), 1).cuda(), torch.randn(50_000, 6, device="cuda")
        for _ in range(CALLS):
            loss_of(branches(x)).backward()
        with Shared(mlps()[0].cuda().eval(), max_batch=4) as shared:
            shared(x[None])
        return shared

    reserved = []
    for _ in range(3):
        closed = use_both()
        gc.collect()
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert closed.explain() == []
    assert reserved[2] <= reserved[0]


def test_shared_takes_slow_streams_and_the_cpu(graphed):
    model = mlps()[0].cuda().eval()

    def work(thread):
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs, results = torch.randn(10, 1, 6, device="cuda"), []
            for x in inputs:
                results.append(late(shared(late(x) if thread else x.cpu())))  # Read late, and dropped at once.
            torch.testing.assert_close(torch.stack(results), model(inputs), rtol=1e-4, atol=1e-5)

    torch.cuda.synchronize()
    with Shared(model, max_batch=8) as shared, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
        assert "on graphs" in shared.explain()[0]


@pytest.mark.parametrize("capture", [graphs.capture, graphs.capture_without_draws])
def test_a_failed_capture_leaves_everything_usable(graphed, capture):
    x, pool = torch.ones(4, device="cuda"), torch.cuda.graph_pool_handle()
    stream = warm_stream(lambda: x * 2)
    for work in (lambda: (x * 2).sum().item(), lambda: x.nonzero(), lambda: x.cpu()):
        with pytest.raises(graphs.CaptureError):
            capture(work, stream, pool if capture is graphs.capture else None)
        gc.collect()
    with pytest.raises(ZeroDivisionError):
        capture(lambda: x * 2 + 1 / 0, stream)
    assert torch.rand(4, device="cuda").sum() > 0
    graph, y = capture(lambda: x * 2, stream, pool)
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [6] * 4


@pytest.mark.parametrize(
    ("capture", "make"), [(graphs.capture, torch.ones), (graphs.capture_without_draws, torch.rand)]
)
def test_other_threads_read_values_during_a_capture(graphed, capture, make):
    x, found = torch.ones(4, device="cuda"), []

    def work():
        thread = threading.Thread(target=lambda: found.append(make(4, device="cuda").sum().item()))
        thread.start()
        thread.join()
        return x * 2

    graph, y = capture(work, warm_stream(work))
    graph.replay()
    assert len(found) == 2
    assert y.tolist() == [2] * 4
