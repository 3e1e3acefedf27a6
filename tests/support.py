"""Small helpers that many tests share."""

import gc

import ml_dtypes
import mlx.core as mx
import numpy as np

from kvcache import KVCache, Pool

BF16, F16, F32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32)
MLX_TYPES = {BF16: mx.bfloat16, F16: mx.float16, F32: mx.float32}
FINITE = 0xBFFF  # Any 16 bits are a finite number once they are masked with this.
SMALL = {"n_layers": 1, "n_kv_heads": 2, "head_dim": 16}


def new_cache(paged=False, **options):
    options = SMALL | options
    if not paged:
        return KVCache(**{"capacity": 512} | options)
    options.pop("reserve", None)
    n_rows = options.pop("batch_size", 1)
    return Pool(**{"max_bytes": 2**22} | options).open()[0].fork([0] * n_rows)


def to_mlx(x):
    return mx.array(np.ascontiguousarray(x).view(f"u{x.itemsize}")).view(MLX_TYPES[x.dtype])


def to_numpy(x):
    dtype = next(key for key, value in MLX_TYPES.items() if value == x.dtype)
    return np.array(x.view({2: mx.uint16, 4: mx.uint32}[x.itemsize])).view(dtype)


def noise(rng, shape, dtype=BF16):
    return rng.standard_normal(shape).astype(dtype)


def assert_same_bits(got, wanted):
    got, wanted = (to_numpy(x) if isinstance(x, mx.array) else x for x in (got, wanted))
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_array_equal(*(np.ascontiguousarray(x).view(np.uint8) for x in (got, wanted)))


def assert_holds(cache, reference):
    assert cache.offsets == reference.offsets
    for row, layers in enumerate(reference.rows):
        for layer, pair in enumerate(layers):
            got = cache.read(layer, row)
            if pair is None:
                assert got[0].shape[2] == got[1].shape[2] == 0
                continue
            for bits, mine, wanted in zip(
                reference.bits, got, reference.read(layer, row), strict=True
            ):
                if bits is None:
                    assert_same_bits(mine, wanted)
                else:  # Equal as numbers: a decoded NaN or zero has no particular sign.
                    np.testing.assert_array_equal(to_numpy(mine).astype(F32), wanted.astype(F32))


def numbered(positions, n_rows=1, heads=2, dim=16):
    """Tokens whose every element is the given number."""
    column = mx.array(list(positions), mx.float32).astype(mx.bfloat16)[:, None]
    return mx.broadcast_to(column, (n_rows, heads, column.shape[0], dim))


def feed(cache, positions, n_layers=1, lengths=None):
    tokens = numbered(positions, len(cache.offsets))
    for layer in range(n_layers):
        cache.append(layer, tokens, -tokens, lengths)
    return cache


def held(cache, layer=0, row=0):
    """The numbers of the tokens that feed() put in."""
    keys, values = cache.read(layer, row)
    assert mx.array_equal(keys, -values)
    return [round(x) for x in keys[0, -1, :, -1].tolist()]


def active_memory():
    while gc.collect():  # A finalizer can let go of more.
        pass
    mx.synchronize()
    return mx.get_active_memory()


def assert_counts_agree(pool):
    """The pool's running counts are those that its sequences and its index add up to."""

    def counts():
        cached = [sorted(queue) for queue in blocks.queues._queues]
        arrays = blocks.ref_count.tolist(), blocks.cache_count.tolist(), sorted(blocks._free_pages)
        return pool.stats(), blocks.promised_pages, list(blocks.queues.pages), cached, arrays

    pool.stats()
    blocks = pool._block_pool.blocks
    before = counts()
    pool._block_pool._recount()
    assert counts() == before
    held = [page for block in np.flatnonzero(blocks.size) for page in blocks.pages_of(block)]
    assert sorted(held + blocks._free_pages) == list(range(blocks.n_pages))


def assert_no_page_is_lost(pool):
    """For a pool whose caches have all been dropped."""
    pool.clear()
    assert pool.stats()["free_bytes"] == pool.nbytes and not pool._block_pool.blocks.promised_pages
    assert_counts_agree(pool)
