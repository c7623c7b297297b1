"""Text to speech in the shape of Tacotron 2 and WaveRNN, whose sizes are the defaults here.

The weights are seeded and untrained, so the sound is noise. The flow of data is that of a real system.
"""

from typing import Any

import torch
from torch import Tensor, nn

LEVELS = 256  # 8-bit mu-law

Frame = dict[str, Tensor]
Nest = dict[str, Tensor]


class Attention(nn.Module):
    """Weighs the text by its content, and by where earlier frames looked."""

    def __init__(self, query: int, text: int, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(query, width, bias=False)
        self.key = nn.Linear(text, width, bias=False)
        self.location = nn.Conv1d(1, 32, 31, padding="same", bias=False)
        self.spread = nn.Linear(32, width, bias=False)
        self.energy = nn.Linear(width, 1, bias=False)

    def forward(self, query: Tensor, keys: Tensor, looked: Tensor, padding: Tensor) -> Tensor:
        location = self.spread(self.location(looked[:, None]).mT)  # [n, max_text, width]
        energy = self.energy(torch.tanh(self.query(query)[:, None] + keys + location))[..., 0]
        # Not -inf: an empty text is all padding, and its softmax would be NaN.
        return energy.masked_fill(padding, torch.finfo(energy.dtype).min).softmax(-1)


class Decoder(nn.Module):
    """Reads a whole text, then generates mel frames in a speaker's voice."""

    def __init__(
        self,
        width: int = 1024,
        text_width: int = 512,
        speaker_width: int = 256,
        mels: int = 80,
        max_text: int = 128,
        frames_per_byte: int = 5,
        seed: int = 0,
    ) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.mels, self.max_text, self.frames_per_byte = mels, max_text, frames_per_byte
        narrow = width // 4
        self.embed = nn.Embedding(256, text_width)
        self.convs = nn.ModuleList(nn.Conv1d(text_width, text_width, 5, padding="same") for _ in range(3))
        self.prenet = nn.Sequential(nn.Linear(mels, narrow), nn.ReLU(), nn.Linear(narrow, narrow), nn.ReLU())
        self.attention_cell = nn.LSTMCell(narrow + text_width + speaker_width, width)
        self.attention = Attention(width, text_width, width // 8)
        self.decoder_cell = nn.LSTMCell(width + text_width, width)
        self.to_mel = nn.Linear(width + text_width, mels)

    def encode(self, text: str) -> Tensor:
        return torch.tensor(list(text.encode()), dtype=torch.int64)

    def initial_state(self, n: int, speaker: Tensor) -> Nest:
        # State has fixed shapes, so every query has room for the longest text.
        text_width, width = self.embed.embedding_dim, self.decoder_cell.hidden_size
        return {
            "speaker": speaker,
            "text": torch.zeros(n, self.max_text, text_width),
            "keys": torch.zeros(n, self.max_text, self.attention.key.out_features),
            "padding": torch.ones(n, self.max_text, dtype=torch.bool),
            "looked": torch.zeros(n, self.max_text),
            "read": torch.zeros(n, text_width),
            "frames_left": torch.zeros(n, dtype=torch.int64),
            **{name: torch.zeros(n, width) for name in ("attention_h", "attention_c", "decoder_h", "decoder_c")},
        }

    def prefill(self, xs: Tensor, lengths: Tensor, state: Nest) -> tuple[Frame, Nest]:
        padding = torch.arange(self.max_text, device=xs.device) >= lengths[:, None]
        text = self.embed(nn.functional.pad(xs, (0, self.max_text - xs.shape[1]))).mT
        for conv in self.convs:
            # Whatever pads the batch must not leak into the end of a shorter text.
            text = conv(text.masked_fill(padding[:, None], 0)).relu()
        text = text.masked_fill(padding[:, None], 0).mT  # [n, max_text, text_width]
        known = {"text": text, "keys": self.attention.key(text), "padding": padding}
        state = {**state, **known, "frames_left": lengths * self.frames_per_byte}
        return self.step(text.new_zeros(len(xs), self.mels), state)

    def step(self, mel: Tensor, state: Nest) -> tuple[Frame, Nest]:
        heard = torch.cat([self.prenet(mel), state["read"], state["speaker"]], -1)
        query, attention_c = self.attention_cell(heard, (state["attention_h"], state["attention_c"]))
        weights = self.attention(query, state["keys"], state["looked"], state["padding"])
        read = (weights[:, None] @ state["text"])[:, 0]
        h, c = self.decoder_cell(torch.cat([query, read], -1), (state["decoder_h"], state["decoder_c"]))
        frame = {"mel": self.to_mel(torch.cat([h, read], -1)), "alignment": weights}
        return frame, {
            **state,
            "looked": state["looked"] + weights,
            "read": read,
            "frames_left": state["frames_left"] - 1,
            "attention_h": query,
            "attention_c": attention_c,
            "decoder_h": h,
            "decoder_c": c,
        }

    def done(self, frame: Frame, state: Nest) -> Tensor:
        # A trained decoder would read a stop gate here. This one speaks at a fixed pace.
        return state["frames_left"] <= 0


class Vocoder(nn.Module):
    """Draws the samples between one mel frame and the next, each from the one before it."""

    def __init__(self, width: int = 512, mels: int = 80, samples_per_frame: int = 256, seed: int = 0) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.samples_per_frame = samples_per_frame
        self.condition = nn.Linear(mels, width)
        self.embed = nn.Embedding(LEVELS, width)
        self.cell = nn.GRUCell(width, width)
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, LEVELS))

    def initial_state(self, n: int) -> Nest:
        return {
            "h": torch.zeros(n, self.cell.hidden_size),
            "level": torch.full((n,), LEVELS // 2),
            "condition": torch.zeros(n, self.cell.input_size),
            "started": torch.zeros(n, dtype=torch.bool),
        }

    def step(self, frame: Frame, state: Nest, rng: Any) -> tuple[Tensor, Nest, Tensor]:
        h, level, condition = state["h"], state["level"], self.condition(frame["mel"])
        levels = []
        for sample in range(self.samples_per_frame):
            between = torch.lerp(state["condition"], condition, sample / self.samples_per_frame)
            h = self.cell(self.embed(level) + between, h)
            level = rng.categorical(self.head(h))
            levels.append(level)
        # The first frame has none before it, so its samples only warm the state up.
        emit = state["started"][:, None].expand(-1, self.samples_per_frame)
        state = {"h": h, "level": level, "condition": condition, "started": torch.ones_like(state["started"])}
        return torch.stack(levels, 1), state, emit

    def decode(self, levels: Tensor) -> list[int]:
        """16-bit PCM."""
        companded = 2 * levels / (LEVELS - 1) - 1
        wave = companded.sign() * (LEVELS ** companded.abs() - 1) / (LEVELS - 1)
        return (wave * 32767).round().long().tolist()
