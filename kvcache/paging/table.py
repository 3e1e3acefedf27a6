"""A batch's page table on the device, kept current at a cost that its size does not set."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..targets.uploads import Upload
from .chain import Chain, as_numpy

_SMALL = 512  # Up to so many entries, sending a table whole is less work than a patch.


class PageTable:
    """[rows, columns, lanes] page numbers for one kind of layer.

    It is an ordinary MLX value, so a launch that is still pending keeps the version it was given.
    """

    def __init__(self, chains: Sequence[Chain], upload: Upload) -> None:
        self._chains, self._upload = chains, upload
        self.array: mx.array | None = None
        self._stale: dict[int, int] = {}

    def changed(self, row: int, first_column: int) -> None:
        self._stale[row] = min(self._stale.get(row, first_column), first_column)

    def current(self) -> mx.array:
        array, stale = self.array, self._stale
        if array is not None and not stale:
            return array
        if (
            array is None
            or array.size <= _SMALL
            or any(len(self._chains[row].blocks) > array.shape[1] for row in stale)
        ):
            self.array = self._whole()
        else:
            self.array = self._patched(array)
        stale.clear()
        return self.array

    def _whole(self) -> mx.array:
        chains = self._chains
        pages, lanes = chains[0].allocator.pages, chains[0].lanes
        width = max(8, 1 << max(len(chain.blocks) for chain in chains).bit_length())
        table = np.zeros((len(chains), width, lanes), np.int32)
        for row, chain in enumerate(chains):
            table[row, : len(chain.blocks)] = pages[as_numpy(chain.blocks), :lanes]
        return self._upload(table.ravel()).reshape(table.shape)

    def _patched(self, array: mx.array) -> mx.array:
        places: list[int] = []
        blocks: list[int] = []
        _, width, lanes = array.shape
        for row, first in self._stale.items():
            chain = self._chains[row]
            places += range(row * width + first, row * width + len(chain.blocks))
            blocks += chain.blocks[first:]
        if not places:
            return array
        flat = array.reshape(-1, lanes)
        pages = self._chains[0].allocator.pages[blocks, :lanes]
        sent = self._upload(np.concatenate([places, pages.ravel()], dtype=np.int32))
        flat[sent[: len(places)]] = sent[len(places) :].reshape(pages.shape)
        return flat.reshape(array.shape)
