"""No request stalls another, and the engine is a good guest on its machine."""

import argparse
import threading
from types import SimpleNamespace

import mlx.core as mx
import psutil
import pytest
from chat_models import Forced
from serving import tokens, until
from test_engine import Listened, n_prefilled, running

from kvcache import Pool
from kvcache.cli import serve
from kvcache.disk.restore import Restoration
from kvcache.engine import events, pressure
from kvcache.engine.batches import RunningBatch
from kvcache.engine.budget import Budget
from kvcache.engine.errors import RequestError
from kvcache.engine.request import ModelKey, Request
from kvcache.lm.driver import Copies


def endless(engine, key):
    stream = Listened(engine, Request(key, tokens(4, 9), n_draft=0))
    until(lambda: stream.queue.qsize() > 3)
    return stream


def test_replies_go_on_while_a_prompt_is_restored(saved, check, tmp_path, monkeypatch):
    key, go, fill = ModelKey(str(saved())), threading.Event(), Restoration.fill
    request = Request(key, tokens(100), max_tokens=2, logprobs=0)
    with running(options={"disk": tmp_path}) as engine:
        Listened(engine, request).to_the_end()
    monkeypatch.setattr(Restoration, "fill", lambda *args: go.wait(60) and fill(*args))
    with running(options={"disk": tmp_path}) as engine:
        stream, slow = endless(engine, key), Listened(engine, request)
        cancelled = Listened(engine, request)
        Listened(engine, Request(key, tokens(9, 1), max_tokens=9)).to_the_end()
        cancelled.generation.cancel()
        assert cancelled.to_the_end().events == [(0, "cancelled")] and slow.queue.empty()
        go.set()
        assert slow.to_the_end().events[0][:2] == (99, 99)
        stream.generation.cancel()
        stream.to_the_end()
        until(lambda: not engine.models.loaded.drivers[0].pool.stats()["live_bytes"])
    check(saved(), tokens(100), slow.reply(), 2)


def test_a_round_tries_one_waiting_request_at_most(saved, monkeypatch):
    key, calls, lookup, step = ModelKey(str(saved())), [], Pool.lookup, RunningBatch.step
    monkeypatch.setattr(
        Pool,
        "lookup",
        lambda pool, ids, *a, **k: calls.append(ids[0]) or lookup(pool, ids, *a, **k),
    )
    monkeypatch.setattr(RunningBatch, "step", lambda batch: calls.append(None) or step(batch))
    with running(options={"max_bytes": 400 * 1024}) as engine:
        stream = endless(engine, key)
        for seed in range(10, 18):  # Each fits only alone.
            Listened(engine, Request(key, tokens(380, seed), max_tokens=1))
        until(lambda: len(set(calls)) == 10)
        seen = list(calls)
        assert not any(isinstance(event, events.Finished) for event in stream.events)
    rounds = " ".join(map(str, seen)).split("None")
    assert max(len(set(each.split())) for each in rounds) == 1


def with_memory(monkeypatch, total, available):
    memory = SimpleNamespace(total=total, available=available)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(pressure, "LOOK_SECONDS", 0.01)
    return memory


def test_stored_prompts_take_a_quarter_of_ram_and_running_ones_more(saved, check, monkeypatch):
    key = ModelKey(str(saved()))
    with_memory(monkeypatch, 2**19, 2**19)
    with running() as engine:
        for seed, n_tokens in enumerate([100, 100, 300]):
            asked = Request(key, tokens(n_tokens, seed), max_tokens=2, logprobs=0)
            check(saved(), asked.tokens, Listened(engine, asked).to_the_end().reply(), 2)
            assert engine.rested.wait(30)
            assert 2**16 < engine.models.loaded.drivers[0].pool.nbytes <= 2**17


@pytest.mark.parametrize("pooled", [True, False])
def test_stored_prompts_go_when_the_system_is_short(saved, check, tmp_path, monkeypatch, pooled):
    key, memory = ModelKey(str(saved())), with_memory(monkeypatch, 2**33, 2**33)
    request = Request(key, tokens(400), max_tokens=1)
    monkeypatch.setattr("kvcache.storage.arenas._SMALLEST", 2**14)
    with running(**{"options": {"disk": tmp_path}} if pooled else {"no_pool": "a test"}) as engine:

        def held():
            return engine.models.copies.nbytes + sum(p.nbytes for p in engine.models.budget.pools())

        Listened(engine, request).to_the_end()
        assert engine.rested.wait(30) and held() > 400_000
        before = held()
        memory.available = 2**20
        beside = Listened(engine, Request(key, tokens(9, 1), max_tokens=30, logprobs=0))
        until(lambda: held() < before / 2)
        check(saved(), tokens(9, 1), beside.to_the_end().reply(), 30)
        memory.available = memory.total
        assert Listened(engine, request).to_the_end().events[0][:2] == (399 * pooled,) * 2


@pytest.mark.parametrize(
    ("given", "wired"), [(None, 10**10), ("0", 0), ("2GB", 2 * 10**9), ("11GB", None)]
)
def test_the_wired_limit(monkeypatch, given, wired):
    parser, limits = argparse.ArgumentParser(), []
    serve.add_arguments(parser)
    args = parser.parse_args(["--wired-limit", given] if given else [])
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 10**10})
    monkeypatch.setattr(mx, "set_wired_limit", limits.append)
    monkeypatch.setattr(serve.logging, "basicConfig", lambda **_: None)
    if wired is None:
        with pytest.raises(ValueError, match=r"--wired-limit is .* but macOS allows"):
            serve._set_up_process(args)
    else:
        serve._set_up_process(args)
    assert limits == [wired] * (wired is not None)


@pytest.mark.parametrize("n_draft", [0, 3])
@pytest.mark.parametrize("raises", [False, True], ids=["no token is left", "no mask"])
def test_a_constraint_that_gives_up_costs_its_neighbours_nothing(
    saved, check, monkeypatch, raises, n_draft
):
    def mask(matcher, usual=Forced.mask):
        if raises and matcher.at == len(matcher.tokens):
            raise RequestError("It is too complex.")
        return usual(matcher)

    monkeypatch.setattr(Forced, "mask", mask)
    key, prompt = ModelKey(str(saved())), tokens(20)
    doomed = Request(key, [5, 6] * 6, n=2, constraint=Forced([5, 6] * 2), n_draft=n_draft)
    with running() as engine:
        neighbour = Listened(engine, Request(key, prompt, max_tokens=12, n_draft=0))
        heard = Listened(engine, doomed).to_the_end()
        check(saved(), prompt, neighbour.to_the_end().reply(), 12)
        assert n_prefilled(engine) == 20 + 12
    assert ("too complex" if raises else "No token is left") in str(heard.events[-1].error)
    assert heard.queue.empty()


def test_what_is_restored_during_a_look_at_the_whole_budget_is_borrowed():
    pool = Pool(n_layers=1, n_kv_heads=1, head_dim=64, max_bytes=2**20, grow=True)
    budget = Budget(2**20, 2**16, 16, Copies(1))
    budget.activate(2**20, {"model": pool})
    with budget.whole():
        restored = pool.open([1], reserve=500)
    assert 500 * 256 < pool.max_bytes < 2**19
    del restored
    budget.rest()
    assert pool.max_bytes == 2**16


def test_a_request_that_waits_for_room_leaves_the_budget_alone(saved, monkeypatch):
    """To raise it and lower it again would make every stream wait for the disk."""
    key = ModelKey(str(saved()))
    with running(options={"max_bytes": "100KiB"}) as engine:
        stream = endless(engine, key)
        monkeypatch.setattr(Budget, "whole", None)
        late = Listened(engine, Request(key, tokens(70), max_tokens=1))
        until(lambda: any(s.held_back for s in engine.scheduler.runner.waiting))
        stream.generation.cancel()
        assert late.to_the_end().events[-1] == (0, "length")


@pytest.mark.parametrize(
    "settings", [{"drafts": False}, {"options": {"rollback": 0}}], ids=["off", "no rollback"]
)
def test_a_draft_model_that_is_not_used_takes_none_of_the_budget(saved, check, settings):
    key, prompt = ModelKey(str(saved()), None, str(saved("gemma3_text"))), tokens(130)
    options = settings.get("options", {}) | {"max_bytes": "160KiB"}
    with running(**settings | {"options": options}) as engine:
        heard = Listened(engine, Request(key, prompt, max_tokens=2)).to_the_end()
    check(saved(), prompt, heard.reply(), 2)


def test_a_hybrid_that_has_borrowed_all_its_room_can_still_end_in_a_checkpoint(saved, tmp_path):
    key, history = ModelKey(str(saved("lfm2"))), tokens(88)
    with running(options={"disk": tmp_path}, prompt_cache_bytes=0, drafts=False) as engine:
        for turn in range(2):
            heard = Listened(engine, Request(key, history, max_tokens=4)).to_the_end()
            assert heard.events[0].n_reused == 91 * turn
            history = [*history, *heard.reply().tokens, 3]
            assert engine.rested.wait(30) and engine.models.budget.pools()[0].flush()
