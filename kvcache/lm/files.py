"""A model cache in mlx-lm's prompt-cache files, which hold each layer's `state`."""

import json
import threading
from typing import Any

import mlx.core as mx

from ..cache import KVCache
from ..errors import CacheFileError, StepError
from ..model.cache import ModelCache, StateSlots
from ..model.layers import LayerCache
from ..model.shifts import GroupStarts, Shifts
from ..spec.origin import Origin

_loading = threading.local()


class Saved(dict[str, Any]):
    """A layer's `state` is both evaluated after each prefill chunk and saved.

    mx.eval walks the dict itself and finds what it was made with. Saving calls items(), and gets
    the whole cache from the first layer of the list, and from the others only their number.
    """

    def __init__(self, layer: LayerCache, **evaluated: mx.array) -> None:
        self._layer = layer
        self._version = _version(layer.model_cache)
        super().__init__(evaluated)

    def items(self) -> Any:
        cache, index = self._layer.model_cache, self._layer.index
        saved: dict[str, Any] = {"index": index}
        if self._version != _version(cache):
            raise StepError(
                "A layer's `state` is no snapshot, and the cache has changed since this one was "
                "taken. To go back to a cache, keep a kvcache.lm.fork() of it."
            )
        if index == cache.slots.first:
            cache.require_whole("be saved")
            tensors, slots = cache.kv.to_arrays(), cache.slots
            seating = [[*map(len, slots.of_layer)], slots.first, slots.stand_in]
            more = {"seating": seating, "shifts": cache.shifts, "group_starts": cache.group_starts}
            saved |= {
                "description": tensors.pop("description"),
                "tensors": tensors,
                "batched": cache.batched,
                "group": mx.array(list(json.dumps(more).encode()), mx.uint8),
            }
        return saved.items()

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return dict(self.items())


def _version(cache: ModelCache) -> object:
    return cache.scratch.setdefault("saved", object()), cache.offsets


def loaded(state: dict[str, Any]) -> tuple[ModelCache, int]:
    """The model cache and the number of a layer that is being loaded, in the order of its list."""
    state = dict(state.items())
    if "description" in state:
        try:
            _loading.cache = _read(state)
        except CacheFileError as error:
            raise CacheFileError(f"Cannot load this prompt cache. {error}") from None
        _loading.n_left = _loading.cache.n_layers
    cache = getattr(_loading, "cache", None)
    if cache is None:
        raise CacheFileError("This prompt cache was saved without its first layer.")
    _loading.n_left -= 1
    if not _loading.n_left:
        _loading.cache = None
    return cache, state["index"]


def _read(state: dict[str, Any]) -> ModelCache:
    kv = KVCache.from_arrays({"description": state["description"], **state["tensors"]})
    cache = ModelCache(kv, state["batched"])
    if "group" in state:  # The first release wrote none.
        try:
            more = json.loads(bytes(state["group"]))
            # Older files name their weights here, and not among the KVCache's origins.
            for row, (name, mixed, since) in enumerate(more.get("rows", ())):
                origin, name = kv.origins[row] or Origin(), str(name) if name else None
                reusable = origin.reusable and not mixed
                kv.origins[row] = origin._replace(weights=name, reusable=reusable, since=int(since))
            cache.hold_state(StateSlots.of(*more["seating"]))
            shifts = zip(more.get("shifts", cache.shifts), kv.offsets, strict=True)
            cache.shifts = tuple(Shifts().then((int(a), int(b)) for a, b in s) for s, _ in shifts)
            starts = zip(more.get("group_starts", cache.group_starts), kv.offsets, strict=True)
            cache.group_starts = tuple(GroupStarts((*map(int, x),) for x in s) for s, _ in starts)
        except (LookupError, TypeError, ValueError) as error:
            raise CacheFileError(f"Its account of the layers is damaged ({error}).") from None
    return cache
