"""The origins of caches of mlx-lm's own, under an attached model that keeps such caches.

They lie on the list's first cache, so that a deep copy has them too.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from ..model.host import leaves
from ..model.layers import LayerCache
from ..model.weights import Weights
from ..spec.origin import Origin

_NAME = "_kvcache_origins"


def _stock(caches: Sequence[Any]) -> Iterable[Any]:
    return (c for c in leaves(caches) if hasattr(c, "__dict__") and not isinstance(c, LayerCache))


def note(caches: Sequence[Any], weights: Iterable[Weights]) -> None:
    """These weights add to the caches."""
    if (first := next(iter(_stock(caches)), None)) is not None:
        vars(first)[_NAME] = (*{*vars(first).get(_NAME, ()), *map(Origin, weights)},)


def origins(caches: Sequence[Any]) -> list[Origin]:
    return [origin for cache in _stock(caches) for origin in vars(cache).get(_NAME, ())]
