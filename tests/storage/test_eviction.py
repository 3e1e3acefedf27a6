"""What a pool keeps when it is short of room. Rows are the same on every target, so ops will do."""

import random

import pytest
from engine import Engine, planned, text
from support import assert_counts_agree

KINDS = {
    "global": {},
    "gemma": {"windows": [256, 256, None], "heads": [4, 4, 1]},
    "gpt-oss": {"windows": [32, None]},
    "hybrid": {"state_tokens": 600},
    "all three": {"windows": [128, None], "heads": [3, 1], "state_tokens": 200},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
HEADER, THINK = [1, 2, 3], [4, 5]


@pytest.fixture(autouse=True)
def on_ops(monkeypatch):
    monkeypatch.setenv("KVCACHE_TARGET", "ops")


@pytest.mark.sweep
@every_kind
@pytest.mark.parametrize("n_system", [0, 700])
@pytest.mark.parametrize("after_others", [False, True])
def test_conversations_that_fit_with_a_quarter_to_spare_lose_nothing(kind, n_system, after_others):
    rng, longest = random.Random(n_system), 4000
    engine = Engine(1.25 * 3 * planned(longest, **kind), **kind)
    for seed in range(5 * after_others):
        engine.serve(text(900 + seed, 3500), text(seed, 50))
    chats = [text(0, n_system) + text(1 + i, 1500) for i in range(3)]
    stored = [0] * 3
    # One conversation goes on for long while the others wait, and then they take turns.
    for turn, i in enumerate([0, 1, 2, 0, 0, 0, 0, 0, 0, 1, 2, 2, 1, 1, 2, 1, 2, 2, 1, 0]):
        reply = text(100 + turn, rng.randrange(1, 150))
        assert engine.serve(chats[i], reply) >= stored[i]
        stored[i] = len(chats[i]) + len(reply)
        chats[i] += reply + text(200 + turn, rng.randrange(1, 170))
    assert max(stored) <= longest
    assert_counts_agree(engine.pool)


def test_two_long_chats_of_a_sliding_model_take_turns():
    kind = {"windows": [1024] * 5 + [None], "heads": [2] * 5 + [1]}
    engine = Engine(4 * planned(16_384, **kind), **kind)
    chats = [text(seed, 16_000) for seed in (0, 1)]
    assert [engine.serve(chat) for chat in chats] == [0, 0]
    assert [engine.serve(chat + text(2, 384)) for chat in chats] == [16_000, 16_000]


@every_kind
def test_reasoning_that_was_dropped_pushes_out_no_idle_conversation(kind):
    engine = Engine(5 * planned(2500, **kind), **kind)
    idle = text(0, 2000)
    engine.serve(idle, text(1, 40))
    history = text(2, 1000)
    for turn in range(20):
        n_before, answer = len(history), text(100 + turn, 30)
        history += text(200 + turn, 20) + HEADER
        n_reused = engine.serve(history + THINK, text(300 + turn, 900) + answer)
        assert turn < 2 or n_reused >= n_before - len(answer) - 16
        history += answer
    assert engine.pool.stats()["evictions"]
    assert engine.serve(idle + text(1, 40) + [7]) == 2040


@every_kind
def test_the_next_turn_starts_from_where_this_one_began_in_a_full_pool(kind):
    engine = Engine(6 * planned(3000, **kind), **kind)
    for seed in range(9):  # Finished conversations, of which the pool cannot know that they are.
        engine.serve(text(900 + seed, 2500), text(seed, 50))
    kept = text(0, 1000)
    for turn in range(4):
        kept += text(10 + turn, 40) + HEADER
        n_turn, prompt = len(kept), kept + THINK
        n_reused = engine.serve(prompt, text(20 + turn, 300) + (call := text(30 + turn, 30)))
        assert turn < 2 or n_reused >= n_turn - 43 - 463 - 16
        result, answer = text(40 + turn, 400) + HEADER, text(50 + turn, 30)
        prompt += text(20 + turn, 300) + call + result + THINK
        engine.serve(prompt, text(60 + turn, 300) + answer)
        kept += call + result + answer


@every_kind
def test_a_system_prompt_outlives_the_conversations_on_it(kind):
    engine, system = Engine(4 * planned(2000, **kind), **kind), text(0, 1000)
    for seed in range(16):
        own = seed < 3 or seed == 15
        n_reused = engine.serve((system if own else []) + text(1 + seed, 900), text(99, 30))
        if seed == 6:
            engine.serve(system + text(50, 900), text(99, 30))
    assert n_reused == 1000


def _evict_all(engine, n_tokens):
    for seed in range(9):
        engine.serve(text(900 + seed, n_tokens), text(seed, 50))


@every_kind
def test_a_conversation_that_is_computed_again_keeps_its_turn(kind):
    engine = Engine(4 * planned(3000, **kind), **kind)
    kept = text(0, 1000) + HEADER
    engine.serve(kept + THINK, text(1, 300) + (answer := text(2, 30)))
    kept += answer + text(3, 700) + HEADER
    engine.serve(kept + THINK, reply := text(4, 300) + (call := text(5, 30)))
    _evict_all(engine, 2500)
    result, answer = text(6, 900) + HEADER, text(7, 30)
    assert engine.serve(kept + THINK + reply + result + THINK, text(8, 100) + answer) == 0
    assert engine.serve(kept + call + result + answer + text(9, 40)) >= len(kept) - 16


def test_the_turns_of_a_conversation_that_is_computed_again_are_no_system_prompts():
    engine = Engine(4 * planned(3000))
    kept = text(0, 1000) + HEADER
    engine.serve(kept + THINK, text(1, 300) + (answer := text(2, 30)))
    _evict_all(engine, 2500)
    kept += answer + text(3, 700) + HEADER
    answer = text(5, 30)
    assert engine.serve(kept + THINK, text(4, 300) + answer) == 0
    for question in range(2):  # The last question is edited, twice.
        engine.serve(kept[:-400] + text(6 + question, 50) + HEADER + THINK, answer)
    _evict_all(engine, 2500)
    assert engine.pool.lookup(kept).n_reused == 0


@pytest.mark.sweep
@every_kind
@pytest.mark.parametrize("n_earlier", [5, 400])
@pytest.mark.parametrize("evicted", [False, True])
def test_a_prompt_that_later_ones_begin_with_does_not_join_them(kind, n_earlier, evicted):
    engine, system = Engine(1.25 * 3 * planned(3000, **kind), **kind), text(0, 1000)
    if not evicted:
        _evict_all(engine, 2500)
    engine.serve(system[:n_earlier], text(1, 40))
    if evicted:
        _evict_all(engine, 2500)
    chats = [system + text(2 + i, 1500) for i in range(3)]
    for turn in range(4):
        for i, chat in enumerate(chats):
            n_reused = engine.serve(chat, reply := text(100 + 3 * turn + i, 30))
            assert not turn or n_reused == len(chat) - 30
            chat += reply + text(200 + 3 * turn + i, 30)


@pytest.mark.sweep
@every_kind
@pytest.mark.parametrize("n_later", [8, 60])
def test_a_system_prompt_is_kept_although_first_messages_are_short(kind, n_later):
    engine, system = Engine(3 * planned(2000, **kind), **kind), text(0, 1500)
    reused = [
        engine.serve(system + text(1 + i, n_later if i else 8), text(100 + i, 200))
        for i in range(40)
    ]
    assert engine.pool.stats()["evictions"]
    assert min(reused[2:]) >= 1500 - 16


@pytest.mark.parametrize("n_added", [1, 4, 8, 9])
def test_a_new_reply_to_a_very_short_turn_starts_near_its_end(n_added):
    engine = Engine(2**24, **KINDS["hybrid"])
    engine.serve(text(0, 1000), text(1, 40))
    prompt = text(0, 1000) + text(1, 40) + text(2, n_added)
    engine.serve(prompt, text(3, 40))
    assert engine.serve(prompt, text(4, 40)) >= len(prompt) - 16


def test_clearing_forgets_the_words_of_evicted_conversations():
    engine = Engine(planned(3000))
    for namespace in "ab":
        engine.serve(text(0, 100), text(1, 40), namespace)
    engine.pool.clear("a")
    assert [key[1] for key, _ in engine.pool._block_pool.index.endings] == ["b"]
    engine.pool.clear()
    assert not engine.pool._block_pool.index.endings


@every_kind
def test_a_prompt_that_quotes_another_conversation_does_not_end_it(kind):
    engine, system = Engine(1.25 * 2 * planned(3500, **kind), **kind), text(0, 200)
    first, answer = system + text(1, 2500), text(2, 60)
    engine.serve(first, answer)
    review = system + text(3, 100) + answer + text(4, 2500)
    for turn in range(3):
        engine.serve(review, reply := text(5 + turn, 100))
        review += reply + text(9, 50)
    assert engine.serve(first + answer + [7]) == len(first) + 60


def test_lookup_says_why_no_more_is_reused_and_changes_nothing():
    engine, stored = Engine(planned(1000)), text(0, 600)
    engine.serve(stored)
    pool, before = engine.pool, engine.pool.stats()
    assert pool.lookup(stored)[:3] == (599, 599, "whole")
    assert pool.lookup([*stored, 1, 2])[:3] == (600, 600, "new")
    assert pool.lookup([*stored[:77], 1, 2])[:3] == (77, 77, "differs")
    assert pool.lookup(stored, namespace="other")[:3] == (0, 0, "new")
    live = pool.open(text(1, 10), reserve=500)[0]
    assert pool.lookup(text(2, 700))[3:5] == (False, True)
    assert pool.lookup(text(2, 700), reserve=400)[3:5] == (False, False)
    del live
    assert pool.stats() == before | {"misses": before["misses"] + 1}
    engine.serve(text(3, 700))
    assert pool.lookup(stored).reason == "evicted" and 0 < pool.lookup(stored).n_reused < 300
    engine.serve(text(4, 980))
    assert pool.lookup(stored)[:3] == (0, 0, "evicted")
