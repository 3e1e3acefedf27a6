"""A chunk of a prompt on a latent-attention model, with GLM-4.7-Flash's heads and small MLPs."""

from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from harness import K, Result, clean, repeats, seconds, size_name, sized
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache
from suite_families import build

import kvcache.lm

_LAYERS = sized(4, 1)
_SETTINGS = {"first_k_dense_replace": _LAYERS} | sized({}, {"num_attention_heads": 2})
# New tokens, and those held. The shortest call is absorbed, and the others expand the history.
_CALLS = sized([(2 * K, 0), (2 * K, 64 * K), (256, 64 * K)], [(80, 0), (16, 128)])


def _chunk(model: Any, n_new: int, n_held: int) -> Callable[[], None]:
    caches, tokens = make_prompt_cache(model), mx.ones((1, n_new), mx.int32)
    for cache in caches if n_held else ():
        noise = (mx.random.normal((1, 1, n_held, size), mx.bfloat16) for size in (512, 64))
        mx.eval(cache.update_and_fetch(*noise))

    def call() -> None:
        mx.eval(model(tokens, cache=caches))
        trim_prompt_cache(caches, n_new)

    call()
    return call


def _extra_mib(call: Callable[[], None]) -> float:
    clean()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    call()
    return (mx.get_peak_memory() - before) / 2**20


def run() -> Iterator[Result]:
    stock = build("glm4_moe_lite", _LAYERS, _SETTINGS)
    mx.eval(weights := stock.parameters())
    attached = build("glm4_moe_lite", _LAYERS, _SETTINGS, weights)
    kvcache.lm.attach(attached)
    for n_new, n_held in _CALLS:
        clean()
        name = f"Latent, {n_new:,} tokens" + (f" on {size_name(n_held)}" if n_held else "")
        calls = [_chunk(model, n_new, n_held) for model in (attached, stock)]
        yield Result(
            name, *(1e3 * s for s in seconds(*calls, n=repeats(5))), "ms", 0.95 if n_held else None
        )
        if n_held:
            yield Result(f"{name}, temporaries", *map(_extra_mib, calls), "MiB", None, "smaller")
