"""Runs a sample through the pipeline and through the plain loop, and gives each query a verdict."""

import contextlib
from collections import ChainMap, Counter, deque
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from stepline.config import Config
from stepline.console import Console
from stepline.errors import Interrupted, SetupError
from stepline.ipc.control import GetInputs, RecordInputs
from stepline.ipc.layout import Steps
from stepline.runtime import Request
from stepline.signals import Signals
from stepline.tools.session import Session, copies, read_sample, started
from stepline.tools.verify.compare import Difference, compare_stage
from stepline.tools.verify.walk import PlainPipeline, RowKey, Walk
from stepline.workers.errors import is_out_of_memory, summary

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
    queries = read_sample(config, count, console.note)
    ids_repeat = len({str(query.id) for query in queries}) < len(queries)
    for query in queries:
        # Stages record a query's steps under its id.
        query.id = f"{query.id} (row {query.row})" if ids_repeat else query.id
    with started(config, console, signals) as session:
        verifier = Verifier(config, session, queries)
    outcomes = dict[Request, Outcome]()
    # The models load as they do in a worker, where paths start from the config's folder.
    with contextlib.chdir(config.folder), console.progress(len(queries), 0) as show_progress:
        for query in queries:
            outcomes[query] = verifier.check(query)
            if signals.received:  # Its exception may have been taken for the model's own.
                raise Interrupted
            show_progress(len(outcomes), 0, verifier.steps)
    return _show(outcomes, verifier, console)


class Verifier:
    """Runs a sample through the pipeline, and records what passes between the stages. Then it checks each query."""

    def __init__(self, config: Config, session: Session, queries: list[Request]) -> None:
        self._config, self._pipeline = config, session.pipeline
        self._last, self.steps = len(config.stages) - 1, 0
        self._devices = [stage.devices[0] for stage in session.runtime.report().stages]
        # A first pass leaves its state behind, so that the queries which are checked reuse slots.
        deque(session.run(copies(queries[::-1])), maxlen=0)
        session.call_stages(RecordInputs())
        self._recorded: dict[RowKey, Steps] = session.runtime.record_outputs()
        """What each stage gave. Where that did not come back here, it is what the next stage received."""
        deque(session.run(queries), maxlen=0)
        for plan, replicas in zip(self._pipeline.stages, session.call_stages(GetInputs()), strict=True):
            node = self._pipeline.graph.nodes[plan.placement.index]
            for key, rows in ChainMap(*replicas).items():
                for name, producer in node.rings.items() if key is not None else ():
                    steps = plan.spec.takes.unpack(rows)
                    self._recorded.setdefault(
                        (producer, key or 0), _unzip(steps, name) if node.takes_mapping else steps
                    )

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
            replayed = plain.run(query, self._recorded) if query.error is None else expected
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
        carried = self._pipeline.graph.carried
        for i, given in (*((carried[name], value) for name, value in query.values.items()), (self._last, query.output)):
            if (before := _as_text(given)) != (after := _as_text(replayed.values[i])):
                source = "the function" if self._config.stages[i].per == "value" else "decode"
                label = self._config.stages[i].label
                return Outcome(Verdict.MISMATCH, [f"{label}: {source} gave {before:.200}, and then {after:.200}"])
        self.steps += sum(len(run.steps) for (i, _), (_, _, run) in replayed.rows.items() if i == self._last)
        if replayed.rows.keys() != expected.rows.keys():  # A text came out differently, and has other parts.
            return self._check_each_row(replayed, None)
        differences = [
            Difference(run.steps, expected.rows[key][2].steps, plain.tolerance)
            for key, (_, _, run) in replayed.rows.items()
            if self._pipeline.graph.nodes[key[0]].is_collected
        ]
        differing = [each for each in differences if each.step is not None]
        if not differing and expected.truncated == query.truncated:
            return Outcome(Verdict.MATCH, largest=max((each.largest for each in differences), default=0.0))
        return self._check_each_row(replayed, differing[-1] if differing else None)

    def _check_each_row(self, replayed: Walk, overall: Difference | None) -> Outcome:
        """Give each stage's plain loop the input that the stage had in the pipeline, to find where they diverge."""
        outcome, query = Outcome(Verdict.ROUNDING), replayed.query
        lines, truncated, is_explained = outcome.lines, False, False
        if overall:
            lines.append(f"output step {overall.step}: {overall.text}")
        for (i, _), (row, xs, run) in replayed.rows.items():
            stage, actual = self.plain.stages[i], run.steps
            found, label = compare_stage(stage, xs, actual, row), stage.settings.label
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


def _unzip(steps: Any, name: str) -> Steps:
    """One producer's share of zipped steps."""
    if name in steps:
        return steps[name]
    return {key.removeprefix(f"{name}."): part for key, part in steps.items() if key.startswith(f"{name}.")}


def _as_text(value: Any) -> str:
    """As text, NaN equals NaN."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{name!r}: {_as_text(each)}' for name, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value))}]"
    return repr(value.tolist() if isinstance(value, np.ndarray) else value)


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
