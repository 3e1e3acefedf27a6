"""One call at one position, planned once and then replayed for every layer of its kind."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby

import mlx.core as mx

from ..errors import CacheOverflowError, RollbackError
from ..spec.lengths import LayerLengths
from ..storage.store import Store
from ..targets.base import Region, Seen
from ..targets.plan import Plan
from .attention import causal_attention, masked_attention, without_gaps
from .call import Call
from .pieces import Pieces

_SHORT_TOKENS = 8  # Up to here a call is fused wherever the target can.
_HEAVY_TOKENS = 256  # From here on, a layer takes the device longer than the host.


class Step:
    """Nothing is written until write(), extend() or attend()."""

    def __init__(self, store: Store, kind: int, before: LayerLengths, call: Call) -> None:
        self.store, self.kind, self.before, self.spec = store, kind, before, call.spec
        self.n_tokens, self.counts = call.n_tokens, call.counts
        self._call, self.moves = call, store.moves
        self._write_plan: Plan | None = None
        self._fused_plan: Plan | None = None
        self._shared: dict[object, mx.array] = {}
        self.casts, self.scoring = call.casts, call.scoring
        self.is_long = call.n_tokens > _SHORT_TOKENS
        self.is_heavy = self.is_long and sum(call.counts) >= _HEAVY_TOKENS
        self.running: list[mx.array] = []
        self.writes = call.has_keys and any(call.counts)
        if call.has_keys:
            self.starts, self.after = before.held, before.advanced(call.counts)
        else:
            self.starts, self.after = tuple(map(int.__sub__, before.held, call.counts)), before

    @cached_property
    def fused(self) -> bool:
        """Asked once room is secured, since that decides what a long write overwrites."""
        target, retention = self.store.target, self.spec.retention
        if not self.n_tokens:
            return False
        if self.writes and self.store.overruns(self.kind, max(self.counts)):
            return False
        if not self.is_long:
            return target.fuses(self.spec)
        history = sum(map(retention.n_seen, self.after.held))
        n_scores = self.n_tokens * self._call.n_heads * history
        return target.fuses(self.spec) and target.beats_gathering(self.n_tokens, n_scores)

    def check_capacity(self, capacity: int) -> None:
        layer, highest = self.store.layout.first_global, max(self.after.held)
        if layer is not None and highest > capacity:
            row = self.after.held.index(highest)
            where = f"Row {row} of layer" if len(self.counts) > 1 else "Layer"
            raise CacheOverflowError(
                f"{where} {layer} holds {self.starts[row]:,} of "
                f"{capacity:,} tokens and cannot take {self.counts[row]:,} more. "
                "Raise `capacity`, call trim(), or give the layer a `window`."
            )

    def check_history(self, layer: int) -> None:
        """Queries with no keys stand on stored tokens, whose windows must all be there."""
        for row, (start, count) in enumerate(zip(self.starts, self.counts, strict=True)):
            if start < 0:
                raise ValueError(
                    f"Row {row} has {count:,} queries but layer {layer} holds only "
                    f"{start + count:,} tokens. Pass the keys and values too, or append them first."
                )
            if count and self.spec.retention.oldest_seen(start) < self.before.oldest[row]:
                raise RollbackError(
                    f"Layer {layer} has evicted tokens that the first of row {row}'s {count:,} "
                    f"queries sees. Use shorter calls, or a `rollback` of at least {count - 1:,}."
                )

    def _plan(self, writing: bool) -> Plan:
        plan = self.store.plan(self.kind, self.starts, self.counts, writing)
        plan.launches = self._call.launches
        return plan

    def write(self, region: Region, keys: mx.array, values: mx.array) -> None:
        if self._write_plan is None:
            self._write_plan = self._plan(writing=True)
        self.store.target.append(region, self._write_plan, keys, values)

    @property
    def may_trail(self) -> bool:
        """Whether some layer's write may still be pending once the outputs are evaluated."""
        return self.is_long or not any(self.starts)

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
        pieces = Pieces(self.store.target, self._read_plan, self._call.n_heads, self.scoring)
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
            self.write(region, *new)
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
            self.write(region, *new)
        return results

    def attend(
        self,
        region: Region,
        queries: mx.array,
        keys: mx.array | None,
        values: mx.array | None,
        sinks: mx.array | None,
    ) -> mx.array:
        if self.fused:
            if self._fused_plan is None:
                self._fused_plan = self._plan(writing=False)
            return self.store.target.attend(
                region, self._fused_plan, self.scoring, queries, keys, values, sinks
            )
        if not self._sees_all and self._pieces is None:
            return self._attend_by_rows(region, queries, keys, values, sinks)
        if keys is not None and values is not None:
            self.write(region, keys, values)
        if self._pieces is not None:
            return self._pieces.attend(region, queries, sinks, self._call.out_dim)
        plan = self._read_plan
        keys, values, _ = without_gaps(self.store.target.gather(region, plan), plan, self.scoring)
        return masked_attention(queries, keys, values, None, self.scoring, sinks)

    def _attend_by_rows(
        self,
        region: Region,
        queries: mx.array,
        keys: mx.array | None,
        values: mx.array | None,
        sinks: mx.array | None,
    ) -> mx.array:
        shape, out = (*queries.shape[:3], self._call.out_dim), None
        for rows, seen in self.extend(region, keys, values, own_use=True):
            count = self.counts[rows.start]
            some = self._part(queries, rows, count)
            seen = without_gaps(seen, self._read_plan, self.scoring)
            block = causal_attention(
                some, seen, self.spec.retention, self.scoring, sinks, self._shared
            )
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
