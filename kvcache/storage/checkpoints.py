"""Recurrent state in a pool's pages. To the core it is only arrays that are valid at an offset."""

from collections.abc import Sequence
from operator import attrgetter

import mlx.core as mx
import numpy as np

from ..spec import recurrence
from . import eviction
from .block_pool import BlockPool
from .blocks import BYTES
from .priority import Priority
from .rows import Checkpoint, PagedRow


def store(
    pool: BlockPool,
    row: PagedRow,
    offset: int,
    arrays: Sequence[mx.array],
    priority: Priority | None = None,
) -> bool:
    """Returns whether there was room."""
    blocks, kept = pool.blocks, row.surviving_checkpoints()
    if any(checkpoint.offset == offset for checkpoint in kept):
        return True
    offsets = sorted([offset, *(checkpoint.offset for checkpoint in kept)])
    special = eviction.foreseen(pool.index, row.landmarks, recurrence.PROMPT_MARGIN)
    priority, protected = priority or special.get(offset, Priority.MIDDLE), [offset, *special]
    end = max(offsets[-1], row.landmarks.prompt_end)
    dropped = recurrence.dispensable(offsets, [end], protected, row.landmarks.reused)
    n_pages = pool.arenas.pages_for(arrays)
    # One that a continuation needs may evict anything, and any other only its like.
    if not pool.spare_room(n_pages, max(priority + (not row.landmarks.guess), Priority.LIKELY)):
        return False
    row.keep_checkpoints([checkpoint for checkpoint in kept if checkpoint.offset not in dropped])
    block = np.array([blocks.allocate(n_pages, BYTES)])
    pool.arenas.write_arrays(block.item(), arrays)
    made = Checkpoint(offset, blocks.tags(block).item(), tuple((x.shape, x.dtype) for x in arrays))
    row.keep_checkpoints(sorted([made, *row.surviving_checkpoints()], key=attrgetter("offset")))
    blocks.rate(block.item(), priority)
    blocks.unrefer(block)
    return True
