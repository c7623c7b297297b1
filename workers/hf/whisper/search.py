"""What Whisper adds to the choice of a token: its language, the rules of its timestamps, and sampling to try again."""

import torch
from torch import Tensor

from stepline.workers.hf.seq2seq.network import Network
from stepline.workers.hf.seq2seq.options import Options
from stepline.workers.hf.seq2seq.search import FREE, LANGUAGE, RETRY, Rows, Search
from stepline.workers.hf.whisper.options import DETECT, Speech
from stepline.workers.models.rng import Rng

_TEMPERATURE_PER_RETRY = 0.2


def draw(logits: Tensor, retry: Tensor, length: Tensor) -> Tensor:
    """A token at the temperature of each row's retry. The draws are the same for every query."""
    return Rng(retry, length).categorical(logits.float() / (_TEMPERATURE_PER_RETRY * retry.clamp(min=1))[:, None])


class SpeechSearch(Search):
    """A row's second note is the probability that its window has no speech."""

    keeps_scores = True

    def __init__(self, network: Network, options: Options, speech: Speech, slots: int) -> None:
        super().__init__(network, options, slots)
        self._speech, self._languages = speech, self._tensor(sorted(speech.languages.values()))

    def _forced(self, rows: Rows, logits: Tensor, totals: Tensor | None) -> Tensor:
        assert totals is not None
        forced, beams = super()._forced(rows, logits, totals), self._options.beams
        no_speech = (logits[::beams, self._speech.no_timestamps - 1] - totals[::beams]).exp()
        rows.notes[:, 1] = no_speech.where(rows.length == 1, rows.notes[:, 1])
        asked = rows.plan[:, LANGUAGE]
        forced = asked.where((asked > 0) & (rows.length == 1), forced)
        if DETECT not in self._options.prompt:
            return forced
        return forced.where(forced != DETECT, self._languages[logits[::beams, self._languages].argmax(1)])

    def _ban(self, rows: Rows, logits: Tensor) -> None:
        super()._ban(rows, logits)
        if self._speech.timestamps:
            self._ban_for_timestamps(rows, logits)

    def _ban_for_timestamps(self, rows: Rows, logits: Tensor) -> None:
        """Text stands between two timestamps, which never go back, and the output starts with one."""
        speech, first, length = self._speech, self._speech.no_timestamps + 1, rows.length[:, None, None]
        others, stamps = logits[:, :, :first], logits[:, :, first:]
        steps, times = length - len(self._options.prompt), torch.arange(stamps.shape[2], device=self._device)
        # [n, beams, capacity + 1]: the time of each timestamp so far, and something negative for any other token.
        past = (rows.tokens - first).masked_fill(torch.arange(rows.tokens.shape[2], device=self._device) >= length, -1)
        last, before = (past.take_along_dim((length - back).clamp(min=0), 2) >= 0 for back in (1, 2))
        has_opened = last & (before | (steps < 2))
        has_closed = last & ~has_opened
        latest = past.amax(2, keepdim=True)
        is_banned = has_opened | (times < latest + ~has_closed)
        if speech.latest_first_timestamp is not None:
            is_banned |= (steps == 0) & (times > speech.latest_first_timestamp)
        stamps.masked_fill_(is_banned, -torch.inf)
        others[:, :, speech.no_timestamps].fill_(-torch.inf)
        others[:, :, : speech.end].masked_fill_(has_closed, -torch.inf)
        prefers_time = stamps.float().logsumexp(2, keepdim=True) > others.amax(2, keepdim=True)
        others.masked_fill_(prefers_time | (steps == 0), -torch.inf)

    def _draw(self, rows: Rows, logits: Tensor) -> Tensor:
        """A drawn token is forced, so that of several beams only one goes on."""
        retry = rows.plan[:, RETRY]
        return draw(logits, retry, rows.length).masked_fill(retry == 0, FREE)
