"""How layers share pages, so that one budget serves every kind of layer.

Layers are dealt out among *arenas*, each one buffer. A *page* is one index into all arenas at
once. A *block* is BLOCK_TOKENS tokens of all the layers of one kind, and takes as many pages as
its *pieces* fill. A piece is some tokens of one layer, head after head. With 4 sliding layers
whose tokens are half the size of those of 2 global ones:

                               arena 0              arena 1
    sliding block   page 7     layer 0, layer 3     layer 1, layer 4
    global block    page 5     layer 2              layer 5

A piece is a whole block's tokens, or a half, a quarter and so on where that wastes less.
"""

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..spec.layout import LayerSpec, Layout
from ..spec.retention import BLOCK_TOKENS

_PIECE_TOKENS = (16, 8, 4, 2, 1)
_MOST_ARENAS_TRIED = 32
_TYPICAL_TOKENS = 16_384
_DENSE_ENOUGH = 0.95, 0.95  # Packings this good are told apart by other merits.
MAX_RECORDS = 2**31 - 1
"""In one arena, since page tables number them in 32 bits."""

Pages = TypeVar("Pages", int, NDArray[np.int64])
_Census = tuple[tuple[LayerSpec, int], ...]


class Packing(NamedTuple):
    """How the blocks of one kind lie in each arena."""

    n_layers: int
    piece_tokens: int
    pieces_per_page: int
    n_pages: int


class Place(NamedTuple):
    arena: int
    member: int
    """Which of its kind's layers in that arena this one is."""


def _pack(spec: LayerSpec, n_layers: int, page_bytes: int) -> Packing | None:
    """In the fewest pages, and then in the largest pieces."""
    size = spec.format.record_bytes
    # Records are numbered from the arena's start, so a page begins with the first whole one.
    n_records = (page_bytes - size + math.gcd(page_bytes, size)) // size
    packings = [
        Packing(n_layers, tokens, per_page, -(-n_layers * BLOCK_TOKENS // tokens // per_page))
        for tokens in _PIECE_TOKENS
        if (per_page := n_records // (spec.heads * tokens)) > 0
    ]
    return min(packings, key=lambda packing: packing.n_pages, default=None)


def _page_sizes(census: _Census, n_arenas: int, thorough: bool) -> Iterator[int]:
    """Sizes that some kind fills exactly, and one that every kind fits."""
    yield 2 * BLOCK_TOKENS * max(spec.token_bytes for spec, _ in census)
    for spec, count in sorted(census, key=lambda pair: -pair[0].token_bytes * pair[1])[:4]:
        n_tokens = -(-count // n_arenas) * BLOCK_TOKENS
        shares = {-(-n_tokens // n_pages) for n_pages in range(1, 9)}.union(_PIECE_TOKENS)
        for tokens in shares.union(range(1, 65)) if thorough else shares:
            yield spec.token_bytes * tokens
            if thorough:  # With room to align the first record.
                yield spec.token_bytes * tokens + spec.format.record_bytes


def _density(census: _Census, block_bytes: list[int]) -> tuple[float, float]:
    """The share of a typical context that its unpadded bytes hold, and the same of windows."""
    exact, taken = {True: 0.0, False: 0.0}, {True: 0.0, False: 0.0}
    for (spec, count), n_bytes in zip(census, block_bytes, strict=True):
        bounded, n_tokens = spec.retention.bounded, spec.retention.slots(_TYPICAL_TOKENS)
        exact[bounded] += n_tokens * count * spec.token_bytes
        taken[bounded] += n_tokens * n_bytes / BLOCK_TOKENS
    windows = exact[True] / taken[True] if exact[True] else 1
    if not exact[False]:
        return windows, windows
    return (exact[False] + exact[True] - taken[True]) / taken[False], windows


@lru_cache(maxsize=64)
def _choose(census: _Census, least_arenas: int) -> tuple[int, int, list[Packing]]:
    """The number of arenas, the bytes of a page in each, and every kind's packing."""
    most = max(count for _, count in census)
    counts = {most, *range(min(least_arenas, most), min(most, _MOST_ARENAS_TRIED))}
    options: list[tuple[tuple[float, ...], tuple[int, int, list[Packing]]]] = []
    for thorough, n_arenas in product((False, True), sorted(counts)):
        if thorough and any(merit[:2] == _DENSE_ENOUGH for merit, _ in options):
            break
        for page_bytes in set(_page_sizes(census, n_arenas, thorough)):
            found = [_pack(spec, -(-count // n_arenas), page_bytes) for spec, count in census]
            if len(packings := list(filter(None, found))) < len(census):
                continue
            density = _density(census, [p.n_pages * page_bytes * n_arenas for p in packings])
            piece = min(packing.piece_tokens for packing in packings)
            n_pages = sum(packing.n_pages for packing in packings)
            # More arenas make smaller buffers, and growth copies one at a time.
            merit = *map(min, density, _DENSE_ENOUGH), min(piece, 8), n_arenas, piece, *density
            options.append(((*merit, -n_pages, -page_bytes), (n_arenas, page_bytes, packings)))
    return max(options, key=lambda option: option[0])[1]


class Geometry:
    def __init__(self, layout: Layout, max_bytes: int, largest_buffer: int) -> None:
        self._kinds = layout.kinds
        self.unit = math.gcd(*(spec.format.record_bytes for spec in layout.kinds))
        """Every record, and every page, is a whole number of these bytes."""
        largest_buffer = min(largest_buffer, MAX_RECORDS * self.unit)
        census = tuple(Counter(layout.layers).items())
        self.n_arenas, self.arena_page_bytes, self.packings = _choose(
            census, -(-max_bytes // largest_buffer)
        )
        self.page_bytes = self.n_arenas * self.arena_page_bytes
        self.block_pages = [packing.n_pages for packing in self.packings]

        self.places: list[Place] = []
        seen = [0] * len(layout.kinds)
        for kind in layout.kind_of:
            member, arena = divmod(seen[kind], self.n_arenas)
            self.places.append(Place(arena, member))
            seen[kind] += 1

    def pieces_in_time(self, kind: int) -> int:
        """How many pieces a block of one layer is cut into."""
        return BLOCK_TOKENS // self.packings[kind].piece_tokens

    def page_start(self, kind: int, page: Pages) -> Pages:
        """The number of the first whole record in a page."""
        return -(-page * self.arena_page_bytes // self._kinds[kind].format.record_bytes)

    def shifts(self, kind: int) -> bool:
        """Whether that record begins at another byte in one page than in the next."""
        return self.arena_page_bytes % self._kinds[kind].format.record_bytes > 0

    def first_records(self, kind: int, pages: NDArray[np.int32]) -> NDArray[np.int32]:
        """From [blocks, pages], the first record of each piece: [pieces in time, members]."""
        spec, packing = self._kinds[kind], self.packings[kind]
        pieces = np.arange(packing.n_layers * BLOCK_TOKENS // packing.piece_tokens)
        page, place = np.divmod(pieces, packing.pieces_per_page)
        starts = self.page_start(kind, pages.astype(np.int64))
        records = starts[:, page] + place * spec.heads * packing.piece_tokens
        return records.astype(np.int32).reshape(-1, packing.n_layers)
