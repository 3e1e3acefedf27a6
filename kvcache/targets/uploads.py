"""Plans and page tables as the arrays that kernels read."""

import struct
from collections.abc import Hashable, Sequence

import mlx.core as mx

from .base import Allocation, Integers, Scoring, integers_from
from .plan import Plan

FIXED_FIELDS = 6
"""Up to the scale and the softcap: the fields that stay the same from step to step."""


def fields_of(
    plan: Plan,
    scoring: Scoring | None = None,
    split_tokens: int = 0,
    splits: Sequence[int] = (),
    n_launched: int = 0,
) -> list[int]:
    """The plan as metal_src/include/placement.h reads it."""
    retention, rows = plan.spec.retention, plan.rows
    fields = [retention.keep, retention.span, plan.spec.heads, len(rows)]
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
    return fields + owners + [0] * (n_launched - len(owners))  # Those are past row 0's splits.


class Uploads:
    """For unified memory, where an array made on the host is already on the device."""

    def array(self, values: Integers) -> mx.array:
        return integers_from(values)

    def plan(self, allocation: Allocation, purpose: Hashable, fields: list[int]) -> mx.array:
        """The next of the plans that serve one purpose on an allocation."""
        return mx.array(fields, mx.int32)
