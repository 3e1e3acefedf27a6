"""Recurrent state in a pool's pages. To the core it is only arrays that are valid at an offset."""

from collections.abc import Sequence
from operator import attrgetter

import mlx.core as mx
import numpy as np

from ..spec import recurrence
from .blocks import Worth
from .rows import Checkpoint, PagedRow
from .shared import Shared


def worth_at(row: PagedRow, offset: int) -> Worth:
    """Until its sequence is stored, and eviction.py knows better."""
    _, matched, prompt_end = row.landmarks
    if offset == matched:
        return Worth.BRANCH
    return Worth.PROMPT if offset == prompt_end - recurrence.PROMPT_MARGIN else Worth.MIDDLE


def has_room(pool: Shared, n_pages: int, worth: Worth) -> bool:
    """A checkpoint that a continuation needs may evict anything, and any other only its like."""
    return pool.spare_room(n_pages, Worth(max(min(worth + 1, Worth.BRANCH), Worth.PROMPT)))


def store(
    pool: Shared, row: PagedRow, offset: int, arrays: Sequence[mx.array], worth: Worth
) -> bool:
    """Returns whether there was room."""
    blocks, kept = pool.blocks, row.surviving_checkpoints()
    if any(checkpoint.offset == offset for checkpoint in kept):
        return True
    offsets = sorted([offset, *(checkpoint.offset for checkpoint in kept)])
    protected = [n for n in offsets if n == offset or worth_at(row, n) > Worth.MIDDLE]
    end = max(offsets[-1], row.landmarks.prompt_end)
    dropped = recurrence.dispensable(offsets, [end], protected, row.landmarks.reused)
    n_pages = pool.arenas.pages_for(arrays)
    if not has_room(pool, n_pages, worth):
        return False
    row.keep_checkpoints([checkpoint for checkpoint in kept if checkpoint.offset not in dropped])
    block = np.array([blocks.allocate(n_pages)])
    pool.arenas.write_arrays(block.item(), arrays)
    made = Checkpoint(offset, blocks.tags(block).item(), tuple((x.shape, x.dtype) for x in arrays))
    row.keep_checkpoints(sorted([made, *row.surviving_checkpoints()], key=attrgetter("offset")))
    blocks.rate(block.item(), worth)
    blocks.unrefer(block)
    return True
