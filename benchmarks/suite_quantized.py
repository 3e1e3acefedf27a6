"""Quantized attention, against mlx-lm's bf16 cache plus stock attention."""

from collections.abc import Iterator

from harness import K, Result, compare, size_name
from layers import against_stock

Bits = tuple[int | None, int | None]

_TARGETS_AT_128K: dict[Bits, float | None] = {(8, 8): 1.4, (8, 4): None, (4, 4): 1.8}
# In two groups, to bound the memory.
_RARER: list[list[Bits]] = [[(4, 8), (8, None), (None, 8)], [(4, None), (None, 4)]]


def _settings(n_tokens: int, targets: dict[Bits, float | None]) -> Iterator[Result]:
    settings = [{"key_bits": keys, "value_bits": values} for keys, values in targets]
    *timings, peer = against_stock([n_tokens], settings)
    for ours, ((keys, values), target) in zip(timings, targets.items(), strict=True):
        name = f"Attend, bits {keys or 16}, {values or 16}, {size_name(n_tokens)}"
        yield compare(name, ours, peer, target, meaning="faster than bf16")


def run() -> Iterator[Result]:
    for n in (K, 4 * K, 32 * K):
        yield from _settings(n, dict.fromkeys(_TARGETS_AT_128K, 1))
    yield from _settings(128 * K, _TARGETS_AT_128K)
    for group in _RARER:
        for n in (K, 32 * K):
            yield from _settings(n, dict.fromkeys(group, 1))
