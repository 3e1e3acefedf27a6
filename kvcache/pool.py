"""Pool: one memory budget for many sequences, with shared pages and prefix reuse."""

import os
import weakref
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import mlx.core as mx

from .cache import KVCache
from .disk import tier
from .errors import CacheOverflowError
from .files import snapshot
from .spec.arguments import (
    byte_size,
    check_namespace,
    flag,
    index,
    integer,
    requested_target,
    show_bytes,
    token_ids,
    weights_name,
)
from .spec.device import refuse_transforms
from .spec.layout import Layout, PerLayer, PerLayerOrNone
from .spec.retention import MAX_TOKENS
from .storage import checkpoints as stored_state
from .storage import sequences
from .storage.arenas import Arenas
from .storage.block_pool import BlockPool
from .storage.paged import PagedStore
from .storage.reports import Lookup, PoolStats

Tokens = Sequence[int] | mx.array
T = TypeVar("T")
_UNSET: Any = object()


class Pool:
    """One budget that many caches draw pages from. Safe to use from several threads.

        >>> pool = Pool(n_layers=1, n_kv_heads=2, head_dim=64, max_bytes="1 MiB")
        >>> cache, n_reused = pool.open([1, 2, 3])
        >>> cache.append(0, mx.ones((1, 2, 3, 64)), mx.ones((1, 2, 3, 64)))
        >>> pool.release(cache, [1, 2, 3])
        >>> pool.open([1, 2, 3, 4, 5])[1]
        3

    Args:
        max_bytes: A number, or text such as "8GB".
        grow: Start small and take memory as it is needed. Otherwise all is allocated at once.
        capacity: If given, the most tokens in a row.
        weights: A name for the model's weights. Prefixes are found only under their own.
        checkpoints: The model has recurrent state too, so a hit ends at a checkpoint().
        disk: A folder in which prefixes outlast eviction and the process. It needs `weights`.
        disk_bytes: The most that it may hold. By default what it was last given, or else 20GB.

    The other arguments are those of KVCache.
    """

    def __init__(
        self,
        *,
        n_layers: int,
        n_kv_heads: PerLayer,
        head_dim: PerLayer,
        max_bytes: int | str,
        grow: bool = False,
        capacity: int | None = None,
        weights: str | None = None,
        checkpoints: bool = False,
        disk: str | os.PathLike[str] | None = None,
        disk_bytes: int | str | None = None,
        window: PerLayerOrNone = None,
        keep: PerLayer = 0,
        rollback: int = 16,
        dtype: mx.Dtype = mx.bfloat16,
        value_dim: PerLayerOrNone = None,
        key_bits: int | None = None,
        value_bits: int | None = None,
        target: str | None = None,
    ) -> None:
        self._layout = layout = Layout(
            n_layers=n_layers,
            n_kv_heads=n_kv_heads,
            head_dim=head_dim,
            value_dim=value_dim,
            window=window,
            keep=keep,
            rollback=rollback,
            dtype=dtype,
            key_bits=key_bits,
            value_bits=value_bits,
        )
        self._capacity = integer(
            "capacity", MAX_TOKENS if capacity is None else capacity, 1, MAX_TOKENS
        )
        grow, checkpoints = flag("grow", grow), flag("checkpoints", checkpoints)
        weights = weights_name(weights)
        folder = tier.checked(disk, disk_bytes, weights)
        refuse_transforms()
        self._arenas = Arenas(layout, byte_size("max_bytes", max_bytes), grow, target)
        self._block_pool = BlockPool(self._arenas, checkpoints, weights)
        self._hits = self._misses = self._reused_tokens = 0
        self._disk = folder and tier.Tier(self._block_pool, *folder)
        if self._disk:
            weakref.finalize(self, self._disk.abandon).atexit = False

    def open(
        self, tokens: Tokens = (), reserve: int = 0, namespace: Hashable = None
    ) -> tuple[KVCache, int]:
        """A cache that holds the longest stored prefix of `tokens`, and that prefix's length.

        The last token is never reused, so `tokens[n_reused:]` is always left to feed. With
        `reserve`, room is guaranteed for all of `tokens` and that many more, or the call raises
        CacheOverflowError. Prefixes are shared only within one `namespace`.
        """
        ids, reserve = token_ids(tokens), integer("reserve", reserve, 0)
        check_namespace(namespace)
        if reserve and not self._within_capacity(len(ids) + reserve):
            raise CacheOverflowError(
                f"{len(ids):,} tokens and {reserve:,} more pass the capacity of "
                f"{self._capacity:,}. Reserve fewer, or raise `capacity`."
            )
        store, seq_lens, arrays = (
            self._disk.start(ids, reserve, namespace, self._change)
            if self._disk
            else self._change(lambda: sequences.start(self._block_pool, ids, reserve, namespace))
        )
        cache, n_reused = KVCache._of(store, seq_lens, self._capacity, self), seq_lens.offsets[0]
        cache.checkpoint = arrays
        with self._block_pool.lock:
            self._hits += n_reused > 0
            self._misses += n_reused == 0
            self._reused_tokens += n_reused
        return cache, n_reused

    def lookup(self, tokens: Tokens, reserve: int = 0, namespace: Hashable = None) -> Lookup:
        """What open() would reuse, and whether the sequence would fit. This changes nothing."""
        ids, shared = token_ids(tokens), self._block_pool
        stop = len(ids) + integer("reserve", reserve, 0)
        check_namespace(namespace)
        stored = self._disk and self._disk.find(ids, namespace)
        with shared.lock, shared.changing():
            hit = sequences.find(shared, ids, namespace)
            n_pages = sequences.pages_to_start(shared, hit, stop)
            fits = n_pages <= shared.blocks.unpromised
            alone = shared.empty_row().pages_to_reach(0, stop) <= shared.blocks.max_pages
        allowed = self._within_capacity(stop)
        own = Lookup(hit.n_tokens, hit.n_matched, hit.reason, fits and allowed, alone and allowed)
        return stored.added_to(own) if stored and fits else own

    def reserve(self, cache: KVCache, n_tokens: int) -> None:
        """Guarantee each row room for so many more tokens, in place of any earlier guarantee.

        0 withdraws it. Raises CacheOverflowError, changing nothing, if there is no such room.
        """
        store, n_tokens = self._own(cache), integer("n_tokens", n_tokens, 0)
        with self._block_pool.lock, self._block_pool.changing():
            sequences.reserve(store, cache.offsets, n_tokens)

    def release(
        self,
        cache: KVCache,
        tokens: Tokens,
        *,
        namespace: Hashable = _UNSET,
        checkpoint: Sequence[mx.array] | None = None,
        shared: bool = False,
    ) -> None:
        """Consume a one-row cache, and keep its pages findable by open() until they are evicted.

        `tokens` are exactly the tokens it holds. To go on decoding, release a fork().

        Args:
            namespace: By default the one that the cache was opened under.
            checkpoint: The recurrent state after the last token.
            shared: Many sequences will go on from this one's end, as from a system prompt's.
        """
        store, ids = self._own(cache), token_ids(tokens)
        self._check_releasable(cache, ids)
        origin = store.origins[0] or self._block_pool.origin(None)
        namespace = origin.namespace if namespace is _UNSET else check_namespace(namespace)
        arrays = None if checkpoint is None else self._state(checkpoint)

        def publish() -> None:
            cache._consume("Pool.release()")
            if ids and origin.reusable and not self._block_pool.outdated(origin, namespace):
                key = origin.name, namespace
                landmarks = sequences.publish(store, ids, key, arrays, shared)
                if self._disk:
                    self._disk.released(key, ids.tobytes(), landmarks)
            self._block_pool.unregister(store.key)

        self._change(publish)

    def _check_releasable(self, cache: KVCache, tokens: "array[int]") -> None:
        if len(cache.offsets) != 1:
            raise ValueError(
                f"release() takes one sequence, but this cache has {len(cache.offsets)} rows. "
                "Release cache.fork([row]) for each."
            )
        if cache.offsets != [len(tokens)]:
            raise ValueError(
                f"The cache holds {cache.offsets[0]:,} tokens but `tokens` has {len(tokens):,}. "
                "Pass exactly those that were fed, or trim() first: a wrong list would give later "
                "sequences wrong keys."
            )

    def end_prompt(self, cache: KVCache, offset: int, row: int = 0) -> None:
        """Say where a row's latest prompt ends, if open() was not given it."""
        store = self._own(cache)
        own = store.rows[index("row", row, len(store.rows))]
        own.landmarks = own.landmarks.with_prompt_end(integer("offset", offset, 0))

    def checkpoint_offsets(self, cache: KVCache, n_tokens: int, row: int = 0) -> list[int]:
        """The offsets within a row's next `n_tokens` at which a checkpoint() is worth taking."""
        store = self._own(cache)
        row, n_tokens = index("row", row, len(store.rows)), integer("n_tokens", n_tokens, 0)
        start = cache.offsets[row]
        return store.rows[row].landmarks.checkpoints_wanted(start, start + n_tokens)

    def checkpoint(
        self, cache: KVCache, arrays: Sequence[mx.array], offset: int | None = None, row: int = 0
    ) -> bool:
        """Copy a row's recurrent state, as it was after `offset` tokens, into the pool.

        `offset` is one that the row has reached, by default its last. Once the row is released,
        a hit that ends there has these arrays as `cache.checkpoint`. Returns whether it fitted.
        """
        store, arrays = self._own(cache), self._state(arrays)
        row = index("row", row, len(store.rows))
        reached = cache.offsets[row]
        at, own = (
            integer("offset", reached if offset is None else offset, 1, reached),
            store.rows[row],
        )
        return self._change(lambda: stored_state.store(self._block_pool, own, at, arrays))

    def _state(self, arrays: Any) -> list[mx.array]:
        if not self._block_pool.index.recurrent:
            raise ValueError("This pool takes no recurrent state. Make it with checkpoints=True.")
        if not isinstance(arrays, list | tuple) or not all(isinstance(x, mx.array) for x in arrays):
            raise TypeError(f"A checkpoint must be a list of mx.array, not {repr(arrays)[:60]}.")
        return list(arrays)

    def clear(self, namespace: Hashable = _UNSET) -> None:
        """Forget every stored prefix, or those of one namespace, on disk too.

        A growing pool then shrinks. Live caches go on, but what they hold now is never stored,
        even by way of a file.
        """
        names = None if namespace is _UNSET else [check_namespace(namespace)]

        def forget() -> None:
            if self._disk:
                self._disk.clear(names)
            self._block_pool.clear(names)
            blocks = self._block_pool.blocks
            self._arenas.resize(min(self._arenas.rung(blocks.used_pages), blocks.n_pages))

        self._change(forget)
        if self._disk:
            self._disk.wait(flush=False)

    def flush(self) -> bool:
        """Wait until every released sequence is on disk. Returns False if the disk refused some."""
        return not self._disk or self._disk.wait(flush=True)

    def close(self) -> bool:
        """flush(), and let go of the disk. The pool goes on in memory."""
        return not self._disk or self._disk.close()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stats(self) -> PoolStats:
        """Bytes that live caches hold, that stored prefixes hold, and that are free; and counters.

        `checkpoint_bytes` are among the cached ones, and `state_bytes` lie outside the pool.
        `hits` and `misses` count calls of open(). `evictions` counts blocks and checkpoints.
        """
        shared, page, disk = self._block_pool, self._arenas.geometry.page_bytes, self._disk
        with shared.lock, shared.changing():
            blocks, checkpoints = shared.blocks, shared.checkpoint_blocks()
            return PoolStats(
                live_bytes=blocks.live_pages * page,
                cached_bytes=(blocks.used_pages - blocks.live_pages) * page,
                free_bytes=blocks.free_pages * page,
                checkpoints=len(checkpoints),
                checkpoint_bytes=int(blocks.size[checkpoints].sum()) * page,
                state_bytes=sum(getattr(store(), "state_bytes", 0) for store in shared.stores),
                hits=self._hits,
                misses=self._misses,
                reused_tokens=self._reused_tokens,
                evictions=blocks.evictions,
                disk_bytes=disk.writer.folder_bytes if disk else 0,
                disk_written_bytes=disk.writer.written_bytes if disk else 0,
                disk_reused_tokens=disk.reused_tokens if disk else 0,
            )

    @property
    def nbytes(self) -> int:
        """The storage allocated now. Without `grow` that is `max_bytes`."""
        return self._arenas.nbytes

    @property
    def max_bytes(self) -> int:
        """The budget, in whole pages. Assign to it to change it; less evicts by priority."""
        return self._block_pool.blocks.max_pages * self._arenas.geometry.page_bytes

    @max_bytes.setter
    def max_bytes(self, max_bytes: int | str) -> None:
        n_pages = self._arenas.pages_in(byte_size("max_bytes", max_bytes))
        if self._disk:
            self._disk.make_way(self._block_pool.blocks.max_pages - n_pages)
        self._change(lambda: self._arenas.set_budget(n_pages))

    @property
    def weights(self) -> str | None:
        """Assign another name when the weights change. What was stored stays under the old one."""
        return self._block_pool.weights

    @weights.setter
    def weights(self, weights: str | None) -> None:
        with self._block_pool.lock:
            self._block_pool.weights = weights_name(weights)

    @property
    def disk(self) -> str | None:
        """The folder, until close()."""
        return self._disk.root if self._disk and self._disk.is_open else None

    @property
    def options(self) -> dict[str, Any]:
        """The shape and format, as the arguments of KVCache or Pool that give the same."""
        return self._layout.options()

    def _change(self, action: Callable[[], T]) -> T:
        """For what counts blocks and may launch copies."""
        refuse_transforms()
        with self._block_pool.lock:
            try:
                with self._block_pool.changing():
                    result = action()
                self._arenas.submit()
            except BaseException:
                self._arenas.submit()
                raise
        return result

    def _within_capacity(self, n_tokens: int) -> bool:
        return n_tokens <= self._capacity or self._layout.first_global is None

    def _own(self, cache: KVCache) -> PagedStore:
        if not isinstance(cache, KVCache):
            raise TypeError(f"`cache` must be a KVCache, not {type(cache).__name__}.")
        store = cache._store
        if not isinstance(store, PagedStore) or cache.pool is not self:
            raise ValueError("This cache did not come from this pool. Use the one that opened it.")
        cache._seq_lens.require_whole("be handed to its pool")
        return store

    def _store_for(
        self, saved: snapshot.Snapshot, target: str | None
    ) -> tuple[PagedStore, snapshot.Snapshot]:
        """An empty store to load `saved` into."""
        if difference := saved.layout.difference(self._layout):
            raise ValueError(f"The saved cache does not have this pool's shape: {difference}.")
        if target is not None and requested_target(target) != self._arenas.target.name:
            raise ValueError(
                f'The pool runs on "{self._arenas.target.name}", not "{target}". Omit `target`.'
            )
        shared, offsets = self._block_pool, saved.seq_lens.offsets
        capacity = max(self._capacity, min(max(offsets), MAX_TOKENS))
        with shared.lock:
            origins = [*map(shared.adopted, saved.origins or [None] * len(offsets))]
            store = PagedStore(shared, [shared.empty_row() for _ in offsets], [*origins])
        return store, replace(saved, capacity=capacity)

    def __repr__(self) -> str:
        stats = self.stats()
        limit = f" of {show_bytes(self.max_bytes)}" if self._arenas.grows else ""
        return (
            f"Pool({show_bytes(self.nbytes)}{limit}: {show_bytes(stats['live_bytes'])} live, "
            f"{show_bytes(stats['cached_bytes'])} cached, target={self._arenas.target.name})"
        )
