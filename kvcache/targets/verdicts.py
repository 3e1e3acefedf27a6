"""How the self-test draws its inputs, and judges what a kernel has made of them."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

# A share of a vector's length. Rounding to bfloat16 costs up to half of this, and one token too
# many or too few in 300 costs several times as much.
_TOLERANCE = 0.02


class SelfTestFailure(Exception):
    pass


def on_host(array: mx.array | np.ndarray) -> np.ndarray:
    if isinstance(array, mx.array):
        array = np.array(array.astype(mx.float32))
    return array.astype(np.float64)


def _difference(what: str, got: mx.array, wanted: mx.array | np.ndarray) -> np.ndarray:
    """In numpy, so that the verdict rests on as little of the device as possible."""
    if got.shape != wanted.shape:
        raise SelfTestFailure(f"{what} has shape {got.shape} instead of {wanted.shape}")
    with np.errstate(invalid="ignore"):
        return np.abs(on_host(got) - on_host(wanted))


def expect(what: str, got: mx.array, wanted: mx.array | np.ndarray) -> None:
    if (error := _difference(what, got, wanted).max()) != 0:
        raise SelfTestFailure(f"{what} is off by {error:.3g}")


def expect_near(what: str, got: mx.array, wanted: np.ndarray, axis: int | None) -> None:
    """Each vector along `axis`, or the whole array, is within the tolerance."""
    errors = np.linalg.norm(_difference(what, got, wanted), axis=axis)
    error = np.max(errors / np.maximum(np.linalg.norm(wanted, axis=axis), 1e-30))
    if not error <= _TOLERANCE:
        raise SelfTestFailure(f"{what} is off by {100 * error:.3g}%")


def noise(rng: np.random.Generator, shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """[rows, heads, tokens, dim], lying token by token as a model's projections do."""
    rows, heads, tokens, dim = shape
    drawn = rng.standard_normal((rows, tokens, heads, dim), np.float32)
    return mx.array(drawn).astype(dtype).swapaxes(1, 2)
