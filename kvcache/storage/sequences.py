"""A sequence's way into a pool and out of it. Callers are inside BlockPool.changing()."""

from array import array
from collections.abc import Hashable, Sequence
from itertools import takewhile

import mlx.core as mx
import numpy as np

from ..spec.lengths import LayerLengths, SequenceLengths
from ..spec.recurrence import NEAR
from ..spec.retention import BLOCK_TOKENS, Retention, n_blocks
from . import checkpoints, conversations, eviction, finite
from .block_pool import BlockPool, log
from .hits import Hit, Stored
from .paged import PagedStore
from .priority import Priority
from .rows import Checkpoint, Landmarks, PagedRow
from .tree import Key, checkpoints_on


def find(pool: BlockPool, tokens: "array[int]", namespace: Hashable) -> Hit:
    return pool.index.find((pool.weights, namespace), tokens[:-1].tobytes())


def pages_to_start(pool: BlockPool, hit: Hit, stop: int) -> int:
    """The further pages that are live, or promised, once a sequence from `hit` may reach `stop`."""
    held = sum(pool.blocks.pages_to_refer(np.array(blocks, np.int64)) for blocks in hit.blocks)
    return held + pool.empty_row().pages_to_reach(hit.n_tokens, stop)


def room_to_start(pool: BlockPool, hit: Hit, guess: bool) -> int:
    """What pages_to_start() may come to. A guess evicts only what ranks below it."""
    blocks = pool.blocks
    if not guess:
        return blocks.unpromised
    held = np.array([block for own in hit.blocks for block in own], np.int64)
    dearer = blocks.pages_to_refer(held[blocks.priority[held] >= Priority.LIKELY])
    return blocks.room_below(Priority.LIKELY) + dearer - blocks.promised_pages


def start(
    pool: BlockPool,
    tokens: "array[int]",
    reserve: int,
    namespace: Hashable,
    guess: bool,
    branch: int,
) -> tuple[PagedStore, SequenceLengths, list[mx.array] | None]:
    """A store on the longest stored prefix, its lengths, and the checkpoint there.

    `branch` is where the tokens part from a sequence on disk, or 0.
    """
    hit = found = find(pool, tokens, namespace)
    stop, room = len(tokens) + reserve if reserve or guess else 0, room_to_start(pool, hit, guess)
    if (n_pages := pages_to_start(pool, hit, stop)) > room:
        # A hit on a sliding layer holds its old window beside the one that is promised.
        hit = find(pool, tokens[:0], namespace)
        if guess or (reserve and pages_to_start(pool, hit, stop) > room):
            wanted = f"Reserving room for {len(tokens):,} tokens and {reserve:,} more"
            raise pool.arenas.overflow("A guess" if guess else wanted, n_pages, room)
    row, layout = pool.empty_row(), pool.arenas.layout
    landmarks = Landmarks(prompt_end=len(tokens), guess=True)
    if not guess:
        landmarks = conversations.follow(pool.index, found, tokens.tobytes())
    if branch > max(hit.n_tokens + NEAR, landmarks.branch):  # The disk lacks the state there.
        landmarks = landmarks._replace(branch=branch, common=(*landmarks.common, branch))
    row.landmarks = landmarks._replace(reused=hit.n_tokens)
    oldest_of: dict[Retention, int] = {}
    for table, blocks, oldest in zip(row.tables, hit.blocks, hit.oldest, strict=True):
        table.start_from(blocks, max(oldest // BLOCK_TOKENS - table.n_kept, 0))
        oldest_of[table.retention] = max(oldest, oldest_of.get(table.retention, 0))
    if stop:
        row.reserve(hit.n_tokens, stop)
    store = PagedStore(pool, [row], [pool.origin(namespace)])
    layer_lens = {r: LayerLengths(r, (hit.n_tokens,), (oldest,)) for r, oldest in oldest_of.items()}
    seq_lens = SequenceLengths([layer_lens[spec.retention] for spec in layout.layers])
    if (state := hit.checkpoint) is None:
        return store, seq_lens, None
    row.keep_checkpoints([state])  # Another sequence may replace it before this one is stored.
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
) -> tuple[Stored, Landmarks] | None:
    """Put a one-row sequence in the index, and end its store, which no cache uses any more.

    Returns what was stored, unless that is nothing or a guess.
    """
    pool, row, guess = store.pool, store.rows[0], store.rows[0].landmarks.guess
    row.reserve(0, None)
    if state is not None:
        checkpoints.store(
            pool, row, len(tokens), state, Priority.LIKELY if guess else Priority.NEEDED
        )
    end, blocks, states = _confirmed(pool, row, len(tokens))
    if not end:
        return None
    index, text, n_exact = pool.index, tokens[:end].tobytes(), row.landmarks.n_exact(end)
    line = index.add(key, text, blocks, states, n_exact, guess)
    if guess:
        eviction.rate_guess(index, index.find(key, text))
        return None
    # A repeat must go on from this sequence's checkpoint, and not from another's just after it.
    own = max(
        row.landmarks.reused, n_exact - NEAR, *(c.offset for c in states if c.offset <= n_exact)
    )
    for node, other in takewhile(
        lambda x: x[1].offset > own, checkpoints_on(line, text, n_exact * index.recurrent)
    ):
        index.forget(node, other.block)
    landmarks = conversations.record(index, line, text, row.landmarks, shared)
    pool.unregister(store.key)
    eviction.rate(index, line, text, landmarks)
    return Stored(index.retentions, index.recurrent, text, line, end), landmarks


def _confirmed(
    pool: BlockPool, row: PagedRow, n_tokens: int
) -> tuple[int, list[list[int]], list[Checkpoint]]:
    """The tokens, blocks and checkpoints of a row that the device has written, and are finite."""
    blocks = [table.publishable() for table in row.tables]
    end = finite.n_tokens(pool, blocks, n_tokens)
    states = [c for c in row.surviving_checkpoints() if c.offset <= end]
    sound = [checkpoint for checkpoint in states if finite.is_finite(pool, checkpoint)]
    pool.arenas.errors.confirm()
    if row.device_errors != pool.arenas.errors.count:
        return 0, [], []
    if flaws := [c.offset for c in states if c not in sound] + [end] * (end < n_tokens):
        log.warning(
            "A sequence of %d tokens has an infinity or a NaN at offset %d, so that part is not "
            "stored. If the model runs in float16, try bfloat16.",
            n_tokens,
            min(flaws),
        )
    return end, [own[: n_blocks(end)] for own in blocks], sound
