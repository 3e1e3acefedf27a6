"""Bare layers of Llama 3 8B's attention shape, filled with noise: kvcache's and mlx-lm's."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from harness import K, sized
from mlx_lm.models import base
from mlx_lm.models import cache as stock

from kvcache import KVCache

KV_HEADS, QUERY_HEADS, HEAD_DIM, LAYERS = sized((8, 32, 128, 32), (1, 2, 32, 4))
TOKEN_BYTES = KV_HEADS * HEAD_DIM * 2 * 2
RAGGED = sized([512 * (i + 1) for i in range(16)], [16, 32, 48])


def noise(n_rows: int, heads: int, n_tokens: int) -> mx.array:
    """Laid out as a model's projections are: [batch, tokens, heads, dim], transposed."""
    x = mx.random.normal((n_rows, n_tokens, heads, HEAD_DIM), mx.bfloat16).swapaxes(1, 2)
    mx.eval(x)
    return x


def fill(cache: KVCache, n_layers: int, lengths: Sequence[int]) -> KVCache:
    size = min(max(lengths), 32 * K // len(lengths))
    keys, values = noise(len(lengths), KV_HEADS, size), noise(len(lengths), KV_HEADS, size)
    for done in range(0, max(lengths), size):
        for layer in range(n_layers):
            cache.append(layer, keys, values, [min(max(n - done, 0), size) for n in lengths])
    mx.eval(cache.state)
    return cache


def our_cache(n_layers: int, lengths: Sequence[int], **options: Any) -> KVCache:
    options = {"capacity": max(lengths) + 1024, "batch_size": len(lengths)} | options
    cache = KVCache(n_layers=n_layers, n_kv_heads=KV_HEADS, head_dim=HEAD_DIM, **options)
    return fill(cache, n_layers, lengths)


def stock_caches(
    n_layers: int, lengths: Sequence[int], make: Callable[[], Any] = stock.KVCache
) -> list[Any]:
    keys, values = noise(1, KV_HEADS, max(lengths)), noise(1, KV_HEADS, max(lengths))
    layers = []
    for _ in range(n_layers):
        rows = [make() for _ in lengths]
        for row, n in zip(rows, lengths, strict=True):
            row.update_and_fetch(keys[:, :, :n] + 0, values[:, :, :n] + 0)
        layers.append(rows[0] if len(rows) == 1 else rows[0].merge(rows))
        mx.eval(layers[-1].state)
    return layers


def _inputs(n_rows: int, n_tokens: int) -> list[mx.array]:
    return [noise(n_rows, heads, n_tokens) for heads in (QUERY_HEADS, KV_HEADS, KV_HEADS)]


def our_step(cache: KVCache, n_layers: int, n_tokens: int = 1) -> Callable[[], mx.array]:
    """Each layer's output is the next one's query, so layers cannot overlap, as in a model."""
    queries, keys, values = _inputs(len(cache.offsets), n_tokens)

    def step() -> mx.array:
        out = queries
        for layer in range(n_layers):
            out = cache.attend(layer, out, keys, values)
        return out

    return step


def stock_step(layers: list[Any], n_rows: int = 1, n_tokens: int = 1) -> Callable[[], mx.array]:
    queries, keys, values = _inputs(n_rows, n_tokens)

    def step() -> mx.array:
        # A new object, since mlx-lm's quantized attention scales its queries in place.
        out, mask = (
            mx.array(queries),
            layers[0].make_mask(n_tokens, return_array=False, window_size=None),
        )
        for layer in layers:
            seen = layer.update_and_fetch(keys, values)
            out = base.scaled_dot_product_attention(out, *seen, layer, HEAD_DIM**-0.5, mask)
        return out

    return step
