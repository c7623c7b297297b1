"""Each of Shared's callers gets what the model would have given it alone."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pytest
import torch
import torch.nn.functional as F
from nn.taped_gpu import TapedStreams
from torch import nn

from stepline import SetupError, Shared
from stepline.nn.shared import dispatcher
from stepline.nn.shared.batcher import Call
from stepline.workers.checks.tracing import eagerly
from stepline.workers.checks.watch import CheckTimer

SETTLED = dispatcher.WARMUP_CALLS + 3


def small_net(device):
    layers = (nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(), nn.AdaptiveAvgPool1d(2), nn.Flatten())
    return nn.Sequential(*layers, nn.Linear(8, 3)).to(device).eval()


class Function(nn.Module):
    def __init__(self, function, device="cpu"):
        super().__init__()
        self.function, self.layer, self.table = function, nn.Linear(4, 4), nn.Embedding(9, 4)
        self.to(device).eval()

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def in_threads(count, work):
    start_line = threading.Barrier(count)  # Or one quick thread would do the work of several.
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda thread: (start_line.wait(20), work(thread))[1], range(count), timeout=120))


def assert_each_equals(model, pairs):
    with torch.no_grad():
        torch.testing.assert_close([y for _, y in pairs], [model(x) for x, _ in pairs], rtol=1e-4, atol=1e-5)


def test_concurrent_calls_are_merged_on_the_cpu():
    sizes = []
    model = Function(lambda self, x: time.sleep(0.005) or sizes.append(len(x)) or self.layer(x))
    with Shared(model) as shared:
        results = in_threads(6, lambda _: [(x := torch.randn(1, 4), shared(x)) for _ in range(10)])
    assert max(sizes) >= 5
    assert_each_equals(model, list(chain(*results)))


def test_a_lone_caller_runs_the_model_itself():
    threads = []
    with Shared(Function(lambda self, x: threads.append(threading.current_thread()) or x + 1)) as shared:
        for _ in range(SETTLED):
            shared(torch.randn(1, 4))
    assert threads[-9:] == [threading.current_thread()] * 9


@pytest.mark.parametrize("graphed", ["taped"], indirect=True)
def test_calls_whose_stream_is_busy_come_again(graphed, monkeypatch):
    waits = []
    monkeypatch.setattr(TapedStreams, "current", lambda self: threading.current_thread().name)
    monkeypatch.setattr(TapedStreams, "synchronize", lambda self: waits.append(self.current()) or self.current())
    monkeypatch.setattr(TapedStreams, "busy", lambda self, streams: [name for name in streams if name.endswith("_1")])
    model = small_net(graphed)
    with Shared(model, max_batch=4) as shared:
        shared(torch.randn(1, 2, 8))
        waits.clear()
        results = in_threads(3, lambda _: [(x := torch.randn(1, 2, 8), shared(x)) for _ in range(20)])
    assert {name[-2:] for name in waits} == {"_1"}
    assert_each_equals(model, list(chain(*results)))


def test_kept_results_of_many_sizes_and_shapes(graphed):
    model = small_net(graphed)
    with Shared(model, max_batch=8) as shared:

        def work(thread):
            shapes = [(step % 4 if step % 7 else 11, 2, 8 + thread % 2) for step in range(1, 30)]
            return [(x := torch.randn(shape, device=graphed), shared(x)) for shape in shapes]

        pairs = list(chain(*in_threads(6, work)))
        assert sorted(shared.explain()) == [f"float32[n, 2, {n}]: merged, on graphs of up to 8 rows" for n in (8, 9)]
    assert_each_equals(model, pairs)
    assert all(y.untyped_storage().nbytes() == y.nbytes for _, y in pairs)


@pytest.mark.parametrize("flatten", [torch.Tensor.view, torch.Tensor.reshape])
def test_image_models_keep_their_layout_and_see_new_weights(graphed, flatten):
    def forward(self, x):
        maps = self.convs(x)
        return maps, flatten(maps, len(x), -1)

    model = Function(forward)
    model.convs = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=2))
    with Shared(model.to(graphed).eval(), max_batch=3) as shared:
        for size in (1, 2, 3, 1, 2):
            maps, flat = shared(x := torch.randn(size, 3, 9, 9, device=graphed))
            assert_each_equals(model, [(x, (maps, flat))])
            assert maps.is_contiguous()
            model.convs[2].weight.data.mul_(2)
        assert "on graphs" in shared.explain()[0]


def test_several_arguments_and_nested_results(graphed):
    def forward(self, ids, extras, scale=1):
        hidden = self.table(ids) * extras["mask"][..., None] * scale
        return {"mean": hidden.mean(1), "rest": (hidden.argmax(2), None)}

    model = Function(forward, graphed)
    with Shared(model, max_batch=4) as shared:

        def work(thread):
            for _ in range(SETTLED):
                ids, mask = torch.randint(9, (1, 5), device=graphed), torch.rand(1, 5, device=graphed) > 0.3
                arguments = {"extras": {"mask": mask}, "scale": 1 + thread % 2}
                torch.testing.assert_close(shared(ids, **arguments), model(ids, **arguments))

        in_threads(4, work)
        assert ["on graphs" in line for line in shared.explain()] == [True, True]


def test_a_bad_call_raises_in_its_own_thread(graphed):
    def forward(self, x):
        if x.max() > 100:
            raise ValueError("too large")
        return self.layer(x)

    model = Function(forward, graphed)
    with Shared(model) as shared:

        def work(thread):
            for _ in range(20):
                x = torch.randn(1, 4, device=graphed)
                if thread >= 2:
                    assert_each_equals(model, [(x, shared(x))])
                    continue
                with pytest.raises(ValueError if thread else RuntimeError, match=r"too large|shapes cannot"):
                    shared(x + 1000 if thread else x[:, :3])

        in_threads(5, work)
        assert any("eager, because it reads a value on the host" in line for line in shared.explain())


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda self, x: x - x.mean(0), "affect each other"),
        (lambda self, x: x + 0.01 * x.mean(0), "affect each other"),
        (lambda self, x: x / (1 + x.abs().max()), "affect each other"),
        (lambda self, x: x.cumsum(0), "affect each other"),
        (lambda self, x: x / len(x) + 1, "affect each other"),
        (lambda self, x: F.batch_norm(x[:, None], None, None, training=True), "affect each other"),
        (lambda self, x: x @ x.T, "affect each other"),
        (lambda self, x: x.repeat(1, len(x)), "the shape of the output changes"),
        (lambda self, x: x.sum(), "must be its first dimension"),
        (lambda self, x: x.T[:1], "must be its first dimension"),
    ],
)
@pytest.mark.parametrize("make", [torch.randn, torch.zeros])
def test_a_model_that_mixes_rows_is_refused(function, cause, make):
    with Shared(Function(function)) as shared, pytest.raises(SetupError, match=cause):
        shared(make(1, 4))


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda self, x: x / (x.abs().max() / 500).clamp(min=1), torch.rand(1, 4)),
        (lambda self, x: x + (x.roll(1, 0) + 500).clamp(max=0), torch.rand(1, 4)),
        (lambda self, ids: self.table(ids) * (ids.roll(1, 0) != 8)[..., None], torch.tensor([[1, 2]])),
        (lambda self, x: x.bfloat16() + 0.03 * x.bfloat16().mean(0), torch.tensor([[1.0, 2, 3, 4]])),
    ],
    ids=["loud", "loud and negative", "last token", "within bfloat16's rounding"],
)
def test_mixing_that_the_first_call_does_not_show_is_refused(function, x):
    with Shared(Function(function)) as shared, pytest.raises(SetupError, match="when only other rows do"):
        shared(x)


def merged(shared, *inputs):
    """Run these inputs as one batch, as the background thread does when their calls meet."""
    (signature,) = shared._dispatchers[inputs[0].device]._signatures.values()
    return dispatcher._run_calls([Call(signature, len(x), [x]) for x in inputs])


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (lambda self, x: x + (torch.arange(len(x), device=x.device) >= 20)[:, None], 17),
        (lambda self, x: x + ((x - 7).abs() < 0.01).roll(1, 0), 3),
    ],
    ids=["in a wide batch", "beside one value"],
)
def test_mixing_that_shows_in_a_real_batch_is_refused_from_then_on(graphed, function, rows):
    with Shared(Function(function, graphed), max_batch=32) as shared:
        shared(x := torch.rand(1, 4, device=graphed))
        with pytest.raises(SetupError, match="affect each other"):
            merged(shared, x + 0.5, *(torch.full_like(x, 7) for _ in range(rows - 1)))
        with pytest.raises(SetupError, match="Earlier results may be wrong"):
            shared(x)


def test_a_rare_branch_on_the_whole_batch_is_caught_in_the_batch_that_takes_it(monkeypatch):
    monkeypatch.setattr(CheckTimer, "is_due", lambda *_: False)
    with Shared(Function(lambda self, x: -x if (x == 7).any() else x)) as shared:
        shared(x := torch.rand(1, 4))
        torch.testing.assert_close(merged(shared, x, x + 1), [x, x + 1])
        with pytest.raises(SetupError, match="affect each other"):
            merged(shared, x, torch.full_like(x, 7))


def test_a_model_that_keeps_statistics_is_shown_no_extremes():
    model = Function(lambda self, x: (self.peak.copy_(x.abs().amax(0).maximum(self.peak)), x + 1)[1])
    model.register_buffer("peak", torch.zeros(4))
    with Shared(model) as shared:
        shared(torch.rand(1, 4))
        assert "merged" in shared.explain()[0]
    assert model.peak.max() < 1


def chaotic(self, x):
    y = self.layer(x).sigmoid()
    for _ in range(25):
        y = 3.9 * y * (1 - y)
    return y


def routed(self, x):
    y = torch.zeros_like(x)
    if (chosen := x[:, 0] > 0).any():
        y[chosen] = self.layer(x[chosen])
    return y


@pytest.mark.parametrize("function", [chaotic, routed, lambda self, x: (1 + 1e-7 * self.layer(x)).argmax(1)])
def test_a_right_model_is_never_refused(device, function, monkeypatch):
    monkeypatch.setattr(CheckTimer, "is_due", lambda *_: True)
    with Shared(Function(function, device)) as shared:
        shared(torch.randn(1, 4, device=device))
        for size in (2, 7, 33, 64):
            merged(shared, *torch.randn(size, 1, 4, device=device))
        assert shared.explain()[0].startswith("float32[n, 4]: merged")


def test_checks_that_overlap_leave_compilation_on():
    compiled = torch.compile(lambda: torch.ones(1) * torch.compiler.is_compiling(), backend="eager")
    first, second = eagerly(), eagerly()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert not compiled()
    second.__exit__(None, None, None)
    assert compiled()


def test_uniform_ids_are_not_merged_until_another_value_can_test_the_model():
    model = Function(lambda self, ids: self.table(ids).cumsum(0))
    with Shared(model) as shared:
        assert_each_equals(model, [(ids := torch.tensor([3]), shared(ids)) for _ in range(3)])
        with pytest.raises(SetupError, match="affect each other"):
            shared(torch.tensor([4]))


def test_a_lazy_layer_is_made_by_the_first_call():
    with Shared(model := nn.LazyLinear(3).eval()) as shared:
        assert_each_equals(model, [(x := torch.randn(1, 4), shared(x))])
        assert "merged" in shared.explain()[0]


def test_a_model_that_draws_runs_call_by_call():
    with Shared(Function(lambda self, x: x + torch.randn_like(x))) as shared:
        assert not torch.equal(shared(x := torch.ones(1, 4)), shared(x))
        assert "one by one" in shared.explain()[0]


def test_training_mode_is_refused_at_the_start_and_later(graphed):
    model, x = small_net(graphed), torch.randn(2, 2, 8, device=graphed)
    with pytest.raises(SetupError, match=r"training mode.*model\.eval\(\)"):
        Shared(model.train())
    with Shared(model.eval(), max_batch=2) as shared:
        before = shared(x)
        model[1].train()
        with pytest.raises(SetupError, match="1 is in training mode"):
            shared(x)
        model.eval()
        torch.testing.assert_close(shared(x), before)


def test_new_weights_take_effect(graphed):
    model, x = small_net(graphed), torch.randn(2, 2, 8, device=graphed)
    with Shared(model, max_batch=2) as shared:
        for assign in (False, False, True):
            model.load_state_dict(small_net(graphed).state_dict(), assign=assign)
            assert_each_equals(model, [(x, shared(x)) for _ in range(SETTLED)])
            assert "on graphs" in shared.explain()[0]


def test_each_caller_keeps_its_own_modes(graphed):
    model = small_net(graphed)
    with Shared(model, max_batch=4) as shared:

        def work(thread):
            with torch.inference_mode(thread % 2 == 0), torch.autocast(graphed, torch.bfloat16, enabled=thread > 2):
                results = [shared(torch.randn(1, 2, 8, device=graphed)) for _ in range(SETTLED)]
            return {(y.dtype, y.is_inference(), y.requires_grad) for y in results if thread % 2}

        assert in_threads(4, work)[1::2] == [{(torch.float32, False, False)}, {(torch.bfloat16, False, False)}]


def test_ever_new_shapes_keep_a_bounded_number_of_graphs(graphed, monkeypatch):
    monkeypatch.setattr(dispatcher, "MOST_GRAPHED", 2)
    model = small_net(graphed)
    with Shared(model, max_batch=2) as shared:
        for width in range(5, 12):
            assert_each_equals(
                model, [(x := torch.randn(1, 2, width, device=graphed), shared(x)) for _ in range(SETTLED)]
            )
        assert sum("on graphs" in line for line in shared.explain()) == 2


def test_closing_wakes_those_who_wait_for_the_first_call():
    entered, release = threading.Event(), threading.Event()
    shared = Shared(Function(lambda self, x: (entered.set(), release.wait(20), x + 1)[2]))
    with ThreadPoolExecutor(3) as pool:
        pool.submit(shared, torch.ones(1, 4))
        entered.wait(20)
        waiting = [pool.submit(shared, torch.ones(1, 4)) for _ in range(2)]
        time.sleep(0.05)
        shared.close()
        assert all("closed" in str(future.exception(10)) for future in waiting)
        release.set()


def test_bad_arguments_are_named():
    shared = Shared(small_net("cpu"))
    with pytest.raises(TypeError, match="at least one tensor"):
        shared([1, 2])
    with pytest.raises(ValueError, match="no gradients"):
        shared(torch.ones(1, 2, 8, requires_grad=True))
    with pytest.raises(ValueError, match="max_batch"):
        Shared(small_net("cpu"), max_batch=0)
    with pytest.raises(TypeError, match=r"nn\.Module"):
        Shared(torch.relu)
