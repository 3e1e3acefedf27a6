"""`ops` turns a ring now and then, so that attention can take the window where it lies."""

import mlx.core as mx
import numpy as np
import pytest
from attention_pair import Pair
from support import F32, active_memory, assert_holds, new_cache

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
