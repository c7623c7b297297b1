"""A few steps on made-up inputs, which show a step model's types and give the other checks their material."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from stepline.ipc.layout import Layout
from stepline.workers.checks.tracing import Tracer
from stepline.workers.errors import ModelError, kv_advice
from stepline.workers.models.adapters import BIDIRECTIONAL
from stepline.workers.models.kinds import Call, Cursor, GenerateModel, StepModel, StepResult
from stepline.workers.models.precision import submodules
from stepline.workers.torch_internals import version
from stepline.workers.values import State, Value, assemble, each, layout_of, tensors

STEPS = 4
# Two sizes, so that no other dimension passes for the batch by chance.
BATCH_SIZES = (3, 5)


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


def sample_context(model: StepModel, n: int) -> dict[str, Tensor]:
    if not model.settings.context:
        return {}
    values: Any = sample(Layout.parse(model.settings.context), n, 1, model.device.torch_device)
    return {name: value[:, 0] for name, value in values.items()}


def all_results(model: StepModel, call: Call) -> State:
    """Everything that a call gives, and that `done` or `flush` then would, under names that suit a message."""
    return named_results(model, model.run(call))


def named_results(model: StepModel, result: StepResult) -> State:
    y, state, emit = result
    found = {**state, **_named("the output", y, emit)}
    if isinstance(model, GenerateModel) and model.has_done:
        found["done"] = model.done(y, state)
    if model.has_flush:
        y, _, emit = model.flush({path: leaf.clone() for path, leaf in state.items()})
        found.update(_named("flush's output", y, emit))
    return found


def _named(label: str, y: Value, emit: Tensor | None) -> State:
    named = {f"{label} {name!r}": part for name, part in y.items()} if isinstance(y, dict) else {label: y}
    return named if emit is None else {**named, f"the emit mask of {label}": emit}


class Trial:
    """Runs `n` rows from a fresh state, and refuses results of the wrong form."""

    def __init__(self, model: StepModel, takes: Layout, n: int) -> None:
        self._model, self.n = model, n
        self.calls: list[Call] = []
        self.results: list[StepResult] = []
        self.changed: set[str] = set()
        """The state tensors that the model changes in place, and "x" if it so changes its input."""
        self.bounds: dict[int, tuple[int, int]] = {}
        self.most_steps: int | None = None
        """The rows of the shortest table that `kv.position` indexes."""
        self.position_table = ""
        """Its name in the model, if it has one."""
        self.has_scalars = False
        model.attention = None  # Other casts may have given it other types.
        with model.scope():
            self._take_steps(takes)
            self.gives, self.burst = self._output_type(self.last)
            self.flushed = None
            if model.has_flush:
                self.flushed = model.flush({path: leaf.clone() for path, leaf in self.last.state.items()})
            if isinstance(model, GenerateModel):
                self._check_generation(model)

    @property
    def last(self) -> StepResult:
        return self.results[-1]

    @property
    def flush_width(self) -> int:
        return self._output_type(self.flushed)[1] if self.flushed else 0

    def check_types(self) -> None:
        """Every output must have one type. Before the casts are settled, the first step's may differ."""
        for result in self.results:
            if set((gives := self._output_type(result)[0]).fields) != set(self.gives.fields):
                raise ModelError(f"the output's type changes from {gives} to {self.gives}; it must stay the same")
        if self.flushed and set((gives := self._output_type(self.flushed)[0]).fields) != set(self.gives.fields):
            raise ModelError(f"flush gives {gives}, but step gives {self.gives}; they must agree")

    def check_aliases(self) -> None:
        """The engine keeps each state tensor apart, which a model notices if it changes one of two that overlap."""
        for state in (self.fresh, *(result.state for result in self.results)) if self.changed else ():
            for path in sorted(self.changed & state.keys()):
                if twin := next((other for other in state if other != path and _overlap(state[path], state[other])), 0):
                    raise ModelError(
                        f"{path} and {twin} are the same memory, and the step changes {path} in place. "
                        "Make one of them a copy, with clone(), or compute the new value out of place"
                    )

    def of_mixed_ages(self) -> Call:
        """A batch of steps whose rows have been running for different lengths of time, as in a running pipeline."""
        steps = [call for call in self.calls if call.lengths is None]
        return concatenate([steps[row % len(steps)].rows([row]) for row in range(self.n)])

    def _take_steps(self, takes: Layout) -> None:
        model, n = self._model, self.n
        keys = torch.arange(n, device=model.device.torch_device)
        length = min(STEPS, model.settings.max_input or STEPS)
        xs = model.precision.convert_input(sample(takes, n, length, keys.device))
        self.fresh = state = self._check_fresh(model.initial_state(n, sample_context(model, n)))
        if isinstance(model, GenerateModel) and model.reads_whole_input:
            lengths = [max(1, length - row % 3) for row in range(n)]
            prompts = each(lambda x: pad_sequence([x[row, :size] for row, size in enumerate(lengths)], True), xs)
            self._take(Call(prompts, state, Cursor(keys, torch.zeros_like(keys)), lengths))
            for t in range(1, min(STEPS - 1, model.settings.max_steps or 1, 1 if model.is_trusted else STEPS) + 1):
                x = model.precision.convert_input(model.feedback(self.last.y))
                self._take(Call(x, self.last.state, Cursor(keys, torch.full_like(keys, t))))
        else:
            for t in range(length):
                self._take(Call(each(lambda x, t=t: x[:, t], xs), state, Cursor(keys, torch.full_like(keys, t))))
                state = self.last.state

    def _take(self, call: Call) -> None:
        self.calls.append(call)
        given = call.copy()
        arguments = {**given.state, **{f"x{i}": x for i, x in enumerate(tensors(given.x))}}
        originals = dict(zip(arguments, (*call.state.values(), *tensors(call.x)), strict=True))
        versions = {path: version(tensor) for path, tensor in arguments.items()}
        positions = [given.cursor.positions] if given.cursor and self._model.uses_kv else []
        stepping = self._model.module if call.lengths is None else None
        with _no_bidirectional_steps(stepping), Tracer([*tensors(given.x), *positions]) as tracer:
            result = self._model.run(given)
        # A write through `.data` leaves the version as it was.
        self.changed |= {
            path if path in call.state else "x"
            for path, tensor in arguments.items()
            if version(tensor) != versions[path] or not _same(tensor, originals[path])
        }
        self.operations = tracer.operations
        self.has_scalars |= tracer.has_scalars
        if not self.results:
            self.most_steps = tracer.bounds.pop(len(tensors(given.x)), (0, None))[1]
            if (table := tracer.tables.get(len(tensors(given.x)))) is not None:
                self.position_table = _name_of(table, self._model.module)
            self.bounds = tracer.bounds
        self._output_type(result)
        self._check_state(result.state)
        self.results.append(result)

    def _check_fresh(self, state: State) -> State:
        for path, leaf in state.items():
            if leaf.shape[:1] != (self.n,):
                raise ModelError(
                    f"initial_state({self.n}) gives {path} the shape {list(leaf.shape)}, but its first dimension must "
                    "be the batch. Keep it as [n, ...], and transpose it inside step if a layer wants another order"
                    + kv_advice(leaf.numel() == 1 or leaf.dim() > 3)
                )
        return state

    def _check_state(self, state: State) -> None:
        if odd := sorted(state.keys() ^ self.fresh.keys()):
            raise ModelError(
                f"the state's structure changes at {odd[0]}; step must return what initial_state does. "
                "In place of None, start from a tensor, such as torch.zeros(n, width)"
                + kv_advice(any(state[path].dim() > 2 for path in odd if path in state))
            )
        for path, leaf in state.items():
            if leaf.shape != self.fresh[path].shape:
                raise ModelError(
                    f"{path} goes from shape {list(self.fresh[path].shape)} to {list(leaf.shape)}, but state must keep "
                    "its shape. Allocate its full size in initial_state, and keep a position for each row to write at"
                    + kv_advice(leaf.dim() == self.fresh[path].dim())
                )

    def _output_type(self, result: StepResult) -> tuple[Layout, int]:
        """The type of one output, and how many a row can give in one call."""
        emit = result.emit
        if emit is None:
            return layout_of(result.y, (self.n,)), 1
        if isinstance(self._model, GenerateModel):
            raise ModelError("a generating model gives one output a step; return (y, state), without emit")
        if not isinstance(emit, Tensor) or emit.dtype != torch.bool or emit.dim() > 2 or emit.shape[:1] != (self.n,):
            found = f"{emit.dtype}{list(emit.shape)}" if isinstance(emit, Tensor) else type(emit).__name__
            raise ModelError(f"emit should be bool[n] or bool[n, K], and for n = {self.n} it is {found}")
        return layout_of(result.y, tuple(emit.shape)), emit[0].numel()

    def _check_generation(self, model: GenerateModel) -> None:
        n = self.n
        takes, fed = layout_of(self.calls[-1].x, (n,)), layout_of(model.feedback(self.last.y), (n,))
        if {(f.name, f.shape, f.is_float) for f in fed.fields} != {(f.name, f.shape, f.is_float) for f in takes.fields}:
            raise ModelError(
                f"generate feeds each output, {fed}, back to a step that takes {takes}. "
                "Name the part to feed back with generate.feed, or give the model a prefill"
            )
        if model.stop_tokens and (fed.is_dict or fed.fields[0].shape not in ((), (1,))):
            raise ModelError(f"generate.stop needs one token a step, not {fed}; set generate.feed, or define done")
        if model.has_done:
            done = model.done(self.last.y, self.last.state)
            if not isinstance(done, Tensor) or done.dtype != torch.bool or done.shape not in ((n,), (n, 1)):
                raise ModelError("done should return bool[n], one answer per row")


def concatenate(calls: list[Call]) -> Call:
    """The rows of several calls of `step` as one."""
    cursor = [call.cursor for call in calls if call.cursor]
    join: Callable[..., Tensor] = lambda *parts: torch.cat(parts)  # noqa: E731
    return Call(
        each(join, *(call.x for call in calls)),
        {path: join(*(call.state[path] for call in calls)) for path in calls[0].state},
        Cursor(*map(join, *cursor)) if len(cursor) == len(calls) else None,
    )


def _name_of(tensor: Tensor, model: Any) -> str:
    for prefix, module in submodules(model).items():
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *vars(module).items())
        if name := next((name for name, value in own if value is tensor), None):
            return f"{prefix}.{name}".lstrip(".")
    return ""


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors share an element. Halves of one tensor share a storage, and no element."""
    storage = first.untyped_storage()
    if storage.data_ptr() != second.untyped_storage().data_ptr() or not first.numel():
        return False
    marks = torch.zeros(storage.nbytes() // first.itemsize, dtype=torch.bool, device="cpu")
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return first.itemsize != second.itemsize or bool(
        marks.as_strided(second.shape, second.stride(), second.storage_offset()).any()
    )


@contextmanager
def _no_bidirectional_steps(model: Any) -> Iterator[None]:
    """A bidirectional RNN is fine over a prompt or over frequencies, but not over a sequence of one."""

    def refuse(rnn: nn.Module, args: tuple[Any, ...]) -> None:
        x = args[0] if args else None
        if isinstance(x, Tensor) and (x.dim() == 2 or x.shape[1 if rnn.batch_first else 0] == 1):
            raise ModelError(BIDIRECTIONAL)

    with ExitStack() as hooks:
        for module in submodules(model).values():
            if isinstance(module, nn.RNNBase) and module.bidirectional:
                hooks.callback(module.register_forward_pre_hook(refuse).remove)
        yield
