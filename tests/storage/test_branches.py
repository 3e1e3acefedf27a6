"""First visits to a branch, and next turns that are guessed ahead of time."""

import pytest
from engine import Engine, planned, state, text
from support import assert_counts_agree

from kvcache import CacheOverflowError

KINDS = {
    "global": {},
    "sliding": {"windows": [128, 128, None], "heads": [2, 2, 1]},
    "hybrid": {"state_tokens": 300},
    "all three": {"windows": [128, None], "heads": [3, 1], "state_tokens": 200},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
HEADER, THINK = [1, 2, 3], [4, 5]


@pytest.fixture(autouse=True)
def on_ops(monkeypatch):
    monkeypatch.setenv("KVCACHE_TARGET", "ops")


@pytest.mark.sweep
@every_kind
@pytest.mark.parametrize("turns", [1, 12])
def test_a_first_visit_to_a_branch_reuses_at_least_half(kind, turns):
    engine, tokens = Engine(2**24, **kind), []
    for turn in range(turns):
        tokens += text(turn, 14_000 // turns)
        engine.serve(tokens, reply := text(100 + turn, 300))
        tokens += reply
    for n_shared in [512, 1023, 3188, *range(600, len(tokens), 397)]:
        assert 2 * engine.pool.lookup([*tokens[:n_shared], 1, 2]).n_reused >= n_shared
    assert engine.serve(tokens[:3188] + text(99, 50)) >= 1594


@every_kind
def test_a_start_that_is_marked_as_shared_is_reused_whole(kind):
    engine, tokens, ends = Engine(2**24, **kind), text(0, 9000), [700, 705, 1500, 3188, 4000]
    cache = engine.pool.open(tokens)[0]
    for end in [*ends, 9000]:
        last = state(tokens[:end], engine.state_bytes) if engine.state_bytes else None
        engine.feed(cache, tokens[:end])
        engine.pool.release(cache.fork(), tokens[:end], checkpoint=last, shared=end in ends)
    engine.serve(tokens + text(1, 3000), text(2, 50))
    assert [engine.serve(tokens[:end] + text(end, 30)) for end in ends] == ends


def guess(engine, tokens):
    cache, _ = engine.pool.open(tokens, guess=True)
    last = state(tokens, engine.state_bytes) if engine.state_bytes else None
    engine.pool.release(engine.feed(cache, tokens), tokens, checkpoint=last)


def fill_up(engine, n_conversations):
    for seed in range(n_conversations):
        engine.serve(text(900 + seed, 1500), text(seed, 30))


@every_kind
def test_a_right_guess_leaves_only_the_new_tokens_and_the_pool_as_wise(kind):
    """The dropped reasoning still goes first, so an idle conversation outlasts it."""
    engine, idle, history = Engine(6 * planned(2500, **kind), **kind), text(0, 2000), text(2, 1000)
    engine.serve(idle, text(1, 40))
    for turn in range(16):
        n_before, answer = len(history), text(100 + turn, 30)
        history += text(200 + turn, 20) + HEADER
        n_reused = engine.serve(history + THINK, text(300 + turn, 900) + answer)
        assert not turn or n_reused == n_before
        guess(engine, history := history + answer)
    stats = engine.pool.stats()
    assert stats["evictions"] and stats["hits"] + stats["misses"] == 17
    assert engine.serve(idle + text(1, 40) + [7]) == 2040
    assert_counts_agree(engine.pool)


@every_kind
@pytest.mark.parametrize("rewrites", [False, True])
def test_a_wrong_guess_goes_before_the_conversation_that_it_was_about(kind, rewrites):
    engine = Engine(3.6 * planned(1530, **kind), **kind)
    prompt, thought, answer = text(0, 900) + HEADER, text(1, 597), text(2, 30)
    engine.serve(prompt, thought + answer)
    guess(engine, guessed := prompt + thought * (not rewrites) + answer + text(3, 300))
    assert engine.pool.lookup([*guessed, 7]).n_reused == len(guessed)
    for seed in range(2):
        engine.serve(text(900 + seed, 1650), text(seed, 30))
    engine.pool.max_bytes = int(3.2 * planned(1680, **kind))
    assert engine.serve(prompt + thought + answer + [7]) == 1530


@every_kind
def test_a_guess_that_would_evict_a_conversation_is_refused(kind):
    engine = Engine(3 * planned(1530, **kind), **kind)
    pool, guessed = engine.pool, text(900, 1500) + text(5, 4000)
    assert pool.lookup(guessed[:1600], guess=True).fits
    fill_up(engine, 2)
    before = pool.stats()
    assert pool.lookup(guessed[:3600]).fits and not pool.lookup(guessed, guess=True).fits
    assert not pool.lookup(guessed[:3600], guess=True).fits or kind
    with pytest.raises(CacheOverflowError, match="A guess needs"):
        pool.open(guessed, guess=True)
    assert pool.stats() == before
