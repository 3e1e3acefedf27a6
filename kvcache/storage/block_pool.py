"""What the caches of one pool share, and how a change to it is all or nothing.

What sequences and the prefix index hold is the truth, and each step of changing it is one
assignment. The allocator's counts follow in many steps. So a change marks the pool first and
clears the mark last, and whoever finds the mark counts everything again.
"""

import threading
import uuid
import weakref
from collections import Counter, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ..errors import CacheOverflowError, DeviceMemoryError
from ..spec.origin import Origin
from .arenas import Arenas
from .block_table import BlockTable
from .blocks import NO_BLOCKS
from .prefixes import PrefixIndex
from .rows import PagedRow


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
        self._unfinished = False
        self._name, self._epoch = uuid.uuid4().hex, 0
        self._all_cleared_at = 0
        self._cleared_at: dict[Hashable, int] = {}

    def empty_row(self) -> PagedRow:
        kinds = zip(self.arenas.layout.kinds, self.arenas.geometry.block_pages, strict=True)
        return PagedRow(
            self.blocks, [BlockTable(self.blocks, spec.retention, n) for spec, n in kinds]
        )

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
        try:
            yield
        except CacheOverflowError:  # A refusal comes before any change.
            self._unfinished = False
            raise
        self._unfinished = False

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

    def spare_room(self, n_pages: int, priority: int) -> bool:
        """Make room for what is only welcome, if that evicts nothing of this priority or more."""
        blocks = self.blocks
        if n_pages > min(blocks.unpromised, blocks.room_below(priority)):
            return False
        with suppress(DeviceMemoryError):
            self.arenas.make_room(n_pages)
        return n_pages <= blocks.room_below(priority) - (blocks.max_pages - blocks.n_pages)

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

    def checkpoint_blocks(self) -> list[int]:
        rows = [row for rows in self.stores.values() for row in rows if row.checkpoints]
        live = [checkpoint.block for row in rows for checkpoint in row.surviving_checkpoints()]
        return list({*live, *self.index.checkpoint_blocks()})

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
