"""Running the sample both ways, and giving each query a verdict."""

from collections import ChainMap, deque
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from stepline.config import Config
from stepline.errors import SetupError
from stepline.ipc.control import GetInputs, RecordInputs
from stepline.runtime import Chunk, Request
from stepline.runtime.inputs import query_key
from stepline.tools.session import Session, unrun
from stepline.tools.verify.difference import Difference
from stepline.tools.verify.judge import judge
from stepline.tools.verify.plain import PlainPipeline, as_steps
from stepline.workers.errors import ModelError, is_out_of_memory, summary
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
    verdict: Verdict
    lines: list[str] = field(default_factory=list)
    largest: float = 0.0
    is_partial: bool = False


class Evidence:
    """What the pipeline did with a sample: each query's result, and what it was between the stages."""

    def __init__(self, config: Config, session: Session, queries: list[Request]) -> None:
        self._config, self._pipeline = config, session.pipeline
        self._last = len(config.stages) - 1
        self._devices = [stage.devices[0] for stage in session.runtime.report().stages]
        # A first pass leaves its state behind, so that the queries which are judged reuse slots.
        deque(session.run(unrun(queries[::-1])), maxlen=0)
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

    def outcome(self, query: Request) -> Outcome:
        if query.error is not None:
            return self._judge_failure(query, query.error)
        plain = self._plain
        try:
            expected = plain.run(query)
            decoded = plain.decode(self._last, self.outputs[query])
        except Exception as error:
            if is_out_of_memory(error):
                raise SetupError(
                    f"the plain loop ran out of memory on id {query.id!r}; verify shorter queries"
                ) from None
            return Outcome(Verdict.MISMATCH, [f"only the plain loop fails: {summary(error)}"])
        if repr(decoded) != repr(query.output):  # As text, NaN equals NaN.
            return Outcome(Verdict.MISMATCH, [f"decode gave {query.output!r:.200}, and then {decoded!r:.200}"])
        difference = Difference(self.outputs[query], expected.steps, plain.tolerance)
        if difference.step is None and expected.truncated == query.truncated:
            return Outcome(Verdict.MATCH, largest=difference.largest)
        return self._judge_stages(query, difference)

    @property
    def tolerance(self) -> float:
        return self._plain.tolerance

    @cached_property
    def _plain(self) -> PlainPipeline:
        return self._load(self._devices)

    @cached_property
    def _plain_on_cpu(self) -> PlainPipeline:
        return self._plain if set(self._devices) == {"cpu"} else self._load(["cpu"] * len(self._devices))

    def _load(self, devices: list[str]) -> PlainPipeline:
        try:
            return PlainPipeline(self._config, self._pipeline, devices)
        except ModelError as error:
            raise SetupError(f"the plain loop cannot start: {error}") from None

    def _judge_failure(self, query: Request, error: str) -> Outcome:
        # On a GPU, the bad index that the pipeline caught would end this process's CUDA context.
        plain = self._plain_on_cpu
        try:
            plain.decode(self._last, plain.run(query).steps)
        except Exception:
            return Outcome(Verdict.FAILS, [error])
        return Outcome(Verdict.MISMATCH, [f"only the pipeline fails: {error}"])

    def _judge_stages(self, query: Request, overall: Difference) -> Outcome:
        plain, key = self._plain, query_key(self._config.seed, query.id)
        given = [
            as_steps(stage.takes.unpack(recorded[key])) if key in recorded else []
            for stage, recorded in zip(plain.stages, self._inputs, strict=True)
        ]
        made = [*given[1:], self.outputs[query]]
        for i in self._decoded_steps.keys() - {self._last}:
            made[i] = as_steps(self._decoded_steps[i][query])
        given[0] = plain.encode(0, query.input)
        outcome = Outcome(Verdict.ROUNDING, [] if overall.step is None else [f"output step {overall.step}: {overall}"])
        truncated, explained = False, False
        for stage, xs, actual in zip(plain.stages, given, made, strict=True):
            finding, label = judge(stage, xs, actual, query), stage.settings.label
            step, ties = finding.difference.step, finding.ties
            outcome.lines += [f"{label}: near tie at {tie}" for tie in ties[:_TIES_SHOWN]]
            if len(ties) > _TIES_SHOWN:
                outcome.lines.append(f"{label}: {len(ties) - _TIES_SHOWN} more near ties")
            if finding.is_fault:
                advice = _GLOBAL_DRAWS if stage.draws_globally else "Rounding does not explain it"
                line = f"{label} first diverges at its output step {step}: {finding.difference}. {advice}"
                return Outcome(Verdict.MISMATCH, [*outcome.lines, line])
            if finding.excuse:
                outcome.is_partial = True
                outcome.lines.append(f"{label}: not compared from step {step} of {len(actual)}, as {finding.excuse}")
            elif ties:
                outcome.lines.append(f"{label}: taking the same side, the plain loop agrees to the end")
            outcome.largest = max(outcome.largest, finding.difference.largest)
            truncated |= finding.truncated
            explained |= bool(ties or finding.excuse)
        if truncated != query.truncated and not outcome.is_partial:
            return Outcome(Verdict.MISMATCH, [f"only the {'plain loop' if truncated else 'pipeline'} is truncated"])
        if not explained:
            outcome.lines.append(
                f"each stage is within {outcome.largest:.1e} of the plain loop on its own input, "
                "and a later stage magnifies an earlier one's rounding"
            )
        return outcome
