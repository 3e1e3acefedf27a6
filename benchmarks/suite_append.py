"""Appends, the stand-alone kernels, and allocated memory."""

from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from harness import (
    KV_HEADS,
    LAYERS,
    TOKEN_BYTES,
    K,
    Result,
    clean,
    compare,
    layers_that_fit,
    memory_budget,
    noise,
    our_cache,
    race,
    seconds,
    size_name,
    stock_caches,
)
from mlx_lm.models import cache as stock

import kvcache

_CAPACITIES = (K, 8 * K, 32 * K, 128 * K)


def _ours(cache: kvcache.KVCache, n_layers: int, n_tokens: int) -> Callable[[], Any]:
    keys, values = noise(1, KV_HEADS, n_tokens), noise(1, KV_HEADS, n_tokens)

    def step() -> Any:
        for layer in range(n_layers):
            cache.append(layer, keys, values)
        return cache.state

    return step


def _stock(layers: list[Any], n_tokens: int) -> Callable[[], Any]:
    keys, values = noise(1, KV_HEADS, n_tokens), noise(1, KV_HEADS, n_tokens)
    return lambda: [layer.update_and_fetch(keys, values) for layer in layers]


def _one_token() -> Iterator[Result]:
    n_layers, steps = layers_that_fit(sum(_CAPACITIES) * TOKEN_BYTES), []
    for capacity in _CAPACITIES:
        held = [capacity - 600]
        steps.append(_ours(our_cache(n_layers, held, capacity=capacity), n_layers, 1))
        steps.append(_stock(stock_caches(n_layers, held), 1))
    timings = race(steps, n_layers, overlaps=[False], rounds=60, n=6)
    for capacity, ours, peer in zip(_CAPACITIES, timings[::2], timings[1::2], strict=True):
        yield compare(f"Append 1 token, capacity {size_name(capacity)}", ours, peer, 2)
    blocking = [time * 1e6 / n_layers for time in seconds(*steps[:2], n=19)]
    yield Result("Append 1 token, capacity 1K, under mx.eval", *blocking, "us")
    times = [timing.median for timing in timings[::2]]
    name = "Append, slowest capacity against fastest"
    yield Result(name, max(times), min(times), "us", 1 / 1.1, "as fast")


def run() -> Iterator[Result]:
    yield from _one_token()
    clean()
    ring = _ours(our_cache(LAYERS, [5000], window=4096), LAYERS, 4)
    stock_ring = _stock(stock_caches(LAYERS, [5000], lambda: stock.RotatingKVCache(4096)), 4)
    ours, peer = race([ring, stock_ring], LAYERS, overlaps=[False], rounds=10, n=20)
    yield compare("Append 4 tokens to a full ring of 4,096", ours, peer, 3)

    clean()
    x, y = (mx.random.normal((min(2**28, memory_budget() // 64),)) for _ in range(2))
    fused = mx.compile(lambda x, y: 2.0 * x + y)
    for name, mine, theirs in (
        ("copy", lambda: kvcache.copy(x), lambda: mx.negative(x)),
        ("saxpy", lambda: kvcache.saxpy(2.0, x, y), lambda: fused(x, y)),
    ):
        ours, peer = race([mine, theirs], 1)
        yield compare(
            f"{name}, {x.nbytes >> 20} MiB", ours, peer, 0.9, meaning="of MLX's bandwidth"
        )

    clean()
    before = mx.get_active_memory()
    cache = our_cache(LAYERS, [4000], capacity=8 * K, window=[None, 1024] * (LAYERS // 2))
    clean()
    allocated = (mx.get_active_memory() - before) / 2**20
    yield Result("Allocated memory", allocated, cache.nbytes / 2**20, "MiB", 0.99, "nbytes of it")
