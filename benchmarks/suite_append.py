"""Appends, the stand-alone kernels, and allocated memory."""

from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from harness import (
    K,
    Result,
    clean,
    compare,
    layers_that_fit,
    memory_budget,
    race,
    size_name,
    sized,
)
from layers import KV_HEADS, LAYERS, TOKEN_BYTES, noise, our_cache, stock_caches
from mlx_lm.models import cache as stock

import kvcache

_LENGTHS = sized((K, 64 * K), (16, 64))
_WINDOW = sized(4 * K, 32)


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
    n_layers, steps = layers_that_fit(sum(_LENGTHS) * TOKEN_BYTES), []
    for n in _LENGTHS:
        steps.append(_ours(our_cache(n_layers, [n]), n_layers, 1))
        steps.append(_stock(stock_caches(n_layers, [n]), 1))
    timings = race(steps, n_layers, overlaps=[False], rounds=25, n=4)
    for n, ours, peer in zip(_LENGTHS, timings[::2], timings[1::2], strict=True):
        yield compare(f"Append 1 token to {size_name(n)}", ours, peer, 2)


def _ring() -> Result:
    held = [_WINDOW + 100]
    ring = _ours(our_cache(LAYERS, held, window=_WINDOW), LAYERS, 4)
    stock_ring = _stock(stock_caches(LAYERS, held, lambda: stock.RotatingKVCache(_WINDOW)), 4)
    ours, peer = race([ring, stock_ring], LAYERS, overlaps=[False], rounds=9)
    return compare(f"Append 4 tokens to a full ring of {size_name(_WINDOW)}", ours, peer, 3)


def _stand_alone() -> Iterator[Result]:
    x, y = (mx.random.normal((sized(min(2**28, memory_budget() // 64), 2**18),)) for _ in range(2))
    fused = mx.compile(lambda x, y: 2.0 * x + y)
    for name, mine, theirs in (
        ("copy", lambda: kvcache.copy(x), lambda: mx.negative(x)),
        ("saxpy", lambda: kvcache.saxpy(2.0, x, y), lambda: fused(x, y)),
    ):
        timings = race([mine, theirs], 1)
        yield compare(f"{name}, {x.nbytes >> 20} MiB", *timings, 0.9, meaning="of MLX's bandwidth")


def _allocated() -> Result:
    clean()
    before = mx.get_active_memory()
    cache = our_cache(LAYERS, [_WINDOW], window=[None, _WINDOW // 4] * (LAYERS // 2))
    clean()
    allocated, told = (n / 2**20 for n in (mx.get_active_memory() - before, cache.nbytes))
    return Result("Allocated memory", allocated, told, "MiB", 0.99, "of it is in `nbytes`")


def run() -> Iterator[Result]:
    yield from _one_token()
    yield _ring()
    yield from _stand_alone()
    yield _allocated()
