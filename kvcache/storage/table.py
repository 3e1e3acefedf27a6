"""A batch's page table on the device, kept current by sending only what has changed."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .arenas import Arenas
from .block_table import BlockTable
from .blocks import NO_BLOCKS

_LEAST_WIDTH = 16  # blocks
_SMALL = 512  # Up to so many entries, sending a table whole is less work than a patch.


class PageTable:
    """The first record of each piece of one kind of layer: [rows, pieces in time, members].

    It is an ordinary MLX value, so a launch that is still pending keeps the version it was given.
    """

    def __init__(self, arenas: Arenas, kind: int, chains: Sequence[BlockTable]) -> None:
        self._arenas, self._kind, self._chains = arenas, kind, chains
        self.array: mx.array | None = None
        self._moves = -1
        self._sent: Sequence[tuple[object, NDArray[np.int32]]] = []
        """Per row, the chain's blocks and their pages, as the array has them."""

    def current(self) -> mx.array:
        array, sent, moves = self.array, self._sent, self._arenas.moves
        if array is None or moves != self._moves:
            array, sent = None, [(None, self._pages(NO_BLOCKS))] * len(self._chains)
        now = [
            known if known[0] is chain.blocks else (chain.blocks, self._pages(chain.blocks))
            for known, chain in zip(sent, self._chains, strict=True)
        ]
        changed = [row for row, known in enumerate(sent) if known is not now[row]]
        if array is not None and not changed:
            return array
        per_block = self._arenas.geometry.pieces_in_time(self._kind)
        longest = max(len(pages) for _, pages in now)
        if array is None or array.size <= _SMALL or longest * per_block > array.shape[1]:
            array = self._whole([pages for _, pages in now], longest, per_block)
        else:
            array = self._patched(array, {r: (sent[r][1], now[r][1]) for r in changed}, per_block)
        self.array, self._sent, self._moves = array, now, moves
        return array

    def _pages(self, blocks: NDArray[np.int64]) -> NDArray[np.int32]:
        return self._arenas.blocks.pages[blocks, : self._chains[0].block_pages]

    def _whole(self, rows: list[NDArray[np.int32]], longest: int, per_block: int) -> mx.array:
        geometry = self._arenas.geometry
        width = _LEAST_WIDTH * per_block
        while width <= longest * per_block:
            width *= 4  # A table's shape is part of a trace, so there are few.
        table = np.zeros((len(rows), width, geometry.packings[self._kind].n_layers), np.int32)
        for row, pages in enumerate(rows):
            table[row, : len(pages) * per_block] = geometry.first_records(self._kind, pages)
        return self._arenas.target.upload(table)

    def _patched(
        self, array: mx.array, changes: dict[int, tuple[np.ndarray, np.ndarray]], per_block: int
    ) -> mx.array:
        places, pages = [], []
        _, width, members = array.shape
        for row, (old, new) in changes.items():
            n = min(len(old), len(new))
            differing = np.flatnonzero(old[:n] != new[:n])
            first = differing[0] // old.shape[1] if len(differing) else n
            places.append(row * width + np.arange(first * per_block, len(new) * per_block))
            pages.append(new[first:])
        records = self._arenas.geometry.first_records(self._kind, np.concatenate(pages))
        if not len(records):
            return array
        sent = self._arenas.target.upload(
            np.concatenate([*places, records.ravel()], dtype=np.int32)
        )
        flat = array.reshape(-1, members)
        flat[sent[: len(records)]] = sent[len(records) :].reshape(records.shape)
        return flat.reshape(array.shape)
