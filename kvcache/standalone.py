"""Three kernels on the caller's own arrays. Each returns a new array and changes no input."""

from typing import Any

import mlx.core as mx

from . import targets
from .errors import CacheOverflowError
from .spec.arguments import finite, integer
from .spec.formats import DTYPES
from .spec.retention import MAX_TOKENS


def _array(name: str, value: Any) -> mx.array:
    if not isinstance(value, mx.array):
        raise TypeError(f"`{name}` must be an mx.array, not {type(value).__name__}.")
    return value


def _same_floats(**arrays: Any) -> None:
    (first, x), (second, y) = ((name, _array(name, value)) for name, value in arrays.items())
    if x.dtype != y.dtype or x.dtype not in DTYPES.values():
        raise TypeError(
            f"`{first}` is {x.dtype} and `{second}` is {y.dtype}, but they must share one dtype: "
            "bfloat16, float16 or float32. Cast them with astype()."
        )


def copy(x: mx.array) -> mx.array:
    """A bit-exact copy of an array of any shape and dtype.

    >>> copy(mx.arange(3)).tolist()
    [0, 1, 2]
    """
    if _array("x", x).size == 0:
        return mx.array(x)
    target = targets.resolve("ops" if x.dtype == mx.float64 else None)  # No GPU has float64.
    return target.copy(x) if x.ndim else target.copy(x[None])[0]


def saxpy(a: float, x: mx.array, y: mx.array) -> mx.array:
    """`a * x + y` for float arrays of one shape, computed in float32.

    >>> saxpy(2, mx.array([1.0, 2.0]), mx.array([10.0, 20.0])).tolist()
    [12.0, 24.0]
    """
    a = finite("a", a)
    _same_floats(x=x, y=y)
    if x.shape != y.shape:
        raise ValueError(f"`x` has shape {x.shape} and `y` has {y.shape}; they must be equal.")
    if x.size == 0:
        return mx.array(x)
    target = targets.resolve(None)
    return target.saxpy(a, x, y) if x.ndim else target.saxpy(a, x[None], y[None])[0]


def kv_cache_copy(
    src: mx.array,
    cache: mx.array,
    write_pos: int,
    row_size: int,
    n_new: int,
    cache_cap: int,
    is_sliding: bool,
) -> mx.array:
    """A copy of the flat buffer `cache`, with row t of `src` at row `write_pos + t`.

    When sliding, rows land modulo `cache_cap`, and the last ones win a write longer than the ring.

        >>> src, ring = mx.array([1, 2], mx.bfloat16), mx.zeros((3,), mx.bfloat16)
        >>> kv_cache_copy(src, ring, 2, 1, 2, 3, True).tolist()
        [2.0, 0.0, 1.0]
    """
    _same_floats(src=src, cache=cache)
    write_pos, n_new = integer("write_pos", write_pos, 0), integer("n_new", n_new, 0)
    row_size = integer("row_size", row_size, 1 if n_new else 0)
    cache_cap = integer("cache_cap", cache_cap, 1 if n_new else 0, MAX_TOKENS)
    if is_sliding not in (True, False):
        raise TypeError(f"`is_sliding` must be True or False, not {is_sliding!r}.")
    if src.ndim != 1 or cache.ndim != 1:
        raise ValueError(
            f"`src` and `cache` must be flat, not of shapes {src.shape} and {cache.shape}. "
            "Use reshape(-1)."
        )
    if n_new == 0:
        return mx.array(cache)
    if not is_sliding and write_pos + n_new > cache_cap:
        raise CacheOverflowError(
            f"{n_new:,} rows at position {write_pos:,} do not fit a capacity of {cache_cap:,}. "
            "Raise `cache_cap`, or pass is_sliding=True."
        )
    for name, array, n_rows in (("src", src, n_new), ("cache", cache, cache_cap)):
        if array.size < n_rows * row_size:
            raise ValueError(
                f"`{name}` has {array.size:,} elements, too few for {n_rows:,} rows of "
                f"{row_size:,}. It needs {n_rows * row_size:,}."
            )
    rows = range(max(n_new - cache_cap, 0), n_new)
    slot = (write_pos + rows.start) % cache_cap
    return targets.resolve(None).copy_rows(src, cache, row_size, cache_cap, slot, rows)
