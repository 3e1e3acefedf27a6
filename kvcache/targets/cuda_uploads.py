"""On CUDA only: get a step's plan onto the device without a host write.

There MLX puts arrays made on the host in managed memory, and each new one costs a page fault on
both sides, which is more than the rest of a step's appends together. But from one step to the next
a plan changes by the same few differences. So those stay on the device, and a new plan is the last
one plus a difference.
"""

import operator
import threading
from collections.abc import Hashable, Sequence
from functools import lru_cache
from weakref import WeakKeyDictionary

import mlx.core as mx

from .base import Allocation, Integers, integers_from
from .uploads import FIXED_FIELDS, Uploads


def _on_device(values: Integers) -> mx.array:
    array = integers_from(values)
    return mx.maximum(array, array)  # A kernel's output lies in device memory.


@lru_cache(maxsize=256)
def _difference(values: tuple[int, ...]) -> mx.array:
    array = _on_device(list(values))
    mx.async_eval(array)  # Any thread may get it next.
    return array


class _Latest(threading.local):
    """Per thread, since a plan that Ctrl-C kept from its launch stays lazy."""

    def __init__(self) -> None:
        self.plans: WeakKeyDictionary[Allocation, dict[Hashable, tuple[list[int], mx.array]]]
        self.plans = WeakKeyDictionary()


class CudaUploads(Uploads):
    def __init__(self) -> None:
        self._latest = _Latest()

    def array(self, values: Integers) -> mx.array:
        return _on_device(values)

    def plan(self, allocation: Allocation, purpose: Hashable, fields: list[int]) -> mx.array:
        latest = self._latest.plans.setdefault(allocation, {})
        known: Sequence[int] = latest[purpose][0] if purpose in latest else ()
        if len(known) == len(fields) and known[:FIXED_FIELDS] == fields[:FIXED_FIELDS]:
            array = latest[purpose][1] + _difference(tuple(map(operator.sub, fields, known)))
        else:
            array = _on_device(fields)
        latest[purpose] = fields, array
        return array
