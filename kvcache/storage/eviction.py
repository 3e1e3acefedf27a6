"""What the blocks of a stored sequence are worth, which is the order in which they are evicted.

    global rows         N N N N N N N N N N N N N N N N N N N N N N
    sliding rows        . . B B B . . . . . . . . P P P . . . N N N
    checkpoints               B       .       .       P     .     N
                              ^ a branch              ^ prompt    ^ end

N and B are what a continuation needs, P serves another reply to the last prompt, and the dots
serve only edits. Among equals the oldest goes first, and a sequence loses its end before its start.
"""

from bisect import bisect_right

from ..spec import recurrence
from ..spec.retention import BLOCK_TOKENS, Retention, n_blocks
from .blocks import NONE, Worth
from .prefixes import PrefixIndex
from .rows import Landmarks
from .tree import WIDTH, Node, branches_on, checkpoints_on

_NEAR_TOKENS, _MIDDLE_TOKENS = 1024, 4096


def _for_an_edit(distance: int) -> Worth:
    if distance <= _NEAR_TOKENS:
        return Worth.NEAR
    return Worth.MIDDLE if distance <= _MIDDLE_TOKENS else Worth.FAR


def rate(index: PrefixIndex, line: list[Node], text: bytes, landmarks: Landmarks) -> None:
    """Rate and renew the blocks of a sequence that has just been stored.

    What serves a branch is renewed only by a sequence that started there, or made it. So branches
    that nobody comes back to grow old, although their conversation goes on.
    """
    allocator, end, branches = index.allocator, len(text) // WIDTH, branches_on(line)
    first = min(landmarks.reused, end)
    anchors = {offset: Worth.BRANCH if offset >= first else None for offset in branches}
    windows = [
        _windows(retention, anchors, min(landmarks.prompt_end, end), end)
        for retention in index.retentions
    ]
    checkpoints: dict[int, list[tuple[int, Worth]]] = {}
    if index.recurrent:
        for offset, block, worth in _thinned(index, line, text, anchors, landmarks.prompt_end):
            checkpoints.setdefault(n_blocks(offset) - 1, []).append((block, worth))

    for number in reversed(range(len(line) - 1)):
        for block, worth in checkpoints.get(number, ()):
            allocator.rate(block, worth)
        for block, retention, window in zip(
            line[number + 1].blocks, index.retentions, windows, strict=True
        ):
            if block == NONE:
                continue
            if not retention.bounded or number * BLOCK_TOKENS < retention.keep:
                allocator.rate(block, Worth.NEEDED)
            elif number not in window:
                allocator.rate(block, _for_an_edit(end - retention.span - number * BLOCK_TOKENS))
            elif (renewed := window[number]) is not None:
                allocator.rate(block, renewed)


def _windows(
    retention: Retention, anchors: dict[int, Worth | None], prompt_end: int, end: int
) -> dict[int, Worth | None]:
    """By number, the worth of the sliding blocks that are more than spare. None keeps the old."""

    def window(offset: int) -> range:
        return range(retention.oldest_held(offset) // BLOCK_TOKENS, n_blocks(offset))

    if not retention.bounded:
        return {}
    worths: dict[int, Worth | None] = dict.fromkeys(window(prompt_end), Worth.PROMPT)
    for offset, worth in anchors.items():
        worths |= dict.fromkeys(window(offset), worth)
    return worths | {
        number: Worth.BRANCH if worths.get(number, 0) in (None, Worth.BRANCH) else Worth.NEEDED
        for number in window(end)
    }


def _thinned(
    index: PrefixIndex,
    line: list[Node],
    text: bytes,
    anchors: dict[int, Worth | None],
    prompt_end: int,
) -> list[tuple[int, int, Worth]]:
    """Drop the checkpoints that the bound can do without. Returns those to renew."""
    end = len(text) // WIDTH
    found = {c.offset: (node, c.block) for node, c in checkpoints_on(line, text, end)}
    offsets = sorted(found)
    special: dict[int, Worth | None] = {}
    for wanted, reach, worth in (
        (prompt_end - recurrence.PROMPT_MARGIN, recurrence.NEAR, Worth.PROMPT),
        (end, end, Worth.NEEDED),
        *((offset, recurrence.NEAR, worth) for offset, worth in anchors.items()),
    ):
        place = bisect_right(offsets, wanted)
        if place and offsets[place - 1] >= wanted - reach:
            offset = offsets[place - 1]
            special[offset] = worth or (Worth.BRANCH if offset == offsets[-1] else None)
    for offset in recurrence.dispensable(offsets, [*anchors, end], special):
        index.forget(*found.pop(offset))
    worths = {offset: special.get(offset, _for_an_edit(end - offset)) for offset in found}
    return [(at, found[at][1], worth) for at, worth in worths.items() if worth is not None]
