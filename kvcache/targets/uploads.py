"""Get a step's plan onto the device, on CUDA without a host write.

There MLX puts arrays made on the host in managed memory, and each new one costs a page fault on
both sides: 150 to 350 microseconds on an H200, more than the rest of a step's appends together. But
from one step to the next a plan changes by the same few differences. So those stay on the device,
and a new plan is the last one plus a difference. What is new goes by carriers.py.
"""

import operator
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ..plan import Plan

if TYPE_CHECKING:
    from .base import Scoring

Integers = NDArray[np.int32]
Upload = Callable[[Integers], mx.array]

_FIXED_FIELDS = 7  # up to the scale and the softcap, whose bits must not be subtracted


def fields_of(
    plan: Plan, scoring: "Scoring | None" = None, split_tokens: int = 0, splits: Sequence[int] = ()
) -> list[int]:
    """The plan as metal_src/placement.h reads it."""
    retention, rows = plan.spec.retention, plan.rows
    fields = [retention.keep, retention.span, plan.spec.heads, plan.strips_per_page, len(rows)]
    if scoring is None:
        fields += (0, 0, 0)
        for row in rows:
            fields += (*row, 0, 0)
        return fields
    fields += struct.unpack("2i", struct.pack("2f", scoring.scale, scoring.softcap or 0))
    fields.append(split_tokens)
    owners: list[int] = []
    for i, (row, n_splits) in enumerate(zip(rows, splits, strict=True)):
        fields += (*row, len(owners), n_splits)
        owners += [i] * n_splits
    return fields + owners


def from_host(values: Integers) -> mx.array:
    """A copy that is a kernel's output, so that it can lie in device memory."""
    array = mx.array(values)
    return mx.maximum(array, array)


def _shared(values: tuple[int, ...], upload: Upload = from_host) -> mx.array:
    array = upload(np.array(values, np.int32))
    mx.async_eval(array)  # Any thread may get it next.
    return array


constants = lru_cache(maxsize=256)(_shared)
recent = lru_cache(maxsize=4)(_shared)
"""For what every layer of a fork or a growth asks for, and which may be long."""


def by_difference(
    last_plans: dict[Any, Any], purpose: Any, fields: list[int], upload: Upload
) -> mx.array:
    """`fields` as an array, made from the plan that last served this purpose."""
    known, array = last_plans.get(purpose, ((), None))
    if len(known) == len(fields) and known[:_FIXED_FIELDS] == fields[:_FIXED_FIELDS]:
        array = mx.add(array, constants(tuple(map(operator.sub, fields, known)), upload))
    else:
        array = upload(np.array(fields, np.int32))
    last_plans[purpose] = fields, array
    return array
