"""Copies between a pool's blocks and the bytes of a file.

Callers hold the pool's lock, and submit the launches before they let it go.

A file's rows are [layers of the kind, heads, tokens, record], whatever the pool's geometry.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..spec.formats import Records, dtype_name
from ..spec.layout import Layout
from ..spec.retention import BLOCK_TOKENS
from ..storage.arenas import Arenas, packed_bytes
from ..storage.rows import ArraySpecs
from ..targets.base import Allocation
from ..targets.plan import Run

_DTYPES = {dtype_name(x): x for x in vars(mx).values() if isinstance(x, mx.Dtype)}


class Stretch(NamedTuple):
    """The first tokens of a block, and where they begin among a file's."""

    block: int
    slot: int
    n_tokens: int


class Copy(NamedTuple):
    """Data that is on its way out of the pool. Any thread may finish it, without the lock."""

    parts: list[tuple[Allocation, int]]
    """Each with the number of its bytes that count."""
    record_format: Records

    def finished(self, arenas: Arenas) -> list[memoryview]:
        with arenas.errors.watching():
            arrays = [arenas.target.surrender(a, self.record_format) for a, _ in self.parts]
            flat: list[Any] = [array.reshape(-1).view(mx.uint8) for array in arrays]
            mx.eval(flat)
        arenas.errors.confirm()
        return [memoryview(x)[:size] for x, (_, size) in zip(flat, self.parts, strict=True)]


def _started(arenas: Arenas, parts: list[tuple[Allocation, int]], record_format: Records) -> Copy:
    arenas.submit([allocation.ticket for allocation, _ in parts])  # Nobody else could.
    return Copy(parts, record_format)


def token_bytes(layout: Layout, kind: int) -> int:
    return layout.kind_of.count(kind) * layout.kinds[kind].token_bytes


def specs_to_json(specs: ArraySpecs) -> list[Any]:
    return [[list(shape), dtype_name(dtype)] for shape, dtype in specs]


def specs_from_json(arrays: Sequence[Any]) -> ArraySpecs:
    return tuple((tuple(shape), _DTYPES[name]) for shape, name in arrays)


def state_bytes(specs: ArraySpecs) -> int:
    return packed_bytes(math.prod(shape) * dtype.size for shape, dtype in specs)


def _layers(
    arenas: Arenas, kind: int, stretches: Sequence[Stretch], inwards: bool = False
) -> Iterator[tuple[Allocation, list[tuple[Run, Run]]]]:
    """For each layer of a kind, its arena, and the moves from there to the file or back."""
    geometry, size = arenas.geometry, arenas.geometry.packings[kind].piece_tokens
    pages = arenas.blocks.pages[np.array([stretch.block for stretch in stretches])]
    pieces = [
        (i * BLOCK_TOKENS // size + at // size, Run(0, slot + at, min(size, n_tokens - at)))
        for i, (_, slot, n_tokens) in enumerate(stretches)
        for at in range(0, n_tokens, size)
    ]
    of_member = [
        [(Run(0, records[piece], run.length, size), run) for piece, run in pieces]
        for records in geometry.first_records(kind, pages).T.tolist()
    ]
    if inwards:
        of_member = [[(packed, run) for run, packed in moves] for moves in of_member]
    for own, place in zip(arenas.layout.kind_of, geometry.places, strict=True):
        if own == kind:
            yield arenas.allocations[place.arena], of_member[place.member]


def rows_out(arenas: Arenas, kind: int, blocks: Sequence[int], n_tokens: int) -> Copy:
    spec, target, parts = arenas.layout.kinds[kind], arenas.target, []
    slots = range(0, n_tokens, BLOCK_TOKENS)
    stretches = [
        Stretch(block, slot, min(BLOCK_TOKENS, n_tokens - slot))
        for block, slot in zip(blocks, slots, strict=True)
    ]
    for arena, moves in _layers(arenas, kind, stretches):
        packed = target.allocate(spec.heads, n_tokens, spec.format)
        target.transfer(arena, packed, moves, spec.heads, spec.format)
        parts.append((packed, n_tokens * spec.token_bytes))
    return _started(arenas, parts, spec.format)


def state_out(arenas: Arenas, block: int, specs: ArraySpecs) -> Copy:
    shares, n_bytes = arenas.copy_out(block), state_bytes(specs)
    each = len(arenas.blocks.pages_of(block)) * arenas.geometry.arena_page_bytes
    sizes = [min(each, max(n_bytes - i * each, 0)) for i in range(len(shares))]
    return _started(arenas, list(zip(shares, sizes, strict=True)), arenas.page_format)


def as_records(layout: Layout, kind: int, data: mx.array) -> mx.array:
    spec = layout.kinds[kind]
    shape = layout.kind_of.count(kind), spec.heads, -1, spec.format.record_bytes
    return data.reshape(shape).view(spec.format.record_dtype)


def rows_in(
    arenas: Arenas, kind: int, layers: mx.array, stretches: Sequence[Stretch]
) -> list[mx.array]:
    """Returns the tickets to evaluate before the memory of `layers` is written again."""
    spec, target, tickets = arenas.layout.kinds[kind], arenas.target, []
    moves = _layers(arenas, kind, stretches, inwards=True)
    for records, (arena, own) in zip(layers, moves, strict=True):
        source = target.adopt(records)
        target.transfer(source, arena, own, spec.heads, spec.format)
        tickets.append(source.ticket)
    return tickets
