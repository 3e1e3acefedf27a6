"""The blocks of one kind of layer in one sequence.

    block number    0 .. n_kept     |   .. n_kept + dropped   |   the rest
                    pinned (`keep`) |   the trail: claimed    |   pinned
    `blocks`        columns 0 ..    |                         |   the next columns

A global layer has no kept blocks and drops none.
"""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..plan import PAGE_TOKENS
from ..positions import Retention
from .blocks import NONE, BlockAllocator, Blocks
from .geometry import n_blocks


def as_numpy(blocks: "array[int]") -> Blocks:
    return np.array(blocks, np.int64)


def _real(blocks: Blocks) -> Blocks:
    return blocks[blocks != NONE]


@dataclass(eq=False, slots=True)
class Stem:
    """The full blocks that forks of a global chain start with. They are pinned once for all the
    holders, so that making or dropping a fork changes only the counts of the blocks after them.
    """

    length: int = 0
    holders: int = 1


class Chain:
    __slots__ = (
        "allocator",
        "blocks",
        "borrowed",
        "dropped",
        "kept_sound",
        "lanes",
        "n_kept",
        "retention",
        "sound_from",
        "stem",
        "trail",
    )

    def __init__(self, allocator: BlockAllocator, retention: Retention, lanes: int) -> None:
        self.allocator, self.retention, self.lanes = allocator, retention, lanes
        self.n_kept = n_blocks(retention.keep)
        self.blocks = array("i")
        """NONE stands, during one step, for blocks that a long write had no room to store."""
        self.borrowed = False
        """Whether a fork may hold the same `blocks` object, which must then not change."""
        self.dropped = 0
        self.trail = array("q")
        """Tags of the newest dropped blocks."""
        self.sound_from = 0
        """Blocks before this one, the kept ones aside, may have slots that were never written."""
        self.kept_sound = True
        self.stem: Stem | None = None

    @property
    def end(self) -> int:
        return len(self.blocks) + self.dropped

    def column(self, number: int) -> int:
        return number if number < self.n_kept else number - self.dropped

    def start_from(self, blocks: Iterable[int], dropped: int) -> None:
        self.blocks, self.dropped = array("i", blocks), dropped
        self.allocator.pin(as_numpy(self.blocks))

    def fork(self, offset: int) -> "Chain":
        other, n_pinned = Chain(self.allocator, self.retention, self.lanes), 0
        if self.retention.window is None:
            stem = other.stem = self.stem = self.stem or Stem()
            if stem.holders == 1:
                stem.length = offset // PAGE_TOKENS
            stem.holders += 1
            n_pinned = stem.length
        other.blocks, other.dropped = self.blocks, self.dropped
        other.borrowed = self.borrowed = True
        self.allocator.pin_again(self.blocks[n_pinned:])
        other.sound_from, other.kept_sound = self.sound_from, self.kept_sound
        if self.trail:
            other.trail = self.trail[:]
            self.allocator.claim(_real(self.allocator.untag(as_numpy(self.trail))))
        return other

    def missing(self, start: int, stop: int) -> tuple[list[int], range]:
        """The blocks that a write lacks: those it must have, and those behind its window."""
        first, last = start // PAGE_TOKENS, n_blocks(stop)
        behind = range(
            max(n_blocks(start), self.n_kept), self.retention.oldest_held(stop) // PAGE_TOKENS
        )
        numbers = [*range(first, behind.start), *range(behind.stop, last)] if behind else None
        return [n for n in numbers or range(first, last) if self.lacks(n)], behind

    def lacks(self, number: int) -> bool:
        return number >= self.end or self.blocks[self.column(number)] == NONE

    def _own(self) -> None:
        if self.borrowed:
            self.blocks, self.borrowed = self.blocks[:], False

    def add(self, number: int) -> None:
        self._own()
        self.blocks.extend([NONE] * (number + 1 - self.end))
        self.blocks[self.column(number)] = self.allocator.take(self.lanes)

    def unshare(self, number: int) -> tuple[int, int]:
        """Swap a shared block for a new one. The caller copies the old one and unpins it."""
        self._own()
        column = self.column(number)
        old, self.blocks[column] = self.blocks[column], self.allocator.take(self.lanes)
        return old, self.blocks[column]

    def hold_only(self, oldest: int, offset: int) -> bool:
        """Let go of the blocks outside these positions. Returns whether the columns moved."""
        if offset <= self.retention.keep:
            self._cut_trail(len(self.trail))
            self.dropped, self.sound_from, self.kept_sound = 0, 0, True
        columns = n_blocks(offset) - self.dropped
        first_pinned = columns
        if (stem := self.stem) is not None and offset < max(stem.length * PAGE_TOKENS, 1):
            self.stem, stem.holders = None, stem.holders - 1
            if stem.holders:  # The stem's pins stay with them.
                self.allocator.pin_again(self.blocks[:columns])
                first_pinned = stem.length
        if columns < len(self.blocks):
            self.allocator.unpin(_real(as_numpy(self.blocks[first_pinned:]))[::-1])
            self.blocks, self.borrowed = self.blocks[:columns], False
        first = self.n_kept + self.dropped
        n_passed = oldest // PAGE_TOKENS - first
        if n_passed <= 0:
            return False
        passed = as_numpy(self.blocks[self.n_kept : self.n_kept + n_passed])
        self._own()
        del self.blocks[self.n_kept : self.n_kept + n_passed]
        self.dropped += n_passed
        sound = np.where(np.arange(first, first + n_passed) >= self.sound_from, passed, NONE)
        self.trail.extend(self.allocator.tags(sound).tolist())
        self.allocator.claim(_real(sound))
        self.allocator.unpin(_real(passed))
        if len(self.trail) > 2 * self.allocator.n_pages:  # Keeps an endless sequence bounded.
            self._cut_trail(len(self.trail) - self.allocator.n_pages)
        return True

    def _cut_trail(self, n: int) -> None:
        if n:
            self.allocator.unclaim(_real(self.allocator.untag(as_numpy(self.trail[:n]))))
            del self.trail[:n]

    def publishable(self) -> list[int]:
        """A block or NONE for every block number."""
        blocks = self.blocks.tolist()
        kept, rest = blocks[: self.n_kept], blocks[self.n_kept :]
        trail = self.allocator.untag(as_numpy(self.trail)).tolist()
        later = [NONE] * (self.dropped - len(trail)) + trail + rest
        unsound = min(max(self.sound_from - self.n_kept, 0), len(later))
        return (
            (kept if self.kept_sound else [NONE] * len(kept)) + [NONE] * unsound + later[unsound:]
        )

    def pages_to_reach(self, offset: int, stop: int) -> int:
        """The most further pages that going from `offset` to `stop` can need at one time."""
        if offset >= stop:
            return 0
        needed = n_blocks(stop) - n_blocks(offset) + 1  # One more, to copy a shared last block.
        if self.retention.window is not None:
            # A step pins a new window before it lets the old one go, and others may pin that.
            window = self.n_kept + n_blocks(self.retention.span + self.retention.slack) + 2
            needed = min(needed, 2 * window)
        return needed * self.lanes
