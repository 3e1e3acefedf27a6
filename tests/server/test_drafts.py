"""Several tokens in a pass, and the same text."""

import dataclasses
import random
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from chat_models import Forced
from local_server import Uncached
from serving import tokens
from test_engine import Listened, running

from kvcache.engine import events, timing
from kvcache.engine.costs import Costs, Pace
from kvcache.engine.drafts import NOTHING, ContextDrafter, Draft
from kvcache.engine.request import ModelKey, Penalties, Request, Sampling
from kvcache.engine.sampling import Sampler
from kvcache.engine.timing import measure  # before the fixture replaces it
from kvcache.lm import loading
from kvcache.lm.batch_caches import BatchCache
from kvcache.lm.driver import Copies, Driver

FLAT = Costs((1, 32), (1, 1))
SURE = Draft(list(range(31)), [0.99**n for n in range(1, 32)])


def count(engine, name):
    return engine.metrics.registry.get_sample_value(f"kvcache_{name}_total")


def together(engine, requests):
    listened = [Listened(engine, request) for request in requests]
    return [each.to_the_end() for each in listened]


def test_a_draft_follows_the_longest_match_and_then_the_majority():
    assert ContextDrafter().draft([7, 1, 2, 50, 8, 2, 60, 8, 2, 60, 7, 1, 2], 1).tokens == [50]
    assert ContextDrafter().draft([2, 50, 3, 2, 50, 4, 2, 60, 5, 2], 1).tokens == [50]
    assert ContextDrafter([2, 50, 3]).draft([2, 50, 3, 2], 2).tokens == [50, 3]
    assert ContextDrafter().draft([1, 2, 3], 5) == ContextDrafter().draft([1], 5) == NOTHING


def test_a_drafter_that_is_always_wrong_stops_promising_anything():
    drafter, text = ContextDrafter(), []
    for n in range(10, 200):
        text += [1, 2, n]
        chances = drafter.draft(text[:-1], 4).chances
        drafter.draft(text, 4)
    assert sum(chances) < 0.1


def test_the_width_follows_the_costs_and_the_batch_has_one_budget():
    steep, linear = Costs((1, 32), (1, 15)), Costs((1, 32), (1, 32))
    fair = Draft([1] * 31, [0.7**n for n in range(1, 32)])
    assert [costs.best([fair], 32)[0] for costs in (FLAT, steep, linear)] == [32, 3, 1]
    assert [FLAT.best([SURE] * n, 32)[0] for n in (1, 8, 65)] == [32, 16, 1]
    assert FLAT.best([SURE], 17)[0] == 16 and FLAT.best([NOTHING], 32)[0] == 1
    replaying, few = dataclasses.replace(FLAT, replay=0.5), Draft([1], [0.9])
    assert replaying.best([few], 32)[0] == 2
    assert replaying.best([few, NOTHING, NOTHING], 32)[0] == 1  # Their padding is replayed too.
    rows, at_once = [Draft([1], [0.6])] * 4, dataclasses.replace(replaying, together=True)
    assert (replaying.best(rows, 32)[0], at_once.best(rows, 32)[0]) == (1, 2)


def test_a_batch_with_nothing_to_propose_never_waits_for_a_token():
    pace, waits = Pace(Costs((1, 32), (1.2, 2))), []
    for draft, n_waits in (NOTHING, 0), (SURE, 10):
        for _ in range(10):
            pace.plan(lambda most, draft=draft: [draft], 32, lambda: waits.append(1))
        assert len(waits) == n_waits


MODELS = {
    "dense": ("llama", {}),
    "sliding, 8 bits": ("gemma3_text", {"key_bits": 8, "value_bits": 8}),
    "hybrid": ("qwen3_5", {}),
    "latent, with no pool": ("deepseek_v3", None),
}


@pytest.mark.parametrize(("name", "options"), MODELS.values(), ids=MODELS)
def test_ragged_batches_say_what_plain_decoding_does(saved, name, options):
    """A tiny model soon repeats itself, unless a penalty keeps it from that."""
    key = ModelKey(str(saved(name, **{"head_dim": 32} if options else {})))
    narrowed = Penalties(dict.fromkeys(range(3), 30.0), presence_penalty=0.3)
    script = tokens(7, 3) * 3 + tokens(9, 4)
    requests = [
        Request(key, tokens(6) * 3, max_tokens=30, logprobs=2),
        Request(key, tokens(40, 1), max_tokens=24, penalties=narrowed, logprobs=0),
        Request(key, tokens(9, 2), max_tokens=30, constraint=Forced(script)),
        Request(key, script, max_tokens=30, constraint=Forced(script), stop=[script[3:5]]),
        Request(key, tokens(5, 5), max_tokens=20),
    ]
    settings = {"options": options or {}, "no_pool": "a test" * (options is None)}
    with running(**settings) as engine:
        plain = together(engine, [dataclasses.replace(each, n_draft=0) for each in requests])
        assert not count(engine, "drafted_tokens")
        drafted = together(engine, requests)
        assert 10 < count(engine, "accepted_tokens") < count(engine, "drafted_tokens")
        turn = [*requests[2].tokens, *script, 5]
        after = Listened(engine, Request(key, turn, max_tokens=1, logprobs=0)).to_the_end()
        fresh = Listened(engine, Request(key, turn, namespace=1, max_tokens=1, logprobs=0))
        assert after.events[0].n_reused >= len(turn) - 2
        pairs = [*zip(drafted, plain, strict=True), (after, fresh.to_the_end())]
    for got, wanted in pairs:
        assert got.reply().tokens == wanted.reply().tokens and got.events[-1] == wanted.events[-1]
        tolerance = 0.05 if options else 1e-3
        np.testing.assert_allclose(got.reply().logprobs, wanted.reply().logprobs, atol=tolerance)
    assert drafted[3].reply().tokens == script[:5]


def test_drafts_and_their_replay_run_as_traces(saved, check, kernels, caplog):
    folder, script = saved("lfm2", head_dim=32), [*tokens(5, 3), 9, *tokens(5, 3), 8, 7]
    key, prompts = ModelKey(str(folder)), [script[:7], script[:4]]
    with running(options={"rollback": 3}) as engine:
        together(
            engine, [Request(key, p, max_tokens=13, constraint=Forced(script)) for p in prompts]
        )
        assert 0 < count(engine, "accepted_tokens") < count(engine, "drafted_tokens")
        for turn in ([*prompt, *script] for prompt in prompts):
            after = Listened(engine, Request(key, turn, max_tokens=1, logprobs=0)).to_the_end()
            assert after.events[0].n_reused == len(turn) - 1
            check(folder, turn, after.reply(), 1)
    assert "Decoding is captured" in caplog.text


def test_a_draft_model_batches_and_a_seed_drafts_nothing(saved, check, monkeypatch):
    folder, shapes, forward = saved("lfm2"), set(), BatchCache.forward

    def noting(cache, fed, *args, **kwargs):
        shapes.add((*fed.shape, kwargs.get("n_logits")))
        return forward(cache, fed, *args, **kwargs)

    key = ModelKey(str(folder), None, str(folder))
    with running() as engine:
        Listened(engine, Request(key, tokens(4) * 5, max_tokens=12, seed=1)).to_the_end()
        assert not count(engine, "drafted_tokens")
        monkeypatch.setattr(BatchCache, "forward", noting)
        asked = Request(key, tokens(9), max_tokens=20, logprobs=0, n=3, sampling=Sampling(0.05))
        listened = Listened(engine, asked).to_the_end()
        assert count(engine, "accepted_tokens") > 20
    assert (3, 4, 4) in shapes
    for choice in range(3):
        check(folder, tokens(9), listened.reply(choice), 20, greedy=False)


def chi_squared(counts, chances):
    """In standard deviations above its mean."""
    n = counts.total()
    total = sum((counts[key] - n * p) ** 2 / (n * p) for key, p in chances.items())
    return (total - (len(chances) - 1)) / (2 * (len(chances) - 1)) ** 0.5


def test_sampling_along_drafts_keeps_its_distribution(saved):
    """Three tokens of a vocabulary of two, after a prompt from which every guess is token 0."""
    folder, prompt = saved(num_hidden_layers=1), [1, 0, 0, 0, 0, 0, 0, 0]
    model, chances = Uncached(folder).model, {(): 1.0}
    for _ in range(3):
        chances = {
            (*start, token): p * own
            for start, p in chances.items()
            for token, own in enumerate(
                mx.softmax(model(mx.array([[*prompt, *start]]))[0, -1, :2] / 3).tolist()
            )
        }
    only = Penalties(dict.fromkeys(range(2, 96), -1e4))
    key, counts = ModelKey(str(folder)), Counter()
    request = Request(key, prompt, max_tokens=3, n=16, sampling=Sampling(3), penalties=only)
    with running() as engine:
        engine.scheduler._entropy = random.Random(0)
        for _ in range(20):
            listened = Listened(engine, request).to_the_end()
            counts.update(tuple(listened.reply(choice).tokens) for choice in range(16))
        assert 50 < count(engine, "accepted_tokens") < count(engine, "drafted_tokens") - 50
    assert chi_squared(counts, chances) < 4


def test_each_position_of_a_pass_is_drawn_by_itself():
    settings = Sampling(1.0, top_k=3, xtc_probability=0.5, xtc_threshold=0.25)
    sampler = Sampler(Request(None, [], sampling=settings), 4, seed=0)
    logits = mx.broadcast_to(mx.log(mx.array([0.4, 0.3, 0.2, 0.1])), (6000, 4))
    drawn = sampler.draw_along(logits, [], [0] * 5999).tokens.reshape(-1, 2).tolist()
    one = np.array([4, 3, 2, 0]) / 18 + np.array([0, 3, 2, 1]) / 12
    chances = {(a, b): one[a] * one[b] for a in range(4) for b in range(4)}
    assert chi_squared(Counter(map(tuple, drawn)), chances) < 4


def test_costs_are_measured_once_for_a_model_and_remembered(saved, monkeypatch):
    model = loading.load_weights(str(saved("lfm2")))
    model.args.unlike_other_tests = True
    driver, answers = Driver(model, {"rollback": 4}, {"max_bytes": "1MB"}, Copies(1)), []
    monkeypatch.setattr(timing, "_HOPELESS", 99)
    monkeypatch.setattr(timing, "measure", lambda *a: answers.append(measure(*a)) or answers[-1])
    first = timing.costs_of(driver, batches=True)
    timing._found.clear()  # as in another process
    assert timing.costs_of(driver, batches=True) == first and len(answers) == 1
    assert first.tokens == [1, 2, 3, 4, 5] and first.passes == sorted(first.passes)
    assert first.passes[0] >= 1 and not driver.pool.stats()["live_bytes"]


def test_drafts_stop_at_the_capacity_and_can_be_turned_off(saved):
    script = tokens(5) * 9
    request = Request(ModelKey(str(saved())), script[:15], constraint=Forced(script))
    for drafts in True, False:
        with running(options={"capacity": 40}, drafts=drafts) as engine:
            listened = Listened(engine, request).to_the_end()
            assert listened.reply().tokens == script[:26]
            assert (count(engine, "decode_passes") < 10) == drafts
        assert listened.events[-1] == events.Finished(0, "length")
