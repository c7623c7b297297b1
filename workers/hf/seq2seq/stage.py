"""An encoder-decoder as a stage: loading it, checking it against its own forward, and giving it memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.control import EngineConfig, Kind, Load, ModelInfo, ModelSpec, Traits
from stepline.ipc.layout import Layout
from stepline.ipc.settings import Generate, StageSettings
from stepline.workers.cuda.device import Device
from stepline.workers.engine.own_batches import OwnBatchesModel
from stepline.workers.engine.requests import RequestTable
from stepline.workers.errors import ModelError
from stepline.workers.hf.checkpoint import DEFAULT_MAX_INPUT, load_model
from stepline.workers.hf.parity import check_parity
from stepline.workers.hf.seq2seq.network import Network
from stepline.workers.hf.seq2seq.ops import Places
from stepline.workers.hf.seq2seq.options import Options, text_options
from stepline.workers.hf.seq2seq.runner import Seq2SeqRunner
from stepline.workers.hf.seq2seq.scheduler import Attempts, Seq2SeqScheduler
from stepline.workers.hf.seq2seq.search import Search
from stepline.workers.hf.seq2seq.slots import Slots
from stepline.workers.hf.source_text import most_tokens
from stepline.workers.models.batch import without_cudnn_attention
from stepline.workers.values import dtype_name

# Of the stage's share of its device's free memory.
_POOL_SHARE = 0.75
# With this many places in use, queries or beams, a step's time lies in them, and a wider batch gains nothing.
_ENOUGH_PLACES, _ENOUGH_QUERIES, _ENOUGH_BEAMS = 2**19, 2048, 4096
_USUAL_TOKENS = 128
# A query that ends keeps its slot until the batch after its own is over, so batches are short.
_CHUNK = 4
_PROBE_LENGTHS, _PROBE_STEPS = (24, 11), 6


class Seq2SeqModel(OwnBatchesModel):
    """A model of text. Whisper overrides what differs."""

    takes = Layout.parse("int64")
    _attempts: Callable[[int, int], Attempts] | None = None
    _auto_class = "AutoModelForSeq2SeqLM"

    def __init__(self, load: Load, device: Device) -> None:
        settings = load.settings
        unused = {"chat": settings.chat, "keep: last": settings.keep == "last", "compile: on": settings.compile == "on"}
        for key in (key for key, is_set in unused.items() if is_set):
            raise ModelError(f"{key} does not apply to an encoder-decoder; remove it")
        super().__init__(None, settings.model_copy(update={"dtype": None}), device)  # transformers applies the dtype.
        original = load_model(settings, self._auto_class).to(device.torch_device)
        self._options, self._max_input = self._configure(settings, original)
        self._network = self._check_and_take_apart(original)
        del original
        torch.cuda.empty_cache()
        self._allocate(load)

    def describe(self, sharers: int) -> ModelInfo:
        sampling = (self._options.sampling or Generate()).sampling
        return replace(
            super().describe(sharers),
            dtype=dtype_name(self._network.dtype),
            has_weights=True,
            takes_guess=self.takes,
            takes_is_certain=True,
            encodes=True,
            decodes=True,
            max_input=self._max_input,
            slots=self._slots,
            chunk=_CHUNK,
            joins=bool(self.settings.generate and self.settings.generate.n),
            traits=Traits(Kind.SEQ2SEQ, self._options.max_steps, sampling["temperature"], sampling["top_p"]),
        )

    def spec(self, takes: Layout) -> ModelSpec:
        if takes != self.takes:
            raise ModelError(f"it takes steps of {self.takes}, not of {takes}")
        bounds = {0: (0, self._network.known_ids)} if self._network.known_ids else {}
        gives, samples = self._options.gives, bool(self._options.sampling)
        return ModelSpec(takes, gives, bounds, whole_input=True, has_emit=True, uses_rng=samples)

    def build(self, config: EngineConfig, table: RequestTable) -> tuple[Seq2SeqScheduler, Seq2SeqRunner]:
        slots, network, options = Slots(config.slots, self._places, len(table.running)), self._network, self._options
        runner = Seq2SeqRunner(network, self._search(config.slots), options, slots, config, table)
        return Seq2SeqScheduler(network, options, slots, runner, config, table, self._attempts), runner

    def _configure(self, settings: StageSettings, original: Any) -> tuple[Options, int]:
        """The options, and the most steps of input."""
        return text_options(settings, original)[0], most_tokens(settings, original.config, DEFAULT_MAX_INPUT)

    def _take_apart(self, original: Any) -> Network:
        return Network(original, self.device, self._options.capacity, self.settings.fuse == "auto")

    def _search(self, slots: int) -> Search:
        return Search(self._network, self._options, slots)

    def _probes(self, original: Any, seeded: torch.Generator) -> list[tuple[Tensor, Tensor]]:
        """Inputs, longest first, as the stage takes them and as the original does."""
        known = len(original.get_encoder().embed_tokens.weight)
        ids = [torch.randint(known, [min(length, self._max_input)], generator=seeded) for length in _PROBE_LENGTHS]
        return [(each, each[None]) for each in ids]

    def _check_and_take_apart(self, original: Any) -> Network:
        """Run queries of different lengths, a step apart, and compare their logits with the original's."""
        seeded, upload, device = torch.Generator().manual_seed(0), self.device.upload, self.device.torch_device
        probes, steps = self._probes(original, seeded), min(_PROBE_STEPS, self._options.capacity - 1)
        n, vocabulary = len(probes), len(original.get_output_embeddings().weight)
        tokens = torch.randint(vocabulary, (n, steps), generator=seeded).to(device)
        # After a pad token, NLLB's forward counts positions in another way than its generate() does.
        tokens = tokens.where(tokens != original.config.pad_token_id, (tokens + 1) % vocabulary)
        with without_cudnn_attention():
            forwards = [
                original(given.to(device), decoder_input_ids=own[None], use_cache=False).logits
                for (_, given), own in zip(probes, tokens, strict=True)
            ]
        expected, network = torch.cat(forwards), self._take_apart(original)

        lengths, beams = np.array([len(xs) for xs, _ in probes]), self._options.beams
        sizes = (sources := network.sources(lengths)) + beams * steps
        starts, found = sizes.cumsum() - sizes, torch.empty_like(expected)
        network.allocate(int(sizes.sum()))
        network.encode(*network.embed(torch.cat([xs for xs, _ in probes]).to(device), lengths, starts))
        lanes = torch.zeros(n, beams, self._options.capacity, dtype=torch.uint8, device=device)
        for step in range(steps + n - 1):
            positions = np.where(step - np.arange(n) < steps, step - np.arange(n), -1).clip(min=-1)
            fed = tokens[range(n), positions.tolist()][:, None].expand(n, beams)
            logits = network.step(fed, Places(upload(starts), upload(sources), upload(positions), lanes))
            for row in (positions >= 0).nonzero()[0].tolist():
                found[row, positions[row]] = logits[(row + 1) * beams - 1, :vocabulary]

        try:
            for ours, theirs in zip(found, expected, strict=True):
                check_parity(ours, theirs, network.dtype)
        except ModelError as error:
            raise ModelError(f"{self.settings.model} cannot run as an hf: stage, as {error}") from None
        return network

    def _allocate(self, load: Load) -> None:
        """The pool is made now, so that the stages which share the device see what is left."""
        settings, network, beams, capacity = self.settings, self._network, self._options.beams, self._options.capacity
        sources = network.sources(np.minimum([_USUAL_TOKENS, 4 * _USUAL_TOKENS, self._max_input], self._max_input))
        usual, ample, largest = sources + beams * capacity
        in_use = sources[0] + beams * min(capacity, _USUAL_TOKENS) // 2
        most_bytes = settings.kv_bytes or int(self.device.free_bytes(load.sharers) * _POOL_SHARE)
        if (fitting := most_bytes // network.place_bytes) < largest:
            raise ModelError(
                f"the longest query needs {largest * network.place_bytes:,} bytes for its keys and values, and "
                f"{'kv_bytes is' if settings.kv_bytes else 'there is room for'} {most_bytes:,}; "
                f"{'raise it, or ' if settings.kv_bytes else ''}lower max_input or max_steps"
            )
        enough = min(_ENOUGH_PLACES // in_use, _ENOUGH_QUERIES, _ENOUGH_BEAMS // beams)
        self._slots = (
            max(1, int(min(enough, load.slots_limit, fitting // usual))) if settings.slots == "auto" else settings.slots
        )
        self._places = int(min(fitting, max(largest, self._slots * ample)))
        network.allocate(self._places)
