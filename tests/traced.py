"""Tracing a model in this process, and comparing a chunk with its own single steps."""

import torch
from plain import tokens

from stepline import Stage
from stepline.ipc.layout import Layout
from stepline.workers.checks.probe import Prober
from stepline.workers.compile.fuse import Fuser
from stepline.workers.compile.step import TracedStep
from stepline.workers.cuda.device import Cpu, Gpu
from stepline.workers.models.kinds import Call, Cursor
from stepline.workers.models.load import as_model


@torch.no_grad()
def traced(module, takes="int64", device="cpu", **settings):
    place = Gpu() if device == "cuda" else Cpu()
    model = as_model(module.eval(), Stage("unused.py:model", **settings).settings, place)
    return TracedStep(model, Prober(model).probe(Layout.parse(takes), Fuser(place.torch_device), extremes=False))


@torch.no_grad()
def assert_equals_single_steps(step, steps=21, rows=3, tolerance=2e-5):
    model, like = step.model, step.trial.calls[0].x
    xs = (
        torch.randn(steps, rows, *like.shape[1:])
        if like.is_floating_point()
        else tokens(steps * rows).view(steps, rows)
    )
    xs, keys = xs.to(like), torch.arange(rows, device=like.device)
    positions = keys + torch.arange(steps, device=like.device)[:, None]
    with model.scope():
        state, first = (model.initial_state(rows, {}) for _ in range(2))
    ys, last, _ = step.run(Call(xs, first, Cursor(keys, positions), active=positions >= 0), fused=True)
    for t, x in enumerate(xs):
        with model.scope():
            y, state, _ = model.run(Call(x, state, Cursor(keys, positions[t])))
        found = {name: ys[name][t] for name in ys} if isinstance(ys, dict) else ys[t]
        torch.testing.assert_close(found, y, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(last, state, atol=tolerance, rtol=tolerance)
