"""Appends, the stand-alone kernels, and allocated memory."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from harness import (
    KV_HEADS,
    LAYERS,
    TOKEN_BYTES,
    K,
    Result,
    Timing,
    clean,
    compare,
    layers_that_fit,
    memory_budget,
    noise,
    our_cache,
    size_name,
    stock_caches,
    time_steps,
)
from mlx_lm.models import cache as stock

import kvcache


def _ours(cache: kvcache.KVCache, n_layers: int, n_tokens: int) -> Timing:
    keys, values = noise(1, KV_HEADS, n_tokens), noise(1, KV_HEADS, n_tokens)

    def step() -> Any:
        for layer in range(n_layers):
            cache.append(layer, keys, values)
        return cache.state

    return time_steps(step, n_layers, overlap=False, n=100)


def _stock(layers: list[Any], n_tokens: int) -> Timing:
    keys, values = noise(1, KV_HEADS, n_tokens), noise(1, KV_HEADS, n_tokens)

    def step() -> Any:
        return [layer.update_and_fetch(keys, values) for layer in layers]

    return time_steps(step, len(layers), overlap=False, n=100)


def run() -> Iterator[Result]:
    times = []
    for capacity in (K, 8 * K, 32 * K, 128 * K):
        clean()
        n_layers, held = layers_that_fit(capacity * TOKEN_BYTES), [capacity - 200]
        ours = _ours(our_cache(n_layers, held, capacity=capacity), n_layers, 1)
        peer = _stock(stock_caches(n_layers, held), 1)
        times.append(ours.median)
        yield compare(f"Append 1 token, capacity {size_name(capacity)}", ours, peer, 2)
    yield Result(
        "Append, slowest capacity against fastest", max(times), min(times), "us", 1 / 1.1, "as fast"
    )

    clean()
    ours = _ours(our_cache(LAYERS, [5000], window=4096), LAYERS, 4)
    peer = _stock(stock_caches(LAYERS, [5000], lambda: stock.RotatingKVCache(4096)), 4)
    yield compare("Append 4 tokens to a full ring of 4,096", ours, peer, 3)

    clean()
    x, y = (mx.random.normal((min(2**28, memory_budget() // 64),)) for _ in range(2))
    fused = mx.compile(lambda x, y: 2.0 * x + y)
    for name, mine, theirs in (
        ("copy", lambda: kvcache.copy(x), lambda: mx.negative(x)),
        ("saxpy", lambda: kvcache.saxpy(2.0, x, y), lambda: fused(x, y)),
    ):
        ours, peer = time_steps(mine, 1), time_steps(theirs, 1)
        yield compare(
            f"{name}, {x.nbytes >> 20} MiB", ours, peer, 0.9, meaning="of MLX's bandwidth"
        )

    clean()
    before = mx.get_active_memory()
    cache = our_cache(LAYERS, [4000], capacity=8 * K, window=[None, 1024] * (LAYERS // 2))
    clean()
    allocated = (mx.get_active_memory() - before) / 2**20
    yield Result("Allocated memory", allocated, cache.nbytes / 2**20, "MiB", 0.99, "nbytes of it")
