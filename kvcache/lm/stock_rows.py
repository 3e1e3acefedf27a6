"""Which weights filled caches of mlx-lm's own, under an attached model that keeps such caches."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from .provenance import Weights
from .seat import Seat, leaves

_makers: "WeakKeyDictionary[Any, frozenset[Weights]]" = WeakKeyDictionary()


def _stock(caches: Sequence[Any]) -> Iterable[Any]:
    return (c for c in leaves(caches) if hasattr(c, "__weakref__") and not isinstance(c, Seat))


def note(caches: Sequence[Any], weights: Iterable[Weights]) -> None:
    """These weights add to the caches. The first one stands for all."""
    if (first := next(iter(_stock(caches)), None)) is not None:
        _makers[first] = _makers.get(first, frozenset()).union(weights)


def makers(caches: Sequence[Any]) -> set[Weights]:
    return {weights for cache in _stock(caches) for weights in _makers.get(cache, ())}


def copied(caches: list[Any]) -> list[Any]:
    """A deep copy that has the same makers."""
    copies = copy.deepcopy(caches)
    note(copies, makers(caches))
    return copies
