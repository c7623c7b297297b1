"""The short way through a pipeline that is a single `hf:` stage: `encode`, the router, and `decode`.

A `Record` gives the same results. For short texts, its coroutines and its message for each value cost more than a GPU's
work does. Here the codecs get many values in one command.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from stepline.ipc.control import Decode, Each, Encode, Failure, Reply
from stepline.runtime.record import Record
from stepline.runtime.request import Request, Status
from stepline.runtime.scheduler import length_of
from stepline.runtime.services import Services
from stepline.workers.parts import Part, Parts, Values

VALUES_AT_ONCE = 64
"""More in one command would leave the stage waiting for its first."""
# An input counts as one more value for each so many characters or tokens.
_LENGTH_OF_A_VALUE = 512


class LoneStage:
    def __init__(self, services: Services, on_end: Callable[[Request], None]) -> None:
        self.services, self.router, self._on_end = services, services.routers[0], on_end
        self.running: dict[Request, _Steps] = {}
        self._gives_one = self.router.plans[0].gives_one

    def add(self, requests: list[Request]) -> None:
        added = {request: _Steps(request) for request in requests}
        self.running |= added
        self._post(Encode, [(steps, request.inputs) for request, steps in added.items()])

    def cancel(self, request: Request) -> None:
        steps = self.running.pop(request)
        steps.status = Status.DONE
        self.router.abort(steps)

    def decode_ended(self) -> None:
        """Take the queries that have left the stage from the router."""
        ended: list[Any] = self.router.ended
        work = []
        for steps in (each for each in ended if each.status is Status.RUNNING):
            if steps.error is None:
                outputs = [each[None] for each in steps.outputs] if self._gives_one else list(steps.outputs)
                steps.request.output_steps = length_of(outputs[0])
                work.append((steps, outputs))
            else:
                self._end(steps.request.fail(steps.error, steps.refused))
        ended.clear()
        self._post(Decode, work)

    def answered(self, call: "_Call", reply: Reply) -> None:
        if reply.failure and call.members[1:]:  # One value cannot be sent, and must fail alone.
            for member in call.members:
                self._post(call.kind, [member])
            return
        self.services.seconds[0] += reply.seconds
        found = reply.value or Values([reply.failure] * len(call.members[0][1]))
        is_usual = found.are_arrays or not any(isinstance(each, Failure | Part | Parts) for each in found)
        answers = iter(self._for_client(found) if call.kind is Decode else found)
        for steps, given in call.members:
            own, request = list(islice(answers, len(given))), steps.request
            if steps.status is not Status.RUNNING or not (is_usual or self._goes_on(call.kind, request, own)):
                continue
            if call.kind is Decode:
                request.outputs, request.truncated = own, steps.truncated
                self._end(request)
            else:
                steps.inputs, request.input_steps = own, length_of(own[0])
                self.router.add([steps])

    def _post(self, kind: type[Encode | Decode], work: list[tuple["_Steps", list[Any]]]) -> None:
        for members in _groups(work):
            values = Values(value for _, given in members for value in given)
            self.services.post(0, Each(kind, values), _Call(self, kind, members))

    def _goes_on(self, kind: type[Encode | Decode], request: Request, answers: list[Any]) -> bool:
        """A request with a failed value ends here. One whose value has settings of its own becomes a record."""
        for answer in answers:
            if isinstance(answer, Failure):
                failure = self.services.failure_of(0, kind, answer)
                self._end(request.fail(failure.reason, failure.refused))
                return False
        if not any(isinstance(answer, Part | Parts) for answer in answers):
            return True
        if answers[1:]:
            self._end(request.fail("its queries must run one by one"))
        else:
            del self.running[request]
            Record(self.services, request, self._on_end)
        return False

    def _for_client(self, values: Values) -> Any:
        if values.are_tensors:
            return self.services.split(np.concatenate(values).view(np.ndarray), list(map(len, values)))
        return map(self.services.for_client, values)

    def _end(self, request: Request) -> None:
        del self.running[request]
        self._on_end(request)


class _Steps(Request):
    """A request's steps, which the router takes as it does those of a plain pipeline."""

    status = Status.RUNNING

    def __init__(self, request: Request) -> None:
        super().__init__(None, request.id, request.fields)
        self.request, self.overrides = request, request.overrides


class _Call:
    """A command that awaits its reply. Each member is a request's steps, and its values in the command."""

    def __init__(self, stage: LoneStage, kind: type[Encode | Decode], members: list[tuple[_Steps, list[Any]]]) -> None:
        self._stage, self.kind, self.members = stage, kind, members

    def set(self, reply: Reply) -> None:
        self._stage.answered(self, reply)


def _groups(work: list[tuple[_Steps, list[Any]]]) -> Iterator[list[tuple[_Steps, list[Any]]]]:
    start = count = 0
    for end, (steps, values) in enumerate(work, 1):
        count += len(values) + steps.request.length // _LENGTH_OF_A_VALUE
        if count >= VALUES_AT_ONCE or end == len(work):
            yield work[start:end]
            start, count = end, 0
