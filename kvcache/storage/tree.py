"""A tree of token sequences, with a node for each block of tokens.

Children are kept sorted by their tokens. A lookup compares the tokens themselves, so there is no
hash to collide, and the child that shares most of a block is next to where the block would go.
Tokens are held as bytes, which compare without a look at each number.

What belongs to one offset hangs on the last whole block before it, under the tokens that follow
that block, since those may begin several children. Offset 35 is `(line[2], tokens[32:35])`, where
a *line* is a root and the nodes below it.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter, itemgetter

from ..spec.retention import BLOCK_TOKENS
from .blocks import NONE
from .rows import Checkpoint, Ending

WIDTH = array("q").itemsize
BLOCK_BYTES = BLOCK_TOKENS * WIDTH
_tokens = attrgetter("tokens")

Key = tuple[str | None, Hashable]
"""The weights and the namespace that a tree belongs to."""


@dataclass(eq=False, slots=True)
class Node:
    tokens: bytes
    blocks: list[int]
    """One for each kind of layer. That of a sliding kind may be NONE."""
    parent: "Node | None"
    key: Key
    children: list["Node"] = field(default_factory=list)
    checkpoints: dict[bytes, Checkpoint] = field(default_factory=dict)
    starts: tuple[bytes, ...] = ()
    """Offsets from which many conversations go on, such as the end of a system prompt."""
    evicted: bytes = b""
    """The tokens of the last child that was evicted."""
    ending: Ending | None = None
    superseded: bool = False
    """Whether every sequence through this node has been rewritten by a later prompt."""
    guess: bool = False
    """Whether only guesses go through this node. It then counts as superseded too."""
    latest: "Node | None" = None
    """The child that a prompt was last stored through. It wins a tie, so a repeat gets its rows."""

    def held(self) -> Iterator[int]:
        yield from (block for block in self.blocks if block != NONE)
        yield from (checkpoint.block for checkpoint in self.checkpoints.values())

    def place_of(self, tokens: bytes) -> int:
        return bisect_left(self.children, tokens, key=_tokens)

    def around(self, tokens: bytes) -> list["Node"]:
        """The children that are nearest to a block, a bounded number of them."""
        place = self.place_of(tokens)
        return self.children[max(place - BLOCK_TOKENS, 0) : place + BLOCK_TOKENS]

    def closest(self, tokens: bytes, counts: Callable[["Node"], bool]) -> tuple[int, "Node | None"]:
        """Of the children that count, the one that shares most of a block, and how much."""
        near = [(shared_length(n.tokens, tokens), n) for n in self.around(tokens) if counts(n)]
        return max([(0, None), *near], key=itemgetter(0))

    def subtree(self) -> Iterator["Node"]:
        pending = [self]
        while pending:
            node = pending.pop()
            pending += node.children
            yield node


def shared_length(a: bytes, b: bytes) -> int:
    """In tokens."""
    if a == b:
        return len(a) // WIDTH
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b))) // WIDTH


def walk(root: Node, text: bytes) -> tuple[list[Node], int]:
    """The line that shares the most tokens with `text`, and the number of those tokens."""
    line, node = [root], root
    for first in range(0, len(text), BLOCK_BYTES):
        wanted = text[first : first + BLOCK_BYTES]
        if len(node.children) == 1 and node.children[0].tokens == wanted:  # Most nodes.
            line.append(node := node.children[0])
            continue
        place = node.place_of(wanted)
        near = [*filter(None, [node.latest]), *node.children[max(place - 1, 0) : place + 1]]
        node = max(near, key=lambda child: shared_length(child.tokens, wanted), default=node)
        shared = shared_length(node.tokens, wanted) if near else 0
        if shared:
            line.append(node)
        if shared < BLOCK_TOKENS:
            return line, first // WIDTH + shared
    return line, len(text) // WIDTH


def tail(text: bytes, offset: int) -> bytes:
    """The tokens between an offset and the last whole block before it."""
    return text[offset // BLOCK_TOKENS * BLOCK_BYTES : offset * WIDTH]


def checkpoints_on(line: list[Node], text: bytes, stop: int) -> Iterator[tuple[Node, Checkpoint]]:
    """Those up to offset `stop`, newest first."""
    for depth in range(min(stop // BLOCK_TOKENS, len(line) - 1), -1, -1):
        if (node := line[depth]).checkpoints:
            first = depth * BLOCK_TOKENS
            for offset in range(min(first + BLOCK_TOKENS - 1, stop), first - 1, -1):
                if (checkpoint := node.checkpoints.get(tail(text, offset))) is not None:
                    yield node, checkpoint


def branches_on(line: list[Node], superseded: bool = True) -> list[int]:
    """The offsets, sorted, at which other stored sequences, even `superseded` ones, leave it."""
    offsets = set()
    for depth, (parent, node) in enumerate(pairwise(line)):
        if len(parent.children) > 1:
            first, near = depth * BLOCK_TOKENS, parent.around(node.tokens)
            others = (n for n in near if n is not node and (superseded or not n.superseded))
            offsets |= {first + shared_length(n.tokens, node.tokens) for n in others}
    return sorted(offsets - {0})


def starts_on(line: list[Node], text: bytes) -> list[int]:
    """The offsets, sorted, from which conversations are known to start."""
    return sorted(
        depth * BLOCK_TOKENS + len(end) // WIDTH
        for depth, node in enumerate(line)
        for end in node.starts
        if text.startswith(end, depth * BLOCK_BYTES)
    )
