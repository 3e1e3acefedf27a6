"""One recurrent layer's view of a group's state, in place of mlx-lm's ArraysCache."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as stock

from ...errors import RollbackError
from .. import callers
from ..group import Group
from ..seat import Saved, Seat, loaded_group
from .history import Sizes
from .sites import Arrays


class _Slots(list[Any]):
    """`cache`, whose items a program may assign."""

    layer: "StateLayer"

    def __setitem__(self, slot: Any, value: Any) -> None:
        super().__setitem__(slot, value)
        self.layer.cache = list(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)


class StateLayer(Seat, stock.ArraysCache):
    left_padding = lengths = None

    def __init__(self, group: Group, seat: int) -> None:
        self.group, self.seat = group, seat
        self.slots = group.seating.slots[seat - len(group.layers) * (not group.seating.stand_in)]

    def __getitem__(self, slot: Any) -> Any:
        try:
            return self.group.arrays[self.slots[slot]]
        except TypeError:  # A slice.
            return self.cache[slot]

    def __setitem__(self, slot: int, value: mx.array | None) -> None:
        group = self.group
        if not group.stepping:
            group.loosen()
        group.arrays[self.slots[slot]] = value

    @property
    def cache(self) -> Arrays:
        slots = _Slots(self.group.arrays[self.slots.start : self.slots.stop])
        slots.layer = self
        return slots

    @cache.setter
    def cache(self, arrays: Arrays) -> None:
        for slot, array in enumerate(arrays):
            self[slot] = array

    @property
    def offset(self) -> int | mx.array:
        offsets = self.group.offsets
        return mx.array(offsets) if self.group.batched else offsets[0]

    @property
    def nbytes(self) -> int:
        """The first layer counts what all of them keep for a trim."""
        state = self.group.state
        kept = Sizes.of(state).of_histories(state.histories) if self.slots.start == 0 else 0
        return super().nbytes + kept

    def is_trimmable(self) -> bool:
        return not (self.group.loose or callers.is_stock_prompt_cache())

    def trim(self, n: int) -> int:
        group = self.group
        unknown = group.loose and group.goal is None
        if unknown and n > 0 and (group.seating.stand_in or n < max(group.offsets)):
            raise RollbackError(
                f"The recurrent state cannot go back {n:,} tokens: it was last written outside the "
                "attached model's own call. Make a new cache, and call the model itself."
            )
        return super().trim(n)

    def prepare(self, **padding: Any) -> None:
        super().prepare(**padding)
        # A pass that kvcache does not follow needs these, as on mlx-lm's own cache.
        lengths = padding.get("lengths")
        self.lengths = None if lengths is None else mx.array(lengths)

    def finalize(self) -> None:
        super().finalize()
        self.lengths = None

    def extend(self, other: Any) -> None:
        if isinstance(other, StateLayer):
            super().extend(other)
            return
        # One from a file of an older release. The model's next pass takes the batch over again.
        own = stock.ArraysCache(0)
        own.cache = list(self.cache)
        own.extend(other)
        self.__class__, self.__dict__ = stock.ArraysCache, vars(own)

    @classmethod
    def merge(cls, caches: Sequence[Any]) -> Any:
        if all(isinstance(cache, StateLayer) for cache in caches):
            return super().merge(caches)
        return stock.ArraysCache.merge(caches)

    @property
    def state(self) -> tuple[Arrays, Any, Any]:
        """As ArraysCache's, but a file's account of the group stands in for the left padding."""
        return list(self.cache), Saved(self), self.lengths

    @state.setter
    def state(self, state: Sequence[Any]) -> None:
        self.cache, self.lengths = state[0], state[2]

    @classmethod
    def from_state(cls, state: Sequence[Any]) -> "StateLayer":
        layer = cls(*loaded_group(state[1]))
        layer.group.arrays[layer.slots.start : layer.slots.stop] = state[0]
        return layer

    def __repr__(self) -> str:
        return f"<recurrent state beside {self.group.cache!r}>"


# load_prompt_cache() looks class names up in its own module.
stock.StateLayer = StateLayer
