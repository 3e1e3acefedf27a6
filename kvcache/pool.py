"""Pool: one memory budget for many sequences, with shared pages and prefix reuse."""

import os
import sys
import time
import weakref
from array import array
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from .cache import KVCache
from .disk import tier
from .errors import CacheOverflowError
from .files import snapshot
from .spec.arguments import (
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
from .spec.sizes import memory_size
from .storage import checkpoints as stored_state
from .storage import sequences
from .storage.arenas import Arenas
from .storage.block_pool import BlockPool
from .storage.paged import PagedStore
from .storage.reports import Lookup, PoolStats

Tokens = Sequence[int] | mx.array
_EVICTED_AT_ONCE = 256  # pages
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
        max_bytes: A number, or text such as "8GB" or "50%".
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
        recent: int | None = None,
        index_dim: PerLayerOrNone = None,
        index_group: int = 1,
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
            recent=recent,
            index_dim=index_dim,
            index_group=index_group,
        )
        self._capacity = integer(
            "capacity", MAX_TOKENS if capacity is None else capacity, 1, MAX_TOKENS
        )
        grow, checkpoints = flag("grow", grow), flag("checkpoints", checkpoints)
        weights = weights_name(weights)
        folder = tier.checked(disk, disk_bytes, weights)
        refuse_transforms()
        self._arenas = Arenas(layout, memory_size("max_bytes", max_bytes), grow, target)
        self._block_pool = BlockPool(self._arenas, checkpoints, weights)
        self._hits = self._misses = self._reused_tokens = self._disk_reused_tokens = 0
        self._change = self._block_pool.change
        self._tier = folder and tier.Tier(self._block_pool, *folder)
        if self._tier:
            weakref.finalize(self, self._tier.abandon).atexit = False

    def open(
        self,
        tokens: Tokens = (),
        reserve: int = 0,
        namespace: Hashable = None,
        *,
        disk: bool = True,
        guess: bool = False,
    ) -> tuple[KVCache, int]:
        """A cache that holds the longest stored prefix of `tokens`, and that prefix's length.

        The last token is never reused, so `tokens[n_reused:]` is always left to feed. With
        `reserve`, room is guaranteed for all of `tokens` and that many more, or the call raises
        CacheOverflowError. Prefixes are shared only within one `namespace`.

        Args:
            disk: False neither reads the disk nor waits for it, as after a prefetch().
            guess: Nobody has sent this prompt yet. It is refused unless it fits without evicting
                what a conversation may need, and changes nothing for the one that it guesses at.
        """
        ids, reserve = self._request(tokens, reserve, namespace)
        pool, read = self._block_pool, flag("disk", disk) > flag("guess", guess)
        if reserve and not self._within_capacity(len(ids) + reserve):
            raise CacheOverflowError(
                f"{len(ids):,} tokens and {reserve:,} more pass the capacity of "
                f"{self._capacity:,}. Reserve fewer, or raise `capacity`."
            )
        ready = self._disk and self._disk.prefetcher.take(ids, reserve, namespace, read)
        branch, n_in_memory = (ready.branch, ready.n_in_memory) if ready else (0, len(ids))
        try:
            store, seq_lens, arrays = self._change(
                lambda: sequences.start(pool, ids, reserve, namespace, guess, branch)
            )
        finally:
            if ready:
                ready.close()
        cache, n_reused = KVCache._of(store, seq_lens, self._capacity, self), seq_lens.offsets[0]
        cache.checkpoint = arrays
        if not guess:
            with pool.lock:
                self._hits += n_reused > 0
                self._misses += n_reused == 0
                self._reused_tokens += n_reused
                self._disk_reused_tokens += max(n_reused - n_in_memory, 0)
        return cache, n_reused

    def prefetch(self, tokens: Tokens, reserve: int = 0, namespace: Hashable = None) -> Future[int]:
        """Do on other threads all that open() would do with the disk, while caches go on.

        The future gives the number of tokens that the disk added, and can be cancelled at any
        time. They stay in memory until it is dropped, or `open(tokens, disk=False)` takes them.
        """
        ids, reserve = self._request(tokens, reserve, namespace)
        if self._disk:
            return self._disk.prefetcher.start(ids, reserve, namespace)
        nothing: Future[int] = Future()
        nothing.set_result(0)
        return nothing

    def lookup(
        self,
        tokens: Tokens,
        reserve: int = 0,
        namespace: Hashable = None,
        *,
        disk: bool = True,
        guess: bool = False,
    ) -> Lookup:
        """What open() would reuse, and whether the sequence would fit. This changes nothing."""
        ids, reserve = self._request(tokens, reserve, namespace)
        pool, stop = self._block_pool, len(ids) + reserve
        read = flag("disk", disk) > flag("guess", guess)
        found = self._disk.prefetcher.find(ids, namespace) if self._disk and read else None
        with pool.lock, pool.changing():
            hit = sequences.find(pool, ids, namespace)
            fits = sequences.pages_to_start(pool, hit, stop) <= sequences.room_to_start(
                pool, hit, guess
            )
            alone = pool.empty_row().pages_to_reach(0, stop) <= pool.blocks.max_pages
        allowed = self._within_capacity(stop)
        own = Lookup(hit.n_tokens, hit.n_matched, hit.reason, fits and allowed, alone and allowed)
        return found.added_to(own) if found and fits else own

    def _request(
        self, tokens: Tokens, reserve: int, namespace: Hashable
    ) -> tuple["array[int]", int]:
        check_namespace(namespace)
        return token_ids(tokens), integer("reserve", reserve, 0)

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

        `tokens` are exactly the tokens it holds. To go on decoding, release a fork(). This
        waits for the device, and stores nothing from the first row on that is not finite.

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
                stored = sequences.publish(store, ids, (origin.name, namespace), arrays, shared)
                if stored and self._disk:
                    self._disk.released(*stored)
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

    def end_prompt(
        self, cache: KVCache, offset: int, row: int = 0, *, branches: Sequence[int] = ()
    ) -> None:
        """Say where a row's latest prompt ends, if open() was not given it.

        Other prompts are likely to leave it at `branches`, so state and windows are kept there.
        """
        store = self._own(cache)
        own = store.rows[index("row", row, len(store.rows))]
        ended = own.landmarks.with_prompt_end(integer("offset", offset, 0))
        announced = tuple(integer("branches", n, 0, ended.prompt_end) for n in branches)
        own.landmarks = ended._replace(announced=announced or ended.announced)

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

    def clear(self, namespace: Hashable = _UNSET, *, disk: bool = True) -> bool:
        """Forget every stored prefix, or those of one namespace. A growing pool then shrinks.

        By default the disk forgets them too, and what live caches hold now is never stored, even
        by way of a file. With `disk=False` only memory does, after a flush(). Returns False if the
        disk refused.
        """
        names = None if namespace is _UNSET else [check_namespace(namespace)]
        flushed, pool, tier = flag("disk", disk) or self.flush(), self._block_pool, self._disk

        def forget() -> None:
            if tier:
                tier.clear(names, disk)
            (pool.clear if disk else pool.index.clear)(names)
            self._arenas.shrink()

        self._change(forget)
        return tier.wait(flush=False) if tier and disk else flushed

    def shrink(self, cached_bytes: int | str | None = None) -> None:
        """Give a growing pool's free memory back to the system.

        With `cached_bytes`, first flush() and evict stored prefixes down to that. Caches on other
        threads go on meanwhile.
        """
        pool = self._block_pool
        if cached_bytes is not None:
            n_pages = self._pages_of("cached_bytes", cached_bytes)
            self.flush()
            for left in reversed(range(n_pages, pool.blocks.cached_pages, _EVICTED_AT_ONCE)):
                self._change(partial(pool.evict_cached, left))
                time.sleep(0)  # Python's locks are not fair.
        self._change(self._arenas.shrink)

    def _pages_of(self, name: str, n_bytes: int | str) -> int:
        return memory_size(name, n_bytes, least=0) // self._arenas.geometry.page_bytes

    def device_failed(self) -> None:
        """Say that MLX has raised an error for work that the device was given.

        The pool forgets what it holds in memory, and its live caches refuse to go on until they
        are reset. It does the same by itself for an error that shows in one of its own calls.
        """
        self._arenas.errors.count += 1

    @property
    def device_errors(self) -> int:
        """If this has grown since a cache began, what was computed from it may be wrong."""
        return self._arenas.errors.count

    def flush(self) -> bool:
        """Wait until the disk has what every released sequence needs to go on.

        Returns False if some was lost since the last flush.
        """
        return not self._disk or self._disk.flush()

    def close(self) -> bool:
        """flush(), write all else that memory holds, and let go of the disk. The pool goes on."""
        return not self._tier or self._tier.close()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stats(self) -> PoolStats:
        """Bytes that live caches hold, that stored prefixes hold, and that are free; and counters.

        `checkpoint_bytes` are among the cached ones, and `state_bytes` lie outside the pool.
        `hits` and `misses` count calls of open(). `evictions` counts blocks and checkpoints.
        """
        pool, page, tier = self._block_pool, self._arenas.geometry.page_bytes, self._tier
        with pool.lock, pool.changing():
            blocks = pool.blocks
            return PoolStats(
                live_bytes=blocks.live_pages * page,
                cached_bytes=blocks.cached_pages * page,
                free_bytes=blocks.free_pages * page,
                checkpoints=blocks.n_checkpoints,
                checkpoint_bytes=blocks.checkpoint_pages * page,
                state_bytes=sum(getattr(store(), "state_bytes", 0) for store in pool.stores),
                hits=self._hits,
                misses=self._misses,
                reused_tokens=self._reused_tokens,
                evictions=blocks.evictions,
                disk_bytes=tier.writer.folder_bytes if tier else 0,
                disk_written_bytes=tier.writer.written_bytes if tier else 0,
                disk_reused_tokens=self._disk_reused_tokens,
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
        n_pages = self._arenas.pages_in(memory_size("max_bytes", max_bytes))
        if self._disk:
            self._disk.make_way(self._block_pool.blocks.max_pages - n_pages)
        self._change(lambda: self._arenas.set_budget(n_pages))

    @property
    def max_cached_bytes(self) -> int | None:
        """The most that stored prefixes take, if assigned. Live caches may use `max_bytes`."""
        n_pages = self._block_pool.blocks.max_cached_pages
        return None if n_pages == sys.maxsize else n_pages * self._arenas.geometry.page_bytes

    @max_cached_bytes.setter
    def max_cached_bytes(self, n_bytes: int | str | None) -> None:
        n_pages = sys.maxsize if n_bytes is None else self._pages_of("max_cached_bytes", n_bytes)
        self._change(lambda: setattr(self._block_pool.blocks, "max_cached_pages", n_pages))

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
        return self._disk.root if self._disk else None

    @property
    def _disk(self) -> tier.Tier | None:
        return self._tier if self._tier and self._tier.is_open else None

    @property
    def options(self) -> dict[str, Any]:
        """The shape and format, as the arguments of KVCache or Pool that give the same."""
        return self._layout.options()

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
