"""The plain loop of Whisper: each attempt at a window goes through transformers' features, rules and `generate`."""

from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor

from stepline.ipc.settings import StageSettings
from stepline.workers.hf.checkpoint import load_model
from stepline.workers.hf.seq2seq.options import Options
from stepline.workers.hf.seq2seq.reference import PlainSeq2Seq
from stepline.workers.hf.seq2seq.scheduler import Attempt, Decoded
from stepline.workers.hf.whisper.attempts import transcribe
from stepline.workers.hf.whisper.options import DETECT, speech_options
from stepline.workers.hf.whisper.search import draw
from stepline.workers.hf.whisper.stage import features


class PlainWhisper(PlainSeq2Seq):
    def __init__(self, settings: StageSettings, index: int, device: torch.device) -> None:
        super().__init__(settings, index, device)
        self.can_be_steered = False

    def near_tie(self, tokens: list[int], step: int, tolerance: float) -> str | None:
        if self._attempts > 1:
            return "the window took several attempts, and the later ones magnify rounding"
        if not (tokens and self._tokens):
            return None
        languages = int(self._speech.timestamps and bool(self._speech.languages))
        return self._near_tie(tokens[languages:], self._tokens[languages:], max(0, step - languages), tolerance)

    def _load(self, settings: StageSettings) -> tuple[Any, Options, dict[str, Any]]:
        model = load_model(settings, "AutoModelForSpeechSeq2Seq")
        options, self._speech, values = speech_options(settings, model)
        return model, options, values

    def _run(self, xs: Tensor, keys: Tensor, max_steps: int) -> tuple[list[int], bool]:
        attempts, decoded, self._attempts = transcribe(self._speech, len(xs), max_steps), None, 0
        while True:
            try:
                attempt = attempts.send(decoded)  # type: ignore[arg-type]
            except StopIteration as end:
                return end.value
            decoded, self._attempts = self._attempt(xs, attempt), self._attempts + 1

    def _attempt(self, frames: Tensor, attempt: Attempt) -> Decoded:
        speech, model, prompt = self._speech, self._model, list(self._options.prompt)
        self._source = features(model.config, frames[attempt.first_step :]).to(model.device, model.dtype)
        self._prompt = prompt[:1]
        first = self._forward([])[0]
        self._prompt = [
            max(speech.languages.values(), key=first.tolist().__getitem__) if token == DETECT else token
            for token in prompt
        ]

        def sample(tokens: Tensor, logits: Tensor) -> Tensor:
            token = draw(logits, torch.tensor([attempt.retry]), torch.tensor([tokens.shape[1]]))
            return torch.zeros_like(logits).index_fill(1, token, 1)

        rules: Any = SimpleNamespace(
            no_timestamps_token_id=speech.no_timestamps,
            eos_token_id=speech.end,
            max_initial_timestamp_index=speech.latest_first_timestamp,
        )
        processors: list[Any] = [transformers.WhisperTimeStampLogitsProcessor(rules, len(prompt))] * speech.timestamps
        if attempt.retry:
            tokens, is_truncated = self._generate(attempt.max_steps, [*processors, sample], num_beams=1)
        else:
            tokens, is_truncated = self._generate(attempt.max_steps, processors)
        logprob = self._log_probabilities(tokens)[0][: len(tokens) + (not is_truncated)].sum()
        return Decoded(
            self._prompt, tokens, is_truncated, [float(logprob), float(first.softmax(0)[speech.no_timestamps - 1])]
        )
