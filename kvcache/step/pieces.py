"""Attention over a long history, in pieces whose temporaries fit a budget at any length.

A piece is as many of one row's KV heads as fit, which keeps stock attention's fused kernel. When
not even one head fits, its tokens are cut too. Stock attention does not give the sum of its
weights, without which such parts cannot be joined, so they are spelled out.
"""

import io
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise

import mlx.core as mx

from ..spec.device import piece_bytes
from ..spec.layout import LayerSpec
from ..targets.base import Region, Scoring, Seen, Target
from ..targets.plan import Plan, RowPlan
from .attention import Exact, causal_attention, scores_of, weighted, without_gaps

_TILE = 64  # Tokens are cut at multiples of this, since ragged matrix products are slower.
_ADVANCE = 1  # Pieces that may be running while the next is built.


def stock_fuses(spec: LayerSpec, n_heads: int, n_queries: int, n_keys: int) -> bool:
    """Whether stock attention would run as one kernel, which stores no scores.

    That depends on the shape, the chip and the version, and MLX has no query for it. So this looks
    at the graph that it builds. `force_fused` would only tell that a kernel exists, and MLX passes
    over some because they are slower.
    """
    key_dim, dtype = spec.format.key_dim, spec.format.dtype
    queries = mx.zeros((1, n_heads, n_queries, key_dim), dtype)
    keys, values = (mx.zeros((1, spec.heads, n_keys, s.dim), dtype) for s in spec.format.sides)
    mask, graph = "causal" if n_queries > 1 else None, io.StringIO()
    out = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=1, mask=mask)
    mx.export_to_dot(graph, out)
    return "ScaledDotProductAttention" in graph.getvalue()


@cache
def _with_heads(spec: LayerSpec, heads: int) -> LayerSpec:
    return replace(spec, heads=heads)


class Pieces:
    """One call on a global layer, for every layer of its kind."""

    def __init__(
        self, target: Target, plan: Plan, n_heads: int, scoring: Scoring, copies: int = 1
    ) -> None:
        """`copies` of what is gathered are alive at a time."""
        self._target, self._plan, self._scoring = target, plan, scoring
        self._group = n_heads // plan.spec.heads
        self._gathered = copies * target.gathered_bytes(plan)
        # Scores and weights exist side by side, and capped ones are float32.
        self._score = 2 * (4 if scoring.softcap else plan.spec.format.dtype.size)
        self._parts: dict[tuple[int, int, int], Plan] = {}
        self._tables: dict[int, mx.array] = {}
        self._running: list[mx.array] = []
        self._shared: dict[object, mx.array] = {}

    @property
    def needed(self) -> bool:
        """Whether the call is too large for one piece."""
        rows, most = self._plan.rows, piece_bytes() // self._plan.spec.heads
        if sum(self._token_bytes(row) * (row.start + row.count) for row in rows) <= most:
            return False
        return sum(map(self._head_bytes, rows)) > most

    def _token_bytes(self, row: RowPlan) -> int:
        """For one head, when spelled out."""
        return row.count and self._gathered + self._group * row.count * self._score

    def _head_bytes(self, row: RowPlan) -> int:
        spec, length = self._plan.spec, row.start + row.count
        n_heads = self._group * spec.heads
        if row.count and self._scoring.is_stock and stock_fuses(spec, n_heads, row.count, length):
            return self._gathered * length
        return self._token_bytes(row) * length

    def attend(
        self,
        region: Region,
        queries: mx.array,
        sinks: mx.array | None,
        out_dim: int,
        exact_of: Callable[[slice], Exact] | None = None,
    ) -> mx.array:
        """The call's own tokens must be stored already."""
        heads, rows = self._plan.spec.heads, []
        for i, row in enumerate(self._plan.rows):
            if not row.count:
                rows.append(mx.zeros((1, *queries.shape[1:3], out_dim), queries.dtype))
                continue
            fitting = piece_bytes() // max(self._head_bytes(row), 1)
            n = max(n for n in range(1, heads + 1) if heads % n == 0 and n <= max(fitting, 1))
            outputs = []
            for head in range(0, heads, n):
                own = slice(head * self._group, (head + n) * self._group)
                exact = exact_of and exact_of(slice(i, i + 1)).of(slice(1), slice(head, head + n))
                its_sinks = None if sinks is None else sinks[own]
                some = queries[i : i + 1, own, : row.count], its_sinks, exact
                if fitting:
                    outputs.append(self._whole_heads(region, row, head, n, *some))
                else:
                    outputs.append(self._one_head(region, row, head, *some))
            padding = [(0, 0), (0, 0), (0, queries.shape[2] - row.count), (0, 0)]
            out = mx.concatenate(outputs, axis=1)
            rows.append(mx.pad(out, padding) if row.count < queries.shape[2] else out)
        return mx.concatenate(rows)

    def _part(self, row: RowPlan, head: int, n_heads: int, first: int, stop: int) -> Plan:
        """Some heads and tokens of a row, described as the whole of a narrower and shorter one."""
        plan, key = self._plan, (row.row, head, first)
        if key not in self._parts:
            if plan.table is None:
                index, table = (row.row * plan.spec.heads + head) // n_heads, None
            else:
                if head not in self._tables:
                    self._tables[head] = plan.table + head * plan.piece_tokens
                index, table = row.row, self._tables[head]
            rows = [RowPlan(index, 0, stop - first, row.phase + first)]
            self._parts[key] = Plan(_with_heads(plan.spec, n_heads), rows, table, plan.piece_tokens)
        return self._parts[key]

    def _gather(self, region: Region, part: Plan) -> Seen:
        return without_gaps(self._target.gather(region, part), part, self._scoring)

    def _pace(self, result: mx.array) -> mx.array:
        """Left to itself, MLX could gather every piece before it attends to the first."""
        mx.async_eval(result)
        self._running.append(result)
        if len(self._running) > _ADVANCE:
            mx.eval(self._running.pop(0))
        return result

    def _whole_heads(
        self,
        region: Region,
        row: RowPlan,
        head: int,
        n_heads: int,
        queries: mx.array,
        sinks: mx.array | None,
        exact: Exact | None,
    ) -> mx.array:
        part = self._part(row, head, n_heads, 0, row.start + row.count)
        seen, retention = self._gather(region, part), part.spec.retention
        return self._pace(
            causal_attention(queries, seen, retention, self._scoring, sinks, self._shared, exact)
        )

    def _cut(
        self, region: Region, row: RowPlan, head: int, exact: Exact | None
    ) -> Iterator[tuple[mx.array, mx.array, mx.array | None]]:
        """The keys, the values and the mask of each part of one head's tokens."""
        size = max(piece_bytes() // self._token_bytes(row) // _TILE, 1) * _TILE
        start = row.start - (exact.span if exact else 0)
        seen_by_all, end = max(start, 0) // _TILE * _TILE, start + row.count
        cuts = *range(0, seen_by_all, size), *range(seen_by_all, end, size), end
        for first, stop in pairwise(cuts):
            keys, values, _ = self._gather(region, self._part(row, head, 1, first, stop))
            mask = None
            if stop > start + 1:
                mask = mx.arange(first, stop) <= mx.arange(start, end)[:, None]
            yield keys, values, mask
        if exact:
            yield exact.keys, exact.values, exact.mask(row.count)

    def _one_head(
        self,
        region: Region,
        row: RowPlan,
        head: int,
        queries: mx.array,
        sinks: mx.array | None,
        exact: Exact | None,
    ) -> mx.array:
        out = mx.array(0.0)
        log_total = mx.array(-mx.inf) if sinks is None else sinks.astype(mx.float32)[:, None, None]
        for keys, values, mask in self._cut(region, row, head, exact):
            scores = scores_of(queries, keys, values, mask, self._scoring)
            weights = mx.softmax(scores, axis=-1, precise=True)
            # A half-precision logsumexp is too coarse. The top score's weight gives it finely.
            top, its_weight = (
                x.max(-1, keepdims=True).astype(mx.float32) for x in (scores, weights)
            )
            log_sum = top - mx.log(its_weight)
            log_total = mx.logaddexp(log_total, log_sum)
            part = weighted(weights, keys, values, self._scoring)
            out = self._pace(out + (part - out) * mx.exp(log_sum - log_total))
        return out.astype(queries.dtype)
