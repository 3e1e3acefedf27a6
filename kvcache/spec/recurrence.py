"""Where a recurrent layer's state is worth a checkpoint, and a ring of recent tokens its rows.

Such a layer keeps no tokens. Its state is valid at one offset only, so a prefix is a hit only up
to a checkpoint. They are spaced so that a prompt which leaves a stored one d tokens before its end
recomputes at most d + STRIDE tokens that had not changed. That takes gaps which double with the
distance from the end:

    0 ............ end-1792 ...... end-768 ... end-256 . end

A prompt that shares only its first s tokens, as a sub-agent's does, still reuses half of them. That
takes gaps which double from the start too: 512, 1,024, 2,048 and so on.
"""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from itertools import pairwise

STRIDE = 256
PROMPT_MARGIN = 8
"""Chat templates rewrite a prompt's last tokens, so its checkpoint lies this far from its end."""
NEAR = 16
"""A checkpoint at most this far before an offset serves it well enough."""
_FROM_THE_START = [512 << n for n in range(40)]


def _ladder(start: int, end: int) -> list[int]:
    return [end - d for n in range(1, 48) if (d := STRIDE * (2**n - 1)) < end - start]


def wanted(
    start: int, stop: int, reused: int, branches: Collection[int], prompt_end: int
) -> list[int]:
    """The offsets in (start, stop] for a sequence that got `reused` tokens from a pool.

    Other sequences part from it at `branches`, and its prompt has `prompt_end` tokens.

    >>> wanted(0, 2000, reused=0, branches=[500], prompt_end=2000)
    [208, 500, 512, 1024, 1232, 1744, 1992]
    >>> wanted(2047, 2048, reused=0, branches=[500], prompt_end=2000)
    [2048]
    """
    last = prompt_end - PROMPT_MARGIN
    offsets = {*_ladder(reused, prompt_end), *_FROM_THE_START}
    offsets |= {n for n in (*branches, last) if n - reused > NEAR - PROMPT_MARGIN}
    # Nobody knows where a reply ends, so it gets one at every stride, to be thinned later.
    first, newest = max(start, last, reused), stop - stop % STRIDE
    offsets |= {n for n in (newest, *_ladder(first, newest)) if n > first}
    return sorted(n for n in offsets if start < n <= stop)


def rungs(end: int) -> list[int]:
    """Offsets that keep both bounds in a sequence of this length, with no record of earlier ones.

    A longer sequence wants no offset before `end` that this one lacks, so none is dropped too soon.

    >>> rungs(5000)
    [512, 1024, 2048, 3072, 4096, 4608, 4864]
    """
    offsets, stride = {n for n in _FROM_THE_START if n <= end}, STRIDE
    while stride <= end:
        # An edit that may cost `stride` tokens, and not twice that, lies less than 2 strides back.
        offsets.update(range(end - end % stride, max(end + STRIDE - 3 * stride, 0), -stride))
        stride *= 2
    return sorted(offsets)


def dispensable(
    offsets: Sequence[int], ends: Sequence[int], protected: Collection[int], start: int = 0
) -> list[int]:
    """Those of the sorted `offsets` whose neighbours keep both bounds without them.

    `ends` are sorted too. Each is the least at which some sequence through these offsets ends.

    >>> dispensable([256, 512, 768, 1024], [1024], protected=[])
    [256]
    """
    dropped, below = [], start
    for offset, above in pairwise(offsets):
        end = ends[min(bisect_left(ends, offset), len(ends) - 1)]
        near_the_end = min(above, end) - below <= max(end - above, 0) + STRIDE
        if offset not in protected and near_the_end and above <= max(2 * below, _FROM_THE_START[0]):
            dropped.append(offset)
        else:
            below = offset
    return dropped
