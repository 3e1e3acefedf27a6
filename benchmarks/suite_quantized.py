"""Quantized attention, against stock bf16 and against mlx-lm's own quantized cache."""

from collections.abc import Iterator

from harness import K, Result, compare, size_name, time_ours, time_stock
from mlx_lm.models import cache as stock

_TARGETS_AT_128K = {(8, 8): 1.4, (8, 4): None, (4, 4): 1.8}


def run() -> Iterator[Result]:
    for n in (K, 4 * K, 32 * K, 128 * K):
        peer = time_stock([n])
        for (key_bits, value_bits), target in _TARGETS_AT_128K.items():
            ours = time_ours([n], key_bits=key_bits, value_bits=value_bits)
            name = f"Attend, bits {key_bits}, {value_bits}, {size_name(n)}"
            yield compare(name, ours, peer, target if n > 32 * K else 1, meaning="faster than bf16")
            if n > 32 * K and key_bits == value_bits:
                same = time_stock([n], make=lambda b=key_bits: stock.QuantizedKVCache(bits=b), n=6)
                yield compare(
                    f"{name}, against mlx-lm's", ours, same, 15 if key_bits == 8 else None
                )
