"""The prefix index: which stored tokens can be reused, and what an eviction takes with it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ..spec.retention import BLOCK_TOKENS, Retention, n_blocks
from .blocks import NONE, BlockAllocator, Blocks
from .priority import Priority
from .rows import Checkpoint
from .tree import BLOCK_BYTES, WIDTH, Ending, Key, Node, checkpoints_on, tail, walk

_EVICTED_STARTS = 4096  # so many are remembered, only to tell an eviction from a new prompt

Reason = Literal["whole", "new", "differs", "evicted", "no checkpoint"]


@dataclass
class Hit:
    n_tokens: int
    n_matched: int
    """The tokens in common with a stored sequence, which may have lost rows that they need."""
    reason: Reason
    line: list[Node]
    differs: bool
    """Whether a stored sequence goes on otherwise after those."""
    checkpoint: Checkpoint | None = None
    blocks: list[list[int]] = field(default_factory=list)
    """Per kind, what the sequence refers to: the kept blocks, then those from `oldest` on."""
    oldest: list[int] = field(default_factory=list)


class PrefixIndex:
    def __init__(
        self, allocator: BlockAllocator, retentions: Sequence[Retention], recurrent: bool
    ) -> None:
        self.allocator, self.retentions, self.recurrent = allocator, retentions, recurrent
        self.rewrites = False
        """Whether some prompt has rewritten a reply, as those of reasoning models do each turn."""
        self.endings: dict[tuple[Key, bytes], Ending] = {}
        """The last of each recent conversation, by its tree and the end of its first prompt."""
        self._roots: dict[Key, Node] = {}
        self._holders: dict[int, list[Node]] = {}
        self._evicted_starts: dict[tuple[Key, bytes], None] = {}
        allocator.on_evict = self._evict

    def line(self, key: Key, text: bytes) -> tuple[list[Node], int]:
        return walk(self._roots.get(key) or Node(b"", [], None, key), text)

    def holds(self, node: Node, block: int) -> bool:
        """Whether a node that was found earlier is still in a tree, with this block."""
        return node in self._holders.get(block, ())

    def find(self, text: bytes, key: Key) -> Hit:
        """The longest prefix of these tokens for which every layer has what it needs."""
        line, matched = self.line(key, text)
        reason = self._why_no_more(line, matched, text)
        hit = Hit(matched, matched, reason, line, reason == "differs")
        while True:
            if self.recurrent:
                found = next(checkpoints_on(line, text, hit.n_tokens), None)
                hit.checkpoint = found[1] if found else None
                if (offset := found[1].offset if found else 0) < hit.n_tokens:
                    hit.n_tokens, hit.reason = offset, "no checkpoint"
            if (gap := self._last_gap(line, hit.n_tokens)) is None:
                break
            hit.n_tokens, hit.reason = gap * BLOCK_TOKENS, "evicted"

        path, end = line[1:], n_blocks(hit.n_tokens)
        for kind, retention in enumerate(self.retentions):
            # The rollback slack behind the window is welcome, but not needed.
            kept, needed = retention.blocks_to_continue(hit.n_tokens)
            oldest = retention.oldest_held(hit.n_tokens)
            for number in range(max(oldest // BLOCK_TOKENS, kept.stop), needed.start):
                if path[number].blocks[kind] == NONE:
                    oldest = (number + 1) * BLOCK_TOKENS
            nodes = path[: kept.stop] + path[max(kept.stop, oldest // BLOCK_TOKENS) : end]
            hit.blocks.append([node.blocks[kind] for node in nodes])
            hit.oldest.append(oldest)
        return hit

    def _why_no_more(self, line: list[Node], matched: int, text: bytes) -> Reason:
        if matched * WIDTH == len(text):
            return "whole"
        depth, n_in_block = divmod(matched, BLOCK_TOKENS)
        parent, wanted = line[depth], text[depth * BLOCK_BYTES : (depth + 1) * BLOCK_BYTES]
        if depth == 0 and (parent.key, wanted) in self._evicted_starts:
            return "evicted"
        if len(parent.evicted) > n_in_block * WIDTH and wanted.startswith(parent.evicted):
            return "evicted"
        goes_on = len(line[-1].tokens) > n_in_block * WIDTH if n_in_block else parent.children
        return "differs" if goes_on else "new"

    def _last_gap(self, line: list[Node], n_tokens: int) -> int | None:
        """A block that a sliding layer would need at this offset, and has lost."""
        for kind, retention in enumerate(self.retentions):
            if retention.bounded:
                kept, recent = retention.blocks_to_continue(n_tokens)
                for number in (*kept, *reversed(recent)):
                    if line[number + 1].blocks[kind] == NONE:
                        return number
        return None

    def add(
        self,
        text: bytes,
        key: Key,
        blocks: Sequence[Sequence[int]],
        checkpoints: Sequence[Checkpoint],
    ) -> list[Node]:
        """Cache a sequence's blocks, given per kind, where the index has none. Returns its line."""
        line = [self._roots.setdefault(key, Node(b"", [], None, key))]
        for number, own in enumerate(zip(*blocks, strict=True)):
            tokens = text[number * BLOCK_BYTES : (number + 1) * BLOCK_BYTES]
            line.append(self._child(line[-1], tokens, own))
        for checkpoint in checkpoints:
            node, end = line[checkpoint.offset // BLOCK_TOKENS], tail(text, checkpoint.offset)
            if end not in node.checkpoints:
                node.checkpoints[end] = checkpoint
                self._hold(node, checkpoint.block)
        self._prune(line[-1])
        return line

    def _hold(self, node: Node, block: int) -> None:
        self._holders.setdefault(block, []).append(node)
        self.allocator.cache(block)

    def _child(self, parent: Node, tokens: bytes, blocks: Sequence[int]) -> Node:
        place = parent.place_of(tokens)
        node = parent.children[place] if place < len(parent.children) else None
        if node is not None and node.tokens.startswith(tokens) and NONE not in node.blocks:
            return node
        if node is None or node.tokens != tokens:
            node, had = Node(tokens, list(blocks), parent, parent.key), [NONE] * len(blocks)
            parent.children.insert(place, node)
        else:
            had = node.blocks
            node.blocks = [
                new if old == NONE else old for old, new in zip(had, blocks, strict=True)
            ]
        for old, new in zip(had, node.blocks, strict=True):
            if old != new:
                self._hold(node, new)
        before = parent.children[place - 1] if place else None
        if before and tokens.startswith(before.tokens):  # A part-filled block that this continues.
            node.ending = node.ending or before.ending
            if NONE in node.blocks:  # It has sliding rows that this one lacks.
                self.supersede(before, Priority.MIDDLE)
            else:
                self._remove(before)
        return node

    def supersede(self, node: Node, priority: Priority) -> None:
        node.superseded = True
        for block in node.held():
            self.allocator.rate(block, priority)

    def _evict(self, block: int) -> None:
        while self._holders.get(block):
            node = self._holders[block][-1]
            if block in node.blocks and not self.retentions[node.blocks.index(block)].bounded:
                # Without one global block, nothing after it can be used.
                self._remove(node, evicted=True)
                self._prune(node.parent, evicted=True)
            else:
                self.forget(node, block)
                self._prune(node, evicted=True)

    def forget(self, node: Node, block: int) -> None:
        """Take a sliding layer's block, or a checkpoint, from a node."""
        node.blocks = [NONE if own == block else own for own in node.blocks]
        node.checkpoints = {end: c for end, c in node.checkpoints.items() if c.block != block}
        self._let_go(node, block)

    def _let_go(self, node: Node, block: int) -> None:
        self._holders[block].remove(node)
        if not self._holders[block]:
            del self._holders[block]
        self.allocator.uncache([block])

    def _remove(self, top: Node, evicted: bool = False) -> None:
        if (parent := top.parent) is None:
            del self._roots[top.key]
        else:
            del parent.children[parent.place_of(top.tokens)]
            if evicted:
                parent.evicted = top.tokens
            if evicted and parent.parent is None:
                self._evicted_starts[top.key, top.tokens] = None
                if len(self._evicted_starts) > _EVICTED_STARTS:
                    del self._evicted_starts[next(iter(self._evicted_starts))]
        for node in top.subtree():
            for block in node.held():
                self._let_go(node, block)
            node.children, node.blocks, node.checkpoints = [], [NONE] * len(node.blocks), {}

    def _prune(self, node: Node | None, evicted: bool = False) -> None:
        while node is not None and not node.children and all(b == NONE for b in node.blocks):
            self._remove(node, evicted)
            node = node.parent

    def clear(self, namespaces: list[Hashable] | None) -> None:
        for key, words in list(self.endings):
            if namespaces is None or key[1] in namespaces:
                del self.endings[key, words]
        for key, root in list(self._roots.items()):
            if namespaces is None or key[1] in namespaces:
                self._remove(root)

    def checkpoint_blocks(self) -> list[int]:
        if not self.recurrent:
            return []
        return [block for block, nodes in self._holders.items() if block not in nodes[0].blocks]

    def recount(self) -> Blocks:
        """The blocks that the trees cache, once for each node."""
        self._holders = {}
        for root in self._roots.values():
            for node in root.subtree():
                for block in node.held():
                    self._holders.setdefault(block, []).append(node)
        return np.array([block for block, nodes in self._holders.items() for _ in nodes], np.int64)
