"""How far a row's positions lie from its offsets.

Multimodal RoPE gives an image the positions of its grid, so the text after it is shifted:

    offset      0  1  2  3  4  5  6  7  8  9
    token       t  t  i  i  i  i  i  i  t  t        an image of 2 x 3
    position    0  1  2  .  .  .  .  4  5  6        from offset 8 on, the shift is -3

Models keep that number in an attribute, for whichever prompt they saw last. Here each row has its
own, with the earlier ones, so that it follows forks, joins and trims.
"""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import takewhile

import numpy as np


class Shifts(tuple[tuple[int, int], ...]):
    """Each offset at which the shift changes, with the shift from there on."""

    def until(self, offset: int) -> "Shifts":
        if not self or self[-1][0] <= offset:
            return self
        return Shifts(takewhile(lambda change: change[0] <= offset, self))

    def at(self, offset: int) -> int:
        known = self.until(offset)
        return known[-1][1] if known else 0

    def then(self, changes: Iterable[tuple[int, int]]) -> "Shifts":
        """Each change takes the place of all that lie at its offset or later."""
        made = self
        for offset, shift in changes:
            made = made.until(offset - 1)
            if made.at(offset) != shift:
                made = Shifts((*made, (offset, shift)))
        return made


class GroupStarts(tuple[tuple[int, ...], ...]):
    """The offset, and the position on each axis, of the tokens in images that begin a group.

    An index row for a group is rotated as its first token is, which an earlier pass may have fed.
    """

    def before(self, offset: int) -> "GroupStarts":
        if not self or self[-1][0] < offset:
            return self
        return GroupStarts(self[: bisect_left(self, (offset,))])

    def then(self, offset: int, positions: np.ndarray, group: int) -> "GroupStarts":
        """With the tokens from `offset` on at these `[axes, tokens]` positions."""
        if group == 1:
            return self
        skipped = -offset % group
        offsets = np.arange(offset + skipped, offset + positions.shape[1], group)
        begun = np.vstack([offsets, positions[:, skipped::group]]).T.tolist()
        return GroupStarts((*self.before(offset), *map(tuple, begun)))

    def at(self, offset: int) -> tuple[int, ...] | None:
        place = bisect_left(self, (offset,))
        return self[place][1:] if place < len(self) and self[place][0] == offset else None
