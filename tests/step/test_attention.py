from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from attention_pair import TOLERANCE, Pair, error
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import attention, visible
from support import (
    BF16,
    F16,
    F32,
    assert_holds,
    assert_same_bits,
    new_cache,
    noise,
    to_mlx,
)

import kvcache.targets
from kvcache import RollbackError
from kvcache.step.attention import _capped_at_once

SHAPES = [
    ((64, 64), (6, 2), BF16),
    ((80, 80), (1, 1), F16),
    ((96, 64), (16, 1), BF16),
    ((128, 128), (8, 2), BF16),
    ((256, 128), (2, 2), F16),
    ((64, 256), (5, 1), F32),
    ((40, 24), (4, 2), F32),
]


@pytest.mark.parametrize(("dims", "heads", "dtype"), SHAPES)
def test_every_head_size_and_call_length(target, dims, heads, dtype):
    pair = Pair(new_cache, dims, heads, dtype, window=50, keep=3)
    for n in (1, 2, 30, 8, 9, 3, 70, 1, 7):
        pair.check(n)
    assert_holds(pair.cache, pair.reference)


@pytest.mark.sweep
@pytest.mark.parametrize(("window", "keep"), [(None, 0), (1, 0), (2, 1), (5, 0), (40, 20)])
def test_ragged_rows_in_many_splits(make, many_splits, window, keep):
    pair = Pair(make, n_rows=3, window=window, keep=keep, rollback=0)
    pair.check(90, [90, 0, 17])
    for n, lengths in ((1, None), (1, None), (1, None), (8, [8, 3, 0]), (4, [0, 4, 1]), (8, None)):
        pair.check(n, lengths)
    assert_holds(pair.cache, pair.reference)


@pytest.mark.sweep
@pytest.mark.parametrize(("window", "keep"), [(None, 0), (1, 0), (6, 2), (40, 20)])
def test_long_calls_on_the_fused_kernel(make, long_calls_fused, window, keep):
    pair = Pair(make, n_rows=2, window=window, keep=keep, rollback=20)
    for n, lengths in ((19, None), (64, [64, 9]), (20, None), (21, None), (41, [0, 41]), (9, None)):
        pair.check(n, lengths)
    pair.check(17, append=False)
    assert_holds(pair.cache, pair.reference)


def test_each_targets_own_longest_fused_call(kernels):
    pair = Pair(new_cache, n_rows=2, capacity=600)
    longest = kvcache.targets._targets[pair.cache.target].tuning.most_queries
    pair.append(200, [200, 30])
    for n, lengths in ((longest, [longest, 6]), (longest - 31, None)):
        pair.check(n, lengths)
    assert_holds(pair.cache, pair.reference)


@pytest.mark.parametrize(
    ("options", "n_old", "longest"),
    [
        ({}, 0, 64),
        ({}, 480, 32),
        ({"window": 10, "rollback": 12}, 50, 12),
        ({"window": 10, "rollback": 12, "paged": True}, 50, 22),
    ],
    ids=["queries", "scores", "slack", "pages"],
)
def test_the_longest_call_that_is_fused(emulated, long_calls_fused, options, n_old, longest):
    for n in (longest, longest + 1):
        pair = Pair(new_cache, capacity=600, **options)
        pair.append(n_old)
        emulated.launches.clear()
        pair.check(n)
        assert ("attend" in emulated.launches) == (n == longest)


def test_more_splits_than_the_merge_loads_at_once(kernels, many_splits):
    pair = Pair(new_cache, heads=(2, 1), dtype=F32, capacity=1300)
    pair.append(1200)
    pair.check(1)


@pytest.mark.sweep
@pytest.mark.parametrize("window", [None, 12])
@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("with_sinks", [False, True])
def test_softcap_sinks_and_scale(target, many_splits, window, softcap, with_sinks):
    pair = Pair(new_cache, dtype=F32, n_rows=2, window=window)
    sinks = np.array([3, -2, 0, 50], F32) if with_sinks else None
    for n, lengths in ((2, [2, 1]), (150, None), (1, None), (5, [0, 5])):
        pair.check(n, lengths, softcap=softcap, sinks=sinks, scale=0.7)


def test_a_capped_step_on_a_pool_does_not_copy_the_history_for_each_head():
    pool = kvcache.Pool(n_layers=1, n_kv_heads=1, head_dim=64, max_bytes="2MB", target="ops")
    cache, tokens = pool.open()[0], mx.ones((1, 1, 4096, 64), mx.bfloat16)
    cache.append(0, tokens, tokens)
    mx.eval(cache.state)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(cache.attend(0, mx.ones((1, 32, 1, 64), mx.bfloat16), softcap=30.0))
    assert mx.get_peak_memory() - before < 16 * tokens.nbytes


def test_the_compiled_cap_serves_every_length_and_value():
    for n, cap in ((5, 50.0), (9, 1.5)):
        scores = mx.linspace(-80, 80, n).reshape(1, 1, 1, n).astype(mx.bfloat16)
        wanted = np.tanh(np.array(scores.astype(mx.float32)) / cap) * cap
        assert error(_capped_at_once(scores, mx.array(cap)), wanted) < 1e-5


@pytest.mark.parametrize("name", ["scale", "softcap"])
@pytest.mark.parametrize("array", [mx.array, np.array])
def test_a_scoring_array_that_changes_in_place_is_read_again(name, array):
    pair, value = Pair(new_cache, dtype=F32, target="ops"), array(2.0)
    pair.append(9)
    attend = partial(pair.cache.attend, 0, mx.random.normal((1, 4, 1, 16), key=mx.random.key(0)))
    attend(**{name: value})
    value *= 0.125
    assert mx.array_equal(attend(**{name: value}), attend(**{name: 0.25}))
    attend(**{name: 1.0})
    with pytest.raises(TypeError, match="must be a number"):
        attend(**{name: True})


@pytest.mark.parametrize("window", [None, 10])
def test_attending_without_keys_reads_the_newest_positions(make, window):
    pair = Pair(make, n_rows=2, window=window)
    pair.append(60, [60, 14])
    for n, lengths in ((1, None), (8, None), (14, None), (4, [2, 0])):
        pair.check(n, lengths, append=False)
    assert pair.cache.offsets == [60, 14]
    with pytest.raises(ValueError, match="15 queries but layer 0 holds only 14"):
        pair.attend(15, append=False)
    if window:
        with pytest.raises(RollbackError, match="`rollback` of at least 29"):
            pair.attend(30, [30, 1], append=False)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize(("n_old", "n_new"), [(300, 1), (1500, 1), (200, 3)])
def test_error_is_within_one_and_a_half_times_stock_attentions(kernels, dtype, n_old, n_new):
    pair = Pair(new_cache, (64, 64), (16, 2), dtype, capacity=2000)
    pair.append(n_old)
    tokens = pair.tokens(n_new)
    got, wanted = pair.attend(n_new, tokens=tokens)
    keys, values = pair.cache.read(0)
    stock = mx.fast.scaled_dot_product_attention(
        to_mlx(tokens[0]), keys, values, scale=1 / 8, mask="causal"
    )
    assert error(got, wanted) <= 1.5 * error(stock, wanted)
    if dtype != F32:  # Stock attention on a CPU is a low bar, so compare with perfect rounding too.
        assert error(got, wanted) <= 1.1 * error(to_mlx(wanted.astype(dtype)), wanted)


@pytest.mark.parametrize("sign", [1, -1])
def test_large_logits_stay_finite(target, many_splits, sign):
    pair = Pair(new_cache, dtype=F32)
    for n in (40, 1, 4):
        queries, keys, values = pair.tokens(n)
        pair.check(n, tokens=[sign * 300 * np.abs(queries), 300 * np.abs(keys), values])


@pytest.mark.sweep
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("n", [1, 6, 30])
def test_nan_in_trimmed_evicted_padded_or_foreign_slots_stays_there(make, bits, n):
    pair = Pair(make, n_rows=2, window=10, key_bits=bits, value_bits=bits)
    nan = mx.full((2, 2, 40, 16), mx.nan)
    pair.cache.append(0, nan, nan)
    pair.cache.append(0, *map(to_mlx, pair.tokens(12)[1:]), lengths=[12, 0])
    pair.cache.append(0, nan, nan, [5, 5])
    pair.cache.trim([5, 0])
    queries, keys, values = pair.tokens(n + 1)
    for x in (queries, keys, values):
        x[:, :, n] = np.nan
    out = pair.cache.attend(0, *map(to_mlx, (queries, keys, values)), lengths=[n, n])
    assert mx.isfinite(out[0]).all()
    assert mx.isnan(out[1, :, 0]).all() and not out[:, :, n].any()


@pytest.mark.sweep
@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("n", [8, 40])
@pytest.mark.parametrize(
    ("position", "side", "spoilt"),
    [(7, 2, range(2, 5)), (4, 1, range(2)), (2, 2, range(0)), (0, 1, range(40))],
    ids=["new", "stored", "evicted", "kept"],
)
def test_a_nan_reaches_only_the_queries_whose_window_holds_it(
    make, bits, n, position, side, spoilt
):
    pair = Pair(make, window=4, keep=1, key_bits=bits, value_bits=bits)
    arrays = pair.tokens(5 + n)
    arrays[side][0, 0, position, 5] = np.nan
    pair.cache.append(0, *(to_mlx(x[:, :, :5]) for x in arrays[1:]))
    out = pair.cache.attend(0, *(to_mlx(x[:, :, 5:]) for x in arrays))
    assert np.flatnonzero(mx.isnan(out[0, 0]).any(-1)).tolist() == list(spoilt[:n])
    assert mx.isfinite(out[0, 2:]).all()


def test_equal_inputs_give_equal_bits(make, many_splits):
    outputs = []
    for _ in range(3):
        pair = Pair(make)
        pair.append(200)
        outputs.append(pair.attend(4)[0])
    assert_same_bits(outputs[0], outputs[1])
    assert_same_bits(outputs[0], outputs[2])


@pytest.mark.sweep
@pytest.mark.parametrize("bits", [None, 4])
@settings(max_examples=20)
@given(
    calls=st.lists(st.sampled_from([1, 2, 3, 8, 9, 25]), min_size=1, max_size=7),
    window=st.sampled_from([None, 3, 9, 30]),
    keep=st.integers(0, 2),
    row=st.integers(0, 1),
)
def test_neither_the_split_into_calls_nor_a_neighbour_matters(make, bits, calls, window, keep, row):
    options = {
        "window": window,
        "keep": keep if window else 0,
        "key_bits": bits,
        "value_bits": bits,
    }
    whole, pieces = Pair(make, **options), Pair(make, n_rows=2, **options)
    tokens = whole.tokens(sum(calls))
    at_once, wanted = whole.attend(sum(calls), tokens=tokens)
    outputs, done = [], 0
    for n in calls:
        mixed, lengths = pieces.tokens(n), [int(pieces.rng.integers(0, n + 1))] * 2
        for x, own in zip(mixed, tokens, strict=True):
            x[row] = own[0, :, done : done + n]
        lengths[row], done = n, done + n
        outputs.append(pieces.attend(n, lengths, mixed)[0][row : row + 1])
    for got in (at_once, mx.concatenate(outputs, axis=2)):
        assert error(got, wanted) < TOLERANCE[BF16]
    for a, b in zip(whole.cache.read(0), pieces.cache.read(0, row), strict=True):
        assert_same_bits(a, b)


def test_inputs_may_have_any_strides(target):
    rng, cache = np.random.default_rng(0), new_cache(dtype=mx.float32)
    wide = mx.array(noise(rng, (1, 3, 8, 32), F32)).swapaxes(1, 2)
    queries, keys, values = wide[:, :4, :, ::2], wide[:, 4:6, ::-1, 1::2], wide[:, 6:, :, 3:19]
    sinks = mx.arange(8.0)[::2]
    plain = [np.array(x)[0] for x in (queries, keys, values)]
    wanted = attention(*plain, sinks=np.array(sinks))
    assert error(cache.attend(0, queries, keys, values, sinks=sinks)[0], wanted) < TOLERANCE[F32]


@pytest.mark.sweep
@pytest.mark.parametrize("keep", [0, 3, 18])
@pytest.mark.parametrize("bits", [None, 8])
def test_prefill_on_a_pool_too_small_to_store_it(target, keep, bits):
    options = {"window": 30, "keep": keep, "key_bits": bits, "value_bits": bits}
    pair = Pair(partial(new_cache, paged=True, max_bytes=24 * 2048), n_rows=2, **options)
    for n, lengths in ((7, None), (900, [900, 333]), (3, None), (700, [5, 700]), (1, None)):
        pair.check(n, lengths)
    assert_holds(pair.cache, pair.reference)


def test_sinks_of_any_float_dtype(target):
    pair = Pair(new_cache)
    for dtype in (F32, BF16, F16):
        pair.check(2, sinks=np.array([3, -2, 0, 1], dtype))


def test_layers_in_one_graph_merge_their_splits(target, many_splits):
    rng, cache = np.random.default_rng(0), new_cache(n_layers=3)
    keys, values = (noise(rng, (1, 2, 201, 16)) for _ in range(2))
    for layer in range(3):
        cache.append(layer, to_mlx(keys[:, :, :200]), to_mlx(values[:, :, :200]))
    out = to_mlx(keys[:, :, 200:])
    wanted = keys[0, :, 200:]
    for layer in range(3):
        out = cache.attend(layer, out, to_mlx(keys[:, :, 200:]), to_mlx(values[:, :, 200:]))
        wanted = attention(wanted, keys[0], values[0])
    assert error(out[0], wanted) < TOLERANCE[BF16]


def test_a_decode_step_is_one_launch_and_no_gather(emulated):
    pair = Pair(new_cache, n_rows=2, window=20, keep=2)
    pair.append(50, [50, 3])
    emulated.launches.clear()
    pair.attend(8)
    assert emulated.launches == ["attend"]


def test_long_prefill_on_a_sliding_layer_costs_tokens_times_window(monkeypatch):
    products, stock = [], mx.fast.scaled_dot_product_attention

    def counting(queries, keys, values, **options):
        products.append(queries.shape[2] * keys.shape[2])
        return stock(queries, keys, values, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", counting)
    tokens = mx.zeros((1, 2, 8192, 16))
    new_cache(window=128, keep=4, target="ops").attend(0, tokens, tokens, tokens)
    assert 8192 * 128 < sum(products) <= 2 * 8192 * 128


def test_the_output_has_the_queries_dtype_and_an_empty_call_is_empty(target):
    cache, x = new_cache(), mx.ones((1, 2, 3, 16))
    assert cache.attend(0, x, x, x).dtype == mx.float32
    assert cache.attend(0, x[:, :, :0], x[:, :, :0], x[:, :, :0]).shape == (1, 2, 0, 16)
    assert not cache.attend(0, x, x, x, lengths=[0]).any()
    assert cache.offsets == [3]


def test_the_reference_itself():
    assert visible(6, 4, 1) == [0, 4, 5, 6]
    values = np.arange(3.0).reshape(1, 3, 1)
    assert attention(np.zeros((1, 2, 1)), values, values, window=2).ravel().tolist() == [0.5, 1.5]
