"""What a row keeps so that its state can go back: earlier states, and what the modules got since.

    tokens    ...  |  a  b  c  d  |  e  f  g  |  h        at most three spans
                   ^ state        ^ state     ^ state

To go back to just after f, the modules run again on e and f from the second state. Nothing here is
ever changed, so forks share it, and the rows of a batch refer to the batch's arrays.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, zip_longest
from typing import NamedTuple

import mlx.core as mx

from .modules import (
    MOST_PADDED,
    Arguments,
    Arrays,
    Replay,
    end_to_end,
    has_tokens,
    own_copy,
    part_of,
    rows_of,
    stacked,
)

_MOST_SPANS = 3


class Fed(NamedTuple):
    """The first `n_tokens` in one row of what each module got in one pass."""

    arguments: list[Arguments]
    row: int
    n_tokens: int


class Span(NamedTuple):
    start: int
    arrays: Arrays
    row: int
    fed: tuple[Fed, ...] = ()


History = tuple[Span, ...]


class State(NamedTuple):
    arrays: Arrays
    histories: tuple[History, ...]
    offsets: tuple[int, ...] | None = None
    """Where it is valid. None if it was last written from outside a pass."""


def ranges_alike(keys: Sequence[Hashable]) -> Iterator[slice]:
    """The runs of rows that have equal keys."""
    start = 0
    for _, run in groupby(keys):
        yield slice(start, start := start + len(list(run)))


def with_span(history: History, span: Span) -> History:
    spans = (*(old for old in history if old.start < span.start), span)
    if len(spans) <= _MOST_SPANS:
        return spans
    # The second becomes the oldest in time, and the newest serves a trim within the last pass.
    *older, kept, dropped, newest = spans
    return (*older, kept._replace(fed=kept.fed + dropped.fed), newest)


def continued(history: History, fed: Fed) -> History:
    start, arrays, row, earlier = history[-1]
    return (*history[:-1], Span(start, arrays, row, (*earlier, fed)))


def reaching(history: History, offset: int) -> History:
    """Without the spans that a trim to `offset` or later has no use for."""
    while len(history) > 1 and history[1].start <= offset:
        history = history[1:]
    return history


def _until(history: History, offset: int) -> History:
    *older, last = (span for span in history if span.start <= offset)
    kept, n_left = [], offset - last.start
    for fed in last.fed:
        if n_left > 0:
            kept.append(fed._replace(n_tokens=min(fed.n_tokens, n_left)))
        n_left -= fed.n_tokens
    return (*older, last._replace(fed=tuple(kept)))


def _shape(fed: Fed) -> tuple[int, ...]:
    return next(filter(has_tokens, fed.arguments[0].values())).shape[:2]


def _arguments(span: Span, n_rows: int) -> list[Arguments]:
    """For each module, all that the span's row and the next ones were fed."""
    passes = []
    # Steps of one batch are joined before they are cut, which takes far fewer operations.
    sources = [
        (fed.row, _shape(fed)[0]) if fed.n_tokens == _shape(fed)[1] else place
        for place, fed in enumerate(span.fed)
    ]
    for run in ranges_alike(sources):
        alike = span.fed[run]
        rows, n_tokens = slice(alike[0].row, alike[0].row + n_rows), sum(f.n_tokens for f in alike)
        by_site = zip(*(fed.arguments for fed in alike), strict=True)
        passes.append([part_of(end_to_end(given), rows, 0, n_tokens) for given in by_site])
    return [*map(end_to_end, zip(*passes, strict=True))]


def _is_one_short_call(span: Span) -> bool:
    return len(span.fed) == 1 and _shape(span.fed[0])[1] <= MOST_PADDED


def rewound(
    state: State, targets: Sequence[int], replay: Replay | None, pads: bool = False
) -> State:
    """The state at these offsets, each of them 0 or within its row's history.

    With `pads`, rows that keep different parts of one call are replayed together.
    """
    empty = (Span(0, [None] * len(state.arrays), 0),)
    histories = [
        _until(history, target) if target else empty
        for history, target in zip(state.histories, targets, strict=True)
    ]
    stays = [n == at > 0 for n, at in zip_longest(state.offsets or (), targets)]
    pads = pads and stays.count(False) > 1
    latest, sources = [], []
    for row, (*_, span) in enumerate(histories):
        padded = pads and _is_one_short_call(span)
        if stays[row] and not padded:
            span = Span(targets[row], state.arrays, row)
        fed = [(id(given), at - row, None if padded else n) for given, at, n in span.fed]
        latest.append(span)
        sources.append((id(span.arrays), span.row - row, *fed))
    parts = []
    for rows in ranges_alike(sources):
        span, n_rows, lengths = latest[rows.start], rows.stop - rows.start, None
        arrays = [*rows_of(span.arrays, slice(span.row, span.row + n_rows))]
        if pads and n_rows > 1 and _is_one_short_call(span):
            lengths = mx.array([own.fed[0].n_tokens for own in latest[rows]])
            span = span._replace(fed=(span.fed[0]._replace(n_tokens=_shape(span.fed[0])[1]),))
        if span.fed:
            assert replay is not None
            arrays = replay(_arguments(span, n_rows), arrays, lengths)
        parts.append((arrays, n_rows))
    arrays = stacked(parts)
    spans = [Span(target, arrays, row) for row, target in enumerate(targets)]
    return State(arrays, tuple(map(with_span, histories, spans)), tuple(targets))


def of_rows(rows: Sequence[tuple[State, int, int]]) -> State:
    """One batch of these (state, row, offset)."""
    parts = []
    for run in ranges_alike([(id(state), row - i) for i, (state, row, _) in enumerate(rows)]):
        (state, first, _), n_rows = rows[run.start], run.stop - run.start
        parts.append((rows_of(state.arrays, slice(first, first + n_rows)), n_rows))
    # A row that began its history in the batch would keep a copy of every other row too.
    histories = [
        state.histories[row] or (Span(offset, state.arrays, row),) for state, row, offset in rows
    ]
    known = all(state.offsets is not None for state, _, _ in rows)
    offsets = tuple(offset for _, _, offset in rows) if known else None
    return State(stacked(parts), tuple(histories), offsets)


def compacted(state: State) -> State:
    """A state of one row that holds on to nothing of a batch that it was in."""

    def own(arrays: Arrays, row: int) -> Arrays:
        return [x if x is None else mx.contiguous(x) for x in rows_of(arrays, slice(row, row + 1))]

    arrays, spans = own(state.arrays, 0), []
    for span in state.histories[0]:
        n_tokens = sum(fed.n_tokens for fed in span.fed)
        fed = (Fed([*map(own_copy, _arguments(span, 1))], 0, n_tokens),) if n_tokens else ()
        spans.append(Span(span.start, own(span.arrays, span.row) if fed else arrays, 0, fed))
    mx.async_eval(arrays, [(span.arrays, [fed.arguments for fed in span.fed]) for span in spans])
    return State(arrays, (tuple(spans),), state.offsets)


class Sizes(NamedTuple):
    """In bytes: one row's state, and what the modules get for one token. 0 until there is any."""

    row: int = 0
    token: int = 0

    @classmethod
    def of(cls, state: State) -> "Sizes":
        fed = next((fed for spans in state.histories for span in spans for fed in span.fed), None)
        given = [x for named in fed.arguments for x in named.values()] if fed else []
        return cls(
            sum(x.nbytes // len(x) for x in state.arrays if x is not None),
            sum(x.nbytes // max(x.shape[0] * x.shape[1], 1) for x in given if has_tokens(x)),
        )

    def of_histories(self, histories: Sequence[History]) -> int:
        """What they hold besides the present state."""
        spans = [span for history in histories for span in history if span.fed]
        n_tokens = sum([fed.n_tokens for span in spans for fed in span.fed])
        return self.row * sum([span.start > 0 for span in spans]) + self.token * n_tokens
