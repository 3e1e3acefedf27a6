"""The engine with no server around it."""

import asyncio
import contextlib
import dataclasses
import pickle
import queue
import threading
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from chat_models import Forced
from local_server import Reply, Uncached
from mlx_lm.sample_utils import make_sampler
from serving import tokens

from kvcache.engine import events, relay
from kvcache.engine.engine import Engine
from kvcache.engine.errors import ModelNotFoundError, RequestError, StoppedError, TooLongError
from kvcache.engine.request import ModelKey, Request, Sampling
from kvcache.engine.sampling import Sampler
from kvcache.engine.settings import Settings

HOT = Sampling(temperature=3)


@contextlib.contextmanager
def running(**settings):
    engine = Engine(Settings(**settings))

    def run():
        with contextlib.closing(engine):
            engine.run()

    (thread := threading.Thread(target=run, daemon=True)).start()
    try:
        yield engine
    finally:
        engine.stop()
        thread.join(60)


class Listened:
    def __init__(self, engine, request):
        self.queue, self.n = queue.SimpleQueue(), request.n
        self.generation = engine.submit(request, self.queue.put)
        self.events = []

    def to_the_end(self):
        while len(self.of(events.Finished)) < self.n and not self.of(events.Failed):
            self.events.append(self.queue.get(timeout=60))
        return self

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def reply(self, choice=0):
        own = [event for event in self.of(events.Generated) if event.choice == choice]
        logprobs = [logprob.value for event in own for logprob in event.logprobs]
        return Reply(200, {}, [token for event in own for token in event.tokens], logprobs)


def n_prefilled(engine):
    return engine.metrics.registry.get_sample_value("kvcache_prefilled_tokens_total")


def test_events_come_in_their_order_and_errors_are_the_engines_own(saved, check, tmp_path):
    key = ModelKey(str(saved()))
    request = pickle.loads(pickle.dumps(Request(key, tokens(20), max_tokens=3, logprobs=0)))
    with running(prefill_step_size=16, options={"capacity": 30}) as engine:
        too_long = Listened(engine, Request(key, tokens(30))).to_the_end()
        first, second = (Listened(engine, request).to_the_end() for _ in range(2))
        with pytest.raises(RequestError, match="token 96"):
            Listened(engine, Request(key, [96]))
        missing = Listened(engine, Request(ModelKey(str(tmp_path)), [3])).to_the_end()
    kinds = [type(event).__name__ for event in first.events]
    assert kinds == ["Started", "Prefilling", *["Generated"] * 3, "Finished"]
    assert first.events[-1] == (0, "length") and first.events[1] == (16, 20)
    assert second.events[0] == (19, 0, "the last one is always computed", None)
    check(saved(), tokens(20), first.reply(), 3)
    errors = [
        each.events[-1].error
        for each in (too_long, missing, Listened(engine, request).to_the_end())
    ]
    assert list(map(type, errors)) == [TooLongError, ModelNotFoundError, StoppedError]


@pytest.mark.parametrize(
    ("name", "drafted", "settings"),
    [
        ("llama", False, {"prompt_cache_size": 0}),
        ("llama", False, {"no_pool": "a test"}),
        ("llama", True, {}),
        ("gemma3_text", False, {}),
        ("lfm2", False, {}),
    ],
)
def test_choices_fork_one_prefill(saved, check, name, drafted, settings):
    key, prompt = (
        ModelKey(str(saved(name)), None, str(saved(name)) if drafted else None),
        tokens(21),
    )
    with running(**settings) as engine:
        request = Request(key, prompt, max_tokens=5, n=3, sampling=HOT, logprobs=0)
        heard = Listened(engine, request).to_the_end()
        assert n_prefilled(engine) == 21 and len(heard.of(events.Started)) == 1
    replies = [check(saved(name), prompt, heard.reply(i), 5, greedy=False) for i in range(3)]
    assert len({tuple(reply.tokens) for reply in replies}) == 3


@pytest.mark.parametrize(
    "settings", [{"decode_concurrency": 2}, {"options": {"max_bytes": "80KiB"}}], ids=str
)
def test_choices_that_have_no_room_wait_and_say_the_same(saved, settings):
    request = Request(ModelKey(str(saved())), tokens(21), max_tokens=14, n=4, sampling=HOT, seed=1)
    replies = []
    for each in ({}, settings):
        with running(**each) as engine:
            heard = Listened(engine, request).to_the_end()
            assert (n_prefilled(engine) > 21) == bool(each)
        replies.append([heard.reply(i).tokens for i in range(4)])
    assert replies[0] == replies[1] and len(replies[0][3]) == 14


def test_a_choice_can_be_cancelled_before_the_prefill_that_the_others_need(saved, check):
    engine, request = (
        Engine(Settings()),
        Request(ModelKey(str(saved())), tokens(9), max_tokens=3, n=3),
    )
    heard, whole = Listened(engine, request), Listened(engine, request)
    heard.generation.cancel(0)
    heard.generation.cancel(2)
    whole.generation.cancel()
    threading.Thread(target=lambda: (heard.to_the_end(), engine.stop()), daemon=True).start()
    with contextlib.closing(engine):
        engine.run()
    assert sorted(heard.of(events.Finished)) == [(0, "cancelled"), (1, "length"), (2, "cancelled")]
    check(saved(), tokens(9), heard.reply(1), 3)
    assert whole.to_the_end().events == whole.of(events.Finished)


@dataclasses.dataclass
class Alternating:
    """Odd and even tokens in turn. Each mask depends on the token before it."""

    taken: tuple = (0,)

    def matcher(self, vocabulary):
        return Alternating()

    def mask(self):
        return np.packbits(np.arange(96) % 2 != self.taken[-1] % 2, bitorder="little").view(
            np.int32
        )

    def advance(self, token):
        allowed = token % 2 != self.taken[-1] % 2
        self.taken += (token,) * allowed
        return allowed

    def rollback(self, n_tokens):
        self.taken = self.taken[: len(self.taken) - n_tokens]


def test_a_constraint_holds_in_a_batch_and_along_drafts(saved, check):
    folder, prompt, wanted = str(saved()), tokens(9), []
    model = Uncached(folder).model
    for i in range(8):
        logits = model(mx.array([prompt + wanted]))[0, -1]
        wanted.append(mx.where(mx.arange(96) % 2 != i % 2, logits, -mx.inf).argmax().item())
    held = Request(ModelKey(folder), prompt, max_tokens=8, constraint=Alternating())
    drafted = ModelKey(folder, None, folder)
    with running() as engine:
        free = Listened(engine, Request(held.model, prompt, max_tokens=12, logprobs=0))
        assert Listened(engine, held).to_the_end().reply().tokens == wanted
        plain = check(saved(), prompt, free.to_the_end().reply(), 12).tokens
        assert (
            Listened(engine, dataclasses.replace(held, model=drafted)).to_the_end().reply().tokens
            == wanted
        )
        script = [*plain[:6], plain[6] ^ 1, 5]
        forced = Listened(engine, Request(drafted, prompt, max_tokens=8, constraint=Forced(script)))
        assert forced.to_the_end().reply().tokens == script != wanted
    assert [len(event.tokens) for event in forced.of(events.Generated)][:3] == [1, 4, 2]


def test_a_seed_gives_mlx_lms_draws_and_leaves_mlxs_own_state_alone():
    settings = {"top_p": 0.9, "top_k": 30, "min_p": 0.01}
    xtc = {"xtc_probability": 0.5, "xtc_threshold": 0.02}
    logits = mx.random.normal((24, 1, 96), key=mx.random.key(0)) * 2
    for more in (settings, settings | xtc):
        mx.random.seed(7)
        stock = make_sampler(1.3, **more)
        wanted = [stock(row - mx.logsumexp(row)).item() for row in logits]
        sampler, before = (
            Sampler(Request(None, [], sampling=Sampling(1.3, **more)), 96, 7),
            mx.random.state[0].tolist(),
        )
        for row, token in zip(logits, wanted, strict=True):
            draw = sampler.draw(row, [], None, sampler.state)
            sampler.accept(token, draw)
            assert draw.tokens.item() == token
        assert mx.random.state[0].tolist() == before


def test_later_tokens_reach_asyncio_in_rounds_and_an_end_at_once(monkeypatch):
    monkeypatch.setattr(relay, "_SECONDS_PER_STREAM", 600)
    monkeypatch.setattr(relay, "_LONGEST_ROUND", 600)
    token, end = events.Generated(0, [1], []), events.Finished(0, "stop")

    async def listen():
        channel = relay.Channel(relay.Relay())
        put = partial(asyncio.to_thread, channel.put, 0)
        await put(token)
        assert await channel.get() == [(0, token)]
        later = asyncio.create_task(channel.get())
        for _ in range(3):
            await put(token)
        assert not later.done()
        await put(end)
        assert await later == [(0, token)] * 3 + [(0, end)]

    asyncio.run(asyncio.wait_for(listen(), 30))
