"""Continuous batching for an encoder-decoder: queries join through the encoder, and leave as soon as they are done."""

from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np

from stepline.ipc.control import EngineConfig
from stepline.ipc.fan_out import Outlet
from stepline.workers.engine.requests import RequestTable
from stepline.workers.engine.scheduler import Batch, Phase, Scheduler
from stepline.workers.hf.seq2seq.network import Network
from stepline.workers.hf.seq2seq.options import Options
from stepline.workers.hf.seq2seq.runner import Progress, Seq2SeqRunner
from stepline.workers.hf.seq2seq.slots import Slots


class Attempt(NamedTuple):
    """One pass of a query's input, from `first_step` on, through the encoder and the decoder."""

    max_steps: int
    first_step: int = 0
    retry: int = 0


class Decoded(NamedTuple):
    """What an attempt gave."""

    prompt: list[int]
    tokens: list[int]
    is_truncated: bool
    notes: list[float]


Attempts = Generator[Attempt, Decoded, tuple[list[int], bool]]
"""Asks for a query's attempts one by one. It returns the output, and whether that is truncated."""


class Seq2SeqScheduler(Scheduler):
    def __init__(
        self,
        network: Network,
        options: Options,
        slots: Slots,
        runner: Seq2SeqRunner,
        config: EngineConfig,
        table: RequestTable,
        attempts: Callable[[int, int], Attempts] | None,
    ) -> None:
        """`attempts` takes a query's length and its `max_steps`. Without it there is one, and its tokens stream."""
        super().__init__(table, runner.inputs)
        self._network, self._options, self._slots, self._runner = network, options, slots, runner
        self._chunk, self._most_rows = config.chunk, config.output_link.ring.rows
        self._new_attempts, self._attempts = attempts, dict[int, Attempts]()
        self._has_begun, self._is_decoding, self._is_finished = np.zeros((3, len(table.running)), bool)
        self._steps_are_due = self._chunk_is_due = False

    def schedule(self, sender: Outlet, busy: bool) -> Batch | None:
        self._begin()
        are_due = self._steps_are_due or self._chunk_is_due
        return self._send(sender.room) or (are_due and self._step()) or self._prefill() or self._step()

    def advance(self, batch: Batch) -> None:
        requests, slots = batch.requests, self._slots
        if batch.phase is Phase.SEND:
            self._runner.sent[requests] += batch.counts
            self.steps += int(batch.counts.sum())
            return
        self._table.ran(requests, batch.steps)
        # Inputs and steps take turns, unless there are more inputs than one batch holds.
        is_full = 2 * self._network.sources(batch.counts).sum() > self._network.prefill_positions
        self._steps_are_due = batch.phase is Phase.PREFILL and (self.staggers or not is_full)
        self._is_decoding[requests] = True
        slots.length[requests] += batch.steps
        self.slot_steps += slots.count * batch.steps

    def update(self, requests: np.ndarray, counts: np.ndarray, statuses: np.ndarray) -> None:
        """The batch's report is empty. It only says that the runner's oldest `Progress` can be read."""
        progress, slots, options = self._runner.launched.popleft(), self._slots, self._options
        is_news = (slots.ticket[progress.requests] == progress.tickets) & self._table.running[progress.requests]
        if options.beams > 1 or self._new_attempts:
            is_news &= progress.is_done
        requests, _, is_done, lengths, tokens, notes = Progress(*(each[is_news] for each in progress))
        if not len(requests):
            return
        begin = len(options.prompt)
        has_stopped = is_done & np.isin(tokens[np.arange(len(tokens)), lengths - 1], options.stop)
        was_made_to = (options.last_token is not None) & (lengths == slots.limit[requests])
        is_truncated, ends = is_done & (was_made_to | ~has_stopped), lengths - has_stopped
        slots.release(requests[is_done])
        self._is_decoding[requests[is_done]] = False
        if self._new_attempts:
            for i, request in enumerate(requests.tolist()):
                prompt, own = tokens[i, :begin].tolist(), tokens[i, begin : ends[i]].tolist()
                self._continue(request, Decoded(prompt, own, is_truncated.item(i), notes[i].tolist()))
            return
        self._runner.keep(requests, tokens, notes)
        self._runner.known[requests], self._is_finished[requests] = ends - begin, is_done
        self._table.truncated[requests] |= is_truncated

    def sweep(self) -> None:
        has_left = self._is_finished & (self._runner.sent == self._runner.known)
        self._table.complete((self._table.running & has_left).nonzero()[0])

    def release(self, requests: np.ndarray) -> None:
        self._slots.release(requests)
        self._has_begun[requests] = self._is_decoding[requests] = self._is_finished[requests] = False
        self._runner.known[requests] = self._runner.sent[requests] = 0
        for request in requests.tolist() if self._attempts else ():
            self._attempts.pop(request, None)

    def _begin(self) -> None:
        """Plan the first attempt of each request whose input is complete."""
        table = self._table
        if not len(requests := (table.running & table.ended & ~self._has_begun).nonzero()[0]):
            return
        self._has_begun[requests], max_steps = True, table.max_steps[requests].clip(max=self._options.max_steps)
        if self._new_attempts:
            for request, most in zip(requests.tolist(), max_steps.tolist(), strict=True):
                self._attempts[request] = self._new_attempts(table.received.item(request), most)
                self._continue(request, None)
            return
        self._slots.limit[requests] = len(self._options.prompt) + max_steps
        for request in requests[table.received[requests] == 0].tolist():
            table.fail(request, "its input is empty, and the encoder needs at least one token")

    def _continue(self, request: int, decoded: Decoded | None) -> None:
        slots, attempts = self._slots, self._attempts[request]
        try:
            max_steps, slots.first_step[request], slots.retry[request] = attempts.send(decoded)  # type: ignore[arg-type]
            slots.limit[request] = len(self._options.prompt) + max_steps
        except StopIteration as end:
            tokens, is_truncated = end.value
            self._runner.outputs[request, : len(tokens)], self._runner.known[request] = tokens, len(tokens)
            self._is_finished[request] = True
            self._table.truncated[request] |= is_truncated

    def _send(self, room: np.ndarray) -> Batch | None:
        counts = np.minimum(self._runner.known - self._runner.sent, room) * self._table.running
        requests = self._table.in_turn((counts > 0).nonzero()[0])
        if not len(requests):
            return None
        counts = np.diff(np.minimum(counts[requests].cumsum(), self._most_rows), prepend=0)
        return Batch(Phase.SEND, requests[counts > 0], counts[counts > 0])

    def _prefill(self) -> Batch | None:
        table, slots, network = self._table, self._slots, self._network
        waiting = (table.running & self._has_begun & ~self._is_decoding & ~self._is_finished).nonzero()[0]
        slots.release(waiting)  # Those of a batch that raised still have theirs.
        if not (len(waiting) and slots.free):
            return None
        requests = table.choose(waiting, 1 if self.staggers else slots.free)
        lengths = table.received[requests] - slots.first_step[requests]
        sources = network.sources(lengths)
        count = network.prefill_count(sources)
        served = slots.reserve(requests[:count], sources[:count] + self._options.beams * slots.limit[requests[:count]])
        order = (-lengths[: network.prefill_count(sources[:served])]).argsort(kind="stable")
        return Batch(Phase.PREFILL, requests[order], lengths[order]) if served else None

    def _step(self) -> Batch | None:
        table, slots = self._table, self._slots
        requests = (table.running & self._is_decoding & (slots.length < slots.limit)).nonzero()[0]
        if not len(requests):
            return None
        most, begin = 1 if self.staggers else self._chunk, len(self._options.prompt)
        # Streams get their first tokens from a short batch of their own, and then all take a chunk.
        first = requests[table.streamed[requests] & (slots.length[requests] <= begin)]
        if len(first) and not (self._chunk_is_due or self._options.beams > 1 or self._new_attempts):
            self._chunk_is_due = len(first) < len(requests)
            requests, most = first, min(most, begin + 1 - int(slots.length[first].min()))
        else:
            self._chunk_is_due = False
        requests = table.choose(requests, slots.count)
        steps = min(most, int((slots.limit - slots.length)[requests].max()))
        return Batch(Phase.STEP, requests, np.zeros_like(requests), steps)
