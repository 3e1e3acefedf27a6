"""A stand-in for a model, whose every row and state depends on all the tokens before it."""

import time
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
import numpy as np

from kvcache import KVCache, Pool
from kvcache.disk.file_format import read_head

SHAPES = {
    "global": {"n_layers": 2},
    "sliding": {"n_layers": 3, "window": [40, 40, None]},
    "only sliding": {"n_layers": 2, "window": [40, 300], "keep": [3, 0]},
    "latent": {"n_layers": 2, "n_kv_heads": 1, "head_dim": 64, "value_dim": 16},
    "recurrent": {"n_layers": 1, "checkpoints": True},
    "everything": {
        "n_layers": 4,
        "n_kv_heads": [1, 2, 3, 1],
        "window": [24, None, None, 24],
        "checkpoints": True,
    },
}


def new_pool(folder, shape="global", **options):
    defaults = {"n_kv_heads": 2, "head_dim": 16, "max_bytes": 2**22, "weights": "tiny"}
    return Pool(disk=folder, **defaults | SHAPES[shape] | options)


def text(seed, n):
    return np.random.default_rng(seed).integers(0, 200_000, n).tolist()


def _history(pool, tokens):
    weights = sum(map(ord, pool.weights))
    return np.cumsum(np.array(tokens, np.int64) % 9973 * np.arange(1, len(tokens) + 1)) + weights


def state_after(pool, tokens):
    last = int(_history(pool, tokens)[-1] % 2**20)
    return [
        (mx.arange(3000, dtype=mx.float32) + last).reshape(2, 1500),
        mx.array([last % 251, 1, 2], mx.bfloat16),
        mx.zeros((0, 4), mx.int32),
        mx.array([last % 2 == 0]),
    ]


def _append(pool, cache, tokens, start):
    history, options = _history(pool, tokens)[start:, None], pool.options
    for layer in range(options["n_layers"]):
        heads, *dims = (
            np.broadcast_to(options[name], options["n_layers"])[layer]
            for name in ("n_kv_heads", "head_dim", "value_dim")
        )
        grids = [np.arange(1, heads * dim + 1).reshape(1, heads, 1, dim) for dim in dims]
        rows = [(history * (grid + layer + 7 * i)) % 251 - 125 for i, grid in enumerate(grids)]
        cache.append(
            layer, *(mx.array(x.astype(np.float32)).astype(options["dtype"]) for x in rows)
        )


def feed(pool, cache, tokens):
    """From the cache's offset on, with checkpoints where the pool asks for them."""
    start, recurrent = cache.offsets[0], pool._block_pool.index.recurrent
    wanted = pool.checkpoint_offsets(cache, len(tokens) - start) if recurrent else []
    if start < len(tokens):
        _append(pool, cache, tokens, start)
    for offset in wanted:
        pool.checkpoint(cache, state_after(pool, tokens[:offset]), offset)


def check(pool, cache, tokens):
    """The cache holds the very bits that computing its prefix of `tokens` gives."""
    if not (n := cache.offsets[0]):
        return
    from support import assert_same_bits  # Here, since the processes that only write start often.

    fresh = KVCache(capacity=n, **pool.options)
    _append(pool, fresh, tokens[:n], 0)
    for layer in range(pool.options["n_layers"]):
        for got, wanted in zip(cache.read(layer), fresh.read(layer), strict=True):
            assert_same_bits(got, wanted)
    if pool._block_pool.index.recurrent:
        for got, wanted in zip(cache.checkpoint, state_after(pool, tokens[:n]), strict=True):
            assert got.dtype == wanted.dtype and mx.array_equal(got, wanted)


def turn(pool, prompt, reply=(), namespace=None, shared=False, checked=True):
    """Open, check what was reused, feed the rest and release. Returns the tokens reused."""
    (cache, n_reused), tokens = pool.open(prompt, namespace=namespace), [*prompt, *reply]
    if checked:
        check(pool, cache, prompt)
    feed(pool, cache, prompt)
    feed(pool, cache, tokens)
    state = state_after(pool, tokens) if pool._block_pool.index.recurrent else None
    pool.release(cache, tokens, checkpoint=state, shared=shared)
    return n_reused


def reused(pool, tokens, namespace=None):
    """How many of `tokens` a prompt that goes on from them gets. They are checked."""
    cache, n_reused = pool.open([*tokens, 0], namespace=namespace)
    check(pool, cache, tokens)
    return n_reused


def store(folder, tokens, shape="global", **options):
    with new_pool(folder, shape, **options) as pool:
        turn(pool, tokens)


def after_restart(folder, tokens, shape="global", namespace=None, **options):
    with new_pool(folder, shape, **options) as pool:
        return reused(pool, tokens, namespace)


def settle(pool):
    """Wait until the writer has done all that is due."""
    backlog, deadline = pool._disk.writer.backlog, time.monotonic() + 60
    while time.monotonic() < deadline:
        with pool._block_pool.lock:
            if backlog.next_work() is None:
                return
        time.sleep(0.002)
    raise TimeoutError


@contextmanager
def flushed_and_killed(folder, shape="global", **options):
    """A pool that ends without the writes of an orderly exit."""
    yield (pool := new_pool(folder, shape, **options))
    assert pool.flush()
    pool._disk.stop()


def files(folder):
    """In the order of their tokens."""

    def place(path):
        label = read_head(str(path)).label
        return label.start + label.first, label.kind

    return sorted(Path(folder).glob("kvcache-v1/*.safetensors"), key=place)


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
