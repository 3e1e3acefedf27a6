"""Send a few hundred integers to the device with no array made on the host.

MLX lets a custom kernel take no scalars, but it passes each input's strides by value. An axis of
length 1 is never stepped along, so its stride may be any number. A *carrier* is a view of one
byte with only such axes, and metal_src/upload.metal writes their strides out as an array.
"""

from functools import cache

import mlx.core as mx
import numpy as np

from .launcher import Launch
from .uploads import Integers
from .variants import Variants

_SHAPE = (1,) * 10  # MLX's CUDA kernels take up to 10 axes.
_NAMES = [f"c{i}" for i in range(15)]  # Two buffers each and the output are all of Metal's 31.
_PER_CARRIER = 2 * len(_SHAPE)
_PER_LAUNCH = _PER_CARRIER * len(_NAMES)
MOST_CARRIED = 3 * _PER_LAUNCH
"""Each view costs the host some microseconds, so longer arrays are simply made there."""


@cache
def _blanks() -> tuple[mx.array, mx.array]:
    """The byte that carriers are views of, and a carrier of zeros."""
    byte = mx.zeros((1,), mx.uint8)
    blank = mx.as_strided(byte, _SHAPE, [0] * len(_SHAPE))
    mx.eval(byte, blank)
    return byte, blank


def carried(variants: Variants, values: Integers, size: int) -> mx.array:
    """`values`, followed by zeros up to `size` integers."""
    kernel, (byte, blank) = variants.kernel("upload", _NAMES, ["out"]), _blanks()
    padded = np.zeros(-(-len(values) // _PER_CARRIER) * _PER_CARRIER, "<i4")
    padded[: len(values)] = values
    rows = padded.view("<i8").reshape(-1, len(_SHAPE)).tolist()
    views = [mx.as_strided(byte, _SHAPE, strides) for strides in rows]
    pieces = []
    for first in range(0, len(values) or 1, _PER_LAUNCH):
        some, views = views[: len(_NAMES)], views[len(_NAMES) :]
        length = _PER_LAUNCH if views else size - first
        launch = Launch(kernel, (length, 1, 1), 32, [((length,), mx.int32)])
        pieces += launch.run(some + [blank] * (len(_NAMES) - len(some)))
    return mx.concatenate(pieces) if len(pieces) > 1 else pieces[0]
