"""The prefix index: which stored tokens can be reused, and what an eviction takes with it."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ..spec.retention import BLOCK_TOKENS, Retention
from .blocks import NONE, BlockAllocator, Blocks
from .hits import Hit, Reason, Stored
from .priority import Priority
from .rows import Checkpoint, Ending
from .tree import BLOCK_BYTES, WIDTH, Key, Node, tail, walk

_EVICTED_STARTS = 4096  # so many are remembered, only to tell an eviction from a new prompt


class PrefixIndex:
    def __init__(
        self, allocator: BlockAllocator, retentions: Sequence[Retention], recurrent: bool
    ) -> None:
        self.allocator, self.retentions, self.recurrent = allocator, retentions, recurrent
        self.rewrites = False
        """Whether some prompt has rewritten a reply, as those of reasoning models do each turn."""
        self.endings: dict[tuple[Key, bytes], Ending] = {}
        """The last of each recent conversation, by its tree and the end of its first prompt."""
        self.saved: dict[int, int] = {}
        """For each block that is on disk too, the serial number of the first file that had it."""
        self.before_evict: Callable[[int], object] = lambda block: None
        """May launch copies of any blocks, and changes no counts."""
        self._roots: dict[Key, Node] = {}
        self._holders: dict[int, list[Node]] = {}
        self._evicted_starts: dict[tuple[Key, bytes], None] = {}
        allocator.on_evict = self._evict

    def stored(self, key: Key, text: bytes) -> Stored:
        root = self._roots.get(key) or Node(b"", [], None, key)
        return Stored(self.retentions, self.recurrent, text, *walk(root, text))

    def holds(self, node: Node, tag: int) -> bool:
        """Whether a node that was found earlier is still in a tree, with the block that it had.

        A number alone would not tell: it may have come back to the node as another kind of block.
        """
        return node in self._holders.get(self.allocator.tagged(tag), ())

    def has_checked(self, block: int) -> bool:
        """Whether all of a block is in a tree, and so is known to be finite."""
        if not (nodes := self._holders.get(block)):
            return False
        return len(nodes[0].tokens) == BLOCK_BYTES or block not in nodes[0].blocks

    def unsaved(self) -> list[int]:
        """The blocks that only memory has, by priority and then with the newest last."""
        blocks = (block for block in self._holders if block not in self.saved)
        return sorted(blocks, key=self.allocator.priority.item)

    def sequence_to(self, block: int) -> tuple[Key, bytes] | None:
        """The tokens up to the end of a block or a checkpoint, if it is still in a tree."""
        if not (nodes := self._holders.get(block)):
            return None
        parts = [end for end, c in nodes[0].checkpoints.items() if c.block == block]
        node: Node | None = nodes[0]
        while node is not None:
            parts.append(node.tokens)
            node = node.parent
        return nodes[0].key, b"".join(reversed(parts))

    def find(self, key: Key, text: bytes) -> Hit:
        stored = self.stored(key, text)
        return Hit(stored, self._why_no_more(stored.line, stored.n_matched, text))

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

    def add(
        self,
        key: Key,
        text: bytes,
        blocks: Sequence[Sequence[int]],
        checkpoints: Sequence[Checkpoint],
        n_exact: int = 0,
        guess: bool = False,
    ) -> list[Node]:
        """Cache a sequence's blocks, given per kind, where the index has none. Returns its line.

        Two computations of the same tokens round differently. So those for the first `n_exact`
        tokens replace what the index has.
        """
        line = [self._roots.setdefault(key, Node(b"", [], None, key))]
        for number, own in enumerate(zip(*blocks, strict=True)):
            tokens = text[number * BLOCK_BYTES : (number + 1) * BLOCK_BYTES]
            exact = number * BLOCK_TOKENS < n_exact
            line.append(self._child(line[-1], tokens, list(own), exact, guess))
        for checkpoint in checkpoints:
            node, end = line[checkpoint.offset // BLOCK_TOKENS], tail(text, checkpoint.offset)
            old = node.checkpoints.get(end)
            if old is None or checkpoint.offset <= n_exact:
                node.checkpoints[end] = checkpoint
                self._swap(node, old.block if old else NONE, checkpoint.block)
        self._prune(line[-1])
        return line

    def _swap(self, node: Node, old: int, new: int) -> None:
        if old != new:
            self._holders.setdefault(new, []).append(node)
            self.allocator.cache(new)
            if old != NONE:
                self._let_go(node, old)

    def _child(
        self, parent: Node, tokens: bytes, blocks: list[int], exact: bool, guess: bool
    ) -> Node:
        place = parent.place_of(tokens)
        node = parent.children[place] if place < len(parent.children) else None
        longer = node is not None and node.tokens.startswith(tokens) and NONE not in node.blocks
        if node is None or not (node.tokens == tokens or (longer and not exact)):
            node = Node(tokens, blocks, parent, parent.key, superseded=guess, guess=guess)
            parent.children.insert(place, node)
            for block in blocks:
                self._swap(node, NONE, block)
        elif node.tokens == tokens and (had := node.blocks) != blocks:
            pairs = zip(had, blocks, strict=True)
            node.blocks = [b if a == NONE or (exact and b != NONE) else a for a, b in pairs]
            for old, new in zip(had, node.blocks, strict=True):
                self._swap(node, old, new)
        if guess:
            return node
        node.guess, parent.latest = False, node if exact else parent.latest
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
                for lost in (own for below in node.subtree() for own in below.held()):
                    self.before_evict(lost)
                self._remove(node, evicted=True)
                self._prune(node.parent, evicted=True)
            else:
                self.before_evict(block)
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
            self.saved.pop(block, None)
            del self._holders[block]
        self.allocator.uncache([block])

    def _remove(self, top: Node, evicted: bool = False) -> None:
        if (parent := top.parent) is None:
            del self._roots[top.key]
        else:
            parent.latest = None if parent.latest is top else parent.latest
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
            node.children, node.latest, node.checkpoints = [], None, {}
            node.blocks = [NONE] * len(node.blocks)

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

    def recount(self) -> Blocks:
        """The blocks that the trees cache, once for each node."""
        self._holders = {}
        for root in self._roots.values():
            for node in root.subtree():
                for block in node.held():
                    self._holders.setdefault(block, []).append(node)
        self.saved = {block: n for block, n in self.saved.items() if block in self._holders}
        return np.array([block for block, nodes in self._holders.items() for _ in nodes], np.int64)
