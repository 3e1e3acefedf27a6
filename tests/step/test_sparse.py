"""Index rows, choosing, and attention over chosen tokens, against numpy in float64."""

import itertools
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import pytest
from interrupts import interrupt_everywhere
from support import new_cache

import kvcache
from kvcache import KVCache, Pool, StepError
from kvcache.step import readers
from kvcache.step.warm import warm

DIM, INDEX_DIM, LONGEST = 16, 32, 120


def host(x):
    return np.array(x.astype(mx.float32)).astype(np.float64)


def summarize(groups, firsts):
    """Depends on each row's place in its group, and on the group's position."""
    places = mx.arange(1, groups.shape[3] + 1)[:, None]
    return (groups * places).mean(3) * mx.cos(firsts[:, None, :, None] * 1.0)


class Family(NamedTuple):
    kv_heads: int
    heads: int
    index_heads: int
    k: int
    summed: bool = True
    block: int = 1
    group: int = 1
    local: int = 0
    latent: bool = False


FAMILIES = {
    "tokens": Family(1, 3, 10, 12, latent=True),
    "groups": Family(2, 4, 4, 3, block=4, group=4),
    "blocks": Family(2, 4, 2, 3, summed=False, block=6, local=1),
}
families = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


class Sequences:
    """Two rows of inputs for one sparse layer, and what each position should get."""

    def __init__(self, family, seed=0):
        self.family, rng = family, np.random.default_rng(seed)
        sizes = {
            "queries": (family.heads, DIM * (1 + family.latent)),
            "keys": (family.kv_heads, DIM),
            "values": (family.kv_heads, DIM),
            "asking": (family.index_heads, INDEX_DIM),
            "rows": (1, INDEX_DIM),
            "weights": (family.index_heads, 1),
        }
        self.all = {
            name: rng.standard_normal((2, heads, LONGEST, dim), np.float32)
            for name, (heads, dim) in sizes.items()
        }
        self.all["weights"] = np.abs(self.all["weights"])
        self.all["rows"] += 1  # With the next line, few scores tie at 0.
        self.all["asking"] += 0.2
        self.options = {
            "n_layers": 1,
            "n_kv_heads": family.kv_heads,
            "head_dim": DIM,
            "index_dim": INDEX_DIM,
            "index_group": family.group,
            "dtype": mx.float32,
        }

    def inputs(self, offsets, n):
        return {
            name: mx.array(np.stack([x[row, :, at : at + n] for row, at in enumerate(offsets)]))
            for name, x in self.all.items()
        }

    def forward(self, step, x, **more):
        own = self.family
        chosen = step.choose(
            0,
            x["asking"],
            x["rows"],
            own.k,
            weights=x["weights"][..., 0] if own.summed else None,
            block=own.block,
            local=own.local,
            summarize=summarize if own.group > 1 else None,
            **more,
        )
        arrays = x["queries"], x["keys"], x["values"], chosen
        return chosen, step.attend_chosen(0, *arrays, block=own.block, latent=own.latent, **more)

    def lists(self, row, at):
        own, rows = self.family, self.all["rows"][row, 0, : at + 1].astype(np.float64)
        if own.group > 1:
            groups = rows[: len(rows) // own.group * own.group].reshape(-1, own.group, INDEX_DIM)
            turns = np.cos(own.group * np.arange(len(groups)))[:, None]
            rows = (groups * np.arange(1, own.group + 1)[:, None]).mean(1) * turns
        scores = self.all["asking"][row, :, at] @ rows.T
        if own.summed:
            scores = (np.maximum(scores, 0) * self.all["weights"][row, :, at]).sum(0)[None]
        size, found = own.block // own.group, []
        for each in scores:
            best = [max(each[i : i + size]) for i in range(0, len(each), size)]
            best = [np.inf if i >= len(best) - own.local else x for i, x in enumerate(best)]
            listed = sorted(sorted(range(len(best)), key=lambda i: -best[i])[: own.k])
            listed += [len(best)] * ((at + 1) % own.group > 0)
            found.append(listed + [-1] * (own.k + (own.group > 1) - len(listed)))
        return found

    def feed(self, cache, lengths, run=None):
        """One step, checked."""
        offsets, own = cache.offsets, self.family
        x = self.inputs(offsets, max(lengths))
        if run is None:
            chosen, out = self.forward(cache, x, lengths=lengths)
        else:
            step = cache.prepare(lengths)
            chosen, out = run(step, x)
            step.commit()
        for row, (start, n) in enumerate(zip(offsets, lengths, strict=True)):
            assert (chosen[row, :, n:] == -1).all() and not out[row, :, n:].any()
            for i in range(n):
                assert chosen[row, :, i].tolist() == self.lists(row, start + i)
            stored = cache.read(0, row)
            wanted = attention(
                x["queries"][row], *stored, chosen[row], start, own.block, own.latent
            )
            np.testing.assert_allclose(host(out[row, :, :n]), wanted[:, :n], atol=2e-5)


def attention(queries, keys, values, chosen, start, block=1, latent=False, cap=None, sinks=None):
    queries, keys, values, chosen = host(queries), host(keys[0]), host(values[0]), chosen.tolist()
    if latent:
        keys, values = np.concatenate([keys, values], -1), keys
    out, group = np.zeros((*queries.shape[:2], values.shape[2])), len(queries) // len(keys)
    for head, i in np.ndindex(out.shape[:2]):
        entries = chosen[head // group % len(chosen)][i]
        tokens = [e * block + j for e in entries for j in range(block)]
        if tokens := [t for t in tokens if 0 <= t <= min(start + i, keys.shape[1] - 1)]:
            scores = keys[head // group, tokens] @ queries[head, i] / np.sqrt(keys.shape[2])
            weights = np.exp(scores if cap is None else cap * np.tanh(scores / cap))
            total = weights.sum() + (0 if sinks is None else np.exp(sinks[head]))
            out[head, i] = weights @ values[head // group, tokens] / total
    return out


@families
def test_prefill_decoding_and_a_trim_into_a_group(target, family, many_splits):
    data = Sequences(family)
    cache = new_cache(family.group > 1, **data.options, batch_size=2, reserve=1)
    for lengths in [2, 0], [23, 13], [1, 1], [1, 1]:
        data.feed(cache, lengths)
    cache.trim([6, 5])
    for x in data.all.values():  # Other tokens follow, so a stale summary would show.
        x[0, :, 21:], x[1, :, 10:] = x[0, :, :20:-1].copy(), x[1, :, :9:-1].copy()
    data.feed(cache, [1, 1])
    data.feed(cache.fork(), [9, 3], data.forward)


def test_quantized_rows(target):
    data = Sequences(FAMILIES["tokens"])
    cache = new_cache(True, **data.options, key_bits=8, value_bits=4)
    data.feed(cache, [18])


def test_a_call_in_parts(target, monkeypatch):
    monkeypatch.setattr(readers, "_MOST_BYTES", 1000)
    data = Sequences(FAMILIES["blocks"])
    cache = new_cache(**data.options, batch_size=2)
    data.feed(cache, [20, 9])
    captured = kvcache.capture(data.forward)
    data.feed(cache, [9, 2], captured)
    assert captured.reason


def test_capture(kernels):
    data = Sequences(FAMILIES["groups"])
    cache, captured = new_cache(True, **data.options, batch_size=2), kvcache.capture(data.forward)
    data.feed(cache, [17, 2])
    for _ in range(5):
        data.feed(cache, [1, 1], captured)
    assert (captured.reason, captured.n_traces) == ("", 1)


def test_sizes_that_no_kernel_covers(target):
    cache = new_cache(head_dim=10, n_kv_heads=1, index_dim=6, dtype=mx.float32)
    x = mx.random.normal((1, 1, 20, 10), key=mx.random.key(0))
    rows = mx.broadcast_to(mx.arange(20.0)[:, None] % 7, (1, 1, 20, 6))
    chosen = cache.choose(0, mx.ones((1, 1, 20, 6)), rows, 3)
    assert chosen[0, 0, -1].tolist() == [5, 6, 13]  # Of equal scores, the oldest.
    out = cache.attend_chosen(0, x, x, x, chosen)
    np.testing.assert_allclose(host(out[0]), attention(x[0], x, x, chosen[0], 0), atol=1e-5)


@pytest.mark.parametrize("block", [1, 4])
def test_bad_entries_and_unchosen_tokens_are_never_read(target, block):
    cache, rng = new_cache(block == 1, dtype=mx.float32, batch_size=2), np.random.default_rng(0)
    poison = mx.full((2, 2, 60, DIM), mx.nan)
    cache.append(0, poison, poison)
    cache.trim(60)
    keys = mx.array(rng.standard_normal((2, 2, 22, DIM), np.float32))
    keys[:, :, 8:16] = mx.nan
    cache.append(0, keys[:, :, :20], keys[:, :, :20])
    bad = [-1, -7, 24, 59, 2**30, 2**31 - 1, -(2**31), 2**32 + 9 // block, -(2**40)]
    chosen = mx.array([[[[*bad, 1, 1, 21 // block], [*bad, -1, -1, -1]]]] * 2, mx.int64)
    new, sinks = keys[:, :, 20:], [0.5, -1.0]
    out = cache.attend_chosen(
        0, new, new, new, chosen, block=block, softcap=2, sinks=mx.array(sinks)
    )
    for row in range(2):
        own = keys[row : row + 1]
        wanted = attention(new[row], own, own, chosen[row], 20, block, cap=2, sinks=sinks)
        assert wanted[:, 0].all() and not wanted[:, 1].any()
        np.testing.assert_allclose(host(out[row]), wanted, atol=1e-5)


def test_a_tournament_of_two_rounds_with_ties(kernels):
    n, k = 33_000, 4096
    scores = np.random.default_rng(0).integers(-200, 200, n).astype(np.float32)
    rows = mx.pad(mx.array(scores)[None, None, :, None], [(0, 0), (0, 0), (0, 0), (0, 31)])
    cache = KVCache(**Sequences(FAMILIES["tokens"]).options, capacity=n)
    cache.append_index(0, rows[:, :, :-1])
    chosen = cache.choose(0, mx.ones((1, 1, 1, 32)), rows[:, :, -1:], k)
    assert chosen.flatten().tolist() == sorted(np.argsort(-scores, kind="stable")[:k])


def test_an_infinite_score_wins_whatever_the_number_of_heads(target):
    rows = mx.pad(1 / mx.abs(mx.arange(10.0) - 5)[None, None, :, None], [(0, 0)] * 3 + [(0, 31)])
    cache = KVCache(**Sequences(FAMILIES["tokens"]).options)
    cache.append_index(0, rows[:, :, :-1])
    assert (
        cache.choose(0, mx.ones((1, 3, 1, 32)), rows[:, :, -1:], 1, weights=mx.ones(1)).item() == 5
    )


def test_error_is_within_that_of_stock_attention(target):
    draw = iter(mx.random.split(mx.random.key(0), 3))
    queries, keys, values = (
        mx.random.normal((1, heads, n, 256), key=next(draw)).astype(mx.bfloat16)
        for heads, n in ((24, 1), (2, 400), (2, 400))
    )
    cache = new_cache(head_dim=256)
    cache.append(0, keys[:, :, :-1], values[:, :, :-1])
    chosen = mx.arange(0, 100, 2)[None, None, None]
    out = cache.attend_chosen(0, queries, keys[:, :, -1:], values[:, :, -1:], chosen, block=4)
    mask = mx.arange(400) % 8 < 4
    stock = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=1 / 16, mask=mask)
    wanted = attention(queries[0], keys, values, chosen[0], 399, 4)
    ours, theirs = (np.linalg.norm(host(x[0]) - wanted) for x in (out, stock))
    assert ours <= 1.5 * theirs


def test_files_keep_an_unfinished_group(target, tmp_path):
    data = Sequences(FAMILIES["groups"])
    cache = KVCache(**data.options, batch_size=2, target="ops")
    data.feed(cache, [22, 19])
    cache.save(tmp_path / "cache")
    pool = Pool(**cache.options, max_bytes="1 MiB")
    data.feed(KVCache.load(tmp_path / "cache", pool=pool), [9, 2])
    with pytest.raises(ValueError, match="index_group 4 against 2"):
        KVCache.load(
            tmp_path / "cache", pool=Pool(**cache.options | {"index_group": 2}, max_bytes=2**20)
        )


def test_hits_inside_a_group_from_memory_and_from_disk(tmp_path):
    data, tokens = Sequences(FAMILIES["groups"]), list(range(40))
    options = data.options | {
        "max_bytes": "1 MiB",
        "weights": "w",
        "disk": tmp_path,
        "target": "ops",
    }
    with Pool(**options) as pool:
        cache, _ = pool.open(tokens)
        data.feed(cache, [40])
        pool.release(cache, tokens)
        cache, n_reused = pool.open([*tokens[:22], 99, 99])
        assert n_reused == 22
        data.feed(cache, [9])
    with Pool(**options) as pool:
        cache, n_reused = pool.open(tokens)
        assert n_reused == pool.stats()["disk_reused_tokens"] == 39
        data.feed(cache, [9])
    with Pool(**options | {"index_group": 2}) as pool:
        assert pool.open(tokens)[1] == 0


def test_only_some_layers_have_an_index():
    cache = new_cache(n_layers=3, index_dim=[None, 32, None], capacity=10, target="ops")
    assert [cache.layer(i).index_dim for i in range(3)] == [None, 32, None]
    assert cache.layer(1).nbytes - cache.layer(0).nbytes == 10 * 32 * 2
    x, step = mx.ones((1, 2, 1, DIM)), cache.prepare(1)
    for layer in range(3):
        step.append(layer, x, x)
    with pytest.raises(StepError, match="the index of layer 1 does not"):
        step.commit()
    for reach in cache.layer, cache.read, lambda layer: step.append(layer, x, x):
        with pytest.raises(IndexError, match="no layer 3"):
            reach(3)
    step.append_index(1, mx.ones((1, 1, 1, 32)))
    step.commit()
    assert cache.offsets == [1] and "index_dim" not in new_cache(target="ops").options


def test_bad_calls_change_nothing():
    data = Sequences(FAMILIES["groups"])
    x, lists = data.inputs([9], 2), mx.zeros((1, 1, 2, 3), mx.int32)
    choosing = {
        "layer": 0,
        "queries": x["asking"],
        "rows": x["rows"],
        "k": 2,
        "summarize": summarize,
    }
    attending = {"layer": 0, "chosen": lists} | {n: x[n] for n in ("queries", "keys", "values")}
    calls = [
        ("choose", choosing | change, text)
        for change, text in [
            ({"layer": 1}, "no layer 1"),
            ({"rows": x["keys"]}, "`rows` has shape"),
            ({"queries": x["queries"]}, "`queries` has shape"),
            ({"k": 0}, "`k` must be at least 1"),
            ({"local": 3}, "`local` must be at most 2"),
            ({"block": 8}, "groups of 4"),
            ({"weights": mx.ones((1, 2, 4))}, "does not broadcast"),
            ({"summarize": None}, "`index_group` above 1"),
            ({"summarize": lambda groups, _: groups}, "`summarize..` has shape"),
        ]
    ] + [
        ("attend_chosen", attending | change, text)
        for change, text in [
            ({"chosen": lists * 1.0}, "of integers"),
            ({"chosen": lists[0]}, "takes .1, 1 or 2, 2, any."),
            ({"chosen": lists[..., :0]}, "tokens on a list"),
            ({"block": 2**20}, "tokens on a list"),
            ({"queries": None}, "`queries` must be"),
        ]
    ]
    for paged, (name, arguments, text) in itertools.product([False, True], calls):
        cache = new_cache(paged, **data.options, target="ops")
        with pytest.raises((TypeError, ValueError, IndexError), match=text):
            getattr(cache, name)(**arguments)
        assert not cache.mid_step and (cache.nbytes == 0) == paged
    with pytest.raises(ValueError, match="only a global layer"):
        new_cache(window=8, target="ops").attend_chosen(**attending)
    with pytest.raises(ValueError, match="no index rows"):
        new_cache(target="ops").choose(**choosing)
    for options, text in ({"index_dim": 7}, "even"), ({"index_dim": 8, "window": 4}, "global"):
        with pytest.raises(ValueError, match=text):
            new_cache(**options)


def test_after_warming_short_calls_compile_nothing(emulated, monkeypatch):
    data, admitted = Sequences(FAMILIES["groups"]), []
    monkeypatch.setattr(kvcache.targets, "admits", lambda _, v, **__: admitted.append(v) or True)
    warm(lambda: data.forward(new_cache(True, **data.options), data.inputs([0], 1)))
    warmed, cache = set(admitted), new_cache(True, **data.options)
    for n in 3, 9:
        data.feed(cache, [n])
    assert set(admitted) == warmed


def test_an_interrupt_leaves_the_cache_right_or_refusing():
    data = Sequences(FAMILIES["groups"])

    def set_up():
        data.forward(cache := new_cache(True, **data.options, target="ops"), data.inputs([0], 18))
        return cache

    def check(cache):
        if cache.mid_step:
            cache.trim(0)
        data.feed(cache, [2])

    interrupt_everywhere(set_up, lambda c: data.forward(c, data.inputs([18], 3)), check, sample=25)
