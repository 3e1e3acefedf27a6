"""Get a step's plan onto a CUDA device without a host write.

MLX puts arrays made on the host in managed memory, and each new one costs a page fault on both
sides: 150 to 350 microseconds on an H200, more than the rest of a step's appends together. But
from one step to the next a plan changes by the same few differences. So those stay on the device,
and a new plan is the last one plus a difference.
"""

import operator
from functools import lru_cache
from typing import Any

import mlx.core as mx

from .base import Allocation

_FIXED_FIELDS = 7  # up to the scale and the softcap, whose bits must not be subtracted


@lru_cache(maxsize=256)
def _resident(difference: tuple[int, ...]) -> mx.array:
    managed = mx.array(difference, mx.int32)
    array = mx.maximum(managed, managed)  # A kernel's output, so that it can lie in device memory.
    mx.async_eval(array)
    return array


def by_difference(allocation: Allocation, purpose: Any, fields: list[int]) -> mx.array:
    """`fields` as an array, made from the plan that last served this purpose on `allocation`."""
    known, array = allocation.last_plans.get(purpose, ((), None))
    if len(known) == len(fields) and known[:_FIXED_FIELDS] == fields[:_FIXED_FIELDS]:
        array = array + _resident(tuple(map(operator.sub, fields, known)))
    else:
        array = mx.array(fields, mx.int32)
    allocation.last_plans[purpose] = fields, array
    return array
