"""For a decoding loop of one's own, on the list that make_prompt_cache() gives."""

import copy
from collections.abc import Sequence
from typing import Any

from ..cache import KVCache
from ..errors import RollbackError
from ..model.cache import ModelCache
from ..model.host import leaves, nested_like
from ..model.layers import LayerCache
from ..spec.arguments import plain
from .layers import model_caches_in


def _model_cache(caches: Any, whole: bool) -> ModelCache:
    found = model_caches_in(caches) if isinstance(caches, list | tuple) else []
    if len(found) != 1:
        raise ValueError(
            f"`caches` must be one attached model's list, but it has {len(found)} of kvcache's "
            "caches. Call attach(model), and then make_prompt_cache(model)."
        )
    kept = {type(c).__name__ for c in leaves(caches) if not isinstance(c, LayerCache | None)}
    if whole and kept:
        raise ValueError(
            f"The model keeps its own {', '.join(sorted(kept))}, which kvcache cannot change by "
            "row. Use copy.deepcopy(caches) and trim_prompt_cache()."
        )
    return found[0]


def fork(caches: Sequence[Any], rows: Sequence[int] | None = None) -> list[Any]:
    """An independent list with these rows, all by default. A row may be named many times.

    On a pool this shares pages, and copies one only when it is written.
    """
    if rows is None:
        _model_cache(caches, whole=False)
        return copy.deepcopy(list(caches))
    if not isinstance(picked := plain(rows), list):
        raise TypeError(f"`rows` must be a list of row numbers, such as [0, 0], not {rows!r}.")
    cache = _model_cache(caches, whole=True).fork(picked)
    layers = (c if c is None else type(c)(cache, c.index) for c in leaves(caches))
    return nested_like(caches, layers)


def trim(caches: Sequence[Any], n: int | Sequence[int]) -> None:
    """Forget the newest `n` tokens, one number or one per row, in every kind of layer."""
    cache = _model_cache(caches, whole=True)
    if cache.loose and any(plain(n) if isinstance(plain(n), list) else [n]):
        raise RollbackError(
            "The recurrent state cannot go back: it was last written outside the attached model's "
            "own call. Make a new cache, and call the model itself."
        )
    cache.scratch = {}
    cache.trim(n)


def kv_cache(caches: Sequence[Any]) -> KVCache:
    """The KVCache behind the attention layers, until the list is next copied or batched."""
    return _model_cache(caches, whole=False).owned()
