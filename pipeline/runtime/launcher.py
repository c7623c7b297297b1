"""Getting a pipeline ready: finding its input types, and trying again where that can help."""

from collections.abc import Callable, Sequence

from stepline.config import Config
from stepline.errors import PipelineError, SetupError
from stepline.runtime.file_guard import FileGuard
from stepline.runtime.inputs import InputType
from stepline.runtime.request import Request
from stepline.runtime.type_search import TypeSearch
from stepline.supervisor.autotune import Workload
from stepline.supervisor.fork_server import Crash, MemoryKill, WorkerFault
from stepline.supervisor.startup import BrokenPeerCopy, LoadedPipeline, RunningPipeline
from stepline.supervisor.supervisor import Supervisor

_ATTEMPTS = 5
_MEMORY_ADVICE = "lower slots, chunk or dtype, or use another device"


class Launcher:
    """Brings the workers up for the runtime, at the start and after each crash."""

    def __init__(
        self, config: Config, supervisor: Supervisor, files: FileGuard, notify: Callable[[str], None], live: int
    ) -> None:
        """`live` is the most live requests that will be open at once."""
        self._config, self._supervisor, self._files, self._notify, self._live = config, supervisor, files, notify, live
        self.loaded: LoadedPipeline | None = None
        self.has_run = False
        self.input_types: dict[int, InputType] = {}
        """For each stage that the supervisor gives steps to, once the pipeline has run. Replacements keep them."""
        self.query_type: InputType | None = None
        """The type of the query, if only the first stage reads it, and as steps."""
        self.is_guessing = False
        """No query has shown the first stage's type yet, so the pipeline was built for a guess."""
        self.encodes = self.takes_batches = False
        self.count: int | None = None
        """How many queries there will be in all, where that is known."""
        self._lengths: tuple[int, ...] = ()
        self._unfinished: set[Request] = set()
        self._extremes = True

    def launch(self, samples: Sequence[Request] | None) -> RunningPipeline | None:
        """None if there are no `samples` yet, and nothing else tells the input's type."""
        crashes, self._unfinished = 0, set()
        while True:
            try:
                running = self._attempt(samples)
                assert self.loaded is not None
                if self._files.check_load(self.loaded.workers, running.record_readers if running else []):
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
        self.loaded, self.input_types, self.query_type = None, {}, None
        self.has_run = self.is_guessing = False
        self._supervisor.stop_workers()

    def _attempt(self, samples: Sequence[Request] | None) -> RunningPipeline | None:
        if self.loaded is None:
            self.loaded = self._supervisor.load(self.count)
            self.loaded.warm_up(self._extremes)
        loaded, graph = self.loaded, self.loaded.graph
        self.encodes = any(node.encodes for node in graph.query_readers)
        self.takes_batches = graph.is_plain or graph.is_lone_hf_stage
        search = TypeSearch(self._config, loaded, samples, self.count, self._unfinished)
        if not search.run(self.input_types, self._extremes):
            return None
        if not self.has_run:
            self.is_guessing, self._lengths = search.is_guessing, search.lengths
        try:
            running = loaded.build(search.specs, Workload(self._lengths, self.count), self._live)
        except SetupError:
            self.loaded = None  # Half-built workers cannot be used again.
            raise
        self.input_types, self.has_run = self.input_types or search.types, True
        if graph.query_readers == graph.nodes[:1] and graph.nodes[0].takes_query and not self.encodes:
            self.query_type = self.input_types[0]
        for stage in running.stages:
            for note in running.built[stage.placement.index][0].notes:
                self._notify(f"{stage.settings.label} {note}")
        return running
