"""Append plus attention for one new token, at Llama 3 8B's shape."""

from collections.abc import Iterator
from functools import partial

import mlx.core as mx
from harness import (
    K,
    Result,
    against_floor,
    clean,
    compare,
    layers_that_fit,
    race,
    share,
    size_name,
    sized,
)
from layers import (
    HEAD_DIM,
    KV_HEADS,
    RAGGED,
    TOKEN_BYTES,
    fill,
    our_cache,
    our_step,
    stock_caches,
    stock_step,
)
from mlx_lm.models import cache as stock

from kvcache import Pool

_LENGTHS = sized((K, 8 * K, 32 * K, 128 * K), (32, 128))
_WINDOW = sized(4 * K, 32)
_MOST_LAYERS = 16
# The host bounds shorter lengths, so they have no target.
_TARGETS = {(128 * K, ""): 1.15, (128 * K, "pooled"): 1}
_TARGETS |= {(128 * K, "8 bits"): 1.4, (128 * K, "4 bits"): 1.8}


def _by_length(n: int) -> Iterator[Result]:
    """The peer is bf16 in every row, since mlx-lm's quantized attention is not fused."""
    n_layers = layers_that_fit(2 * n * TOKEN_BYTES, _MOST_LAYERS)
    room = n_layers * (n + K) * TOKEN_BYTES
    pool = Pool(n_layers=n_layers, n_kv_heads=KV_HEADS, head_dim=HEAD_DIM, max_bytes=room)
    caches = {"": our_cache(n_layers, [n]), "pooled": fill(pool.open()[0], n_layers, [n])}
    caches |= {f"{b} bits": our_cache(n_layers, [n], key_bits=b, value_bits=b) for b in (8, 4)}
    steps = [our_step(cache, n_layers) for cache in caches.values()]
    *timings, peer = race([*steps, stock_step(stock_caches(n_layers, [n]))], n_layers, n=6)
    for way, ours in zip(caches, timings, strict=True):
        name = ", ".join(filter(None, ["Attend", size_name(n), way]))
        details = {"tokens": n, "way": way}
        yield compare(name, ours, peer, _TARGETS.get((n, way)), details=details)
    if n == _LENGTHS[-1]:
        yield against_floor(f"Attend, {size_name(n)}, bandwidth", timings[0], n * TOKEN_BYTES, 0.9)


def _ragged() -> Iterator[Result]:
    """Stock attention is timed with no mask, which on CUDA would take it off its fast path."""
    n_rows, longest = len(RAGGED), max(RAGGED)
    n_layers = layers_that_fit(n_rows * longest * TOKEN_BYTES, _MOST_LAYERS)
    padded = [stock.KVCache() for _ in range(n_layers)]
    for layer in padded:
        keys = mx.random.normal((n_rows, KV_HEADS, longest, HEAD_DIM), mx.bfloat16)
        mx.eval(layer.update_and_fetch(keys, -keys))
    steps = our_step(our_cache(n_layers, RAGGED), n_layers), stock_step(padded, n_rows)
    name = f"Attend, {n_rows} rows of {min(RAGGED)} to {longest:,}"
    yield compare(name, *race(steps, n_layers), 1.5, meaning="faster than padded, with no mask")


def _ring() -> Iterator[Result]:
    n_layers, held = layers_that_fit(_WINDOW * TOKEN_BYTES), [_WINDOW + 100]
    rings = stock_caches(n_layers, held, lambda: stock.RotatingKVCache(_WINDOW))
    steps = our_step(our_cache(n_layers, held, window=_WINDOW), n_layers), stock_step(rings)
    yield compare(f"Attend, full ring of {size_name(_WINDOW)}", *race(steps, n_layers), None)


def run() -> Iterator[Result]:
    for case in share([*(partial(_by_length, n) for n in _LENGTHS), _ragged, _ring]):
        clean()
        yield from case()
