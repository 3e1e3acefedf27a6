"""Sweep the sizes in kvcache/targets/tuning.py on this machine's GPU, in microseconds per layer."""

from dataclasses import replace
from typing import Any

from harness import K, clean, layers_that_fit, time_steps
from layers import RAGGED, TOKEN_BYTES, our_cache, our_step

from kvcache import targets

_FILLING = [
    {"simdgroups": simdgroups, "threadgroups": n * 4 // simdgroups}
    for simdgroups in (4, 8)
    for n in (264, 396, 528, 792, 1056, 2112)
]
_SHORT = [{"whole_row": 0, "least_split": n} for n in (64, 128, 256)]
_SHORT += [{"whole_row": 8 * K, "simdgroups": n} for n in (4, 8)]


def sweep(lengths: list[int], changes: list[dict[str, int]], **options: Any) -> None:
    clean()
    n_layers = layers_that_fit(max(lengths) * len(lengths) * TOKEN_BYTES)
    cache, target = our_cache(n_layers, lengths, **options), targets.resolve(None)
    original, step = target.tuning, our_step(cache, n_layers)
    print(f"{len(lengths)} rows of up to {max(lengths):,} tokens {options or ''}")
    for change in changes:
        target.tuning = replace(original, **change)
        timing = time_steps(step, n_layers, n=16)
        cache.trim([now - then for now, then in zip(cache.offsets, lengths, strict=True)])
        print(f"  {change}: {timing.median:.1f} (host {timing.host:.1f})")
    target.tuning = original


if __name__ == "__main__":
    for n in (K // 2, K, 2 * K):
        sweep([n], _SHORT)
    sweep(RAGGED, _FILLING)
    for bits in (None, 8, 4):
        for n in (32 * K, 128 * K):
            sweep([n], _FILLING, key_bits=bits, value_bits=bits)
