"""What a layer keeps of its past. All that differs between global and sliding layers is here."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

MAX_TOKENS = 2**30
"""The bound on a capacity or a window. Positions on a sliding layer have none."""
BLOCK_TOKENS = 16
"""A pool allocates, shares and evicts tokens in blocks of this many."""
LEAST_SLACK = 8
"""Saved files hold this many tokens behind a window whatever their `rollback`, so it is fixed."""


def n_blocks(n_tokens: int) -> int:
    return -(-n_tokens // BLOCK_TOKENS)


class Retention(ABC):
    """A query sees the first `keep` positions and the newest `span`, itself included."""

    window: int | None
    keep: int
    span: int
    slack: int
    """Tokens held behind the window. A fused step overwrites these while it reads the rest."""
    bounded: ClassVar[bool]
    """Whether the layer stops growing. One that does not is limited by `capacity`."""
    thinned: ClassVar[bool] = False
    """Whether a pool keeps the tokens behind the window only where a prompt may go on from."""
    companion: ClassVar[str] = ""
    """What such a layer holds, if it is a hidden companion of one of the model's."""

    def evicts(self, n_tokens: int) -> bool:
        """Whether the last of so many tokens no longer sees them all."""
        return n_tokens > self.keep + self.span

    def n_seen(self, n_tokens: int) -> int:
        """How many of so many tokens the last one sees."""
        return min(n_tokens, self.keep + self.span)

    def oldest_seen(self, position: int) -> int:
        """The first position past the kept ones that a query at `position` sees."""
        return max(self.keep, position - self.span + 1)

    def oldest_held(self, offset: int) -> int:
        return max(self.keep, offset - self.span - self.slack)

    def lowest_offset(self, oldest: int) -> int:
        """How far a layer that holds positions from `oldest` can rewind, short of `keep`."""
        return oldest + self.span if oldest > self.keep else 0

    def blocks_to_continue(self, offset: int) -> tuple[range, range]:
        """The numbers of the blocks that a sequence needs to go on from `offset`.

        With window 40 and keep 2, offset 100 needs block 0, and blocks 3 to 6 for 62 to 99.
        """
        end = n_blocks(offset)
        kept = min(n_blocks(self.keep), end)
        return range(kept), range(max(kept, max(offset - self.span, 0) // BLOCK_TOKENS), end)

    @abstractmethod
    def slots(self, capacity: int) -> int:
        """The most tokens per row that the layer ever has room for."""

    @abstractmethod
    def overruns(self, count: int) -> bool:
        """Whether a write of `count` tokens in place replaces some that its first query sees."""

    @abstractmethod
    def blocks_to_reach(self, offset: int, stop: int) -> int:
        """The most further blocks that going from `offset` to `stop` can need at one time."""


@dataclass(frozen=True)
class Global(Retention):
    """Keeps every token."""

    window = None
    keep = 0
    span = 2 * MAX_TOKENS - 1
    slack = 0
    bounded = False

    def slots(self, capacity: int) -> int:
        return capacity

    def overruns(self, count: int) -> bool:
        return False

    def blocks_to_reach(self, offset: int, stop: int) -> int:
        # One more than it adds, to copy a shared last block.
        return n_blocks(stop) - n_blocks(offset) + 1 if stop > offset else 0


@dataclass(frozen=True)
class Sliding(Retention):
    """Keeps the first `keep` tokens and the newest ones, `window` in all, and some slack."""

    window: int
    keep: int = 0
    rollback: int = 0
    bounded = True

    @cached_property
    def span(self) -> int:  # type: ignore[override]
        return self.window - self.keep

    @cached_property
    def slack(self) -> int:  # type: ignore[override]
        return max(self.rollback, LEAST_SLACK)

    def slots(self, capacity: int) -> int:
        return self.window + self.slack

    def overruns(self, count: int) -> bool:
        return count > self.slack

    def blocks_to_reach(self, offset: int, stop: int) -> int:
        # A whole new window, since others may hold the old one. After that its blocks go round,
        # all but the part-filled ones at its ends and at those of a write.
        ring = n_blocks(self.keep) + n_blocks(self.span + self.slack) + 4
        return min(Global().blocks_to_reach(offset, stop), ring)


@dataclass(frozen=True)
class Index(Global):
    """A sparse layer's index rows, one for each token.

    A model that has one for each `group` of tokens keeps it in the place of the group's last token,
    whose own row nothing needs again. So a trim into a group finds all that it has to go on from:

        group 4    position  0   1   2   3         4   5
                   holds     r0  r1  r2  r0 to r3  r4  r5
    """

    group: int = 1
    companion = "index rows"


@dataclass(frozen=True)
class Recent(Sliding):
    """A quantized layer's newest tokens, as they were given."""

    companion = "recent tokens"
    thinned = True  # All of them would take more than the codes save.

    @cached_property
    def slack(self) -> int:  # type: ignore[override]
        # Enough for every call that Metal fuses, since any other gathers the whole history.
        return max(self.rollback, 64)


def retention_of(window: int | None, keep: int = 0, rollback: int = 0) -> Retention:
    return Global() if window is None else Sliding(window, keep, rollback)
