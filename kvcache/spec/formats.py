"""How one token's key and value are laid out in a record. Mirrors metal_src/include/format.h.

| key data | value data | key scales | value scales | padding |
"""

from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx

from . import quantize

DTYPES = {"bfloat16": mx.bfloat16, "float16": mx.float16, "float32": mx.float32}


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


@dataclass(frozen=True)
class Side:
    """The key or the value half of a record. `data` and `scales` are ranges of its bytes."""

    dim: int
    bits: int | None
    group: int
    data: slice
    scales: slice


@dataclass(frozen=True)
class Format:
    dtype: mx.Dtype
    key_dim: int
    value_dim: int
    key_bits: int | None = None
    value_bits: int | None = None

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.dtype, self.key_dim, self.value_dim, self.key_bits, self.value_bits))

    @cached_property
    def quantized(self) -> bool:
        return self.key_bits is not None or self.value_bits is not None

    @cached_property
    def sides(self) -> tuple[Side, Side]:
        # Keys need the precision, so they get the smaller groups.
        value_group = 32 if self.value_dim % 32 == 0 else 16
        halves = (self.key_dim, self.key_bits, 16), (self.value_dim, self.value_bits, value_group)
        sizes = [dim * (bits or 8 * self.dtype.size) // 8 for dim, bits, _ in halves]
        sizes += [quantize.scale_bytes(*half) for half in halves]
        parts = [slice(sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(4)]
        return Side(*halves[0], parts[0], parts[2]), Side(*halves[1], parts[1], parts[3])

    @cached_property
    def record_bytes(self) -> int:
        size = self.sides[1].scales.stop
        return -(-size // 8) * 8 if self.quantized else size

    @property
    def record_dtype(self) -> mx.Dtype:
        """The type that encode() gives records in."""
        return mx.uint8 if self.quantized else self.dtype

    def encode(self, keys: mx.array, values: mx.array) -> mx.array:
        """Records for [..., key_dim] keys and [..., value_dim] values, with stock operations."""
        if not self.quantized:
            return mx.concatenate([keys, values], axis=-1)
        data, scales = [], []
        for side, rows in zip(self.sides, (keys, values), strict=True):
            if side.bits is None:
                data.append(rows.view(mx.uint8))
            else:
                codes, scale = quantize.encode(rows, side.bits, side.group)
                data.append(codes)
                scales.append(scale)
        padding = mx.zeros((*keys.shape[:-1], -self.sides[1].scales.stop % 8), mx.uint8)
        return mx.concatenate([*data, *scales, padding], axis=-1)

    def decode(self, records: mx.array) -> tuple[mx.array, mx.array]:
        if not self.quantized:
            return records[..., : self.key_dim], records[..., self.key_dim :]
        keys, values = (
            records[..., side.data].view(self.dtype)
            if side.bits is None
            else quantize.decode(
                records[..., side.data], records[..., side.scales], side.bits, self.dtype
            )
            for side in self.sides
        )
        return keys, values

    def floats(self, records: mx.array) -> list[mx.array]:
        """The parts of records that may not be finite: elements, or for codes their row's scale."""
        if not self.quantized:
            return [records]
        return [
            records[..., side.data].view(self.dtype)
            if side.bits is None
            else records[..., side.scales][..., :2].view(mx.bfloat16)
            for side in self.sides
        ]


@dataclass(frozen=True)
class Opaque:
    """Records that are only ever copied, such as the pages of a pool."""

    record_bytes: int
    record_dtype: mx.Dtype


Records = Format | Opaque
