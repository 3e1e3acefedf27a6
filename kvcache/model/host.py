"""What kvcache must know of a library of models, such as mlx-lm."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx


def _as_it_is(value: Any, *_: Any) -> Any:
    return value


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
    chunked_cache: Any = None
    chunked_layer: Any = None
    """Its class for layers that attend within chunks, and kvcache's."""
    logits: Callable[[Any], mx.array] = _as_it_is
    """From what a model returns."""
    output: Callable[[mx.array], Any] = _as_it_is
    """The reverse."""
    for_text: Callable[[Any, mx.array, Any], dict[str, Any]] = lambda model, tokens, caches: {}
    """What a model needs besides its tokens and caches, for a call with no image."""
    objection: Callable[[Any], str] = lambda runner: ""
    """Why a Runner's model must keep its own caches, as far as plain tokens would not show."""
    probe_more: Callable[[Any, Any], Any] = _as_it_is
    """Takes the Profile that plain tokens gave and the Runner, and may correct it."""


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


def without(caches: Sequence[Any], unwanted: Sequence[Any]) -> list[Any]:
    """A model's list, with these leaves taken out of their CacheLists."""
    ids = {*map(id, unwanted)}
    return [
        type(cache)(*(inner for inner in cache.caches if id(inner) not in ids))
        if ids.intersection(map(id, leaves([cache])))
        else cache
        for cache in caches
    ]
