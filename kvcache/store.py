"""What a placement must do: say where each token lies, and make room for more."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx

from .layout import Layout
from .plan import Plan, RowPlan, Run
from .positions import Ledger, Retention
from .targets.base import Region, Target


class Store(ABC):
    """The storage of one cache."""

    layout: Layout
    target: Target
    regions: list[Region]
    reserve: int | None
    guard: AbstractContextManager[Any]
    """Held around everything that touches storage."""
    arenas: Any = None
    """What this store shares with the other caches of its pool, if it has one."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def layer_bytes(self, layer: int) -> int: ...

    @abstractmethod
    def slot_of(self, kind: int, row: int, position: int) -> int:
        """The slot of a position past the kept ones."""

    @abstractmethod
    def skipped(self, kind: int, row: int, start: int, count: int) -> tuple[int, int]:
        """The range of a write's tokens that there is no slot for."""

    @abstractmethod
    def longest_harmless_write(self, retention: Retention) -> int:
        """The most tokens that are all stored at once, in slots that their queries do not read."""

    @abstractmethod
    def runs(self, layer: int, row: int, positions: range) -> list[Run]:
        """Where some held positions lie. They are all kept ones, or none is."""

    @abstractmethod
    def plan_of(self, kind: int, rows: list[RowPlan]) -> Plan: ...

    @abstractmethod
    def secure(self, starts: Sequence[int], counts: Sequence[int], capacity: int) -> None:
        """Make sure that every layer can take these tokens, or raise and change nothing."""

    @abstractmethod
    def settle(self, ledger: Ledger) -> None:
        """Let go of what `ledger`, which is between steps, no longer holds."""

    @abstractmethod
    def fit(self, ledger: Ledger, capacity: int) -> None:
        """Make room, in an empty store, for exactly what `ledger` holds."""

    @abstractmethod
    def of_rows(
        self, rows: Sequence[tuple[Any, int]], ledger: Ledger, capacity: int, moving: bool
    ) -> "Store":
        """A new store with copies of these (store, row) pairs, whose progress is `ledger`.

        `moving` says that the sources are about to be dropped.
        """

    def extend_to(self, capacity: int) -> None:  # noqa: B027
        """Follow a new capacity, if storage is allocated ahead of need."""

    def close(self) -> None:  # noqa: B027
        """Give back what is shared with other caches."""

    def tickets(self) -> list[mx.array]:
        return [region.allocation.ticket for region in self.regions]

    def hand_over(self, outputs: Sequence[mx.array] = ()) -> None:
        """Schedule all pending work, since only this thread could evaluate it later."""
        self.target.schedule([*outputs, *self.tickets()])

    def plan(
        self,
        kind: int,
        starts: Sequence[int],
        counts: Sequence[int],
        writing: bool = False,
        first_row: int = 0,
    ) -> Plan:
        """A plan for `counts` tokens from `starts`: to write them, or to read all they see."""
        retention = self.layout.kinds[kind].retention
        keep, rows = retention.keep, []
        for row, (start, count) in enumerate(zip(starts, counts, strict=True), first_row):
            if retention.window is None:
                rows.append(RowPlan(row, start, count, 0))
                continue
            origin = retention.oldest_seen(start)
            gap, skip = origin - keep, (0, 0)
            if writing:
                skip = self.skipped(kind, row, start, count)
                origin = max(keep, start + skip[1])
            phase = self.slot_of(kind, row, origin) - (origin - gap)
            rows.append(RowPlan(row, start - gap, count, phase, *skip))
        return self.plan_of(kind, rows)
