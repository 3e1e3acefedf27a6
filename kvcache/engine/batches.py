"""Decoding. A running batch takes one pass at a time for the sequences in it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from . import draft_model, ranks
from .costs import MOST_TOKENS, Pace
from .drafts import Draft
from .errors import RequestError
from .metrics import Metrics
from .models import Loaded
from .sampling import Draw
from .sequence import Sequence

_ROOM_AHEAD = 16  # tokens reserved at a time
_TIDY_EVERY = 512  # passes


class _Ahead(NamedTuple):
    tokens: mx.array
    draws: list[Draw | None]


class RunningBatch:
    """A sequence joins with all but its last token fed, and hands its caches over.

    A plain step is built while the one before it runs, so its tokens are sent one step late. A
    pass that verifies drafts is waited for, since the next one starts where they went wrong.
    """

    def __init__(
        self, first: Sequence, loaded: Loaded, metrics: Metrics, reclaim: Callable[[], bool]
    ) -> None:
        self.rows, self._loaded, self._metrics, self._reclaim = [first], loaded, metrics, reclaim
        self._caches, first.caches = first.caches, []
        """The model's, and its draft's."""
        self._pace = loaded.costs and Pace(loaded.costs)
        self._ahead: _Ahead | None = None
        self._n_reserved = self._n_passes = 0

    def add(self, row: Sequence) -> None:
        """The batch must have been settled."""
        self.rows.append(row)
        joining, row.caches = row.caches, []
        for cache, other in zip(self._caches, joining, strict=True):
            cache.join(other)
        self._n_reserved = 0

    def keep(self, row: Sequence) -> None:
        """Store the row for reuse. It stays in the batch."""
        row.keep(self._caches, self.rows.index(row))

    def remove(self, leaving: list[Sequence]) -> None:
        ahead, self._ahead = self._ahead, None
        staying = [i for i, row in enumerate(self.rows) if row not in leaving]
        self.rows = [self.rows[i] for i in staying]
        if not staying:
            self._caches = []
        for cache in self._caches:
            cache.select(staying)
        if staying and ahead is not None:
            self._ahead = _Ahead(ahead.tokens[mx.array(staying)], [ahead.draws[i] for i in staying])

    def reserve(self) -> bool:
        """Make sure of room for a plain step."""
        for n_tokens in (_ROOM_AHEAD, 1):
            if not self._n_reserved and ranks.everywhere(self._caches[0].reserve(n_tokens)):
                self._n_reserved = n_tokens
        return self._n_reserved > 0

    def step(self) -> None:
        rows, (cache, *draft_cache) = self.rows, self._caches
        room = (self._loaded.limits.capacity or 2**62) - max(cache.offsets)
        if self._ahead and (not room or all(row.n_left == 1 for row in rows)):
            return self.settle()
        if draft_cache:
            self.settle()
        width, drafts = 1, list[Draft]()
        most = min(self._loaded.widest, MOST_TOKENS // len(rows), room, cache.most_drafts + 1)
        if self._pace and most > 1 and any(row.drafter for row in rows):
            width, drafts = self._pace.plan(self._draft, most, self.settle if self._ahead else None)
        if not any(row.finished for row in rows):
            if width > 1 and self._has_room_for(width):
                self._verify(width, [draft.tokens[: width - 1] for draft in drafts])
            else:
                self._step_plainly()
            self._metrics.passes.inc()
            self._n_passes += 1
        if draft_cache:
            draft_model.take_back(rows, *draft_cache)
        if self._n_passes % _TIDY_EVERY == _TIDY_EVERY - 1:
            mx.eval(cache.pending())
            mx.clear_cache()

    def _draft(self, most: int) -> list[Draft]:
        drafts = [row.draft(most) for row in self.rows]
        if len(self._caches) > 1 and (costs := self._loaded.costs):
            return draft_model.improved(drafts, self.rows, self._caches[1], costs, most)
        return drafts

    def _has_room_for(self, width: int) -> bool:
        while not ranks.everywhere(self._caches[0].reserve(width)):
            if not self._reclaim():
                return False
        self._n_reserved = 0
        return True

    def _verify(self, width: int, guesses: list[list[int]]) -> None:
        """A row with a shorter draft is filled up with its last token, and takes that back."""
        rows, cache = self.rows, self._caches[0]
        inputs = [[row.tokens[-1], *own] for row, own in zip(rows, guesses, strict=True)]
        padded = mx.array([own + own[-1:] * (width - len(own)) for own in inputs], mx.uint32)
        logits: Any = cache.forward(padded, n_logits=width)
        if any(row.sampler.constrained for row in rows):
            mx.async_eval(logits)  # The device works on this pass while its masks are made.
        draws = [
            None if row.sampler.plain else row.sampler.draw_along(logits[i], row.tokens, guesses[i])
            for i, row in enumerate(rows)
        ]
        likeliest: Any = None if all(draws) else mx.argmax(logits, axis=-1)
        mx.eval(likeliest, draws)
        self._loaded.watch.confirm(draws[0].tokens if draws[0] else likeliest)
        listed: Any = likeliest is not None and likeliest.tolist()
        for i, (row, draw, own) in enumerate(zip(rows, draws, guesses, strict=True)):
            drawn: Any = draw.tokens.tolist() if draw else listed[i]
            n_right, n_before = 0, len(row.tokens)
            while n_right < min(len(own), len(drawn) - 1) and drawn[n_right] == own[n_right]:
                n_right += 1
            _send(row, drawn[: n_right + 1], draw)
            self._metrics.drafted.inc(len(own))
            self._metrics.accepted.inc(len(row.tokens) - n_before - 1)
        cache.trim([n - len(row.tokens) + 1 for row, n in zip(rows, cache.offsets, strict=True)])

    def _step_plainly(self) -> None:
        rows, ahead = self.rows, self._ahead
        inputs = ahead.tokens if ahead else mx.array([row.tokens[-1] for row in rows])
        logits: Any = self._caches[0].forward(inputs[:, None])
        logits = logits[:, 0]
        self._n_reserved -= 1
        if any(row.sampler.constrained for row in rows):
            mx.async_eval(logits)
            self.settle()
        draws = [self._draw(i, logits) for i in range(len(rows))]
        tokens = mx.argmax(logits, axis=-1)
        if any(draws):
            parts = [draw.tokens if draw else tokens[i : i + 1] for i, draw in enumerate(draws)]
            tokens = mx.concatenate(parts)
        mx.async_eval(tokens, draws)
        self.settle()
        self._ahead = _Ahead(tokens, draws)

    def _draw(self, index: int, logits: mx.array) -> Draw | None:
        row = self.rows[index]
        if (sampler := row.sampler).plain or row.finished:
            return None
        unsent = self._ahead.draws[index] if self._ahead else None
        state, own = unsent.state if unsent else sampler.state, logits[index : index + 1]
        return sampler.draw(own, row.tokens, unsent and unsent.tokens, state)

    def settle(self) -> None:
        """Send any tokens that have been computed ahead."""
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            self._loaded.watch.confirm(ahead.tokens)
            tokens: Any = ahead.tokens.tolist()
            for row, token, draw in zip(self.rows, tokens, ahead.draws, strict=True):
                if not row.finished:
                    _send(row, [token], draw)


def _send(row: Sequence, tokens: list[int], draw: Draw | None) -> None:
    """A constraint that gives up leaves the caches sound, so the other rows go on."""
    try:
        row.send(tokens, draw)
    except RequestError as error:
        row.finished, row.failure = True, error.with_traceback(None)
