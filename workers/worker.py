"""A worker process: it carries out the supervisor's commands, and steps its stages' engines."""

import gc
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stepline.ipc import control
from stepline.ipc.arrays import any_of
from stepline.ipc.control import SUPERVISOR, Command, CommandMessage, Failure, Fatal, Heartbeat, Reply
from stepline.ipc.messages import Bundle
from stepline.ipc.sockets import SPIN_SECONDS, Sockets
from stepline.workers import progress
from stepline.workers.codec import Codec
from stepline.workers.engine.observers import InputRecorder, Profiler
from stepline.workers.errors import ModelError, RowsMixError, explain, is_out_of_memory, summary
from stepline.workers.file_watcher import FileWatcher
from stepline.workers.parts import Values
from stepline.workers.stage import BuiltStage, LoadedStage, RunningStage

_HEARTBEAT_SECONDS = 0.2
# A GPU cannot wake a poll, so while it has work the loop naps and looks again.
_NAP_SECONDS = 30e-6
# A codec with this many commands waiting sends its answers together, but holds none for more work than this.
_BUNDLE_BACKLOG, _BUNDLE_SECONDS = 4, 0.001


class Worker:
    def __init__(self, socket_folder: Path, name: str) -> None:
        self._socket_folder, self._name = socket_folder, name
        self._sockets = Sockets(socket_folder, name)
        self._files = FileWatcher(partial(self._sockets.send, SUPERVISOR), socket_folder)
        self._hosted: dict[str, Any] = {}
        """By name: each stage in its present state, or a codec."""
        self._running: dict[str, RunningStage] = {}
        self._ports: dict[str, Callable[[Any], None]] = {}
        """What takes the messages of each link, by the name of this end."""
        self._replies: list[Reply] = []
        self._due_at = time.monotonic()
        """When the loop should have come round again."""

    def run(self) -> None:
        """Returns only through an exception, such as the fork server's signal to stop."""
        torch.set_grad_enabled(False)
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        try:
            self._loop()
        except (Exception, SystemExit) as error:
            self._sockets.send(SUPERVISOR, Fatal(self._name, _failure(error, explain(error))))
            threading.Event().wait()  # Others may still be writing to this process's rings.

    def close(self) -> None:
        """Let the devices finish, and give up other processes' memory."""
        for each in self._hosted.values():
            if hasattr(each, "close"):
                each.close()

    def _loop(self) -> None:
        more, awake_until = False, 0.0
        while True:
            self._due_at, timeout = time.monotonic(), 0.0
            if not (more or self._sockets.has_own_messages or self._due_at < awake_until):
                if any(stage.engine.in_flight for stage in self._running.values()):
                    time.sleep(_NAP_SECONDS)
                else:
                    timeout = _HEARTBEAT_SECONDS
            messages = self._sockets.receive(timeout)
            for number, message in enumerate(messages, 1):
                self._due_at = time.monotonic()
                if isinstance(message, CommandMessage):
                    self._answer(message, can_wait=len(messages) - number >= _BUNDLE_BACKLOG)
                else:
                    self._ports[message.to](message)
            self._files.flush()
            more = False
            for stage in self._running.values():
                more |= stage.step()
                # Waking costs a live stream more than its step does.
                if messages and stage.config.spins and any_of(stage.engine.table.live):
                    awake_until = self._due_at + SPIN_SECONDS

    def _answer(self, message: CommandMessage, can_wait: bool) -> None:
        """With `can_wait` more messages follow, and a quick answer of a codec may go with theirs."""
        command, value, failure, began = message.command, None, None, time.monotonic()
        self._due_at += command.grace_seconds
        try:
            self._files.begin(command)
            value = self._execute(message.to, command)
        except Exception as error:
            is_one_query = isinstance(command, control.CodecCommand)
            failure = _failure(error, summary(error) if is_one_query else explain(error))
        self._replies.append(Reply(message.number, value, failure, self._files.end(), time.monotonic() - began))
        is_quick = sum(reply.seconds for reply in self._replies) < _BUNDLE_SECONDS
        if not (can_wait and is_quick and isinstance(command, control.CodecCommand)):
            replies, self._replies = self._replies, []
            self._sockets.send(SUPERVISOR, Bundle(replies))
        if isinstance(command, control.Accept):
            gc.freeze()  # A full collection walks all of torch's objects, for longer than several batches last.

    def _execute(self, name: str, command: Command[Any]) -> Any:
        hosted = self._hosted.get(name)
        if isinstance(hosted, LoadedStage | BuiltStage | RunningStage):
            hosted.model.device.activate()
        match hosted, command:
            case Codec(), control.Apply(value, key=key):
                return hosted.apply(value, key)
            case Codec(), control.Encode(value, names, is_remote):
                return hosted.encode(value, names, is_remote)
            case Codec(), control.Decode(steps, note, is_open):
                return hosted.decode(steps, note, is_open)
            case Codec(), control.Each(kind, values):
                work = hosted.encode if kind is control.Encode else hosted.decode
                return Values([_result_or_failure(work, value) for value in values])
            case Codec(), control.Join(values, note):
                return hosted.join(values, note)
            case Codec(), control.Split(value):
                return hosted.split(value)
            case Codec(), control.Blank(text, steps):
                return hosted.blank(text, steps)
            case Codec(), control.ReturnRecordFiles():
                self._files.returns_record_files = True
            case None, control.LoadCodec(settings, seed):
                self._hosted[name] = Codec(settings, seed)

            case None, control.Load():
                self._hosted[name] = loaded = LoadedStage(command)
                return loaded.info
            case LoadedStage(), control.Probe():
                return hosted.probe(command)
            case LoadedStage(), control.Measure():
                return hosted.measure(command)
            case LoadedStage(), control.Build(config):
                self._hosted[name] = built = BuiltStage(hosted, config, self._sockets)
                return built.result
            case BuiltStage(), control.Connect(offers):
                self._hosted[name] = self._running[name] = running = RunningStage(hosted, offers, self._sockets)
                self._ports |= running.ports()
                return [sender.answers() for sender in running.senders]
            case RunningStage(), _:
                return _inspect(hosted, command)
            case _:
                raise TypeError(f"{type(hosted).__name__} cannot do {type(command).__name__}")
        return None

    def _send_heartbeats(self) -> None:
        sockets = Sockets(self._socket_folder, f"{self._name}-pulse")
        while True:
            stages = self._running.copy()
            stuck = [stage.engine.stuck_for() for stage in stages.values()]
            stalled_for = max(0.0, time.monotonic() - self._due_at - _HEARTBEAT_SECONDS, *stuck)
            usage = {name: stage.usage() for name, stage in stages.items()}
            sockets.send(SUPERVISOR, Heartbeat(self._name, stalled_for, usage, progress.current()))
            time.sleep(_HEARTBEAT_SECONDS)


def _inspect(stage: RunningStage, command: Command[Any]) -> Any:
    engine = stage.engine
    match command, engine.input_recorder, engine.profiler:
        case control.Accept(answers), _, _:
            return all([each.accept(made) for each, made in zip(stage.receivers, answers, strict=True)])  # noqa: C419
        case control.GetUsage(), _, _:
            return stage.usage()
        case control.KeepOrder(), _, _:
            engine.scheduler.keep_order()
        case control.RecordInputs(), _, _:
            engine.input_recorder, engine.scheduler.staggers = InputRecorder(engine.table), True
        case control.GetInputs(), InputRecorder() as recorder, _:
            return recorder.rows()
        case control.StartProfile(turns), _, _:
            if engine.cores:  # Stages are compared on their own shares.
                engine.cores.give_back()
            engine.profiler = Profiler(engine.device.stream, engine.scheduler, stage.config, stage.spec.burst, turns)
        case control.StopProfile(), _, Profiler() as profiler:
            engine.profiler = None
            return profiler.recording()
        case _:
            raise TypeError(f"a running stage cannot do {type(command).__name__}")
    return None


def _result_or_failure(work: Callable[[Any], Any], value: Any) -> Any:
    try:
        return work(value)
    except Exception as error:
        return _failure(error, summary(error))


def _failure(error: BaseException, text: str) -> Failure:
    key = error.key if isinstance(error, ModelError) else ""
    return Failure(text, is_out_of_memory(error), isinstance(error, RowsMixError), key)
