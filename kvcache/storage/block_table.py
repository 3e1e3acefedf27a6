"""The blocks of one kind of layer in one sequence.

    block number    0 .. n_kept          |   .. n_kept + dropped   |   the rest
                    referred to (`keep`) |   `passed`: cached     |   referred to
    `blocks`        columns 0 ..         |                         |   the next columns

A global layer has no kept blocks and drops none. The arrays are never changed, so forks share
them, and each change of a table is one assignment.
"""

from collections.abc import Container, Sequence

import numpy as np

from ..spec.retention import BLOCK_TOKENS, Retention, n_blocks
from .blocks import NO_BLOCKS, NONE, BlockAllocator, Blocks, real


class BlockTable:
    __slots__ = (
        "allocator",
        "block_pages",
        "blocks",
        "dropped",
        "n_kept",
        "passed",
        "retention",
        "unsound",
    )

    def __init__(self, allocator: BlockAllocator, retention: Retention, block_pages: int) -> None:
        self.allocator, self.retention, self.block_pages = allocator, retention, block_pages
        self.n_kept = n_blocks(retention.keep)
        self.blocks = NO_BLOCKS
        """During one step this may hold NONE, where a long write had no room, and repeats."""
        self.dropped = 0
        self.passed = NO_BLOCKS
        """Tags of the newest dropped blocks."""
        self.unsound: frozenset[int] = frozenset()
        """The numbers of blocks that may lack some of their tokens."""

    @property
    def end(self) -> int:
        return len(self.blocks) + self.dropped

    def column(self, number: int) -> int:
        return number if number < self.n_kept else number - self.dropped

    def block(self, number: int) -> int:
        return NONE if number >= self.end else self.blocks.item(self.column(number))

    def cached(self) -> Blocks:
        return real(self.allocator.untag(self.passed))

    def start_from(self, blocks: Sequence[int] | Blocks, dropped: int) -> None:
        self.blocks, self.dropped = np.asarray(blocks, np.int64), dropped
        self.allocator.refer(self.blocks)

    def fork(self) -> "BlockTable":
        other = BlockTable(self.allocator, self.retention, self.block_pages)
        other.start_from(self.blocks, self.dropped)
        other.passed, other.unsound = self.passed, self.unsound
        if len(self.passed):
            self.allocator.cache(self.cached())
        return other

    def missing(self, start: int, stop: int) -> tuple[list[int], range]:
        """The blocks that a write lacks: those it must have, and those behind its window."""
        first, last = start // BLOCK_TOKENS, n_blocks(stop)
        behind = range(
            max(n_blocks(start), self.n_kept), self.retention.oldest_held(stop) // BLOCK_TOKENS
        )
        numbers = [*range(first, behind.start), *range(behind.stop, last)] if behind else None
        return [n for n in numbers or range(first, last) if self.block(n) == NONE], behind

    def put(self, new: dict[int, int]) -> None:
        """Set blocks by number. The caller has counted them, and lets go of those replaced."""
        blocks = np.full(max(len(self.blocks), self.column(max(new)) + 1), NONE, np.int64)
        blocks[: len(self.blocks)] = self.blocks
        blocks[[*map(self.column, new)]] = [*new.values()]
        self.blocks = blocks

    def recyclable(self, start: int, numbers: Sequence[int]) -> dict[int, int]:
        """For new blocks, an old one each that the window has left by then, as in a ring."""
        old = range(self.n_kept + self.dropped, start // BLOCK_TOKENS)
        own = [n for n in reversed(old) if self.allocator.ref_count[self.block(n)] == 1]
        pairs = {}
        for new in numbers:
            if own and (own[-1] + 1) * BLOCK_TOKENS <= self.retention.oldest_held(
                new * BLOCK_TOKENS
            ):
                pairs[new] = own.pop()
        return pairs

    def hold_only(self, oldest: int, offset: int) -> None:
        """Let go of the blocks outside these positions."""
        if offset <= self.retention.keep and (self.dropped or self.unsound):
            # Going back to the kept tokens or fewer: every later block goes.
            gone, cached = self.blocks[self.n_kept :], self.cached()
            kept = self.blocks[: self.n_kept]
            unsound = frozenset(n for n in self.unsound if n < n_blocks(offset))
            self.blocks, self.dropped, self.passed, self.unsound = kept, 0, NO_BLOCKS, unsound
            self.allocator.uncache(cached.tolist())
            self.allocator.unrefer(real(gone)[::-1])
        if (n_columns := n_blocks(offset) - self.dropped) < len(self.blocks):
            gone, self.blocks = self.blocks[n_columns:], self.blocks[:n_columns]
            self.unsound = frozenset(n for n in self.unsound if n < n_blocks(offset))
            self.allocator.unrefer(real(gone)[::-1])
        first = self.n_kept + self.dropped
        if (n_passed := oldest // BLOCK_TOKENS - first) > 0:
            self._pass(range(first, first + n_passed))

    def _pass(self, numbers: range) -> None:
        columns = np.s_[self.n_kept : self.n_kept + len(numbers)]
        left, blocks = self.blocks[columns], np.delete(self.blocks, columns)
        sound = np.where([n in self.unsound for n in numbers], NONE, left)
        passed = np.concatenate([self.passed, self.allocator.tags(sound)])
        # No more than the pool holds can be there, which keeps an endless sequence bounded.
        n_cut = max(len(passed) - 2 * self.allocator.max_pages, 0)
        dropped, unsound = self.dropped + len(numbers), self.unsound.difference(numbers)
        cut, passed = passed[:n_cut], passed[n_cut:]
        self.blocks, self.dropped, self.passed, self.unsound = blocks, dropped, passed, unsound
        self.allocator.cache(real(sound))
        self.allocator.unrefer(real(left))
        if n_cut:
            self.allocator.uncache(real(self.allocator.untag(cut)).tolist())

    def cache_only(self, numbers: Container[int]) -> None:
        """Let go of the other blocks that the window has passed."""
        first, passed = self.n_kept + self.dropped - len(self.passed), self.passed.copy()
        places = [i for i in np.flatnonzero(passed != NONE).tolist() if first + i not in numbers]
        gone, passed[places] = real(self.allocator.untag(passed[places])), NONE
        self.passed = passed
        self.allocator.uncache(gone.tolist())

    def publishable(self) -> list[int]:
        """A block or NONE for every block number."""
        held, passed = self.blocks.tolist(), self.allocator.untag(self.passed).tolist()
        blocks = held[: self.n_kept] + [NONE] * (self.dropped - len(passed)) + passed
        blocks += held[self.n_kept :]
        return [NONE if n in self.unsound else block for n, block in enumerate(blocks)]
