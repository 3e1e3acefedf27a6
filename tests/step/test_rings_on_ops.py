"""`ops` turns a ring now and then, so that attention can take the window where it lies."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from attention_pair import Pair
from interrupts import interrupt_everywhere
from support import F32, active_memory, assert_holds, feed, held, new_cache, numbered

from kvcache import KVCache


@pytest.mark.parametrize("n_rows", [1, 2])
def test_a_ring_is_copied_once_per_slack(n_rows):
    cache = new_cache(head_dim=256, window=1024, batch_size=n_rows, dtype=mx.float32, target="ops")
    cache.append(0, *[mx.ones((n_rows, 2, 1500, 256))] * 2)
    tokens, n_copies = mx.ones((n_rows, 2, 1, 256)), 0
    for _ in range(3 * 17):
        mx.eval(cache.state)
        before = active_memory()
        mx.reset_peak_memory()
        mx.eval(cache.attend(0, tokens, tokens, tokens))
        n_copies += mx.get_peak_memory() - before > cache.nbytes / 4
    assert n_copies == 3


@pytest.mark.parametrize("seed", range(4))
def test_every_call_finds_the_tokens_of_a_turned_ring(seed):
    pair = Pair(new_cache, dtype=F32, n_rows=1 + seed % 2, window=13, rollback=9, target="ops")
    rng, n_rows = np.random.default_rng(seed), pair.n_rows
    pair.append(30)
    for _ in range(60):
        for _ in range(rng.integers(1, 6)):
            pair.check(int(rng.choice([1, 1, 1, 3, 9, 10, 30])))
        match rng.integers(5):
            case 0:
                nan = mx.full((n_rows, 2, 4, 16), mx.nan)
                pair.cache.attend(0, nan, nan, nan)
                pair.cache.trim(4)
            case 1:
                pair.cache = pair.cache.fork()
            case 2:
                pair.cache = KVCache.from_arrays(pair.cache.to_arrays(), "ops")
            case 3 if n_rows == 2:
                pair.check(2, [2, 1])
                pair.check(2, [1, 2])
            case _:
                assert_holds(pair.cache, pair.reference)


def decode(cache):
    token = numbered(cache.offsets)
    mx.eval(cache.attend(0, token, token, -token))
    return cache


@pytest.mark.parametrize(
    "action",
    [decode, KVCache.fork, lambda cache: cache.run_step(cache.attend, 0, numbered([0]))],
    ids=["a step", "a fork", "a result that is dropped"],
)
def test_another_thread_finds_the_ring_whole_after_any_interrupt(action):
    def set_up():
        cache = decode(feed(new_cache(window=20, target="ops"), range(49)))
        assert cache._store.regions[0].allocation.turn
        return feed(cache, range(50, 67))  # The window has come round again.

    def check(cache):
        cache.trim(0)
        end = cache.offsets[0]
        assert thread.submit(held, cache).result() == [*range(end - 20, end)]

    with ThreadPoolExecutor(1) as thread:
        assert interrupt_everywhere(set_up, action, check) > 50
