"""A worker process: it answers the supervisor's requests, and ticks its stages' engines."""

import gc
import math
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stepline.ipc.mailbox import Mailbox
from stepline.workers.codec import Codec
from stepline.workers.errors import explain, is_out_of_memory, summary
from stepline.workers.file_watcher import FileWatcher
from stepline.workers.plans import SUPERVISOR, Assignment, Fatal, Heartbeat, Reply, Request
from stepline.workers.stage import Stage

_PULSE_SECONDS = 0.2
# A GPU cannot wake a poll, so while it has work the loop naps and looks again.
_NAP_SECONDS = 30e-6
# Waking from a poll costs a live stream more than its step does, so the loop stays awake for the next one.
_LIVE_SPIN_SECONDS = 0.002
# Loading may be a download, and building may compile kernels. Neither counts against the stage's timeout.
_GRACE_SECONDS = {"load": math.inf, "host": math.inf, "rehearse": 120, "probe": 120, "measure": 600, "build": 600}


class Worker:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._mailbox = Mailbox(folder, name)
        self._files = FileWatcher(partial(self._mailbox.send, SUPERVISOR), folder)
        self._stages: dict[str, Stage] = {}
        self._guest: Any = None
        """A codec, or what a `host` request has built, in place of stages. It answers all later requests."""
        self._due_at = time.monotonic()
        """When the loop should have come round again."""

    def run(self) -> None:
        """Returns only through an exception, such as the keeper's signal to stop."""
        torch.set_grad_enabled(False)
        threading.Thread(target=self._pulse, daemon=True).start()
        try:
            self._loop()
        except (Exception, SystemExit) as error:
            self._mailbox.send(SUPERVISOR, Fatal(self._name, explain(error), is_out_of_memory(error)))
            threading.Event().wait()  # Others may still be writing to this process's rings.

    def close(self) -> None:
        for stage in self._stages.values():
            stage.close()
        if hasattr(self._guest, "close"):
            self._guest.close()

    def _loop(self) -> None:
        more, heard_at = False, 0.0
        while True:
            self._due_at = time.monotonic()
            engines = [stage.engine for stage in self._stages.values() if stage.engine]
            timeout = 0.0
            if not more and not self._expects_live_input(heard_at):
                if any(engine.in_flight for engine in engines):
                    time.sleep(_NAP_SECONDS)
                else:
                    timeout = _PULSE_SECONDS
            for message in self._mailbox.receive(timeout):
                self._due_at = heard_at = time.monotonic()
                if isinstance(message, Request):
                    self._answer(message)
                elif engine := self._stages[message.to].engine:
                    engine.receive(message)
            self._files.flush()
            more = any([engine.tick() for engine in engines]) or self._mailbox.has_own_mail  # noqa: C419

    def _expects_live_input(self, heard_at: float) -> bool:
        return self._due_at - heard_at < _LIVE_SPIN_SECONDS and any(
            stage.engine and stage.device.stream and stage.engine.serves_live_input for stage in self._stages.values()
        )

    def _answer(self, request: Request) -> None:
        self._due_at += _GRACE_SECONDS.get(request.method, 0.0)
        try:
            self._files.begin(request)
            reply = Reply(request.number, self._call(request))
        except Exception as error:
            per_query = request.method in ("encode", "decode")
            reply = Reply(
                request.number, None, summary(error) if per_query else explain(error), is_out_of_memory(error)
            )
        if files := self._files.end():
            reply = reply._replace(files=files)
        self._mailbox.send(SUPERVISOR, reply)
        if request.method == "accept":
            gc.freeze()  # A full collection walks all of torch's objects, for longer than several chunks last.

    def _call(self, request: Request) -> Any:
        method, args = request.method, request.args
        if method == "return_record_files":
            self._files.returns_record_files = True
            return None
        if self._guest:
            return getattr(self._guest, method)(*args)
        if method == "host":
            self._guest = args[0](*args[1:])
            return None
        if method == "load":
            assignment: Assignment = args[0]
            if assignment.codec:
                self._guest = Codec(assignment.settings, assignment.seed)
                return None
            self._stages[request.target], args = Stage(assignment, self._mailbox), ()
        stage = self._stages[request.target]
        stage.device.activate()
        return getattr(stage, method)(*args)

    def _pulse(self) -> None:
        mailbox = Mailbox(self._folder, f"{self._name}-pulse")
        while True:
            stages = {name: stage for name, stage in list(self._stages.items()) if stage.engine}
            stuck = [stage.engine.stuck_for() for stage in stages.values() if stage.engine]
            stalled_for = max(0.0, time.monotonic() - self._due_at - _PULSE_SECONDS, *stuck)
            usage = {name: stage.usage() for name, stage in stages.items()}
            mailbox.send(SUPERVISOR, Heartbeat(self._name, stalled_for, usage))
            time.sleep(_PULSE_SECONDS)
