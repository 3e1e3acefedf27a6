"""The paged pool: attention, forks, shared prompts and the host's time."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
from harness import K, Result, clean, compare, layers_that_fit, race, seconds, size_name
from layers import (
    HEAD_DIM,
    KV_HEADS,
    RAGGED,
    TOKEN_BYTES,
    fill,
    noise,
    our_cache,
    our_step,
    stock_caches,
)

from kvcache import KVCache, Pool


def _pool(n_layers: int, n_tokens: int, heads: int = KV_HEADS) -> Pool:
    clean()
    n_bytes = n_layers * n_tokens * TOKEN_BYTES * heads // KV_HEADS
    return Pool(n_layers=n_layers, n_kv_heads=heads, head_dim=HEAD_DIM, max_bytes=n_bytes)


def _paged_attention(name: str, lengths: Sequence[int]) -> Result:
    n_layers = layers_that_fit(max(lengths) * len(lengths) * TOKEN_BYTES)
    pool = _pool(n_layers, sum(lengths) + K * len(lengths))
    cache = fill(pool.open()[0].fork([0] * len(lengths)), n_layers, lengths)
    steps = [our_step(each, n_layers) for each in (cache, our_cache(n_layers, lengths))]
    paged, unpaged = race(steps, n_layers, rounds=24, n=6)
    return compare(f"Paged attend, {name}", paged, unpaged, 1 / 1.1, meaning="of unpaged")


def _forks() -> Iterator[Result]:
    n_tokens = 32 * K + 5  # Inside a page, so that the first write has one to copy.
    n_layers = layers_that_fit(2 * n_tokens * TOKEN_BYTES)
    pool = _pool(n_layers, 33 * K)
    cache, layers = fill(pool.open()[0], n_layers, [n_tokens]), stock_caches(n_layers, [n_tokens])
    before, forks, token = pool.stats()["live_bytes"], [], noise(1, KV_HEADS, 1)
    ours, peer = (
        time / 10
        for time in seconds(
            lambda: forks.extend(cache.fork() for _ in range(10)),
            lambda: forks.extend(copy.deepcopy(layers) for _ in range(10)),
            n=10,
        )
    )
    details = {"new_bytes": pool.stats()["live_bytes"] - before}
    yield Result("Fork at 32K, the call alone", ours * 1e6, peer * 1e6, "us", 20, details=details)

    forks.clear()

    # mlx-lm's deepcopy shares its buffers, and pays for the copy at the first write.
    def our_branch() -> Any:
        branch = cache.fork()
        for layer in range(n_layers):
            branch.append(layer, token, token)
        return branch.state

    def peer_branch() -> Any:
        return [layer.update_and_fetch(token, token) for layer in copy.deepcopy(layers)]

    times = (time * 1e6 for time in seconds(our_branch, peer_branch, n=10))
    yield Result("Fork at 32K, then one token", *times, "us")


def _shared_prompt() -> Result:
    n_layers, prompt = layers_that_fit(16 * 9 * K * TOKEN_BYTES), list(range(8 * K))
    pool = _pool(n_layers, 16 * K)
    pool.release(fill(pool.open()[0], n_layers, [len(prompt)]), prompt)
    chats = [fill(pool.open([*prompt, 0])[0], n_layers, [256]) for _ in range(16)]
    ours = pool.stats()["live_bytes"] + pool.stats()["cached_bytes"]

    shared, reply = stock_caches(n_layers, [len(prompt)]), noise(1, KV_HEADS, 256)
    copies = [copy.deepcopy(shared) for _ in chats]
    del shared
    for chat in copies:
        mx.eval([layer.update_and_fetch(reply, reply) for layer in chat])
    peer = sum(layer.nbytes for chat in copies for layer in chat)
    return Result("16 chats on one 8K prompt", ours / 2**20, peer / 2**20, "MiB", 10, "smaller")


def _host_step(n_rows: int, n_tokens: int, room: int) -> Callable[[], Any]:
    """A step on one small layer, where bookkeeping is most of the work."""
    pool = _pool(1, room, heads=1)
    cache: KVCache = pool.open()[0].fork([0] * n_rows)
    block, token = noise(n_rows, 1, n_tokens), noise(n_rows, 1, 1)
    cache.append(0, block, block, [n_tokens - row % 16 for row in range(n_rows)])

    def step() -> Any:
        cache.append(0, token, token)
        return cache.state

    return step


def run() -> Iterator[Result]:
    for n in (K, 32 * K, 128 * K):
        yield _paged_attention(size_name(n), [n])
    yield _paged_attention("16 rows of 512 to 8,192", RAGGED)
    yield from _forks()
    yield _shared_prompt()

    sizes = (64, 256, 128 * K), (256, 256, 128 * K), (256, 2560, 1280 * K)
    timings = race([_host_step(*size) for size in sizes], 1, overlaps=[False], rounds=16)
    few, base, many = (timing.host for timing in timings)
    yield Result("Host step, 256 sequences against 4 x 64", base, 4 * few, "us", 0.9, "of linear")
    yield Result("Host step, 256 sequences, 10x the pages", many, base, "us", 0.9, "as fast")
