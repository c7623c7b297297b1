"""One replica of a stage, in the three states of its life: loaded, built and running."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from stepline.ipc.control import MAX_QUERY_BYTES, BuildResult, EngineConfig, Load, Measure, ModelSpec, Probe, Usage
from stepline.ipc.costs import Timing
from stepline.ipc.cuda import CudaReader
from stepline.ipc.fan_out import FanOut
from stepline.ipc.host import HostReader
from stepline.ipc.link import LinkConfig, Receiver, Sender
from stepline.ipc.ring import NoRing, Reader
from stepline.ipc.sockets import Sockets
from stepline.workers.checks.probe import Probed, ProbedBatches, ProbedSteps, Prober
from stepline.workers.compile.fuse import Fuser
from stepline.workers.compile.step import TracedStep
from stepline.workers.compile.trace import TraceError
from stepline.workers.cuda.device import Cpu, Device, Gpu
from stepline.workers.cuda.graphs import CaptureError
from stepline.workers.engine.cores import SharedCores
from stepline.workers.engine.engine import Engine, InputLimit
from stepline.workers.engine.own_batches import OwnBatchesModel, OwnRunner
from stepline.workers.engine.prompts import PromptScheduler
from stepline.workers.engine.requests import RequestTable
from stepline.workers.engine.runner import StepRunner
from stepline.workers.engine.scheduler import GenerateScheduler, Scheduler, StepScheduler
from stepline.workers.engine.timing import Stopwatch, TimingCache, search
from stepline.workers.engine.whole_inputs import WholeInputRunner, WholeInputScheduler
from stepline.workers.engine.zip import Zip
from stepline.workers.errors import ModelError, blaming, refusing
from stepline.workers.models.batch import BatchModel
from stepline.workers.models.kinds import GenerateModel, Model, StepModel
from stepline.workers.models.load import as_model, load_model
from stepline.workers.state.paged import PagedCache

# Of the stage's share of its device's free memory.
_KV_SHARE = 0.75
_NO_GRAPHS = "runs without CUDA graphs, which is slower, because {}"


class LoadedStage:
    """A model on its device. It can be probed, with one type of input after another, and timed."""

    def __init__(self, load: Load) -> None:
        settings, self.load = load.settings, load
        if load.gpu is not None and settings.fuse == "auto" and not settings.hf_name:
            _warm_triton()
        device = Cpu() if load.gpu is None else Gpu(load.gpu)
        device.activate()
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = load.tf32
        with blaming("model"), refusing("the model failed to load"):
            self.model = _load(load, device)
        self.info = self.model.describe(load.sharers)
        self._prober = Prober(self.model)
        self.probed: Probed | None = None
        self.traced: TracedStep | None = None

    def probe(self, probe: Probe) -> ModelSpec:
        if isinstance(self.model, OwnBatchesModel):
            self.probed = Probed(self.model.spec(probe.takes), [], draws_globally=False)
        elif self.probed is None or self.probed.spec.takes != probe.takes:
            load, self.probed, self.traced, fuser = self.load, None, None, None
            if load.settings.fuse == "auto":
                fuser = Fuser(self.model.device.torch_device, tf32=load.tf32, neighbours=load.sharers - 1)
            probed = self._prober.probe(probe.takes, fuser, probe.extremes)
            self.probed = self._trace(probed) if isinstance(probed, ProbedSteps) else probed
        return self.probed.spec

    def measure(self, measure: Measure) -> tuple[Timing, ...]:
        model, probed, config = self.model, self.probed, measure.config
        # An hf: model's time lies in its cache, which idle rows do not read.
        if (
            not (measure.widths and isinstance(model, StepModel) and isinstance(probed, ProbedSteps))
            or model.is_trusted
        ):
            return ()
        with refusing("the model fails in a full batch"):
            runner = self.step_runner(config, RequestTable(1))
        stopwatch = Stopwatch(runner, config.chunk, model.device.stream, measure.turns)
        cache = TimingCache(model, probed.spec, self.load.tf32, self.load.sharers, self.traced and self.traced.compiled)
        return search(measure.widths, lambda width: cache.timing(width, stopwatch.timing))

    def step_runner(self, config: EngineConfig, table: RequestTable) -> StepRunner:
        model, probed, cache = self.model, self.probed, None
        assert isinstance(model, StepModel) and isinstance(probed, ProbedSteps)
        if self.traced:
            self.traced.prepare(wait=model.settings.compile == "on")
        if model.attention:
            most_bytes = model.settings.kv_bytes or int(self.info.free_bytes * _KV_SHARE)
            cache = PagedCache(model.attention, model.device, most_bytes, config.input_link.max_requests)
        elif model.settings.kv_bytes:
            raise ModelError("kv_bytes cannot apply, as its step never calls kv.attend; remove it")
        return StepRunner(model, probed, config, table, self.traced, cache)

    def _trace(self, probed: ProbedSteps) -> ProbedSteps:
        model, settings = self.model, self.load.settings
        assert isinstance(model, StepModel)
        if model.is_trusted:
            self.traced = model.traced
            return replace(probed, spec=model.refine(probed.spec), notes=[*probed.notes, *model.notes])
        if "off" in (settings.compile, settings.fuse):
            return probed
        try:
            self.traced = TracedStep(model, probed)
        except TraceError as error:
            probed.notes.append(f"is not traced, and so runs step by step, because {error}")
            return probed
        self.traced.prepare(wait=False)
        program, is_cold = self.traced.program, settings.compile == "auto" and self.traced.is_waiting
        spec = replace(
            probed.spec,
            operations=round(program.launches_per_step),
            uncompiled_operations=round(probed.spec.operations * (1 - program.layerwise_share) * is_cold),
            layerwise_share=program.layerwise_share,
        )
        return replace(probed, spec=spec)


class BuiltStage:
    """A stage with its scheduler, its runner and its input rings. It has yet to connect to its consumers."""

    scheduler: Scheduler
    runner: StepRunner | WholeInputRunner | OwnRunner

    def __init__(self, loaded: LoadedStage, config: EngineConfig, sockets: Sockets) -> None:
        assert loaded.probed is not None
        torch.set_num_threads(config.threads)
        self.loaded, self.model, self.config, self.spec = loaded, loaded.model, config, loaded.probed.spec
        self.table = RequestTable(config.input_link.max_requests)
        self.result = BuildResult([], False, loaded.probed.notes)
        with refusing("the model fails in a full batch"):
            if isinstance(self.model, OwnBatchesModel):
                self.scheduler, self.runner = self.model.build(config, self.table)
                self._capture_ahead(self.runner)
            elif isinstance(self.model, BatchModel):
                assert isinstance(loaded.probed, ProbedBatches)
                self._build_for_batches(self.model, loaded.probed)
            else:
                assert isinstance(self.model, StepModel) and isinstance(loaded.probed, ProbedSteps)
                self._build_for_steps(self.model, loaded.probed)
        torch.cuda.empty_cache()  # What loading and the trials needed is of more use to the neighbours.

        links = [(each.link, each.rings_on_gpu) for each in config.zipped] or [(config.input_link, config.rings_on_gpu)]
        self.receivers = [self._receiver(link, on_gpu, sockets) for link, on_gpu in links]
        self.result = replace(self.result, offers=[receiver.offers() for receiver in self.receivers])

    def _build_for_steps(self, model: StepModel, probed: ProbedSteps) -> None:
        if not model.is_trusted:
            probed.rows.at_full_width(probed.trial, self.config.slots)
        runner = self.runner = self.loaded.step_runner(self.config, self.table)
        self.scheduler = scheduler_for(model, self.spec, self.config, self.table, runner)
        if model.device.stream is None:
            return
        try:
            runner.capture_ahead()
            self.result = replace(self.result, graphs=True)
        except CaptureError as error:
            self.result.notes.append(_NO_GRAPHS.format(error))
            runner.use_graphs(None)
            model.fuser = None

    def _build_for_batches(self, model: BatchModel, probed: ProbedBatches) -> None:
        runner = self.runner = WholeInputRunner(model, probed, self.config, self.table)
        chunk = None if model.settings.chunk == "auto" else self.config.chunk
        self.scheduler = WholeInputScheduler(self.table, runner, chunk)
        self._capture_ahead(runner)

    def _capture_ahead(self, runner: OwnRunner) -> None:
        try:
            self.result = replace(self.result, graphs=runner.capture_ahead())
        except CaptureError as error:
            self.result.notes.append(_NO_GRAPHS.format(error))
            self.model.fuser = None

    def _receiver(self, link: LinkConfig, rings_on_gpu: tuple[bool, ...], sockets: Sockets) -> Receiver:
        replica = self.loaded.load.replica
        readers: list[Reader] = [
            (CudaReader if on_gpu else HostReader)(link.ring) if link.joins(producer, replica) else NoRing()
            for producer, on_gpu in enumerate(rings_on_gpu)
        ]
        return Receiver(link, replica, sockets, readers)


class RunningStage:
    """A stage that is linked at both ends, and has an engine."""

    def __init__(self, built: BuiltStage, offers: list[list[Any]], sockets: Sockets) -> None:
        self.model, self.config, self.spec = built.model, built.config, built.spec
        device, max_input = self.model.device, built.loaded.info.max_input
        self._replica, self.receivers, label = built.loaded.load.replica, built.receivers, self.model.settings.label
        self.senders = [
            Sender(link, self._replica, sockets, [NoRing() if each is None else device.writer(each) for each in made])
            for link, made in zip(self.config.output_links, offers, strict=True)
        ]
        self._zip = Zip(label, self.config, self.receivers, device) if self.config.zipped else None
        self._traced = built.loaded.traced
        self.engine = Engine(
            label=label,
            device=device,
            receiver=self._zip or self.receivers[0],
            sender=FanOut(self.senders) if self.senders[1:] else self.senders[0],
            table=built.table,
            inputs=built.runner.inputs,
            scheduler=built.scheduler,
            runner=built.runner,
            input_limit=_input_limit(self.spec, max_input),
            cores=SharedCores(sockets.folder, shares) if (shares := self.config.core_shares) else None,
        )

    def ports(self) -> dict[str, Callable[[Any], None]]:
        """What takes the messages of each link, by the name of this end."""
        ports: dict[str, Callable[[Any], None]] = {
            sender.config.producers[self._replica].name: self.engine.receive for sender in self.senders
        }
        for number, receiver in enumerate(self.receivers):
            name = receiver.config.consumers[self._replica].name
            ports[name] = partial(self._zip.receive, number) if self._zip else self.engine.receive
        return ports

    def step(self) -> bool:
        """Returns whether another step may find more to do at once."""
        if self._zip is None:
            return self.engine.step()
        for message in self._zip.take():
            self.engine.receive(message)
        return self.engine.step() or self._zip.has_news

    def usage(self) -> Usage:
        scheduler, fused = self.engine.scheduler, sorted(self.model.fuser.used) if self.model.fuser else []
        usage = Usage(scheduler.steps, scheduler.slot_steps, self.model.device.held_bytes(), fused)
        if traced := self._traced:
            return usage._replace(compiled=traced.compiled, layer_by_layer=traced.program.layerwise_share)
        return usage

    def close(self) -> None:
        if self._traced:
            self._traced.close()
        self.model.device.activate()
        if self.model.device.stream is not None:
            self.model.device.stream.synchronize()
        for sender in self.senders:
            sender.close()


def scheduler_for(
    model: StepModel, spec: ModelSpec, config: EngineConfig, table: RequestTable, runner: StepRunner
) -> StepScheduler:
    generating = PromptScheduler if model.fills_kv else GenerateScheduler
    kind = generating if isinstance(model, GenerateModel) else StepScheduler
    return kind(model, spec, config, table, runner.inputs, runner.store, runner.steps_for)


def _input_limit(spec: ModelSpec, max_input: int | None) -> InputLimit | None:
    limits = {
        "max_input": max_input,
        f"the limit of its position table {spec.position_table}".rstrip(): spec.most_steps,
        "the limit for a whole input": MAX_QUERY_BYTES // spec.takes.row_bytes if spec.whole_input else None,
    }
    found = [InputLimit(steps, name) for name, steps in limits.items() if steps is not None]
    return min(found, key=lambda limit: limit.steps, default=None)


def _load(load: Load, device: Device) -> Model:
    if load.settings.hf_name:
        from stepline.workers.hf.kinds import kind_of  # It imports transformers, which may be absent.

        return kind_of(load.settings).model(load, device)
    return as_model(load_model(load.settings, load.seed), load.settings, device)


def _warm_triton() -> None:
    """Before its first kernel, Triton hashes its own library. That can go on while CUDA starts and the model loads."""
    with suppress(Exception):  # The fuser reports a Triton that is absent or broken.
        from triton.runtime.cache import triton_key

        threading.Thread(target=triton_key, daemon=True).start()
