"""What every kind of layer in a model's list does by way of its group: batching, and files."""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import mlx.core as mx
from mlx_lm.models import cache as stock

from ..cache import KVCache
from ..errors import CacheFileError
from ..spec.arguments import plain
from .group import Group, Seating
from .provenance import RowFacts
from .rounds import Request

T = TypeVar("T")
_loading = threading.local()


class Seat:
    """A group's attention layers have the first seats, and its recurrent layers the rest."""

    def __init__(self, group: Group, seat: int) -> None:
        self.group, self.seat = group, seat

    def _once(self, request: Request, action: Callable[[], T]) -> T:
        return self.group.rounds.once(self.seat, self.group.n_seats, request, action)

    def trim(self, n: int) -> int:
        """Exact, or RollbackError. mlx-lm ignores what this returns, so it cannot trim less."""
        return self._once(("trim", n), lambda: self.group.trim(n))

    def prepare(
        self, *, left_padding: Any = None, lengths: Any = None, right_padding: Any = None
    ) -> None:
        if left_padding is not None and any(plain(left_padding)):
            raise ValueError("kvcache stores no padding. Pad on the right, and pass `lengths`.")
        self.group.expect_padding(plain(lengths))

    def finalize(self) -> None:
        self.group.expect_padding(None)

    def filter(self, batch_indices: Any) -> None:
        rows = tuple(plain(batch_indices))
        self._once(("filter", rows), lambda: self.group.select(rows))

    def extend(self, other: Any) -> None:
        (theirs,) = _groups([other])
        self._once(("extend", id(theirs)), lambda: self.group.extend(theirs))

    def extract(self, idx: int) -> Self:
        return type(self)(self._once(("extract", idx), lambda: self.group.extract(idx)), self.seat)

    @classmethod
    def merge(cls, caches: Sequence[Any]) -> Self:
        groups, first = _groups(caches), caches[0]
        request = "merge", tuple(map(id, groups))
        n_seats = min(group.n_seats for group in groups)
        merged = groups[0].rounds.once(first.seat, n_seats, request, lambda: Group.merge(groups))
        return cls(merged, first.seat)


def _groups(caches: Sequence[Any]) -> list[Group]:
    for cache in caches:
        if not isinstance(cache, Seat):
            raise TypeError(
                f"A batch cannot mix kvcache's layers with mlx-lm's {type(cache).__name__}. Make "
                "every cache in it after attach(), or every one before."
            )
    return [cache.group for cache in caches]


def leaves(caches: Sequence[Any]) -> Iterator[Any]:
    """The caches of a model's list, with those inside a CacheList in its place."""
    for cache in caches:
        if isinstance(cache, stock.CacheList):
            yield from leaves(cache.caches)
        else:
            yield cache


def groups_in(caches: Sequence[Any]) -> list[Group]:
    return list(dict.fromkeys(c.group for c in leaves(caches) if isinstance(c, Seat)))


class Saved(dict[str, Any]):
    """A layer's `state` is both evaluated after each prefill chunk and saved.

    mx.eval walks the dict itself and finds what it was made with. Saving calls items(), and gets
    the whole group from the first layer of the list, and from the others only their seat.
    """

    def __init__(self, layer: Seat, **evaluated: mx.array) -> None:
        self._layer = layer
        super().__init__(evaluated)

    def items(self) -> Any:
        group, seat = self._layer.group, self._layer.seat
        saved: dict[str, Any] = {"index": seat}
        if seat == group.seating.first:
            group.require_whole("be saved")
            tensors = group.cache.to_arrays()
            seating = group.seating
            more = {
                "rows": [facts.to_json() for facts in group.facts],
                "seating": [[*map(len, seating.slots)], seating.first, seating.stand_in],
            }
            saved |= {
                "description": tensors.pop("description"),
                "tensors": tensors,
                "batched": group.batched,
                "group": mx.array(list(json.dumps(more).encode()), mx.uint8),
            }
        return saved.items()


def loaded_group(state: dict[str, Any]) -> tuple[Group, int]:
    """The group and the seat of a layer that is being loaded, in the order of its list."""
    state = dict(state.items())
    if "description" in state:
        try:
            _loading.group = _read_group(state)
        except CacheFileError as error:
            raise CacheFileError(f"Cannot load this prompt cache. {error}") from None
        _loading.n_left = _loading.group.n_seats
    group = getattr(_loading, "group", None)
    if group is None:
        raise CacheFileError("This prompt cache was saved without its first layer.")
    _loading.n_left -= 1
    if not _loading.n_left:
        _loading.group = None
    return group, state["index"]


def _read_group(state: dict[str, Any]) -> Group:
    cache = KVCache.from_arrays({"description": state["description"], **state["tensors"]})
    group = Group(cache, state["batched"])
    if "group" in state:  # The first release wrote none.
        try:
            more = json.loads(bytes(state["group"]))
            group.facts = tuple(map(RowFacts.from_json, more["rows"]))
            seating = Seating.of(*more["seating"])
        except (KeyError, TypeError, ValueError) as error:
            raise CacheFileError(f"Its account of the layers is damaged ({error}).") from None
        group.seat_state(seating)
    return group
