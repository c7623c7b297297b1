"""The short way through a pipeline that is a single `hf:` stage: `encode`, the router, and `decode`.

A `Record` gives the same results. For short texts, its coroutines and their garbage cost more than a GPU's work does.
"""

from collections.abc import Callable
from typing import Any

from stepline.ipc.control import Decode, Encode, Reply
from stepline.runtime.record import Record
from stepline.runtime.request import Request, Status
from stepline.runtime.scheduler import length_of
from stepline.runtime.services import Services
from stepline.runtime.tasks import QueryFailure
from stepline.workers.parts import Part, Parts


class LoneStage:
    def __init__(self, services: Services, on_end: Callable[[Request], None]) -> None:
        self.services, self.router, self._on_end = services, services.routers[0], on_end
        self.running: dict[Request, _Steps] = {}
        self._gives_one = self.router.plans[0].gives_one

    def add(self, request: Request) -> None:
        steps = self.running[request] = _Steps(self, request)
        self.services.post(0, Encode(request.input), steps)

    def cancel(self, request: Request) -> None:
        steps = self.running.pop(request)
        steps.status = Status.DONE
        self.router.abort(steps)

    def decode_ended(self) -> None:
        """Take the queries that have left the stage from the router."""
        ended: list[Any] = self.router.ended
        for steps in (each for each in ended if each.status is Status.RUNNING):
            if steps.error is None:
                steps.awaits, steps.request.output_steps = Decode, 1 if self._gives_one else length_of(steps.output)
                self.services.post(0, Decode(steps.output[None] if self._gives_one else steps.output), steps)
            else:
                self._end(steps.request.fail(steps.error, steps.refused))
        ended.clear()

    def answered(self, steps: "_Steps", reply: Reply) -> None:
        request = steps.request
        try:
            value = self.services.value_of(0, steps.awaits, reply, request)
        except QueryFailure as failure:
            self._end(request.fail(failure.reason, failure.refused))
            return
        if steps.awaits is Decode:
            request.output, request.truncated = self.services.for_client(value), steps.truncated
            self._end(request)
        elif isinstance(value, Part | Parts):
            del self.running[request]
            Record(self.services, request, self._on_end)
        else:
            steps.input, request.input_steps = value, length_of(value)
            self.router.add([steps])

    def _end(self, request: Request) -> None:
        del self.running[request]
        self._on_end(request)


class _Steps(Request):
    """A request's steps, which the router takes as it does those of a plain pipeline."""

    status = Status.RUNNING
    awaits: type[Encode | Decode] = Encode

    def __init__(self, stage: LoneStage, request: Request) -> None:
        super().__init__(None, request.id, request.fields)
        self._stage, self.request, self.overrides = stage, request, request.overrides

    def set(self, reply: Reply) -> None:
        if self.status is Status.RUNNING:
            self._stage.answered(self, reply)
