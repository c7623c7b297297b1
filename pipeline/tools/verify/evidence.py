"""Running the sample both ways, and giving each query a verdict."""

from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from stepline.config import Config
from stepline.errors import SetupError
from stepline.runtime import Finished, Query
from stepline.runtime.inputs import query_key
from stepline.tools.session import Session
from stepline.tools.verify.difference import Difference
from stepline.tools.verify.judge import judge
from stepline.tools.verify.plain import PlainChain, as_steps
from stepline.workers.errors import ModelError, is_out_of_memory, summary
from stepline.workers.reference import join
from stepline.workers.values import Value, to_arrays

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

    def __init__(self, config: Config, session: Session, queries: list[Query]) -> None:
        chain = session.chain
        self._config, self._stages = config, chain.stages
        self._encodes, self._decodes = bool(chain.encoders), bool(chain.decoders)
        self._devices = [stage.devices[0] for stage in session.runtime.report().stages]
        self._finished: dict[Query, Finished] = {}
        self.outputs: dict[Query, list[Value]] = {query: [] for query in queries}
        session.ask("start_tap")
        for event in session.run(queries):
            if isinstance(event, Finished):
                self._finished[event.query] = event
            else:
                self.outputs[event.query] += as_steps(event.output)
        self._inputs = [{key: rows for tap in taps for key, rows in tap.items()} for taps in session.ask("tapped")]

    def outcome(self, query: Query) -> Outcome:
        finished = self._finished[query]
        if finished.error is not None:
            return self._judge_failure(query, finished.error)
        plain = self._plain
        try:
            expected = plain.run(query)
            decoded = plain.decoder.decode(self._pack(self.outputs[query])) if plain.decoder else None
        except Exception as error:
            if is_out_of_memory(error):
                raise SetupError(
                    f"the plain loop ran out of memory on id {query.id!r}; verify shorter queries"
                ) from None
            return Outcome(Verdict.MISMATCH, [f"only the plain loop fails: {summary(error)}"])
        if repr(decoded) != repr(finished.output):  # As text, NaN equals NaN.
            return Outcome(Verdict.MISMATCH, [f"decode gave {finished.output!r:.200}, and then {decoded!r:.200}"])
        difference = Difference(self.outputs[query], expected.steps, plain.tolerance)
        if difference.step is None and expected.truncated == finished.truncated:
            return Outcome(Verdict.MATCH, largest=difference.largest)
        return self._judge_stages(query, difference)

    @property
    def tolerance(self) -> float:
        return self._plain.tolerance

    @cached_property
    def _plain(self) -> PlainChain:
        return self._load(self._devices)

    @cached_property
    def _plain_on_cpu(self) -> PlainChain:
        return self._plain if set(self._devices) == {"cpu"} else self._load(["cpu"] * len(self._devices))

    def _load(self, devices: list[str]) -> PlainChain:
        try:
            return PlainChain(self._config, self._stages, devices, self._encodes, self._decodes)
        except ModelError as error:
            raise SetupError(f"the plain loop cannot start: {error}") from None

    def _judge_failure(self, query: Query, error: str) -> Outcome:
        # On a GPU, the bad index that the pipeline caught would end this process's CUDA context.
        plain = self._plain_on_cpu
        try:
            steps = plain.run(query).steps
            if plain.decoder:
                plain.decoder.decode(self._pack(steps))
        except Exception:
            return Outcome(Verdict.FAILS, [error])
        return Outcome(Verdict.MISMATCH, [f"only the pipeline fails: {error}"])

    def _judge_stages(self, query: Query, overall: Difference) -> Outcome:
        plain, key = self._plain, query_key(self._config.seed, query.id)
        between = [
            as_steps(stage.takes.unpack(taps[key])) if key in taps else []
            for stage, taps in zip(plain.stages, self._inputs, strict=True)
        ]
        links = [plain.encode(query), *between[1:], self.outputs[query]]
        outcome = Outcome(Verdict.ROUNDING, [] if overall.step is None else [f"output step {overall.step}: {overall}"])
        truncated, explained = False, False
        for stage, xs, actual in zip(plain.stages, links, links[1:], strict=False):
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
        if truncated != self._finished[query].truncated and not outcome.is_partial:
            return Outcome(Verdict.MISMATCH, [f"only the {'plain loop' if truncated else 'pipeline'} is truncated"])
        if not explained:
            outcome.lines.append(
                f"each stage is within {outcome.largest:.1e} of the plain loop on its own input, "
                "and a later stage magnifies an earlier one's rounding"
            )
        return outcome

    def _pack(self, steps: list[Value]) -> Any:
        return to_arrays(join(steps)) if steps else self._stages[-1].traits.gives.unpack(np.zeros(0, np.uint8))
