"""One call to a layer, checked and planned once and then replayed for every layer like it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

import mlx.core as mx

from .arguments import finite, integer, one_each
from .attention import causal_attention
from .layout import LayerSpec
from .plan import Plan, RowPlan
from .positions import MAX_FUSED_QUERIES, Progress
from .store import Store
from .targets.base import Region, Scoring

MAX_CALL_TOKENS = 2**24


def check_array(name: str, array: Any, shape: Sequence[int | None], layer: int) -> None:
    """`shape` is [batch, heads, tokens, dim], with None for any size."""
    if not isinstance(array, mx.array):
        raise TypeError(f"`{name}` must be an mx.array, not {type(array).__name__}.")
    if not mx.issubdtype(array.dtype, mx.floating):
        raise TypeError(f"`{name}` must hold floats, not {array.dtype}. Cast it with astype().")
    if array.ndim != len(shape) or any(
        wanted not in (None, size) for wanted, size in zip(shape, array.shape, strict=True)
    ):
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        axes = "batch, heads, tokens, head size" if len(shape) == 4 else "query heads"
        raise ValueError(
            f"`{name}` has shape {list(array.shape)}, but layer {layer} takes [{sizes}] ({axes}). "
            "Check the axis order, and that this cache was made for this model."
        )


def cast(array: mx.array, dtype: mx.Dtype) -> mx.array:
    if array.dtype == mx.float64:  # No GPU has it.
        return array.astype(dtype, stream=mx.cpu)
    return array.astype(dtype)


class Step:
    """The plans of one call. Nothing is written until write(), extend() or attend()."""

    def __init__(
        self,
        store: Store,
        layer: int,
        before: Progress,
        queries: Any,
        keys: Any,
        values: Any,
        lengths: Any,
        scale: Any = None,
        softcap: Any = None,
    ) -> None:
        self.store, self.before = store, before
        self.kind = store.layout.kind_of[layer]
        self.spec = store.layout.layers[layer]
        self.n_tokens = self._check(layer, queries, keys, values)
        self.counts = self._counts(lengths)
        self.writes = keys is not None and any(self.counts)
        self.after = before.advanced(self.counts) if keys is not None else before
        self.highest = max(self.after.held)
        self.starts = before.held
        if keys is None:
            self.starts = tuple(
                n - count for n, count in zip(before.held, self.counts, strict=True)
            )
        dtype = self.spec.format.dtype
        self.casts = any(x is not None and x.dtype != dtype for x in (queries, keys, values))
        if queries is not None:
            self.scoring = _scoring(self.spec, scale, softcap)
            self.fused = self.n_tokens > 0 and store.target.fuses(self.spec, self.n_tokens)

    def _check(self, layer: int, queries: Any, keys: Any, values: Any) -> int:
        n_rows, heads, record_format = len(self.before.held), self.spec.heads, self.spec.format
        n_tokens = None
        if keys is not None or values is not None or queries is None:
            check_array("keys", keys, (n_rows, heads, None, record_format.key_dim), layer)
            n_tokens = keys.shape[2]
            check_array("values", values, (n_rows, heads, n_tokens, record_format.value_dim), layer)
        if queries is not None:
            check_array("queries", queries, (n_rows, None, n_tokens, record_format.key_dim), layer)
            n_tokens = queries.shape[2]
            if queries.shape[1] % heads or not queries.shape[1]:
                raise ValueError(
                    f"`queries` has {queries.shape[1]} heads, which is not a multiple of layer "
                    f"{layer}'s {heads} KV heads."
                )
        return integer("the number of tokens in a call", n_tokens, 0, MAX_CALL_TOKENS)

    def _counts(self, lengths: Any) -> tuple[int, ...]:
        n_rows = len(self.before.held)
        if lengths is None:
            return (self.n_tokens,) * n_rows
        lengths = one_each("lengths", lengths, n_rows, "row")
        return tuple(integer("lengths", length, 0, self.n_tokens) for length in lengths)

    @cached_property
    def _write_plan(self) -> Plan:
        return self.store.plan(self.kind, self.starts, self.counts, writing=True)

    @cached_property
    def _full_plan(self) -> Plan:
        return self.store.plan(self.kind, self.starts, self.counts)

    def write(self, region: Region, keys: mx.array, values: mx.array) -> None:
        self.store.target.append(region, self._write_plan, keys, values)

    @property
    def may_trail(self) -> bool:
        """Whether some layer's write may still be pending once the outputs are evaluated."""
        return self.n_tokens > MAX_FUSED_QUERIES or not any(self.starts)

    @cached_property
    def _from_inputs(self) -> bool:
        """Whether the call's own tokens are taken from its inputs rather than gathered."""
        retention = self.spec.retention
        # A call longer than a ring's slack overwrites tokens that its first queries see.
        overruns = retention.window is not None and max(self.counts) > retention.slack
        first_call = not any(self.starts) and not self.spec.format.quantized
        return self.writes and (overruns or first_call)

    @cached_property
    def _blocks(self) -> list[tuple[slice, int, Plan]]:
        """The ranges of rows that are alike, each with its count and its plan for gathering."""
        counts = (0,) * len(self.starts) if self._from_inputs else self.counts
        plan, blocks, first = self.store.plan(self.kind, self.starts, counts), [], 0
        alike = groupby((row.start, n) for row, n in zip(plan.rows, self.counts, strict=True))
        for (_, count), members in alike:
            rows = slice(first, first := first + len(list(members)))
            blocks.append((rows, count, replace(plan, rows=plan.rows[rows], prepared={})))
        return blocks

    def _part(self, array: mx.array, rows: slice, count: int) -> mx.array:
        return (
            array if len(self._blocks) == 1 and count == self.n_tokens else array[rows, :, :count]
        )

    def extend(
        self, region: Region, keys: mx.array | None, values: mx.array | None, idle_rows: bool = True
    ) -> list[tuple[slice, mx.array, mx.array]]:
        """Write, and return every token that the call's queries see, oldest first.

        The result has an entry for each range of rows that are alike.
        """
        new = (keys, values) if keys is not None and values is not None and self.writes else None
        if new and not self._from_inputs:
            self.write(region, *new)
        results = []
        for rows, count, plan in self._blocks:
            if new and self._from_inputs and count:
                seen = self._as_stored(*(self._part(x, rows, count) for x in new))
                if plan.rows[0].start:
                    old = gather(self.store, region, plan)
                    seen = (
                        mx.concatenate([old[0], seen[0]], 2),
                        mx.concatenate([old[1], seen[1]], 2),
                    )
                results.append((rows, *seen))
            elif count or idle_rows:
                results.append((rows, *gather(self.store, region, plan)))
        if new and self._from_inputs:
            self.write(region, *new)
        return results

    def _as_stored(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        """What reading these tokens back would give, had the ring room for them all."""
        if not self.spec.format.quantized:
            return keys, values
        target, (n_rows, heads, count, _) = self.store.target, keys.shape
        scratch = Region(target.allocate(n_rows * heads, count, self.spec.format))
        plan = Plan(self.spec, [RowPlan(row, 0, count, 0) for row in range(n_rows)], heads)
        target.append(scratch, plan, keys, values)
        return target.gather(scratch, plan)

    def attend(
        self,
        region: Region,
        queries: mx.array,
        keys: mx.array | None,
        values: mx.array | None,
        sinks: mx.array | None,
    ) -> mx.array:
        if self.fused:
            return self.store.target.attend(
                region, self._full_plan, self.scoring, queries, keys, values, sinks
            )
        shape, out = (*queries.shape[:3], self.spec.format.value_dim), None
        for rows, seen_keys, seen_values in self.extend(region, keys, values, idle_rows=False):
            count = self.counts[rows.start]
            some = self._part(queries, rows, count)
            block = causal_attention(
                some, seen_keys, seen_values, self.spec.retention, self.scoring, sinks
            )
            if block.shape == shape:
                return block
            out = mx.zeros(shape, queries.dtype) if out is None else out
            out[rows, :, :count] = block
        return mx.zeros(shape, queries.dtype) if out is None else out


def gather(store: Store, region: Region, plan: Plan) -> tuple[mx.array, mx.array]:
    if plan.rows[0].start + plan.rows[0].count:
        return store.target.gather(region, plan)
    record_format, empty = plan.spec.format, (len(plan.rows), plan.spec.heads, 0)
    keys, values = (mx.zeros((*empty, s.dim), record_format.dtype) for s in record_format.sides)
    return keys, values


def _scoring(spec: LayerSpec, scale: Any, softcap: Any) -> Scoring:
    if softcap is not None and (softcap := finite("softcap", softcap)) <= 0:
        raise ValueError(f"`softcap` must be above 0, or None for no cap, not {softcap}.")
    return Scoring(spec.format.key_dim**-0.5 if scale is None else finite("scale", scale), softcap)
