import errno
import os
import random
import threading

import ml_dtypes
import numpy as np
import pytest

from stepline.formats import Result, result_json
from stepline.job.journal import Journal

RESULTS = [
    Result(10**30, np.arange(6, dtype=np.float32).reshape(2, 3).T),
    Result("\ud800", {"a": np.array(1.5, ml_dtypes.bfloat16), "b": np.zeros((0, 2), bool)}, truncated=True),
    Result(None, error="first: bad"),
    Result([1], {"text": "x", 3: [float("nan")]}, values={"first": np.ones(2, ">f4"), "second": "text"}),
]


def write(path, pairs, rows=range(4)):
    journal = load(path, rows)
    with journal.appending():
        for row, result in pairs:
            journal.add(row, result)
    return journal


def load(path, rows=range(4)):
    journal = Journal(path, rows)
    journal.load()
    return journal


def saved(journal):
    return [each.result for each in journal.saved(journal.saved_rows())]


def as_json(results):
    results = saved(results) if isinstance(results, Journal) else results
    return [result_json(result) for result in results]


def test_results_come_back_in_the_order_of_the_input(tmp_path):
    rows = range(2, 12, 3)
    write(tmp_path / "journal", reversed(list(zip(rows, RESULTS, strict=True))), rows)
    journal = load(tmp_path / "journal", rows)
    assert as_json(journal) == as_json(RESULTS)
    assert (journal.succeeded, journal.failed, journal.truncated) == (3, 1, 1)
    assert saved(journal)[1].output["a"].dtype == ml_dtypes.bfloat16


def test_damage_anywhere_costs_only_the_frames_from_there_on(tmp_path):
    path, ends = tmp_path / "journal", []
    for pair in enumerate(RESULTS):
        write(path, [pair])
        ends.append(path.stat().st_size)
    whole, rng = path.read_bytes(), random.Random(0)
    for at in range(len(whole)):
        flipped = bytes([whole[at] ^ rng.randrange(1, 256)]) + whole[at + 1 :]
        path.write_bytes(whole[:at] + rng.choice([b"", flipped, flipped[:1] + bytes(99)]))
        kept = sum(end <= at for end in ends)
        assert as_json(load(path)) == as_json(RESULTS[:kept])
        if at % 16 == 0:
            write(path, list(enumerate(RESULTS))[kept:])
            assert path.read_bytes() == whole


def test_a_later_result_replaces_a_failure(tmp_path):
    write(tmp_path / "journal", [*enumerate(RESULTS), (2, Result(2, "better"))])
    journal = load(tmp_path / "journal")
    assert (journal.succeeded, journal.failed, saved(journal)[2].output) == (4, 0, "better")


def test_an_output_that_cannot_be_saved_fails_its_query(tmp_path):
    journal = write(tmp_path / "journal", [(0, Result("a", [np.ones(2), object()])), (1, RESULTS[0])])
    assert as_json(journal) == as_json(
        [Result("a", error="output: cannot be written: object is not a type of JSON"), RESULTS[0]]
    )


def test_short_writes_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "writev", lambda fd, buffers: os.write(fd, buffers[0][:3]))
    write(tmp_path / "journal", enumerate(RESULTS))
    assert as_json(load(tmp_path / "journal")) == as_json(RESULTS)


def test_a_stalled_disk_asks_for_a_pause_and_never_blocks_the_caller(tmp_path, monkeypatch):
    disk_moves, writev = threading.Event(), os.writev
    monkeypatch.setattr(os, "writev", lambda *args: disk_moves.wait() and writev(*args))
    monkeypatch.setattr("stepline.job.journal._MAX_UNWRITTEN", 1000)
    journal = load(tmp_path / "journal")
    with journal.appending():
        room = [journal.add(row, Result(row, np.zeros(50))) or journal.keeps_up() for row in range(4)]
        disk_moves.set()
    assert (room, journal.keeps_up(), load(tmp_path / "journal").succeeded) == ([True, True, False, False], True, 4)


def test_a_failed_sync_is_not_passed_over(tmp_path, monkeypatch):
    def fail(fd):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fdatasync", fail)
    with pytest.raises(OSError, match=r"No space left.*journal"):
        write(tmp_path / "journal", enumerate(RESULTS))
