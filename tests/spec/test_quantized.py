import mlx.core as mx
import numpy as np
import pytest
from attention_pair import Pair, error
from support import (
    BF16,
    F16,
    F32,
    assert_holds,
    assert_same_bits,
    new_cache,
    noise,
    to_mlx,
    to_numpy,
)

from kvcache import KVCache

SETTINGS = [
    ((64, 64), 8, 8, BF16),
    ((128, 128), 4, 4, BF16),
    ((80, 80), 4, 4, F16),
    ((96, 96), 8, 4, BF16),
    ((80, 64), 4, None, F32),
    ((64, 256), None, 8, F16),
    ((512, 16), 4, 8, BF16),
    ((192, 256), 4, 8, F16),
    ((512, 64), 8, 4, F32),
]


@pytest.mark.parametrize(("dims", "key_bits", "value_bits", "dtype"), SETTINGS)
def test_rows_and_attention_match_the_reference(
    target, many_splits, dims, key_bits, value_bits, dtype
):
    bits = {"key_bits": key_bits, "value_bits": value_bits}
    pair = Pair(new_cache, dims, dtype=dtype, n_rows=2, window=90, keep=2, **bits)
    for n, lengths in ((2, None), (120, [120, 9]), (1, None), (8, [8, 3]), (20, None)):
        assert error(*pair.attend(n, lengths)) < (2e-5 if dtype == F32 else 0.02)
    assert_holds(pair.cache, pair.reference)


def round_trip(rows, bits):
    dtype = to_mlx(rows).dtype
    cache = new_cache(
        n_kv_heads=1, head_dim=rows.shape[-1], dtype=dtype, key_bits=bits, value_bits=bits
    )
    cache.append(0, to_mlx(rows[None, None]), to_mlx(rows[None, None]))
    return [to_numpy(x)[0, 0].astype(np.float64) for x in cache.read(0)]


@pytest.mark.parametrize(("dim", "dtype"), [(128, BF16), (80, F16)])
@pytest.mark.parametrize(("bits", "bound"), [(8, 0.012), (4, 0.11)])
def test_awkward_rows_come_back_close(target, dim, dtype, bits, bound):
    rng = np.random.default_rng(0)
    outlier = rng.standard_normal(dim)
    outlier[7] = 30000
    largest = 3e38 if dtype == BF16 else 65504
    rows = [np.full(dim, 3.0), np.full(dim, -0.01), outlier, np.full(dim, largest)]
    rows += [rng.standard_normal(dim) * size for size in (1e-3, 1, 1e4)]
    rows = np.array([*rows, np.zeros(dim)]).astype(dtype)
    for got in round_trip(rows, bits):
        wanted = rows.astype(np.float64)
        assert (
            np.linalg.norm(got - wanted, axis=1) <= bound * np.linalg.norm(wanted, axis=1)
        ).all()
        np.testing.assert_allclose(got[:2], wanted[:2], rtol=0.02)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_row_that_is_not_finite_reads_as_nan_and_spares_the_others(target, bits):
    rows = noise(np.random.default_rng(0), (7, 128))  # A batch of the gather, and three left over.
    rows[[0, 4], 3], rows[[2, 6], 9] = np.inf, np.nan
    for got in round_trip(rows, bits):
        assert np.isnan(got).all(axis=1).tolist() == [True, False] * 3 + [True]


def test_stored_bits_do_not_depend_on_trimmed_tokens(make):
    tokens = to_mlx(noise(np.random.default_rng(0), (1, 2, 40, 16)))
    plain, detoured = (make(window=24, key_bits=4, value_bits=4) for _ in range(2))
    plain.append(0, tokens, tokens)
    for piece in mx.split(tokens, [1, 3, 20], axis=2):
        detoured.append(0, 100 + tokens[:, :, :7], 100 + tokens[:, :, :7])
        detoured.trim(7)
        detoured.append(0, piece, piece)
    for a, b in zip(plain.read(0), detoured.read(0), strict=True):
        assert_same_bits(a, b)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(("bits", "most"), [((8, 8), 0.54), ((8, 4), 0.42), ((4, 4), 0.32)])
def test_size_against_bf16(head_dim, bits, most):
    shape = {"n_layers": 1, "n_kv_heads": 1, "head_dim": head_dim, "capacity": 64, "target": "ops"}
    size = KVCache(**shape, key_bits=bits[0], value_bits=bits[1]).nbytes / KVCache(**shape).nbytes
    assert sum(bits) / 32 < size <= most


@pytest.mark.parametrize("bits", [0, 2, 3, 6, 16, -4])
def test_other_widths_are_refused(bits):
    for side in ("key_bits", "value_bits"):
        with pytest.raises(ValueError, match=f"`{side}` must be 8, 4 or None, not {bits}"):
            new_cache(**{side: bits})


def test_a_head_size_that_cannot_be_quantized_is_refused():
    with pytest.raises(ValueError, match="`head_dim` is 40, but 8-bit rows need a multiple of 16"):
        new_cache(head_dim=40, key_bits=8)
