"""A causal language model as a stage: a `Network` on the paged cache gives logits, and a sampler chooses from them."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stepline.ipc.control import Kind, Load, ModelInfo, ModelSpec, Traits
from stepline.ipc.layout import Layout
from stepline.ipc.settings import Generate
from stepline.workers.checks.probe import ProbedSteps, Prober
from stepline.workers.compile.fuse import runs_triton
from stepline.workers.compile.step import TracedStep
from stepline.workers.compile.trace import TraceError
from stepline.workers.cuda.device import Device
from stepline.workers.errors import ModelError, is_device_fault, is_out_of_memory, summary
from stepline.workers.hf import stops
from stepline.workers.hf.checkpoint import limits, load_model, text_config
from stepline.workers.hf.columns import context_types
from stepline.workers.hf.parity import check_finite, check_parity, probe_tokens
from stepline.workers.hf.recurrent import StateOnlyCache
from stepline.workers.hf.rewrite import rewrite
from stepline.workers.hf.rules import Rules
from stepline.workers.hf.sampler import Sampler
from stepline.workers.hf.survey import survey
from stepline.workers.hf.text import Text
from stepline.workers.models.kinds import Call, Cursor, GenerateModel, Model, StepModel, StepResult
from stepline.workers.models.kv import PAGE, Attend, attend_without_past, page_bytes
from stepline.workers.state.paged import PagedCache
from stepline.workers.values import State, Value, where_rows

# Prompts are read this many tokens at a time, which bounds their activations' memory.
_PROMPT_CHUNK = {"cuda": 8192, "cpu": 1024}
# Up to this many multiply-adds in a layer, a fast GPU finishes it before Python has launched the next.
_LAUNCH_BOUND = 1.5e11
# The check at load goes past a page, and past a sliding window of up to this length.
_CHECKED_TOKENS, _CHECKED_WINDOW = PAGE + 8, {"cuda": 1024, "cpu": 128}
_CHECKED_RECURRENT_TOKENS, _CHECKED_STEPS = 8, 3
# A compiled layer has about ten kernels. Counting no more than this keeps a deep model's chunks 8 steps long.
_MOST_OPERATIONS = 256


class _Body(StepModel):
    is_trusted = True


class PagedModel(GenerateModel):
    """A model with attention alone reads whole prompts. One with recurrent state reads them a chunk at a time."""

    is_trusted = uses_rng = uses_kv = True
    has_flush = False
    adapter = None

    def __init__(self, load: Load, device: Device) -> None:
        settings, original = load.settings, load_model(load.settings)
        self._generate = settings.generate or Generate()
        usual = self._generate.sampling if settings.is_served else {}
        context = context_types(self._generate) | dict.fromkeys(usual, "float32")
        Model.__init__(self, None, settings.model_copy(update={"context": context}), device)
        self.usual_context = {key: np.float32(value).tobytes() for key, value in usual.items()}
        self.dtype, self.has_weights, self.attention = original.dtype, True, None
        self.limits, self.vocabulary = limits(settings, original.config), text_config(original.config).vocab_size
        rules, table = Rules.of(settings, original.generation_config, self.vocabulary), None
        self.stop_tokens, self.has_done = rules.stop_tokens, bool(rules.generate.stop_strings)
        if self.has_done:
            table = stops.transitions(rules.generate.stop_strings, Text(settings).token_bytes())
        fused = settings.fuse == "auto" and runs_triton(device.torch_device)
        self._sampler = Sampler(rules, list(context), self.limits.capacity, table, device.torch_device, fused)
        try:
            self._prepare(original)
        except Exception as error:
            if is_out_of_memory(error) or is_device_fault(error):
                raise
            cause = error if isinstance(error, ModelError) else f"it fails with our attention ({summary(error)})"
            raise ModelError(
                f"{settings.model} is a {original.config.model_type!r} model that hf: stages cannot run, as {cause}; "
                "write a model file with step() for it"
            ) from error

    def initial_state(self, n: int, context: dict[str, Tensor]) -> State:
        own = self._sampler.initial_state(n, context)
        self._sampling_state = list(own)
        self.attention = self._network.layers
        return own | self._body.initial_state(n, {})

    def run(self, call: Call) -> StepResult:
        assert call.cursor is not None
        own = {path: call.state[path] for path in self._sampling_state}
        if call.lengths is None:
            logits, state = self.step(call)
            y, own = self._sampler.after_step(call.x[:, None], logits, own, call.cursor, call.fed_back)
        else:
            lengths = self.device.upload(np.array(call.lengths))
            logits, state = self.read_prompts(call), {}
            y, own = self._sampler.after_prompts(call.x, lengths, logits, own, call.cursor)
        return StepResult(y, own | state)

    def done(self, y: Value, state: State) -> Tensor:
        return self._sampler.has_stopped(state)

    def feedback(self, y: Value) -> Tensor:
        return y["token"] if isinstance(y, dict) else y

    def describe(self, sharers: int) -> ModelInfo:
        sampling = self._generate.sampling
        return replace(
            super().describe(sharers),
            takes_guess=Layout.parse("int64"),
            takes_is_certain=True,
            encodes=True,
            decodes=True,
            joins=bool(self._generate.n),
            max_input=self.limits.max_input,
            traits=Traits(Kind.CAUSAL, self.settings.max_steps, sampling["temperature"], sampling["top_p"]),
        )

    def prefill_steps(self, lengths: np.ndarray) -> np.ndarray:
        return lengths.cumsum()

    def steps_left(self, prompt: int) -> float:
        return max(1, self.limits.capacity - prompt)

    def token_bounds(self, traced: dict[int, tuple[int, int]]) -> dict[int, tuple[int, int]]:
        return {0: (0, self.vocabulary)}

    def read_prompts(self, call: Call) -> Tensor:
        """The logits after each row's prompt."""
        sizes, prompts = np.array(call.lengths), call.prompts
        found = prompts.found if prompts else 0 * sizes
        order = found.argsort(kind="stable")  # Those that fill shared pages go before those that read them.
        ends = (sizes - found)[order].cumsum()
        rows = order.repeat(np.diff(ends, prepend=0))
        positions = np.arange(len(rows)) + (sizes[order] - ends).repeat(np.diff(ends, prepend=0))
        chunk, lasts = _PROMPT_CHUNK[self.device.torch_device.type], []
        for start in range(0, len(rows), chunk):
            part = rows[start : start + chunk], positions[start : start + chunk]
            row, at = self.device.upload(np.stack(part))
            tokens = call.x[row, at]
            if not prompts or (hidden := prompts.replay(self._read_tokens, tokens, *part)) is None:
                hidden = self._read_tokens(tokens, at, prompts.packed(*part) if prompts else attend_without_past)
            lasts.append(hidden[self.device.upload(ends[(ends > start) & (ends <= start + chunk)] - start - 1)])
        return self._network.logits(torch.cat(lasts)[self.device.upload(order.argsort())])

    def step(self, call: Call) -> tuple[Tensor, State]:
        """The logits after one more token in each row, and the network's new state."""
        hidden, state = self._hidden(call._replace(state={path: call.state[path] for path in self._paths}))
        return self._network.logits(hidden), state

    def read_chunk(self, call: Call) -> StepResult:
        assert call.cursor is not None
        hidden, state, _ = self.traced.run(call, fused=False)
        own, last = {path: call.state[path] for path in self._sampling_state}, call.cursor.positions[-1]
        logits, cursor = self._network.logits(hidden[-1]), call.cursor._replace(positions=last)
        y, own = self._sampler.after_step(call.x.T, logits, own, cursor, fed_back=last < 0)
        return StepResult(y, own | state)

    def refine(self, spec: ModelSpec) -> ModelSpec:
        spec = replace(spec, most_steps=self.limits.capacity - 1)
        if self.traced is None:
            return spec
        share = 0.0 if self.reads_whole_input else self.traced.program.layerwise_share
        return replace(spec, operations=min(spec.operations, _MOST_OPERATIONS), layerwise_share=share)

    def _read_tokens(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self._hidden(Call(tokens, {}, Cursor(positions, positions), attend=attend))[0]

    def _hidden(self, call: Call) -> tuple[Any, State]:
        assert call.cursor is not None
        if self.traced is None:
            return self._body.run(call)[:2]
        positions = call.cursor.positions[None]
        active = positions >= 0 if call.active is None else call.active[None]
        chunk = call._replace(x=call.x[None], cursor=call.cursor._replace(positions=positions), active=active)
        hidden, state, _ = self.traced.run(chunk, fused=False)
        return hidden[0], state

    def _prepare(self, original: Any) -> None:
        device, positions = self.device.torch_device, self.limits.capacity - 1
        is_recurrent = StateOnlyCache(config=original.config).is_recurrent
        if original.get_input_embeddings().weight.shape[0] < self.vocabulary:
            raise ModelError("it has fewer embeddings than its vocab_size")
        if not is_recurrent:  # On a GPU, a table of positions that is too short would end the process.
            last = torch.full((1, 1), positions - 1, device="cpu")
            original(input_ids=torch.ones_like(last), position_ids=last, use_cache=False)
        original.to(device)
        tokens = self._probe_tokens(original, is_recurrent)
        expected = [
            original(input_ids=each[None], use_cache=False).logits[0, -_CHECKED_STEPS:].clone() for each in tokens
        ]
        check_finite(torch.cat(expected), original.dtype)  # The survey would take NaN for hidden state.
        if expected[0].shape[1] > self.vocabulary:
            raise ModelError("it has more logits than its vocab_size")

        self._network = survey(original, positions)
        rewrite(original)
        torch.cuda.empty_cache()  # The weights that were merged would count as memory in use.
        self.reads_whole_input = self.fills_kv = self._network.recurrent is None
        weights = original.base_model.num_parameters(exclude_embeddings=True)
        self.launch_bound_tokens = int(_LAUNCH_BOUND * len(self._network.layers) / weights)
        self._body = _Body(self._network, self.settings.model_copy(update={"dtype": None, "context": {}}), self.device)
        self._paths = list(self._body.initial_state(1, {}))
        if "off" not in (self.settings.compile, self.settings.fuse):
            probed = Prober(self._body).probe(Layout.parse("int64"))
            assert isinstance(probed, ProbedSteps)
            try:
                self.traced = TracedStep(self._body, probed)
            except TraceError as error:
                self.notes = [f"is not traced, and so is not compiled, because {error}"]
        with self.scope():
            check_parity(self._replay(tokens), torch.cat(expected), original.dtype)

    def _probe_tokens(self, original: Any, is_recurrent: bool) -> list[Tensor]:
        """An older query and a younger one."""
        device = self.device.torch_device
        window = getattr(text_config(original.config), "sliding_window", None) or 0
        length = _CHECKED_TOKENS + window * (window <= _CHECKED_WINDOW[device.type])
        length = min(_CHECKED_RECURRENT_TOKENS if is_recurrent else length, self.limits.capacity - 1)
        tokens = probe_tokens(self.vocabulary, max(length, _CHECKED_STEPS + 1), device)
        return [tokens, tokens[-max(len(tokens) // 3, _CHECKED_STEPS + 1) :]]

    def _replay(self, tokens: list[Tensor]) -> Tensor:
        """The last logits of each query, run together as the engine would run them. They end at the same step."""
        layers, upload = self._network.layers, self.device.upload
        requests, sizes = np.arange(len(tokens)), np.array([len(each) for each in tokens])
        cache = PagedCache(layers, self.device, page_bytes(layers) * (sizes // PAGE + 1).sum(), 2) if layers else None
        steps, xs, logits = sizes.max(), pad_sequence(tokens, batch_first=True), []
        if cache:
            for request, size in enumerate(sizes.tolist()):
                cache.start(request, size, size, None)
        if cache and self.fills_kv:
            steps = _CHECKED_STEPS - 1
            with cache.filling(requests) as prompts:
                call = Call(xs, {}, lengths=(sizes - steps).tolist(), prompts=prompts)
                logits.append(self.read_prompts(call))
        rows, state = upload(requests), self._body.initial_state(len(tokens), {})
        for left in range(steps, 0, -1):
            at = upload((sizes - left).clip(0))
            call = Call(xs[rows, at], state, Cursor(at, at), active=upload(sizes >= left))
            if cache:
                call = call._replace(attend=lambda layer, q, k, v, at: cache.pages.attend(layer, [q, k, v], at, rows))
            step, new = self.step(call)
            state = {path: where_rows(upload(sizes >= left), leaf, state[path]) for path, leaf in new.items()}
            logits.append(step)
        return torch.stack(logits[-_CHECKED_STEPS:], 1).flatten(0, 1)
