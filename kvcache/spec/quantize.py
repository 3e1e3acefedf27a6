"""8-bit and 4-bit rows with stock operations. metal_src/quantize.h produces the same bits.

A row is first rotated by a Hadamard transform, which spreads its outliers over all elements.
An element is then stored as

    scale * (16 * low + code * step)

with one bfloat16 `scale` per row. With 8 bits, `low` is -8 and `step` is 1. With 4 bits, each
group of elements has a byte for each, set from its range and then refitted by least squares.
A row's bits depend on that row alone, so trimming, forking and sharing a prefix stay exact.
"""

import mlx.core as mx

BITS = (8, 4)
DIM_MULTIPLE = 16
MAX_DIM = 1024

# With 4 bits a row spans 1900 units either side of zero, the most for which `low` and `step`
# always fit their bytes.
_UNITS = {8: 127.0, 4: 1900.0}
_SMALLEST = 2.0**-100  # Smaller rows are stored as zeros: Metal flushes subnormals.
_NAN = 0x7FC0


def scale_bytes(dim: int, bits: int | None, group: int) -> int:
    return {None: 0, 8: 2, 4: 2 + 2 * dim // group}[bits]


def _hadamard(rows: mx.array) -> mx.array:
    # mx.hadamard_transform sums in an order that differs between devices.
    shape, reach = rows.shape, 1
    while reach < (shape[-1] & -shape[-1]):
        first, second = mx.split(rows.reshape(-1, 2 * reach), 2, axis=1)
        rows = mx.concatenate([first + second, first - second], axis=1)
        reach *= 2
    return rows.reshape(shape)


def _as_scale(bits: mx.array) -> mx.array:
    return (bits.astype(mx.uint32) << 16).view(mx.float32)


def _nearest(x: mx.array, low: mx.array, step: mx.array) -> mx.array:
    return mx.clip(mx.round((x - 16 * low) / step), 0, 15)


def _refit(x: mx.array, code: mx.array) -> tuple[mx.array, mx.array]:
    """`low` and `step` of the least-squares line through each group's (code, x) pairs."""
    n = x.shape[-1]
    codes, xs, squares, products = (
        a.sum(-1, keepdims=True) for a in (code, x, code * code, code * x)
    )
    spread = mx.maximum(n * squares - codes * codes, 1).astype(mx.float32)
    step = mx.clip(mx.round((n * products - codes * xs).astype(mx.float32) / spread), 1, 255)
    return mx.clip(mx.round((xs - step * codes) / (16 * n)), -128, 127), step


def encode(rows: mx.array, bits: int, group: int) -> tuple[mx.array, mx.array]:
    """The bytes of the codes and of the scales. A row with a NaN or an infinity becomes NaN."""
    *leading, dim = rows.shape
    x = _hadamard(rows.astype(mx.float32) * (1 / (dim & -dim)))
    largest = (x.view(mx.uint32) & 0x7FFFFFFF).max(axis=-1, keepdims=True).view(mx.float32)
    finite = mx.isfinite(largest)
    usable = finite & (largest >= _SMALLEST)
    rounded_up = ((largest / _UNITS[bits]).view(mx.uint32) + 0xFFFF) >> 16
    scale = mx.where(usable, rounded_up, mx.where(finite, 0, _NAN)).astype(mx.uint16)
    x = mx.where(usable, x / _as_scale(scale), 0.0)
    if bits == 8:
        return mx.clip(mx.round(x + 128), 0, 255).astype(mx.uint8), scale.view(mx.uint8)

    x = x.reshape(*leading, dim // group, group)
    low = mx.round(x.min(axis=-1, keepdims=True) / 16)
    step = mx.maximum(mx.round((x.max(axis=-1, keepdims=True) - 16 * low) / 15), 1)
    low, step = _refit(mx.round(x).astype(mx.int32), _nearest(x, low, step).astype(mx.int32))
    codes = _nearest(x, low, step).astype(mx.uint8).reshape(rows.shape)
    groups = mx.concatenate([low + 128, step], axis=-1).astype(mx.uint8).flatten(-2)
    packed = codes[..., ::2] | (codes[..., 1::2] << 4)
    return packed, mx.concatenate([scale.view(mx.uint8), groups], axis=-1)


def decode(codes: mx.array, scales: mx.array, bits: int, dtype: mx.Dtype) -> mx.array:
    if bits == 8:
        levels = codes.astype(mx.float32) - 128
    else:
        low = scales[..., 2::2, None].astype(mx.float32) - 128
        step = scales[..., 3::2, None].astype(mx.float32)
        nibbles = mx.stack([codes & 15, codes >> 4], axis=-1).reshape(*low.shape[:-1], -1)
        levels = (16 * low + nibbles * step).flatten(-2)
    scale = _as_scale(scales[..., :1] + 256 * scales[..., 1:2].astype(mx.uint32))
    rows, largest = _hadamard(levels * scale), mx.finfo(dtype).max
    rows = mx.where(rows > largest, largest, mx.where(rows < -largest, -largest, rows))
    return rows.astype(dtype)
