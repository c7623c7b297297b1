"""The plain loop of an encoder-decoder: transformers' own `generate`, on one query at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from stepline.ipc.settings import StageSettings
from stepline.workers.hf.checkpoint import load_model
from stepline.workers.hf.seq2seq.options import Options, text_options
from stepline.workers.models.rng import Rng, stage_keys
from stepline.workers.values import Value


class PlainSeq2Seq:
    """Called as a `PlainLoop` is."""

    def __init__(self, settings: StageSettings, index: int, device: torch.device) -> None:
        self._index, self.truncated = index, False
        self._model, self._options, values = self._load(settings)
        self.dtype: torch.dtype = self._model.to(device).dtype
        self.stop_tokens = list(self._options.stop)
        self.steer: Callable[[int, int, Tensor, float | None], int] | None = None
        self.can_be_steered = self._options.beams == 1
        # The stage's own draws take the place of transformers'.
        unset = dict.fromkeys(("temperature", "top_k", "top_p", "max_length", "max_new_tokens"))
        unset |= dict.fromkeys(("length_penalty", "early_stopping") * (self._options.beams == 1))
        unset |= dict.fromkeys(("min_length",) * (values["min_new_tokens"] is not None))
        self._model.generation_config = transformers.GenerationConfig()
        ends = {"eos_token_id": self.stop_tokens or None, "pad_token_id": 0, "do_sample": False}
        vars(self._model.generation_config).update(values | unset | ends)

    def outputs(self, xs: list[Any], key: int, context: dict[str, Tensor], max_steps: int | None) -> Iterator[Value]:
        limit = min(self._options.max_steps, max_steps or self._options.max_steps)
        steps = torch.cat(xs) if xs else torch.zeros(0)
        self._tokens, self.truncated = self._run(steps, stage_keys(torch.tensor([key]), self._index), limit)
        tokens = torch.tensor(self._tokens, dtype=torch.int64)[:, None]
        if not self._options.logprobs:
            yield from tokens
            return
        for token, logprob in zip(tokens, self._log_probabilities(self._tokens)[0][:, None], strict=False):
            yield {"token": token, "logprob": logprob}

    def near_tie(self, tokens: list[int], step: int, tolerance: float) -> str | None:
        """Why rounding may have led to these tokens, which differ from those of the last run from `step` on."""
        return self._near_tie(tokens, self._tokens, step, tolerance)

    def _near_tie(self, found: list[int], expected: list[int], step: int, tolerance: float) -> str | None:
        ours, theirs = map(self._log_probabilities, (found, expected))
        shared = min(step, len(ours[0]) - 1, len(theirs[0]) - 1)
        reach = tolerance * max(theirs[1], 1)
        if self._options.beams == 1 and (gap := abs(ours[0][shared] - theirs[0][shared])) <= reach:
            return f"two tokens were {gap:.1e} apart there"
        if (gap := abs(ours[0].mean() - theirs[0].mean())) <= reach:
            return f"the two outputs are {gap:.1e} apart in log-probability, for each token"
        return None

    def _load(self, settings: StageSettings) -> tuple[Any, Options, dict[str, Any]]:
        return (model := load_model(settings, "AutoModelForSeq2SeqLM")), *text_options(settings, model)

    def _run(self, xs: Tensor, keys: Tensor, max_steps: int) -> tuple[list[int], bool]:
        sampling, self._source, self._prompt = self._options.sampling, xs[None], list(self._options.prompt)
        warpers: list[Any] = []
        if sampling:
            warpers += [transformers.TemperatureLogitsWarper(float(sampling.temperature or 1))]
            warpers += [transformers.TopKLogitsWarper(int(sampling.top_k))] if sampling.top_k else []
            warpers += [transformers.TopPLogitsWarper(float(sampling.top_p))] if sampling.top_p else []

        def choose(tokens: Tensor, logits: Tensor) -> Tensor:
            token, draw, length = logits.argmax(-1), None, torch.tensor([tokens.shape[1]])
            if sampling:
                for warper in warpers:
                    logits = warper(tokens, logits)
                token, draw = Rng(keys, length).categorical(logits), float(Rng(keys, length).uniform())
            chosen = self.steer(tokens.shape[1] - 1, int(token), logits[0], draw) if self.steer else int(token)
            return torch.zeros_like(logits).index_fill(1, torch.tensor([chosen]), 1)

        return self._generate(max_steps, [choose] if sampling or self.steer else [])

    def _generate(self, max_steps: int, processors: list[Any], **more: Any) -> tuple[list[int], bool]:
        """The tokens that follow the prompt, and whether they are truncated."""
        whole = transformers.GenerationMixin.generate(
            self._model,
            self._source,
            decoder_input_ids=torch.tensor([self._prompt]),
            max_new_tokens=max_steps,
            logits_processor=transformers.LogitsProcessorList(processors),
            **({} if self._source.is_floating_point() else {"attention_mask": torch.ones_like(self._source)}),
            **more,
        )
        tokens = whole[0, len(self._prompt) :].tolist()
        has_stopped, was_made_to = tokens[-1] in self.stop_tokens, self._options.last_token is not None
        return tokens[: len(tokens) - has_stopped], not has_stopped or (was_made_to and len(tokens) == max_steps)

    def _forward(self, tokens: list[int]) -> Tensor:
        """The logits after each token of the prompt, and of these."""
        fed = torch.tensor([[*self._prompt, *tokens]], device=self._source.device)
        return self._model(self._source, decoder_input_ids=fed, use_cache=False).logits[0].float()

    @torch.no_grad()
    def _log_probabilities(self, tokens: list[int]) -> tuple[Tensor, float]:
        """Those of the tokens and of the stop after them, and the usual size of the best logit."""
        tokens = [*tokens, *self.stop_tokens[:1]][: self._options.max_steps]
        logits = self._forward(tokens[:-1])[len(self._prompt) - 1 :]
        return logits.log_softmax(1)[range(len(tokens)), tokens], float(logits.amax(1).abs().mean())
