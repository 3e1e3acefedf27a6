"""The engine's part in computing a next turn ahead, and the engine as a Python class."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import tokens
from test_engine import Listened, running

from kvcache import KVCacheError
from kvcache.engine import ahead, scheduler
from kvcache.engine.request import ModelKey, Penalties, Request
from kvcache.engine.sequence import Sequence
from kvcache.llm import LLM, Reply


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(scheduler, "_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(ahead, "CHUNK", 16)


def n_ahead(engine):
    assert engine.rested.wait(60)
    return engine.metrics.registry.get_sample_value("kvcache_ahead_tokens_total")


def turn(engine, key, prompt, guess):
    """Returns the tokens reused, and those then computed ahead."""
    in_no_guess = Penalties({95: 100.0})
    request, before = Request(key, prompt, max_tokens=2, penalties=in_no_guess), n_ahead(engine)
    n_reused = Listened(engine, request).to_the_end().events[0].n_reused
    engine.compute_ahead(dataclasses.replace(request, tokens=guess), request)
    return n_reused, n_ahead(engine) - before


def test_guesses_stop_while_they_go_unused_and_come_back(saved):
    key, history, done = ModelKey(str(saved())), tokens(20), []
    with running() as engine:
        for n, changes in enumerate([0, 1, 1, 1, 0, 0]):
            history = [n, *history[1:]] if changes else history  # as a clock in the system prompt
            prompt = history + tokens(5, 10 + n)
            history = prompt + tokens(40, 20 + n)
            done.append(turn(engine, key, prompt, history))
    assert [n for _, n in done] == [40, 40, 0, 0, 40, 40]
    assert done[-1][0] == len(prompt) - 5


def test_a_guess_gives_way_within_a_chunk_and_goes_on_later(saved, check, monkeypatch):
    folder, guess, prefill, order = saved("lfm2"), tokens(100), Sequence.prefill, []
    key, others = ModelKey(str(folder)), []

    def interrupted(sequence, stop):
        order.append(sequence.number < 0)
        if order.count(True) == 2 and not others:
            others.append(Listened(engine, Request(key, tokens(5, 1), max_tokens=1)))
        return prefill(sequence, stop)

    monkeypatch.setattr(Sequence, "prefill", interrupted)
    with running() as engine:
        assert turn(engine, key, tokens(3, 2), guess) == (0, 100)
        after = Listened(
            engine, Request(key, [*guess, 7, 8], max_tokens=8, logprobs=0)
        ).to_the_end()
    assert order[2:6] == [True, True, False, False] and after.events[0].n_reused == 100
    check(folder, [*guess, 7, 8], after.reply())


def test_a_guess_evicts_no_conversation_and_can_be_turned_off(saved):
    key = ModelKey(str(saved()))
    with running(options={"max_bytes": 240 * 1024}) as engine:
        assert turn(engine, key, tokens(150), tokens(100, 1)) == (0, 0)
        assert turn(engine, key, tokens(150), tokens(20, 1)) == (149, 20)
    with running(compute_ahead=False) as engine:
        assert turn(engine, key, tokens(5), tokens(100, 1)) == (0, 0)


def test_the_engine_from_python(chatty):
    chat = [{"role": "user", "content": "one two one two one two"}]
    with LLM(chatty("qwen"), capacity=500) as llm:
        replies = [llm.submit(prompt, max_tokens=6) for prompt in (chat, "one two", [5, 6, 7])]
        assert [len(list(reply)) for reply in replies] == [6] * 3
        again = llm.submit(chat, max_tokens=6)
        assert again.text() == replies[0].text() == llm.tokenizer.decode(again.tokens)
        assert again.n_reused > 5 and again.finish_reason == "length" and again.n_passes <= 6
        for bad in {"max_tokens": 0}, {"temperature": -1}, {"prompt": [10**6]}, {"prompt": ""}:
            with pytest.raises(ValueError):
                llm.submit(**{"prompt": chat} | bad)
        for name, bad in ("prompt", chat[0]), ("temperature", None):
            with pytest.raises(TypeError, match=name):
                llm.submit(**{"prompt": chat, name: bad})
        with pytest.raises(ValueError, match="the token -2"):
            llm.submit([1, -2])
        shared, readers = llm.submit(chat, max_tokens=20), ThreadPoolExecutor(2)
        assert len({*readers.map(Reply.text, [shared] * 2, timeout=20)}) == 1
    with pytest.raises(KVCacheError, match="stopped"):
        list(llm.submit(chat))
    with pytest.raises(TypeError, match="colour"):
        LLM(chatty("qwen"), colour=3)
