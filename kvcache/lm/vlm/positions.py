"""Learn each row's shift from the positions that mlx-vlm gives a prompt."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from ...model.cache import ModelCache
from .arguments import Arguments


def note_deltas(cache: ModelCache, deltas: mx.array, offsets: list[int]) -> None:
    """`deltas` are the shifts from these offsets on: one for each row, or one for all."""
    each = np.resize(np.array(deltas), cache.n_rows).tolist()
    rows = zip(cache.shifts, offsets, each, strict=True)
    cache.shifts = tuple(own.then([(offset, shift)]) for own, offset, shift in rows)


def note(cache: ModelCache, model: Any, given: Arguments, n_tokens: int) -> None:
    """In a pass, after the model has had these arguments."""
    offsets = list(cache.current.offsets)
    counts = cache.real_lengths(n_tokens) or [n_tokens] * cache.n_rows
    positions, deltas = given.get("position_ids"), given.get("rope_deltas")
    if positions is None:  # The model has worked them out, or found them in itself.
        positions = None if any(offsets) or cache.batched else getattr(model, "_position_ids", None)
        deltas = getattr(model, "_rope_deltas", None) if deltas is None else deltas
    if positions is not None and positions.shape[-1] > n_tokens:  # They are the whole prompt's.
        stop = offsets[0] + n_tokens
        deltas = deltas if positions.shape[-1] <= stop else None
        positions = positions[..., offsets[0] : stop]
    if positions is not None and positions.shape[-2:] == (cache.n_rows, n_tokens):
        by_row = np.array(positions).reshape(-1, cache.n_rows, n_tokens).swapaxes(0, 1)
        rows = zip(cache.shifts, by_row, offsets, counts, strict=True)
        cache.shifts = tuple(own.then(_changes(x[:, :n], offset)) for own, x, offset, n in rows)
        starts = zip(cache.group_starts, by_row, offsets, counts, strict=True)
        cache.group_starts = tuple(
            own.then(offset, x[:, :n], cache.shape.index_group) if (x != x[0]).any() else own
            for own, x, offset, n in starts
        )
    if deltas is not None:
        note_deltas(cache, deltas, [offset + n for offset, n in zip(offsets, counts, strict=True)])


def _changes(positions: np.ndarray, offset: int) -> Iterator[tuple[int, int]]:
    """From `[axes, tokens]`. Text has the same position on every axis."""
    if not (n_tokens := positions.shape[1]):
        return
    text = np.flatnonzero((positions == positions[0]).all(axis=0))
    shifts = positions[0, text] - text - offset
    new = np.diff(shifts, prepend=shifts[:1] - 1) != 0
    yield from zip((offset + text[new]).tolist(), shifts[new].tolist(), strict=True)
    yield offset + n_tokens, int(positions.max()) + 1 - offset - n_tokens
