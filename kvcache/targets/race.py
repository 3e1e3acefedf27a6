"""A short race of the kernels against stock attention, for the shape of one cache.

Stock attention runs as the `ops` target runs it, since that is what a loss would switch to.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import partial

import mlx.core as mx

from ..errors import DeviceMemoryError
from ..spec.device import free_memory
from ..spec.layout import LayerSpec, Layout
from . import timing

CLEAR_LOSS = 1.25
"""How many times as long the kernels must take before stock attention is preferred."""
_LAYERS, _STEPS, _ROUNDS = 6, 4, 8
_LEAST_TOKENS, _MOST_TOKENS = 1024, 16384
_BYTES = 192 * 2**20  # for each side: more than a GPU's own caches hold


def ops_can_serve(layout: Layout) -> bool:
    """Whether `ops` hands stock attention this cache's tokens where they lie.

    It would decode a quantized history at every step, into a temporary that no budget counts. The
    same goes for pages. Such caches race only against gathering: see step/crossover.py.
    """
    return not any(spec.format.quantized for spec in layout.kinds)


def _guess(spec: LayerSpec) -> timing.Layer:
    """A cache does not know its query heads. Most models have about 32, and up to 8 per KV head."""
    if timing.looks_latent(spec):
        return timing.Layer(spec, 32, latent=True)
    return timing.Layer(spec, spec.heads * min(max(32 // spec.heads, 1), 8))


def course(layout: Layout) -> tuple[list[timing.Layer], int] | None:
    """The layers and the length to race on, or None if this cache does not race."""
    specs = timing.sample(layout, _LAYERS)
    lengths = range(_LEAST_TOKENS, _MOST_TOKENS + 1, _LEAST_TOKENS)
    n_fitting = bisect_right(lengths, _BYTES, key=lambda n: timing.held_bytes(specs, n))
    # A race times none of the calls that index rows are for.
    if (
        layout.index_of
        or not ops_can_serve(layout)
        or timing.held_bytes(specs, _LEAST_TOKENS) > 2 * _BYTES
    ):
        return None
    return list(map(_guess, specs)), lengths[max(n_fitting - 1, 0)]


def run(name: str, layers: list[timing.Layer], n_tokens: int, make: timing.MakeCache) -> float:
    """How many times as long a decoding step takes on the target `name` as on `ops`."""
    specs = [layer.spec for layer in layers]
    if free_memory() < 4 * timing.held_bytes(specs, n_tokens):
        raise DeviceMemoryError("There is too little free memory to race the kernels.")
    shape = timing.shape_of(specs, n_tokens + timing.TURN_TOKENS)
    sides = [timing.CacheSide(make(**shape, target=t), layers, n_tokens) for t in (name, "ops")]
    return ratio_of(sides, timing.inputs(layers, 1))


def ratio_of(sides: Sequence[timing.Side], arrays: Sequence[Sequence[mx.array]]) -> float:
    """How many times as long the first side takes as the second."""
    heat = partial(timing.take_turns, sides, arrays, _STEPS, _ROUNDS)
    ratio = timing.median_ratio(*heat())
    # A loss is remembered for long, so it must not be the work of one busy moment.
    return ratio if ratio < CLEAR_LOSS else min(ratio, timing.median_ratio(*heat()))
