"""What a model looked like when it was probed. If that changes, it is probed again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mlx.utils import tree_flatten

from .host import leaves
from .recurrent.modules import is_hooked


class Fingerprint(NamedTuple):
    kinds: list[Any]
    shapes: list[Any]
    """Sharding changes these, for one."""
    recurrent: list[tuple[str, int]]

    @classmethod
    def of(cls, model: Any, stock_caches: Sequence[Any]) -> "Fingerprint":
        shapes = [(w.shape, w.dtype) for w in dict(tree_flatten(model.parameters())).values()]
        return cls(kinds_of(stock_caches), shapes, places_of_recurrent(model))


def kinds_of(caches: Sequence[Any]) -> list[Any]:
    return [(type(c), getattr(c, "max_size", 0), getattr(c, "keep", 0)) for c in leaves(caches)]


def places_of_recurrent(model: Any) -> list[tuple[str, int]]:
    """A recurrent module's place decides which part of the state is its own."""
    return [(name, id(m)) for name, m in model.named_modules() if is_hooked(m)]
