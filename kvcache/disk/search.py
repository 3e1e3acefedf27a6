"""The longest prefix for which memory and disk together have what every layer needs."""

from collections.abc import Sequence
from typing import NamedTuple

from ..spec.retention import BLOCK_TOKENS, Retention, n_blocks
from ..storage.block_pool import BlockPool
from ..storage.blocks import NONE
from ..storage.prefixes import Reason
from ..storage.reports import Lookup
from ..storage.rows import Checkpoint
from ..storage.tree import Key, checkpoints_on
from .file_format import SPAN, STATE, BlockHashes
from .index import Entry, Index


class Held(NamedTuple):
    """What memory has of a sequence."""

    n_matched: int
    blocks: Sequence[Sequence[int]]
    """By number, then by kind."""
    checkpoints: Sequence[Checkpoint] = ()
    """The newest first."""

    @classmethod
    def in_pool(cls, pool: BlockPool, key: Key, text: bytes) -> "Held":
        line, matched = pool.index.line(key, text)
        found = checkpoints_on(line, text, matched) if pool.index.recurrent else ()
        return cls(matched, [node.blocks for node in line[1:]], [c for _, c in found])

    def reach(self, kind: int, number: int) -> int:
        """The offset up to which a block has its tokens."""
        if number < len(self.blocks) and self.blocks[number][kind] != NONE:
            return min(self.n_matched, (number + 1) * BLOCK_TOKENS)
        return number * BLOCK_TOKENS


class Found(NamedTuple):
    n_tokens: int
    n_matched: int
    reason: Reason
    differs: bool
    """Whether a sequence on disk goes on otherwise after `n_matched`."""

    def added_to(self, own: Lookup) -> Lookup:
        """`own` is what memory alone gives."""
        return own._replace(
            n_reused=max(self.n_tokens, own.n_reused),
            n_matched=max(self.n_matched, own.n_matched),
            reason=self.reason,
            n_from_disk=max(self.n_tokens - own.n_reused, 0),
        )


class FileRead(NamedTuple):
    kind: int
    span: int
    entry: Entry
    numbers: list[int]
    """The blocks to take from it."""


class Survey:
    """What the index has for one sequence. Without `index` it knows only what it asked before."""

    def __init__(
        self, hashes: BlockHashes, retentions: Sequence[Retention], recurrent: bool
    ) -> None:
        self.hashes, self._retentions, self._recurrent = hashes, retentions, recurrent
        self.index: Index | None = None
        self.unusable: set[str] = set()
        self._entries: dict[tuple[int, int], list[Entry]] = {}
        self._partings: set[int] = set()

    def entries(self, kind: int, span: int) -> list[Entry]:
        """Those that have something for this sequence."""
        if (kind, span) not in self._entries:
            if self.index is None:
                return []
            found = self.index.entries(self.hashes.parent(span), kind, self.hashes.tokens(span))
            self._partings |= {span * SPAN + e.shared for e in found if e.shared < e.stop}
            useful = [e for e in found if e.shared > e.first or e.shared == e.stop]
            self._entries[kind, span] = sorted(useful, key=lambda e: (-e.shared, e.first))
        return [entry for entry in self._entries[kind, span] if entry.name not in self.unusable]

    def best(self, kind: int, number: int) -> tuple[int, Entry | None]:
        """The file that has most of a block, and the offset up to which it has."""
        span, first = divmod(number * BLOCK_TOKENS, SPAN)
        for entry in self.entries(kind, span):
            if entry.first <= first < entry.shared:
                return span * SPAN + min(entry.shared, first + BLOCK_TOKENS), entry
        return number * BLOCK_TOKENS, None

    def checkpoint(self, stop: int, above: int) -> tuple[int, Entry | None]:
        """The newest one in (above, stop]."""
        for span in range((stop - 1) // SPAN, above // SPAN - 1, -1):
            for entry in self.entries(STATE, span):
                if above < (offset := span * SPAN + entry.stop) <= stop:
                    return offset, entry
        return 0, None

    def _reach(self, held: Held, kind: int, number: int, stop: int) -> int:
        """Up to `stop` at most. Asks the index only for what memory lacks."""
        stop = min(stop, (number + 1) * BLOCK_TOKENS)
        if (reach := held.reach(kind, number)) < stop:
            reach = max(reach, self.best(kind, number)[0])
        return min(reach, stop)

    def _global_reach(self, held: Held) -> int | None:
        stop, kinds = self.hashes.n_tokens, self._kinds(bounded=False)
        for kind in kinds:
            number = held.n_matched // BLOCK_TOKENS
            while (reach := self._reach(held, kind, number, stop)) == (number + 1) * BLOCK_TOKENS:
                number += 1
            stop = min(stop, reach)
        return stop if kinds else None

    def _kinds(self, bounded: bool) -> list[int]:
        return [kind for kind, r in enumerate(self._retentions) if r.bounded == bounded]

    def _before_gap(self, held: Held, offset: int) -> int:
        """`offset` if its windows are whole, and otherwise the next one that is worth trying."""
        for kind in self._kinds(bounded=True):
            kept, recent = self._retentions[kind].blocks_to_continue(offset)
            for number in (*kept, *recent):
                reach = self._reach(held, kind, number, offset)
                if reach < min(offset, (number + 1) * BLOCK_TOKENS):
                    return reach
        return offset

    def longest(self, held: Held, at_least: int = 0) -> Found:
        """Its `n_tokens` means nothing unless it is above `at_least`."""
        matched = self._global_reach(held)
        offset = self.hashes.n_tokens if matched is None else matched
        reason: Reason | None = None
        while offset > at_least:
            if self._recurrent:
                own = next((c.offset for c in held.checkpoints if c.offset <= offset), 0)
                newest = max(own, self.checkpoint(offset, max(own, at_least))[0])
                if newest < offset:
                    offset, reason = newest, "no checkpoint"
            if (whole := self._before_gap(held, offset)) == offset:
                break
            offset, reason = whole, "evicted"
        matched = max(offset, held.n_matched) if matched is None else matched
        parted = matched in self._partings and matched < self.hashes.n_tokens
        if reason is None or offset == matched:
            reason = "whole" if matched == self.hashes.n_tokens else "differs" if parted else "new"
        return Found(offset, matched, reason, parted)

    def numbers(self, held: Held, kind: int, offset: int) -> list[int]:
        """The blocks for a sequence at `offset`: those it needs, and what there is of the slack."""
        retention = self._retentions[kind]
        kept, recent = retention.blocks_to_continue(offset)
        first, oldest = recent.start, max(retention.oldest_held(offset) // BLOCK_TOKENS, kept.stop)
        while first > oldest and self._reach(held, kind, first - 1, offset) == first * BLOCK_TOKENS:
            first -= 1
        return [*kept, *range(first, n_blocks(offset))]

    def reads(self, held: Held, offset: int) -> list[FileRead]:
        """What to read to reach an offset that longest() gave, from the sequence's start on."""
        reads: dict[str, FileRead] = {}
        for kind in range(len(self._retentions)):
            for number in self.numbers(held, kind, offset):
                if held.reach(kind, number) < min(offset, (number + 1) * BLOCK_TOKENS):
                    entry, span = self.best(kind, number)[1], number * BLOCK_TOKENS // SPAN
                    assert entry is not None
                    reads.setdefault(entry.name, FileRead(kind, span, entry, [])).numbers.append(
                        number
                    )
        ordered = sorted(reads.values(), key=lambda read: read.numbers[0])
        if self._recurrent and all(c.offset != offset for c in held.checkpoints):
            entry = self.checkpoint(offset, offset - 1)[1]
            assert entry is not None
            ordered.append(FileRead(STATE, (offset - 1) // SPAN, entry, []))
        return ordered
