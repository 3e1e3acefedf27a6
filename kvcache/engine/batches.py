"""Decoding. A running batch takes one step at a time for the sequences in it."""

from typing import Any, NamedTuple

import mlx.core as mx

from . import ranks
from .sampling import Draw
from .sequence import Sequence

_ROOM_AHEAD = 16  # tokens reserved at a time
_TIDY_EVERY = 512  # steps


class RunningBatch:
    """A sequence joins with all but its last token fed, and hands its caches over."""

    def __init__(self, first: Sequence) -> None:
        self.rows = [first]
        self._caches, first.caches = first.caches, []
        """The model's, and its draft's."""

    def reserve(self) -> bool:
        """Make sure of room for the next step."""
        raise NotImplementedError

    def step(self) -> None:
        raise NotImplementedError

    def settle(self) -> None:
        """Send any tokens that have been computed ahead."""

    def keep(self, row: Sequence) -> None:
        """Store the row for reuse. It stays in the batch."""
        row.keep(self._caches, self.rows.index(row))

    def remove(self, leaving: list[Sequence]) -> None:
        staying = [i for i, row in enumerate(self.rows) if row not in leaving]
        self.rows = [self.rows[i] for i in staying]
        if not staying:
            self._caches = []
        for cache in self._caches:
            cache.select(staying)


class _Ahead(NamedTuple):
    tokens: mx.array
    draws: list[Draw | None]


class PlainBatch(RunningBatch):
    """Builds each step while the one before it runs, so tokens are sent one step late."""

    def __init__(self, first: Sequence, capacity: int | None) -> None:
        super().__init__(first)
        self._capacity = capacity
        self._ahead: _Ahead | None = None
        self._n_reserved = self._n_steps = 0

    def add(self, row: Sequence) -> None:
        """The batch must have been settled."""
        self.rows.append(row)
        (cache,), row.caches = row.caches, []
        self._caches[0].join(cache)
        self._n_reserved = 0

    def remove(self, leaving: list[Sequence]) -> None:
        ahead, self._ahead = self._ahead, None
        staying = [i for i, row in enumerate(self.rows) if row not in leaving]
        super().remove(leaving)
        if staying and ahead is not None:
            self._ahead = _Ahead(ahead.tokens[mx.array(staying)], [ahead.draws[i] for i in staying])

    def reserve(self) -> bool:
        for n_tokens in (_ROOM_AHEAD, 1):
            if not self._n_reserved and ranks.everywhere(self._caches[0].reserve(n_tokens)):
                self._n_reserved = n_tokens
        return self._n_reserved > 0

    def step(self) -> None:
        rows, (cache,) = self.rows, self._caches
        if self._ahead and (
            all(row.n_left == 1 for row in rows) or max(cache.offsets) == self._capacity
        ):
            return self.settle()
        inputs = self._ahead.tokens if self._ahead else mx.array([row.tokens[-1] for row in rows])
        logits: Any = cache.forward(inputs[:, None])
        logits = logits[:, 0]
        self._n_reserved -= 1
        if any(row.sampler.constrained for row in rows):
            mx.async_eval(logits)  # The device works on this step while its masks are made.
            self.settle()
        draws = [self._draw(i, logits) for i in range(len(rows))]
        tokens = mx.argmax(logits, axis=-1)
        if any(draws):
            parts = [draw.token if draw else tokens[i : i + 1] for i, draw in enumerate(draws)]
            tokens = mx.concatenate(parts)
        mx.async_eval(tokens, draws)
        self.settle()
        self._ahead = _Ahead(tokens, draws)
        self._n_steps += 1
        if self._n_steps % _TIDY_EVERY == 0:
            mx.eval(cache.pending())
            mx.clear_cache()

    def _draw(self, index: int, logits: mx.array) -> Draw | None:
        row = self.rows[index]
        if (sampler := row.sampler).plain or row.finished:
            return None
        unsent = self._ahead.draws[index] if self._ahead else None
        state, own = unsent.state if unsent else sampler.state, logits[index : index + 1]
        return sampler.draw(own, row.tokens, unsent and unsent.token, state, *sampler.masks())

    def settle(self) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            tokens: Any = ahead.tokens.tolist()
            for row, token, draw in zip(self.rows, tokens, ahead.draws, strict=True):
                if not row.finished:
                    row.send([(token, draw)])


class DraftedBatch(RunningBatch):
    """One row. The draft only says which tokens to check at once. Each is still the model's own
    draw, from the random state that plain decoding would have had, so the draft changes no reply.
    """

    def __init__(self, first: Sequence, n_draft: int) -> None:
        super().__init__(first)
        self._most = self._n_draft = n_draft

    def reserve(self) -> bool:
        (row,) = self.rows
        self._n_draft = min(self._most, row.n_left - 1)
        stop = len(row.tokens) + self._n_draft
        return ranks.everywhere(all(c.reserve(stop - c.offsets[0]) for c in self._caches))

    def step(self) -> None:
        (row,), sampler = self.rows, self.rows[0].sampler
        inputs = mx.concatenate([mx.array(row.tokens[-1:], mx.uint32), *self._guess(row)])
        logits: Any = self._caches[0].forward(inputs[None], n_logits=inputs.size)
        mx.async_eval(logits)
        guesses: Any = inputs[1:].tolist()
        draws, state = [], sampler.state
        for i, mask in enumerate(sampler.masks(guesses)):
            draws.append(sampler.draw(logits[:, i], row.tokens, inputs[1 : i + 1], state, mask))
            state = draws[-1].state
        mx.eval(draws)
        accepted: list[tuple[Any, Draw]] = []
        for draw, guess in zip(draws, [*guesses, None], strict=False):
            accepted.append((draw.token.item(), draw))
            if accepted[-1][0] != guess:
                break
        row.send(accepted)
        for cache in self._caches:
            cache.trim([max(cache.offsets[0] - (len(row.tokens) - 1), 0)])

    def _guess(self, row: Sequence) -> list[mx.array]:
        draft, known = self._caches[1], min(driver.vocabulary for driver in row.drivers)
        inputs, guesses = mx.minimum(mx.array(row.tokens[draft.offsets[0] :]), known - 1), []
        for _ in range(self._n_draft):
            logits: Any = draft.forward(inputs[None])
            inputs = mx.argmax(logits[:, 0, :known], axis=-1)
            mx.async_eval(inputs)
            guesses.append(inputs)
        return guesses
