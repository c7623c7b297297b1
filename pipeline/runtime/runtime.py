"""What clients call: it moves their requests through the workers, and replaces the workers when they break."""

import os
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, Self

from stepline.config import Config
from stepline.config.graph import Node
from stepline.config.names import check_names
from stepline.errors import Interrupted, PipelineError, SetupError
from stepline.ipc.control import KeepOrder, Reply, Traits
from stepline.ipc.layout import Steps
from stepline.runtime import inputs
from stepline.runtime.file_guard import FileGuard
from stepline.runtime.inputs import InputType
from stepline.runtime.launcher import Launcher
from stepline.runtime.lone_stage import VALUES_AT_ONCE, LoneStage
from stepline.runtime.model_files import ModelFiles
from stepline.runtime.record import Record
from stepline.runtime.request import Chunk, Request, Status
from stepline.runtime.save import Saver
from stepline.runtime.scheduler import Scheduler, blame
from stepline.runtime.segment import SegmentRouter
from stepline.runtime.services import Services
from stepline.runtime.sink import CopyThreads, Split, split_array
from stepline.runtime.stats import Report, Stats
from stepline.supervisor.fork_server import Crash
from stepline.supervisor.startup import RunningPipeline
from stepline.supervisor.supervisor import Supervisor

_FRUITLESS_RESTARTS = 20
_SAMPLES = 64


class Runtime:
    """Runs requests through a config's pipeline. One thread at a time may call it, and `poll` does the work."""

    def __init__(
        self,
        config: Config,
        notify: Callable[[str], None],
        max_streams: int = 0,
        job_files: ModelFiles | None = None,
        split: Split = split_array,
        wake_on: Sequence[int] = (),
    ) -> None:
        """`notify` gets one-line notes for the user. Room is set aside for `max_streams` live requests.

        A job passes `job_files`, the files that its saved results came from. The runtime adds what the models read.
        `split` makes the outputs, which by default are NumPy arrays. `wait` ends when a `wake_on` file can be read.
        """
        check_names(config)
        self.savers = {i: _saver(config, i) for i, stage in enumerate(config.stages) if stage.save}
        self._config, self._notify, self._max_streams, self._split = config, notify, max_streams, split
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        # Other threads may call `wake` at any time, so it stays open for as long as they can.
        weakref.finalize(self, os.close, self._wake).atexit = False
        self._interrupted = self._closed = False
        notify_once = cache(notify)
        self._supervisor = Supervisor(config, notify_once, [self._wake, *wake_on], self._check_interrupt)
        self._files = FileGuard(config, job_files, self._check_interrupt)
        self._launcher = Launcher(config, self._supervisor, self._files, notify_once, max_streams)
        self._copy_threads = CopyThreads(partial(os.eventfd_write, self._wake, 1))
        self._save_threads = CopyThreads(partial(os.eventfd_write, self._wake, 1))
        self._stats = Stats(config.placement)
        self.scheduler = Scheduler()
        self.pipeline: RunningPipeline | None = None
        """None while the workers are being replaced, and while they wait for a query to show the input's type."""
        self.routers: list[SegmentRouter] = []
        self.services: Services | None = None
        self._lone_stage: LoneStage | None = None
        self._ports: dict[str, Callable[[Any], None]] = {}
        self._ended: list[Request] = []
        self._events: list[Request | Chunk] = []
        self._fruitless_restarts = 0
        self._has_better_sample = self._waited_for_samples = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self, samples: Sequence[Request] | None = (), count: int | None = None) -> None:
        """Load and check the models, or raise `SetupError`.

        `samples` are some queries, which show their inputs' type and length. With None, a pipeline whose input type is
        not declared finishes starting when its first requests arrive. `count` is the most requests that will come.
        """
        began, self._launcher.count = time.monotonic(), count
        self._files.start()
        self._launch(samples)
        self._stats.startup_seconds = time.monotonic() - began

    @property
    def encodes(self) -> bool:
        """Whether some stage takes the query as a value, such as text."""
        return self._launcher.encodes

    @property
    def stages(self) -> list[tuple[Node, Traits]]:
        """What each stage is. It is known from `start` on, but not while the workers are being replaced."""
        loaded = self._launcher.loaded
        nodes = zip(loaded.graph.nodes, loaded.infos, strict=True) if loaded else ()
        return [(node, infos[0].traits if infos else Traits()) for node, infos in nodes]

    @property
    def takes_batches(self) -> bool:
        """Whether a request may hold several queries."""
        return self._launcher.takes_batches

    @property
    def input_type(self) -> InputType | None:
        """What inputs are converted to, if that is settled. A client may do that work itself, ahead of `submit`."""
        return None if self._launcher.is_guessing else self._launcher.query_type

    @property
    def is_recovering(self) -> bool:
        return self._launcher.has_run and self.pipeline is None

    @property
    def room(self) -> int:
        """How many more queries are wanted now."""
        return self.scheduler.room

    @property
    def steps(self) -> int:
        return self._stats.last_stage_steps()

    def submit(self, requests: Sequence[Request]) -> None:
        """Never blocks. A bad input comes back from `poll`, as that request's error."""
        if not self.scheduler.waiting or any(request.stream for request in requests):
            self.wake()  # Otherwise they wait for an index, which only a message can free.
        self.scheduler.add(requests)
        if (excess := self.scheduler.live - self._max_streams) > 0:
            error = f"{self._max_streams} live streams are open already; close one, or raise max_streams"
            self._finish([request.fail(error) for request in [each for each in requests if each.live][-excess:]])
        if self._launcher.is_guessing:
            self._has_better_sample |= any(map(self._shows_type, requests))

    def keep_order(self) -> None:
        """From now on, finish requests in about the order they came, for a client that can use them only so.

        It ends a run in thinner batches: otherwise the longest queries start early, and the running ones take turns.
        """
        self.scheduler.keep_order()
        if pipeline := self.pipeline:
            for address in (address for stage in pipeline.stages for address in stage.placement.addresses):
                pipeline.workers.send(address, KeepOrder())

    def feed(self, request: Request, *pieces: Any, last: bool = False) -> None:
        """Add to a live request's input. It goes on in the next `poll` or `send_input`."""
        if request.status is Status.DONE:
            return
        request.input_has_ended = last
        if self.services and request in self.services.records:
            self.services.records[request].feed(pieces)
            self.services.run()
        else:
            request.pieces += pieces

    def send_input(self) -> None:
        """Send on what has been fed, without waiting for the thread that polls to wake."""
        if self.services:
            self._send_steps()
        if self.pipeline is None or self._events:
            self.wake()

    def is_backed_up(self, request: Request) -> bool:
        """Whether a live request has enough input waiting."""
        if self.services and request in self.services.records:
            return self.services.records[request].is_backed_up()
        return request.status is not Status.DONE and bool(request.pieces)

    def mark_read(self, chunk: Chunk) -> None:
        """Let a stream go on that had paused for its reader. Safe in any thread."""
        chunk.request.read_bytes += chunk.size
        if chunk.request.is_paused:
            self.wake()

    def cancel(self, request: Request) -> None:
        """`poll` will not return the request."""
        if self.services and request in self.services.records:
            self.services.records[request].cancel()
        elif self._lone_stage and request in self._lone_stage.running:
            self._lone_stage.cancel(request)
        elif request.indices and request.status is Status.RUNNING:
            self.routers[0].abort(request)
        if request.status in (Status.WAITING, Status.RUNNING):
            self.scheduler.finish([request])

    def poll(self, timeout: float) -> list[Any]:
        """Do what can be done, waiting up to `timeout` seconds for it, and return `Chunk`s and finished requests.

        After a crash the next call replaces the workers, which takes seconds. Raises `PipelineError` if it cannot.
        """
        try:
            if self._has_better_sample:
                self._has_better_sample = False
                self._drop_pipeline()
                self._launcher.start_over()
            if self.pipeline is None:
                self._relaunch()
            if self.pipeline is not None:
                self._step(self.pipeline, timeout)
            elif self._launcher.loaded:
                self._launcher.loaded.workers.receive(timeout)
        except Crash as crash:
            self._recover(crash)
        events, self._events = self._events, []
        return events

    def unfinished(self) -> list[Request]:
        """Every request that `poll` has yet to return."""
        undelivered = [event for event in self._events if isinstance(event, Request)]
        return [*self.scheduler.waiting, *self.scheduler.running, *undelivered]

    def wait(self, timeout: float, spin: bool = False) -> None:
        """Wait until `poll` may have work, or for `wake`. Meanwhile other threads may submit, feed and cancel.

        With `spin`, a message is expected at once, and is worth staying awake for.
        """
        ready = None
        if (loaded := self._launcher.loaded) and not self._events:
            ready = loaded.workers.wait(timeout, spin)
        if ready is None or self._wake in ready:
            with suppress(BlockingIOError):
                os.eventfd_read(self._wake)

    def wake(self) -> None:
        """Safe in any thread, and in a signal handler."""
        os.eventfd_write(self._wake, 1)

    def interrupt(self) -> None:
        """Make the current or next `start` or `poll` raise `Interrupted`. Safe wherever `wake` is."""
        self._interrupted = True
        self.wake()

    def report(self, exact: bool = True) -> Report:
        """Unless `exact`, the counts are those of the last heartbeats, and any thread may ask."""
        if exact and self.pipeline is not None and not self._closed:
            with suppress(Crash, Interrupted, PipelineError):
                self._stats.refresh()
        return self._stats.report(self._supervisor.mps)

    def record_outputs(self) -> dict[tuple[int, int], Steps]:
        """For `verify`: from now on, keep the steps that come out of a stage, by the stage and the row's key."""
        assert self.services is not None
        for router in self.routers:
            router.sends_keys = True
        self.services.recorded = {}
        return self.services.recorded

    def close(self) -> None:
        self._closed = True
        self._cancel_records()
        self._files.close()
        self._copy_threads.close()
        self._save_threads.close()
        self._supervisor.close()

    def _step(self, pipeline: RunningPipeline, timeout: float) -> None:
        if timeout > 0:
            self._send()
            self.wait(timeout)
        messages = pipeline.workers.receive(0)
        self._files.check(pipeline.workers)
        assert self.services is not None
        for message in messages:
            (self.services.receive if isinstance(message, Reply) else self._ports[message.to])(message)
        for router in self.routers:
            router.collect()
        self.services.run()
        self._route()
        self._send()

    def _send(self) -> None:
        assert self.services is not None
        if self.scheduler.waiting:
            self._admit(self.services)
        self._send_steps()

    def _admit(self, services: Services) -> None:
        """A request runs as a record, unless the router or a lone stage can take it directly."""
        free, finished_early, direct = self.scheduler.most_running + self._max_streams, 0, None
        if self.takes_batches and services.recorded is None:
            (router,) = self.routers
            direct, finished_early = self._lone_stage or router, router.finished_early
            free = free if self._lone_stage else len(router.free)
        if admitted := self.scheduler.schedule(free, finished_early):
            if direct:
                direct.add([request for request in admitted if not (request.stream or request.live)])
            for request in admitted:
                if request.stream or request.live or not direct:
                    Record(services, request, self._ended.append)
            if self.scheduler.waiting:
                self.wake()  # More may fit, or a refusal may leave room, and no message would say so.

    def _send_steps(self) -> None:
        assert self.services is not None
        self.services.run()
        for router in self.routers:
            router.send(in_a_hurry=bool(self._events and self.scheduler.live))
        self._route()

    def _route(self) -> None:
        """Take what has left the stages back to the client."""
        if self.services and self.services.chunks:
            self._events += self.services.chunks
            self.services.chunks.clear()
        if self._lone_stage:
            self._lone_stage.decode_ended()
        self._finish_ended(self._ended)
        for router in self.routers:
            self._finish_ended(router.ended)

    def _finish_ended(self, ended: list[Request]) -> None:
        if ended:
            self._finish([request for request in ended if request.status is Status.RUNNING])
            ended.clear()

    def _finish(self, requests: list[Request]) -> None:
        if self._fruitless_restarts and any(request.error is None for request in requests):
            self._fruitless_restarts = 0
        self.scheduler.finish(requests)
        self._events += requests

    def _launch(self, samples: Sequence[Request] | None) -> None:
        if pipeline := self._launcher.launch(samples):
            types, seed, split = self._launcher.input_types, self._config.seed, self._split
            is_lone = pipeline.graph.is_lone_hf_stage
            cut = split_array if is_lone else split  # Its steps go to `decode`, and not to the client.
            self.routers = [SegmentRouter(each, types, seed, self._copy_threads, cut) for each in pipeline.segments]
            self.services = Services(pipeline, self.routers, self.savers, self._save_threads, seed, split)
            self._lone_stage = LoneStage(self.services, self._ended.append) if is_lone else None
            self._ports = {name: port for router in self.routers for name, port in router.ports().items()}
            self.scheduler.resize(pipeline.capacity, types[0].layout.row_bytes if 0 in types else 8)
            if is_lone:
                self.scheduler.largest_request = min(self.scheduler.largest_request, VALUES_AT_ONCE)
            self._stats.follow(pipeline, self._supervisor.placement.gpus if self._supervisor.placement else [])
            self.pipeline = pipeline
            if self.scheduler.keeps_order:
                self.keep_order()

    def _relaunch(self) -> None:
        """Bring up a pipeline that crashed, or one that was waiting for its first requests."""
        if self._launcher.has_run:
            try:
                self._launch(None)
            except SetupError as error:
                raise PipelineError(f"the workers could not be replaced: {error}") from None
            return
        waiting = [each for each in self.scheduler.waiting if each.pieces or each.input_has_ended or not each.live]
        waiting = sorted(waiting, key=lambda request: not (request.length or request.pieces))[:_SAMPLES]
        if 0 < len(waiting) < _SAMPLES and not self._waited_for_samples:
            self._waited_for_samples = True  # More may be right behind them, and the next poll is a moment away.
            return
        try:
            self._launch([sample for request in waiting for sample in self._samples(request)] or None)
        except SetupError as error:
            if not waiting:
                raise PipelineError(str(error)) from None
            # The fault may lie with the request, so the next one gets its own try.
            waiting[0].failed_to_start = True
            self._finish([waiting[0].fail(str(error), refused=True)])

    def _samples(self, request: Request) -> list[Request]:
        first = next(iter(request.pieces), []) if self.encodes else list(request.pieces[:1])
        return [Request(value, request.id, request.fields) for value in ([first] if request.live else request.inputs)]

    def _shows_type(self, request: Request) -> bool:
        if request.live or self.encodes:
            return request.live or request.length > 0
        return bool(inputs.infer(request.inputs, None)[0])

    def _drop_pipeline(self) -> list[Request]:
        """Put the running requests back, to start again from their first step, and return them."""
        self._route()
        self._cancel_records()
        self.pipeline, self.routers, self.services, self._ports = None, [], None, {}
        self._lone_stage = None
        self.scheduler.resize(0, 8)
        return self.scheduler.requeue()

    def _cancel_records(self) -> None:
        for record in list(self.services.records.values()) if self.services else ():
            record.cancel()

    def _recover(self, crash: Crash) -> None:
        running = self._drop_pipeline()
        self._launcher.abandon(crash)
        self._stats.restarts += 1
        self._fruitless_restarts += bool(running)
        if self._fruitless_restarts > _FRUITLESS_RESTARTS:
            raise PipelineError(
                f"the workers failed {_FRUITLESS_RESTARTS} times with no query finishing. Last: {crash}"
            )
        reason = str(crash).partition("\n")[0]
        self._notify(f"{reason}; replacing the workers")
        queries = sum(len(request.inputs) for request in running)
        for request in running:
            if len(request.inputs) > 1:  # Only queries that run by themselves can show which is the cause.
                self._finish([request.fail(reason)])
            elif request.live or request.sent_bytes:
                self._finish([request.fail(f"{reason}, and a stream cannot be replayed")])
            elif not crash.out_of_memory and blame(request, queries):
                self._finish([request.fail(f"{reason}, twice, while this query ran alone")])

    def _check_interrupt(self) -> None:
        if self._interrupted:
            raise Interrupted


def _saver(config: Config, i: int) -> Saver:
    stage = config.stages[i]
    try:
        return Saver(str(stage.save), config.folder, stage.sample_rate)
    except SetupError as error:
        raise SetupError(f"{config.locate(i, 'save')}{stage.label}: {error}") from None
