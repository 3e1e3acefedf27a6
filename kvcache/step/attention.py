"""Attention over gathered keys and values, for the calls that the fused kernel does not cover."""

from functools import lru_cache
from typing import Any, NamedTuple

import mlx.core as mx

from ..spec.retention import Retention
from ..targets.base import Scoring, Seen
from ..targets.plan import Plan

_LEAST_CHUNK, _LARGEST_CHUNK = 128, 1024
_KEY_TILE = 64
_MOST_SCORES = 2**24  # per query head, that are spelled out at a time


class Exact(NamedTuple):
    """The last of some tokens, as they were given. Each query sees its newest `span` so."""

    keys: mx.array
    values: mx.array
    span: int

    def of(self, rows: slice, heads: slice = slice(None)) -> "Exact":
        return Exact(self.keys[rows, heads], self.values[rows, heads], self.span)

    def mask(self, n_queries: int) -> mx.array:
        """For queries that stand at the last of these tokens."""
        n_keys = self.keys.shape[2]
        behind = mx.arange(n_keys - n_queries, n_keys)[:, None] - mx.arange(n_keys)
        return (behind >= 0) & (behind < self.span)

    def seen_by(self, n_queries: int, n_later: int) -> "Exact":
        """What so many queries see, when `n_later` tokens come after them."""
        stop = self.keys.shape[2] - n_later
        own = slice(max(stop - n_queries - self.span + 1, 0), stop)
        return Exact(self.keys[:, :, own], self.values[:, :, own], self.span)


def causal_attention(
    queries: mx.array,
    seen: Seen,
    retention: Retention,
    scoring: Scoring,
    sinks: mx.array | None,
    shared: dict[Any, mx.array],
    exact: Exact | None = None,
) -> mx.array:
    """The queries stand at the last keys. The first key is one that the first query sees.

    A masked NaN still spoils a matrix product. So where a window hides keys, `seen` must be
    screened, and afterwards only the queries that saw such a token are spoilt.

    `shared` is kept between calls with one `retention` and one `scoring`. `exact` tokens follow
    the others, and the mask lets each query see a token in only one of its two forms.
    """
    n_queries, n_keys = queries.shape[2], seen.keys.shape[2]
    start, keep, span = n_keys - n_queries, retention.keep, retention.span
    if exact is None and not retention.evicts(n_keys) and (n_queries == 1 or scoring.is_stock):
        causal = "causal" if n_queries > 1 else None
        return masked_attention(queries, seen.keys, seen.values, causal, scoring, sinks)

    # Each chunk of queries meets only the keys in its windows, which keeps the cost linear.
    chunk = min(max(span, _LEAST_CHUNK), _LARGEST_CHUNK)
    if not retention.bounded:  # Here each chunk costs a copy of the history.
        chunk = max(chunk, start // 16)
    if not scoring.is_stock:
        chunk = max(1, min(chunk, _MOST_SCORES // min(n_keys, keep + span + chunk)))
    if exact is not None and seen.spoils_below is not None:  # Its codes are not finite either.
        keys, values = (mx.nan_to_num(x, 0, 0, 0) for x in (exact.keys, exact.values))
        exact = Exact(keys, values, exact.span)
    outputs = []
    for first in range(start, n_keys, chunk):
        stop = min(first + chunk, n_keys)
        some = queries[:, :, first - start : stop - start]
        newest = exact and exact.seen_by(stop - first, n_keys - stop)
        if newest and first >= newest.span and not retention.evicts(stop):
            outputs.append(_with_band(some, seen, stop, newest, scoring, sinks, shared))
            continue
        reach = keep, retention.oldest_seen(first), stop
        # Chunks of one size past the first eviction have one mask, and so have all layers.
        key = "mask", first - reach[1], stop - first
        if key not in shared:
            at, behind = mx.arange(first, stop)[:, None], _visible(mx.arange(stop), 0, *reach)
            last = at - newest.span if newest else at
            shared[key] = (behind <= last) & ((behind < keep) | (at - behind < span))
            if newest:
                shared[key] = mx.concatenate([shared[key], newest.mask(stop - first)], axis=1)
            if _adds_masks(scoring):
                shared[key] = mx.where(shared[key], 0, -mx.inf).astype(queries.dtype)
        keys, values = _visible(seen.keys, 2, *reach), _visible(seen.values, 2, *reach)
        if newest:
            keys = mx.concatenate([keys, newest.keys], axis=2)
            values = mx.concatenate([values, newest.values], axis=2)
        outputs.append(masked_attention(some, keys, values, shared[key], scoring, sinks))
    out = mx.concatenate(outputs, axis=2)
    if seen.spoils_below is None:
        return out
    if (start, n_keys) not in shared:
        shared[start, n_keys] = mx.arange(start, n_keys, dtype=mx.uint32)
    spoilt = mx.cummax(seen.spoils_below, axis=2)[:, :, start:] > shared[start, n_keys]
    grouped = mx.unflatten(out, 1, (seen.keys.shape[1], -1))
    return mx.where(spoilt[:, :, None, :, None], mx.nan, grouped).flatten(1, 2)


def _adds_masks(scoring: Scoring) -> bool:
    """On CUDA, MLX would spell a boolean mask out for every head, at every call."""
    return scoring.is_stock and mx.cuda.is_available()


def _with_band(
    queries: mx.array,
    seen: Seen,
    stop: int,
    exact: Exact,
    scoring: Scoring,
    sinks: mx.array | None,
    shared: dict[Any, mx.array],
) -> mx.array:
    """For queries that end at `stop` and see every token, their newest in `exact`.

    Each row of the mask is the one before it, moved by a token. So with the last query first, all
    rows are views of one, and the mask takes no memory. With a span of 2:

        key        codes 0 1 2 3   exact 2 3 4 5
        query 5          x x x x         . . x x
        query 4          x x x .         . x x .
        query 3          x x . .         x x . .
    """
    n_queries, n_exact, n_seen = queries.shape[2], exact.keys.shape[2], stop - exact.span
    # The newest codes are hidden, so they can fill the last tile of keys.
    n_codes = min(n_seen + -(n_seen + n_exact) % _KEY_TILE, stop)
    if (key := ("band", stop, n_queries)) not in shared:
        n_keys = n_codes + n_exact
        at = mx.arange(n_keys + n_queries - 1)
        line = (at < n_seen) | ((at >= n_keys - exact.span) & (at < n_keys))
        if _adds_masks(scoring):
            line = mx.where(line, 0, -mx.inf).astype(queries.dtype)
        mask = mx.as_strided(line, (n_queries, n_keys), (1, 1))
        shared[key] = mx.contiguous(mask) if _adds_masks(scoring) else mask  # cuDNN aligns rows.
    keys = mx.concatenate([seen.keys[:, :, :n_codes], exact.keys], axis=2)
    values = mx.concatenate([seen.values[:, :, :n_codes], exact.values], axis=2)
    backwards = mx.contiguous(queries[:, :, ::-1])
    return masked_attention(backwards, keys, values, shared[key], scoring, sinks)[:, :, ::-1]


def without_gaps(seen: Seen, plan: Plan, scoring: Scoring) -> Seen:
    """From a pool, `ops` gives views into whole records. _product() would copy them per head."""
    if plan.table is None or scoring.is_stock or scoring.latent:
        return seen
    return seen._replace(keys=mx.contiguous(seen.keys), values=mx.contiguous(seen.values))


def _visible(array: mx.array, axis: int, keep: int, oldest: int, stop: int) -> mx.array:
    def between(first: int, last: int) -> mx.array:
        return array[(slice(None),) * axis + (slice(first, last),)]

    if oldest == keep or keep == 0:
        return between(oldest - keep, stop)
    return mx.concatenate([between(0, keep), between(oldest, stop)], axis=axis)


def masked_attention(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    mask: Any,
    scoring: Scoring,
    sinks: mx.array | None,
) -> mx.array:
    if sinks is not None:
        sinks = sinks.astype(queries.dtype)
    if scoring.is_stock:
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=scoring.scale, mask=mask, sinks=sinks
        )
    scores = scores_of(queries, keys, values, mask, scoring)
    if sinks is None:
        return weighted(mx.softmax(scores, axis=-1, precise=True), keys, values, scoring)
    column = mx.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))
    weights = mx.softmax(mx.concatenate([scores, column], axis=-1), axis=-1, precise=True)
    return weighted(weights[..., :-1], keys, values, scoring)


def scores_of(
    queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array | None, scoring: Scoring
) -> mx.array:
    """[rows, query heads, queries, keys], rounded as stock attention does where it is not fused."""
    stacked = (queries * scoring.scale).reshape(*keys.shape[:2], -1, queries.shape[3])
    if scoring.latent and stacked.shape[2] > stacked.shape[3]:
        # With so many queries a copy of the tokens is smaller than a second pass over the scores.
        scores = stacked @ mx.concatenate([keys, values], axis=-1).swapaxes(2, 3)
    elif scoring.latent:
        content, position = mx.split(stacked, [keys.shape[3]], axis=-1)
        scores = mx.addmm(position @ values.swapaxes(2, 3), content, keys.swapaxes(2, 3))
    else:
        scores = _product(stacked, keys.swapaxes(2, 3), queries.shape[2])
    scores = scores.reshape(*queries.shape[:3], -1)
    if scoring.softcap is not None:
        capped = _capped if mx.default_device() == mx.cpu else _capped_at_once
        scores = capped(scores, _as_array(scoring.softcap))
    return scores if mask is None else mx.where(mask, scores, mx.finfo(scores.dtype).min)


@lru_cache(maxsize=8)
def _as_array(softcap: float) -> mx.array:
    """Cached, or every layer of every step would allocate one."""
    return mx.array(softcap, mx.float32)


def _capped(scores: mx.array, softcap: mx.array) -> mx.array:
    return mx.tanh(scores.astype(mx.float32) / softcap) * softcap


# One pass over the scores. On a CPU it would need a C++ compiler.
_capped_at_once = mx.compile(_capped, shapeless=True)


def weighted(weights: mx.array, keys: mx.array, values: mx.array, scoring: Scoring) -> mx.array:
    """The result of attention, from weights in the shape of its scores."""
    stacked = weights.astype(keys.dtype).reshape(*keys.shape[:2], -1, keys.shape[2])
    out = stacked @ keys if scoring.latent else _product(stacked, values, weights.shape[2])
    return out.reshape(*weights.shape[:3], -1)


def _product(stacked: mx.array, history: mx.array, n_queries: int) -> mx.array:
    """A group's query heads are stacked as extra queries, so the history is read once, in place.

    But a matrix of a few rows leaves most of a GPU idle, where one vector for each head does not.
    """
    if n_queries > 1:
        return stacked @ history
    return mx.expand_dims(stacked, 3) @ mx.expand_dims(history, 2)
