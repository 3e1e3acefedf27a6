"""KVCache's promises, one by one."""

import copy
import pickle
import threading

import mlx.core as mx
import numpy as np
import pytest
from support import BF16, F16, assert_same_bits, feed, held, new_cache, numbered

from kvcache import CacheOverflowError, KVCache, KVCacheError, RollbackError, targets


def test_a_trim_after_a_wrap_is_as_if_the_tokens_had_never_come(make):
    cache = make(window=8)
    for i in range(20):
        feed(cache, [i])
    cache.trim(6)
    assert held(feed(cache, [99])) == [7, 8, 9, 10, 11, 12, 13, 99]
    assert cache.offsets == [15]


def test_repeated_trims_count_together(make):
    cache = feed(make(window=8, keep=2, rollback=10), range(100))
    cache.trim(6)
    feed(cache, [94])
    assert cache.trimmable == [5]
    with pytest.raises(RollbackError, match=r"cannot go back 6 tokens from 95.*can undo only 5"):
        cache.trim(6)
    cache.trim(5)
    assert held(cache) == [0, 1, 84, 85, 86, 87, 88, 89]
    cache.trim(88)
    assert held(feed(cache, [50])) == [0, 1, 50]


def test_all_layers_and_rows_trim_or_none_does(make):
    cache = feed(make(n_layers=2, window=[None, 4], batch_size=2), range(60), 2, [60, 10])
    with pytest.raises(RollbackError, match=r"Row 0 .* layer 1"):
        cache.trim([30, 2])
    with pytest.raises(ValueError, match="Row 1 holds 10 tokens, so 11 cannot be trimmed"):
        cache.trim([1, 11])
    assert (held(cache, 0, 0), held(cache, 0, 1)) == (list(range(60)), list(range(10)))


def test_the_last_rows_win_a_write_longer_than_the_ring(make):
    assert held(feed(make(window=4), range(10))) == [6, 7, 8, 9]
    assert held(feed(make(window=4, keep=1, rollback=0), range(200))) == [0, 197, 198, 199]


def test_a_step_that_will_not_fit_is_refused_at_its_first_layer(make):
    cache = feed(make(n_layers=2, window=[4, None], capacity=10, batch_size=2), range(8), 2, [2, 8])
    with pytest.raises(
        CacheOverflowError, match="Row 1 of layer 1 holds 8 of 10 tokens and cannot"
    ):
        feed(cache, range(3))
    assert (held(cache, 0, 0), held(cache, 0, 1)) == ([0, 1], [4, 5, 6, 7])
    cache.capacity = 11
    assert held(feed(cache, range(8, 11), 2), 1, 1) == list(range(11))
    with pytest.raises(ValueError, match="at least 11"):
        cache.capacity = 10


def test_capacity_never_limits_a_sliding_layer(make):
    assert held(feed(make(window=6, capacity=2), range(50))) == list(range(44, 50))


def test_offsets_stay_put_during_a_step(make):
    cache, x = make(n_layers=3), numbered([1, 2])
    for layer in (2, 0):
        cache.append(layer, x, -x)
        assert cache.offsets == [0]
    assert "mid-step" in repr(cache)
    with pytest.raises(KVCacheError, match="Layer 2 already has this step's tokens, but layer 1"):
        cache.attend(2, x, x, x)
    for action in (cache.fork, lambda: KVCache.join([cache]), lambda: cache.save("unwritten")):
        with pytest.raises(KVCacheError, match=r"2 of 3 layers .* trim\(0\)"):
            action()
    cache.append(1, x, -x)
    assert cache.offsets == [2]


def test_one_layer_may_run_many_calls_ahead(make):
    cache = make(n_layers=2, window=5)
    for i in range(70):
        feed(cache, [i])
    cache.append(1, numbered(range(70)), -numbered(range(70)))
    assert cache.offsets == [70]
    assert held(cache, 0) == held(cache, 1) == list(range(65, 70))


def test_trim_zero_undoes_an_unfinished_step_or_says_that_it_cannot(make):
    cache = feed(make(n_layers=2, window=4, rollback=10), range(30), 2)
    feed(cache, range(10))
    cache.trim(0)
    assert held(cache, 0) == held(cache, 1) == [26, 27, 28, 29]
    feed(cache, range(11))
    with pytest.raises(RollbackError, match=r"unfinished step overwrote .* reset\(\)"):
        cache.trim(0)
    cache.reset()
    assert held(feed(cache, [5], 2)) == [5]


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("launched", [False, True])
def test_ctrl_c_inside_a_write_leaves_a_cache_that_says_so(make, monkeypatch, layer, launched):
    cache = feed(make(n_layers=2, window=4), range(30), 2)
    feed(cache, [77], layer)
    runner = targets.untested(None)

    def interrupted(*args, append=runner.append):
        if launched:
            append(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "append", interrupted)
        cache.append(layer, numbered([77]), numbered([77]))
    for action in (lambda: feed(cache, [1]), lambda: cache.read(0), cache.fork):
        with pytest.raises(KVCacheError, match=rf"layer {layer} was interrupted.*trim\(0\)"):
            action()
    cache.trim(0)
    assert held(feed(cache, [30], 2), layer) == [27, 28, 29, 30]


def test_what_read_returned_never_changes(make):
    cache = feed(make(window=3), range(3))
    before = cache.read(0)[0]
    mx.eval(feed(cache, range(10, 60)).state)
    assert before[0, 0, :, 0].tolist() == [0, 1, 2]


def test_ragged_rows_are_read_one_by_one(make):
    cache = feed(make(batch_size=2, window=4), range(9), lengths=[9, 2])
    with pytest.raises(ValueError, match=r"\[9, 2\] tokens.*Pass `row`"):
        cache.read(0)
    feed(cache, range(20, 23), lengths=mx.array([0, 3]))
    assert cache.read(0)[0][:, 0, :, 0].tolist() == [[5, 6, 7, 8], [1, 20, 21, 22]]


@pytest.mark.parametrize(
    ("source", "dtype"), [(np.float32, BF16), (np.float32, F16), (np.float16, BF16)]
)
def test_other_widths_are_rounded_to_nearest_even(target, source, dtype):
    ties = 1 + np.arange(64).reshape(1, 2, 2, 16) * 2.0 ** (-8 if dtype == BF16 else -11)
    cache = new_cache(dtype=mx.bfloat16 if dtype == BF16 else mx.float16)
    cache.append(0, mx.array(ties.astype(source)), mx.array(ties.astype(source)))
    assert_same_bits(cache.read(0)[0], ties.astype(dtype))


def test_layers_may_differ_in_shape(make):
    shapes = [(2, 16, 16), (1, 16, 16), (2, 16, 16), (1, 5, 2), (1, 16, 16)]
    heads, key_dims, value_dims = zip(*shapes, strict=True)
    cache = make(n_layers=5, n_kv_heads=heads, head_dim=key_dims, value_dim=value_dims)
    for first in (0, 21):
        for layer, (n, key_dim, value_dim) in enumerate(shapes):
            positions = range(50 * layer + first, 50 * layer + first + 21)
            cache.append(
                layer, numbered(positions, 1, n, key_dim), numbered(positions, 1, n, value_dim)
            )
        kept, cache = cache, cache.fork()
    for layer, (n, _, value_dim) in enumerate(shapes):
        assert_same_bits(
            kept.read(layer)[1], numbered(range(50 * layer, 50 * layer + 42), 1, n, value_dim)
        )


@pytest.mark.parametrize("duplicate", [KVCache.fork, copy.deepcopy, copy.copy])
def test_a_copy_is_independent(make, duplicate):
    cache = feed(make(), range(5))
    other = duplicate(cache)
    other.trim(2)
    feed(other, [40, 41])
    feed(cache, [50])
    assert (held(cache), held(other)) == ([0, 1, 2, 3, 4, 50], [0, 1, 2, 40, 41])


def test_rows_keep_their_own_tokens_through_join_and_fork(make):
    empty = make(window=8, keep=4, reserve=2)
    long, short = feed(empty.fork(), range(40)), feed(empty.fork(), range(6))
    batch = feed(KVCache.join([long, short]), [99])
    assert held(batch, row=0) == [0, 1, 2, 3, 37, 38, 39, 99]
    assert batch.fork([1]).offsets == [7]
    assert [held(batch.fork([1, 1, 0]), row=row)[4] for row in range(3)] == [4, 4, 37]
    with pytest.raises(KVCacheError, match=r"consumed by KVCache.join\(\)"):
        feed(long, [1])


def test_a_refused_join_consumes_nothing(target):
    a, b, pooled = feed(new_cache(), [1]), new_cache(window=4), new_cache(paged=True)
    for caches, message in (
        ([a, b], "window None against 4"),
        ([a, a], "twice"),
        ([a, pooled], "pools"),
    ):
        with pytest.raises(ValueError, match=message):
            KVCache.join(caches)
    with pytest.raises(ValueError, match="at least 1"):
        KVCache.join([])
    assert held(a) == [1]


def test_filling_in_one_thread_and_going_on_in_another(make):
    cache = feed(make(n_layers=2), [0], 2)
    for i in (1, 2):
        thread = threading.Thread(target=lambda i=i: (cache.read(0), feed(cache, [i], 2)))
        thread.start()
        thread.join()
    assert held(feed(cache, [3], 2), 1) == [0, 1, 2, 3]


@pytest.mark.parametrize("transform", [mx.compile, mx.vmap, mx.grad])
def test_transforms_are_refused_and_change_nothing(make, transform):
    cache, x = feed(make(), [7]), numbered([1]).astype(mx.float32)
    cache.attend(0, x)
    for call in (
        lambda: cache.attend(0, x, x, x),
        lambda: cache.attend(0, x),
        lambda: cache.append(0, x, x),
        lambda: cache.read(0),
        lambda: cache.trim(1),
    ):
        with pytest.raises(KVCacheError, match=r"under mx\.compile"):
            transform(lambda y, call=call: (call(), y.sum())[1])(x)
    assert held(cache) == [7]


@pytest.mark.parametrize("start", [2**31 - 10, 2**32 - 10, 2**40])
def test_positions_past_32_bits_on_a_ring(target, tmp_path, start):
    cache = feed(new_cache(window=6, keep=2), range(100))
    # The ring has 20 slots past the kept ones, so a jump of whole turns leaves its contents valid.
    jump = (start - 100) // 20 * 20
    cache._seq_lens.layers[0] = cache._seq_lens.layers[0].advanced([jump])
    cache._seq_lens.offsets = (100 + jump,)
    for i in range(100, 140):
        x = numbered([i])
        out = cache.attend(0, 0 * x, x, -x)
        assert out[0, 0, 0, 0].item() == pytest.approx(-(1 + 4 * i - 6) / 6, rel=0.01)
    cache.trim(3)
    cache.save(tmp_path / "far")
    loaded = KVCache.load(tmp_path / "far")
    assert loaded.offsets == [137 + jump] and loaded.offsets[0] > start
    assert held(loaded) == [0, 1, 133, 134, 135, 136]


def test_repr_and_pickle():
    cache = feed(new_cache(window=8, target="ops"), range(3))
    assert repr(cache) == (
        "KVCache(n_layers=1, n_kv_heads=2, head_dim=16, window=8, rollback=16, dtype=bfloat16, "
        "offsets=[3], target=ops, 3.0 KiB)"
    )
    with pytest.raises(TypeError, match=r"save\(\)"):
        pickle.dumps(cache)


def test_a_thread_lets_go_of_mlx_before_it_is_joined(monkeypatch):
    cache, cleared, clear = feed(new_cache(target="ops"), [1]), [], mx.clear_streams
    monkeypatch.setattr(
        mx, "clear_streams", lambda: (cleared.append(threading.get_ident()), clear())
    )
    thread = threading.Thread(target=feed, args=(cache, [2]))
    thread.start()
    thread.join()
    assert cleared.count(thread.ident) == 1 and threading.get_ident() not in cleared
    assert held(feed(cache, [3])) == [1, 2, 3]
