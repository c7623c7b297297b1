"""When short queries may travel as one bundle, so that the supervisor's work is not repeated for each.

A bundle's output is laid out before it runs. So the chain must give one output a step, or only the last.
"""

from typing import NamedTuple

from stepline.supervisor.chain import ReadyChain
from stepline.supervisor.sizing import Sized

_MOST_SEQUENCES = 512
# Its outputs are copied once more, and its members cannot be sorted by length. Past these, that outweighs the gain.
_QUERY_BYTES, _QUERY_SECONDS = 2**15, 100e-6
_UNTIMED_STEP_SECONDS = 1.5e-6


class BundleLimits(NamedTuple):
    sequences: int = 0
    mean_steps: float = 0


def bundle_limits(chain: ReadyChain) -> BundleLimits:
    *earlier, last = stages = chain.stages
    if chain.encoders or chain.decoders or not (all(stage.keeps_length for stage in earlier) and last.gives_one_a_step):
        return BundleLimits()
    step_bytes = stages[0].traits.takes.row_bytes + last.traits.gives.row_bytes * last.keeps_length
    mean_steps = min(_QUERY_BYTES / step_bytes, _QUERY_SECONDS / max(map(_step_seconds, stages)))
    # A full chain admits more once an eighth of its seats are free.
    return BundleLimits(min(_MOST_SEQUENCES, chain.capacity // 8), mean_steps)


def _step_seconds(stage: Sized) -> float:
    """One query's share of a full batch's step."""
    if stage.costs is None:
        return _UNTIMED_STEP_SECONDS
    return stage.costs.seconds(stage.slots, stage.chunk) / (stage.slots * stage.chunk * len(stage.station.replicas))
