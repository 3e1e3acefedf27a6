"""What a target must do: hold records, and write, read and move them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ..spec.formats import Format, Records
from ..spec.layout import LayerSpec
from .plan import Plan, Run

Integers = list[int] | NDArray[np.int32]


def integers_from(values: Integers) -> mx.array:
    """Row by row, as kernels read them. MLX would keep a numpy array's order."""
    return mx.array(values if isinstance(values, list) else np.ascontiguousarray(values), mx.int32)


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

    @property
    def n_strips(self) -> int:
        return len(self.buffer if self.whole is None else self.whole)

    @classmethod
    def traced(cls, buffer: mx.array, ticket: mx.array) -> "Allocation":
        """Stands for one inside mx.compile, where nothing may be evaluated."""
        allocation = cls(buffer, ticket)
        allocation.backlog = -(2**62)
        return allocation


@dataclass(slots=True)
class Region:
    """Where one layer's records lie."""

    allocation: Allocation
    member: int = 0
    """On a pool: the layer's place along the page table's last axis."""
    on_device: mx.array | None = None
    """On a pool: `member`, for the kernels."""


@dataclass(frozen=True)
class Scoring:
    scale: float
    softcap: float | None = None
    latent: bool = False
    """Whether queries meet the key and the value side by side, and the key is what is summed."""

    @cached_property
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


class Fused(Protocol):
    """The launches of one call, bound to its plan. They serve every layer of a kind."""

    sizes: Hashable
    """With the shapes of `arrays`, all that a trace of attend() depends on."""
    arrays: list[Any]

    @property
    def variant(self) -> Any:
        """That of the attention kernel. It must pass its self-test before attend() is called."""

    def attend(self, region: Any, queries: Any, keys: Any, values: Any, sinks: Any) -> Any:
        """Store `keys` and `values`, if given, and attend over storage in place."""

    def reading(self, arrays: list[Any]) -> "Fused":
        """The same launches on other `arrays`, such as a trace's inputs."""


class Choice(NamedTuple):
    """How index rows become a list. The fields are those of KVCache.choose()."""

    k: int
    block: int
    group: int
    local: int
    summed: bool
    """Whether the heads' scores are weighted and added up, or each head has a list of its own."""

    @property
    def length(self) -> int:
        return self.k + (self.group > 1)

    def n_lists(self, n_heads: int) -> int:
        return 1 if self.summed else n_heads

    def n_blocks(self, n_tokens: int) -> int:
        """Those that have an index row after so many tokens."""
        return -(-(n_tokens - n_tokens % self.group) // self.block)


class Lined(NamedTuple):
    """What the summaries of a call's index rows are made of."""

    rows: mx.array
    """[rows, 1, 1, group - 1 + tokens, dim]: those before the call, or zeros, and then its own."""
    firsts: mx.array
    """[rows, tokens]: where a group would begin that ended with the token."""
    ends: mx.array
    """[rows, 1, tokens, 1]: whether one does."""

    @staticmethod
    def sizes(
        record_format: Format, n_rows: int, group: int, n_tokens: int
    ) -> list[tuple[Sequence[int], mx.Dtype]]:
        return [
            ((n_rows, 1, 1, group - 1 + n_tokens, 2 * record_format.key_dim), record_format.dtype),
            ((n_rows, n_tokens), mx.int32),
            ((n_rows, 1, n_tokens, 1), mx.bool_),
        ]


class Listing(NamedTuple):
    """The shape of the lists that attention is given."""

    n_lists: int
    length: int
    block: int

    @property
    def n_tokens(self) -> int:
        return self.length * self.block


class Reader(NamedTuple):
    """Launches that only read storage, bound to one plan. They serve every layer of a kind."""

    launch: Callable[..., Any]
    arrays: Sequence[Any]
    sizes: Hashable
    """As in Fused, or None if no trace can hold these launches."""
    variant: Any = None

    def run(self, region: Region, *inputs: Any) -> Any:
        return self.launch(self.arrays, region, *inputs)

    def reading(self, arrays: Sequence[Any]) -> "Reader":
        return self._replace(arrays=arrays)


MAX_BACKLOG = 64
"""Launches that may wait unevaluated on one allocation. A long write counts as several."""


def backlog_of(n_tokens: int) -> int:
    return 1 + n_tokens // 64


class Target(ABC):
    name: str
    automatic = False
    """Whether these are kernels that nobody named, which may leave a call to stock attention."""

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

    @abstractmethod
    def taking(self, region: Region, plan: Plan, n_tokens: int) -> Reader:
        """gather(), for `[rows, heads, n_tokens]` local positions. Those not held give zeros.

        The layer keeps no first tokens.
        """

    @abstractmethod
    def grouping(self, region: Region, plan: Plan, group: int, n_tokens: int) -> Reader:
        """Makes a Lined of a call's `[rows, 1, n_tokens, dim]` index rows."""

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
        """An array for launches to read. It may be lazy."""
        return integers_from(values)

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
        """Whether fused() covers such a layer."""
        return False

    def beats_gathering(self, n_queries: int, n_scores: int) -> bool:
        """Whether fused() is the quicker way for a long call."""
        return False

    def fused(
        self,
        region: Region,
        plan: Plan,
        scoring: Scoring | None,
        shape: Sequence[int] = (),
        has_keys: bool = True,
        sinks: mx.Dtype | None = None,
    ) -> Fused:
        """For queries of this [rows, heads, tokens]. Without `scoring`, it only stores."""
        raise TypeError(f"The {self.name} target has no fused attention.")

    def fused_with_recent(
        self,
        regions: Sequence[Region],
        plans: Sequence[Plan],
        scoring: Scoring | None,
        shape: Sequence[int] = (),
        has_keys: bool = True,
        sinks: mx.Dtype | None = None,
    ) -> Fused:
        """fused(), for a layer and its ring of recent tokens. Its attend() takes both regions."""
        raise TypeError(f"The {self.name} target has no fused attention.")

    def choosing_variant(self, plan: Plan, choice: Choice, n_heads: int, n_queries: int) -> Any:
        """That of choosing(), or None if it does not cover the call."""
        return None

    def choosing(
        self, region: Region, variant: Any, choice: Choice, n_heads: int, plan: Plan, queries: range
    ) -> Reader:
        raise TypeError(f"The {self.name} target does not score an index in place.")

    def chosen_variant(
        self,
        plan: Plan,
        listing: Listing,
        scoring: Scoring,
        n_heads: int,
        n_queries: int,
        sinks: mx.Dtype | None,
    ) -> Any:
        """That of attending_chosen(), or None if it does not cover the call."""
        return None

    def attending_chosen(
        self,
        region: Region,
        variant: Any,
        listing: Listing,
        scoring: Scoring,
        n_heads: int,
        plan: Plan,
        queries: range,
    ) -> Reader:
        raise TypeError(f"The {self.name} target has no fused attention.")

    def positions(self, region: Region, offsets: Sequence[int]) -> mx.array:
        return mx.array([*offsets], mx.int32)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return mx.compile(function)

    @abstractmethod
    def copy(self, x: mx.array) -> mx.array: ...

    @abstractmethod
    def saxpy(self, a: float, x: mx.array, y: mx.array) -> mx.array: ...

    @abstractmethod
    def copy_rows(
        self, src: mx.array, cache: mx.array, row_size: int, capacity: int, slot: int, rows: range
    ) -> mx.array:
        """A copy of the flat `cache` with these `rows` of `src` written round from `slot`."""
