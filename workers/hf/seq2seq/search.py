"""Choosing tokens as `generate()` does: greedily, by sampling or by beam search, with each query at its own step.

A step takes tensors and changes tensors. It reads no value on the host, so that a CUDA graph can hold it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stepline.workers.hf import sampling
from stepline.workers.hf.seq2seq.network import Network
from stepline.workers.hf.seq2seq.ops import GROUP, Places
from stepline.workers.hf.seq2seq.options import Options
from stepline.workers.models.rng import Rng

# The columns of `Rows.plan`:
START = 0  # where its keys and values start in the pool
SOURCE = 1  # the positions that the encoder gave
LIMIT = 2  # the most tokens that it may reach
KEY = 3  # the seed of its random draws
RETRY = 4  # how often it has been tried before
LANGUAGE = 5  # for Whisper, the token of the language that the query asks for, or 0

LOGPROBS = 2
FREE = -1
"""In the place of a token: none is forced, or any will do."""


class Rows(NamedTuple):
    """The state of some queries. Tokens and lengths include the decoder's prompt."""

    plan: Tensor
    length: Tensor
    is_done: Tensor
    tokens: Tensor
    """`[n, beams, capacity + 1]`. A query that is done writes just past its end."""
    scores: Tensor
    """`[n, beams]`: each beam's log-probability, best first."""
    lanes: Tensor
    finished: Tensor
    """`[n, beams]`: the best scores of the beams that have ended, under the length penalty."""
    best: Tensor
    """The tokens of the best beam that has ended."""
    best_length: Tensor
    notes: Tensor
    """The result's log-probability, where that is known, and a number that a subclass may keep.

    Under `logprobs`, each token's follows, from the column `LOGPROBS` on.
    """


class Search:
    """Holds a row of state for each slot, and one more, which is always done and pads a batch."""

    keeps_scores = False
    """Whether a search without beams adds up its log-probabilities too."""

    def __init__(self, network: Network, options: Options, slots: int) -> None:
        self._network, self._options, self._device = network, options, network.device.torch_device
        beams, size, tensor = options.beams, options.capacity + 1, self._tensor
        prompt = [options.prompt[0], *[0] * options.capacity]  # The rest of it is forced, step by step.
        self._fresh = Rows(
            plan=tensor([[0] * (LANGUAGE + 1)]),
            length=tensor([1]),
            is_done=tensor([False], torch.bool),
            tokens=tensor([[prompt] * beams]),
            scores=tensor([[0] + [-torch.inf] * (beams - 1)], torch.float32),
            lanes=tensor([[[0] * options.capacity] * beams], torch.uint8),
            finished=tensor([[-torch.inf] * beams], torch.float32),
            best=tensor([prompt]),
            best_length=tensor([len(options.prompt)]),
            notes=tensor([[0] * (LOGPROBS + size * options.logprobs)], torch.float32),
        )
        self._rows = Rows(*(row.repeat_interleave(slots + 1, 0) for row in self._fresh))
        self._rows.is_done[:] = True

        forced = [*options.prompt, *([] if options.first_token is None else [options.first_token])]
        self._forced_at = tensor(forced + [FREE] * (size - len(forced)))
        self._stop, self._banned, self._banned_first = map(tensor, (options.stop, options.banned, options.banned_first))
        longest = max(map(len, options.banned_sequences), default=0)
        self._sequences = tensor([[FREE] * (longest - len(each)) + list(each) for each in options.banned_sequences])

    def start(self, slots: Tensor, plan: Tensor) -> None:
        for table, row in zip(self._rows, self._fresh._replace(plan=plan), strict=True):
            table.index_copy_(0, slots, row.expand(len(slots), *row.shape[1:]))

    def running(self, slots: Tensor) -> Tensor:
        return slots[~self._rows.is_done[slots]]

    def results(self, slots: Tensor, columns: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Whether each query is done, the length and the first tokens of its result so far, and its notes."""
        rows = self._rows
        length, tokens = (rows.best_length, rows.best) if self._options.beams > 1 else (rows.length, rows.tokens[:, 0])
        return rows.is_done[slots], length[slots], tokens[:, :columns][slots].int(), rows.notes[slots]

    def step(self, slots: Tensor, retries: bool = False) -> None:
        """Add a token to each of these queries that is not done. `retries` says that some have been tried before."""
        options, network = self._options, self._network
        rows = Rows(*(table.index_select(0, slots) for table in self._rows))
        last = rows.tokens.take_along_dim(rows.length[:, None, None] - 1, 2)[:, :, 0]
        positions = (rows.length - 1).masked_fill(rows.is_done, -1)
        logits = network.step(last, Places(rows.plan[:, START], rows.plan[:, SOURCE], positions, rows.lanes))

        # The logits stay as they are, since a pass over them costs as much as a layer. Less this, they are log-softmax.
        totals = network.ops.logsumexp(logits) if options.beams > 1 or self.keeps_scores else None
        forced = self._forced(rows, logits, totals)
        logprobs = logits.log_softmax(1, dtype=torch.float32) if options.logprobs else None
        history = rows.tokens.flatten(0, 1), (rows.length - 1)[:, None].expand_as(last).flatten()
        if options.repetition_penalty != 1:
            if options.beams > 1 and totals is not None:
                logits, totals = logits - totals[:, None], torch.zeros_like(totals)
            logits = sampling.penalize(logits, *history, options.repetition_penalty)
        if options.no_repeat_ngram_size:
            logits = sampling.ban_repeats(logits, *history, options.no_repeat_ngram_size)
        self._ban(rows, logits.view(len(slots), options.beams, -1))
        if options.renormalizes and options.beams > 1:
            totals = network.ops.logsumexp(logits)
        if options.sampling or retries:
            drawn = self._draw(rows, logits[:: options.beams, : network.vocabulary])
            forced = forced.where(forced != FREE, drawn)

        extend = self._extend_beams if options.beams > 1 else self._extend_one
        changed = extend(rows, logits, totals, forced)._replace(length=rows.length + ~rows.is_done)
        if logprobs is not None:
            chosen = changed.tokens[:, 0].gather(1, rows.length[:, None])
            rows.notes.scatter_(1, LOGPROBS + rows.length[:, None], logprobs.gather(1, chosen))
        for table, old, new in zip(self._rows, rows, changed, strict=True):
            if new is not old or table is self._rows.notes:
                table.index_copy_(0, slots, new)

    def _forced(self, rows: Rows, logits: Tensor, totals: Tensor | None) -> Tensor:
        """The token that each query must take now, or `FREE`."""
        forced, last = self._forced_at[rows.length], self._options.last_token
        return forced if last is None else forced.masked_fill(rows.length == rows.plan[:, LIMIT] - 1, last)

    def _ban(self, rows: Rows, logits: Tensor) -> None:
        """logits: [n, beams, padded vocabulary]."""
        options, length = self._options, rows.length[:, None, None]

        def ban(tokens: Tensor, is_banned: Tensor) -> None:
            spots = tokens.where(is_banned, logits.shape[2] - 1)  # The last is padding.
            logits.scatter_(2, spots.expand(*logits.shape[:2], -1), -torch.inf)

        if options.banned:
            logits.index_fill_(2, self._banned, -torch.inf)
        if options.banned_first:
            ban(self._banned_first, length == len(options.prompt) + (options.first_token is not None))
        if options.min_length > 1 and options.stop:
            ban(self._stop, length < options.min_length)
        if options.banned_sequences:
            before = self._sequences[:, :-1]
            at = length + torch.arange(-before.shape[1], 0, device=self._device)
            newest = rows.tokens.take_along_dim(at.clamp(min=0), 2).masked_fill(at < 0, FREE)
            ban(self._sequences[:, -1], ((newest[:, :, None] == before) | (before == FREE)).all(3))

    def _draw(self, rows: Rows, logits: Tensor) -> Tensor:
        """A sampled token for each query, or `FREE`."""
        assert self._options.sampling is not None
        rng = Rng(rows.plan[:, KEY], rows.length)
        return sampling.choose(logits, self._options.sampling, rng, self._network.is_fused)

    def _extend_one(self, rows: Rows, logits: Tensor, totals: Tensor | None, forced: Tensor) -> Rows:
        token = forced
        if not self._options.sampling:
            group = self._network.ops.peaks(logits).argmax(1)
            near = logits.view(len(logits), -1, GROUP).gather(1, group[:, None, None].expand(-1, 1, GROUP))
            token = forced.where(forced != FREE, near[:, 0].argmax(1).add(group, alpha=GROUP))
        token = token.clamp(max=self._network.vocabulary - 1)[:, None]  # NaN could choose the padding.
        if totals is not None:
            gained = logits.gather(1, token)[:, 0] - totals
            rows.notes[:, 0] += gained.where((forced == FREE) & ~rows.is_done, 0)
        tokens = rows.tokens.scatter(2, rows.length[:, None, None], token[:, None])
        return rows._replace(tokens=tokens, is_done=rows.is_done | self._ends(rows, token)[:, 0])

    def _extend_beams(self, rows: Rows, logits: Tensor, totals: Tensor | None, forced: Tensor) -> Rows:
        assert totals is not None
        options, beams, at = self._options, self._options.beams, rows.length[:, None, None]
        scores, parents, tokens = self._candidates(rows, logits, totals, forced)
        ends = self._ends(rows, tokens)

        # Only one of the best `beams` candidates may become a result.
        steps = (rows.length + 1 - len(options.prompt))[:, None].float()
        ended = (scores / steps**options.length_penalty).where(ends & ~rows.is_done[:, None], -torch.inf)[:, :beams]
        top, winner = ended.max(1, keepdim=True)
        best = rows.tokens.take_along_dim(parents.gather(1, winner)[:, :, None], 1)
        best = best.scatter(2, at, tokens.gather(1, winner)[:, :, None])[:, 0]
        is_better = (top > rows.finished[:, :1]) | top.isnan()
        rows.notes[:, :1] = scores.gather(1, winner).where(is_better, rows.notes[:, :1])
        finished = torch.cat([rows.finished, ended], 1).topk(beams).values

        scores, kept = scores.masked_fill(ends, -torch.inf).topk(beams)
        parents, tokens = parents.gather(1, kept)[:, :, None], tokens.gather(1, kept)[:, :, None]
        if options.early_stopping == "never" and options.length_penalty > 0:
            steps = (rows.plan[:, LIMIT, None] - len(options.prompt)).float()
        is_settled = finished[:, -1:] > -torch.inf
        if options.early_stopping is not True:
            is_settled &= scores[:, :1] / steps**options.length_penalty <= finished[:, -1:]
        at = at.expand_as(tokens)
        return rows._replace(
            is_done=rows.is_done | (is_settled | (scores[:, :1] == -torch.inf))[:, 0],
            tokens=rows.tokens.take_along_dim(parents, 1).scatter_(2, at, tokens),
            scores=scores,
            lanes=rows.lanes.take_along_dim(parents, 1).scatter_(2, at - 1, parents.byte()),
            finished=finished,
            best=best.where(is_better, rows.best),
            best_length=(rows.length + 1).where(is_better[:, 0], rows.best_length),
        )

    def _candidates(self, rows: Rows, logits: Tensor, totals: Tensor, forced: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The scores, beams and tokens of each query's best continuations: so many that `beams` of them do not stop.

        The best k lie in the k groups of logits whose own best is highest, so only those groups are ranked.
        """
        n, beams = rows.scores.shape
        count, per_beam = max(2, 1 + len(self._stop)) * beams, logits.shape[1] // GROUP
        groups, offsets = logits.view(n, beams * per_beam, GROUP), rows.scores - totals.view(n, beams)
        peaks = (self._network.ops.peaks(logits).view(n, beams, per_beam) + offsets[:, :, None]).flatten(1)
        chosen = peaks.topk(min(count, peaks.shape[1]), sorted=False).indices
        near = groups.take_along_dim(chosen[:, :, None], 1) + offsets.gather(1, chosen // per_beam)[:, :, None]
        scores, spots = near.flatten(1).float().topk(count)
        group = chosen.gather(1, spots // GROUP)
        tokens = group % per_beam * GROUP + spots % GROUP

        # A forced token continues every beam, at no cost.
        is_free, each_beam = (forced == FREE)[:, None], torch.arange(count, device=self._device) % beams
        return (
            scores.where(is_free, functional.pad(rows.scores, (0, count - beams), value=-torch.inf)),
            (group // per_beam).where(is_free, each_beam),
            tokens.where(is_free, forced[:, None]).clamp(max=self._network.vocabulary - 1),
        )

    def _ends(self, rows: Rows, tokens: Tensor) -> Tensor:
        """Whether each of `[n, k]` next tokens would be the query's last."""
        length = rows.length[:, None]
        stops = (tokens[:, :, None] == self._stop).any(2) & (length >= len(self._options.prompt))
        return stops | (length + 1 >= rows.plan[:, LIMIT, None])

    def _tensor(self, values: object, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self._device)
