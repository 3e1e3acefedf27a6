"""Quantized attention, against mlx-lm's bf16 cache plus stock attention."""

from collections.abc import Iterator

from harness import (
    K,
    Result,
    against_stock,
    compare,
    size_name,
)

_TARGETS_AT_128K = {(8, 8): 1.4, (8, 4): None, (4, 4): 1.8}


def run() -> Iterator[Result]:
    settings = [{"key_bits": keys, "value_bits": values} for keys, values in _TARGETS_AT_128K]
    for n in (K, 4 * K, 32 * K, 128 * K):
        *timings, peer = against_stock([n], settings)
        for ours, (bits, target) in zip(timings, _TARGETS_AT_128K.items(), strict=True):
            name = f"Attend, bits {bits[0]}, {bits[1]}, {size_name(n)}"
            yield compare(name, ours, peer, target if n > 32 * K else 1, meaning="faster than bf16")
