"""A whole model of Llama 3 8B's shape, through mlx-lm's own generate_step."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import llama
import mlx.core as mx
from harness import WARMING, K, Result, clean, decoding_ms, in_turns, seconds, size_name, sized
from layers import KV_HEADS, TOKEN_BYTES, noise
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import LRUPromptCache, make_prompt_cache

import kvcache.lm

_PROMPT, _WINDOW, _EDIT = sized((8 * K, K, 50), (96, 16, 5))
_LENGTHS = sized((K,) if WARMING else (K, 32 * K, 128 * K), (128,))
_ROOM = 100  # Decoding starts this far below a round length, and stays below it.


def _models(sliding: int | None = None, **options: Any) -> tuple[Any, Any]:
    ours = llama.model(sliding)
    kvcache.lm.attach(ours, **options)
    return ours, llama.model(sliding)


def _decoder(model: Any, n_tokens: int) -> Callable[[], Any]:
    """On a cache filled with noise, which is quicker than a real prefill."""
    caches, keys = make_prompt_cache(model), noise(1, KV_HEADS, n_tokens - _ROOM)
    for cache in caches:
        cache.update_and_fetch(keys, keys)
        mx.eval(cache.state)
    return generate_step(mx.array([1]), model, prompt_cache=caches, max_tokens=-1).__next__


def _prefill(model: Any, n_tokens: int) -> int:
    """Returns the bytes of the cache."""
    caches = make_prompt_cache(model)
    next(generate_step(mx.arange(n_tokens + 1) % 100, model, prompt_cache=caches, max_tokens=1))
    return sum(cache.nbytes for cache in caches)


def _first_token_ms(model: Any, stored: Any, prompt: list[int]) -> float:
    start = time.perf_counter()
    caches, rest = stored.fetch_nearest_cache("model", prompt)
    caches = caches or make_prompt_cache(model)
    tokens = generate_step(mx.array(rest), model, prompt_cache=caches, max_tokens=4)
    reply = [next(tokens)[0]]
    wait = time.perf_counter() - start
    reply += [token for token, _ in tokens]
    stored.insert_cache("model", prompt + reply, caches)
    return wait * 1e3


def _after_an_edit() -> Result:
    """A sliding model has answered a prompt, and gets it again with its last tokens changed."""
    models = _models(_WINDOW, max_bytes=2 * _PROMPT * llama.N_LAYERS * TOKEN_BYTES)
    stores = kvcache.lm.PromptCache(), LRUPromptCache(max_size=1)
    prompts = (
        [i % 100 for i in range(_PROMPT - _EDIT)] + [n] * _EDIT for n in itertools.count(100)
    )
    sides = (
        lambda model=model, stored=stored: _first_token_ms(model, stored, next(prompts))
        for model, stored in zip(models, stores, strict=True)
    )
    return Result(f"First token after an edit, {size_name(_PROMPT)}", *in_turns(*sides), "ms")


def _peak_and_storage_mib(bits: int | None) -> tuple[float, float]:
    options = {"capacity": _PROMPT + 2, "reserve": None, "key_bits": bits, "value_bits": bits}
    model = _models(**options)[0]
    clean()
    mx.reset_peak_memory()
    storage = _prefill(model, _PROMPT)
    return mx.get_peak_memory() / 2**20, storage / 2**20


def run() -> Iterator[Result]:
    if not llama.fits(3 * _PROMPT):
        return
    models = _models()
    for n in _LENGTHS:
        if llama.fits(2 * n):
            clean()
            times = in_turns(*(partial(decoding_ms, _decoder(model, n)) for model in models))
            yield Result(f"Model step, {size_name(n)}", *times, "ms")
    clean()
    times = seconds(
        *(lambda model=model: _prefill(model, _PROMPT) and None for model in models), n=3
    )
    yield Result(f"Model prefill, {size_name(_PROMPT)}", *(t * 1e3 for t in times), "ms", 0.95)
    yield _after_an_edit()
    (full_peak, full_storage), (peak, storage) = map(_peak_and_storage_mib, (None, 4))
    name, saved = (
        "Peak memory saved over a prefill, 4 bits",
        (full_storage - storage, full_peak - peak),
    )
    yield Result(name, *saved, "MiB", 0.8, "of the storage saved")
