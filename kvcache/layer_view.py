"""One layer of a KVCache, for an engine whose model holds a cache object per layer."""

from collections.abc import Sequence

import mlx.core as mx

from .cache_state import CacheState
from .step.call import cast

Lengths = int | Sequence[int] | mx.array | None


class LayerView:
    """What KVCache.layer() returns. It follows the cache, and copies nothing."""

    __slots__ = ("_cache", "_layer", "head_dim", "keep", "n_kv_heads", "value_dim", "window")

    def __init__(self, cache: CacheState, layer: int) -> None:
        self._cache, self._layer = cache, layer
        spec = cache._store.layout.layers[layer]
        self.n_kv_heads = spec.heads
        self.head_dim, self.value_dim = spec.format.key_dim, spec.format.value_dim
        self.window, self.keep = spec.retention.window, spec.retention.keep

    @property
    def offsets(self) -> tuple[int, ...]:
        """Per row, the tokens that this layer has had, those of an unfinished step included."""
        return self._cache._seq_lens.layers[self._layer].held

    @property
    def nbytes(self) -> int:
        """On a pool, this counts a shared block once for each row that holds it."""
        return self._cache._store.layer_bytes(self._layer)

    @property
    def fused(self) -> bool:
        """Whether short calls of attend() read this layer in place."""
        store = self._cache._store
        return store.target.fuses(store.layout.layers[self._layer])

    @property
    def state(self) -> mx.array:
        """An array whose evaluation finishes this layer's pending work."""
        store = self._cache._store
        with store.guard:  # On a pool, another thread's is lazy until it lets go.
            return store.regions[self._layer].allocation.ticket

    def extend(
        self, keys: mx.array, values: mx.array, lengths: Lengths = None
    ) -> list[tuple[slice, mx.array, mx.array]]:
        """append(), returning what the new tokens see, for a model that attends by itself.

        There is one (rows, keys, values) for each range of rows that have the same lengths.
        """
        store, planner, layer = self._cache._store, self._cache._planner, self._layer
        dtype = store.layout.dtype
        with store.guard:
            try:
                step = planner.begin(store, layer, None, keys, values, lengths)
                blocks = step.extend(store.regions[layer], cast(keys, dtype), cast(values, dtype))
                planner.finish(layer, step)
            except BaseException:
                planner.abandon(store)
                raise
        return [(rows, seen.keys, seen.values) for rows, seen in blocks]
