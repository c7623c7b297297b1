"""A Hugging Face causal language model as a generating model: `prefill`, then `step`."""

import logging
import math

import torch
from torch import Tensor, nn

from stepline.ipc.settings import Generate, StageSettings
from stepline.workers.checks.tolerance import logits_tolerance
from stepline.workers.errors import ModelError
from stepline.workers.hf import layers, sampling
from stepline.workers.hf.checkpoint import limits, load_config, load_model
from stepline.workers.hf.decoder import take_apart
from stepline.workers.hf.layers import Places
from stepline.workers.hf.prefill import PrefillGraphs, pack
from stepline.workers.models.rng import Rng

State = tuple[Tensor, Tensor]  # each query's row of the cache, and the position of its next token

_PROBE_TOKENS = 24
_log = logging.getLogger(__name__)


class LanguageModel(nn.Module):
    """Keys and values stay here, one row for each query, and change in place; the state only points at them.

    Row 0 is scratch, for idle queries and padding. Rows are never cleared: nothing reads past a query's position.
    """

    def __init__(self, settings: StageSettings, device: torch.device) -> None:
        super().__init__()
        bounds = limits(settings, load_config(settings))
        self.max_input, self.capacity = bounds.max_input, bounds.capacity
        original = load_model(settings).to(device)
        self.vocabulary: int = original.config.vocab_size
        self.dtype: torch.dtype = original.dtype
        self._generate = settings.generate or Generate()
        self.stop_tokens = sampling.stop_tokens(self._generate, original.generation_config, self.vocabulary)
        overrides = settings.args.get("generation_config", {})
        self._penalty = sampling.repetition_penalty(original.generation_config, overrides)

        seeded = torch.Generator().manual_seed(0)
        probe = torch.randint(self.vocabulary, [min(_PROBE_TOKENS, self.capacity)], generator=seeded).to(device)
        expected = original(probe[None], use_cache=False).logits[0]
        self._decoder = take_apart(original, self.capacity)
        wants_kernels = device.type == "cuda" and settings.fuse == "auto" and expected.dtype != torch.float64
        self._fused = wants_kernels and self._try_kernels(probe, settings.label)
        _check_parity(self._replay(probe), expected, settings)

        self._history_length = self.capacity if self._penalty != 1 else 0
        cache_bytes = math.prod(self._decoder.cache_shape(1, self.capacity)) * self._decoder.head.element_size()
        self.row_bytes = cache_bytes + self._history_length * torch.int64.itemsize

    def allocate(self, rows: int) -> None:
        """Make the cache, in place of any earlier one. Graphs captured before this call are void."""
        self._graphs: PrefillGraphs | None = None
        self._cache = self._decoder.head.new_empty(0)  # frees the old one first
        self._cache = self._cache.new_empty(self._decoder.cache_shape(rows, self.capacity))
        self._history = self._cache.new_zeros(rows, self._history_length, dtype=torch.int64)
        if self._fused:
            self._graphs = PrefillGraphs(self._decoder, self._cache, rows * self.max_input)

    def initial_state(self, n: int, row: Tensor) -> State:
        return row, torch.zeros_like(row)

    def prefill(self, xs: Tensor, lengths: Tensor, state: State, rng: Rng, sizes: list[int]) -> tuple[Tensor, State]:
        """xs: int64[n, T], padded. `sizes` is `lengths` on the host."""
        rows, _ = state
        tokens, places, last = pack(xs, lengths, rows, sum(sizes))
        self._remember(tokens, places)
        if self._graphs and len(tokens) <= self._graphs.most_tokens:
            hidden = self._graphs.hidden(tokens, places)
        else:
            hidden = self._decoder.hidden(tokens, places, self._cache)
        return self._choose(hidden[last], rows, lengths - 1, rng), (rows, lengths)

    def step(self, x: Tensor, state: State, rng: Rng) -> tuple[Tensor, State]:
        rows, positions = state
        # A query that steps past its end overwrites its own last position, never a neighbour's first.
        places = Places(rows.contiguous(), positions.clamp(max=self.capacity - 1), prompts=False)
        self._remember(x, places)
        hidden = self._decoder.hidden(x, places, self._cache)
        return self._choose(hidden, rows, positions, rng), (rows, positions + 1)

    def _remember(self, tokens: Tensor, places: Places) -> None:
        if self._history_length:
            self._history[places.rows, places.positions] = tokens

    def _choose(self, hidden: Tensor, rows: Tensor, positions: Tensor, rng: Rng) -> Tensor:
        logits = self._decoder.logits(hidden)
        if self._history_length:
            logits = sampling.penalize(logits, self._history[rows], positions, self._penalty)
        return sampling.choose(logits, self._generate, rng)

    def _replay(self, probe: Tensor) -> Tensor:
        """The logits after each token: all but the last as a prompt, then that one as a step."""
        cache = self._decoder.head.new_full(self._decoder.cache_shape(1, len(probe)), math.nan)
        positions = torch.arange(len(probe), device=probe.device)
        rows = torch.zeros_like(positions)
        prompt = self._decoder.hidden(probe[:-1], Places(rows[:-1], positions[:-1], prompts=True), cache)
        step = self._decoder.hidden(probe[-1:], Places(rows[-1:], positions[-1:], prompts=False), cache)
        return self._decoder.logits(torch.cat([prompt, step]))

    def _try_kernels(self, probe: Tensor, label: str) -> bool:
        try:
            from stepline.workers.hf import kernels

            self._decoder.ops = kernels
            self._replay(probe)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # no Triton, no C compiler for it, or a GPU that it does not support
            _log.warning("%s: runs in plain torch, which is slower, because Triton cannot: %r", label, error)
            self._decoder.ops = layers
            return False
        return True


def _check_parity(logits: Tensor, expected: Tensor, settings: StageSettings) -> None:
    if not expected.isfinite().all():
        raise ModelError(f"{settings.model} gives NaN or infinity in {expected.dtype}; check its weights and dtype")
    differences = (logits.float() - expected).norm(dim=1) / expected.float().norm(dim=1).mean()
    if not (difference := torch.maximum(differences[:-1].mean(), differences[-1])) <= logits_tolerance(expected):
        raise ModelError(
            f"{settings.model} differs from its own forward by {difference:.1%} when run step by step, so it has a "
            "feature that hf: stages lack; write a model file with step() for it"
        )
