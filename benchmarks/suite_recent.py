"""What `recent=64` costs, against the same bits without it, at Llama 3 8B's shape."""

from collections.abc import Callable, Iterator
from functools import partial

import mlx.core as mx
from harness import K, Result, clean, compare, race, seconds, share, size_name, sized
from layers import our_cache, our_step

from kvcache import KVCache

_LAYERS, _LONG = sized((16, 128 * K), (2, 128))
_NEW, _HELD = sized((2 * K, 32 * K), (80, 128))
_MEANING = "as fast as without"


def _decoding(key_bits: int) -> Result:
    bits = {"key_bits": key_bits, "value_bits": 4}
    steps = [our_step(our_cache(_LAYERS, [_LONG], recent=n, **bits), _LAYERS) for n in (64, 0)]
    name = f"Recent 64, attend, {size_name(_LONG)}, {key_bits} and 4 bits"
    return compare(name, *race(steps, _LAYERS), 1 / 1.1, meaning=_MEANING)


def _chunk(cache: KVCache) -> Callable[[], None]:
    step = our_step(cache, 2, _NEW)

    def call() -> None:
        mx.eval(step())
        cache.trim(_NEW)

    return call


def _prefill() -> Result:
    options = {"key_bits": 4, "value_bits": 4, "capacity": _HELD + _NEW, "rollback": _NEW}
    calls = [_chunk(our_cache(2, [_HELD], recent=n, **options)) for n in (64, 0)]
    name = f"Recent 64, {_NEW:,} tokens on {size_name(_HELD)}, 4 bits"
    return Result(name, *(1e3 * s / 2 for s in seconds(*calls)), "ms", None, _MEANING)


def run() -> Iterator[Result]:
    for case in share([partial(_decoding, 4), partial(_decoding, 8), _prefill]):
        clean()
        yield case()
