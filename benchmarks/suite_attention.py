"""Append plus attention, against mlx-lm's cache plus stock attention."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from harness import K, Result, clean, compare, copy_bandwidth, seconds, size_name
from layers import LAYERS, RAGGED, TOKEN_BYTES, against_stock, our_cache, our_step, stock_step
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

    mine, theirs = (time * 1e6 / LAYERS for time in seconds(ours, peer))
    return Result("Prefill 8K in chunks of 2K, attention only", mine, theirs, "us", 0.95)


def run() -> Iterator[Result]:
    for n in (K, 2 * K, 4 * K, 8 * K, 16 * K, 32 * K, 128 * K):
        ours, peer = against_stock([n], rounds=12)
        yield compare(f"Attend, {size_name(n)}", ours, peer, 1.15 if n > 32 * K else 1.5)
    clean()
    at_copy_speed = 128 * K * TOKEN_BYTES / copy_bandwidth() * 1e6
    yield Result("Attend, 128K, bandwidth", ours.median, at_copy_speed, "us", 0.85, "of a copy's")

    ours, peer = against_stock(RAGGED, rounds=2)
    yield compare("Attend, 16 rows of 512 to 8,192", ours, peer, 6)
    ours, peer = against_stock([5000], [{"window": 4096}], 4, lambda: stock.RotatingKVCache(4096))
    yield compare("Attend, full ring of 4,096, 4 queries", ours, peer, 2)
    yield _prefill()
