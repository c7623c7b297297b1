"""What a record's coroutines call on: the routers, the codec processes and the writers of `save`."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from stepline.ipc.control import Apply, Blank, CodecCommand, Decode, Each, Encode, Failure, Join, Reply, Split
from stepline.ipc.layout import Steps
from stepline.ipc.link import Address
from stepline.runtime import sink
from stepline.runtime.request import Chunk, Request
from stepline.runtime.save import Saver
from stepline.runtime.segment import SegmentRouter
from stepline.runtime.tasks import Loop, Promise, QueryFailure
from stepline.supervisor.startup import RunningPipeline
from stepline.workers.parts import map_arrays

# For each command: the process that does it, its name in a message, and whether a failure is the input's fault.
_COMMANDS: dict[type[CodecCommand], tuple[str, str, bool]] = {
    Split: ("encode", "split: ", True),
    Blank: ("encode", "split: ", False),
    Encode: ("encode", "encode: ", True),
    Apply: ("encode", "", False),
    Decode: ("decode", "decode: ", False),
    Join: ("decode", "join: ", False),
}
_COMMANDS_AT_ONCE = 32


class Answer(Protocol):
    def set(self, reply: Reply, /) -> None: ...


class Services:
    """One running pipeline's. Stages are given by their number."""

    def __init__(
        self,
        pipeline: RunningPipeline,
        routers: Sequence[SegmentRouter],
        savers: Mapping[int, Saver],
        threads: sink.CopyThreads,
        seed: int,
        split: sink.Split,
    ) -> None:
        self.graph, self.seed, self.savers, self.split = pipeline.graph, seed, savers, split
        self.routers = {stage: router for router in routers for stage in router.plans}
        self.last_kind = pipeline.infos[-1][0].traits.kind if pipeline.infos[-1] else None
        self.loop = Loop()
        self.chunks: list[Chunk] = []
        self.records: dict[Request, Any] = {}
        """The running `Record` of each request."""
        self.paused: dict[Request, Callable[[], None]] = {}
        """The streams that wait for their readers, and how to resume each."""
        self.recorded: dict[tuple[int, int], Steps] | None = None
        """For `verify`: the steps that came out of a stage, by the stage and the row's key."""
        self.seconds = defaultdict[int, float](float)
        """For `profile`: the time that each stage's codec processes have worked."""
        self._workers, self._codecs, self._threads = pipeline.workers, pipeline.codecs, threads
        self._calls: dict[int, tuple[Address, Answer]] = {}
        self._unsent = defaultdict[Address, list[tuple[CodecCommand, Answer]]](list)
        self._load = defaultdict[Address, int](int)
        self._saving: list[tuple[Future[Any], Promise[None]]] = []

    async def call(self, stage: int, command: CodecCommand, request: Request) -> Any:
        answer: Promise[Reply] = Promise()
        self.post(stage, command, answer)
        return self.value_of(stage, type(command), await answer, request)

    def post(self, stage: int, command: CodecCommand, answer: Answer) -> None:
        """Have the least busy of a stage's codec processes work on a value. It is sent in the next `run`."""
        addresses = self._codecs[_COMMANDS[command.kind if isinstance(command, Each) else type(command)][0], stage]
        address = min(addresses, key=self._load.__getitem__) if addresses[1:] else addresses[0]
        self._unsent[address].append((command, answer))
        self._load[address] += 1

    def value_of(self, stage: int, kind: type[CodecCommand], reply: Reply, request: Request) -> Any:
        self.seconds[stage] += reply.seconds
        if reply.files:
            request.files += tuple(file for file in reply.files if file not in request.files)
        if reply.failure:
            raise self.failure_of(stage, kind, reply.failure)
        return reply.value

    def failure_of(self, stage: int, kind: type[CodecCommand], failure: Failure) -> QueryFailure:
        _, name, refused = _COMMANDS[kind]
        return QueryFailure(f"{self.graph.nodes[stage].settings.label}: {name}{failure.text}", refused)

    def for_client(self, value: Any) -> Any:
        return map_arrays(lambda array: self.split(array[None], [1])[0][0, ...], value)

    async def save(self, values: Mapping[int, Any], request: Request) -> dict[int, str]:
        """Write each stage's value in another thread, and return the files' paths. If one fails, none is left."""

        def write() -> dict[int, str]:
            paths: dict[int, str] = {}
            for stage, value in values.items():
                try:
                    paths[stage] = self.savers[stage].write(value, request.id, request.shares_id)
                except (ValueError, OSError) as error:
                    for earlier, path in paths.items():
                        self.savers[earlier].remove(path)
                    raise QueryFailure(f"{self.graph.nodes[stage].settings.label}: save: {error}") from None
            return paths

        self._saving.append((future := self._threads.start(write), done := Promise[None]()))
        await done
        return future.result()

    def receive(self, reply: Reply) -> None:
        if reply.number in self._calls:
            address, answer = self._calls.pop(reply.number)
            self._load[address] -= 1
            answer.set(reply)

    def run(self) -> None:
        """Let every record go on as far as it can."""
        if self._saving:
            for future, done in self._saving:
                if future.done():
                    done.set(None)
            self._saving = [each for each in self._saving if not each[1].is_set]
        for request in list(self.paused):
            if request.sent_bytes - request.read_bytes <= request.read_ahead / 2:
                request.is_paused = False
                self.paused.pop(request)()
        while self.loop.ready or self._unsent:
            self.loop.run()
            unsent, self._unsent = self._unsent, defaultdict(list)
            for address, calls in unsent.items():
                for start in range(0, len(calls), _COMMANDS_AT_ONCE):
                    self._send(address, calls[start : start + _COMMANDS_AT_ONCE])

    def _send(self, address: Address, calls: list[tuple[CodecCommand, Answer]]) -> None:
        try:
            numbers = self._workers.send_all(address, [command for command, _ in calls])
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError, ValueError) as error:
            if calls[1:]:
                for call in calls:
                    self._send(address, [call])
            else:
                self._load[address] -= 1
                calls[0][1].set(Reply(0, failure=Failure(f"the input cannot be sent to its process: {error}")))
        else:
            self._calls.update((number, (address, answer)) for number, (_, answer) in zip(numbers, calls, strict=True))
