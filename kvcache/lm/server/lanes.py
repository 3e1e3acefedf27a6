"""Decoding. A lane takes one step at a time for the sequences in it."""

from typing import Any, NamedTuple

import mlx.core as mx

from .sampling import Draw
from .sequence import Sequence
from .stores import Caches, Store, Track

_ROOM_AHEAD = 16  # tokens reserved at a time
_TIDY_EVERY = 512  # steps


class Lane:
    """A sequence joins with all but its last token fed."""

    def __init__(self, first: Sequence, capacity: int | None) -> None:
        self.rows, self.capacity = [first], capacity or 2**62

    def full(self) -> list[Sequence]:
        """The rows that want another token, and have reached the capacity."""
        return [row for row in self.rows if len(row.tokens) > self.capacity]

    def reserve(self) -> bool:
        """Make sure of room for the next step."""
        raise NotImplementedError

    def step(self) -> None:
        raise NotImplementedError

    def settle(self) -> None:
        """Send any tokens that have been computed ahead."""

    def tracks_of(self, row: Sequence) -> list[Track]:
        """The row's caches, for storing. It stays in the lane."""
        return row.tracks

    def remove(self, leaving: list[Sequence]) -> None:
        self.rows = [row for row in self.rows if row not in leaving]


class _Ahead(NamedTuple):
    tokens: mx.array
    draws: list[Draw | None]


class Batch(Lane):
    """Builds each step while the one before it runs, so tokens are sent one step late."""

    def __init__(self, first: Sequence, capacity: int | None) -> None:
        super().__init__(first, capacity)
        self._store: Store = first.tracks[0].store
        self._caches: Caches = self._take(first)
        self._merged = False
        """A lone sequence keeps its own caches, since some models cannot run any other way."""
        self._ahead: _Ahead | None = None
        self._n_reserved = self._n_steps = 0

    @staticmethod
    def _take(row: Sequence) -> Caches:
        caches, row.tracks[0].caches = row.tracks[0].caches, []
        return caches

    def add(self, row: Sequence) -> None:
        """The batch must have been settled."""
        self.rows.append(row)
        pairs = list(zip(self._caches, self._take(row), strict=True))
        if self._merged:
            # The layers of one model make each change together, so the two must not alternate.
            joining = [cache.merge([cache]) for _, cache in pairs]
            for cache, other in zip(self._caches, joining, strict=True):
                cache.extend(other)
        else:
            self._caches = [cache.merge([cache, other]) for cache, other in pairs]
        self._merged, self._n_reserved = True, 0

    def tracks_of(self, row: Sequence) -> list[Track]:
        index = self.rows.index(row)
        caches = [cache.extract(index) for cache in self._caches] if self._merged else self._caches
        return [Track(self._store, caches, row.n_fed)]

    def remove(self, leaving: list[Sequence]) -> None:
        staying = [i for i, row in enumerate(self.rows) if row not in leaving]
        super().remove(leaving)
        if not staying:
            self._caches, self._ahead = [], None
            return
        for cache in self._caches:
            cache.filter(staying)
        if (ahead := self._ahead) is not None:
            self._ahead = _Ahead(ahead.tokens[mx.array(staying)], [ahead.draws[i] for i in staying])

    def reserve(self) -> bool:
        for n_tokens in (_ROOM_AHEAD, 1):
            if not self._n_reserved and self._store.reserve(self._caches, n_tokens):
                self._n_reserved = n_tokens
        return self._n_reserved > 0

    def step(self) -> None:
        rows, previous = self.rows, self._ahead
        if previous is not None and (
            all(row.n_left == 1 for row in rows) or any(row.n_fed >= self.capacity for row in rows)
        ):
            return self.settle()
        inputs = previous.tokens if previous else mx.array([row.tokens[-1] for row in rows])
        logits = self._store.forward(inputs[:, None], self._caches)[:, -1]
        self._n_reserved -= 1
        draws: list[Draw | None] = []
        for i, row in enumerate(rows):
            row.tracks[0].n_fed += 1
            if row.sampler.plain:
                draws.append(None)
                continue
            unsent = previous.draws[i] if previous else None
            state = unsent.state if unsent else row.sampler.state
            draws.append(
                row.sampler.draw(logits[i : i + 1], row.tokens, unsent and unsent.token, state)
            )
        tokens = mx.argmax(logits, axis=-1)
        if any(draws):
            parts = [draw.token if draw else tokens[i : i + 1] for i, draw in enumerate(draws)]
            tokens = mx.concatenate(parts)
        mx.async_eval(tokens, draws)
        self.settle()
        self._ahead = _Ahead(tokens, draws)
        self._n_steps += 1
        if self._n_steps % _TIDY_EVERY == 0:
            mx.eval([cache.state for cache in self._caches])
            mx.clear_cache()

    def settle(self) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            tokens: Any = ahead.tokens.tolist()
            for row, token, draw in zip(self.rows, tokens, ahead.draws, strict=True):
                if not row.finished:
                    row.send(token, draw)


class Speculation(Lane):
    """The draft only says which tokens to check at once. Each is still the model's own draw, from
    the random state that plain decoding would have had, so the draft changes no reply.
    """

    def __init__(self, first: Sequence, capacity: int | None, n_draft: int) -> None:
        super().__init__(first, capacity)
        self._most = self._n_draft = n_draft

    def reserve(self) -> bool:
        (row,) = self.rows
        most = max(min(self._most, row.n_left - 1, self.capacity - len(row.tokens)), 0)
        self._n_draft = most
        return all(track.reserve_to(len(row.tokens) + most) for track in row.tracks)

    def step(self) -> None:
        (row,) = self.rows
        main, draft = row.tracks
        known = min(main.store.vocabulary, draft.store.vocabulary)
        inputs, guesses = mx.minimum(mx.array(row.tokens[draft.n_fed :]), known - 1), []
        for _ in range(self._n_draft):
            inputs = mx.argmax(draft.feed(inputs)[-1:, :known], axis=-1)
            mx.async_eval(inputs)
            guesses.append(inputs)
        inputs = mx.concatenate([mx.array(row.tokens[-1:], mx.uint32), *guesses])
        logits, draws, state = main.feed(inputs), [], row.sampler.state
        for i in range(inputs.size):
            draws.append(row.sampler.draw(logits[i : i + 1], row.tokens, inputs[1 : i + 1], state))
            state = draws[-1].state
        mx.eval(draws, inputs)
        checked: Any = inputs.tolist()
        for draw, guess in zip(draws, [*checked[1:], None], strict=True):
            token: Any = draw.token.item()
            row.send(token, draw)
            if row.finished or token != guess:
                break
        for track in row.tracks:
            track.trim_to(len(row.tokens) - 1)
