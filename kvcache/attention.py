"""Attention over gathered keys and values, for the calls that the fused kernel does not cover."""

from typing import Any

import mlx.core as mx

from .positions import Retention
from .targets.base import Scoring

_LEAST_CHUNK, _LARGEST_CHUNK = 128, 1024
_SOFTCAP_SCORES = 2**24  # per query head, at a time


def causal_attention(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    retention: Retention,
    scoring: Scoring,
    sinks: mx.array | None,
    masks: dict[Any, mx.array],
) -> mx.array:
    """The queries stand at the last keys. The first key is one that the first query sees.

    `masks` is kept between calls with one `retention`.
    """
    n_queries, n_keys = queries.shape[2], keys.shape[2]
    start, keep, span = n_keys - n_queries, retention.keep, retention.span
    evicts = n_keys > keep + span
    if sinks is not None:
        sinks = sinks.astype(queries.dtype)
    if not evicts and scoring.softcap is None:
        return _attend(queries, keys, values, "causal" if n_queries > 1 else None, scoring, sinks)

    # Each chunk of queries meets only the keys in its windows, which keeps the cost linear.
    chunk = min(max(span, _LEAST_CHUNK), _LARGEST_CHUNK)
    if scoring.softcap is not None:
        chunk = max(1, min(chunk, _SOFTCAP_SCORES // min(n_keys, keep + span + chunk)))
    if evicts:
        # A masked NaN still spoils a matrix product. Take such tokens out, and afterwards spoil
        # only the queries that see them. Zero times a finite number is the only zero.
        unsound = ((keys * 0).sum(-1) + (values * 0).sum(-1)) != 0
        keys, values = (mx.where(unsound[..., None], 0, x) for x in (keys, values))
    outputs = []
    for first in range(start, n_keys, chunk):
        stop = min(first + chunk, n_keys)
        seen = keep, retention.oldest_seen(first), stop
        # Chunks of one size past the first eviction have one mask, and so have all layers.
        key = first - seen[1], stop - first
        if key not in masks:
            at, behind = mx.arange(first, stop)[:, None], _visible(mx.arange(stop), 0, *seen)
            masks[key] = (behind <= at) & ((behind < keep) | (at - behind < span))
        some_keys, some_values = _visible(keys, 2, *seen), _visible(values, 2, *seen)
        some = queries[:, :, first - start : stop - start]
        out = _attend(some, some_keys, some_values, masks[key], scoring, sinks)
        if evicts:
            spoilt = (masks[key] & _visible(unsound, 2, *seen)[:, :, None]).any(-1)
            grouped = mx.unflatten(out, 1, (keys.shape[1], -1))
            out = mx.where(spoilt[:, :, None, :, None], mx.nan, grouped).flatten(1, 2)
        outputs.append(out)
    return mx.concatenate(outputs, axis=2)


def _visible(array: mx.array, axis: int, keep: int, oldest: int, stop: int) -> mx.array:
    def between(first: int, last: int) -> mx.array:
        return array[(slice(None),) * axis + (slice(first, last),)]

    if oldest == keep or keep == 0:
        return between(oldest - keep, stop)
    return mx.concatenate([between(0, keep), between(oldest, stop)], axis=axis)


def _attend(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    mask: Any,
    scoring: Scoring,
    sinks: mx.array | None,
) -> mx.array:
    if scoring.softcap is None:
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=scoring.scale, mask=mask, sinks=sinks
        )
    # Stock attention has no softcap. The query heads of a group are stacked as extra queries.
    n_rows, n_heads, n_queries, dim = queries.shape
    stacked = queries.astype(mx.float32).reshape(n_rows, keys.shape[1], -1, dim)
    scores = stacked @ keys.astype(mx.float32).swapaxes(2, 3) * (scoring.scale / scoring.softcap)
    scores = (mx.tanh(scores) * scoring.softcap).reshape(n_rows, n_heads, n_queries, -1)
    scores = mx.where(mask, scores, -mx.inf)
    if sinks is not None:
        column = mx.broadcast_to(sinks[:, None, None], (n_rows, n_heads, n_queries, 1))
        scores = mx.concatenate([scores, column.astype(mx.float32)], axis=-1)
    weights = mx.softmax(scores, axis=-1)[..., : keys.shape[2]]
    out = weights.reshape(*stacked.shape[:3], -1) @ values.astype(mx.float32)
    return out.reshape(n_rows, n_heads, n_queries, -1).astype(queries.dtype)
