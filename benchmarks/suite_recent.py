"""What `recent=64` costs, against the same bits without it, at Llama 3 8B's shape."""

from collections.abc import Callable, Iterator
from functools import partial

import mlx.core as mx
from harness import K, Result, clean, compare, race, seconds, share, size_name, sized
from layers import KV_HEADS, LAYERS, QUERY_HEADS, noise, our_cache, our_step

import kvcache
from kvcache import KVCache, Step

_LONG = sized(128 * K, 128)
_NEW, _HELD = sized((2 * K, 32 * K), (80, 128))
_MEANING = "as fast as without"


def _pass(step: Step, out: mx.array, keys: mx.array, values: mx.array) -> mx.array:
    for layer in range(LAYERS):
        out = step.attend(layer, out, keys, values)
    return out


def _prepared(cache: KVCache, n_tokens: int = 1, captured: bool = False) -> Callable[[], mx.array]:
    """A step as a model makes it: prepared once for all layers. The engine captures it."""
    inputs = [noise(1, heads, n_tokens) for heads in (QUERY_HEADS, KV_HEADS, KV_HEADS)]
    replay = kvcache.capture(_pass)

    def call() -> mx.array:
        step = cache.prepare(n_tokens)
        out: mx.array = replay(step, *inputs) if captured else step.run(_pass, step, *inputs)
        step.commit()
        return out

    return call


def _decoding(key_bits: int) -> Iterator[Result]:
    caches = [
        our_cache(LAYERS, [_LONG], recent=n, key_bits=key_bits, value_bits=4) for n in (64, 0)
    ]
    ways = {
        "bare calls": partial(our_step, n_layers=LAYERS),
        "a step": _prepared,
        "captured": partial(_prepared, captured=True),
    }
    for way, make in ways.items():
        name = f"Recent 64, {way}, {size_name(_LONG)}, {key_bits} and 4 bits"
        yield compare(name, *race([*map(make, caches)], LAYERS), 1 / 1.1, meaning=_MEANING)


def _chunk(cache: KVCache) -> Callable[[], None]:
    step = _prepared(cache, _NEW)

    def call() -> None:
        mx.eval(step())
        cache.trim(_NEW)

    return call


def _prefill() -> Iterator[Result]:
    options = {"key_bits": 4, "value_bits": 4, "capacity": _HELD + _NEW, "rollback": _NEW}
    calls = [_chunk(our_cache(LAYERS, [_HELD], recent=n, **options)) for n in (64, 0)]
    name = f"Recent 64, {_NEW:,} tokens on {size_name(_HELD)}, 4 bits"
    yield Result(name, *(1e3 * s / LAYERS for s in seconds(*calls)), "ms", None, _MEANING)


def run() -> Iterator[Result]:
    for case in share([partial(_decoding, 4), partial(_decoding, 8), _prefill]):
        clean()
        yield from case()
