"""`recent`: each query sees its newest tokens as they were given, and the rest through codes."""

import mlx.core as mx
import numpy as np
import pytest
from interrupts import interrupt_everywhere
from support import new_cache

import kvcache
from kvcache import KVCache, Pool, RollbackError
from kvcache.spec.formats import Format
from kvcache.step import pieces, readers

DIM, RECENT, LONGEST = 16, 6, 260
OPTIONS = {"key_bits": 4, "value_bits": 4, "recent": RECENT, "dtype": mx.float32}
FORMAT = Format(mx.float32, DIM, DIM, 4, 4)


class Sequences:
    """Two rows of inputs for a layer with two KV heads, and the attention that they should get."""

    def __init__(self, window=None, keep=0, recent=RECENT, **how):
        rng, self.how = np.random.default_rng(0), how
        sizes = (4, DIM * (1 + how.get("latent", False))), (2, DIM), (2, DIM)
        self.given = [rng.standard_normal((2, h, LONGEST, d), np.float32) for h, d in sizes]
        codes = FORMAT.encode(*map(mx.array, self.given[1:]))
        self.decoded = [np.array(x) for x in FORMAT.decode(codes)]
        self.keep, self.span = keep, (window or 2**30) - keep
        self.recent = min(recent, self.span)
        self.options = OPTIONS | {"window": window, "keep": keep, "recent": recent}

    def inputs(self, offsets, n):
        return [
            mx.array(np.stack([x[row, :, at : at + n] for row, at in enumerate(offsets)]))
            for x in self.given
        ]

    def seen(self, row, at, every=1):
        tokens = [t for t in range(0, at + 1, every) if t < self.keep or at - t < self.span]
        exact = (at - np.array(tokens) < self.recent)[:, None]
        return [
            np.where(exact, given[row][:, tokens], decoded[row][:, tokens]).astype(np.float64)
            for given, decoded in zip(self.given[1:], self.decoded, strict=True)
        ]

    def attention(self, row, at, every):
        keys, values = (x.repeat(2, 0) for x in self.seen(row, at, every))
        if self.how.get("latent"):
            keys, values = np.concatenate([keys, values], -1), keys
        scores = np.einsum("htd,hd->ht", keys, self.given[0][row, :, at]) / keys.shape[2] ** 0.5
        cap, sinks = self.how.get("softcap"), self.how.get("sinks")
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
        totals = weights.sum(1) + (0 if sinks is None else np.exp(np.array(sinks)))
        return np.einsum("ht,htd->hd", weights / totals[:, None], values)

    def forward(self, step, *inputs):
        return step.attend(0, *inputs, **self.how)

    def feed(self, cache, lengths, run=None, every=1):
        offsets, step = cache.offsets, cache.prepare(lengths)
        out = np.array((run or self.forward)(step, *self.inputs(offsets, max(lengths))))
        step.commit()
        for row, (start, n) in enumerate(zip(offsets, lengths, strict=True)):
            assert not out[row, :, n:].any()
            for i in range(n):
                wanted = self.attention(row, start + i, every)
                np.testing.assert_allclose(out[row, :, i], wanted, atol=3e-5)


LAYERS = {
    "global": {},
    "sliding": {"window": 20, "keep": 2},
    "narrower than recent": {"window": 7, "keep": 3},
    "latent, capped, sinks": {"latent": True, "softcap": 3.0, "sinks": mx.arange(4.0)},
}


@pytest.mark.parametrize("kind", LAYERS)
def test_however_the_tokens_are_cut(target, kind, many_splits):
    data = Sequences(**LAYERS[kind])
    paged = kind in ("sliding", "latent, capped, sinks")
    cache = new_cache(paged, **data.options, batch_size=2, reserve=1)
    for lengths in [1, 0], [8, 1], [1, 1], [90, 75], [1, 1], [8, 3]:
        data.feed(cache, lengths)
    cache.trim([13, 2])
    data.feed(cache := cache.fork(), [1, 1])
    for got, wanted in zip(cache.read(0, 1), data.seen(1, cache.offsets[1] - 1), strict=True):
        np.testing.assert_allclose(np.array(got[0]), wanted, atol=1e-6)


def test_a_call_that_is_fused_but_stored_first(kernels):
    data = Sequences()
    cache = new_cache(**data.options)
    for n in 9, 12:
        data.feed(cache, [n])


@pytest.mark.parametrize("n_bytes", [60_000, 2_000_000], ids=["cut", "whole heads"])
def test_a_long_history_in_pieces(n_bytes, monkeypatch):
    data, used, attend = Sequences(sinks=mx.arange(4.0)), [], pieces.Pieces.attend
    monkeypatch.setattr(pieces, "piece_bytes", lambda: n_bytes // 3)
    monkeypatch.setattr(pieces.Pieces, "attend", lambda *a: used.append(1) or attend(*a))
    cache = new_cache(**data.options, batch_size=2, target="ops")
    for lengths in [150, 3], [100, 80]:
        data.feed(cache, lengths)
    assert used


def test_capture_with_a_shared_layer(kernels):
    data = Sequences()
    cache = new_cache(**data.options, n_layers=2, batch_size=2)

    def forward(step, queries, keys, values):
        step.attend(0, -queries, keys, values)
        step.append(1, keys, values)
        return (step.attend(0, queries) + step.attend(1, queries)) / 2

    captured = kvcache.capture(forward)
    for _ in range(RECENT + 3):
        data.feed(cache, [1, 1], captured)
    assert (captured.reason, captured.n_traces) == ("", 1)


@pytest.mark.parametrize("kind", ["global", "sliding"])
def test_a_shared_layer_attends_again_after_a_long_call(kind):
    data = Sequences(**LAYERS[kind])
    cache = new_cache(**data.options, n_layers=2, target="ops")

    def forward(step, queries, keys, values):
        step.attend(0, queries, -keys, values)
        step.attend(1, -queries, keys, values)
        out = step.attend(1, queries)
        with pytest.raises(RollbackError, match="The layer has evicted"):
            step.attend(0, queries)
        return out

    for _ in range(2):
        data.feed(cache, [100], forward)


@pytest.mark.parametrize("recent", [1, RECENT])
def test_chosen_tokens(target, recent, monkeypatch):
    data = Sequences(recent=recent)
    cache = new_cache(recent > 1, **data.options, batch_size=2)

    def forward(step, *inputs):
        chosen = mx.broadcast_to(mx.arange(0, 120, 2), (2, 1, step.n_tokens, 60))
        return step.attend_chosen(0, *inputs, chosen)

    monkeypatch.setattr(readers, "_MOST_BYTES", 4_000_000)
    captured = kvcache.capture(forward)
    for lengths in [3, 1], [90, 20], [1, 1], [1, 1]:
        data.feed(cache, lengths, captured, every=2)
    assert bool(captured.reason) == (target == "ops")


def test_a_token_that_is_not_finite_spoils_only_the_queries_that_see_it():
    data = Sequences(window=20)
    queries, keys, values = data.inputs([0], 100)
    values[:, :, 50] = mx.nan
    out = new_cache(**data.options, target="ops").attend(0, queries, keys, values)
    assert np.flatnonzero(np.isnan(out[0]).any((0, 2))).tolist() == list(range(50, 70))


def test_a_trim_past_the_ring_is_refused():
    data = Sequences()
    cache = new_cache(**data.options, rollback=70, target="ops")
    data.feed(cache, [200])
    assert cache.trimmable == [70]
    with pytest.raises(RollbackError, match="ring of recent tokens can undo only 70"):
        cache.trim(71)
    cache.trim(70)
    data.feed(cache, [3])


def test_files_hits_and_the_disk(target, tmp_path):
    data, tokens = Sequences(), list(range(200))
    options = {"n_layers": 1, "n_kv_heads": 2, "head_dim": DIM} | data.options
    options |= {"max_bytes": "1 MiB", "weights": "w", "disk": tmp_path / "folder"}
    with Pool(**options) as pool:
        cache, _ = pool.open(tokens)
        data.feed(cache, [200])
        cache.save(tmp_path / "cache")
        pool.release(cache, tokens)
        cache, n_reused = pool.open([*tokens[:150], 999, 999])
        assert n_reused == 150
        data.feed(cache, [1])
        data.feed(KVCache.load(tmp_path / "cache", pool=pool), [1])
    data.feed(KVCache.load(tmp_path / "cache"), [1])
    with Pool(**options) as pool:
        cache, n_reused = pool.open([*tokens, 0])
        assert n_reused == pool.stats()["disk_reused_tokens"] == 200
        data.feed(cache, [1])
    with Pool(**options | {"recent": None}) as pool:
        assert pool.open(tokens)[1] == 0
        with pytest.raises(ValueError, match="recent 6 against None"):
            KVCache.load(tmp_path / "cache", pool=pool)


@pytest.mark.parametrize("kind", ["global", "sliding"])
def test_quantizing_keeps_the_newest_tokens(kind):
    data = Sequences(**LAYERS[kind])
    plain = data.options | {"key_bits": None, "value_bits": None}
    cache = new_cache(**plain, batch_size=2, target="ops")
    assert "recent" not in cache.options  # Plain rows are all exact.
    cache.append(0, *data.inputs([0, 0], 100)[1:], lengths=[100, 4])
    given = [cache.read(0, row)[0][:, :, -RECENT:] for row in range(2)]
    cache = cache.quantized(4, 4, RECENT + 5).quantized(4, 4, RECENT).quantized(4, 4)
    for other in cache.quantized(4, 4, RECENT + 5), cache.quantized(None, None):
        for row, keys in enumerate(given):
            assert mx.array_equal(other.read(0, row)[0][:, :, -RECENT:], keys)
    cache.trim([10, 1])
    data.feed(cache, [3, 3])
    assert "recent" not in cache.quantized(4, 4, 0).options


@pytest.mark.parametrize("paged", [False, True])
def test_an_interrupt_leaves_the_cache_right_or_refusing(paged):
    data = Sequences()

    def set_up():
        cache = new_cache(paged, **data.options, target="ops")
        cache.append(0, *data.inputs([0], 75)[1:])
        return cache

    def check(cache):
        if cache.mid_step:
            cache.trim(0)
        data.feed(cache, [1])

    interrupt_everywhere(set_up, lambda c: c.attend(0, *data.inputs([75], 3)), check, sample=25)


def test_a_pool_so_small_that_the_ring_goes_round(target):
    data = Sequences()
    cache = new_cache(True, **data.options, max_bytes=50_000)
    for n in 100, 1, 120, 8, 20:
        data.feed(cache, [n])


def test_a_call_of_padding_alone(target):
    cache = KVCache(n_layers=1, n_kv_heads=1, head_dim=32, key_bits=8, recent=4, batch_size=2)
    x = mx.ones((2, 1, 20, 32))
    cache.append(0, x, x)
    assert not cache.attend(0, x, x, x, lengths=[0, 0]).any() and cache.offsets == [20, 20]


def test_decoding_takes_two_launches(emulated):
    data = Sequences()
    cache = new_cache(**data.options)
    data.feed(cache, [8])
    data.feed(cache, [1])
    emulated.launches.clear()
    data.feed(cache, [1])
    assert emulated.launches == ["attend", "merge"]
