"""Recurrent state in a pool, through the calls that any engine has."""

import random

import mlx.core as mx
import pytest
from engine import Engine, assert_same_state, state, text
from interrupts import PACKAGE, _traced
from support import assert_no_page_is_lost

from kvcache import KVCache, Pool


def hybrid(max_bytes=2**24, **options):
    return Engine(max_bytes, **{"state_tokens": 40, "target": "ops"} | options)


def test_state_comes_back_bit_for_bit_with_a_hit(target):
    engine = hybrid(windows=[None, 20, 20], target=target)
    cache = engine.feed(engine.pool.open()[0], text(0, 50))
    raw = mx.random.randint(-(2**31), 2**31 - 1, (3, 700)) & ~0x40004000  # All finite.
    arrays = [raw.view(mx.float32).T, mx.array(True), mx.zeros((2, 0)), raw.view(mx.bfloat16)[1]]
    engine.pool.release(cache, text(0, 50), checkpoint=arrays)
    hit, n_reused = engine.pool.open([*text(0, 50), 1])
    assert n_reused == 50
    for got, wanted in zip(hit.checkpoint, arrays, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert bytes(mx.contiguous(got)) == bytes(mx.contiguous(wanted))


@pytest.mark.parametrize("turns", [1, 7, 40])
def test_an_edit_recomputes_at_most_its_distance_and_256(turns):
    rng, engine, tokens = random.Random(turns), hybrid(), []
    for turn in range(turns):
        tokens += text(turn, rng.randrange(1, 16_000 // turns))
        reply = text(100 + turn, rng.randrange(1, 500))
        assert engine.serve(tokens, reply) >= len(tokens) - 16_000 // turns
        tokens += reply
    for at in [*range(1, len(tokens), 97), *range(len(tokens) - 40, len(tokens))]:
        found = engine.pool.lookup([*tokens[:at], 1, 2])
        assert at - found.n_reused <= len(tokens) - at + 256
        assert found.reason == ("differs" if found.n_reused == at else "no checkpoint")


def test_next_turns_new_replies_and_third_branches_recompute_at_most_16():
    engine, prompt, reply = hybrid(), text(0, 3000), text(1, 700)
    engine.serve(prompt, reply)
    assert engine.serve(prompt, text(2, 30)) >= 3000 - 16
    assert engine.serve(prompt + reply + text(3, 9)) == 3700
    assert engine.serve(prompt[:1111] + text(4, 500)) < 1111 - 16
    assert engine.serve(prompt[:1111] + text(5, 500)) == 1111
    assert engine.serve(prompt + reply + text(3, 9) + [1]) == 3709


@pytest.mark.parametrize(("turns", "n_reply"), [(1, 0), (1, 8192), (32, 300)])
def test_a_sequence_of_64k_keeps_at_most_20(turns, n_reply):
    engine, tokens = hybrid(), []
    for turn in range(turns):
        tokens += text(turn, 2**16 // turns - n_reply)
        engine.serve(tokens, reply := text(100 + turn, n_reply))
        tokens += reply
    assert len(tokens) == 2**16 and 8 <= engine.pool.stats()["checkpoints"] <= 20


def test_checkpoints_stay_within_the_budget_and_never_displace_a_live_row():
    engine = hybrid(1500 * 64, state_tokens=600)
    pool = engine.pool
    live = engine.feed(pool.open()[0], text(0, 1000))
    assert not pool.checkpoint(live, state(text(0, 1000), 600 * 64))
    pool.release(live.fork(), text(0, 1000), checkpoint=state(text(0, 1000), 600 * 64))
    assert pool.lookup(text(0, 1001))[:3] == (0, 1000, "no checkpoint")
    engine.check(live, text(0, 1000))
    del live
    engine.serve(text(1, 500))
    stats = pool.stats()
    assert stats["checkpoints"] == 1 and 600 * 64 <= stats["checkpoint_bytes"] < 620 * 64
    assert_no_page_is_lost(pool)


def test_state_past_a_trim_is_forgotten_and_a_fork_keeps_its_own():
    engine, tokens = hybrid(), text(0, 100)
    pool = engine.pool
    cache = engine.feed(pool.open()[0], tokens)
    pool.checkpoint(cache, state(tokens[:90], 2560), 90)
    fork = cache.fork()
    cache.trim(20)
    other = tokens[:80] + text(1, 20)
    pool.release(engine.feed(cache, other), other)
    assert pool.lookup(other).n_reused == 0
    pool.release(fork, tokens)
    hit, n_reused = pool.open(tokens)
    assert n_reused == 90
    assert_same_state(hit.checkpoint, state(tokens[:90], 2560))


def test_the_state_of_running_sequences_is_reported():
    pool = hybrid().pool
    caches = [pool.open()[0] for _ in range(2)]
    caches[0].state_bytes, caches[1].state_bytes = 1000, 24
    assert pool.stats()["state_bytes"] == 1024
    del caches[0]
    assert pool.stats()["state_bytes"] == 24


def test_stats_do_no_more_work_for_more_stored_chats():
    engine, n_lines = hybrid(), []
    for chats in range(2), range(2, 40):
        for seed in chats:
            engine.serve(text(seed, 40))
        lines = []
        _traced(Pool.stats, engine.pool, lines.append, PACKAGE)
        n_lines.append(len(lines))
    assert n_lines[0] == n_lines[1] and engine.pool.stats()["checkpoints"] == 80


def test_bad_checkpoints_are_refused():
    engine, plain = hybrid(), Engine(2**20)
    cache, x = engine.feed(engine.pool.open()[0], text(0, 10)), [mx.ones(4)]
    with pytest.raises(ValueError, match="offset"):
        engine.pool.checkpoint(cache, x, 11)
    with pytest.raises(TypeError, match=r"list of mx\.array"):
        engine.pool.release(cache, text(0, 10), checkpoint=[1.0])
    with pytest.raises(ValueError, match="did not come from this pool"):
        engine.pool.checkpoint(KVCache(**engine.pool.options), x)
    with pytest.raises(ValueError, match="checkpoints=True"):
        plain.pool.checkpoint(plain.feed(plain.pool.open()[0], [1]), x)
    engine.check(cache, text(0, 10))
