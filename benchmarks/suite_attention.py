"""Append plus attention, against mlx-lm's cache plus stock attention."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from harness import (
    LAYERS,
    RAGGED,
    SKEWED,
    TOKEN_BYTES,
    K,
    Result,
    clean,
    compare,
    copy_bandwidth,
    our_cache,
    our_step,
    seconds,
    size_name,
    stock_step,
    time_ours,
    time_stock,
)
from mlx_lm.models import cache as stock


def _prefill() -> Result:
    clean()
    cache = our_cache(LAYERS, [1], capacity=8 * K)
    step = our_step(cache, LAYERS, 2 * K)
    layers: list[Any] = [stock.KVCache() for _ in range(LAYERS)]
    peer_step = stock_step(layers, 1, 2 * K)

    def ours() -> None:
        cache.reset()
        for _ in range(4):
            mx.eval(step(), cache.state)

    def peer() -> None:
        layers[:] = [stock.KVCache() for _ in layers]
        for _ in range(4):
            mx.eval(peer_step(), [layer.state for layer in layers])

    times = (seconds(prefill) * 1e6 / LAYERS for prefill in (ours, peer))
    return Result("Prefill 8K in chunks of 2K, attention only", *times, "us", 0.95)


def run() -> Iterator[Result]:
    for n in (K, 2 * K, 4 * K, 8 * K, 16 * K, 32 * K, 128 * K):
        ours = time_ours([n])
        yield compare(f"Attend, {size_name(n)}", ours, time_stock([n]), 1.15 if n > 32 * K else 1.5)
    clean()
    at_copy_speed = 128 * K * TOKEN_BYTES / copy_bandwidth() * 1e6
    yield Result("Attend, 128K, bandwidth", ours.median, at_copy_speed, "us", 0.85, "of a copy's")

    yield compare("Attend, 16 rows of 512 to 8,192", time_ours(RAGGED), time_stock(RAGGED, n=12), 6)
    yield compare(
        "Attend, 1 row of 8,192 and 15 of 512", time_ours(SKEWED), time_stock(SKEWED, n=12), None
    )
    ring = time_stock([5000], 4, lambda: stock.RotatingKVCache(4096))
    yield compare(
        "Attend, full ring of 4,096, 4 queries", time_ours([5000], 4, window=4096), ring, 2
    )
    yield _prefill()
