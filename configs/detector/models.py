"""Finds the stretches of sound in a stream of audio frames. Nothing here is learned."""

import torch
from torch import Tensor, nn

State = dict[str, Tensor]


class Loudness(nn.Module):
    def forward(self, frame: Tensor) -> Tensor:
        return frame.square().mean(-1).sqrt()


class Segments(nn.Module):
    """Emits `[start, end)`, in frames, once a sound has been followed by `patience` quiet frames."""

    def __init__(self, threshold: float, patience: int) -> None:
        super().__init__()
        self.threshold, self.patience = threshold, patience

    def initial_state(self, n: int) -> State:
        # Frames are counted in integers: bfloat16 would stop counting at 256.
        counters = {name: torch.zeros(n, dtype=torch.int64) for name in ("now", "start", "end")}
        return {**counters, "open": torch.zeros(n, dtype=torch.bool)}

    def step(self, loudness: Tensor, state: State) -> tuple[Tensor, State, Tensor]:
        loud = loudness > self.threshold
        now = state["now"] + 1
        start = torch.where(loud & ~state["open"], state["now"], state["start"])
        end = torch.where(loud, now, state["end"])
        closes = state["open"] & (now - end >= self.patience)
        state = {"now": now, "start": start, "end": end, "open": (state["open"] | loud) & ~closes}
        return torch.stack([start, end], -1), state, closes

    def flush(self, state: State) -> tuple[Tensor, Tensor]:
        """Without this, a sound that lasts to the end of the stream would be lost."""
        return torch.stack([state["start"], state["end"]], -1), state["open"]

    def decode(self, segments: Tensor) -> list[dict[str, int]]:
        return [{"start": start, "end": end} for start, end in segments.tolist()]
