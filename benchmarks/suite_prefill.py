"""Many new tokens on a long history: the time, and the memory beside the cache."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import mock

import mlx.core as mx
from harness import (
    MODE,
    K,
    Result,
    clean,
    copy_bandwidth,
    layers_that_fit,
    seconds,
    share,
    size_name,
    sized,
)
from mlx_lm.models import cache as stock

from kvcache import KVCache
from kvcache.step import pieces

_HISTORY = sized(64 * K, 256)
_CHUNKS = sized((256, 2 * K), (72, 96))
_LAYERS = 4 if MODE == "real" else 1
_MAC_BUDGET = sized(2**28, 2**16)  # a piece on a Mac of 16 GB
Shape = tuple[int, int, int]
_LLAMA: Shape = sized((32, 8, 128), (4, 2, 32))  # query heads, KV heads, head size
_QWEN: Shape = sized((24, 4, 256), (2, 1, 32))
_GEMMA: Shape = sized((32, 4, 512), (2, 1, 64))


def _inputs(shape: Shape, n_tokens: int) -> list[mx.array]:
    sizes = [(1, n_tokens, heads, shape[2]) for heads in (shape[0], shape[1], shape[1])]
    inputs = [mx.random.normal(size, mx.bfloat16).swapaxes(1, 2) for size in sizes]
    mx.eval(inputs)
    return inputs


def _ours(
    shape: Shape, history: int, n_new: int, n_layers: int = _LAYERS, bits: int | None = None
) -> Callable[[], Any]:
    sizes = {"n_kv_heads": shape[1], "head_dim": shape[2], "capacity": history + n_new}
    cache = KVCache(n_layers=n_layers, **sizes, key_bits=bits, value_bits=bits)
    old, (queries, *new) = _inputs((1, *shape[1:]), history)[1:], _inputs(shape, n_new)
    for layer in range(n_layers):
        cache.append(layer, *old)

    def step() -> mx.array:
        out = queries
        for layer in range(n_layers):
            out = cache.attend(layer, out, *new)
        cache.trim(n_new)
        return out

    return step


def _stock(
    shape: Shape, history: int, n_new: int, n_layers: int = _LAYERS, **options: Any
) -> Callable[[], Any]:
    layers = [stock.KVCache() for _ in range(n_layers)]
    old, (queries, *new) = _inputs((1, *shape[1:]), history)[1:], _inputs(shape, n_new)
    for layer in layers:
        mx.eval(layer.update_and_fetch(*old))

    def step() -> mx.array:
        out = queries
        for layer in layers:
            out = mx.fast.scaled_dot_product_attention(
                out, *layer.update_and_fetch(*new), scale=shape[2] ** -0.5, mask="causal", **options
            )
            layer.trim(n_new)
        return out

    return step


def _milliseconds(*steps: Callable[[], Any], n_layers: int = _LAYERS) -> list[float]:
    return [time * 1e3 / n_layers for time in seconds(*steps)]


def _extra_mib(step: Callable[[], Any]) -> float:
    mx.eval(step())
    clean()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(step())
    return (mx.get_peak_memory() - before) / 2**20


def _name(n_new: int, history: int, shape: Shape) -> str:
    return f"{n_new:,} tokens on {size_name(history)}, {shape[1]} x {shape[2]}"


def _formats(n_new: int) -> Iterator[Result]:
    """The peer is bf16 in every row, since mlx-lm's quantized attention is not fused."""
    plain_bytes = 4 * _HISTORY * _LLAMA[1] * _LLAMA[2]
    n_layers = layers_that_fit(3 * plain_bytes)  # All sides' layers, which share a step's planning.
    formats, work = {"": None, ", 8 bits": 8, ", 4 bits": 4}, (_LLAMA, _HISTORY, n_new, n_layers)
    steps = *(_ours(*work, bits) for bits in formats.values()), _stock(*work)
    *ours, peer = _milliseconds(*steps, n_layers=n_layers)
    details = {"layers": n_layers, "copy_ms": 2 * plain_bytes / copy_bandwidth() * 1e3}
    for suffix, own in zip(formats, ours, strict=True):
        name = _name(n_new, _HISTORY, _LLAMA) + suffix
        yield Result(name, own, peer, "ms", 0.95 if n_new > 256 else None, details=details)


def _forced(n_new: int) -> Iterator[Result]:
    work, name = (_QWEN, _HISTORY, n_new), _name(n_new, _HISTORY, _QWEN)
    steps, forcing = [_ours(*work), _stock(*work)], _stock(*work, force_fused=True)
    with suppress(ValueError):  # Only Metal has a kernel to force at this size.
        mx.eval(forcing())
        steps.append(forcing)
    ours, peer, *forced = _milliseconds(*steps)
    yield Result(name, ours, peer, "ms", 0.95)
    for own in forced:
        yield Result(f"{name}, stock with force_fused", own, peer, "ms", None, "of stock's default")


def _small_pieces(shape: Shape, history: int, n_new: int) -> Iterator[Result]:
    name = f"{_name(n_new, history, shape)}, small pieces"
    with mock.patch.object(pieces, "piece_bytes", lambda: _MAC_BUDGET):
        steps = _ours(shape, history, n_new), _stock(shape, history, n_new)
        yield Result(name, *_milliseconds(*steps), "ms")
        yield Result(f"{name}, temporaries", *map(_extra_mib, steps), "MiB", None, "smaller")


def run() -> Iterator[Result]:
    cases = [partial(_formats, n_new) for n_new in _CHUNKS] + [partial(_forced, _CHUNKS[1])]
    for shape, history in (_LLAMA, 2 * _HISTORY), (_GEMMA, _HISTORY // 4), (_GEMMA, _HISTORY // 2):
        cases.append(partial(_small_pieces, shape, history, _CHUNKS[1]))
    for case in share(cases):
        clean()
        yield from case()
