"""Getting a pipeline ready: finding its input types, and trying again where that can help."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from stepline.config import Config
from stepline.config.graph import Segment
from stepline.errors import PipelineError, SetupError
from stepline.ipc.control import Decode, Encode, ModelSpec
from stepline.ipc.layout import Layout
from stepline.runtime import inputs
from stepline.runtime.inputs import InputType
from stepline.runtime.model_files import FileGuard
from stepline.supervisor.autotune import Workload
from stepline.supervisor.fork_server import Crash, MemoryKill, WorkerFault
from stepline.supervisor.startup import BrokenPeerCopy, LoadedPipeline, RunningPipeline
from stepline.supervisor.supervisor import Supervisor

_ATTEMPTS = 5
_MEMORY_ADVICE = "lower slots, chunk or dtype, or use another device"
_ENCODED_SAMPLES, _TELLING_SAMPLES = 8, 16
_SAMPLE_TEXT = "It was the first day of the week."


class Launcher:
    """Brings the workers up for the runtime, at the start and after each crash."""

    def __init__(
        self, config: Config, supervisor: Supervisor, files: FileGuard, notify: Callable[[str], None], live: int
    ) -> None:
        """`live` is the most live requests that will be open at once."""
        self._config, self._supervisor, self._files, self._notify, self._live = config, supervisor, files, notify, live
        self.loaded: LoadedPipeline | None = None
        self.input_types: list[InputType] = []
        """For each segment, once the pipeline has run. Replacements keep them."""
        self.is_guessing = False
        """No query has shown the first stage's type yet, so the pipeline was built for a guess."""
        self.encodes = False
        self.count: int | None = None
        """How many queries there will be in all, where that is known."""
        self._lengths: tuple[int, ...] = ()
        self._samples_tried = 0
        self._extremes = True

    def launch(self, samples: Sequence[Any] | None) -> RunningPipeline | None:
        """None if there are no `samples` yet, and nothing else tells the input's type."""
        self._samples_tried = crashes = 0
        while True:
            try:
                running = self._attempt(samples)
                assert self.loaded is not None
                if self._files.check_load(self.loaded.workers, running.segments[0].encoders if running else []):
                    return running
                self.start_over()
            except Crash as crash:
                # Fewer slots may cure a kill while the stages are built, but hardly one while their weights load.
                is_curable = self.loaded is not None or not isinstance(crash, MemoryKill)
                self._extremes = False
                try:
                    crashes += not (self.abandon(crash) and is_curable)
                except PipelineError as error:
                    raise SetupError(str(error)) from None
                if crashes >= _ATTEMPTS:
                    advice = f"; {_MEMORY_ADVICE}" if isinstance(crash, MemoryKill) else ""
                    raise SetupError(f"{crash}, in each of {_ATTEMPTS} attempts to start{advice}") from None

    def abandon(self, crash: Crash) -> bool:
        """Stop the workers. Returns whether the next ones are set up differently, to avoid the crash."""
        loaded, self.loaded, placement = self.loaded, None, self._supervisor.placement
        self._supervisor.stop_workers()
        if placement is None:
            return False
        if crash.out_of_memory or isinstance(crash, MemoryKill):
            if lowered := placement.lower_slots(loaded.slots if loaded else placement.slots_limits):
                self._notify(f"out of memory, so slots: auto is lowered to at most {max(placement.slots_limits)}")
            elif crash.out_of_memory:
                raise PipelineError(f"out of memory; {_MEMORY_ADVICE}. {crash}")
            return lowered
        # A peer copy that fails in a running pipeline cannot be told from another fault of the GPU.
        failed_running = isinstance(crash, WorkerFault) and loaded is not None and not loaded.workers.is_starting
        if isinstance(crash, BrokenPeerCopy) or (failed_running and placement.peer_copies()):
            placement.peer_access = frozenset()
            self._notify(f"copies between the GPUs now go through pinned memory, after: {str(crash).splitlines()[0]}")
            return True
        return False

    def start_over(self) -> None:
        """Stop the workers, and forget their types."""
        self.loaded, self.input_types, self.is_guessing = None, [], False
        self._supervisor.stop_workers()

    def _attempt(self, samples: Sequence[Any] | None) -> RunningPipeline | None:
        if self.loaded is None:
            self.loaded = self._supervisor.load(self.count)
            self.loaded.warm_up(self._extremes)
        loaded, specs, types = self.loaded, list[ModelSpec](), []
        self.encodes = loaded.graph.segments[0].encodes
        for number, segment in enumerate(loaded.graph.segments):
            if self.input_types:
                candidates, is_guess = [self.input_types[number].layout], False
            else:
                values = self._made_up_values(loaded, number, specs[-1]) if number else samples
                candidates, is_guess = self._candidates(loaded, segment, values)
                if not candidates:
                    return None
                self.is_guessing = self.is_guessing if number else is_guess
            try:
                specs += loaded.probe(segment, candidates, self._extremes)
            except SetupError as error:
                hint = (
                    "No query shows the type of an input step; give it as takes: int64, takes: float32[80] or the like"
                )
                raise SetupError(f"{error}\n{hint}" if is_guess else str(error)) from None
            i = segment.stages[0]
            spec, info = specs[i], loaded.infos[i][0]
            is_declared = bool(self._config.stages[i].takes) or info.takes_is_certain
            types.append(
                InputType(spec.takes, spec.bounds, is_declared, info.has_weights or spec.takes != candidates[0])
            )
        try:
            running = loaded.build(specs, Workload(self._lengths, self.count), self._live)
        except SetupError:
            self.loaded = None  # Half-built workers cannot be used again.
            raise
        self.input_types = self.input_types or types
        for stage, built in zip(running.stages, running.built, strict=True):
            for note in built[0].notes:
                self._notify(f"{stage.settings.label} {note}")
        return running

    def _candidates(
        self, loaded: LoadedPipeline, segment: Segment, samples: Sequence[Any] | None
    ) -> tuple[list[Layout], bool]:
        """The types to try on a segment's first stage, and whether they are only guesses."""
        i = segment.stages[0]
        settings, info = self._config.stages[i], loaded.infos[i][0]
        values, failure = self._encode(loaded, segment, samples or ()) if segment.encodes else (samples or (), None)
        inferred, lengths = inputs.infer(values, info.dtype)
        if i == 0:
            # A few queries say little about the lengths of those to come.
            is_telling = len(samples or ()) >= min(_TELLING_SAMPLES, self.count or math.inf)
            self._lengths = tuple(lengths) if is_telling else ()
        if settings.takes:
            return [Layout.parse(settings.takes)], False
        guess = [info.takes_guess] if info.takes_guess else []
        if info.takes_is_certain and guess:
            widened = Layout(tuple(f._replace(dtype="float64") if f.is_float else f for f in guess[0].fields))
            return [widened] if info.dtype == "float64" else guess, False
        if samples is None:
            return [], False
        if i == 0 and failure and not inferred and not guess:
            raise SetupError(f"{settings.label}: encode fails on the first queries: {failure}")
        return inferred or [*guess, Layout.parse("int64"), Layout.parse("float32")], not inferred

    def _encode(self, loaded: LoadedPipeline, segment: Segment, samples: Sequence[Any]) -> tuple[list[Any], str | None]:
        values, failure, workers = [], None, loaded.workers
        # A sample that killed the encoder is not tried again.
        for sample in samples[self._samples_tried :]:
            self._samples_tried += 1
            (reply,) = workers.replies([workers.send(loaded.encoders(segment)[0], Encode(sample))])
            failure = failure or (reply.failure.text if reply.failure else None)
            values += [] if reply.failure else [reply.value]
            if len(values) >= _ENCODED_SAMPLES and inputs.infer(values, None)[0]:
                break
        self._samples_tried = 0
        return values, failure

    def _made_up_values(self, loaded: LoadedPipeline, number: int, producer: ModelSpec) -> list[Any]:
        """A value such as the segment before this one gives. Its `encode` then shows the type of a step."""
        before = loaded.graph.segments[number - 1]
        if self._config.stages[before.stages[-1]].hf_name:
            return [_SAMPLE_TEXT]
        dtype, shape = producer.gives.element
        steps = producer.gives.unpack(producer.gives.pack(np.ones((4, *shape), dtype)))
        with suppress(SetupError):
            return loaded.workers.call({loaded.decoders(before)[0]: Decode(steps)})
        return []
