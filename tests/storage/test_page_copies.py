"""Pages keep their rows when they are copied, also where a page is no whole number of records."""

import mlx.core as mx
import pytest
from support import assert_same_bits
from sweeps import one_in

from kvcache import KVCache, Pool


def gemma_4(n_layers, period, heads, dims=(256, 512), window=512, **bits):
    kinds = [int(layer % period == period - 1) for layer in range(n_layers)]
    return {
        "n_layers": n_layers,
        "n_kv_heads": [heads[kind] for kind in kinds],
        "head_dim": [dims[kind] for kind in kinds],
        "window": [(window, None)[kind] for kind in kinds],
        **bits,
    }


SMALL = gemma_4(4, 2, (2, 2), (16, 32), 8, key_bits=8, value_bits=8)
SHAPES = {
    "E2B at 8 bits": gemma_4(15, 5, (1, 1), key_bits=8, value_bits=8),
    "E4B at 8 and 4 bits": gemma_4(24, 6, (2, 2), key_bits=8, value_bits=4),
    "26B at 4 bits": gemma_4(30, 6, (8, 2), window=1024, key_bits=4, value_bits=4),
    "three plain sizes": {"n_layers": 3, "n_kv_heads": [2, 3, 1], "head_dim": [96, 128, 160]},
}


class Twins:
    """A pool's caches, each beside one outside it that has had the same tokens."""

    def __init__(self, shape, n_bytes, disk):
        self.shape = shape
        options = {"checkpoints": True, "disk": disk, "weights": "noise"}
        self.pool = Pool(**shape, max_bytes=n_bytes, **options)
        self.geometry = self.pool._arenas.geometry
        assert any(map(self.geometry.shifts, range(len(self.geometry.packings))))

    def new(self, n_tokens):
        return self.feed([self.pool.open()[0], KVCache(**self.shape, capacity=128)], n_tokens)

    def feed(self, pair, n_tokens):
        for layer in range(self.shape["n_layers"]):
            view = pair[0].layer(layer)
            keys, values = mx.random.normal((2, 1, view.n_kv_heads, n_tokens, view.head_dim))
            for cache in pair:
                cache.append(layer, keys, values)
        return pair

    def check(self, pair):
        for layer in range(self.shape["n_layers"]):
            assert_same_bits(*(mx.concatenate(cache.read(layer)) for cache in pair))


def copy_in_every_way(shape, n_bytes, disk):
    mx.random.seed(0)
    twins, state = Twins(shape, n_bytes, disk), mx.arange(3001)
    pool, low, pair = twins.pool, twins.new(70), twins.new(21)
    forks = [twins.feed([cache.fork() for cache in pair], 1) for _ in range(3)]
    for each in (pair, *forks):
        twins.check(each)

    def continue_from_a_hit():
        hit, n_reused = pool.open(range(30))
        assert n_reused == 21 and mx.array_equal(hit.checkpoint[0], state)
        twins.check(twins.feed([hit, pair[1].fork()], 2))

    pool.release(pair[0], range(21), checkpoint=[state])
    continue_from_a_hit()
    pool.flush()

    del low, forks[1:], each
    stats, moves = pool.stats(), pool._arenas.moves
    spare = sum(twins.geometry.block_pages) * twins.geometry.page_bytes
    pool.max_bytes = stats["live_bytes"] + stats["cached_bytes"] + spare
    assert pool._arenas.moves > moves
    twins.check(forks[0])
    continue_from_a_hit()
    pool.close()

    pool = Twins(shape, n_bytes, disk).pool
    other = pool.open()[0]
    twins.feed([other], 1)  # So that the restored rows get other pages.
    hit, _ = pool.open(range(30))
    twins.check(twins.feed([hit, pair[1].fork()], 2))
    pool.close()


def test_forks_hits_and_shrinking_keep_the_rows(target, tmp_path):
    copy_in_every_way(SMALL, "1MB", tmp_path)


@pytest.mark.parametrize("name", one_in(2, list(SHAPES)))
def test_at_real_sizes(name, tmp_path):
    copy_in_every_way(SHAPES[name] | {"target": "ops"}, "16MB", tmp_path)
