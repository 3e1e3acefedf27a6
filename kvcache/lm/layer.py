"""One layer's view of a KVCache, with the methods that mlx-lm calls on its own caches."""

import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as stock

from ..cache import KVCache
from ..errors import CacheFileError
from ..layer_view import LayerView
from ..spec.arguments import plain
from ..spec.retention import LEAST_SLACK, retention_of
from .group import Group
from .masks import CausalMask
from .routing import StandIn, Update

_loading = threading.local()


class _State(dict[str, Any]):
    """`state` is both evaluated after each prefill chunk and saved.

    mx.eval walks the dict itself and finds a ticket. Saving calls
    items(), and gets the tokens: those of all layers from the first one, and from the others only
    their number.
    """

    def __init__(self, layer: "KVCacheLayer") -> None:
        self._layer = layer
        super().__init__(ticket=layer.view.state)

    def items(self) -> Any:
        group, index = self._layer.group, self._layer.index
        saved: dict[str, Any] = {"index": index}
        if index == 0:
            tensors = group.cache.to_arrays()
            encoded = tensors.pop("description")
            saved |= {"description": encoded, "tensors": tensors, "batched": group.batched}
        return saved.items()


class KVCacheLayer:
    def __init__(self, group: Group, index: int) -> None:
        self.group, self.index = group, index

    @property
    def view(self) -> LayerView:
        return self.group.layers[self.index]

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        group, index = self.group, self.index
        if not group.cache.mid_step:
            if keys.shape[0] != group.n_rows == 1 and self.empty() and not group.batched:
                group.select([0] * keys.shape[0])
            group.owned()
        update = Update(group, index, keys, values)
        deferred = group.routed
        if index in group.reused_layers:
            group.fetched[index] = update
            # A long call overwrites part of a ring before the next layer could attend to it.
            sliding = self.view.window is not None
            deferred &= not (sliding and keys.shape[2] > LEAST_SLACK)
        if not deferred:
            return update.fetch()
        group.deferred = update
        return StandIn(update, 0), StandIn(update, 1)

    def keys_and_values(self) -> tuple[Any, Any]:
        update = self.group.fetched.get(self.index)
        if update is None:
            return self.group.cache.read(self.index)
        update.uses += 1
        return update.arrays or (StandIn(update, 0), StandIn(update, 1))

    @property
    def keys(self) -> mx.array | None:
        return None if self.empty() else self.group.cache.read(self.index)[0]

    @property
    def values(self) -> mx.array | None:
        return None if self.empty() else self.group.cache.read(self.index)[1]

    @property
    def offset(self) -> int | mx.array:
        group = self.group
        held, deferred = group.layers[self.index].offsets, group.deferred
        if deferred is not None and not deferred.stored and deferred.layer == self.index:
            held = tuple(n + deferred.keys.shape[2] for n in held)
        return group.on_device(held) if group.batched else held[0]

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> Any:
        view = self.view
        if (window_size or 0) > (view.window or math.inf):
            self.group.masks_wider_than_a_ring = True
        retention = retention_of(view.window, view.keep)
        mask = CausalMask(
            retention, view.offsets, N, window_size, return_array, self.group.mask_rank
        )
        return mask if self.group.routed else mask.value

    def size(self) -> int:
        return min(max(self.view.offsets), self.view.window or 2**62)

    def empty(self) -> bool:
        return self.size() == 0

    @property
    def nbytes(self) -> int:
        return self.view.nbytes

    def is_trimmable(self) -> bool:
        return not self.group.hides_trim

    def trim(self, n: int) -> int:
        """Exact, or RollbackError. mlx-lm ignores what this returns, so it cannot trim less."""
        return self.group.once(self.index, ("trim", n), lambda: self.group.trim(n))

    def to_quantized(self, group_size: int = 64, bits: int = 4) -> "KVCacheLayer":
        """mlx-lm's `kv_bits`. The group size is the format's own, and bits once chosen stay."""
        if not self.group.quantized:
            self.group.quantize(bits)
        return self

    def prepare(
        self, *, left_padding: Any = None, lengths: Any = None, right_padding: Any = None
    ) -> None:
        if left_padding is not None and any(plain(left_padding)):
            raise ValueError("kvcache stores no padding. Pad on the right, and pass `lengths`.")
        self.group.expect_padding(plain(lengths))

    def finalize(self) -> None:
        self.group.expect_padding(None)

    def filter(self, batch_indices: Any) -> None:
        rows = tuple(plain(batch_indices))
        self.group.once(self.index, ("filter", rows), lambda: self.group.select(rows))

    def extend(self, other: Any) -> None:
        (theirs,) = _groups([other])
        self.group.once(self.index, ("extend", id(theirs)), lambda: self.group.extend(theirs))

    def extract(self, idx: int) -> "KVCacheLayer":
        group = self.group.once(self.index, ("extract", idx), lambda: self.group.extract(idx))
        return KVCacheLayer(group, self.index)

    @classmethod
    def merge(cls, caches: Sequence[Any]) -> "KVCacheLayer":
        groups, index = _groups(caches), caches[0].index
        merged = groups[0].once(index, ("merge", *map(id, groups)), lambda: Group.merge(groups))
        return cls(merged, index)

    @property
    def state(self) -> dict[str, Any]:
        return _State(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "KVCacheLayer":
        state = dict(state.items())
        index = state["index"]
        if index == 0:
            try:
                cache = KVCache.from_arrays(
                    {"description": state["description"], **state["tensors"]}
                )
            except CacheFileError as error:
                raise CacheFileError(f"Cannot load this prompt cache. {error}") from None
            _loading.group = Group(cache, state["batched"])
        group = getattr(_loading, "group", None)
        if group is None:
            raise CacheFileError("This prompt cache was saved without its first layer.")
        if index == len(group.layers) - 1:
            _loading.group = None
        return cls(group, index)

    def __repr__(self) -> str:
        return f"<layer {self.index} of {self.group.cache!r}>"


def _groups(caches: Sequence[Any]) -> list[Group]:
    for cache in caches:
        if not isinstance(cache, KVCacheLayer):
            raise TypeError(
                f"A batch cannot mix kvcache's layers with mlx-lm's {type(cache).__name__}. Make "
                "every cache in it after attach(), or every one before."
            )
    return [cache.group for cache in caches]


def leaves(caches: Sequence[Any]) -> Iterator[Any]:
    """The caches of a model's list, with those inside a CacheList in its place."""
    for cache in caches:
        if isinstance(cache, stock.CacheList):
            yield from leaves(cache.caches)
        else:
            yield cache


def groups_in(caches: Sequence[Any]) -> list[Group]:
    return list(dict.fromkeys(c.group for c in leaves(caches) if isinstance(c, KVCacheLayer)))


# load_prompt_cache() looks class names up in its own module.
stock.KVCacheLayer = KVCacheLayer
