"""What released sequences have yet to write, and when. Callers hold the pool's lock.

A sequence owes the disk what a hit needs at its end and at its landmarks, which the pool's
eviction goes by too. A prompt's whole spans of global rows never change, so they are due at once,
and so is all of a shared start. The rest is soon outdated by the next turn, so it
waits until the conversation has been idle, or is about to be evicted, or the pool is flushed.

Nothing here holds a block. So each is known by its tag, and checked at the moment it is copied.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter

from ..spec import recurrence
from ..spec.retention import BLOCK_TOKENS, n_blocks
from ..storage import eviction
from ..storage.block_pool import BlockPool
from ..storage.hits import Stored
from ..storage.priority import Priority
from ..storage.rows import Checkpoint, Ending, Landmarks
from ..storage.tree import Node, checkpoints_on, tail
from . import copies
from .copies import Copy
from .file_format import SPAN, STATE, BlockHashes
from .index import Role

IDLE_SECONDS = 30.0
FILE_BYTES = 2**25
"""The most rows in one file, unless a single block has more."""
RESCUE_BYTES = 2 * FILE_BYTES
"""The most rows that wait outside the pool after their eviction. One checkpoint may wait too."""


@dataclass(eq=False, slots=True)
class Write:
    """One file: the rows from `first` up to `stop`, or the checkpoint where both are equal."""

    kind: int
    first: int
    stop: int
    role: Role
    urgent: bool
    blocks: list[tuple[Node, int]]
    """Each one's node and tag."""
    checkpoint: Checkpoint | None = None
    copy: Copy | None = None


class Released:
    def __init__(
        self, hashes: BlockHashes, stored: Stored, planned: list[Write], device_errors: int
    ) -> None:
        self.key, self.hashes, self.device_errors = stored.line[0].key, hashes, device_errors
        self.stored, self.planned = stored, planned
        """Both as they were at the release, with the files that the disk had already."""
        self.owed = dict.fromkeys(planned)
        self.write_of = {tag: write for write in planned for _, tag in write.blocks}
        ending = stored.line[-1].ending
        self.ending = ending if ending and ending.offset == stored.n_matched else None
        self.landmarks = Landmarks()
        self.at, self.delay, self.hurried = time.monotonic(), IDLE_SECONDS, False
        self.used: float | None = None
        """Its time in the index, once the writer has compared it with the disk."""
        self.spare = False
        """Whether it is written only if there is room to spare."""

    def is_continued_by(self, later: Stored) -> bool:
        own, end = self.stored, self.stored.n_matched
        depth = end // BLOCK_TOKENS
        in_line = end <= later.n_matched and later.line[depth] is own.line[depth]
        return in_line and tail(later.text, end) == tail(own.text, end)


class Backlog:
    def __init__(self, pool: BlockPool) -> None:
        self._pool, self._layout = pool, pool.arenas.layout
        self.released: list[Released] = []
        self._rescued: dict[Write, Released] = {}
        self.n_lost = 0
        """How often something that was owed has been given up."""

    def add(self, hashes: BlockHashes, stored: Stored, landmarks: Landmarks) -> None:
        """A sequence that has just entered the prefix index. It stands in for its last turn."""
        index, end = self._pool.index, stored.n_matched
        margin = recurrence.PROMPT_MARGIN * index.recurrent
        likely = [end, landmarks.n_exact(end), *eviction.foreseen(index, landmarks, margin)]
        roles = dict.fromkeys(likely, Role.NEEDED) | dict.fromkeys(landmarks.common, Role.BRANCH)
        settled = min(landmarks.prompt_end or end, end) // SPAN * SPAN
        earlier = [
            old
            for old in self.released
            if old.is_continued_by(stored) or (old.ending and old.ending is landmarks.follows)
        ]
        new = self._add(hashes, stored, self._plan(stored, roles, settled))
        new.landmarks, new.hurried = landmarks, any(old.hurried for old in earlier)
        new.delay *= end not in landmarks.common
        # What was rescued is no longer in the pool, where the new sequence would look for it.
        self.drop({old for old in earlier if old.key == new.key}.difference(self._rescued.values()))

    def add_prompt(self, of: Released) -> None:
        """A search for a prompt alone may find other files than one for its whole sequence."""
        hashes = of.hashes.up_to(of.landmarks.prompt_end - 1)
        stored = self._pool.index.stored(of.key, hashes.text)
        new = self._add(hashes, stored, self._plan(stored, {hashes.n_tokens: Role.NEEDED}, 0))
        new.delay, new.hurried = 0, of.hurried

    def add_spare(self, hashes: BlockHashes, stored: Stored) -> None:
        """All that memory has along these tokens, whatever it is good for."""
        roles = dict.fromkeys(range(n_blocks(stored.n_matched)), Role.SPARE)
        rows = [
            w for kind in range(len(stored.retentions)) for w in self._rows(stored, kind, roles)
        ]
        found = checkpoints_on(stored.line, stored.text, stored.n_matched)
        new = self._add(hashes, stored, rows + [_state(*pair, Role.SPARE) for pair in found])
        new.hurried = new.spare = True

    def _add(self, hashes: BlockHashes, stored: Stored, planned: list[Write]) -> Released:
        self.released.append(
            new := Released(hashes, stored, planned, self._pool.arenas.errors.count)
        )
        return new

    def _plan(self, stored: Stored, wanted: dict[int, Role], settled: int) -> list[Write]:
        """What memory would give the prompts that go on from these offsets."""
        ranked = sorted(wanted.items(), key=lambda pair: pair[1])
        hits = [(stored.longest(n)[0], role) for n, role in ranked if 0 < n <= stored.n_matched]
        planned: list[Write] = []
        for kind, retention in enumerate(stored.retentions):
            roles: dict[int, Role] = {}
            for offset, role in hits if retention.bounded else [(stored.n_matched, Role.NEEDED)]:
                kept, recent = stored.window(kind, offset)
                roles |= dict.fromkeys([*kept, *recent], role)
            planned += self._rows(stored, kind, roles, 0 if retention.bounded else settled)
        for offset, role in dict(hits).items() if stored.recurrent else ():
            if found := stored.checkpoint(offset):
                planned.append(_state(*found, role))
        return planned

    def _rows(
        self, stored: Stored, kind: int, roles: dict[int, Role], settled: int = 0
    ) -> list[Write]:
        """Files for those of the numbered blocks that memory has."""
        most, size, writes = SPAN, copies.token_bytes(self._layout, kind), list[Write]()
        while most > BLOCK_TOKENS and most * size > FILE_BYTES:
            most //= 2
        for number, role in sorted(roles.items()):
            first, (reach, node) = number * BLOCK_TOKENS, stored.source(kind, number)
            if node is None:
                continue
            if not (
                first % most and writes and (writes[-1].stop, writes[-1].role) == (first, role)
            ):
                writes.append(Write(kind, first, first, role, first < settled, []))
            writes[-1].blocks.append((node, self._pool.blocks.tag(node.blocks[kind])))
            writes[-1].stop = reach
        return writes

    def n_bytes(self, write: Write) -> int:
        if write.checkpoint:
            return copies.state_bytes(write.checkpoint.arrays)
        return (write.stop - write.first) * copies.token_bytes(self._layout, write.kind)

    def _going_on(self) -> set[Ending | None]:
        """The endings of the conversations whose next turn is running."""
        rows = (row for key, rows in self._pool.stores.items() if key() for row in rows)
        return {row.landmarks.follows for row in rows} - {None}

    def next_work(self) -> tuple[Released, Write | None] | None:
        """With None for a sequence to compare with the disk. Copies go first: they take memory."""
        for write, released in self._rescued.items():
            return released, None if released.used is None else write
        for released in self.released:
            if released.used is None or not released.owed:
                return released, None
        now, going_on = time.monotonic(), self._going_on()
        for released in chain(filter(attrgetter("hurried"), self.released), self.released):
            idle = now >= released.at + released.delay and released.ending not in going_on
            for write in released.owed:
                if write.urgent or idle or released.hurried:
                    return released, write
        return None

    def keep_only(self, released: Released, writes: Iterable[Write]) -> None:
        released.owed = dict.fromkeys(writes)
        self._rescued = {w: r for w, r in self._rescued.items() if w in r.owed}

    def drop(self, some: Iterable[Released], lost: bool = False) -> None:
        some = set(some).intersection(self.released)
        self.n_lost += lost * sum(bool(released.owed) for released in some)
        self.released = [released for released in self.released if released not in some]
        self._rescued = {w: r for w, r in self._rescued.items() if r not in some}

    def _needing(self, blocks: set[int]) -> Iterator[tuple[Released, Write]]:
        """The files that would be lost with these blocks, though a next turn needs them."""
        priority, saved = self._pool.blocks.priority, self._pool.index.saved
        tag = self._pool.blocks.tag
        needed = {tag(b) for b in blocks if priority.item(b) >= Priority.NEEDED and b not in saved}
        for released in self.released if needed else ():
            for write in {released.write_of[b] for b in released.write_of.keys() & needed}:
                if write in released.owed and not write.copy:
                    yield released, write

    def hurry(self, blocks: set[int], going_on: Ending | None = None) -> list[Released]:
        """The sequences that would lose something with these blocks."""
        found = {released: None for released, _ in self._needing(blocks)}
        spared = self._going_on().union(filter(None, [going_on])) if found else ()
        hurried = [released for released in found if released.ending not in spared]
        for released in hurried:
            released.hurried = True
        return hurried

    def can_rescue(self, writes: Iterable[Write]) -> bool:
        """Whether there is room for copies of these, beside those that there are."""
        waiting = {*writes, *self._rescued}
        state = max((self.n_bytes(write) for write in waiting if write.checkpoint), default=0)
        return sum(map(self.n_bytes, waiting)) - state <= RESCUE_BYTES

    def rescue(self, block: int) -> bool:
        """Copy out what is about to be evicted, if it fits. Returns whether anything needed it."""
        hurried = self.hurry({block})
        for released in hurried:
            write = released.write_of[self._pool.blocks.tag(block)]
            if not self.can_rescue([write]):
                self.n_lost += 1
            elif copy := self.copy(released, write):
                self._pool.arenas.errors.confirm()  # The writer cannot wait for this thread.
                write.copy, self._rescued[write] = copy, released
        return bool(hurried)

    def copy(self, released: Released, write: Write) -> Copy | None:
        """As much of a file's start as the pool still has, which the write is cut down to."""
        index, arenas = self._pool.index, self._pool.arenas
        if state := write.checkpoint:
            held = index.holds(*write.blocks[0])
            return copies.state_out(arenas, state.block, state.arrays) if held else None
        if not all(index.holds(*pair) for pair in write.blocks):
            # A longer sequence may have replaced the last node.
            numbers = range(write.first // BLOCK_TOKENS, n_blocks(write.stop))
            stored = index.stored(released.key, released.hashes.up_to(write.stop).text)
            left = self._rows(stored, write.kind, dict.fromkeys(numbers, write.role))
            if not left or left[0].first != write.first:
                return None
            write.blocks, write.stop = left[0].blocks, left[0].stop
        blocks = [self._pool.blocks.tagged(tag) for _, tag in write.blocks]
        return copies.rows_out(arenas, write.kind, blocks, write.stop - write.first)


def _state(node: Node, checkpoint: Checkpoint, role: Role) -> Write:
    offset = checkpoint.offset
    return Write(STATE, offset, offset, role, False, [(node, checkpoint.tag)], checkpoint)
