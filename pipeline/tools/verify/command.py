"""Verifying a sample, and reporting the verdicts."""

import contextlib
from collections import Counter

from stepline.config import Config
from stepline.console import Console
from stepline.errors import Interrupted
from stepline.runtime import Request
from stepline.signals import Signals
from stepline.tools.session import read_sample, started
from stepline.tools.verify.evidence import Evidence, Outcome, Verdict


def verify_config(config: Config, count: int, console: Console, signals: Signals) -> bool:
    """Returns whether the pipeline gives what the plain loop does."""
    queries = _distinct(read_sample(config, count))
    with started(config, console, signals) as session:
        evidence = Evidence(config, session, queries)
    outcomes: list[Outcome] = []
    steps = 0
    # The models load as they do in a worker, where paths start from the config's folder.
    with contextlib.chdir(config.folder), console.progress(len(queries), 0) as progress:
        for query in queries:
            outcomes.append(evidence.outcome(query))
            if signals.received:  # Its exception may have passed for the model's own.
                raise Interrupted
            steps += len(evidence.outputs[query])
            progress(len(outcomes), 0, steps)
    return _conclude(queries, outcomes, evidence, console)


def _distinct(queries: list[Request]) -> list[Request]:
    """Streamed, to show the steps that `decode` gets. Stages know a query by its id alone, so no id may repeat."""
    repeats = len({str(query.id) for query in queries}) < len(queries)
    for query in queries:
        query.id, query.stream = f"{query.id} (row {query.row})" if repeats else query.id, True
    return queries


def _conclude(queries: list[Request], outcomes: list[Outcome], evidence: Evidence, console: Console) -> bool:
    titles = {Verdict.ROUNDING: "rounding", Verdict.FAILS: "fails in the plain loop too", Verdict.MISMATCH: "MISMATCH"}
    for query, outcome in zip(queries, outcomes, strict=True):
        if outcome.verdict != Verdict.MATCH:
            console.say(f"id {query.id!r:.80}: {titles[outcome.verdict]}")
            for line in outcome.lines:
                console.say(f"  {line:.600}")
    counts = Counter(outcome.verdict for outcome in outcomes)
    parts = [f"{counts[verdict]} {verdict.value}" for verdict in Verdict if counts[verdict]]
    if partial := sum(outcome.is_partial for outcome in outcomes):
        parts.append(f"{partial} compared only in part")
    console.say(f"{len(queries)} queries: {', '.join(parts)}.")
    if counts[Verdict.MISMATCH]:
        console.say("The pipeline does not match the plain loop.", "red")
        return False
    if counts[Verdict.FAILS] == len(queries):
        console.say("Every query fails, so nothing was compared.", "red")
        return False
    largest = max(outcome.largest for outcome in outcomes)
    apart = ", apart from the rounding above" if counts[Verdict.ROUNDING] else ""
    console.say(
        f"The pipeline matches the plain loop{apart}. "
        f"Largest relative difference: {largest:.1e} (tolerance {evidence.tolerance:.1e}).",
        "green",
    )
    return True
