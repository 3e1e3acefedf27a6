"""The prefix index: a tree of token sequences, with a node for each block of tokens.

Children are kept sorted by their tokens. A lookup compares the tokens themselves, so there is no
hash to collide, and the child that shares most of a block is next to where the block would go.
Tokens are held as bytes, which compare without a look at each number.
"""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np

from ..plan import PAGE_TOKENS
from ..positions import Retention
from .blocks import NONE, BlockAllocator
from .geometry import n_blocks

_tokens = attrgetter("tokens")
_WIDTH = array("q").itemsize
_BLOCK_BYTES = PAGE_TOKENS * _WIDTH


def token_ids(tokens: Any) -> "array[int]":
    try:
        if isinstance(tokens, str | bytes | bytearray):
            raise TypeError
        ids = tokens.tolist() if hasattr(tokens, "shape") else tokens
        if type(ids) is list:  # struct converts one in half the time that array takes.
            return array("q", struct.pack(f"{len(ids)}q", *ids))
        return array("q", ids)
    except (TypeError, OverflowError, struct.error):
        raise TypeError(
            f"`tokens` must be a flat sequence of 64-bit token ids, not {repr(tokens)[:60]}."
        ) from None


@dataclass(eq=False, slots=True)
class Node:
    tokens: bytes
    blocks: list[int]
    """One for each kind of layer. That of a sliding kind may be NONE."""
    parent: "Node | None"
    namespace: Hashable = None
    children: list["Node"] = field(default_factory=list)

    def place_of(self, tokens: bytes) -> int:
        return bisect_left(self.children, tokens, key=_tokens)


@dataclass
class Hit:
    n_tokens: int
    blocks: list[list[int]]
    """Per kind, what the sequence pins: the kept blocks, then those from `oldest` on."""
    oldest: list[int]


def _shared_length(a: bytes, b: bytes) -> int:
    """In tokens."""
    if a == b:
        return len(a) // _WIDTH
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b))) // _WIDTH


class PrefixIndex:
    def __init__(self, allocator: BlockAllocator, retentions: Sequence[Retention]) -> None:
        self._allocator, self._retentions = allocator, retentions
        self._roots: dict[Hashable, Node] = {}
        self._holders: dict[int, list[Node]] = {}
        allocator.on_evict = self._evict

    def find(self, tokens: "array[int]", namespace: Hashable) -> Hit:
        """The longest prefix of `tokens` for which every layer has the rows it needs."""
        path, n_tokens = self._walk(tokens.tobytes(), namespace)
        while (gap := self._last_gap(path, n_tokens)) is not None:
            n_tokens = gap * PAGE_TOKENS

        hit, end = Hit(n_tokens, [], []), n_blocks(n_tokens)
        for kind, retention in enumerate(self._retentions):
            # The rollback slack behind the window is welcome, but not needed.
            n_kept, oldest = n_blocks(retention.keep), retention.oldest_held(n_tokens)
            for number in range(oldest // PAGE_TOKENS, end if retention.window else 0):
                if path[number].blocks[kind] == NONE:
                    oldest = (number + 1) * PAGE_TOKENS
            nodes = path[: min(n_kept, end)] + path[max(n_kept, oldest // PAGE_TOKENS) : end]
            hit.blocks.append([node.blocks[kind] for node in nodes])
            hit.oldest.append(oldest)
        return hit

    def _walk(self, text: bytes, namespace: Hashable) -> tuple[list[Node], int]:
        """The nodes that share the most tokens with `text`, and the number of those tokens."""
        path: list[Node] = []
        node = self._roots.get(namespace)
        if node is None:
            return path, 0
        for first in range(0, len(text), _BLOCK_BYTES):
            wanted = text[first : first + _BLOCK_BYTES]
            if len(node.children) == 1 and node.children[0].tokens == wanted:  # Most nodes.
                path.append(node := node.children[0])
                continue
            place = node.place_of(wanted)
            near = node.children[max(place - 1, 0) : place + 1]
            node = max(near, key=lambda child: _shared_length(child.tokens, wanted), default=None)
            shared = 0 if node is None else _shared_length(node.tokens, wanted)
            if node is not None and shared:
                path.append(node)
            if node is None or shared < PAGE_TOKENS:
                return path, first // _WIDTH + shared
        return path, len(text) // _WIDTH

    def _last_gap(self, path: list[Node], n_tokens: int) -> int | None:
        """A block that a sliding layer would need at this offset, and has lost."""
        end = n_blocks(n_tokens)
        for kind, retention in enumerate(self._retentions):
            if retention.window is not None:
                first = max(retention.keep, n_tokens - retention.span) // PAGE_TOKENS
                needed = range(end - 1, first - 1, -1), range(min(n_blocks(retention.keep), end))
                for numbers in needed:
                    for number in numbers:
                        if path[number].blocks[kind] == NONE:
                            return number
        return None

    def add(
        self, tokens: "array[int]", namespace: Hashable, blocks: Sequence[Sequence[int]]
    ) -> list[Node]:
        """Claim a sequence's blocks, given per kind, where the index has none. Returns its path."""
        path: list[Node] = []
        if not tokens:
            return path
        node = self._roots.setdefault(namespace, Node(b"", [], None, namespace))
        text = tokens.tobytes()
        for number, own in enumerate(zip(*blocks, strict=True)):
            node = self._child(node, text[number * _BLOCK_BYTES : (number + 1) * _BLOCK_BYTES], own)
            path.append(node)
        self._prune(node)
        return path

    def _child(self, parent: Node, tokens: bytes, blocks: Sequence[int]) -> Node:
        place = parent.place_of(tokens)
        node = parent.children[place] if place < len(parent.children) else None
        if node is not None and node.tokens.startswith(tokens) and NONE not in node.blocks:
            return node
        if node is None or node.tokens != tokens:
            node = Node(tokens, [NONE] * len(blocks), parent)
            parent.children.insert(place, node)
        for kind, block in enumerate(blocks):
            if node.blocks[kind] == NONE and block != NONE:
                node.blocks[kind] = block
                self._holders.setdefault(block, []).append(node)
                self._allocator.claim(block)
        before = parent.children[place - 1] if place else None
        if before and tokens.startswith(before.tokens) and NONE not in node.blocks:
            self._remove(before)  # A part-filled block that this one continues.
        return node

    def _evict(self, block: int) -> None:
        while self._holders.get(block):
            node = self._holders[block][-1]
            kind = node.blocks.index(block)
            if self._retentions[kind].window is None:
                # Without one global block, nothing after it can be used.
                self._remove(node)
                self._prune(node.parent)
            else:
                self._forget(node, kind)
                self._prune(node)

    def _forget(self, node: Node, kind: int) -> None:
        block, node.blocks[kind] = node.blocks[kind], NONE
        if block != NONE:
            self._holders[block].remove(node)
            if not self._holders[block]:
                del self._holders[block]
            self._allocator.unclaim(np.array([block]))

    def _remove(self, top: Node) -> None:
        if top.parent is None:
            del self._roots[top.namespace]
        else:
            del top.parent.children[top.parent.place_of(top.tokens)]
        pending = [top]
        while pending:
            node = pending.pop()
            pending += node.children
            node.children = []
            for kind in range(len(node.blocks)):
                self._forget(node, kind)

    def _prune(self, node: Node | None) -> None:
        while node is not None and not node.children and all(b == NONE for b in node.blocks):
            self._remove(node)
            node = node.parent

    def clear(self) -> None:
        for root in list(self._roots.values()):
            self._remove(root)
