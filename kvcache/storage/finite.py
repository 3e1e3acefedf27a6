"""Which of a sequence's rows and checkpoints are finite. No others enter the prefix index."""

from collections.abc import Iterable, Sequence
from functools import partial

import mlx.core as mx
import numpy as np

from ..spec.formats import Format
from ..spec.retention import BLOCK_TOKENS
from ..targets.plan import Plan, RowPlan
from .arenas import Arenas
from .block_pool import BlockPool
from .blocks import NONE
from .rows import Checkpoint

_LEAST_BYTES, _MOST_BYTES = 2**18, 2**25  # that are read at a time. In between, a 32nd of the pool.


def _flaws(arrays: Iterable[mx.array], axes: Sequence[int] | None = None) -> mx.array:
    """Not zero where something is not finite, since only a finite number times zero is zero."""
    return sum(((x * 0).sum(axes) for x in arrays), mx.array(0.0))


def flawed_tokens(records: mx.array, record_format: Format) -> np.ndarray:
    """Where [layers, heads, tokens, record], outside any pool, have a row that is not finite."""
    return np.flatnonzero(np.array(_flaws(record_format.floats(records), (0, 1, 3))))


def _flaws_in_blocks(
    arenas: Arenas, kind: int, layers: Sequence[int], blocks: Sequence[int], n_tokens: int
) -> mx.array:
    """By token, for blocks that are read as if they were one sequence."""
    geometry, target = arenas.geometry, arenas.target
    table = target.upload(geometry.first_records(kind, arenas.blocks.pages[blocks])[None])
    rows, size = [RowPlan(0, 0, n_tokens, 0)], geometry.packings[kind].piece_tokens
    plan = Plan(arenas.layout.kinds[kind], rows, table, size)
    seen = (x for layer in layers for x in target.gather(arenas.regions[layer], plan)[:2])
    return _flaws(seen, (0, 1, 3))


def n_tokens(pool: BlockPool, blocks: Sequence[Sequence[int]], stop: int) -> int:
    """The tokens up to `stop` that come before the first row, in any layer, that is not finite.

    That row need not be the one that overflowed: a mask does not stop a NaN, so in later layers
    it spoils earlier tokens of its chunk too. `blocks` are by kind and then by number. Only those
    that are new to the index are read, a few at a time.
    """
    arenas, layout = pool.arenas, pool.arenas.layout
    at_once = min(max(arenas.nbytes // 32, _LEAST_BYTES), _MOST_BYTES)
    for kind, own in enumerate(blocks):
        layers = [layer for layer, its in enumerate(layout.kind_of) if its == kind]
        numbers = [n for n, b in enumerate(own) if b != NONE and not pool.index.has_checked(b)]
        most = max(at_once // (BLOCK_TOKENS * layout.kinds[kind].token_bytes), 1)
        for first in range(0, len(numbers), most):
            some = numbers[first : first + most]
            positions = np.add.outer(np.array(some) * BLOCK_TOKENS, range(BLOCK_TOKENS)).ravel()
            positions, n_layers = positions[positions < stop], most // len(some)
            for at in range(0, len(layers) if len(positions) else 0, n_layers):
                asked = kind, layers[at : at + n_layers], [own[n] for n in some], len(positions)
                with arenas.errors.watching():
                    flaws = np.array(pool.launch(partial(_flaws_in_blocks, arenas, *asked)))
                stop = int(positions[flaws != 0].min(initial=stop))
    return stop


def is_finite(pool: BlockPool, checkpoint: Checkpoint) -> bool:
    if pool.index.has_checked(checkpoint.block):
        return True
    arrays = pool.launch(partial(pool.arenas.read_arrays, checkpoint.block, checkpoint.arrays))
    with pool.arenas.errors.watching():
        return not _flaws(x for x in arrays if mx.issubdtype(x.dtype, mx.inexact)).item()
