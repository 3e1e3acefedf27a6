"""One layer's view of a KVCache, with the methods that mlx-lm calls on its own caches."""

import math
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as stock

from ..cache import LayerView
from ..spec.device import refuse_transforms
from ..spec.retention import LEAST_SLACK, retention_of
from .group import Group
from .masks import CausalMask
from .seat import Saved, Seat, groups_in, leaves, loaded_group
from .update import StandIn, Update

__all__ = ["KVCacheLayer", "LayerList", "groups_in", "leaves"]


class KVCacheLayer(Seat):
    def __init__(self, group: Group, index: int) -> None:
        self.group, self.seat, self.index = group, index, index

    @property
    def view(self) -> LayerView:
        return self.group.layers[self.index]

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        refuse_transforms()  # A program may have compiled this layer alone.
        group, index = self.group, self.index
        if not group.cache.mid_step:
            group.rounds.clear()
            if not group.running:
                group.doubt_weights()
            if keys.shape[0] != group.n_rows == 1 and self.empty() and not group.batched:
                group.select([0] * keys.shape[0])
            group.owned()
        update = Update(group, index, keys, values)
        deferred = group.routed and not (group.drops_logits and self.goes_unused(keys.shape[2]))
        if index in group.reused_layers:
            group.fetched[index] = update
            # A long call overwrites part of a ring before the next layer could attend to it.
            sliding = self.view.window is not None
            deferred &= not (sliding and (keys.shape[2] > LEAST_SLACK or group.drops_logits))
        if not deferred:
            return update.fetch()
        group.deferred = update
        return StandIn(update, 0), StandIn(update, 1)

    def goes_unused(self, n_tokens: int) -> bool:
        """In a pass whose logits are dropped: whether to leave this layer to the model's attention.

        That is lazy, and so never runs, where KVCache.attend() starts at once. But a few tokens
        attend in less time than it takes to gather, unless later layers would have to run too.
        """
        last = self.index == len(self.group.layers) - 1
        return last and (n_tokens > LEAST_SLACK or self.index in self.group.reused_layers)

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
            if attachment := self.group.attachment:
                attachment.check_window(self.index, window_size)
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

    def to_quantized(self, group_size: int = 64, bits: int = 4) -> "KVCacheLayer":
        """mlx-lm's `kv_bits`. The group size is the format's own, and bits once chosen stay."""
        if not self.group.quantized:
            self.group.quantize(bits)
        return self

    @property
    def state(self) -> dict[str, Any]:
        return Saved(self, ticket=self.view.state)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "KVCacheLayer":
        return cls(*loaded_group(state))

    def __repr__(self) -> str:
        return f"<layer {self.index} of {self.group.cache!r}>"


class LayerList(stock.CacheList):
    """A CacheList with a KVCacheLayer in it. mlx-lm's `kv_bits` passes over the stock one."""

    def _attention(self) -> KVCacheLayer:
        return next(cache for cache in leaves(self.caches) if isinstance(cache, KVCacheLayer))

    @property
    def offset(self) -> int | mx.array:
        return self._attention().offset

    def to_quantized(self, group_size: int = 64, bits: int = 4) -> "LayerList":
        self._attention().to_quantized(group_size, bits)
        return self

    def extract(self, idx: int) -> "LayerList":
        return LayerList(*(cache.extract(idx) for cache in self.caches))


# load_prompt_cache() looks class names up in its own module.
stock.KVCacheLayer = KVCacheLayer
LayerList.__name__ = "CacheList"
