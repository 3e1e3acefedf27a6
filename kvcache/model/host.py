"""What kvcache must know of a library of models, such as mlx-lm."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx


@dataclass(frozen=True)
class Host:
    models: str
    """The package of its model code."""
    version: str
    """Part of the weights' name, since a fix to a model's code changes its keys."""
    attention: Callable[..., mx.array]
    """Its scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)."""
    kv_cache: Any
    ring_cache: Any
    arrays_cache: Any
    cache_list: Any
    """Its own classes of cache: global, sliding, recurrent, and several for one layer."""
    attention_layer: Any
    state_layer: Any
    layer_list: Any
    """kvcache's, with the methods that the library calls on its own."""


def leaves(caches: Sequence[Any]) -> Iterator[Any]:
    """The caches of a model's list, with those inside a CacheList in its place."""
    for cache in caches:
        if isinstance(inner := getattr(cache, "caches", None), list | tuple):
            yield from leaves(inner)
        else:
            yield cache


def nested_like(caches: Sequence[Any], flat: Iterator[Any]) -> list[Any]:
    """The reverse of leaves()."""
    return [
        type(cache)(*nested_like(cache.caches, flat))
        if isinstance(getattr(cache, "caches", None), list | tuple)
        else next(flat)
        for cache in caches
    ]
