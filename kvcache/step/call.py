"""One call at one position, planned once and then replayed for every layer of its kind."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from itertools import groupby

import mlx.core as mx

from .. import targets
from ..errors import RollbackError
from ..spec.lengths import LayerLengths
from ..storage.store import Store
from ..targets.base import Fused, Region, Seen
from ..targets.plan import Plan
from . import crossover
from .attention import Exact, causal_attention, masked_attention, without_gaps
from .pieces import Pieces
from .signature import Signature

SHORT_TOKENS = 8
"""Up to here a call is fused wherever the target can, unless that has lost a race."""
_HEAVY_TOKENS = 256  # From here on, a layer takes the device longer than the host.
watcher: ContextVar[Callable[["Call", Plan], None] | None] = ContextVar("watcher", default=None)
"""Is shown every call that is planned."""


def is_heavy(n_tokens: int, counts: Sequence[int]) -> bool:
    return n_tokens > SHORT_TOKENS and sum(counts) >= _HEAVY_TOKENS


class Call:
    """For layers that stand at `before`. Nothing is written until write(), extend() or attend()."""

    ring: "Call | None" = None
    """The call on the layer's recent tokens: see recent.py."""
    _copies = 1

    def __init__(
        self,
        store: Store,
        signature: Signature,
        before: LayerLengths,
        starts: tuple[int, ...],
        counts: tuple[int, ...],
    ) -> None:
        """Room must have been secured, since that decides what a long write overwrites."""
        self.store, self.signature, self.before = store, signature, before
        self.starts, self.counts, self.moves = starts, counts, store.moves
        self.kind, self.spec, self.looks = signature.kind, signature.spec, signature.looks
        self.n_tokens, self.scoring = signature.n_tokens, signature.scoring
        self.writes = signature.has_keys and any(counts)
        self.after = before.advanced(counts) if self.writes else before
        self.is_plain = not (is_heavy(self.n_tokens, counts) or signature.casts)
        self._shared: dict[object, mx.array] = {}
        self.fused: Fused | None = self._fused() if self._fuses() else None
        if (watch := watcher.get()) is not None:
            watch(self, self._plan(writing=False))

    def _fuses(self) -> bool:
        target = self.store.target
        if self.spec.retention.companion:  # Its layer's call makes the launches of both.
            return False
        if not (self.n_tokens and self.signature.has_queries and target.fuses(self.spec)):
            return False
        if self.writes and self.store.overruns(self.kind, max(self.counts)):
            return False
        if self.n_tokens <= SHORT_TOKENS:
            return True
        return target.beats_gathering(
            self.n_tokens, self.n_tokens * self.signature.n_heads * self._history()
        )

    def _history(self) -> int:
        return sum(map(self.spec.retention.n_seen, self.after.held))

    def _lost_the_race(self, piece_tokens: int) -> bool:
        if self._history() < crossover.LEAST_HISTORY * len(self.counts):
            return False
        shape = crossover.Shape.of(self.signature)
        return self.n_tokens >= crossover.length(self.store.target, shape, piece_tokens)

    def _fused(self) -> Fused | None:
        own, target, plan = self.signature, self.store.target, self._plan(writing=False)
        if self.n_tokens > 1 and target.automatic and self._lost_the_race(plan.piece_tokens):
            return None
        fused = self._launches(plan, (own.n_rows, own.n_heads, own.n_tokens))
        if fused.sizes != own.admitted:
            if not targets.admits(target, fused.variant):
                return None
            own.admitted = fused.sizes
        return fused

    @property
    def _a_region(self) -> Region:
        return self.store.regions[self.store.layout.kind_of.index(self.kind)]

    def _launches(self, plan: Plan, shape: Sequence[int]) -> Fused:
        how = self.scoring, shape, self.signature.has_keys, self.signature.sinks
        return self.store.target.fused(self._a_region, plan, *how)

    def traceable(self) -> Fused | None:
        """The call's launches, if their shapes stay the same from step to step."""
        if self.signature.has_queries:
            return self.fused
        if self.islands:
            return None
        return self.store.target.fused(self._a_region, self.write_plan, None)

    def check_history(self, layer: int) -> None:
        """Queries with no keys stand on stored tokens, whose windows must all be there."""
        for row, (start, count) in enumerate(zip(self.starts, self.counts, strict=True)):
            if count and self.spec.retention.oldest_seen(start) < self.before.oldest[row]:
                raise RollbackError(
                    f"Layer {layer} has evicted tokens that the first of row {row}'s {count:,} "
                    f"queries sees. Use shorter calls, or a `rollback` of at least {count - 1:,}."
                )

    def _plan(self, writing: bool) -> Plan:
        plan = self.store.plan(self.kind, self.starts, self.counts, writing)
        plan.launches = self.signature.launches
        return plan

    @cached_property
    def write_plan(self) -> Plan:
        return self._plan(writing=True)

    @cached_property
    def islands(self) -> list[Plan]:
        return self.store.islands(self.kind, self.write_plan)

    def write(self, region: Region, keys: mx.array, values: mx.array) -> None:
        for plan in (self.write_plan, *self.islands) if self.writes else ():
            self.store.target.append(region, plan, keys, values)

    @cached_property
    def _from_inputs(self) -> bool:
        """Whether the call's own tokens are taken from its inputs rather than gathered."""
        overruns = self.spec.retention.overruns(max(self.counts))
        first_call = not any(self.starts) and not self.spec.format.quantized
        return self.writes and (overruns or first_call)

    @cached_property
    def _read_plan(self) -> Plan:
        plan = self._plan(writing=False)
        plan.follows_write = self.writes and not self._from_inputs
        return plan

    @cached_property
    def _pieces(self) -> Pieces | None:
        """For a call whose temporaries would be too large at once. A window bounds its own."""
        if self.spec.retention.bounded:
            return None
        how = self.signature.n_heads, self.scoring, self._copies
        pieces = Pieces(self.store.target, self._read_plan, *how)
        return pieces if pieces.needed else None

    @cached_property
    def _blocks(self) -> list[tuple[slice, int, Plan]]:
        """The ranges of rows that are alike, each with its count and its plan for gathering."""
        plan, blocks, first = self._read_plan, [], 0
        for (_, count), members in groupby((row.start, row.count) for row in plan.rows):
            rows = slice(first, first := first + len(list(members)))
            blocks.append((rows, count, replace(plan, rows=plan.rows[rows], prepared={})))
        return blocks

    @cached_property
    def _sees_all(self) -> bool:
        """Whether one query in each row sees all of one gather, as in decoding."""
        one_each = self.n_tokens == 1 and len(self._blocks) == 1 and self.counts[0] == 1
        return one_each and not self._from_inputs and self._pieces is None

    def _part(self, array: mx.array, rows: slice, count: int) -> mx.array:
        return (
            array if len(self._blocks) == 1 and count == self.n_tokens else array[rows, :, :count]
        )

    def extend(
        self, region: Region, keys: mx.array | None, values: mx.array | None, own_use: bool = False
    ) -> list[tuple[slice, Seen]]:
        """Write, and return every token that the call's queries see.

        The result has an entry for each range of rows that are alike. With `own_use` it is for
        causal_attention(), which takes screened tokens and no rows without a query.
        """
        new = (keys, values) if keys is not None and values is not None and self.writes else None
        if new and not self._from_inputs:
            Call.write(self, region, *new)
        results = []
        for rows, count, plan in self._blocks:
            if own_use and not count:
                continue
            start = plan.rows[0].start
            screen = own_use and self.spec.retention.evicts(start + count)
            own = [self._part(x, rows, count) for x in new or () if self._from_inputs and count]
            if own and not (start or screen or self.spec.format.quantized):
                results.append((rows, Seen(*own)))
            else:
                results.append((rows, gather(self.store, region, plan, own, screen)))
        if new and self._from_inputs:
            Call.write(self, region, *new)
        return results

    def attend(
        self,
        region: Region,
        queries: mx.array,
        keys: mx.array | None,
        values: mx.array | None,
        sinks: mx.array | None,
    ) -> mx.array:
        """By gathering, for a call that is not `fused`."""
        if not self._sees_all and self._pieces is None:
            return self._attend_by_rows(self.extend(region, keys, values, True), queries, sinks)
        target, plan = self.store.target, self._read_plan
        if self.writes and keys is not None and values is not None:
            target.append(region, self.write_plan, keys, values)
        if self._pieces is not None:
            return self._pieces.attend(region, queries, sinks, self.signature.out_dim)
        seen = target.gather(region, plan)
        if not self.scoring.is_stock:
            seen = without_gaps(seen, plan, self.scoring)
        return masked_attention(queries, seen.keys, seen.values, None, self.scoring, sinks)

    def _attend_by_rows(
        self,
        blocks: list[tuple[slice, Seen]],
        queries: mx.array,
        sinks: mx.array | None,
        exact_of: Callable[[slice], Exact] | None = None,
    ) -> mx.array:
        shape, out = (*queries.shape[:3], self.signature.out_dim), None
        for rows, seen in blocks:
            count = self.counts[rows.start]
            some = self._part(queries, rows, count)
            seen = without_gaps(seen, self._read_plan, self.scoring)
            how = self.spec.retention, self.scoring, sinks, self._shared
            block = causal_attention(some, seen, *how, exact_of and exact_of(rows))
            if block.shape == shape:
                return block
            out = mx.zeros(shape, queries.dtype) if out is None else out
            out[rows, :, :count] = block
        return mx.zeros(shape, queries.dtype) if out is None else out


def gather(
    store: Store, region: Region, plan: Plan, new: Sequence[mx.array] = (), screen: bool = False
) -> Seen:
    if plan.rows[0].start + plan.rows[0].count:
        return store.target.gather(region, plan, new, screen)
    record_format, empty = plan.spec.format, (len(plan.rows), plan.spec.heads, 0)
    keys, values = (mx.zeros((*empty, s.dim), record_format.dtype) for s in record_format.sides)
    return Seen(keys, values)
