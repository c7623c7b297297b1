"""The kind of model that is our own code: it checks itself as it loads, and brings its scheduler and its runner."""

from typing import Protocol

from stepline.ipc.control import EngineConfig, ModelSpec
from stepline.ipc.layout import Layout
from stepline.workers.engine.input_buffer import WholeBuffer
from stepline.workers.engine.requests import RequestTable
from stepline.workers.engine.runner import Runner
from stepline.workers.engine.scheduler import Scheduler
from stepline.workers.models.kinds import Model


class OwnRunner(Runner, Protocol):
    inputs: WholeBuffer

    def capture_ahead(self) -> bool:
        """Returns whether graphs apply at all. After a `CaptureError` it runs eagerly."""


class OwnBatchesModel(Model):
    def spec(self, takes: Layout) -> ModelSpec:
        raise NotImplementedError

    def build(self, config: EngineConfig, table: RequestTable) -> tuple[Scheduler, OwnRunner]:
        raise NotImplementedError
