"""Who holds each block of a pool. Plain Python and numpy.

A block is named by its first page. Sequences *pin* the blocks they need. The prefix index, and a
sequence whose window has passed a block, only *claim* it.

    pinned               live       never evicted
    claimed, not pinned  cached     evicted when pages run short, least recently used first
    neither              free
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Blocks = NDArray[np.int64]
NONE = -1


class BlockAllocator:
    def __init__(self, n_pages: int, most_lanes: int) -> None:
        self.n_pages = n_pages
        self.pages = np.zeros((n_pages, most_lanes), np.int32)
        """For each block, its page in each lane."""
        self.size = np.zeros(n_pages, np.int32)
        self.pins = np.zeros(n_pages, np.int32)
        self.claims = np.zeros(n_pages, np.int32)
        self._generation = np.zeros(n_pages, np.int64)
        self._free = list(range(n_pages - 1, -1, -1))
        self._cached: OrderedDict[int, None] = OrderedDict()
        self.live_pages = 0
        self.promised_pages = 0
        """Pages that reservations may yet ask for."""
        self.evictions = 0
        self.on_evict: Callable[[int], Any] = lambda block: None

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def obtainable(self) -> int:
        return self.n_pages - self.live_pages

    @property
    def unpromised(self) -> int:
        return self.obtainable - self.promised_pages

    def shared(self, block: int) -> bool:
        return self.pins.item(block) > 1 or self.claims.item(block) > 0

    def take(self, lanes: int) -> int:
        """A new block, pinned once. The caller has checked that enough pages are obtainable."""
        while len(self._free) < lanes:
            victim = next(iter(self._cached))
            self.evictions += 1
            self.claims[victim] += 1  # so that it outlives the claims that on_evict drops
            self.on_evict(victim)
            self._release(victim)
        pages = [self._free.pop() for _ in range(lanes)]
        block = pages[0]
        self.pages[block, :lanes] = pages
        self.size[block], self.pins[block] = lanes, 1
        self.live_pages += lanes
        return block

    def _release(self, block: int) -> None:
        self._cached.pop(block, None)
        self.claims[block] = 0
        self._generation[block] += 1
        self._free += self.pages[block, : self.size[block]].tolist()

    def pages_to_pin(self, blocks: Blocks) -> int:
        return int(self.size[blocks[self.pins[blocks] == 0]].sum())

    def pin(self, blocks: Blocks) -> None:
        """`blocks` has no repeats, here and below."""
        pins = self.pins[blocks]
        self.pins[blocks] = pins + 1
        if not pins.all():
            revived = blocks[pins == 0]
            self.live_pages += int(self.size[revived].sum())
            for block in revived.tolist():
                del self._cached[block]

    def pin_again(self, blocks: Sequence[int]) -> None:
        """pin(), for live blocks."""
        if len(blocks) > 8:
            self.pins[np.asarray(blocks)] += 1
        else:
            for block in blocks:
                self.pins[block] += 1

    def unpin(self, blocks: Blocks) -> None:
        """Those that become cached are evicted in this order."""
        pins = self.pins[blocks] - 1
        self.pins[blocks] = pins
        loose = blocks[pins == 0]
        self.live_pages -= int(self.size[loose].sum())
        for block, claims in zip(loose.tolist(), self.claims[loose].tolist(), strict=True):
            if claims:
                self._cached[block] = None
            else:
                self._release(block)

    def claim(self, blocks: Blocks | int) -> None:
        self.claims[blocks] += 1

    def unclaim(self, blocks: Blocks) -> None:
        self.claims[blocks] -= 1
        for block in blocks[(self.claims[blocks] == 0) & (self.pins[blocks] == 0)].tolist():
            self._release(block)

    def touch(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block in self._cached:
                self._cached.move_to_end(block)

    def tags(self, blocks: Blocks) -> Blocks:
        """Names for blocks that stop matching once the block is evicted."""
        return np.where(blocks == NONE, NONE, self._generation[blocks] << 32 | blocks)

    def untag(self, tags: Blocks) -> Blocks:
        """The tagged blocks, with NONE for each one that is gone."""
        blocks = np.where(tags == NONE, 0, tags & 0xFFFFFFFF)
        return np.where(self._generation[blocks] == tags >> 32, blocks, NONE)
