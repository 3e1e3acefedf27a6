"""A model's attention layers, and the pieces of work that are timed on them."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from ...cache import KVCache
from ...pool import Pool
from ...spec import quantize
from ...spec.arguments import integer, show_bytes
from ...spec.device import free_memory
from ...spec.layout import LayerSpec, Layout
from ...spec.model_config import context_length, read_config
from ...spec.model_shape import with_defaults
from ...targets import timing
from ..plan import cache_shape

_USUAL_CONTEXT = {True: 65536, False: 1024}  # by whether there is a GPU
_LEAST_CONTEXT = 64
_USUAL_QUERY_HEADS, _MOST_QUERY_HEADS = 32, 1024
_LEAST_LAYERS = 6
_STEP_BYTES = 2**30  # More layers are timed while a step reads less than this.
_CHUNK_TOKENS = 2048  # as mlx-lm cuts a prompt


class Model(NamedTuple):
    name: str
    layout: Layout
    query_heads: int
    latent: bool
    context: int | None

    def layers(self, n_layers: int) -> list[timing.Layer]:
        return [
            timing.Layer(spec, math.ceil(self.query_heads / spec.heads) * spec.heads, self.latent)
            for spec in timing.sample(self.layout, n_layers)
        ]

    def __str__(self) -> str:
        parts = []
        for i, spec in enumerate(self.layout.kinds):
            window, key_dim, value_dim = spec.retention.window, *(s.dim for s in spec.format.sides)
            kind = "latent" if self.latent else "global" if window is None else "sliding"
            dims = f"{key_dim}" if key_dim == value_dim else f"({key_dim} + {value_dim})"
            over = "" if window is None else f" over {window:,} tokens"
            parts.append(f"{self.layout.kind_of.count(i)} {kind} of {spec.heads} x {dims}{over}")
        return f"{', '.join(parts)}; {self.query_heads} query heads; bfloat16"


def read_model(name: str | None) -> Model:
    if name is None:  # Without importing mlx-lm, which can take many seconds.
        return Model("Llama 3 8B", Layout(n_layers=32, n_kv_heads=8, head_dim=128), 32, False, None)
    config = read_config(name)
    layout, inner = Layout(**cache_shape(config)), with_defaults(config)[0]
    names = "num_attention_heads", "n_head", "n_heads", "num_heads"
    key = next(filter(inner.get, names), None)
    query_heads = integer(key, inner[key], 1, _MOST_QUERY_HEADS) if key else _USUAL_QUERY_HEADS
    title = name + ("" if key else ", whose config gives no query heads")
    latent = all(map(timing.looks_latent, layout.kinds))
    return Model(title, layout, query_heads, latent, context_length(config))


def _on_gpu() -> bool:
    return mx.default_device() == mx.gpu


def _specs(layers: Sequence[timing.Layer]) -> list[LayerSpec]:
    return [layer.spec for layer in layers]


def longest_context(model: Model, asked: int | None) -> int:
    """Both sides must fit at once, with as much again for temporaries."""
    specs, free = _specs(model.layers(_LEAST_LAYERS)), free_memory()
    wanted = asked or max(min(_USUAL_CONTEXT[_on_gpu()], model.context or 2**30), _LEAST_CONTEXT)
    if not _LEAST_CONTEXT <= wanted <= 2**24:
        raise ValueError(f"--context must be from {_LEAST_CONTEXT} to {2**24:,}, not {wanted:,}.")
    fitting = bisect_right(
        range(1, wanted + 1), free // 4, key=lambda n: timing.held_bytes(specs, n)
    )
    if fitting == wanted:
        return wanted
    if asked or fitting < _LEAST_CONTEXT:
        way_out = f"Use --context {fitting} or less." if fitting >= _LEAST_CONTEXT else "Free some."
        raise ValueError(
            f"Timing {wanted:,} tokens needs {show_bytes(4 * timing.held_bytes(specs, wanted))} of "
            f"memory, and {show_bytes(free)} is free. {way_out}"
        )
    return 1 << fitting.bit_length() - 1


class Work(NamedTuple):
    n_held: int
    n_new: int = 1
    """In one step. With nothing held, the steps are those of a prompt of twice as many."""
    bits: int | None = None
    pooled: bool = False

    @property
    def n_steps(self) -> int:
        return min(timing.TURN_TOKENS // self.n_new, 4) if self.n_held else 2

    def __str__(self) -> str:
        if not self.n_held:
            return f"A prompt of {self.n_steps * self.n_new:,}, per {self.n_new:,} tokens"
        how = ", in a pool" * self.pooled + (f", {self.bits} bits" if self.bits else "")
        return f"{self.n_new} new token{'s' * (self.n_new > 1)} on {self.n_held:,}{how}"

    def layers(self, model: Model) -> list[timing.Layer]:
        """Enough of the model's layers that a step is more than its launch."""
        whole = timing.held_bytes(model.layout.layers, self.n_held)
        if not whole or not _on_gpu():
            return model.layers(_LEAST_LAYERS if _on_gpu() else 2)
        fitting = len(model.layout.layers) * min(_STEP_BYTES, free_memory() // 4) // whole
        return model.layers(max(fitting, _LEAST_LAYERS))

    def bytes_read(self, layers: Sequence[timing.Layer]) -> int:
        stored = [
            replace(spec, format=replace(spec.format, key_bits=self.bits, value_bits=self.bits))
            for spec in _specs(layers)
        ]
        return timing.held_bytes(stored, self.n_held)

    def side(self, layers: Sequence[timing.Layer], target: str) -> timing.CacheSide:
        longest = self.n_held + self.n_steps * self.n_new
        options = timing.shape_of(_specs(layers), longest)
        options |= {"key_bits": self.bits, "value_bits": self.bits, "target": target}
        if not self.pooled:
            return timing.CacheSide(KVCache(**options), layers, self.n_held)
        # A sliding layer holds a whole write of the filling at once, and pages are not quite full.
        size = sum(
            spec.token_bytes * (spec.retention.n_seen(longest) + timing.FILL_TOKENS + 128)
            for spec in _specs(layers)
        )
        return timing.CacheSide(
            Pool(**options, max_bytes=size * 5 // 4).open()[0], layers, self.n_held
        )


def works(model: Model, context: int) -> list[Work]:
    """The rows of the table."""
    rows = [Work(context // part) for part in (64, 8, 1)]
    rows.append(Work(context, pooled=True))
    dims = [side.dim for spec in model.layout.kinds for side in spec.format.sides]
    if all(dim % quantize.DIM_MULTIPLE == 0 and dim <= quantize.MAX_DIM for dim in dims):
        rows += [Work(context, bits=bits) for bits in quantize.BITS]
    return [*rows, Work(context, 4), Work(context, 16), Work(0, min(_CHUNK_TOKENS, context // 16))]
