"""A causal language model as a stage: a decoder gives logits, and a sampler chooses from them."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
from torch import Tensor

from stepline.ipc.control import Kind, ModelInfo, Traits
from stepline.ipc.layout import Layout
from stepline.ipc.settings import Generate, StageSettings
from stepline.workers.compile.fuse import describe_card
from stepline.workers.cuda.device import Device
from stepline.workers.hf import stops
from stepline.workers.hf.checkpoint import limits, text_config
from stepline.workers.hf.columns import context_types
from stepline.workers.hf.rules import Rules
from stepline.workers.hf.sampler import Sampler
from stepline.workers.hf.text import Text
from stepline.workers.models.kinds import Call, GenerateModel, Model, StepResult
from stepline.workers.values import State, Value


class CausalModel(GenerateModel):
    """All of a causal stage but its decoder, which a subclass gives as `fresh_state`, `read_prompts` and `step`."""

    is_trusted = uses_rng = reads_whole_input = True
    has_flush = uses_kv = False
    adapter = None

    def __init__(self, settings: StageSettings, device: Device, original: Any) -> None:
        """`original` is transformers' model, which stays where it is. Its methods take the place of an adapter."""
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
        fused = settings.fuse == "auto" and bool(describe_card(device.torch_device) and find_spec("triton"))
        self._sampler = Sampler(rules, list(context), self.limits.capacity, table, device.torch_device, fused)

    def fresh_state(self, n: int, context: dict[str, Tensor]) -> State:
        raise NotImplementedError

    def read_prompts(self, call: Call, lengths: Tensor) -> tuple[Tensor, State]:
        """The logits after each row's prompt, and the decoder's new state."""
        raise NotImplementedError

    def step(self, call: Call) -> tuple[Tensor, State]:
        """The logits after one more token in each row, and the decoder's new state."""
        raise NotImplementedError

    def initial_state(self, n: int, context: dict[str, Tensor]) -> State:
        own = self._sampler.initial_state(n, context)
        self._sampling_state = list(own)
        return own | self.fresh_state(n, context)

    def run(self, call: Call) -> StepResult:
        assert call.cursor is not None
        own = {path: call.state[path] for path in self._sampling_state}
        if call.lengths is None:
            logits, state = self.step(call)
            y, own = self._sampler.after_step(call.x[:, None], logits, own, call.cursor, call.fed_back)
        else:
            lengths = self.device.upload(np.array(call.lengths))
            logits, state = self.read_prompts(call, lengths)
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
