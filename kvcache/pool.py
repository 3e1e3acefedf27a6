"""Pool: one memory budget for many sequences, with shared pages and prefix reuse."""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TypedDict

import mlx.core as mx
import numpy as np

from . import snapshot, targets
from .arguments import byte_size, integer, show_bytes
from .cache import KVCache
from .errors import CacheOverflowError
from .layout import Layout, PerLayer, PerLayerOrNone
from .paging.arenas import Arenas
from .paging.blocks import NONE
from .paging.prefixes import Hit, PrefixIndex, token_ids
from .paging.store import PagedRow, PagedStore
from .plan import PAGE_TOKENS
from .positions import MAX_TOKENS, Ledger, Progress, Retention

Tokens = Sequence[int] | mx.array


class PoolStats(TypedDict):
    live_bytes: int
    cached_bytes: int
    free_bytes: int
    hits: int
    misses: int
    reused_tokens: int
    evictions: int


class Pool:
    """Storage of a fixed size that many caches draw pages from. Safe to use from several threads.

        >>> pool = Pool(n_layers=1, n_kv_heads=2, head_dim=64, max_bytes="1 MiB")
        >>> cache, n_reused = pool.open([1, 2, 3])
        >>> cache.append(0, mx.ones((1, 2, 3, 64)), mx.ones((1, 2, 3, 64)))
        >>> pool.release(cache, [1, 2, 3])
        >>> pool.open([1, 2, 3, 4, 5])[1]
        3

    `max_bytes`, a number or text such as "8GB", is allocated at once. `capacity`, if given, limits
    each row. The other arguments are those of KVCache.
    """

    def __init__(
        self,
        *,
        n_layers: int,
        n_kv_heads: PerLayer,
        head_dim: PerLayer,
        max_bytes: int | str,
        capacity: int | None = None,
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
        self._arenas = Arenas(layout, byte_size("max_bytes", max_bytes), target)
        self._index = PrefixIndex(self._arenas.blocks, [spec.retention for spec in layout.kinds])
        self._hits = self._misses = self._reused_tokens = 0

    def open(
        self, tokens: Tokens = (), reserve: int = 0, namespace: Hashable = None
    ) -> tuple[KVCache, int]:
        """A cache that holds the longest stored prefix of `tokens`, and that prefix's length.

        The last token is never reused, so `tokens[n_reused:]` is always left to feed. With
        `reserve`, room is guaranteed for all of `tokens` and that many more, or the call raises
        CacheOverflowError. Prefixes are shared only within one `namespace`.
        """
        tokens, reserve = token_ids(tokens), integer("reserve", reserve, 0)
        with self._arenas.bookkeeping():
            hit = self._admit(tokens, reserve, namespace)
            row = PagedRow.empty(self._arenas, namespace)
            for chain, blocks, oldest in zip(row.chains, hit.blocks, hit.oldest, strict=True):
                chain.start_from(blocks, max(oldest // PAGE_TOKENS - chain.n_kept, 0))
            if reserve:
                row.reserve(hit.n_tokens, len(tokens) + reserve)
            store = PagedStore(self._arenas, [row])
            self._hits += hit.n_tokens > 0
            self._misses += hit.n_tokens == 0
            self._reused_tokens += hit.n_tokens
        oldest_of: dict[Retention, int] = {}
        for spec, oldest in zip(self._layout.kinds, hit.oldest, strict=True):
            oldest_of[spec.retention] = max(oldest, oldest_of.get(spec.retention, 0))
        progress = {r: Progress(r, (hit.n_tokens,), (oldest,)) for r, oldest in oldest_of.items()}
        ledger = Ledger([progress[spec.retention] for spec in self._layout.layers])
        return KVCache._of(store, ledger, self._capacity), hit.n_tokens

    def _admit(self, tokens: "array[int]", reserve: int, namespace: Hashable) -> Hit:
        """What open() would reuse. Raises if it would, and changes nothing."""
        if not isinstance(namespace, Hashable):
            raise TypeError(f"`namespace` must be hashable, such as a string, not {namespace!r}.")
        blocks, stop = self._arenas.blocks, len(tokens) + reserve
        if reserve and stop > self._capacity and self._layout.first_global is not None:
            raise CacheOverflowError(
                f"{len(tokens):,} tokens and {reserve:,} more pass the capacity of "
                f"{self._capacity:,}. Reserve fewer, or raise `capacity`."
            )
        hit = self._index.find(tokens[:-1], namespace)
        n_pages = sum(blocks.pages_to_pin(np.array(some, np.int64)) for some in hit.blocks)
        if not reserve:
            fits = n_pages <= blocks.unpromised
            return hit if fits else self._index.find(tokens[:0], namespace)
        n_pages += self._pages_to_reach(hit.n_tokens, stop)
        if n_pages > blocks.unpromised:
            wanted = f"Reserving room for {len(tokens):,} tokens and {reserve:,} more"
            raise self._arenas.overflow(wanted, n_pages, blocks.unpromised)
        return hit

    def _pages_to_reach(self, offset: int, stop: int) -> int:
        return sum(
            chain.pages_to_reach(offset, stop) for chain in PagedRow.empty(self._arenas).chains
        )

    def release(self, cache: KVCache, tokens: Tokens) -> None:
        """Consume a one-row cache, and keep its pages findable by open() until they are evicted.

        `tokens` are exactly the tokens it holds. To go on decoding, release a fork().
        """
        if not isinstance(cache, KVCache):
            raise TypeError(f"`cache` must be a KVCache, not {type(cache).__name__}.")
        store, tokens = cache._store, token_ids(tokens)
        if not isinstance(store, PagedStore) or store.arenas is not self._arenas:
            raise ValueError("This cache did not come from this pool. Use the one that opened it.")
        cache._ledger.require_whole("be released")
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
        with self._arenas.bookkeeping():
            chains = store.rows[0].chains
            trails = [range(chain.n_kept, chain.n_kept + chain.dropped) for chain in chains]
            blocks = [chain.publishable() for chain in chains]
            path = self._index.add(tokens, store.rows[0].namespace, blocks)
            cache._consume("Pool.release()")
            # The end of a prefix goes first, since the start is useful without it.
            self._arenas.blocks.touch(
                block
                for number in reversed(range(len(path)))
                for block, trail in zip(path[number].blocks, trails, strict=True)
                if block != NONE and number not in trail
            )

    def clear(self) -> None:
        """Forget every stored prefix, as after a change of weights. Live caches are untouched."""
        with self._arenas.bookkeeping():
            self._index.clear()

    def stats(self) -> PoolStats:
        """Bytes that live caches pin, that stored prefixes hold, and that are free; and counters.

        `hits` and `misses` count calls of open(). `evictions` counts pages of 16 tokens.
        """
        blocks, page = self._arenas.blocks, self._arenas.geometry.page_bytes
        with self._arenas.bookkeeping():
            return PoolStats(
                live_bytes=blocks.live_pages * page,
                cached_bytes=(blocks.obtainable - blocks.free_pages) * page,
                free_bytes=blocks.free_pages * page,
                hits=self._hits,
                misses=self._misses,
                reused_tokens=self._reused_tokens,
                evictions=blocks.evictions,
            )

    @property
    def nbytes(self) -> int:
        """The storage allocated: `max_bytes`, rounded down to whole pages."""
        return self._arenas.nbytes

    def _store_for(
        self, saved: snapshot.Snapshot, target: str | None
    ) -> tuple[PagedStore, snapshot.Snapshot]:
        """An empty store to load `saved` into."""
        if difference := saved.layout.difference(self._layout):
            raise ValueError(f"The saved cache does not have this pool's shape: {difference}.")
        if target is not None and targets.requested(target) != self._arenas.target.name:
            raise ValueError(
                f'The pool runs on "{self._arenas.target.name}", not "{target}". Omit `target`.'
            )
        rows = [PagedRow.empty(self._arenas) for _ in saved.ledger.offsets]
        capacity = max(self._capacity, min(max(saved.ledger.offsets), MAX_TOKENS))
        return PagedStore(self._arenas, rows), replace(saved, capacity=capacity)

    def __repr__(self) -> str:
        stats = self.stats()
        return (
            f"Pool({show_bytes(self.nbytes)}: {show_bytes(stats['live_bytes'])} live, "
            f"{show_bytes(stats['cached_bytes'])} cached, target={self._arenas.target.name})"
        )
