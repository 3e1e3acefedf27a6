"""Quantized attention, against stock bf16 and against mlx-lm's own quantized cache."""

from collections.abc import Iterator

from harness import (
    TOKEN_BYTES,
    K,
    Result,
    Timing,
    against_stock,
    clean,
    compare,
    layers_that_fit,
    size_name,
    stock_caches,
    stock_step,
    time_steps,
)
from mlx_lm.models import cache as stock

_TARGETS_AT_128K = {(8, 8): 1.4, (8, 4): None, (4, 4): 1.8}


def _stock_quantized(n_tokens: int, bits: int) -> Timing:
    """Each step is trimmed off again: on CUDA its matrix products refuse most lengths."""
    clean()
    n_layers = min(8, layers_that_fit(n_tokens * TOKEN_BYTES))
    layers = stock_caches(n_layers, [n_tokens - 1], lambda: stock.QuantizedKVCache(bits=bits))
    step = stock_step(layers)
    return time_steps(lambda: (step(), stock.trim_prompt_cache(layers, 1))[0], n_layers, False, 6)


def run() -> Iterator[Result]:
    settings = [{"key_bits": keys, "value_bits": values} for keys, values in _TARGETS_AT_128K]
    for n in (K, 4 * K, 32 * K, 128 * K):
        *timings, peer = against_stock([n], settings)
        for ours, (bits, target) in zip(timings, _TARGETS_AT_128K.items(), strict=True):
            name = f"Attend, bits {bits[0]}, {bits[1]}, {size_name(n)}"
            yield compare(name, ours, peer, target if n > 32 * K else 1, meaning="faster than bf16")
    for ours, bits, target in ((timings[0], 8, 15), (timings[2], 4, None)):
        name = f"Attend, 128K, against mlx-lm's {bits} bits"
        yield compare(name, ours, _stock_quantized(128 * K, bits), target)
