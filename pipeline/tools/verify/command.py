"""Runs a sample through the pipeline and through the plain loop, and gives each query a verdict."""

import contextlib
from collections import ChainMap, Counter, deque
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from stepline.config import Config
from stepline.console import Console
from stepline.errors import Interrupted, SetupError
from stepline.ipc.control import GetInputs, RecordInputs
from stepline.runtime import Chunk, Request
from stepline.runtime.inputs import query_key
from stepline.signals import Signals
from stepline.tools.session import Session, copies, read_sample, started
from stepline.tools.verify.compare import Difference, compare_stage
from stepline.tools.verify.plain import PlainPipeline, as_steps
from stepline.workers.errors import is_out_of_memory, summary
from stepline.workers.values import Value

_TIES_SHOWN = 3
_GLOBAL_DRAWS = "It draws from torch's global generator, so no two runs agree; draw through the rng parameter instead"


class Verdict(Enum):
    MATCH = "match"
    ROUNDING = "differ by rounding"
    FAILS = "fail both ways"
    MISMATCH = "do not match"


@dataclass
class Outcome:
    """One query's verdict, with the lines that explain it and the largest difference within the tolerance."""

    verdict: Verdict
    lines: list[str] = field(default_factory=list)
    largest: float = 0.0
    is_partial: bool = False


def verify_config(config: Config, count: int, console: Console, signals: Signals) -> bool:
    """Returns whether the pipeline gives what the plain loop does."""
    queries = read_sample(config, count)
    ids_repeat = len({str(query.id) for query in queries}) < len(queries)
    for query in queries:
        # Stages record a query's input under its id, and only a stream shows the steps that `decode` gets.
        query.id, query.stream = f"{query.id} (row {query.row})" if ids_repeat else query.id, True
    with started(config, console, signals) as session:
        verifier = Verifier(config, session, queries)
    outcomes, steps = dict[Request, Outcome](), 0
    # The models load as they do in a worker, where paths start from the config's folder.
    with contextlib.chdir(config.folder), console.progress(len(queries), 0) as show_progress:
        for query in queries:
            outcomes[query] = verifier.check(query)
            if signals.received:  # Its exception may have been taken for the model's own.
                raise Interrupted
            steps += len(verifier.outputs[query])
            show_progress(len(outcomes), 0, steps)
    return _show(outcomes, verifier, console)


class Verifier:
    """Runs a sample through the pipeline, and records what passes between the stages. Then it checks each query."""

    def __init__(self, config: Config, session: Session, queries: list[Request]) -> None:
        self._config, self._pipeline = config, session.pipeline
        self._last = len(config.stages) - 1
        self._devices = [stage.devices[0] for stage in session.runtime.report().stages]
        # A first pass leaves its state behind, so that the queries which are checked reuse slots.
        deque(session.run(copies(queries[::-1])), maxlen=0)
        session.call_stages(RecordInputs())
        for router in session.runtime.routers:
            router.sends_keys, router.recorded = True, {}
        self.outputs: dict[Request, list[Value]] = {query: [] for query in queries}
        for event in session.run(queries):
            if isinstance(event, Chunk):
                self.outputs[event.request] += as_steps(event.steps)
        self._inputs = [ChainMap(*replicas) for replicas in session.call_stages(GetInputs())]
        ends = zip(session.pipeline.segments, session.runtime.routers, strict=True)
        self._decoded_steps = {segment.stages[-1].placement.index: router.recorded or {} for segment, router in ends}

    @cached_property
    def plain(self) -> PlainPipeline:
        return PlainPipeline(self._config, self._pipeline, self._devices)

    @cached_property
    def _plain_on_cpu(self) -> PlainPipeline:
        cpus = ["cpu"] * len(self._devices)
        return self.plain if self._devices == cpus else PlainPipeline(self._config, self._pipeline, cpus)

    def check(self, query: Request) -> Outcome:
        # On a GPU, a bad index that failed the query in the pipeline would end this process's CUDA context.
        plain = self.plain if query.error is None else self._plain_on_cpu
        try:
            expected = plain.run(query)
            decoded = plain.decode(self._last, self.outputs[query] if query.error is None else expected.steps)
        except Exception as error:
            if query.error is not None:
                return Outcome(Verdict.FAILS, [query.error])
            if is_out_of_memory(error):
                raise SetupError(
                    f"the plain loop ran out of memory on id {query.id!r}; verify shorter queries"
                ) from None
            return Outcome(Verdict.MISMATCH, [f"only the plain loop fails: {summary(error)}"])
        if query.error is not None:
            return Outcome(Verdict.MISMATCH, [f"only the pipeline fails: {query.error}"])
        if repr(decoded) != repr(query.output):  # As text, NaN equals NaN.
            return Outcome(Verdict.MISMATCH, [f"decode gave {query.output!r:.200}, and then {decoded!r:.200}"])
        difference = Difference(self.outputs[query], expected.steps, plain.tolerance)
        if difference.step is None and expected.truncated == query.truncated:
            return Outcome(Verdict.MATCH, largest=difference.largest)
        return self._check_each_stage(query, difference)

    def _check_each_stage(self, query: Request, overall: Difference) -> Outcome:
        """Give each stage's plain loop the input that the stage had in the pipeline, to find where they diverge."""
        plain, key = self.plain, query_key(self._config.seed, query.id)
        inputs = [
            as_steps(stage.takes.unpack(recorded[key])) if key in recorded else []
            for stage, recorded in zip(plain.stages, self._inputs, strict=True)
        ]
        outputs = [*inputs[1:], self.outputs[query]]
        for i in self._decoded_steps.keys() - {self._last}:
            outputs[i] = as_steps(self._decoded_steps[i][query])
        inputs[0] = plain.encode(0, query.input)
        outcome = Outcome(Verdict.ROUNDING)
        lines, truncated, is_explained = outcome.lines, False, False
        if overall.step is not None:
            lines.append(f"output step {overall.step}: {overall.text}")
        for stage, xs, actual in zip(plain.stages, inputs, outputs, strict=True):
            found, label = compare_stage(stage, xs, actual, query), stage.settings.label
            lines += [f"{label}: near tie at {tie}" for tie in found.ties[:_TIES_SHOWN]]
            if len(found.ties) > _TIES_SHOWN:
                lines.append(f"{label}: {len(found.ties) - _TIES_SHOWN} more near ties")
            step = found.difference.step
            if found.is_fault:
                advice = _GLOBAL_DRAWS if stage.draws_globally else "Rounding does not explain it"
                lines.append(f"{label} first diverges at its output step {step}: {found.difference.text}. {advice}")
                return Outcome(Verdict.MISMATCH, lines)
            if found.skip_reason:
                outcome.is_partial = True
                lines.append(f"{label}: not compared from step {step} of {len(actual)}, as {found.skip_reason}")
            elif found.ties:
                lines.append(f"{label}: taking the same side, the plain loop agrees to the end")
            outcome.largest = max(outcome.largest, found.difference.largest)
            truncated |= found.truncated
            is_explained |= bool(found.ties or found.skip_reason)
        if truncated != query.truncated and not outcome.is_partial:
            return Outcome(Verdict.MISMATCH, [f"only the {'plain loop' if truncated else 'pipeline'} is truncated"])
        if not is_explained:
            lines.append(
                f"each stage is within {outcome.largest:.1e} of the plain loop on its own input, "
                "and a later stage magnifies an earlier one's rounding"
            )
        return outcome


def _show(outcomes: dict[Request, Outcome], verifier: Verifier, console: Console) -> bool:
    titles = {Verdict.ROUNDING: "rounding", Verdict.FAILS: "fails in the plain loop too", Verdict.MISMATCH: "MISMATCH"}
    for query, outcome in outcomes.items():
        if outcome.verdict != Verdict.MATCH:
            console.say(f"id {query.id!r:.80}: {titles[outcome.verdict]}")
            for line in outcome.lines:
                console.say(f"  {line:.600}")
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    parts = [f"{counts[verdict]} {verdict.value}" for verdict in Verdict if counts[verdict]]
    if partial := sum(outcome.is_partial for outcome in outcomes.values()):
        parts.append(f"{partial} compared only in part")
    console.say(f"{len(outcomes)} queries: {', '.join(parts)}.")
    if counts[Verdict.MISMATCH]:
        console.say("The pipeline does not match the plain loop.", "red")
        return False
    if counts[Verdict.FAILS] == len(outcomes):
        console.say("Every query fails, so nothing was compared.", "red")
        return False
    largest = max(outcome.largest for outcome in outcomes.values())
    apart = ", apart from the rounding above" if counts[Verdict.ROUNDING] else ""
    console.say(
        f"The pipeline matches the plain loop{apart}. "
        f"Largest relative difference: {largest:.1e} (tolerance {verifier.plain.tolerance:.1e}).",
        "green",
    )
    return True
