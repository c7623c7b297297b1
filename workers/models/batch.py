"""The kind of model that takes whole inputs."""

from torch import Tensor

from stepline.workers.errors import ModelError
from stepline.workers.models.kinds import Model
from stepline.workers.values import Value


class BatchModel(Model):
    """A model of whole inputs. Under `per: query`, a batch is one query."""

    def forward(self, xs: Value) -> Value:
        """From `[1, T, ...]` to `[1, any length, ...]`."""
        ys = self.module(self.precision.convert_input(xs))
        first = next(iter(ys.values()), None) if isinstance(ys, dict) else ys
        if not isinstance(first, Tensor) or first.dim() < 2:
            raise ModelError("a per: query stage should return [1, T, ...]: a tensor, or a dict of them")
        return ys
