"""One forward pass, as the recurrent modules meet it.

A pass that is short, unpadded and needs no checkpoint runs as it would without kvcache, and only
its arguments are noted. In any other, each module runs on pieces of its tokens, so that the state
between two pieces can be kept. Rows that differ run apart, and no module ever sees padding.

    row 0   | . . . . . . . . | . . . . . | . . |      | a checkpoint, or where a trim may start
    row 1   | . . . . . |  p  p  p  p  p  p  p         p padding
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from ...spec.device import refuse_transforms
from .history import Fed, History, Span, State, continued, ranges_alike, reaching, with_span
from .modules import (
    Arguments,
    Arrays,
    RecurrentModule,
    has_tokens,
    own_copy,
    part_of,
    rows_of,
    stacked,
)

MOST_REPLAYED = 256
"""Beyond `rollback`, a pass keeps at most so many tokens' arguments rather than make a cut."""


@dataclass
class _Rows:
    """Rows with as many tokens, which are cut at the same places."""

    rows: slice
    n_tokens: int
    kept_from: int
    states: dict[int, Arrays]
    """By the tokens before it, the state at each cut and at both ends, in order."""
    kept: list[Arguments] = field(default_factory=list)

    def run(self, module: RecurrentModule, arguments: Arguments) -> list[Any]:
        first, results = self.kept_from, []
        tail = own_copy(part_of(arguments, self.rows, first, self.n_tokens))
        self.kept.append(tail)
        for start, stop in pairwise(self.states):
            if start < first:
                piece = part_of(arguments, self.rows, start, stop)
            else:  # From the copy, which is then evaluated and lets go of the rest.
                piece = part_of(tail, slice(None), start - first, stop - first)
            results.append(module.run(piece, self.states[start], self.states[stop]))
        return results


class RecurrentPass:
    wary = True
    """Whether to look out for a layer that was compiled alone."""

    def __init__(
        self,
        modules: Sequence[RecurrentModule],
        before: State,
        offsets: Sequence[int],
        n_tokens: int,
        lengths: Sequence[int] | None,
        cuts: Sequence[Sequence[int]],
        rollback: int,
    ) -> None:
        """`lengths` are each row's real tokens, and `cuts` its checkpoints, in tokens from now."""
        self.modules, self.before, self.offsets, self.rollback = modules, before, offsets, rollback
        self.n_tokens, self.cuts = n_tokens, cuts
        self.arrays = list(before.arrays)
        """What the model reads and writes."""
        self.given: list[Arguments] = []
        """What each module has got so far."""
        self._parts: list[_Rows] = []
        long = rollback and n_tokens > rollback + MOST_REPLAYED
        # Beside others, a row with no tokens holds zeros, which are no empty state for token ids.
        fresh = [n == 0 and any(before.offsets or ()) for n in offsets]
        cut = any(n < n_tokens for row in cuts for n in row)
        if lengths is not None or long or cut or any(fresh):
            counts = lengths or [n_tokens] * len(offsets)
            plans = [*zip(counts, map(tuple, cuts), fresh, strict=True)]
            self._parts = [self._part(rows, *plans[rows.start]) for rows in ranges_alike(plans)]

    def _part(self, rows: slice, n_tokens: int, cuts: tuple[int, ...], fresh: bool) -> _Rows:
        latest = n_tokens - self.rollback
        kept_from = max((n for n in (0, *cuts, n_tokens) if n <= latest), default=0)
        if kept_from < latest - MOST_REPLAYED:
            kept_from = latest
        first: Arrays = [None] * len(self.arrays) if fresh else rows_of(self.before.arrays, rows)
        states = {n: list(first) for n in sorted({0, kept_from, *cuts, n_tokens})}
        return _Rows(rows, n_tokens, kept_from, states)

    def meet(self, called: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A module's result, or None to have it run by itself."""
        given = self.given
        if (
            len(given) == len(self.modules)
            or (module := self.modules[len(given)]).module is not called
        ):
            return None
        if self.wary:
            refuse_transforms()
        name = module.only_name
        arguments = {name: args[0]} if name and args else module.arguments(args, kwargs)
        if not given and next(filter(has_tokens, arguments.values())).shape[1] != self.n_tokens:
            return None  # The model has added tokens of its own, so this pass is not followed.
        if not given:  # It may be the caller's own array of tokens, which can be written again.
            arguments = {key: copy.copy(x) if has_tokens(x) else x for key, x in arguments.items()}
        given.append(arguments)
        if not self._parts:
            return None
        results = [part.run(module, arguments) for part in self._parts]
        if module.among is not None or not any(results):
            # Its attention must see the call whole. Of the pieces, only the states are evaluated.
            return None
        return self._joined(results)

    def _joined(self, results: list[list[Any]]) -> Any:
        def of_part(part: _Rows, pieces: list[Any]) -> Any:
            def padded(like: mx.array, *own: mx.array) -> mx.array:
                if n_left := self.n_tokens - part.n_tokens:
                    shape = part.rows.stop - part.rows.start, n_left, *like.shape[2:]
                    own = (*own, mx.zeros(shape, like.dtype))
                return mx.concatenate(list(own), axis=1)

            return tree_map(padded, next(filter(None, results))[0], *pieces)

        return tree_map(lambda *x: mx.concatenate(list(x)), *map(of_part, self._parts, results))

    @property
    def is_whole(self) -> bool:
        """Whether every module runs once, as it would without kvcache."""
        return not self._parts

    @property
    def followed(self) -> bool:
        return len(self.given) == len(self.modules)

    def result(self, offsets: Sequence[int]) -> State:
        """The state once the keys stand at `offsets`."""
        arrays, parts = self.arrays, self._parts
        if parts:
            ends = stacked([(p.states[p.n_tokens], p.rows.stop - p.rows.start) for p in parts])
            met = {slot for module in self.modules[: len(self.given)] for slot in module.written}
            arrays = [ends[slot] if slot in met else x for slot, x in enumerate(arrays)]
        if not (self.rollback and self.followed):
            return State(arrays, ((),) * len(offsets), tuple(offsets))
        histories = self._cut_histories() if parts else self._histories()
        return State(arrays, tuple(histories), tuple(offsets))

    def _histories(self) -> list[History]:
        arrays, histories, _ = self.before
        n_tokens, rollback = self.n_tokens, self.rollback
        # All rows begin a span at once, so that they keep the same few copies of the batch.
        # So does the first token after a chunk, so that a trim to there gives the very same bits.
        anew = n_tokens > 1 or any(
            not h or len(h[-1].fed) >= rollback or (h[-1].fed and h[-1].fed[-1].n_tokens > 1)
            for h in histories
        )
        made = []
        for row, (history, offset) in enumerate(zip(histories, self.offsets, strict=True)):
            fed, lowest = Fed(self.given, row, n_tokens), offset + n_tokens - rollback
            if anew:
                history = with_span(reaching(history, lowest), Span(offset, arrays, row, (fed,)))
            else:
                history = continued(history, fed)
            made.append(reaching(history, lowest))
        return made

    def _cut_histories(self) -> list[History]:
        made = list(self.before.histories)
        for part in self._parts:
            first, n_tokens = part.kept_from, part.n_tokens
            for i, row in enumerate(range(len(made))[part.rows] if n_tokens else ()):
                offset, fed = self.offsets[row], Fed(part.kept, i, n_tokens - first)
                span = Span(offset + first, part.states[first], i, (fed,))
                lowest = offset + n_tokens - self.rollback
                made[row] = reaching(with_span(reaching(made[row], lowest), span), lowest)
        return made

    def state_at(self, row: int, n_tokens: int) -> Arrays:
        """One row's state at one of its cuts."""
        for part in self._parts:
            if row < part.rows.stop:
                first = row - part.rows.start
                return rows_of(part.states[n_tokens], slice(first, first + 1))
        return rows_of(self.arrays, slice(row, row + 1))
