"""A few steps on made-up inputs, which show a program's types and give the checks their material."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stepline.ipc.layout import Layout
from stepline.workers.errors import ModelError
from stepline.workers.models.nests import State
from stepline.workers.models.program import Draws, Program, Stepped
from stepline.workers.models.watch import Tracer, no_bidirectional_steps
from stepline.workers.values import Value, assemble, each, layout_of, tensors

STEPS = 4


def sample(layout: Layout, n: int, length: int, device: torch.device) -> Value:
    """`[n, length, ...]` that nearly any model accepts: positive floats, and integers of 0 or 1. Rows differ."""
    generator = torch.Generator().manual_seed(0)
    parts = []
    for field in layout.fields:
        dtype = getattr(torch, field.dtype)
        noise = torch.rand(n, length, *field.shape, generator=generator, dtype=torch.float32, device="cpu")
        if not (dtype.is_floating_point or dtype.is_complex):
            rows, steps = torch.arange(1, n + 1, device="cpu"), torch.arange(length, device="cpu")
            noise = ((rows[:, None] >> (steps % 3)) & 1).view(n, length, *[1] * len(field.shape)).expand_as(noise)
        parts.append((noise * 0.9 + 0.1 if noise.is_floating_point() else noise).to(device, dtype).contiguous())
    return assemble(layout, parts)


def sample_context(program: Program, n: int) -> dict[str, Tensor]:
    if not program.settings.context:
        return program.row_context(np.arange(n))
    values: Any = sample(Layout.parse(program.settings.context), n, 1, program.device.torch_device)
    return {name: value[:, 0] for name, value in values.items()}


@dataclass
class Call:
    """One call of `step`, or of `prefill` where `sizes` is set, that can be made again on any of its rows."""

    x: Value
    state: State
    draws: Draws
    sizes: list[int] | None = None

    def rows(self, index: list[int]) -> "Call":
        """A copy, since a step may change its arguments."""
        sizes = None if self.sizes is None else [self.sizes[i] for i in index]
        x = each(lambda tensor: tensor[index] if sizes is None else tensor[index, : max(sizes)], self.x)
        state = {path: leaf[index] for path, leaf in self.state.items()}
        return Call(x, state, Draws(*(part[index] for part in self.draws)), sizes)

    def run(self, program: Program) -> Stepped:
        if self.sizes is None:
            return program.step(self.x, self.state, self.draws)
        lengths = torch.tensor(self.sizes, device=program.device.torch_device)
        return program.prefill(self.x, self.sizes, lengths, self.state, self.draws)


class Trial:
    """Runs `n` rows from a fresh state, and refuses results of the wrong form. Use it inside `program.scope()`."""

    def __init__(self, program: Program, takes: Layout, n: int) -> None:
        self._program, self.n = program, n
        self.calls: list[Call] = []
        self.changes_in_place = False
        device = program.device.torch_device
        keys = torch.arange(n, device=device)
        length = min(STEPS, program.settings.max_input or STEPS)
        xs = program.cast(sample(takes, n, length, device))
        self.fresh = self._check_fresh(program.start(n, sample_context(program, n)))

        def draws(t: int) -> Draws:
            return Draws(keys, torch.full_like(keys, t))

        if program.prefills:
            sizes = [max(1, length - row % 3) for row in range(n)]
            prompts = each(lambda x: pad_sequence([x[row, :size] for row, size in enumerate(sizes)], True), xs)
            self._take(Call(prompts, self.fresh, draws(0), sizes))
            self._take(Call(program.cast(program.fed(self.last.y)), self.last.state, draws(1)))
        else:
            for t in range(length):
                self._take(Call(each(lambda x, t=t: x[:, t], xs), self.last.state if t else self.fresh, draws(t)))
        self.flush_width = 0
        if program.flushes:
            flushed = program.flush({path: leaf.clone() for path, leaf in self.last.state.items()})
            gives, self.flush_width = self._check_output(flushed)
            if set(gives.fields) != set(self.gives.fields):
                raise ModelError(f"flush gives {gives}, but step gives {self.gives}; they must agree")
        if program.generates:
            self._check_generation(layout_of(self.calls[-1].x, (n,)))

    def _take(self, call: Call) -> None:
        first = not self.calls
        self.calls.append(call)
        call = call.rows(list(range(self.n)))
        arguments = [*tensors(call.x), *call.state.values()]
        versions = [tensor._version for tensor in arguments]
        stepping = self._program.model if call.sizes is None else None
        with no_bidirectional_steps(stepping), Tracer(tensors(call.x)) as tracer:
            stepped = call.run(self._program)
        self.operations = tracer.operations
        self.changes_in_place |= versions != [tensor._version for tensor in arguments]
        gives, self.burst = self._check_output(stepped)
        if first:
            self.bounds = tracer.bounds
        elif set(gives.fields) != set(self.gives.fields):
            raise ModelError(f"the output's type changes from {self.gives} to {gives}; it must stay the same")
        self.gives: Layout = gives
        self._check_state(stepped.state)
        self.last: Stepped = stepped

    def _check_fresh(self, state: State) -> State:
        for path, leaf in state.items():
            if leaf.shape[:1] != (self.n,):
                raise ModelError(
                    f"initial_state({self.n}) gives {path} the shape {list(leaf.shape)}, but its first dimension must "
                    "be the batch. Keep it as [n, ...], and transpose it inside step if a layer wants another order"
                )
        return state

    def _check_state(self, state: State) -> None:
        if odd := sorted(state.keys() ^ self.fresh.keys()):
            raise ModelError(f"the state's structure changes at {odd[0]}; step must return what initial_state does")
        for path, leaf in state.items():
            if leaf.shape != self.fresh[path].shape:
                raise ModelError(
                    f"{path} goes from shape {list(self.fresh[path].shape)} to {list(leaf.shape)}, but state must keep "
                    "its shape. Allocate its full size in initial_state, and keep a position to write at"
                )

    def _check_output(self, stepped: Stepped) -> tuple[Layout, int]:
        """The type of one output, and how many a row can give in one call."""
        emit = stepped.emit
        if emit is None:
            return layout_of(stepped.y, (self.n,)), 1
        if self._program.generates:
            raise ModelError("a generating model gives one output a step; return (y, state), without emit")
        if not isinstance(emit, Tensor) or emit.dtype != torch.bool or emit.dim() > 2 or emit.shape[:1] != (self.n,):
            found = f"{emit.dtype}{list(emit.shape)}" if isinstance(emit, Tensor) else type(emit).__name__
            raise ModelError(f"emit should be bool[n] or bool[n, K], and for n = {self.n} it is {found}")
        return layout_of(stepped.y, tuple(emit.shape)), emit[0].numel()

    def _check_generation(self, takes: Layout) -> None:
        program, n = self._program, self.n
        fed = layout_of(program.fed(self.last.y), (n,))
        if {(f.name, f.shape, f.is_float) for f in fed.fields} != {(f.name, f.shape, f.is_float) for f in takes.fields}:
            raise ModelError(
                f"generate feeds each output, {fed}, back to a step that takes {takes}. "
                "Name the part to feed back with generate.feed, or give the model a prefill"
            )
        if program.stop_tokens and (fed.is_dict or fed.fields[0].shape not in ((), (1,))):
            raise ModelError(f"generate.stop needs one token a step, not {fed}; set generate.feed, or define done")
        if program.has_done:
            done = program.done(self.last.y, self.last.state)
            if not isinstance(done, Tensor) or done.dtype != torch.bool or done.shape not in ((n,), (n, 1)):
                raise ModelError("done should return bool[n], one answer per row")
