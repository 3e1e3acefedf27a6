"""A batch's page table on the device, kept current at the cost of what changes."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..targets.uploads import resident
from .chain import Chain, as_numpy


class PageTable:
    """[rows, columns, lanes] page numbers for one kind of layer.

    It is an ordinary MLX value, so a launch that is still pending keeps the version it was given.
    """

    def __init__(self, chains: Sequence[Chain]) -> None:
        self._chains = chains
        self._array: mx.array | None = None
        self._stale: dict[int, int] = {}

    def changed(self, row: int, first_column: int) -> None:
        self._stale[row] = min(self._stale.get(row, first_column), first_column)

    def current(self) -> mx.array:
        if self._array is not None and not self._stale:
            return self._array
        chains = self._chains
        pages, lanes = chains[0].allocator.pages, chains[0].lanes
        stale, self._stale = self._stale, {}
        if self._array is None or any(
            len(chains[row].blocks) > self._array.shape[1] for row in stale
        ):
            width = max(8, 1 << max(len(chain.blocks) for chain in chains).bit_length())
            table = np.zeros((len(chains), width, lanes), np.int32)
            for row, chain in enumerate(chains):
                table[row, : len(chain.blocks)] = pages[as_numpy(chain.blocks), :lanes]
            self._array = resident(mx.array(table))
        else:
            places: list[int] = []
            blocks: list[int] = []
            width = self._array.shape[1]
            for row, first in stale.items():
                places += range(row * width + first, row * width + len(chains[row].blocks))
                blocks += chains[row].blocks[first:]
            if places:
                flat = self._array.reshape(-1, lanes)
                flat[mx.array(places)] = mx.array(pages[blocks, :lanes])
                self._array = flat.reshape(self._array.shape)
        return self._array
