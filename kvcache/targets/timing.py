"""Time attention as a model runs it, with the sides taking turns.

The race on first use and `kvcache bench` share this. Both time whole caches, which this layer
cannot import, so the class comes in as `make`.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from ..spec.formats import Format
from ..spec.layout import LayerSpec, Layout

MakeCache = Callable[..., Any]
TURN_TOKENS = 16
"""The most that one turn adds to a cache. A sliding layer can then be trimmed back."""
FILL_TOKENS = 2048


class Layer(NamedTuple):
    spec: LayerSpec
    query_heads: int
    latent: bool = False


def looks_latent(spec: LayerSpec) -> bool:
    """A cache is told only in attend(), but no other model has this shape."""
    return spec.heads == 1 and spec.format.key_dim > spec.format.value_dim


def sample(layout: Layout, n_layers: int) -> list[LayerSpec]:
    """About so many layers, with every kind in about its share. Of many kinds, the commonest."""
    total, own = layout.n_layers, layout.kind_of[: layout.n_layers]
    counts = sorted(((own.count(kind), kind) for kind in set(own)), reverse=True)
    share = min(n_layers / total, 1)
    return [
        layout.kinds[kind]
        for count, kind in counts[:n_layers]
        for _ in range(max(1, round(count * share)))
    ]


def held_bytes(specs: Sequence[LayerSpec], n_tokens: int) -> int:
    """What a query reads after so many tokens."""
    return sum(spec.token_bytes * spec.retention.n_seen(n_tokens) for spec in specs)


def shape_of(specs: Sequence[LayerSpec], longest: int) -> dict[str, Any]:
    """KVCache's arguments for these layers, with no window longer than is needed."""
    return {
        "n_layers": len(specs),
        "n_kv_heads": [spec.heads for spec in specs],
        "head_dim": [spec.format.key_dim for spec in specs],
        "value_dim": [spec.format.value_dim for spec in specs],
        "window": [spec.retention.window and min(spec.retention.window, longest) for spec in specs],
        "dtype": specs[0].format.dtype,
        "capacity": longest,
        "rollback": TURN_TOKENS,
    }


def noise(heads: int, n_tokens: int, dim: int, record_format: Format) -> mx.array:
    """Lying token by token, as a model's projections do. MLX's random state is left alone."""
    shape = 1, n_tokens, heads, dim
    drawn = mx.random.normal(shape, key=mx.random.key(math.prod(shape)))
    return drawn.astype(record_format.dtype).swapaxes(1, 2)


def inputs(layers: Sequence[Layer], n_tokens: int) -> list[list[mx.array]]:
    """Each layer's queries, keys and values."""
    made = {}
    for layer in dict.fromkeys(layers):
        heads, record_format = layer.spec.heads, layer.spec.format
        key_dim, value_dim = record_format.key_dim, record_format.value_dim
        sizes = (layer.query_heads, key_dim + layer.latent * value_dim), (heads, key_dim)
        made[layer] = [
            noise(h, n_tokens, d, record_format) for h, d in (*sizes, (heads, value_dim))
        ]
    mx.eval(list(made.values()))
    return [made[layer] for layer in layers]


class Side(Protocol):
    def step(self, arrays: Sequence[Sequence[mx.array]]) -> list[mx.array]:
        """Give every layer its tokens. Evaluating the result finishes the step."""

    def trim(self, n_tokens: int) -> None: ...


def after(out: mx.array | None, queries: mx.array) -> mx.array:
    """Queries that wait for the layer before, so that layers cannot overlap."""
    return queries if out is None else queries + out[:, :1, :, :1]


class CacheSide:
    """A KVCache, filled to `n_tokens`."""

    def __init__(self, cache: Any, layers: Sequence[Layer], n_tokens: int) -> None:
        self._cache, self._layers = cache, layers
        arrays = inputs(layers, min(n_tokens, FILL_TOKENS)) if n_tokens else []
        for done in range(0, n_tokens, FILL_TOKENS):
            for i, (_, keys, values) in enumerate(arrays):
                cache.append(i, keys, values, min(n_tokens - done, FILL_TOKENS))
            mx.eval(cache.state)

    def _forward(self, arrays: Sequence[Sequence[mx.array]]) -> mx.array | None:
        out = None
        for i, (layer, (queries, keys, values)) in enumerate(
            zip(self._layers, arrays, strict=True)
        ):
            out = self._cache.attend(i, after(out, queries), keys, values, latent=layer.latent)
        return out

    def step(self, arrays: Sequence[Sequence[mx.array]]) -> list[mx.array]:
        return [self._cache.run_step(self._forward, arrays), *self._cache.state]

    def trim(self, n_tokens: int) -> None:
        self._cache.trim(n_tokens)


def take_turns(
    sides: Sequence[Side],
    arrays: Sequence[Sequence[mx.array]],
    n_steps: int,
    least_rounds: int,
    seconds: float = 0,
) -> list[list[float]]:
    """Each side's seconds per step, round by round, for about `seconds` in all.

    A first round, which compiles, is left out. Every step is waited for: one that overlapped the
    next would keep stock arrays from being written in place.
    """

    def turn(side: Side) -> float:
        start = perf_counter()
        for _ in range(n_steps):
            mx.eval(side.step(arrays))
            mx.synchronize()
        elapsed = perf_counter() - start
        side.trim(n_steps * arrays[0][0].shape[2])
        return elapsed / n_steps

    for side in sides:
        turn(side)
    times: list[list[float]] = [[] for _ in sides]
    deadline, order = perf_counter() + seconds, list(zip(sides, times, strict=True))
    while len(times[0]) < least_rounds or perf_counter() < deadline:
        for side, own in order:
            own.append(turn(side))
        order.reverse()  # Neither always inherits the other's warm clocks.
    return times


def median_ratio(first: Sequence[float], second: Sequence[float]) -> float:
    """Compared within each round, since a machine's speed drifts."""
    return statistics.median(a / b for a, b in zip(first, second, strict=True))
