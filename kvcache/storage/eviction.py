"""The eviction priority of each block of a sequence.

    global rows         N N N N N N N N N N N N N N N N N N N N N N N N N N
    sliding rows        . . C C C . . . . T T T . . . . . L L L . . . N N N
    checkpoints               C       .       T       .       L     .     N
    recent tokens           C C       .     T T       .     L L     .   N N
                              ^ system prompt ^ turn          ^ prompt    ^ end

The letters are those of Priority, and the dots serve only edits. Among equals the oldest goes
first, and a sequence loses its end before its start.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping

from ..spec import recurrence
from ..spec.retention import BLOCK_TOKENS, Retention, n_blocks
from .blocks import NONE
from .hits import Hit
from .prefixes import PrefixIndex
from .priority import Priority
from .rows import Landmarks
from .tree import WIDTH, Node, branches_on, checkpoints_on, starts_on

_NEAR_TOKENS, _MIDDLE_TOKENS = 1024, 4096


def _for_an_edit(offset: int, turn: int, end: int) -> Priority:
    """Most edits are to the newest tokens, or to the message that began the turn."""
    distance = min(turn, end) - offset if offset <= turn else end - offset
    if distance <= _NEAR_TOKENS:
        return Priority.NEAR
    return Priority.MIDDLE if distance <= _MIDDLE_TOKENS else Priority.FAR


def foreseen(index: PrefixIndex, landmarks: Landmarks, margin: int = 0) -> dict[int, Priority]:
    """The offsets that later prompts are likely to start from: `margin` before a prompt's end."""
    again = max(landmarks.prompt_end - margin, min(landmarks.reused, landmarks.prompt_end))
    priorities = dict.fromkeys((again, landmarks.branch, *landmarks.announced), Priority.LIKELY)
    priorities[landmarks.turn - margin] = Priority.TURN if index.rewrites else Priority.LIKELY
    return priorities | dict.fromkeys(landmarks.common, Priority.COMMON)


def windows(retention: Retention, priorities: Mapping[int, Priority]) -> dict[int, Priority]:
    """From the priority of offsets, that of the sliding blocks which they need, by number."""
    found: dict[int, Priority] = {}
    for offset, priority in sorted(priorities.items(), key=lambda pair: pair[1]):
        numbers = range(retention.oldest_held(offset) // BLOCK_TOKENS, n_blocks(offset))
        found |= dict.fromkeys(numbers, priority)
    return found


def worth_keeping(
    index: PrefixIndex,
    retention: Retention,
    landmarks: Landmarks,
    end: int,
    checkpoints: Iterable[int],
    branches: Iterable[int] = (),
) -> set[int]:
    """The numbers of a thinned layer's blocks that a sequence keeps once it has `end` tokens.

    Those are the windows at its landmarks, with their slack, and at rungs that bound the cost of
    leaving it anywhere else. A hybrid can go on only from its checkpoints, so they are its rungs.
    """
    marks = end, landmarks.reused, *foreseen(index, landmarks), *branches
    numbers = set(windows(retention, dict.fromkeys(marks, Priority.LIKELY)))
    rungs = checkpoints if index.recurrent else recurrence.rungs(max(end, landmarks.prompt_end))
    return numbers.union(*(retention.blocks_to_continue(offset)[1] for offset in rungs))


def _thin_rows(index: PrefixIndex, line: list[Node], text: bytes, landmarks: Landmarks) -> None:
    """Drop what earlier turns kept on this line, unless another sequence still leaves it there."""
    end = len(text) // WIDTH
    for kind, retention in enumerate(index.retentions):
        if not retention.thinned:
            continue
        checkpoints = (c.offset for _, c in checkpoints_on(line, text, end))
        branches = *branches_on(line, superseded=False), *starts_on(line, text)
        kept = worth_keeping(index, retention, landmarks, end, checkpoints, branches)
        for number, node in enumerate(line[1:]):
            if node.blocks[kind] != NONE and number not in kept:
                index.forget(node, node.blocks[kind])


def rate(index: PrefixIndex, line: list[Node], text: bytes, landmarks: Landmarks) -> None:
    """Rate and renew the blocks of a sequence that has just been stored."""
    allocator, end = index.allocator, len(text) // WIDTH

    def special(margin: int) -> dict[int, Priority]:
        priorities = {n: w for n, w in foreseen(index, landmarks, margin).items() if n <= end}
        return priorities | {
            end: Priority.TURN if priorities.get(end) == Priority.TURN else Priority.NEEDED
        }

    checkpoints: dict[int, list[tuple[int, Priority]]] = {}
    if index.recurrent:
        for offset, block, priority in _thinned(
            index, line, text, special(recurrence.PROMPT_MARGIN)
        ):
            priority = priority or _for_an_edit(offset, landmarks.turn, end)
            checkpoints.setdefault(n_blocks(offset) - 1, []).append((block, priority))
    _thin_rows(index, line, text, landmarks)
    sliding = [windows(r, special(0)) if r.bounded else {} for r in index.retentions]
    common = max(landmarks.common, default=0) if allocator.queues.crowded else 0
    for number in reversed(range(len(line) - 1)):
        node, position = line[number + 1], number * BLOCK_TOKENS
        node.superseded = False
        for block, priority in checkpoints.get(number, ()):
            allocator.rate(block, priority)
        for block, retention, priorities in zip(
            node.blocks, index.retentions, sliding, strict=True
        ):
            if block == NONE:
                continue
            if not retention.bounded or position < retention.keep:
                allocator.rate(block, Priority.COMMON if position < common else Priority.NEEDED)
            else:
                last_served = position + retention.span
                priority = priorities.get(number) or _for_an_edit(last_served, landmarks.turn, end)
                allocator.rate(block, priority)


def rate_guess(index: PrefixIndex, hit: Hit) -> None:
    """Lift what the hit on a guess needs to LIKELY. Nothing else changes its priority."""
    state = [hit.checkpoint.block] if hit.checkpoint else []
    for block in (*state, *(block for own in hit.blocks for block in reversed(own))):
        if index.allocator.priority[block] < Priority.LIKELY:
            index.allocator.rate(block, Priority.LIKELY)


def _thinned(
    index: PrefixIndex, line: list[Node], text: bytes, priorities: Mapping[int, Priority]
) -> list[tuple[int, int, Priority | None]]:
    """Drop the checkpoints that the bound can do without. Returns the others."""
    end = len(text) // WIDTH
    found = {c.offset: (node, c.block) for node, c in checkpoints_on(line, text, end)}
    offsets, branches = sorted(found), sorted({*branches_on(line), *starts_on(line, text)})

    def serving(wanted: int) -> int | None:
        place = bisect_right(offsets, wanted)
        near = place and (wanted == end or offsets[place - 1] >= wanted - recurrence.NEAR)
        return offsets[place - 1] if near else None

    special = {
        serving(n): priority for n, priority in sorted(priorities.items(), key=lambda pair: pair[1])
    }
    protected = [*filter(None, (*special, *map(serving, branches)))]
    for offset in recurrence.dispensable(offsets, [*branches, end], protected):
        index.forget(*found.pop(offset))
    return [(n, block, special.get(n)) for n, (_, block) in found.items()]
