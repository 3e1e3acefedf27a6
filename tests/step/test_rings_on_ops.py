"""`ops` turns a ring now and then, so that attention can take the window where it lies."""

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


def test_an_interrupted_turn_loses_nothing():
    def set_up():
        cache = feed(new_cache(window=20, target="ops"), range(50))
        assert held(cache) == [*range(30, 50)]
        return feed(cache, range(50, 66))

    def action(cache):
        token = numbered([66])
        cache.attend(0, token, token, -token)
        cache.append(0, numbered([67]), -numbered([67]))
        cache.read(0)
        cache.fork()

    def check(cache):
        cache.trim(0)
        assert held(cache) == [*range(cache.offsets[0] - 20, cache.offsets[0])]

    assert interrupt_everywhere(set_up, action, check) > 100
