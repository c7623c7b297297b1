"""Running a value as several parts, whose results join in order.

A stage with `split` starts on a draft of its text, while the producer is still writing. Each draft is split anew, and
a part that a later draft does not have is cancelled. So the result is always that of splitting the finished text.
"""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from stepline.ipc.control import SplitText
from stepline.ipc.layout import Steps
from stepline.runtime.tasks import Loop, QueryFailure, Signal, Task

# More parts of one text than this would only queue, ahead of other queries.
_PARTS_AT_ONCE = 512
# A draft costs as much as the text so far. Drafts that come this much of it apart cost no more than a multiple of it.
_DRAFT_SPACING = 1 / 64

Listener = Callable[[Steps], None]


class Outcome(NamedTuple):
    """What a stage gave for a record, or for a part."""

    value: Any
    steps: Steps | None = None
    truncated: bool = False


class Draft(Signal):
    """A value as far as it has been written."""

    value: Any = None
    version = 0
    is_final = False
    only_grows = False
    """It is known that each version begins with the one before."""
    is_streamed = False
    """What it has held cannot be taken back."""
    _size = 0

    def is_due(self, size: int) -> bool:
        """Whether a version of `size` steps or parts is worth making. If so, the caller makes it."""
        if is_due := size > self._size * (1 + _DRAFT_SPACING):
            self._size = size
        return is_due

    def skip(self) -> None:
        """The version that was due cannot be made."""

    def publish(self, value: Any, is_final: bool = False) -> None:
        self.value, self.is_final, self.version = value, is_final, self.version + 1
        self.notify()


class Gate:
    """Holds a part's steps back until those of the parts before it have gone."""

    def __init__(self) -> None:
        self._held: list[Steps] = []
        self._listener: Listener = self._held.append

    def __call__(self, steps: Steps) -> None:
        self._listener(steps)

    def open(self, listener: Listener) -> None:
        self._listener = listener
        for steps in self._held:
            listener(steps)
        self._held.clear()


RunPart = Callable[[int, Any, Listener | None], Coroutine[Any, Any, Outcome]]
"""Runs the part with this number and value, and gives its steps to the listener as they come."""


class _Launched(NamedTuple):
    task: Task[Outcome]
    gate: Gate


class SplitRun:
    """Runs the parts of one text."""

    def __init__(
        self, loop: Loop, label: str, run_part: RunPart, listener: Listener | None, is_urgent: bool, together: int = 1
    ) -> None:
        """With `is_urgent`, the listener also gets the steps of parts that the finished text has yet to confirm.

        After the first part of a draft, so many wait to start `together`.
        """
        self._loop, self._label, self._run_part, self._listener = loop, label, run_part, listener
        self._is_urgent, self._together = is_urgent, together
        self._launched: list[_Launched] = []
        self._outcomes: list[Outcome] = []
        """Those of the first parts."""
        self._wanted: list[str] = []
        self._opened = self._trusted = 0

    async def run(
        self, text: Draft, split: Callable[[Any], Awaitable[SplitText]], draft: Draft | None
    ) -> tuple[list[Outcome], SplitText]:
        """`draft` gets this stage's own text, as the first parts finish."""
        version, is_final, found = 0, False, SplitText([], [""])
        while True:
            if text.version != version:
                version, is_final = text.version, text.is_final
                with suppress(*() if is_final else (QueryFailure,)):
                    found = await split(text.value)
                    self._follow(found.parts, is_final, text.only_grows)
            self._advance(is_final, text)
            if is_final and len(self._outcomes) == len(found.parts):
                return self._outcomes, found
            if draft and len(self._outcomes) < len(found.separators) and draft.is_due(len(self._outcomes)):
                draft.publish(join_values([outcome.value for outcome in self._outcomes], found.separators))
            if text.version == version:
                await text

    def _follow(self, parts: list[str], is_final: bool, only_grows: bool) -> None:
        """The last part of a draft may be unfinished, so it waits."""
        wanted = parts if is_final else parts[:-1]
        same = next((i for i, pair in enumerate(zip(wanted, self._wanted, strict=False)) if pair[0] != pair[1]), None)
        if same is None:
            same = min(len(wanted), len(self._wanted))
            if len(wanted) < len(self._wanted) and not is_final:
                return
        if same < len(self._wanted):
            self._is_urgent = False
        # Steps that have been passed on cannot be taken back, so a part must first be the same in two drafts.
        self._trusted = len(wanted) if is_final else self._is_urgent * (len(wanted) if only_grows else same)
        self._wanted = wanted
        for launched in self._launched[same:]:
            launched.task.cancel()
        del self._launched[same:], self._outcomes[same:]

    def _advance(self, is_final: bool, wake: Signal) -> None:
        launched, outcomes = self._launched, self._outcomes
        if self._opened > len(launched):
            raise QueryFailure(
                f"{self._label}: the text changed where its output had been streamed already; run this query whole"
            )
        while len(outcomes) < len(launched) and (task := launched[len(outcomes)].task).is_set:
            if not isinstance(task.value, QueryFailure):
                outcomes.append(task.value)
            elif is_final:
                raise task.value
            else:
                break  # The finished text may not have this part.
        is_due = is_final or not launched or len(self._wanted) - len(launched) >= self._together
        for number in range(len(launched), is_due * min(len(self._wanted), len(outcomes) + _PARTS_AT_ONCE)):
            gate = Gate()
            part = self._run_part(number, self._wanted[number], self._listener and gate)
            launched.append(_Launched(self._loop.spawn(part, wake.notify), gate))
        while self._listener and self._opened < min(len(outcomes) + 1, self._trusted, len(launched)):
            launched[self._opened].gate.open(self._listener)
            self._opened += 1


async def run_parts(
    loop: Loop,
    parts: Sequence[Any],
    run_part: RunPart,
    listener: Listener | None,
    on_progress: Callable[[list[Outcome]], Awaitable[None]],
) -> list[Outcome]:
    """Run parts that are all known. `on_progress` gets the outcomes of the first ones."""
    gates = [Gate() if listener else None for _ in parts]
    tasks = [loop.spawn(run_part(number, *each)) for number, each in enumerate(zip(parts, gates, strict=True))]
    outcomes: list[Outcome] = []
    for task, gate in zip(tasks, gates, strict=True):
        if gate and listener:
            gate.open(listener)
        if outcomes and not task.is_set:
            await on_progress(outcomes)
        outcomes.append(await task)
    return outcomes


def join_values(values: list[Any], separators: Sequence[str]) -> Any:
    """Texts with the separators around them, and other values as a list."""
    if not all(isinstance(value, str) for value in values):
        return values
    return separators[0] + "".join(chain.from_iterable(zip(values, separators[1:], strict=False)))


def concatenate(pieces: Sequence[Any]) -> Steps:
    if isinstance(pieces[0], dict):
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
