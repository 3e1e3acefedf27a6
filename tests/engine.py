"""A stand-in for a model on a pool, whose every row and state tells which tokens made it."""

import mlx.core as mx
import numpy as np
from reference import visible
from support import BF16, FINITE, assert_same_bits, to_mlx

from kvcache import Pool

TOKEN = 64  # bytes, for one head of one layer


def text(seed, n):
    return np.random.default_rng(seed).integers(10, 50_000, n).tolist()


def _sums(tokens, salt):
    """For each token, a number that depends on all tokens up to it."""
    mixed = (np.array(tokens, np.uint64) + np.uint64(salt + 1)) * np.uint64(0x9E3779B97F4A7C15)
    return np.cumsum(
        mixed * (np.arange(len(tokens), dtype=np.uint64) * np.uint64(2) + np.uint64(1))
    )


def rows(tokens, salt, heads=1, positions=slice(None)):
    own = _sums(tokens, salt)[positions].view(np.uint16).reshape(1, 1, -1, 4) & FINITE
    return np.tile(own, (1, heads, 1, 4)).view(BF16)


def state(tokens, n_bytes, salt=0):
    """Arrays of several types and odd sizes, as a hybrid has."""
    mark = int(_sums(tokens, salt)[-1] >> np.uint64(41))
    return [mx.full((3,), mark % 251, mx.uint8), mx.full((n_bytes // 4 - 4,), mark, mx.float32)]


def assert_same_state(got, wanted):
    assert [x.dtype for x in got] == [x.dtype for x in wanted]
    assert all(mx.array_equal(*pair) for pair in zip(got, wanted, strict=True))


class Engine:
    def __init__(self, max_bytes, windows=(None,), heads=None, state_tokens=0, **options):
        self.windows, self.heads = list(windows), list(heads or [1] * len(windows))
        self.state_bytes = state_tokens * TOKEN
        self.pool = Pool(
            n_layers=len(windows),
            n_kv_heads=self.heads,
            head_dim=16,
            window=self.windows,
            max_bytes=int(max_bytes),
            checkpoints=state_tokens > 0,
            **options,
        )

    def feed(self, cache, tokens, chunk=2048):
        """Bring a cache to hold `tokens`."""
        tokens = np.array(tokens, np.uint64)  # Once, rather than for each chunk and layer.
        for start in range(cache.offsets[0], len(tokens), chunk):
            stop = min(start + chunk, len(tokens))
            offsets = self.pool.checkpoint_offsets(cache, stop - start) if self.state_bytes else []
            for layer, heads in enumerate(self.heads):
                x = to_mlx(rows(tokens[:stop], layer, heads, slice(start, stop)))
                cache.append(layer, x, x)
            for offset in offsets:
                self.pool.checkpoint(cache, state(tokens[:offset], self.state_bytes), offset)
        return cache

    def check(self, cache, tokens):
        assert cache.offsets == [len(tokens)]
        for layer, (window, heads) in enumerate(zip(self.windows, self.heads, strict=True)):
            seen = list(visible(len(tokens) - 1, window, 0))
            assert_same_bits(cache.read(layer)[0], rows(tokens, layer, heads, seen))

    def serve(self, prompt, reply=(), namespace=None, **release):
        """One request, checked. Returns the tokens reused."""
        prompt, tokens = list(prompt), [*prompt, *reply]
        cache, n_reused = self.pool.open(prompt, namespace=namespace)
        if n_reused:
            self.check(cache, prompt[:n_reused])
        if n_reused and self.state_bytes:
            assert_same_state(cache.checkpoint, state(prompt[:n_reused], self.state_bytes))
        self.check(self.feed(self.feed(cache, prompt), tokens, chunk=128), tokens)
        last = state(tokens, self.state_bytes) if self.state_bytes else None
        self.pool.release(cache, tokens, checkpoint=last, **release)
        return n_reused


def planned(n_tokens, windows=(None,), heads=None, state_tokens=0):
    """The bytes of one conversation by itself."""
    kinds = zip(windows, heads or [1] * len(windows), strict=True)
    held = sum(n * min(n_tokens, window + 16 if window else n_tokens) for window, n in kinds)
    return (held + state_tokens) * TOKEN
