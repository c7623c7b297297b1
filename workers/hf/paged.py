"""The decoder for any causal model: a `Network` on the paged cache, traced and compiled where it can be."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stepline.ipc.control import Load, ModelSpec
from stepline.ipc.layout import Layout
from stepline.workers.checks.probe import ProbedSteps, Prober
from stepline.workers.compile.step import TracedStep
from stepline.workers.compile.trace import TraceError
from stepline.workers.cuda.device import Device
from stepline.workers.errors import ModelError, is_device_fault, is_out_of_memory, summary
from stepline.workers.hf.checkpoint import load_model, text_config
from stepline.workers.hf.parity import check_parity, probe_tokens
from stepline.workers.hf.recurrent import StateOnlyCache
from stepline.workers.hf.rewrite import rewrite
from stepline.workers.hf.stage import CausalModel
from stepline.workers.hf.survey import survey
from stepline.workers.models.kinds import Call, Cursor, StepModel, StepResult
from stepline.workers.models.kv import PAGE, attend_without_past, page_bytes
from stepline.workers.state.paged import PagedCache
from stepline.workers.values import State, where_rows

# Prompts are read this many tokens at a time, which bounds their activations' memory.
_PROMPT_CHUNK = {"cuda": 8192, "cpu": 1024}
# The check at load goes past a page, and past a sliding window of up to this length.
_CHECKED_TOKENS, _CHECKED_WINDOW = PAGE + 8, {"cuda": 1024, "cpu": 128}
_CHECKED_RECURRENT_TOKENS, _CHECKED_STEPS = 8, 3
# A compiled layer has about ten kernels. Counting no more than this keeps a deep model's chunks 8 steps long.
_MOST_OPERATIONS = 256


class _Body(StepModel):
    is_trusted = True


class PagedModel(CausalModel):
    """A model with attention alone reads whole prompts. One with recurrent state reads them a chunk at a time."""

    uses_kv = True

    def __init__(self, load: Load, device: Device) -> None:
        settings, original = load.settings, load_model(load.settings)
        super().__init__(settings, device, original)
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

    def fresh_state(self, n: int, context: dict[str, Tensor]) -> State:
        self.attention = self._network.layers
        return self._body.initial_state(n, {})

    def read_prompts(self, call: Call, lengths: Tensor) -> tuple[Tensor, State]:
        sizes = np.array(call.lengths)
        found = call.prompts.found if call.prompts else 0 * sizes
        order = found.argsort(kind="stable")  # Those that fill shared pages go before those that read them.
        ends = (sizes - found)[order].cumsum()
        rows = order.repeat(np.diff(ends, prepend=0))
        positions = np.arange(len(rows)) + (sizes[order] - ends).repeat(np.diff(ends, prepend=0))
        chunk, lasts = _PROMPT_CHUNK[self.device.torch_device.type], []
        for start in range(0, len(rows), chunk):
            part = rows[start : start + chunk], positions[start : start + chunk]
            attend = call.prompts.packed(*part) if call.prompts else attend_without_past
            row, at = self.device.upload(np.stack(part))
            hidden, _ = self._hidden(Call(call.x[row, at], {}, Cursor(at, at), attend=attend))
            lasts.append(hidden[self.device.upload(ends[(ends > start) & (ends <= start + chunk)] - start - 1)])
        return self._network.logits(torch.cat(lasts)[self.device.upload(order.argsort())]), {}

    def step(self, call: Call) -> tuple[Tensor, State]:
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
        if expected[0].shape[1] > self.vocabulary:
            raise ModelError("it has more logits than its vocab_size")

        self._network = survey(original, positions)
        rewrite(original)
        torch.cuda.empty_cache()  # The weights that were merged would count as memory in use.
        self.reads_whole_input = self.fills_kv = self._network.recurrent is None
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
                logits.append(self.read_prompts(call, upload(sizes - steps))[0])
        rows, state = upload(requests), self.fresh_state(len(tokens), {})
        for left in range(steps, 0, -1):
            at = upload((sizes - left).clip(0))
            call = Call(xs[rows, at], state, Cursor(at, at), active=upload(sizes >= left))
            if cache:
                call = call._replace(attend=lambda layer, q, k, v, at: cache.pages.attend(layer, [q, k, v], at, rows))
            step, new = self.step(call)
            state = {path: where_rows(upload(sizes >= left), leaf, state[path]) for path, leaf in new.items()}
            logits.append(step)
        return torch.stack(logits[-_CHECKED_STEPS:], 1).flatten(0, 1)
