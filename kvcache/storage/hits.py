"""The longest hit: how far a stored sequence can be reused, given what every layer needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..spec.retention import BLOCK_TOKENS, Retention, n_blocks
from .blocks import NONE
from .rows import Checkpoint
from .tree import Node, checkpoints_on

Reason = Literal["whole", "new", "differs", "evicted", "no checkpoint"]


@dataclass
class Stored:
    """What memory has of some tokens. The disk tier extends reach() and newest_checkpoint()."""

    retentions: Sequence[Retention]
    recurrent: bool
    text: bytes
    line: list[Node]
    n_matched: int
    """The tokens in common with a stored sequence, which may have lost rows that they need."""

    def source(self, kind: int, number: int) -> tuple[int, Node | None]:
        """The offset up to which memory has a block's tokens, and the node that has them."""
        first = number * BLOCK_TOKENS
        if first >= self.n_matched:
            return first, None
        if (node := self.line[number + 1]).blocks[kind] != NONE:
            return min(self.n_matched, first + BLOCK_TOKENS), node
        # A sequence that ends or parts within this block may still have its sliding rows.
        shared, other = self.line[number].closest(node.tokens, lambda n: n.blocks[kind] != NONE)
        return min(self.n_matched, first + shared), other

    def reach(self, kind: int, number: int) -> int:
        return self.source(kind, number)[0]

    def checkpoint(self, stop: int) -> tuple[Node, Checkpoint] | None:
        """The newest one in memory, up to this offset."""
        return next(checkpoints_on(self.line, self.text, min(stop, self.n_matched)), None)

    def newest_checkpoint(self, stop: int) -> int:
        return found[1].offset if (found := self.checkpoint(stop)) else 0

    def longest(self, offset: int) -> tuple[int, Reason | None]:
        """The last offset up to this one that a sequence can go on from, and why no later one."""
        reason: Reason | None = None
        while True:
            if self.recurrent and (newest := self.newest_checkpoint(offset)) < offset:
                offset, reason = newest, "no checkpoint"
            if (whole := self._before_gap(offset)) == offset:
                return offset, reason
            offset, reason = whole, "evicted"

    def _before_gap(self, offset: int) -> int:
        """`offset` if its windows are whole, and otherwise the next one that is worth trying."""
        for kind, retention in enumerate(self.retentions):
            kept, recent = retention.blocks_to_continue(offset)
            for number in (*kept, *recent) if retention.bounded else ():
                if (reach := self.reach(kind, number)) < min(offset, (number + 1) * BLOCK_TOKENS):
                    return reach
        return offset

    def window(self, kind: int, offset: int) -> tuple[range, range]:
        """The kept and the recent blocks at `offset`, with what there is of the rollback slack."""
        retention = self.retentions[kind]
        kept, recent = retention.blocks_to_continue(offset)
        first, oldest = recent.start, max(retention.oldest_held(offset) // BLOCK_TOKENS, kept.stop)
        while first > oldest and self.reach(kind, first - 1) == first * BLOCK_TOKENS:
            first -= 1
        return kept, range(first, n_blocks(offset))

    def blocks(self, kind: int, numbers: range) -> list[int]:
        """With NONE for those that memory lacks."""
        found = [node.blocks[kind] for node in self.line[numbers.start + 1 : numbers.stop + 1]]
        if len(found) == len(numbers) and NONE not in found:
            return found
        nodes = [self.source(kind, number)[1] for number in numbers]
        return [node.blocks[kind] if node else NONE for node in nodes]


class Hit:
    """What a sequence starts with. `reason` says why no more tokens match."""

    def __init__(self, stored: Stored, reason: Reason) -> None:
        self.line, self.n_matched = stored.line, stored.n_matched
        self.differs = reason == "differs"
        """Whether a stored sequence goes on otherwise after the matched tokens."""
        self.n_tokens, shortfall = stored.longest(stored.n_matched)
        self.reason = shortfall or reason
        found = stored.checkpoint(self.n_tokens) if stored.recurrent else None
        self.checkpoint = found[1] if found else None
        self.blocks: list[list[int]] = []
        """Per kind, what the sequence refers to: the kept blocks, then those from `oldest` on."""
        self.oldest: list[int] = []
        for kind, retention in enumerate(stored.retentions):
            kept, recent = stored.window(kind, self.n_tokens)
            first = recent.start * BLOCK_TOKENS if recent.start > kept.stop else 0
            self.blocks.append(stored.blocks(kind, kept) + stored.blocks(kind, recent))
            self.oldest.append(max(retention.oldest_held(self.n_tokens), first))
