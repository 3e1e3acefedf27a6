"""All that one sequence holds of a pool."""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..spec import recurrence
from ..spec.retention import BLOCK_TOKENS
from .block_table import BlockTable
from .blocks import BlockAllocator, Blocks, real

ArraySpecs = tuple[tuple[tuple[int, ...], mx.Dtype], ...]


class Checkpoint(NamedTuple):
    """Arrays that are valid at one offset, as bytes in the pages of one block."""

    offset: int
    tag: int
    arrays: ArraySpecs

    @property
    def block(self) -> int:
        return self.tag & 0xFFFFFFFF


@dataclass(eq=False, frozen=True, slots=True)
class Ending:
    """Where a reply ended, with the landmarks of its conversation."""

    offset: int
    prompt_end: int
    opening: int
    turn: int
    last_words: bytes


class Landmarks(NamedTuple):
    """Offsets that later prompts are likely to come back to."""

    reused: int = 0
    branch: int = 0
    """Where the sequence's prompt differs from a stored one, if it does."""
    prompt_end: int = 0
    opening: int = 0
    """Where its conversation's first prompt ended."""
    turn: int = 0
    """Where the prompt ended that began this turn. Since then the conversation has only grown."""
    common: tuple[int, ...] = ()
    """Where other conversations part from this one."""
    follows: Ending | None = None
    """That of the stored sequence whose next turn this is."""
    guess: bool = False
    """Whether nobody has sent this prompt yet."""
    announced: tuple[int, ...] = ()
    """Where its sender expects other prompts to leave it, as before and after an image."""

    def with_prompt_end(self, offset: int) -> "Landmarks":
        opening, turn = self.opening or offset, self.turn or offset
        return self._replace(prompt_end=offset, opening=opening, turn=turn)

    def n_exact(self, end: int) -> int:
        """Of a sequence's first `end` tokens, those whose very rows a repeat of its prompt needs.

        One that reused them all has only a copy of their last block, which replaces nothing.
        """
        stop = 0 if self.guess else min(self.prompt_end - 1, end) if self.prompt_end else end
        return stop if self.reused < stop else stop - stop % BLOCK_TOKENS

    def checkpoints_wanted(self, start: int, stop: int) -> list[int]:
        branches = self.branch, *self.announced, *self.common, self.turn - recurrence.PROMPT_MARGIN
        return recurrence.wanted(start, stop, self.reused, branches, self.prompt_end)


@dataclass(eq=False, slots=True)
class Reservation:
    """Pages set aside so that a sequence can reach offset `stop`."""

    stop: int
    pages: int = 0
    holders: int = 1


@dataclass(eq=False, slots=True)
class PagedRow:
    allocator: BlockAllocator
    tables: list[BlockTable]
    landmarks: Landmarks = Landmarks()  # noqa: RUF009
    checkpoints: tuple[Checkpoint, ...] = ()
    """Cached, and sorted by offset. Some may have been evicted."""
    reservation: Reservation | None = None
    device_errors: int = 0
    """How many the pool had seen when this sequence began."""

    def fork(self) -> "PagedRow":
        other = PagedRow(self.allocator, [table.fork() for table in self.tables], self.landmarks)
        other.device_errors = self.device_errors
        if self.checkpoints:
            other.keep_checkpoints(self.surviving_checkpoints())
        return other

    def referred(self) -> list[Blocks]:
        return [real(table.blocks) for table in self.tables]

    def cached(self) -> list[Blocks]:
        checkpoints = np.array([c.block for c in self.surviving_checkpoints()], np.int64)
        return [checkpoints, *(table.cached() for table in self.tables)]

    def surviving_checkpoints(self) -> list[Checkpoint]:
        blocks = self.allocator.untag(np.array([c.tag for c in self.checkpoints], np.int64))
        return [c for c, block in zip(self.checkpoints, blocks, strict=True) if block == c.block]

    def keep_checkpoints(self, checkpoints: list[Checkpoint]) -> None:
        before, self.checkpoints = self.surviving_checkpoints(), tuple(checkpoints)
        self.allocator.cache(np.array([c.block for c in checkpoints], np.int64))
        self.allocator.uncache(c.block for c in before)

    def go_to(self, offset: int) -> None:
        """After a step or a trim. Other tokens may follow, so nothing ahead stays valid."""
        if self.checkpoints and self.checkpoints[-1].offset > offset:
            self.keep_checkpoints([c for c in self.surviving_checkpoints() if c.offset <= offset])
        if offset < self.landmarks.reused:
            self.landmarks = Landmarks(guess=self.landmarks.guess)
        self.update_promise(offset)

    def pages_to_reach(self, offset: int, stop: int) -> int:
        return sum(c.retention.blocks_to_reach(offset, stop) * c.block_pages for c in self.tables)

    def update_promise(self, offset: int) -> None:
        if (reservation := self.reservation) is not None:
            pages = self.pages_to_reach(offset, reservation.stop)
            self.allocator.promised_pages += pages - reservation.pages
            reservation.pages = pages

    def reserve(self, offset: int, stop: int | None) -> None:
        """Replace this row's reservation with one that reaches `stop`, or with none."""
        new = None if stop is None else Reservation(stop, self.pages_to_reach(offset, stop))
        old, self.reservation = self.reservation, new
        if old is not None:
            old.holders -= 1
            self.allocator.promised_pages -= 0 if old.holders else old.pages
        if new is not None:
            self.allocator.promised_pages += new.pages

    def drop(self) -> None:
        for table in self.tables:
            table.hold_only(0, 0)
        self.reserve(0, None)
        self.go_to(0)
