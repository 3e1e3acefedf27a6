"""Who holds each block of a pool. Plain Python and numpy.

Sequences *refer* to the blocks they need. The prefix index, and a sequence whose window has passed
a block, only *cache* it.

    referred to      live       never evicted
    only cached      cached     evicted when pages run short: by priority, then by age
    neither          free

The counts and the free lists only summarise what sequences and the index hold. After an interrupt,
recount() builds them anew.
"""

import sys
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .priority import Priority, Queues

Blocks = NDArray[np.int64]
NONE = -1
BYTES = -1
NO_BLOCKS: Blocks = np.zeros(0, np.int64)


class Move(NamedTuple):
    """A copy of one page, and the kind of its block."""

    old: int
    new: int
    kind: int


def real(blocks: Blocks) -> Blocks:
    return blocks[blocks != NONE]


def _padded(array: np.ndarray, length: int) -> np.ndarray:
    return np.pad(array, [(0, max(length - len(array), 0)), *[(0, 0)] * (array.ndim - 1)])


class BlockAllocator:
    def __init__(self, max_pages: int, widest: int) -> None:
        self.max_pages, self.n_pages = max_pages, 0
        """The budget, and how much of it has memory behind it."""
        self.pages = np.zeros((0, widest), np.int32)
        self._long: dict[int, NDArray[np.int32]] = {}
        """The pages of blocks that are wider than `pages`, as checkpoints are."""
        self.size = np.zeros(0, np.int32)
        self._kind = np.zeros(0, np.int16)
        self.ref_count = np.zeros(0, np.int32)
        self.cache_count = np.zeros(0, np.int32)
        self.priority = np.zeros(0, np.int8)
        self._generation = np.zeros(0, np.int64)
        self._free_pages: list[int] = []
        self._free_blocks: list[int] = []
        self.queues = Queues()
        self.live_pages = 0
        self.promised_pages = 0
        """Pages that reservations may yet ask for."""
        self.max_cached_pages = sys.maxsize
        self.evictions = self.n_checkpoints = self.checkpoint_pages = 0
        self.on_evict: Callable[[int], None] = lambda block: None

    @property
    def free_pages(self) -> int:
        return len(self._free_pages)

    @property
    def used_pages(self) -> int:
        return self.n_pages - self.free_pages

    @property
    def cached_pages(self) -> int:
        return self.used_pages - self.live_pages

    @property
    def obtainable(self) -> int:
        return self.max_pages - self.live_pages

    @property
    def unpromised(self) -> int:
        return self.obtainable - self.promised_pages

    def room_below(self, priority: int) -> int:
        """The pages to be had without evicting anything of this priority or more."""
        return self.max_pages - self.used_pages + sum(self.queues.pages[:priority])

    def first_out(self, n_pages: int, spared: Container[int] = ()) -> set[int]:
        """The needed blocks that taking so many pages would evict."""
        blocks, n_pages = set(), n_pages - self.room_below(Priority.NEEDED)
        for block, size in self.queues.in_order():
            if n_pages <= 0:
                break
            if block not in spared:
                blocks.add(block)
                n_pages -= size
        return blocks

    def shared(self, block: int) -> bool:
        return self.ref_count.item(block) > 1 or self.cache_count.item(block) > 0

    def pages_of(self, block: int) -> NDArray[np.int32]:
        size = self.size.item(block)
        return self._long[block] if size > self.pages.shape[1] else self.pages[block, :size]

    def allocate(self, n_pages: int, kind: int) -> int:
        """A new block with one reference. The caller has checked that there is room.

        It holds the rows of a `kind` of layer, or with BYTES a checkpoint.
        """
        self.evict_down_to(self.n_pages - n_pages)
        block, pages = self._free_blocks.pop(), self._free_pages[: -n_pages - 1 : -1]
        del self._free_pages[-n_pages:]
        if n_pages > self.pages.shape[1]:
            self._long[block] = np.array(pages, np.int32)
        else:
            self.pages[block, :n_pages] = pages
        self._kind[block] = kind
        self.size[block], self.ref_count[block], self.priority[block] = n_pages, 1, Priority.MIDDLE
        self.live_pages += n_pages
        if kind == BYTES:
            self.n_checkpoints += 1
            self.checkpoint_pages += n_pages
        return block

    def evict_down_to(self, n_pages: int) -> None:
        while self.used_pages > n_pages:
            self.evict(self.next_out())

    def next_out(self) -> int:
        return self.queues.next_out(min(self.max_pages, self.max_cached_pages))

    def evict(self, block: int) -> None:
        self.evictions += 1
        self.revoke(block)

    def revoke(self, block: int) -> None:
        """Take a block from all who cache it."""
        self.cache_count[block] += 1  # so that it outlives what on_evict lets go of
        self.on_evict(block)
        self._generation[block] += 1
        self.cache_count[block] = 0
        if not self.ref_count[block]:
            self._deallocate(block)

    def _deallocate(self, block: int) -> None:
        self._dequeue(block)
        self._generation[block] += 1
        self._free_pages += self.pages_of(block)[::-1].tolist()
        self._free_blocks.append(block)
        self._long.pop(block, None)
        if self._kind.item(block) == BYTES:
            self.n_checkpoints -= 1
            self.checkpoint_pages -= self.size.item(block)
        self.size[block] = 0

    def _enqueue(self, block: int) -> None:
        self.queues.add(block, self.priority.item(block), self.size.item(block))

    def _dequeue(self, block: int) -> int:
        return self.queues.remove(block, self.priority.item(block))

    def rate(self, block: int, priority: Priority) -> None:
        """Set a block's priority, and make it the youngest of that priority."""
        cached = not self.ref_count.item(block) and self._dequeue(block)
        self.priority[block] = priority
        if cached:
            self._enqueue(block)

    def pages_to_refer(self, blocks: Blocks) -> int:
        return int(self.size[blocks[self.ref_count[blocks] == 0]].sum())

    def refer(self, blocks: Blocks) -> None:
        revived = blocks[self.ref_count[blocks] == 0].tolist()
        np.add.at(self.ref_count, blocks, np.int32(1))
        self.live_pages += sum(map(self._dequeue, revived))

    def unrefer(self, blocks: Blocks) -> None:
        """Those that become cached are evicted in this order."""
        np.subtract.at(self.ref_count, blocks, np.int32(1))
        for block in dict.fromkeys(blocks[self.ref_count[blocks] == 0].tolist()):
            self.live_pages -= self.size.item(block)
            if self.cache_count.item(block):
                self._enqueue(block)
            else:
                self._deallocate(block)

    def cache(self, blocks: Blocks | int) -> None:
        """`blocks` has no repeats, here and in uncache()."""
        self.cache_count[blocks] += 1

    def uncache(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.cache_count[block] -= 1
            if not (self.cache_count.item(block) or self.ref_count.item(block)):
                self._deallocate(block)

    def tags(self, blocks: Blocks) -> Blocks:
        """Names for blocks that stop matching once the block is evicted or freed."""
        return np.where(blocks == NONE, NONE, self._generation[blocks] << 32 | blocks)

    def tag(self, block: int) -> int:
        """tags(), for one block."""
        return self._generation.item(block) << 32 | block

    def tagged(self, tag: int) -> int:
        """untag(), for one block."""
        return block if self.tag(block := tag & 0xFFFFFFFF) == tag else NONE

    def untag(self, tags: Blocks) -> Blocks:
        """The tagged blocks, with NONE for each one that is gone."""
        blocks = np.where(tags == NONE, 0, tags & 0xFFFFFFFF)
        return np.where(self._generation[blocks] == tags >> 32, blocks, NONE)

    def moves_below(self, n_pages: int) -> list[Move]:
        """A free page under `n_pages` for each page in use from there on."""
        high = sorted(
            (page, self._kind.item(block))
            for block in np.flatnonzero(self.size).tolist()
            for page in self.pages_of(block).tolist()
            if page >= n_pages
        )
        pairs = zip(high, sorted(self._free_pages), strict=False)
        return [Move(old, new, kind) for (old, kind), new in pairs]

    def resize(self, n_pages: int, moves: Iterable[Move] = ()) -> None:
        """Follow the arenas to a new size, once they have made these `moves`."""
        new_place = np.arange(max(self.n_pages, self.pages.max(initial=0) + 1), dtype=np.int32)
        for old, new, _ in moves:
            new_place[old] = new
        for name in (
            "pages",
            "size",
            "_kind",
            "ref_count",
            "cache_count",
            "priority",
            "_generation",
        ):
            setattr(self, name, _padded(getattr(self, name), n_pages))
        long = {block: new_place[pages] for block, pages in self._long.items() if self.size[block]}
        self.pages, self._long, self.n_pages = new_place[self.pages], long, n_pages
        self._find_free()

    def _find_free(self) -> None:
        used = np.zeros(self.n_pages, bool)
        width, size = self.pages.shape[1], self.size[:, None]
        used[self.pages[: len(size)][(np.arange(width) < size) & (size <= width)]] = True
        for pages in self._long.values():
            used[pages] = True
        self._free_pages = np.flatnonzero(~used)[::-1].tolist()
        self._free_blocks = np.flatnonzero(self.size == 0)[::-1].tolist()

    def recount(self, referred: Blocks, cached: Blocks) -> None:
        """Start again from every block that is referred to or cached, once for each holder."""
        length = len(self.pages)  # resize() lengthens this one first.
        for name in ("size", "_kind", "priority", "_generation"):
            setattr(self, name, _padded(getattr(self, name), length))
        self.ref_count = np.bincount(referred, minlength=length).astype(np.int32)
        self.cache_count = np.bincount(cached, minlength=length).astype(np.int32)
        unheld = (self.ref_count == 0) & (self.cache_count == 0)
        self._generation[unheld] += 1
        self.size[unheld] = 0
        self._long = {block: pages for block, pages in self._long.items() if self.size[block]}
        self._find_free()
        self.live_pages = int(self.size[self.ref_count > 0].sum())
        checkpoints = self.size[(self._kind == BYTES) & ~unheld]
        self.n_checkpoints, self.checkpoint_pages = len(checkpoints), int(checkpoints.sum())
        queued = np.flatnonzero((self.ref_count == 0) & ~unheld).tolist()
        self.queues = self.queues.rebuilt(
            {block: (self.priority.item(block), self.size.item(block)) for block in queued}
        )
