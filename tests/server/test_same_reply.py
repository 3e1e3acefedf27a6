"""The same bits twice, on models that round by the shape of each pass as a GPU does."""

import dataclasses
import threading

import mlx.core as mx
import pytest
from lm_support import rounding_by_shape
from serving import tokens, until
from test_engine import HOT, Listened, running

from kvcache.engine import events
from kvcache.engine.request import ModelKey, Penalties, Request
from kvcache.engine.runner import Runner
from kvcache.lm import loading
from kvcache.lm.batch_caches import BatchCache

KINDS = ["llama", "gemma3_text", "qwen3_5"]


@pytest.fixture(autouse=True)
def shapes_matter(monkeypatch):
    load = loading.load_weights
    monkeypatch.setattr(loading, "load_weights", lambda *args: rounding_by_shape(load(*args)))


def bits(engine, request):
    """The tokens reused, and the reply with its log probabilities."""
    listened = Listened(engine, request).to_the_end()
    assert not listened.of(events.Failed)
    return listened.events[0].n_reused, (listened.reply().tokens, listened.reply().logprobs)


@pytest.mark.parametrize("name", [*KINDS, "deepseek_v3"])
def test_a_repeat_gives_the_same_bits_from_memory_and_from_disk(saved, tmp_path, name):
    key, text = ModelKey(str(saved(name))), tokens(12) * 5
    few = Penalties(dict.fromkeys(text[:2], 6.0))  # It repeats itself, so drafts take part.
    requests = [
        Request(key, text[:n], max_tokens=12, logprobs=0, penalties=few, system_end=41)
        for n in (30, 45)
    ]
    settings = {"options": {"disk": tmp_path}, "prefill_step_size": 16}
    with running(**settings) as engine:
        for request in requests:
            (_, first), (n_reused, again) = (bits(engine, request) for _ in range(2))
            assert first == again and n_reused >= len(request.tokens) - 8
        assert bits(engine, dataclasses.replace(request, namespace=1))[1] != first
        assert engine.metrics.accepted._value.get()
    with running(**settings) as engine:
        assert bits(engine, request) == (n_reused, first)


@pytest.mark.parametrize(("name", "pooled"), [*((name, True) for name in KINDS), ("llama", False)])
def test_a_seed_gives_the_same_bits_whatever_else_happens(
    saved, tmp_path, monkeypatch, name, pooled
):
    key, text = ModelKey(str(saved(name))), tokens(60)
    request = Request(key, text[:55], max_tokens=6, logprobs=0, seed=3, sampling=HOT)
    settings = {"options": {"disk": tmp_path}} if pooled else {"no_pool": "a test"}
    decode = Runner.decode

    def pausing(runner):
        decode(runner)
        for sequence in runner.running():
            if sequence.n_generated == 3 and not runner._metrics.pauses._value.get():
                runner.pause(sequence)

    with running(prefill_step_size=16, **settings) as engine:
        _, cold = bits(engine, dataclasses.replace(request, namespace="cold"))
        for prompt, seed in (text[:50], None), (text[:21], 1), ([*text[:41], 1, 1, 1], 2):
            bits(engine, Request(key, prompt, max_tokens=4, seed=seed))
        assert bits(engine, request) == (32, cold)
        others = [Listened(engine, Request(key, text[:n], max_tokens=12)) for n in (54, 9)]
        assert bits(engine, request) == (48, cold)
        for other in others:
            other.to_the_end()
        monkeypatch.setattr(Runner, "decode", pausing)
        assert bits(engine, request) == (48, cold) and engine.metrics.pauses._value.get() == 1
    if pooled:
        with running(prefill_step_size=16, **settings) as engine:
            assert bits(engine, request) == (48, cold)


@pytest.mark.parametrize("where", ["a launch", "another thread"])
def test_a_device_that_fails_changes_no_token_and_leaves_nothing_stored(saved, monkeypatch, where):
    """As on Metal, the pass gives rubbish, and the error shows only later and once."""
    key, forward, async_eval = ModelKey(str(saved())), BatchCache.forward, mx.async_eval
    request = Request(key, tokens(20), max_tokens=8, logprobs=0, seed=1, sampling=HOT)
    other, dropped, n_passes = Request(key, tokens(40, 1), max_tokens=1), [], []

    def dropping(cache, *args, **kwargs):
        logits = forward(cache, *args, **kwargs)
        n_passes.append(1)
        return logits if len(n_passes) != 5 else dropped.append(False) or -logits

    def waiting(*arrays, wait=mx.eval):
        wait(*arrays)
        if dropped == [False] and len(n_passes) > 5:  # Its tokens are waited for, too late to tell.
            dropped[0] = where == "a launch" or None
            if not dropped[0]:
                (thread := threading.Thread(target=pool.device_failed)).start()
                thread.join()

    def launching(*arrays):
        if dropped == [True]:
            dropped[0] = None
            raise RuntimeError("[METAL] Command buffer execution failed: Internal Error.")
        async_eval(*arrays)

    with running() as engine:
        _, wanted = bits(engine, request)
        bits(engine, other)
        pool = engine.models.loaded.drivers[0].pool
        monkeypatch.setattr(BatchCache, "forward", dropping)
        monkeypatch.setattr(mx, "eval", waiting)
        monkeypatch.setattr(mx, "async_eval", launching)
        assert bits(engine, request)[1] == wanted and dropped == [None]
        assert [bits(engine, other)[0] for _ in range(2)] == [0, 39]
        until(lambda: not pool.stats()["live_bytes"])
