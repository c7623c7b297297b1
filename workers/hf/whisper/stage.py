"""Whisper as a stage."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepline.ipc.control import Kind, Load, ModelInfo
from stepline.ipc.layout import Layout
from stepline.ipc.settings import StageSettings
from stepline.workers.cuda.device import Device
from stepline.workers.errors import ModelError
from stepline.workers.hf.seq2seq.options import Options
from stepline.workers.hf.seq2seq.stage import Seq2SeqModel
from stepline.workers.hf.whisper.attempts import transcribe
from stepline.workers.hf.whisper.network import SpeechNetwork, feature_extractor
from stepline.workers.hf.whisper.options import FRAME, RATE, speech_options, window_frames
from stepline.workers.hf.whisper.search import SpeechSearch


def features(config: Any, frames: Tensor) -> Tensor:
    """What transformers makes of one window, as `float32[1, mel bins, frames]`."""
    samples = frames.flatten().cpu().numpy()
    with torch.device("cpu"):
        return feature_extractor(config)(samples, sampling_rate=RATE, return_tensors="pt").input_features


class WhisperModel(Seq2SeqModel):
    takes = Layout.parse(f"float32[{FRAME}]")
    _auto_class = "AutoModelForSpeechSeq2Seq"
    _network: SpeechNetwork

    def __init__(self, load: Load, device: Device) -> None:
        if load.settings.prompt is not None or load.settings.split:
            raise ModelError("prompt and split shape text, and Whisper takes audio; remove them")
        super().__init__(load, device)
        if device.stream:
            self._network.warm_up()

    def describe(self, sharers: int) -> ModelInfo:
        info = super().describe(sharers)
        traits = info.traits._replace(kind=Kind.WHISPER, languages=self._speech.languages)
        return replace(info, joins=True, traits=traits)

    def _configure(self, settings: StageSettings, original: Any) -> tuple[Options, int]:
        options, self._speech, _ = speech_options(settings, original)
        self._attempts = partial(transcribe, self._speech)
        return options, window_frames(settings, original.config)

    def _take_apart(self, original: Any) -> SpeechNetwork:
        return SpeechNetwork(original, self.device, self._options.capacity, self.settings.fuse == "auto")

    def _search(self, slots: int) -> SpeechSearch:
        return SpeechSearch(self._network, self._options, self._speech, slots)

    def _probes(self, original: Any, seeded: torch.Generator) -> list[tuple[Tensor, Tensor]]:
        """One is enough, as all windows have one length, and on a CPU each takes long."""
        frames = torch.randn(self._max_input // 2, FRAME, generator=seeded) / 10
        return [(frames, features(original.config, frames).to(original.dtype))]
