"""Quantized attention against mlx-lm's own quantized cache, which on CUDA compiles for minutes."""

from collections.abc import Iterator

from harness import K, Result, Timing, clean, compare, layers_that_fit, race, time_steps
from layers import TOKEN_BYTES, our_cache, our_step, stock_caches, stock_step
from mlx_lm.models import cache as stock


def _stock_quantized(n_tokens: int, bits: int) -> Timing:
    """Each step is trimmed off again: on CUDA its matrix products refuse most lengths."""
    clean()
    n_layers = min(8, layers_that_fit(n_tokens * TOKEN_BYTES))
    layers = stock_caches(n_layers, [n_tokens - 1], lambda: stock.QuantizedKVCache(bits=bits))
    step = stock_step(layers)
    return time_steps(lambda: (step(), stock.trim_prompt_cache(layers, 1))[0], n_layers, False, 6)


def run() -> Iterator[Result]:
    n_layers = layers_that_fit(128 * K * TOKEN_BYTES)
    for bits, target in ((8, 15), (4, None)):
        clean()
        step = our_step(our_cache(n_layers, [128 * K], key_bits=bits, value_bits=bits), n_layers)
        name, ours = f"Attend, 128K, against mlx-lm's {bits} bits", race([step], n_layers)[0]
        yield compare(name, ours, _stock_quantized(128 * K, bits), target)
