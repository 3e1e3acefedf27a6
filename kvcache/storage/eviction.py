"""What the blocks of a sequence are worth, which is the order in which they are evicted.

    global rows         N N N N N N N N N N N N N N N N N N N N N N N N N N
    sliding rows        . . C C C . . . . T T T . . . . . L L L . . . N N N
    checkpoints               C       .       T       .       L     .     N
                              ^ system prompt ^ turn          ^ prompt    ^ end

The letters are those of Worth, and the dots serve only edits. Among equals the oldest goes first,
and a sequence loses its end before its start.
"""

from bisect import bisect_right
from collections.abc import Mapping

from ..spec import recurrence
from ..spec.retention import BLOCK_TOKENS, Retention, n_blocks
from .blocks import NONE
from .prefixes import PrefixIndex
from .rows import Landmarks
from .tree import WIDTH, Node, branches_on, checkpoints_on, starts_on
from .worth import Worth

_NEAR_TOKENS, _MIDDLE_TOKENS = 1024, 4096


def _for_an_edit(offset: int, turn: int, end: int) -> Worth:
    """Most edits are to the newest tokens, or to the message that began the turn."""
    distance = min(turn, end) - offset if offset <= turn else end - offset
    if distance <= _NEAR_TOKENS:
        return Worth.NEAR
    return Worth.MIDDLE if distance <= _MIDDLE_TOKENS else Worth.FAR


def foreseen(index: PrefixIndex, landmarks: Landmarks, margin: int = 0) -> dict[int, Worth]:
    """The offsets that later prompts are likely to start from: `margin` before a prompt's end."""
    again = max(landmarks.prompt_end - margin, min(landmarks.reused, landmarks.prompt_end))
    worths = dict.fromkeys((again, landmarks.branch), Worth.LIKELY)
    worths[landmarks.turn - margin] = Worth.TURN if index.rewrites else Worth.LIKELY
    return worths | dict.fromkeys(landmarks.common, Worth.COMMON)


def windows(retention: Retention, worths: Mapping[int, Worth]) -> dict[int, Worth]:
    """From the worth of offsets, that of the sliding blocks which they need, by number."""
    found: dict[int, Worth] = {}
    for offset, worth in sorted(worths.items(), key=lambda pair: pair[1]):
        numbers = range(retention.oldest_held(offset) // BLOCK_TOKENS, n_blocks(offset))
        found |= dict.fromkeys(numbers, worth)
    return found


def rate(index: PrefixIndex, line: list[Node], text: bytes, landmarks: Landmarks) -> None:
    """Rate and renew the blocks of a sequence that has just been stored."""
    allocator, end = index.allocator, len(text) // WIDTH

    def special(margin: int) -> dict[int, Worth]:
        worths = {n: w for n, w in foreseen(index, landmarks, margin).items() if n <= end}
        return worths | {end: Worth.TURN if worths.get(end) == Worth.TURN else Worth.NEEDED}

    checkpoints: dict[int, list[tuple[int, Worth]]] = {}
    if index.recurrent:
        for offset, block, worth in _thinned(index, line, text, special(recurrence.PROMPT_MARGIN)):
            worth = worth or _for_an_edit(offset, landmarks.turn, end)
            checkpoints.setdefault(n_blocks(offset) - 1, []).append((block, worth))
    sliding = [windows(r, special(0)) if r.bounded else {} for r in index.retentions]
    common = max(landmarks.common, default=0) if allocator.queues.crowded else 0
    for number in reversed(range(len(line) - 1)):
        node, position = line[number + 1], number * BLOCK_TOKENS
        node.superseded = False
        for block, worth in checkpoints.get(number, ()):
            allocator.rate(block, worth)
        for block, retention, worths in zip(node.blocks, index.retentions, sliding, strict=True):
            if block == NONE:
                continue
            if not retention.bounded or position < retention.keep:
                allocator.rate(block, Worth.COMMON if position < common else Worth.NEEDED)
            else:
                last_served = position + retention.span
                worth = worths.get(number) or _for_an_edit(last_served, landmarks.turn, end)
                allocator.rate(block, worth)


def _thinned(
    index: PrefixIndex, line: list[Node], text: bytes, worths: Mapping[int, Worth]
) -> list[tuple[int, int, Worth | None]]:
    """Drop the checkpoints that the bound can do without. Returns the others."""
    end = len(text) // WIDTH
    found = {c.offset: (node, c.block) for node, c in checkpoints_on(line, text, end)}
    offsets, branches = sorted(found), sorted({*branches_on(line), *starts_on(line, text)})

    def serving(wanted: int) -> int | None:
        place = bisect_right(offsets, wanted)
        near = place and (wanted == end or offsets[place - 1] >= wanted - recurrence.NEAR)
        return offsets[place - 1] if near else None

    special = {serving(n): worth for n, worth in sorted(worths.items(), key=lambda pair: pair[1])}
    protected = [*filter(None, (*special, *map(serving, branches)))]
    for offset in recurrence.dispensable(offsets, [*branches, end], protected):
        index.forget(*found.pop(offset))
    return [(n, block, special.get(n)) for n, (_, block) in found.items()]
