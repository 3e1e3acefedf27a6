"""Recurrent state in a pool's pages. To the core it is only arrays that are valid at an offset."""

from collections.abc import Sequence
from operator import attrgetter

import mlx.core as mx
import numpy as np

from ..spec import recurrence
from . import eviction
from .blocks import BYTES
from .rows import Checkpoint, PagedRow
from .shared import Shared
from .worth import Worth


def has_room(pool: Shared, n_pages: int, worth: Worth) -> bool:
    """A checkpoint that a continuation needs may evict anything, and any other only its like."""
    return pool.spare_room(n_pages, max(worth + 1, Worth.LIKELY))


def store(
    pool: Shared, row: PagedRow, offset: int, arrays: Sequence[mx.array], worth: Worth | None = None
) -> bool:
    """Returns whether there was room."""
    blocks, kept = pool.blocks, row.surviving_checkpoints()
    if any(checkpoint.offset == offset for checkpoint in kept):
        return True
    offsets = sorted([offset, *(checkpoint.offset for checkpoint in kept)])
    special = eviction.foreseen(pool.index, row.landmarks, recurrence.PROMPT_MARGIN)
    worth, protected = worth or special.get(offset, Worth.MIDDLE), [offset, *special]
    end = max(offsets[-1], row.landmarks.prompt_end)
    dropped = recurrence.dispensable(offsets, [end], protected, row.landmarks.reused)
    n_pages = pool.arenas.pages_for(arrays)
    if not has_room(pool, n_pages, worth):
        return False
    row.keep_checkpoints([checkpoint for checkpoint in kept if checkpoint.offset not in dropped])
    block = np.array([blocks.allocate(n_pages, BYTES)])
    pool.arenas.write_arrays(block.item(), arrays)
    made = Checkpoint(offset, blocks.tags(block).item(), tuple((x.shape, x.dtype) for x in arrays))
    row.keep_checkpoints(sorted([made, *row.surviving_checkpoints()], key=attrgetter("offset")))
    blocks.rate(block.item(), worth)
    blocks.unrefer(block)
    return True
