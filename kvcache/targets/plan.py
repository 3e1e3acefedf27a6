"""What a launch needs to know about where tokens lie. Mirrors placement.h.

Storage is an array of *strips*, [strips, slots, words]: a strip holds one head's records for a
whole row. A pool's storage is pages instead: see storage/geometry.py.

Positions in a plan are *local*: the gap between the kept tokens and the oldest token that the
call's first query sees is closed up. With window 4 and keep 1, a call at offset 1000:

    position   0  998  999 | 1000 1001
    local      0    1    2 |    3    4        start 3, count 2

A local position below `keep` is its own slot. Any other is `phase` slots further on.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from ..spec.layout import LayerSpec


class RowPlan(NamedTuple):
    row: int
    """The row of storage, or of the page table."""
    start: int
    count: int  # type: ignore[assignment]
    phase: int
    skip_from: int = 0
    skip_to: int = 0
    """The call's tokens in range(skip_from, skip_to) are not stored."""


class Run(NamedTuple):
    """Consecutive records of a layer's first head, from number `strip * pitch + slot`."""

    strip: int
    slot: int
    length: int
    pitch: int = 0
    """The records from one head to the next. 0 stands for the allocation's own strips."""


@dataclass(slots=True)
class Plan:
    """One call, for every layer of a kind."""

    spec: LayerSpec
    rows: list[RowPlan]
    table: mx.array | None = None
    """On a pool: the first record of each piece, [rows, pieces in time, layers in an arena]."""
    piece_tokens: int = 0
    follows_write: bool = False
    """For a gather: whether its call has just written to the layer."""
    prepared: dict[str, Any] = field(default_factory=dict)
    """By operation, what the first layer worked out from this plan, kept for the others."""
    launches: dict[str, Any] = field(default_factory=dict)
    """By operation, what later steps share while their calls have the same shapes."""


def ring_runs(first: int, stop: int, keep: int, phase: int, slots: int) -> list[tuple[int, int]]:
    """The (slot, length) runs that hold the local positions from `first` up to `stop`."""
    turn = slots - phase  # the first position that has come round
    pieces = (
        (first, min(stop, keep), 0),
        (max(first, keep), min(stop, turn), phase),
        (max(first, keep, turn), stop, phase - (slots - keep)),
    )
    runs: list[tuple[int, int]] = []
    for low, high, shift in pieces:
        if low < high and runs and sum(runs[-1]) == low + shift:
            runs[-1] = runs[-1][0], runs[-1][1] + high - low
        elif low < high:
            runs.append((low + shift, high - low))
    return runs
