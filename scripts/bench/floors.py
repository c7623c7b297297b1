"""The least time that this GPU needs for a chain's steps, from its measured speed."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from timing import gpu_seconds
from torch import nn


class Floor(NamedTuple):
    seconds: float
    limit: str


class Ceilings(NamedTuple):
    flops: float
    bytes_per_second: float
    cache_bytes: int

    def floor(self, models: Sequence[nn.Module], steps: int, slots: int, products: int) -> Floor:
        """Every step multiplies by each weight `products` times. Every batch reads the weights that L2 cannot hold."""
        layers = [layer for model in models for layer in model.modules() if not isinstance(layer, nn.Embedding)]
        weights = [weight for layer in layers for weight in layer.parameters(recurse=False) if weight.dim() == 2]
        arithmetic = 2 * sum(weight.numel() for weight in weights) * products * steps / self.flops
        # Each product's weights are 16 bits wide, and float32's three products share two sets.
        uncached = 2 * min(products, 2) * sum(weight.numel() for weight in weights) - self.cache_bytes
        reading = uncached * steps / slots / self.bytes_per_second
        return max(Floor(arithmetic, "arithmetic"), Floor(reading, "weight bytes"))


def measure_ceilings() -> Ceilings:
    """A large bfloat16 product, and a large copy."""
    square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    large = square.repeat(8, 1)
    return Ceilings(
        flops=2 * len(square) ** 3 / _seconds(lambda: square @ square),
        bytes_per_second=2 * large.nbytes / _seconds(large.clone),
        cache_bytes=torch.cuda.get_device_properties().L2_cache_size,
    )


def _seconds(launch: Callable[[], object]) -> float:
    return statistics.median(gpu_seconds(launch, repeats=5) for _ in range(3))
