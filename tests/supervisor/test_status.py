"""What start-up shows while it waits."""

import logging
import os
import pty
import termios
import time
from types import SimpleNamespace

import pytest
from torch import nn

from stepline import Pipeline, Stage
from stepline.ipc.control import Progress
from stepline.supervisor import status
from stepline.supervisor.status import Status
from stepline.workers import progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(status, "time", clock)
    return clock


@pytest.fixture
def terminal(monkeypatch):
    """Make stderr a terminal of 40 columns, and return a function that gives what was written to it."""
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 40))
    monkeypatch.setenv("TERM", "xterm")
    with os.fdopen(reader, "rb") as screen, os.fdopen(writer, "w") as file:

        def written():
            print(file=file, flush=True)
            return screen.readline().decode().removesuffix("\r\n")

        monkeypatch.setattr(status, "sys", SimpleNamespace(stderr=file))
        yield written


def download(done, name="gpt2"):
    return Progress(f"Downloading {name}", done, 1000, "MB")


def test_a_log_gets_a_line_for_each_quarter_and_each_minute(clock):
    shown = Status((notes := []).append)
    for done in range(800):
        shown.show([download(done)] * 2)
    clock.now += 60
    shown.show([download(801)])
    assert notes == [f"Downloading gpt2: {done} of 1,000 MB" for done in (1, 250, 500, 750, 801)]


def test_a_terminal_gets_one_line_that_fits_and_is_erased(clock, terminal):
    shown = Status((notes := []).append)
    for work in ([], [], [download(5)], [download(6, "\x1b" + "long" * 20)]):
        shown.show(work)
        clock.now += 1
    shown.clear()
    lines = ["Starting the models: 1 s", "Downloading gpt2: 5 of 1,000 MB", "Downloading " + ("long" * 7)[:-1], ""]
    assert terminal() == "".join(f"\r{line}\x1b[K\r" for line in lines) and not notes


def test_a_silenced_logger_keeps_the_terminal_clean(clock, terminal, caplog):
    caplog.set_level(logging.ERROR, "stepline")
    shown = Status(logging.getLogger("stepline").warning)
    clock.now += 5
    shown.show([download(5)])
    assert terminal() == ""


def test_a_workers_progress_reaches_the_log(caplog):
    def slow_model():
        with progress.reporting(lambda: Progress("Fetching", 1, 2, "files")):
            time.sleep(1)
        return nn.GRU(2, 2)

    with Pipeline([Stage(slow_model, args={}, device="cpu")]):
        assert caplog.messages == ["Fetching: 1 of 2 files"]
