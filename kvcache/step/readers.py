"""How a step reads chosen tokens: with the target's kernels, or else with stock operations.

A *request* holds all that is the same at every position. Its reader() binds it to one step's plan,
and its blank() is zeros in the shape of the result, for a dry run.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import mlx.core as mx

from .. import targets
from ..spec.device import piece_bytes
from ..spec.layout import LayerSpec
from ..targets.base import Choice, Lined, Listing, Reader, Region, Scoring, Seen, Target
from ..targets.plan import Plan

_MOST_BYTES = 2**28
"""Of the temporaries of one part of a call. Up to three parts are alive at a time."""


class Take(NamedTuple):
    """run(region, positions): copies of the tokens at `[rows, heads, n_tokens]` local positions."""

    n_tokens: int

    def blank(self, spec: LayerSpec, n_rows: int) -> Seen:
        shape, dtype = (n_rows, spec.heads, self.n_tokens), spec.format.dtype
        keys, values = (mx.zeros((*shape, side.dim), dtype) for side in spec.format.sides)
        return Seen(keys, values)

    def reader(self, target: Target, region: Region, plan: Plan) -> Reader:
        return _tested(target, target.taking(region, plan, self.n_tokens))


class Group(NamedTuple):
    """run(region, rows): a call's index rows, lined up behind those that share their groups."""

    size: int
    n_tokens: int

    def blank(self, spec: LayerSpec, n_rows: int) -> Lined:
        return Lined(*starmap(mx.zeros, Lined.sizes(spec.format, n_rows, *self)))

    def reader(self, target: Target, region: Region, plan: Plan) -> Reader:
        return _tested(target, target.grouping(region, plan, *self))


class Choose(NamedTuple):
    """run(region, queries[, weights]): the lists of Step.choose()."""

    choice: Choice
    n_heads: int
    n_queries: int

    def blank(self, spec: LayerSpec, n_rows: int) -> mx.array:
        lists = self.choice.n_lists(self.n_heads), self.n_queries, self.choice.length
        return mx.zeros((n_rows, *lists), mx.int32)

    def reader(self, target: Target, region: Region, plan: Plan) -> Reader:
        choice, longest = self.choice, max(row.start + row.count for row in plan.rows)
        variant = target.choosing_variant(plan, choice, self.n_heads, self.n_queries)
        if variant is not None and targets.admits(target, variant):
            # Room for scores is rounded up to a power of two, and the best of them are copied.
            each = 12 * choice.n_lists(self.n_heads) * choice.n_blocks(longest)
            make = partial(target.choosing, region, variant, choice, self.n_heads)
        else:
            each = 16 * self.n_heads * (longest // choice.group)
            make = partial(_choosing_by_gathering, target, choice)
        return _in_parts(make, plan, self.n_queries, each)


class AttendChosen(NamedTuple):
    """run(region, queries, chosen, sinks): the result of Step.attend_chosen().

    With `recent`, the exact keys and values follow, from `recent - 1` tokens before the queries on.
    """

    listing: Listing
    scoring: Scoring
    n_heads: int
    n_queries: int
    sinks: mx.Dtype | None
    recent: int

    def blank(self, spec: LayerSpec, n_rows: int) -> mx.array:
        dim = spec.format.sides[not self.scoring.latent].dim
        return mx.zeros((n_rows, self.n_heads, self.n_queries, dim), spec.format.dtype)

    def reader(self, target: Target, region: Region, plan: Plan) -> Reader:
        listing, scoring, n_heads, n_queries, sinks, recent = self
        width = plan.spec.format.key_dim + plan.spec.format.value_dim
        variant = target.chosen_variant(plan, listing, scoring, n_heads, n_queries, sinks)
        if variant is not None and not recent and targets.admits(target, variant):
            # Only splits leave temporaries. Without them, parts just keep the grid within 32 bits.
            each = n_heads * (4 * width if variant.split else 64)
            make = partial(target.attending_chosen, region, variant, listing, scoring, n_heads)
        else:
            each = listing.n_tokens * (16 * plan.spec.heads * width + 12 * n_heads)
            make = partial(self._by_taking, target, region)
        return _in_parts(make, plan, n_queries, each)

    def _by_taking(self, target: Target, region: Region, plan: Plan, queries: range) -> Reader:
        take = Take(len(queries) * self.listing.n_tokens).reader(target, region, plan)
        spans = target.upload([n for row in plan.rows for n in (row.start, row.start + row.count)])

        def run(arrays: Sequence[Any], region: Region, *inputs: Any) -> mx.array:
            (spans, *planned), (some, chosen, sinks, *exact) = arrays, inputs
            at = spans[0::2, None] + mx.arange(len(queries))
            at = mx.where(at < spans[1::2, None], at, -1)
            tokens = listed_tokens(chosen, self.listing.block, at)
            wanted = mx.broadcast_to(tokens, (len(tokens), plan.spec.heads, *tokens.shape[2:]))
            seen = take.reading(planned).run(region, wanted.flatten(2))
            if exact:
                behind = at[:, None, :, None] - wanted
                newest = mx.arange(queries.start, queries.stop)[:, None] + self.recent - 1
                is_recent = (wanted >= 0) & (behind < self.recent)
                places = mx.where(is_recent, newest - behind, 0).flatten(2)[..., None]
                keys, values = (
                    mx.where(is_recent.flatten(2)[..., None], mx.take_along_axis(x, places, 2), old)
                    for x, old in zip(exact, seen, strict=False)
                )
                seen = Seen(keys, values)
            return attention_to(some, seen, tokens >= 0, self.scoring, sinks)

        return Reader(run, [spans, *take.arrays], take.sizes)


Request = Take | Group | Choose | AttendChosen
watcher: ContextVar[Callable[[Target, Request, Plan], None] | None]
watcher = ContextVar("watcher", default=None)
"""Is shown every request that is planned."""


def _tested(target: Target, reader: Reader) -> Reader:
    if reader.variant is not None:
        targets.require(target, reader.variant)
    return reader


def _in_parts(
    make: Callable[[Plan, range], Reader], plan: Plan, n_queries: int, each: int
) -> Reader:
    """One reader, or several in turn if `each` query's temporaries would be too many together.

    Each gets its own queries of the first two inputs, along axis 2.
    """
    size = max(min(piece_bytes(), _MOST_BYTES) // max(each * len(plan.rows), 1), 1)
    if size >= n_queries:
        return make(plan, range(n_queries))
    size = -(-n_queries // -(-n_queries // size))
    parts = []
    for first in range(0, n_queries, size):
        rows = [
            row._replace(
                start=row.start + min(first, row.count), count=min(max(row.count - first, 0), size)
            )
            for row in plan.rows
        ]
        queries = range(first, min(first + size, n_queries))
        parts.append((queries, make(replace(plan, rows=rows, prepared={}), queries)))
    return Reader(partial(_run_parts, parts), [], None)


def _run_parts(
    parts: Sequence[tuple[range, Reader]], _: Any, region: Region, *inputs: Any
) -> mx.array:
    outputs: list[mx.array] = []
    for queries, reader in parts:
        own = [x[:, :, queries.start : queries.stop] for x in inputs[:2]]
        outputs.append(reader.run(region, *own, *inputs[2:]).swapaxes(1, 2))
        # Left to itself, MLX would hold the temporaries of every part at once.
        mx.async_eval(outputs[-1])
        mx.eval(outputs[-2:-1])
    return mx.concatenate(outputs, axis=1).swapaxes(1, 2)


def _choosing_by_gathering(target: Target, choice: Choice, plan: Plan, queries: range) -> Reader:
    plans = [replace(plan, rows=[row], prepared={}) for row in plan.rows]

    def run(_: Any, region: Region, queries: mx.array, weights: Any = None) -> mx.array:
        shape = len(plans), choice.n_lists(queries.shape[1]), queries.shape[2], choice.length
        out = mx.full(shape, -1, mx.int32)
        for i, own in enumerate(plans):
            if count := own.rows[0].count:
                its = None if weights is None else weights[i, :, :count]
                seen = target.gather(region, own)
                out[i, :, :count] = _best(queries[i, :, :count], its, seen, choice)
        return out

    return Reader(run, [], None)


def _best(queries: mx.array, weights: mx.array | None, index: Seen, choice: Choice) -> mx.array:
    """For one row, whose `[heads, tokens, dim]` queries stand at the last of its index rows."""
    k, block, group, local, _ = choice
    n_queries, n_held = queries.shape[1], index.keys.shape[2]
    ends = mx.arange(n_held - n_queries + 1, n_held + 1)[:, None]
    lists = mx.full((choice.n_lists(len(queries)), n_queries, 0), n_held, mx.int32)
    if n_blocks := choice.n_blocks(n_held):
        halves = mx.split(queries.astype(mx.float32), 2, axis=2)
        first, second = (x[0, 0, group - 1 :: group].astype(mx.float32).T for x in index[:2])
        scores = halves[0] @ first + halves[1] @ second
        if weights is not None:
            scores = (mx.maximum(scores, 0) * weights[..., None]).sum(0, keepdims=True)
        if block > group:
            scores = mx.where(mx.arange(n_held) < ends, scores, -mx.inf)
            padding = [(0, 0), (0, 0), (0, -n_held % block)]
            scores = mx.pad(scores, padding, constant_values=-mx.inf)
            scores = mx.unflatten(scores, 2, (n_blocks, block)).max(3)
        numbers, n_seen = mx.arange(n_blocks), (ends - ends % group + block - 1) // block
        largest = mx.finfo(mx.float32).max
        ranks = mx.where(numbers >= n_seen - local, -mx.inf, mx.nan_to_num(-scores, -largest))
        # A stable sort, so that ties fall alike however the tokens were cut into calls.
        lists = mx.argsort(mx.where(numbers < n_seen, ranks, mx.inf), axis=2)[..., :k]
        lists = mx.where(lists.astype(mx.int32) < n_seen, lists.astype(mx.int32), n_held)
    if group > 1:
        unfinished = mx.where(ends % group, ends // group, n_held)
        lists = mx.concatenate([lists, mx.broadcast_to(unfinished, (*lists.shape[:2], 1))], axis=2)
    lists = mx.sort(lists, axis=2)
    padding = [(0, 0), (0, 0), (0, choice.length - lists.shape[2])]
    return mx.pad(mx.where(lists < n_held, lists, -1), padding, constant_values=-1)


def listed_tokens(chosen: mx.array, block: int, at: mx.array) -> mx.array:
    """The positions on the lists of queries at `[rows, queries]`, with -1 for those ignored."""
    at = at[:, None, :, None]
    if block > 1:
        firsts = mx.where((chosen >= 0) & (chosen <= at // block), chosen * block, -block)
        chosen = (firsts[..., None] + mx.arange(block)).flatten(3)
    return mx.where((chosen >= 0) & (chosen <= at), chosen, -1)


def attention_to(
    queries: mx.array, seen: Seen, counts: mx.array, scoring: Scoring, sinks: mx.array | None
) -> mx.array:
    """Each query has its own tokens in `seen`, of which those marked in `counts` count."""
    heads, n_queries = seen.keys.shape[1], queries.shape[2]
    keys, values = (mx.unflatten(x, 2, (n_queries, -1)).astype(mx.float32) for x in seen[:2])
    stacked = mx.unflatten(queries, 1, (heads, -1)).swapaxes(2, 3).astype(mx.float32)
    scores = stacked[..., : keys.shape[4]] @ keys.swapaxes(3, 4)
    if scoring.latent:
        scores += stacked[..., keys.shape[4] :] @ values.swapaxes(3, 4)
    scores *= scoring.scale
    if scoring.softcap is not None:
        scores = mx.tanh(scores / scoring.softcap) * scoring.softcap
    # Tokens that do not count are zeros, so a query that has none gives zeros.
    scores = mx.where(counts[:, :, :, None], scores, mx.finfo(mx.float32).min)
    if sinks is not None:
        column = sinks.astype(mx.float32).reshape(heads, 1, -1, 1)
        scores = mx.concatenate([scores, mx.broadcast_to(column, (*scores.shape[:4], 1))], axis=4)
    weights = mx.softmax(scores, axis=4)[..., : keys.shape[3]]
    out = weights @ (keys if scoring.latent else values)
    return out.swapaxes(2, 3).flatten(1, 2).astype(queries.dtype)
