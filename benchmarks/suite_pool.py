"""What a pool shares: the bytes that chats on one prompt hold, and the cost of a branch."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from harness import MODE, K, Result, clean, layers_that_fit, race, seconds, size_name, sized
from layers import HEAD_DIM, KV_HEADS, TOKEN_BYTES, fill, noise, stock_caches

from kvcache import KVCache, Pool

_PROMPT, _REPLY, _CHATS = sized((8 * K, 256, 16), (64, 16, 4))


def _pool(n_layers: int, n_tokens: int, heads: int = KV_HEADS) -> Pool:
    clean()
    n_bytes = n_layers * n_tokens * TOKEN_BYTES * heads // KV_HEADS
    return Pool(n_layers=n_layers, n_kv_heads=heads, head_dim=HEAD_DIM, max_bytes=n_bytes)


def _branch() -> Result:
    n_tokens = 4 * _PROMPT + 5  # Inside a page, so that the first write has one to copy.
    n_layers = layers_that_fit(2 * n_tokens * TOKEN_BYTES)
    pool, token = _pool(n_layers, n_tokens + K), noise(1, KV_HEADS, 1)
    cache, layers = fill(pool.open()[0], n_layers, [n_tokens]), stock_caches(n_layers, [n_tokens])

    def ours() -> Any:
        branch = cache.fork()
        for layer in range(n_layers):
            branch.append(layer, token, token)
        return branch.state

    # mlx-lm's deepcopy shares its buffers, and pays for the copy at the first write.
    def peer() -> Any:
        return [layer.update_and_fetch(token, token) for layer in copy.deepcopy(layers)]

    times = (time * 1e3 for time in seconds(ours, peer, n=15))
    return Result(f"Fork at {size_name(n_tokens)}, then one token", *times, "ms")


def _shared_prompt() -> Result:
    n_layers, prompt = layers_that_fit(_CHATS * 2 * _PROMPT * TOKEN_BYTES), list(range(_PROMPT))
    pool = _pool(n_layers, 3 * _PROMPT)
    pool.release(fill(pool.open()[0], n_layers, [_PROMPT]), prompt)
    chats = [fill(pool.open([*prompt, 0])[0], n_layers, [_REPLY]) for _ in range(_CHATS)]
    ours = pool.stats()["live_bytes"] + pool.stats()["cached_bytes"]

    shared, reply = stock_caches(n_layers, [_PROMPT]), noise(1, KV_HEADS, _REPLY)
    copies = [copy.deepcopy(shared) for _ in chats]
    del shared
    for chat in copies:
        mx.eval([layer.update_and_fetch(reply, reply) for layer in chat])
    peer = sum(layer.nbytes for chat in copies for layer in chat)
    name = f"{_CHATS} chats on one prompt of {size_name(_PROMPT)}"
    return Result(name, ours / 2**20, peer / 2**20, "MiB", 10, "smaller")


def _host_step(n_rows: int, n_tokens: int) -> Callable[[], Any]:
    """A step on one small layer, where bookkeeping is most of the work."""
    cache: KVCache = _pool(1, 2 * n_rows * n_tokens, heads=1).open()[0].fork([0] * n_rows)
    block, token = noise(n_rows, 1, n_tokens), noise(n_rows, 1, 1)
    cache.append(0, block, block, [n_tokens - row % 16 for row in range(n_rows)])

    def step() -> Any:
        cache.append(0, token, token)
        return cache.state

    return step


def run() -> Iterator[Result]:
    yield _shared_prompt()
    if MODE == "real" and mx.default_device() == mx.cpu:
        return  # The other rows time the kernels' path.
    yield _branch()
    n = sized(64, 2)
    steps = [_host_step(*size) for size in ((n, 256), (4 * n, 256), (4 * n, 2560))]
    few, base, many = (timing.host for timing in race(steps, 1, overlaps=[False], rounds=15))
    yield Result(f"Host step, {4 * n} rows against 4 x {n}", base, 4 * few, "us", 0.9, "of linear")
    yield Result(f"Host step, {4 * n} rows, 10x the pages", many, base, "us", 0.9, "as fast")
