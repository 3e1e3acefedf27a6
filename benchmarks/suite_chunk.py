"""A chunk of a prompt through generate_step, on a long history and with its logits dropped.

Gemma 4 E2B's last 20 layers of 35 store no keys, so mlx-lm runs none of them for such a chunk.
"""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
from harness import K, Result, in_turns, size_name, sized
from mlx_lm.generate import generate_step
from suite_families import build, filled, sample_tokens

import kvcache.lm

_NEW, _HELD = sized((2 * K, 64 * K), (80, 128))
_LAYERS = sized(35, 10)
_SETTINGS = {
    "hidden_size": sized(1536, 64),
    "intermediate_size": sized(6144, 64),
    "num_kv_shared_layers": sized(20, 5),
    "vocab_size_per_layer_input": 256,
}


def _chunk_ms(model: Any, tokens: Any) -> float:
    caches, times = filled(model, tokens, _HELD), {}
    mx.eval([cache.state for cache in caches])

    def note(n_done: int, _: int) -> None:
        mx.synchronize()
        times[n_done] = time.perf_counter()

    options = {"prefill_step_size": _NEW, "prompt_progress_callback": note, "max_tokens": 0}
    list(generate_step(mx.ones(2 * _NEW + 1, mx.int32), model, prompt_cache=caches, **options))
    return (times[2 * _NEW] - times[0]) * 1e3 / 2


def run() -> Iterator[Result]:
    stock = build("gemma4_text", _LAYERS, _SETTINGS)
    mx.eval(weights := stock.parameters())
    attached, tokens = build("gemma4_text", _LAYERS, _SETTINGS, weights), sample_tokens(stock)
    kvcache.lm.attach(attached)
    times = in_turns(*(partial(_chunk_ms, model, tokens) for model in (attached, stock)), rounds=5)
    name = f"Gemma 4 E2B, a chunk of {_NEW:,} tokens on {size_name(_HELD)}"
    yield Result(name, *times, "ms", 0.95, cuda_only=mx.cuda.is_available())
