"""A sequence's way into a pool and out of it. Callers are inside BlockPool.changing()."""

from array import array
from collections.abc import Hashable, Sequence

import mlx.core as mx
import numpy as np

from ..spec.lengths import LayerLengths, SequenceLengths
from ..spec.retention import BLOCK_TOKENS, Retention
from . import checkpoints, conversations, eviction
from .block_pool import BlockPool
from .paged import PagedStore
from .prefixes import Hit
from .priority import Priority
from .rows import Landmarks
from .tree import Key


def find(pool: BlockPool, tokens: "array[int]", namespace: Hashable) -> Hit:
    return pool.index.find(tokens[:-1].tobytes(), (pool.weights, namespace))


def pages_to_start(pool: BlockPool, hit: Hit, stop: int) -> int:
    """The further pages that are live, or promised, once a sequence from `hit` may reach `stop`."""
    held = sum(pool.blocks.pages_to_refer(np.array(blocks, np.int64)) for blocks in hit.blocks)
    return held + pool.empty_row().pages_to_reach(hit.n_tokens, stop)


def start(
    pool: BlockPool, tokens: "array[int]", reserve: int, namespace: Hashable, whole: int = 0
) -> tuple[PagedStore, SequenceLengths, list[mx.array] | None]:
    """A store on the longest stored prefix, its lengths, and the checkpoint there.

    `whole` is an offset that the index is known to have everything for. A search can miss it, if
    another node for its last block shares more tokens but has lost its sliding rows.
    """
    hit, stop = find(pool, tokens, namespace), len(tokens) + reserve if reserve else 0
    found, room = hit, pool.blocks.unpromised
    if hit.n_tokens < whole:
        hit = max(hit, find(pool, tokens[: whole + 1], namespace), key=lambda hit: hit.n_tokens)
    if (n_pages := pages_to_start(pool, hit, stop)) > room:
        # A hit on a sliding layer holds its old window beside the one that is promised.
        hit = find(pool, tokens[:0], namespace)
        if reserve and pages_to_start(pool, hit, stop) > room:
            wanted = f"Reserving room for {len(tokens):,} tokens and {reserve:,} more"
            raise pool.arenas.overflow(wanted, n_pages, room)
    row, layout = pool.empty_row(), pool.arenas.layout
    landmarks = conversations.follow(pool.index, found, tokens.tobytes())
    row.landmarks = landmarks._replace(reused=hit.n_tokens)
    oldest_of: dict[Retention, int] = {}
    for table, blocks, oldest in zip(row.tables, hit.blocks, hit.oldest, strict=True):
        table.start_from(blocks, max(oldest // BLOCK_TOKENS - table.n_kept, 0))
        oldest_of[table.retention] = max(oldest, oldest_of.get(table.retention, 0))
    if reserve:
        row.reserve(hit.n_tokens, stop)
    store = PagedStore(pool, [row], [pool.origin(namespace)])
    layer_lens = {r: LayerLengths(r, (hit.n_tokens,), (oldest,)) for r, oldest in oldest_of.items()}
    seq_lens = SequenceLengths([layer_lens[spec.retention] for spec in layout.layers])
    if (state := hit.checkpoint) is None:
        return store, seq_lens, None
    pool.blocks.rate(state.block, Priority(pool.blocks.priority[state.block]))
    return store, seq_lens, pool.arenas.read_arrays(state.block, state.arrays)


def reserve(store: PagedStore, offsets: Sequence[int], n_tokens: int) -> None:
    rows = list(zip(store.rows, offsets, strict=True))
    own = [row.reservation for row, _ in rows if row.reservation is not None]
    room = store.pool.blocks.unpromised
    room += sum(r.pages for r in set(own) if r.holders == own.count(r))
    n_pages = sum(row.pages_to_reach(offset, offset + n_tokens) for row, offset in rows)
    if n_tokens and n_pages > room:
        raise store.arenas.overflow(f"Reserving room for {n_tokens:,} more tokens", n_pages, room)
    for row, offset in rows:
        row.reserve(offset, offset + n_tokens if n_tokens else None)


def publish(
    store: PagedStore,
    tokens: "array[int]",
    key: Key,
    state: Sequence[mx.array] | None,
    shared: bool,
) -> Landmarks:
    """Put a one-row sequence in the index, and end its store, which no cache uses any more."""
    pool, row, text = store.pool, store.rows[0], tokens.tobytes()
    row.reserve(0, None)
    if state is not None:
        checkpoints.store(pool, row, len(tokens), state, Priority.NEEDED)
    blocks, landmarks = [table.publishable() for table in row.tables], row.landmarks
    line = pool.index.add(text, key, blocks, row.surviving_checkpoints())
    landmarks = conversations.record(pool.index, line, text, landmarks, shared)
    pool.unregister(store.key)
    eviction.rate(pool.index, line, text, landmarks)
    return landmarks
