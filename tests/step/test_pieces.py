"""Attention over a history that is too long to gather at once, and what `ops` leaves uncopied."""

import mlx.core as mx
import numpy as np
import pytest
from attention_pair import Pair
from support import F32, active_memory, new_cache, to_mlx

from kvcache.spec.formats import Format
from kvcache.spec.layout import LayerSpec
from kvcache.spec.retention import Global
from kvcache.step import pieces
from kvcache.targets.kernels import KernelTarget

KIB = 1024


@pytest.fixture
def budget(monkeypatch):
    """Sets the budget, and returns the (heads, tokens) of each piece that is gathered."""
    monkeypatch.setattr(KernelTarget, "beats_gathering", lambda *_: False)
    monkeypatch.setattr(pieces, "stock_fuses", lambda *_: False)
    parts, part = [], pieces.Pieces._part

    def noting(self, row, head, n_heads, first, stop):
        parts.append((n_heads, stop - first))
        return part(self, row, head, n_heads, first, stop)

    def set_to(n_bytes):
        monkeypatch.setattr(pieces, "piece_bytes", lambda: n_bytes)
        monkeypatch.setattr(pieces.Pieces, "_part", noting)
        return parts

    return set_to


def peak_of(action):
    before = active_memory()
    mx.reset_peak_memory()
    mx.eval(action())
    return mx.get_peak_memory() - before


@pytest.mark.parametrize("bits", [None, 4])
def test_pieces_of_whole_heads(make, budget, monkeypatch, bits):
    parts = budget(2**30)
    pair = Pair(make, heads=(12, 6), dtype=F32, n_rows=3, key_bits=bits, value_bits=bits)
    pair.append(70, [70, 3, 70])
    monkeypatch.setattr(pieces.Pieces, "_head_bytes", lambda self, row: 2**28)
    monkeypatch.setattr(pieces.Pieces, "needed", True)
    pair.check(10, [10, 0, 9], sinks=np.linspace(-2, 4, 12, dtype=F32))
    assert parts == [(3, 80)] * 2 + [(3, 79)] * 2


@pytest.mark.parametrize(
    ("shape", "scoring"),
    [
        ({}, {}),
        ({"key_bits": 8, "value_bits": 4}, {"sinks": np.array([3, -np.inf, 0, 50], F32)}),
        ({"dims": (16, 32)}, {"softcap": 1.5, "scale": 0.7}),
        ({"dims": (32, 16), "heads": (4, 1), "latent": True}, {}),
    ],
    ids=["plain", "quantized with sinks", "softcap", "latent"],
)
def test_pieces_of_tokens(make, budget, shape, scoring):
    parts, pair = budget(1), Pair(make, dtype=F32, n_rows=2, **shape)
    pair.append(100, [100, 0])
    pair.check(70, [70, 9], **scoring)
    assert parts[:3] == [(1, 64), (1, 64), (1, 42)]
    pair.check(9, append=False, **scoring)
    assert pair.cache.offsets == [170, 9]


def test_pieces_are_joined_finely_where_scores_are_large(budget):
    parts, pair = budget(1), Pair(new_cache, heads=(4, 1), target="ops")
    # Whole scores near 144, which bfloat16 holds exactly. Their logsumexp it would round by 0.5.
    queries, keys, values = (np.sign(x) for x in pair.tokens(300))
    queries[..., 0] = keys[..., 0] = 12
    pair.check(300, tokens=[queries, keys, values], scale=1)
    assert len(parts) > 4


@pytest.mark.parametrize("paged", [False, True])
def test_the_temporary_does_not_grow_with_the_history(target, budget, paged, monkeypatch):
    # CUDA frees on a thread of its own, which on a busy host falls behind pieces as small as these.
    evaluate = mx.eval
    monkeypatch.setattr(mx, "eval", lambda *arrays: (evaluate(*arrays), mx.synchronize()))
    budget(128 * KIB)
    queries, peaks = mx.ones((1, 4, 16, 64), mx.float32), []
    for n in (1024, 8192):
        size = {"max_bytes": 2**23} if paged else {"capacity": n}
        cache = new_cache(paged, n_kv_heads=1, head_dim=64, dtype=mx.float32, **size)
        cache.append(0, *[mx.ones((1, 1, n, 64))] * 2)
        mx.eval(cache.state, queries)
        peaks.append(peak_of(lambda cache=cache: cache.attend(0, queries, softcap=9)))
    # A GPU holds all that two pieces compute until they end. At once, the longer takes 4 MiB.
    assert max(peaks) < 6 * 128 * KIB


def test_stock_attention_is_known_to_fuse_where_it_does():
    def fuses(dim):
        return pieces.stock_fuses(LayerSpec(2, Format(mx.bfloat16, dim, dim), Global()), 4, 64, 512)

    assert fuses(128) == (mx.default_device() == mx.gpu)
    assert not fuses(1000)


@pytest.mark.parametrize(
    "scoring", [{}, {"softcap": 9}, {"latent": True}], ids=["plain", "softcap", "latent"]
)
@pytest.mark.parametrize("n_tokens", [2000, 2048], ids=["with room", "filled by one call"])
def test_a_step_on_ops_copies_none_of_the_history(scoring, n_tokens):
    cache = new_cache(head_dim=256, dtype=mx.float32, capacity=2048, target="ops")
    history = to_mlx(np.ones((1, n_tokens, 2, 256), F32)).swapaxes(1, 2)
    cache.append(0, history, 2 * history)
    mx.eval(cache.state)
    cache.trim(1)
    queries, token = (
        mx.ones((1, 4, 1, 512 if "latent" in scoring else 256)),
        mx.ones((1, 2, 1, 256)),
    )
    assert peak_of(lambda: cache.attend(0, queries, token, token, **scoring)) < cache.nbytes / 16
