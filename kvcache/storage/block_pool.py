"""What the caches of one pool share, and how a change to it is all or nothing.

What sequences and the prefix index hold is the truth, and each step of changing it is one
assignment. The allocator's counts follow in many steps. So a change marks the pool first and
clears the mark last, and whoever finds the mark counts everything again.
"""

import logging
import threading
import uuid
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from ..errors import CacheOverflowError, DeviceMemoryError
from ..spec.device import refuse_transforms
from ..spec.origin import Origin
from ..targets.base import Allocation
from .arenas import Arenas
from .block_table import BlockTable
from .blocks import NO_BLOCKS
from .prefixes import PrefixIndex
from .priority import Priority
from .rows import PagedRow

T = TypeVar("T")
log = logging.getLogger("kvcache.pool")


class BlockPool:
    def __init__(self, arenas: Arenas, checkpoints: bool, weights: str | None) -> None:
        self.arenas, self.blocks, self.weights = arenas, arenas.blocks, weights
        retentions = [spec.retention for spec in arenas.layout.kinds]
        self.index = PrefixIndex(self.blocks, retentions, checkpoints)
        self.lock = threading.RLock()
        """Held to count blocks and to launch. All caches chain their launches on the same tickets,
        and MLX cannot evaluate another thread's lazy array, so its holder submits them too."""
        self.stores: dict[weakref.ref[Any], list[PagedRow]] = {}
        self._dead: deque[weakref.ref[Any]] = deque()
        self.n_steps = 0
        self.owed: Callable[[int], object] = lambda block: False
        """Whether a block is about to be written to disk, so that its eviction had better wait."""
        self._unfinished, self._errors_handled = False, 0
        self._name, self._epoch = uuid.uuid4().hex, 0
        self._all_cleared_at = 0
        self._cleared_at: dict[Hashable, int] = {}

    def empty_row(self) -> PagedRow:
        kinds = zip(self.arenas.layout.kinds, self.arenas.geometry.block_pages, strict=True)
        tables = [BlockTable(self.blocks, spec.retention, n) for spec, n in kinds]
        return PagedRow(self.blocks, tables, device_errors=self.arenas.errors.count)

    def register(self, store: object, rows: list[PagedRow]) -> "weakref.ref[Any]":
        """The rows count for as long as `store` lives.

        It may die on any thread in the middle of anything, so that only leaves a note, and in C,
        where no interrupt can lose it.
        """
        key = weakref.ref(store, self._dead.append)
        self.stores[key] = rows
        return key

    def unregister(self, key: "weakref.ref[Any]") -> None:
        for row in self.stores.pop(key, ()):
            row.drop()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Around every use of the counts, with the lock held. These do not nest."""
        unsound, self._unfinished = self._unfinished, True
        if unsound:
            self._recount()
        while self._dead:
            self.unregister(self._dead.popleft())
        if (n_errors := self.arenas.errors.count) != self._errors_handled:
            log.warning("The device has failed, so the pool forgets what it holds in memory.")
            self.clear(None)
            self.arenas.moves += 1  # Page tables and plans may be wrong too.
            self._errors_handled = n_errors
        try:
            yield
            if self.blocks.max_cached_pages < self.blocks.max_pages:
                self.evict_cached(self.blocks.max_cached_pages)
        except CacheOverflowError:  # A refusal comes before any change.
            self._unfinished = False
            raise
        except RuntimeError as error:
            self.arenas.errors.saw(error)
            raise
        self._unfinished = False

    def evict_cached(self, n_pages: int) -> None:
        """Down to so many pages, or to the first block that the disk is owed."""
        blocks = self.blocks
        while blocks.cached_pages > n_pages and not self.owed(block := blocks.next_out()):
            blocks.evict(block)

    def launch(self, action: Callable[[], T]) -> T:
        """Run an action under the lock, and submit its launches and its result even if it fails."""
        refuse_transforms()
        with self.lock, self.arenas.errors.watching():
            try:
                result = action()
                self.arenas.submit([result] if isinstance(result, mx.array) else ())
            except BaseException:
                self.arenas.submit()
                raise
        return result

    def change(self, action: Callable[[], T]) -> T:
        """For what counts blocks and may launch copies."""

        def counted() -> T:
            with self.changing():
                return action()

        return self.launch(counted)

    def _recount(self) -> None:
        self.stores = {key: rows for key, rows in self.stores.items() if key() is not None}
        rows = [row for rows in self.stores.values() for row in rows]
        referred = [blocks for row in rows for blocks in row.referred()]
        cached = [blocks for row in rows for blocks in row.cached()]
        self.blocks.recount(
            np.concatenate([NO_BLOCKS, *referred]), np.concatenate([self.index.recount(), *cached])
        )
        holders = Counter(row.reservation for row in rows if row.reservation is not None)
        for reservation, count in holders.items():
            reservation.holders = count
        self.blocks.promised_pages = sum(reservation.pages for reservation in holders)

    def spare_room(self, n_pages: int, priority: int = len(Priority)) -> bool:
        """Make room for what is only welcome, if that evicts nothing of this priority or more."""
        blocks = self.blocks
        if n_pages > min(blocks.unpromised, blocks.room_below(priority)):
            return False
        with suppress(DeviceMemoryError):
            self.arenas.make_room(n_pages)
        return n_pages <= blocks.room_below(priority) - (blocks.max_pages - blocks.n_pages)

    def grow_for(self, n_pages: int) -> None:
        """Without the lock: grow as make_room() would, while other threads' caches go on.

        Fresh memory is slow to touch, so each arena is zeroed before the lock is taken for it.
        """
        arenas, blocks = self.arenas, self.blocks
        with self.lock, self.changing():
            before, size = blocks.n_pages, arenas.size_for(n_pages)

        def wanted() -> bool:
            return blocks.n_pages == before < size <= blocks.max_pages

        def swap(old: Allocation, new: Allocation) -> None:
            if wanted():
                arenas.swap(old, new)

        with suppress(DeviceMemoryError):
            arenas.require_memory_for(size)
            for arena in takewhile(lambda _: wanted(), arenas.allocations):
                mx.eval((larger := arenas.allocate(size)).buffer)
                self.change(partial(swap, arena, larger))
                arenas.free_swapped()
            self.change(lambda: arenas.resize(size if wanted() else blocks.n_pages))

    def origin(self, namespace: Hashable) -> Origin:
        return Origin.now(self.weights, namespace=namespace, pool=self._name, epoch=self._epoch)

    def adopted(self, origin: Origin | None) -> Origin:
        """The origin of rows that are loaded now. Unnamed weights are taken to be the pool's."""
        if origin is None:
            return self.origin(None)
        if (origin := origin.named()).pool == self._name:
            return origin
        weights = self.weights and (origin.weights or self.weights)
        return origin._replace(weights=weights, pool=self._name, epoch=self._epoch)

    def outdated(self, origin: Origin, namespace: Hashable) -> bool:
        """Whether rows of this origin were made before a clear() that covers them."""
        cleared = (self._cleared_at.get(name, 0) for name in (origin.namespace, namespace))
        return origin.pool == self._name and origin.epoch < max(self._all_cleared_at, *cleared)

    def clear(self, namespaces: list[Hashable] | None) -> None:
        self._epoch += 1
        if namespaces is None:
            self._all_cleared_at, self._cleared_at = self._epoch, {}
            self.blocks.queues.crowded = self.index.rewrites = False
        else:
            self._cleared_at |= dict.fromkeys(namespaces, self._epoch)
        self.index.clear(namespaces)
