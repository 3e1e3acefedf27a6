import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, assert_same_bits, to_mlx

from kvcache import CacheOverflowError, copy, kv_cache_copy, saxpy, targets


@settings(max_examples=60)
@given(
    position=st.sampled_from([0, 1, 6, 2**40 + 3]),
    row_size=st.sampled_from([1, 3, 64, 300]),
    n_new=st.integers(0, 10),
    capacity=st.sampled_from([1, 4, 16]),
    sliding=st.booleans(),
    spare=st.integers(0, 5),
)
def test_kv_cache_copy(target, position, row_size, n_new, capacity, sliding, spare):
    rng = np.random.default_rng(n_new)
    src, before = (
        rng.integers(0, 2**16, n * row_size + spare, np.uint16).view(BF16)
        for n in (n_new, capacity)
    )
    cache, wanted = to_mlx(before), before.copy()
    arguments = to_mlx(src), cache, position, row_size, n_new, capacity, sliding
    if n_new and not sliding and position + n_new > capacity:
        with pytest.raises(CacheOverflowError):
            kv_cache_copy(*arguments)
        return
    for t in range(n_new):
        first = (position + t) % capacity * row_size
        wanted[first : first + row_size] = src[t * row_size : (t + 1) * row_size]
    assert_same_bits(kv_cache_copy(*arguments), wanted)
    assert_same_bits(cache, before)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"src": mx.zeros((7,), mx.bfloat16)}, ValueError, "`src` has 7 elements"),
        ({"cache": mx.zeros((15,), mx.bfloat16)}, ValueError, "`cache` has 15 elements"),
        ({"src": mx.zeros((8,))}, TypeError, "must share one dtype"),
        ({"src": mx.zeros((2, 4), mx.bfloat16)}, ValueError, "must be flat"),
        *(
            ({name: -1}, ValueError, name)
            for name in ("write_pos", "row_size", "n_new", "cache_cap")
        ),
        ({"cache_cap": 0}, ValueError, "cache_cap"),
    ],
)
def test_kv_cache_copy_refuses(changes, error, message):
    arguments = {"src": mx.zeros((8,), mx.bfloat16), "cache": mx.zeros((16,), mx.bfloat16)}
    arguments |= {"write_pos": 0, "row_size": 4, "n_new": 2, "cache_cap": 4, "is_sliding": True}
    with pytest.raises(error, match=message):
        kv_cache_copy(**arguments | changes)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize("n", [0, 1, 7, 2048, 4099])
def test_saxpy(target, dtype, n):
    x, y = (mx.arange(2 * n) % 50).astype(dtype)[::2], (mx.arange(n + 1) % 7).astype(dtype)[1:]
    got = saxpy(-2, x, y)
    assert got.dtype == dtype
    assert got.tolist() == [-2 * (2 * i % 50) + (i + 1) % 7 for i in range(n)]


def test_saxpy_refuses():
    with pytest.raises(ValueError, match="must be equal"):
        saxpy(1, mx.zeros((2,)), mx.zeros((3,)))
    with pytest.raises(TypeError, match="must share one dtype"):
        saxpy(1, mx.arange(2), mx.arange(2))


@pytest.mark.parametrize(
    "dtype", [mx.int8, mx.bfloat16, mx.float16, mx.float32, mx.int64, mx.complex64]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (3,), (5, 1700)])
def test_copy_keeps_every_bit(target, dtype, shape):
    data = np.random.default_rng(0).integers(0, 256, (*shape, dtype.size), np.uint8)
    x = mx.array(data).view(dtype).reshape(shape).T
    got = copy(x)
    assert (got.shape, got.dtype) == (x.shape, dtype)
    np.testing.assert_array_equal(np.array(got.T[..., None].view(mx.uint8)), data)


def test_copy_of_bools_and_doubles(target):
    assert copy(mx.array([True, False] * 5)).tolist() == [True, False] * 5
    assert copy(mx.array(np.array([0.1]), mx.float64)).tolist() == [0.1]


def test_kernels_are_built_once(kernels):
    def run(n):
        x = mx.ones((n,))
        mx.eval(copy(x), saxpy(n, x, x), kv_cache_copy(x, x, n, 1, n, n, True))
        return set(targets.untested(None)._variants._kernels)

    assert run(10) == run(11) == run(5000)
