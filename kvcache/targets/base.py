"""What a target must do: hold records, and write, read and move them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ..spec.formats import Records
from ..spec.layout import LayerSpec
from .plan import Plan, Run

Integers = list[int] | NDArray[np.int32]


class Allocation:
    """One private buffer, [strips, slots, words], and the ticket that orders its launches."""

    __slots__ = ("__weakref__", "backlog", "buffer", "old_ticket", "ticket", "whole")

    def __init__(self, buffer: mx.array, ticket: mx.array, whole: mx.array | None = None) -> None:
        self.buffer = buffer
        self.whole = whole
        """The array behind `buffer`, where that is only a view for kernels to bind."""
        self.ticket = ticket
        """Evaluating this finishes all work on the buffer."""
        self.old_ticket: mx.array | None = None
        self.backlog = 0


@dataclass(slots=True)
class Region:
    """Where one layer's records lie."""

    allocation: Allocation
    member: int = 0
    """On a pool: the layer's place along the page table's last axis."""
    on_device: mx.array | None = None
    """On a pool: `member`, for the kernels."""


@dataclass(frozen=True, slots=True)
class Scoring:
    scale: float
    softcap: float | None = None
    latent: bool = False
    """Whether queries meet the key and the value side by side, and the key is what is summed."""

    @property
    def is_stock(self) -> bool:
        """Whether MLX's own attention can score this way."""
        return self.softcap is None and not self.latent


class Seen(NamedTuple):
    """Dense [rows, heads, tokens, dim] arrays of tokens, oldest first."""

    keys: mx.array
    values: mx.array
    spoils_below: mx.array | None = None
    """If screened, the arrays hold zeros for what was not finite. Such a token's entry here is the
    first position whose window no longer holds it, and any other token's is 0.
    """


MAX_BACKLOG = 64
"""Launches that may wait unevaluated on one allocation. A long write counts as several."""


def backlog_of(n_tokens: int) -> int:
    return 1 + n_tokens // 64


class Target(ABC):
    name: str

    @abstractmethod
    def allocate(self, strips: int, slots: int, record_format: Records) -> Allocation:
        """Zeroed storage. It takes memory once `buffer` is evaluated."""

    @abstractmethod
    def adopt(self, records: mx.array) -> Allocation:
        """Wrap [strips, slots, ...] records, as the source of a transfer only."""

    @abstractmethod
    def surrender(self, allocation: Allocation, record_format: Records) -> mx.array:
        """The records of an allocation that no launch will touch again."""

    @abstractmethod
    def append(self, region: Region, plan: Plan, keys: mx.array, values: mx.array) -> None: ...

    @abstractmethod
    def gather(
        self, region: Region, plan: Plan, new: Sequence[mx.array] = (), screen: bool = False
    ) -> Seen:
        """Each row's first `start + count` local positions. That number is equal for all rows.

        With `new` keys and values, the last `count` are those, as storage would give them back.
        """

    def gathered_bytes(self, plan: Plan) -> int:
        """The memory that gather() takes for each token and head of a global layer."""
        return plan.spec.format.dtype.size * sum(side.dim for side in plan.spec.format.sides)

    @abstractmethod
    def transfer(
        self,
        source: Allocation,
        target: Allocation,
        moves: Sequence[tuple[Run, Run]],
        n_strips: int,
        record_format: Records,
    ) -> None:
        """Copy runs of equal length, each over `n_strips` consecutive strips.

        The target is a pool's, or no step has run on it yet.
        """

    def paged_region(self, allocation: Allocation, member: int) -> Region:
        on_device = self.upload([member, *[0] * 7])
        mx.eval(on_device)
        return Region(allocation, member, on_device)

    def upload(self, values: Integers) -> mx.array:
        """A flat array for launches to read. It may be lazy."""
        return mx.array(values, mx.int32)

    def schedule(self, arrays: Sequence[mx.array]) -> None:
        """Start the work behind these tickets, so that any thread can take it from there."""
        mx.async_eval(arrays)

    def pace(self, running: list[mx.array], output: mx.array) -> None:  # noqa: B027
        """Start a prefill layer, and wait for an earlier one of those in `running`.

        The device then works while the host builds, and only a few layers' gathers exist at once.
        """

    def detach(self, array: mx.array) -> mx.array:
        """Make what gather() returned safe to hold while appends go on."""
        return array

    def fuses(self, spec: LayerSpec) -> bool:
        """Whether attend() covers such a layer."""
        return False

    def beats_gathering(self, n_queries: int, n_scores: int) -> bool:
        """Whether attend() is the quicker way for a long call."""
        return False

    def attend(
        self,
        region: Region,
        plan: Plan,
        scoring: Scoring,
        queries: mx.array,
        keys: mx.array | None,
        values: mx.array | None,
        sinks: mx.array | None,
    ) -> mx.array:
        """Store `keys` and `values`, if given, and attend over storage in place."""
        raise TypeError(f"The {self.name} target has no fused attention.")

    @abstractmethod
    def copy(self, x: mx.array) -> mx.array: ...

    @abstractmethod
    def saxpy(self, a: float, x: mx.array, y: mx.array) -> mx.array: ...

    @abstractmethod
    def copy_rows(
        self, src: mx.array, cache: mx.array, row_size: int, capacity: int, slot: int, rows: range
    ) -> mx.array:
        """A copy of the flat `cache` with these `rows` of `src` written round from `slot`."""
