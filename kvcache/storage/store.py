"""What a placement must do: say where each token lies, and make room for more."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from typing import Any, TypeVar

import mlx.core as mx

from ..errors import StepError
from ..spec.device import refuse_transforms
from ..spec.layout import Layout
from ..spec.lengths import REWINDING, SequenceLengths
from ..spec.origin import Origin
from ..targets.base import Region, Target
from ..targets.plan import Plan, RowPlan, Run

T = TypeVar("T")


@lru_cache(maxsize=1)
def _whole_rows(first: int, starts: tuple[int, ...], counts: tuple[int, ...]) -> list[RowPlan]:
    """Of a layer that keeps every token. A sparse layer's step has five plans of the same rows."""
    rows = enumerate(zip(starts, counts, strict=True), first)
    return [RowPlan(row, start, count, 0) for row, (start, count) in rows]


class Store(ABC):
    """The storage of one cache."""

    layout: Layout
    target: Target
    regions: list[Region]
    reserve: int | None
    guard: AbstractContextManager[Any]
    """Held around everything that touches storage."""
    origins: list[Origin | None]
    """Per row. Rows that no pool has opened have none."""
    state_bytes = 0
    """Recurrent state that the cache's user holds beside it."""
    moves = 0
    """Changes whenever stored tokens change their place, so that plans are outdated."""
    pool: Any = None
    shared = False
    """Whether other caches, maybe on other threads, launch on the same allocations."""
    running = False
    """Whether a caller has the guard, and answers for submitting what is launched."""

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

    def islands(self, kind: int, plan: Plan) -> list[Plan]:
        """Further plans for a write: of the stretches that have slots within what `plan` skips."""
        return []

    @abstractmethod
    def overruns(self, kind: int, count: int) -> bool:
        """Whether the write that has room now skips tokens, or replaces some that it sees."""

    @abstractmethod
    def runs(self, layer: int, row: int, positions: range) -> list[Run]:
        """Where some held positions lie. They are all kept ones, or none is."""

    @abstractmethod
    def plan_of(self, kind: int, rows: list[RowPlan]) -> Plan: ...

    @abstractmethod
    def allocate(self, starts: Sequence[int], counts: Sequence[int], capacity: int) -> None:
        """Make sure that every layer can take these tokens, or raise and change nothing."""

    @abstractmethod
    def deallocate(self, seq_lens: SequenceLengths) -> None:
        """Let go of what `seq_lens`, which is between steps, no longer holds."""

    @abstractmethod
    def fit(self, seq_lens: SequenceLengths, capacity: int) -> None:
        """Make room, in an empty store, for exactly what `seq_lens` holds."""

    @abstractmethod
    def of_rows(
        self,
        rows: Sequence[tuple[Any, int]],
        seq_lens: SequenceLengths,
        capacity: int,
        moving: bool,
    ) -> "Store":
        """A new store with copies of these (store, row) pairs, whose lengths are `seq_lens`.

        `moving` says that the sources are about to be dropped.
        """

    def extend_to(self, capacity: int) -> None:  # noqa: B027
        """Follow a new capacity, if storage is allocated ahead of need."""

    def even_out(self) -> None:  # noqa: B027
        """Finish a growth that is being spread over several steps."""

    def close(self) -> None:  # noqa: B027
        """Give back what is shared with other caches."""

    def exclusively(self, action: Callable[[], T]) -> T:
        """Run `action` with the storage to itself, and submit its launches even if it fails."""
        with self.guard:
            try:
                result = action()
                self.submit()
            except BaseException:
                self.submit()
                raise
        return result

    def hold(self, action: Callable[..., T], args: Any, kwargs: Any) -> T:
        """Run a part of a step. What it launches is submitted only if others may need it."""
        if self.running:
            return action(*args, **kwargs)
        refuse_transforms()
        with self.guard:
            try:
                self.running = True
                result = action(*args, **kwargs)
                self.running = False
                if self.shared:
                    self.submit()
            except BaseException:
                self.running = False
                self.abandon()
                raise
        return result

    def abandon(self) -> None:
        """After a call has failed: leave no launch pending that only this thread could start."""
        with suppress(ValueError):  # Under a transform, where nothing was launched.
            self.submit()

    def settle(self, seq_lens: SequenceLengths, offsets: Sequence[int], submit: bool) -> None:
        """End any step, with every layer at `offsets`."""
        with self.guard:
            if submit:
                self.submit()
            seq_lens.interrupted = REWINDING
            seq_lens.move_to(offsets)
            self.deallocate(seq_lens)
            seq_lens.interrupted = None

    def tickets(self) -> list[mx.array]:
        return [region.allocation.ticket for region in self.regions]

    def submit(self, outputs: Sequence[mx.array] = ()) -> None:
        """Schedule all pending work, since only this thread could evaluate it later."""
        try:
            self.target.schedule([*outputs, *self.tickets()])
        except RuntimeError as error:
            if "in current thread" not in str(error):
                raise
            raise StepError(
                "Another thread left this cache in mid-step, and MLX lets only that thread finish "
                "its writes. Call trim(0) there, or make a new cache. A step inside run_step() is "
                "safe from this."
            ) from None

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
        if not retention.bounded:
            return self.plan_of(kind, [*_whole_rows(first_row, tuple(starts), tuple(counts))])
        keep, rows = retention.keep, []
        for row, (start, count) in enumerate(zip(starts, counts, strict=True), first_row):
            origin = retention.oldest_seen(start)
            gap, skip = origin - keep, (0, 0)
            if writing:
                skip = self.skipped(kind, row, start, count)
                origin = max(keep, start + skip[1])
            phase = self.slot_of(kind, row, origin) - (origin - gap)
            rows.append(RowPlan(row, start - gap, count, phase, *skip))
        return self.plan_of(kind, rows)
