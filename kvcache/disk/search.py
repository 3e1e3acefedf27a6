"""What memory and disk have of a sequence together. storage/hits.py has the rule for a hit."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..spec.retention import BLOCK_TOKENS, n_blocks
from ..storage.hits import Reason, Stored
from ..storage.reports import Lookup
from ..storage.tree import WIDTH
from .file_format import STATE
from .index import Entry


class Found(NamedTuple):
    n_tokens: int
    n_matched: int
    reason: Reason
    differs: bool
    """Whether a sequence on disk goes on otherwise after `n_matched`."""

    def added_to(self, own: Lookup) -> Lookup:
        """`own` is what memory alone gives."""
        if self.n_tokens <= own.n_reused and self.n_matched <= own.n_matched:
            return own
        same_end = self.n_tokens == self.n_matched == own.n_matched and own.reason == "differs"
        return own._replace(
            n_reused=self.n_tokens,
            n_matched=self.n_matched,
            reason="differs" if same_end else self.reason,
            n_from_disk=max(self.n_tokens - own.n_reused, 0),
        )


class Files:
    """The files that have something for a sequence."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = sorted(entries, key=lambda entry: -entry.serial)
        self.checkpoints = {
            e.stop: e for e in self.entries if e.kind == STATE and e.shared == e.stop
        }
        self._best: dict[tuple[int, int], tuple[int, Entry]] = {}
        for entry in reversed(self.entries):
            for number in range(n_blocks(entry.first), n_blocks(entry.shared)):
                reach = min(entry.shared, (number + 1) * BLOCK_TOKENS)
                if reach >= self._best.get((entry.kind, number), (0,))[0]:
                    self._best[entry.kind, number] = reach, entry

    def best(self, kind: int, number: int) -> tuple[int, Entry | None]:
        """The offset up to which the disk has a block's tokens, and the newest file that has."""
        return self._best.get((kind, number)) or (number * BLOCK_TOKENS, None)


class Survey(Stored):
    def __init__(self, memory: Stored, files: Files) -> None:
        super().__init__(**vars(memory))
        self.files = files

    def reach(self, kind: int, number: int) -> int:
        return max(super().reach(kind, number), self.files.best(kind, number)[0])

    def newest_checkpoint(self, stop: int) -> int:
        return max(
            [super().newest_checkpoint(stop), *(n for n in self.files.checkpoints if n <= stop)]
        )

    def found(self) -> Found:
        matched = n_tokens = len(self.text) // WIDTH
        unbounded = [kind for kind, r in enumerate(self.retentions) if not r.bounded]
        for kind in unbounded:
            number = self.n_matched // BLOCK_TOKENS
            while (reach := self.reach(kind, number)) == (number + 1) * BLOCK_TOKENS:
                number += 1
            matched = min(matched, reach)
        offset, reason = self.longest(matched)
        matched = matched if unbounded else max(offset, self.n_matched)
        parted = any(e.shared == matched < min(e.stop, n_tokens) for e in self.files.entries)
        if reason is None or offset == matched:
            reason = "whole" if matched == n_tokens else "differs" if parted else "new"
        return Found(offset, matched, reason, parted)

    def reads(self, offset: int) -> dict[Entry, list[int]]:
        """The files to read for a hit that found() gave, in order, each with the blocks to take."""
        reads: dict[Entry, list[int]] = defaultdict(list)
        for kind in range(len(self.retentions)):
            for number in (n for numbers in self.window(kind, offset) for n in numbers):
                if self.source(kind, number)[0] < min(offset, (number + 1) * BLOCK_TOKENS):
                    entry = self.files.best(kind, number)[1]
                    assert entry is not None
                    reads[entry].append(number)
        reads = dict(sorted(reads.items(), key=lambda read: read[1][0]))
        if self.recurrent and super().newest_checkpoint(offset) < offset:
            reads[self.files.checkpoints[offset]] = []
        return reads
