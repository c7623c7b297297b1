"""Run small jobs, harm them at random moments, and check that each still ends with one right record for each query.

    python scripts/stress/chaos.py --runs 200 --parallel 8

Run i uses the seed `--seed` + i, which fixes its data, settings and faults; `--runs 1 --seed S` repeats one.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import psutil
from job_harness import MODELS, Harness, expected_output, wait_until, workers_of

FAULTS = ("kill job", "terminate job", "interrupt job", "tear journal", "fill disk", "kill worker", "stop worker")
# The queries, and a bound on their lengths. The second is large enough for the job's reading and writing processes.
SIZES = ((300, 40), (1500, 8))
RAISES, KILLS = 2000, 3000
HUNG_AFTER_SECONDS = 2
STOP_SECONDS = 5


class Violation(Exception):
    pass


def require(condition: object, what: str) -> None:
    if not condition:
        raise Violation(what)


class Run:
    def __init__(self, seed: int, folder: Path) -> None:
        self.rng = rng = random.Random(seed)
        self.faults = [FAULTS[seed % len(FAULTS)], *rng.choices(FAULTS, k=rng.choice([0, 0, 1, 2]))]
        self.landed: list[str] = []
        queries, self.length = SIZES[seed % len(SIZES)]
        self.journal_bytes = queries * (30 + 4 * self.length)  # Roughly; it only aims the faults.
        first, second = (
            {"slots": rng.choice([4, 8, 16]), "chunk": rng.choice([1, 3, 8]), "timeout": HUNG_AFTER_SECONDS}
            for _ in range(2)
        )
        first["args"] = {"step_seconds": 0.0005, "raises_on": RAISES, "dies_on": KILLS}
        self.deadly_row = rng.randrange(queries) if rng.random() < 0.2 else None
        between = []
        if seed % 3 == 2:  # A diamond, of which one branch needs its whole input.
            branch = {"reads": "first", "timeout": HUNG_AFTER_SECONDS}
            between = [
                {"name": "whole", "model": f"{MODELS}:triple", "per": "query", **branch},
                {"name": "stepwise", "model": f"{MODELS}:double", "per": "step", "chunk": 2, **branch},
            ]
            second |= {"model": f"{MODELS}:Rejoined", "reads": ["whole", "stepwise"]}
        self.harness = Harness(
            folder, first, second, between, placement=rng.choice(["processes", "processes", "streams"])
        )
        lines, self.expected = zip(*map(self._query, range(queries)), strict=True)
        self.harness.write_input(lines)
        self.options = ["--overwrite"] if rng.random() < 0.25 else []
        self.old_output = b"an earlier file\n" if self.options else None
        if self.old_output:
            self.harness.output.write_bytes(self.old_output)

    def _query(self, row: int) -> tuple[str, dict[str, Any]]:
        """A line of input, and its record. An error stands as the start of its message."""
        query_id, tokens = f"q{row // 2}", [self.rng.randrange(1000) for _ in range(self.rng.randrange(self.length))]
        if row % 97 == 96:
            return '{"id": "cut', {"id": row, "error": f"input: line {row + 1}:"}
        if row % 89 == 88 or row == self.deadly_row:
            tokens.append(KILLS if row == self.deadly_row else RAISES)
            return json.dumps({"id": query_id, "input": tokens}), {"id": query_id, "error": "first"}
        return json.dumps({"id": query_id, "input": tokens}), {"id": query_id, "output": expected_output(tokens)}

    def check(self) -> None:
        status = None
        for fault in self.faults:
            status = self._attempt(fault)
        if status != 3:
            status = self._attempt(None)
        self._check_output()
        kept = {path.name for path in self.harness.job_folder.iterdir()}
        require(kept == {"journal", "lock", "manifest.json", "report.json", "rows"}, f"the job's folder holds {kept}")

    def _attempt(self, fault: str | None) -> int:
        harness = self.harness
        job = harness.start(*self.options)
        allowed, patience = {3}, 120
        if fault and self._wait_for_a_moment(job, fault):
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                allowed |= self._inflict(fault, job)
                self.landed.append(fault)
            patience = STOP_SECONDS if fault in ("terminate job", "interrupt job") else patience
        status, log = harness.finish(job, patience)
        require(status in allowed, f"exit status {status} after {fault or 'no fault'}:\n{log}")
        require(not (left := harness.leftovers()), f"left behind after {fault}: {left}")
        if harness.output.exists() and harness.output.read_bytes() != self.old_output:
            self._check_output()  # Whole or not at all.
        if fault == "tear journal" and status != 3:
            self._tear()
        return status

    def _wait_for_a_moment(self, job: psutil.Popen, fault: str) -> bool:
        """During start-up, amid the queries or at the very end. False if the job ended first."""
        phase, share, delay = self.rng.choice(["start", "middle", "middle", "end"]), self.rng.random(), 0.0
        before = self.harness.journal_bytes()
        in_start_up = phase == "start" and fault != "fill disk"
        if in_start_up and "worker" in fault:
            wait_until(lambda: job.poll() is not None or workers_of(job), 120)
            goal, delay = 0.0, 0.1 * share
        elif in_start_up:
            goal, delay = 0.0, 0.2 + 2 * share
        else:
            share = share if phase == "middle" else 0.9 + 0.1 * share
            goal = before + 1 + share * max(0, self.journal_bytes - before)
        wait_until(lambda: job.poll() is not None or self.harness.journal_bytes() >= goal, 120)
        time.sleep(delay)
        return job.poll() is None

    def _inflict(self, fault: str, job: psutil.Popen) -> set[int]:
        """The exit statuses that the fault may cause."""
        if "worker" in fault:
            workers = workers_of(job)
            if not workers:
                raise ProcessLookupError
            workers[int(self.rng.random() * len(workers))].send_signal(
                signal.SIGKILL if fault == "kill worker" else signal.SIGSTOP
            )
            return set()
        if fault == "fill disk":  # A limit on file size fails writes as a full disk does, and needs no privilege.
            room = self.harness.journal_bytes() + self.rng.randrange(2000)
            job.rlimit(psutil.RLIMIT_FSIZE, (room, room))
            return {1}
        if fault in ("kill job", "tear journal"):
            job.kill()
            return {-signal.SIGKILL}
        number = signal.SIGTERM if fault == "terminate job" else signal.SIGINT
        everyone = job.children(recursive=True) if number == signal.SIGTERM else []  # As Slurm does.
        os.killpg(job.pid, number)
        for process in everyone:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        # Python has no handler in its first and last instants.
        return {128 + number, -number}

    def _tear(self) -> None:
        journal = self.harness.job_folder / "journal"
        if journal.exists():
            data = journal.read_bytes()
            cut = max(0, len(data) - self.rng.randrange(3000))
            journal.write_bytes(
                data[:cut] + self.rng.choice([b"", bytes(4096), self.rng.randbytes(64) + data[cut + 64 :]])
            )

    def _check_output(self) -> None:
        records = list(self.harness.records())
        require(len(records) == len(self.expected), f"{len(records)} records for {len(self.expected)} queries")
        for record, expected in zip(records, self.expected, strict=True):
            if "error" in record and "error" in expected:
                record["error"] = record["error"][: len(expected["error"])]
            require(record == expected, f"expected {expected}, got {record}")


def try_seed(seed: int) -> tuple[list[str], bool]:
    """The faults that landed, and whether the job came through."""
    folder, started = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    run = Run(seed, folder)
    try:
        run.check()
    except (Violation, subprocess.TimeoutExpired) as problem:
        print(f"seed {seed}: FAILED after {', '.join(run.landed)}; see {folder}\n{problem}", flush=True)
        return run.landed, False
    finally:
        run.harness.kill_all()
    shutil.rmtree(folder)
    print(
        f"seed {seed}: ok in {time.monotonic() - started:.0f} s after {', '.join(run.landed) or 'no fault'}", flush=True
    )
    return run.landed, True


@click.command(help=__doc__)
@click.option("--runs", default=200, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--parallel", default=1, show_default=True, help="Runs at a time. Each keeps up to two cores busy.")
def main(runs: int, seed: int, parallel: int) -> None:
    with ThreadPoolExecutor(parallel) as pool:
        outcomes = list(pool.map(try_seed, range(seed, seed + runs)))
    landed = Counter(fault for faults, _ in outcomes for fault in faults)
    passed = sum(ok for _, ok in outcomes)
    print(f"{passed} of {runs} runs passed. Faults: {', '.join(f'{fault} {n}' for fault, n in landed.most_common())}")
    sys.exit(passed < runs)


if __name__ == "__main__":
    main()
