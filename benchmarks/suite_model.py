"""A Llama-8B-shaped model end to end, through mlx-lm's own generate_step and BatchGenerator."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import llama
import mlx.core as mx
from harness import K, Result, clean, seconds, size_name
from layers import KV_HEADS, RAGGED, noise
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import make_prompt_cache

import kvcache.lm

_STEPS = 140
_LEAD = 70  # Decoding starts this far below a round length, so that both caches grow on the way.


def _models(sliding: int | None = None, **options: Any) -> tuple[Any, Any]:
    ours = llama.model(sliding)
    kvcache.lm.attach(ours, **options)
    return ours, llama.model(sliding)


def _filled(model: Any, n_tokens: int) -> list[Any]:
    """A prompt cache with random contents, which is quicker than a real prefill."""
    caches, keys = make_prompt_cache(model), noise(1, KV_HEADS, n_tokens)
    for cache in caches:
        cache.update_and_fetch(keys, keys)
        mx.eval(cache.state)
    return caches


def _intervals(advance: Callable[[], Any], n: int, warm_up: int = 10) -> list[float]:
    times = []
    for _ in range(n + warm_up):
        start = time.perf_counter()
        advance()
        times.append((time.perf_counter() - start) * 1e3)
    return times[warm_up:]


def _decoder(model: Any, n_tokens: int) -> Callable[[], Any]:
    caches = _filled(model, n_tokens - _LEAD)
    return generate_step(mx.array([1]), model, prompt_cache=caches, max_tokens=-1).__next__


def _in_turns(name: str, decoders: Sequence[Callable[[], Any]], turns: int, target: int) -> Result:
    """Each side's median step over all turns. A turn's first steps refill the pipeline.

    Steps end unevenly, so one turn's median can be less than the GPU needs.
    """
    rounds = [[_intervals(decoder, 5, warm_up=3) for decoder in decoders] for _ in range(turns)]
    medians = (statistics.median(chain(*side)) for side in zip(*rounds, strict=True))
    ratios = [sum(peer) / sum(ours) for ours, peer in rounds]
    details = {"quartiles_of_the_ratio_by_turn": statistics.quantiles(ratios)}
    return Result(name, *medians, "ms", target, details=details)


def _one_row(ours: Any, peer: Any, n_tokens: int) -> Iterator[Result]:
    clean()
    name = f"Model step, {size_name(n_tokens)}"
    yield _in_turns(name, [_decoder(ours, n_tokens), _decoder(peer, n_tokens)], 50, 1)

    # In one go, so that no step is left out. What the cache causes comes at the same step in every
    # run, and what the host causes averages out.
    runs = [clean() or _intervals(_decoder(ours, n_tokens), _STEPS) for _ in range(4)]
    steps = list(map(statistics.mean, zip(*runs, strict=True)))
    worst, median = max(steps), statistics.median(steps)
    details = {"worst_at": steps.index(worst), "worst_of_any_run_ms": max(map(max, runs))}
    yield Result(f"{name}, worst", worst, median, "ms", 0.5, "median over worst", details)


def _batch(*models: Any) -> Result:
    clean()
    generators = [
        BatchGenerator(m, max_tokens=1000, prefill_batch_size=len(RAGGED)) for m in models
    ]
    for generator, model in zip(generators, models, strict=True):
        generator.insert([[1]] * len(RAGGED), caches=[_filled(model, n) for n in RAGGED])
    decoders = [generator.next_generated for generator in generators]
    result = _in_turns("Model step, 16 rows of 512 to 8,192", decoders, 20, 3)
    for generator in reversed(generators):
        generator.close()
    return result


def _prefill(model: Any, n_tokens: int) -> list[Any]:
    caches = make_prompt_cache(model)
    prompt = mx.arange(n_tokens + 1) % 1000
    next(generate_step(prompt, model, prompt_cache=caches, max_tokens=1))
    return caches


def _peak_and_storage(**bits: int) -> tuple[float, float]:
    model = _models(capacity=32 * K + 2, reserve=None, **bits)[0]
    clean()
    mx.reset_peak_memory()
    storage = sum(cache.nbytes for cache in _prefill(model, 32 * K))
    return mx.get_peak_memory() / 2**20, storage / 2**20


def run() -> Iterator[Result]:
    if not llama.fits(8 * K):
        return
    ours, peer = _models()
    _intervals(_decoder(ours, K), _STEPS)  # Compiles the kernels.
    for n in (K, 8 * K, 32 * K, 128 * K):
        if llama.fits(2 * n):
            yield from _one_row(ours, peer, n)
    if llama.fits(2 * len(RAGGED) * max(RAGGED)):
        yield _batch(ours, peer)

    for name, models in (("Model", (ours, peer)), ("Sliding model", _models(sliding=K))):
        clean()
        prefills = (lambda m=model: _prefill(m, 8 * K) and None for model in models)
        times = [time * 1e3 for time in seconds(*prefills, n=3)]
        yield Result(f"{name} prefill, 8K in chunks of 2K", *times, "ms", 0.95)

    if llama.fits(32 * K):
        full_peak, full_storage = _peak_and_storage()
        for bits in (8, 4):
            peak, storage = _peak_and_storage(key_bits=bits, value_bits=bits)
            name = f"Peak memory saved over a 32K prefill, {bits} bits"
            saved = full_storage - storage, full_peak - peak
            yield Result(name, *saved, "MiB", 0.8, "peak saved over storage saved")
