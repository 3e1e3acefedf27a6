"""The calls of a sparse layer: store index rows, choose by them, and attend to what was chosen."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import mlx.core as mx

from ..errors import StepError
from ..spec.arguments import index, integer
from ..spec.layout import Layout
from ..spec.retention import MAX_TOKENS
from ..targets.base import Choice, Listing, Reader, Region
from .readers import AttendChosen, Choose, Group, Request, Take
from .signature import Signature, cast, cast_back, check_array

Summarize = Callable[[mx.array, mx.array], mx.array]
MAX_CHOSEN = 2**20
"""The most tokens that one query's list may stand for."""


class _Step(Protocol):
    """A step, or what stands for one in a trace."""

    n_tokens: int
    _n_rows: int
    _layout: Layout
    _regions: list[Region]

    @property
    def positions(self) -> mx.array: ...

    def _put(self, layer: int, keys: mx.array, values: mx.array) -> None: ...

    def _reader(self, layer: int, request: Request) -> Reader: ...

    def _pace(self, out: mx.array) -> None: ...


def index_write(layout: Layout, n_rows: int, layer: Any, rows: Any) -> tuple[int, Any]:
    """The companion that stores a layer's index rows, and their halves. Raises on a misfit."""
    return _companion(layout, n_rows, layer, rows), mx.split(rows, 2, axis=3)


def _companion(layout: Layout, n_rows: int, layer: Any, rows: Any) -> int:
    layer = index("layer", layer, layout.n_layers)
    if layer not in layout.index_of:
        raise ValueError(f"Layer {layer} has no index rows. Give the cache an `index_dim` for it.")
    check_array("rows", rows, (n_rows, 1, None, layout.index_dim(layer)), layer)
    return layout.index_of[layer]


def _check_length(step: _Step, layer: int, array: mx.array) -> None:
    if array.shape[2] != step.n_tokens:
        raise StepError(
            f"Layer {layer} was given {array.shape[2]:,} tokens in a step of {step.n_tokens:,}. "
            "If the rest is padding, pass `padded_to` to prepare()."
        )


def append_index(step: _Step, layer: int, rows: mx.array, summarize: Summarize | None) -> None:
    layout = step._layout
    companion = _companion(layout, step._n_rows, layer, rows)
    _check_length(step, layer, rows)
    if (summarize is None) != (layout.index_group == 1):
        raise ValueError(
            "`summarize` makes one index row of a group's, so it goes with an `index_group` above "
            f"1, and only then. This cache's is {layout.index_group}."
        )
    rows = cast(rows, layout.dtype)
    if summarize is not None and step.n_tokens:
        rows = _with_summaries(step, layer, rows, summarize)
    step._put(companion, *mx.split(rows, 2, axis=3))


def _with_summaries(step: _Step, layer: int, rows: mx.array, summarize: Summarize) -> mx.array:
    """`rows`, with each group's summary in the place of its last.

    Every token is summarized as if it ended a group. That costs less than picking out those that
    do, which differ from row to row and from step to step.
    """
    companion, group = step._layout.index_of[layer], step._layout.index_group
    n_rows, _, n_tokens, dim = rows.shape
    reader = step._reader(companion, Group(group, n_tokens))
    groups, firsts, ends = reader.run(step._regions[companion], rows)
    if n_tokens > 1:
        strides = groups.shape[3] * dim, 0, dim, dim, 1
        groups = mx.as_strided(groups, (n_rows, 1, n_tokens, group, dim), strides)
    summaries = summarize(groups, firsts)
    check_array("summarize()", summaries, rows.shape, layer)
    return mx.where(ends, cast(summaries, rows.dtype), rows)


def choose(
    step: _Step,
    layer: int,
    queries: mx.array,
    rows: mx.array,
    k: int,
    weights: mx.array | None,
    block: int | None,
    local: int,
    summarize: Summarize | None,
) -> mx.array:
    layout, group = step._layout, step._layout.index_group
    companion = _companion(layout, step._n_rows, layer, rows)
    _check_length(step, layer, rows)
    check_array("queries", queries, (len(rows), None, *rows.shape[2:]), layer)
    n_heads = integer("the number of index heads", queries.shape[1], 1)
    block = integer("block", group if block is None else block, 1, MAX_CHOSEN)
    if block != group > 1:
        raise ValueError(f"`block` is {block}, but this cache chooses groups of {group}. Omit it.")
    k = integer("k", k, 1, MAX_CHOSEN // block)
    choice = Choice(k, block, group, integer("local", local, 0, k), summed=weights is not None)
    inputs = [cast(queries, layout.dtype)]
    if weights is not None:
        inputs.append(_spread(weights, queries.shape[:3]))
    request = Choose(choice, n_heads, step.n_tokens)
    if not step.n_tokens:
        return request.blank(layout.layers[companion], len(rows))
    reader = step._reader(companion, request)
    append_index(step, layer, rows, summarize)
    return reader.run(step._regions[companion], *inputs)


def _spread(weights: Any, shape: Sequence[int]) -> mx.array:
    if not isinstance(weights, mx.array):
        raise TypeError(f"`weights` must be an mx.array or None, not {type(weights).__name__}.")
    try:
        return mx.broadcast_to(cast(weights, mx.float32), shape)
    except ValueError:
        raise ValueError(
            f"`weights` has shape {list(weights.shape)}, which does not broadcast to "
            f"{list(shape)} (batch, index heads, tokens). Check the axis order."
        ) from None


def attend_chosen(
    step: _Step, layer: int, signature: Signature, arrays: Sequence[Any], chosen: Any, block: Any
) -> mx.array:
    for name, array in zip(("queries", "keys"), arrays, strict=False):
        if array is None:
            check_array(name, array, (), layer)
    if signature.spec.retention.bounded:
        raise ValueError(
            f"Layer {layer} has a window of {signature.spec.retention.window:,}, and only a global "
            "layer holds every token that a list may name. Use attend()."
        )
    _check_length(step, layer, arrays[0])
    block = integer("block", block, 1, MAX_CHOSEN)
    chosen = _checked_lists(chosen, signature, layer, block)
    queries, keys, values, sinks = signature.cast(*arrays)
    if not step.n_tokens:
        return mx.zeros((*queries.shape[:3], signature.out_dim), arrays[0].dtype)
    listing = Listing(chosen.shape[1], chosen.shape[3], block)
    shape = signature.n_heads, step.n_tokens
    ring = step._layout.recent_of.get(layer)
    recent = 0 if ring is None else step._layout.recent
    request = AttendChosen(listing, signature.scoring, *shape, signature.sinks, recent)
    reader = step._reader(layer, request)
    exact = () if ring is None else _newest(step, ring, keys, values)
    step._put(layer, keys, values)
    out = reader.run(step._regions[layer], queries, chosen, sinks, *exact)
    step._pace(out)
    return cast_back(out, arrays[0])


def _newest(step: _Step, ring: int, keys: mx.array, values: mx.array) -> Sequence[mx.array]:
    """The keys and values as they were given, from `recent - 1` tokens before the step's on."""
    if not (n := step._layout.recent - 1):
        return keys, values
    local = mx.minimum(step.positions, n)[:, None, None] + mx.arange(-n, 0)
    wanted = mx.broadcast_to(local, (*keys.shape[:2], n))
    earlier = step._reader(ring, Take(n)).run(step._regions[ring], wanted)
    return [mx.concatenate([*pair], axis=2) for pair in zip(earlier, (keys, values), strict=False)]


def _checked_lists(chosen: Any, signature: Signature, layer: int, block: int) -> mx.array:
    if not isinstance(chosen, mx.array) or not mx.issubdtype(chosen.dtype, mx.integer):
        found = chosen.dtype if isinstance(chosen, mx.array) else type(chosen).__name__
        raise TypeError(f"`chosen` must be an mx.array of integers, not {found}.")
    n_rows, heads, n_tokens = signature.n_rows, signature.spec.heads, signature.n_tokens
    if chosen.shape[:-1] not in ((n_rows, 1, n_tokens), (n_rows, heads, n_tokens)):
        lists = "1" if heads == 1 else f"1 or {heads}"
        raise ValueError(
            f"`chosen` has shape {list(chosen.shape)}, but layer {layer} takes [{n_rows}, {lists}, "
            f"{n_tokens}, any] (batch, lists, tokens, entries). Give one list, or one per KV head."
        )
    integer("the number of tokens on a list", chosen.shape[3] * block, 1, MAX_CHOSEN)
    if chosen.itemsize > 4:  # A plain cast would wrap these round into the row.
        chosen = mx.clip(chosen.astype(mx.int64), -1, MAX_TOKENS)
    return chosen.astype(mx.int32)
