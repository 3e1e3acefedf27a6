"""How much of a hybrid's prompt is computed again, and a state machine against an uncached pass."""

import copy
import gc
import weakref

import mlx.core as mx
import mlx.nn as nn
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from lm_support import assert_continues, fed, greedy, last_logits, merged, small, text
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import ArraysCache, make_prompt_cache, trim_prompt_cache
from support import assert_counts_agree, assert_no_page_is_lost

from kvcache import CacheOverflowError, Pool, RollbackError
from kvcache.lm import PromptCache, attach, detach
from kvcache.lm.hooks import attachment_of

ROOMY = {"max_bytes": "8MB", "capacity": 2**17, "target": "ops"}


def opened(attachment, tokens):
    cache = attachment.open(tokens)
    return attachment.layers(cache), cache.offsets[0]


def one_by_one(model, stored, prompts):
    """For each prompt: the tokens reused, the first log-probabilities, and the whole chat."""
    for prompt in prompts:
        caches, rest = stored.fetch_nearest_cache("m", prompt)
        caches = caches or make_prompt_cache(model)
        steps = generate_step(
            mx.array(rest), model, prompt_cache=caches, max_tokens=3, prefill_step_size=500
        )
        reply, logprobs = zip(*steps, strict=True)
        stored.insert_cache("m", [*prompt, *reply], caches)
        yield len(prompt) - len(rest), logprobs[0], [*prompt, *reply]


def in_a_batch(model, stored, prompts):
    caches, rests = zip(*(stored.fetch_nearest_cache("m", p) for p in prompts), strict=True)
    reused = [prompt[: -len(rest)] for prompt, rest in zip(prompts, rests, strict=True)]
    generator = BatchGenerator(model, max_tokens=3, prefill_step_size=500)
    uids = generator.insert(rests, caches=caches, all_tokens=copy.deepcopy(reused))
    logprobs, chats = {}, {}
    while responses := generator.next_generated():
        for response in responses:
            logprobs.setdefault(response.uid, response.logprobs)
            if response.finish_reason:
                chats[response.uid] = response.all_tokens
                stored.insert_cache("m", response.all_tokens, response.prompt_cache)
    return [(len(own), logprobs[uid], chats[uid]) for uid, own in zip(uids, reused, strict=True)]


@pytest.mark.parametrize(
    ("serve", "name", "bits"),
    [(one_by_one, "lfm2", None), (in_a_batch, "lfm2", 8), (in_a_batch, "mamba2", None)],
)
def test_the_bounds_on_unchanged_tokens_that_are_recomputed(attached, serve, name, bits):
    changes = (
        {"num_attention_heads": 2, "num_key_value_heads": 1}
        if name == "lfm2"
        else {"num_hidden_layers": 1}
    )
    model, stored = (
        attached(name, 0, changes, key_bits=bits, value_bits=bits, **ROOMY),
        PromptCache(),
    )

    def ask(prompts, n_unchanged, bounds):
        answers = list(serve(model, stored, prompts))
        for (n_reused, *_), n, bound in zip(answers, n_unchanged, bounds, strict=True):
            assert 0 <= n - n_reused <= bound
        wanted = last_logits(model, prompts[-1], make_prompt_cache(model) if bits else None)
        gap = mx.abs(answers[-1][1] - wanted + mx.logsumexp(wanted)).max().item()
        assert gap < (0.02 if bits else 1e-3)
        return [chat for *_, chat in answers]

    prompts = [text(1103, 1), text(330, 2), text(37, 3)]
    lengths = [*map(len, prompts)]
    chats = ask(prompts, [0] * 3, [0] * 3)
    ask(prompts, lengths, [16] * 3)  # A new reply.
    ask([[*p[:-4], 90, 91] for p in prompts], [n - 4 for n in lengths], [16] * 3)  # A new template.
    ask([chat + text(20) for chat in chats], [*map(len, chats)], [16] * 3)  # The next turn.
    for places in ([1040, 300, 20], [700, 60, 18]):
        edits = [[*p[:n], 92, 93] for p, n in zip(prompts, places, strict=True)]
        ask(
            edits, places, [len(chat) + 23 - n + 256 for chat, n in zip(chats, places, strict=True)]
        )
        ask([[*edit[:-2], 94, *text(9)] for edit in edits], places, [16] * 3)  # A third branch.


def test_six_agents_that_take_turns_each_reuse_their_whole_chat(attached):
    model, stored = attached("qwen3_5", **ROOMY), PromptCache(max_size=2)
    chats = [chat for *_, chat in one_by_one(model, stored, [text(9, n) for n in range(6)])]
    turns = one_by_one(model, stored, [[*chat, 1, 2] for chat in chats])
    assert [n_reused for n_reused, *_ in turns] == [12] * 6


class RunningSum(nn.Module):
    """The least recurrent model."""

    def __init__(self):
        super().__init__()
        self.inner = self.Sum()

    class Sum(nn.Module):
        def __call__(self, x, cache):
            sums = mx.cumsum(x, axis=1) + (0 if cache[0] is None else cache[0])
            cache[0] = sums[:, -1:]
            return sums

    def __call__(self, inputs, cache):
        return self.inner(inputs[..., None].astype(mx.float32), cache[0])

    def make_cache(self):
        return [ArraysCache(1)]


@pytest.mark.parametrize("announced", [False, True])
def test_64k_tokens_keep_at_most_20_checkpoints_that_serve_every_edit(attached, announced):
    model = RunningSum()
    pool, tokens = attach(model, **ROOMY | {"max_bytes": "16MB"}).pool, text(2**16)
    attachment = attachment_of(model)
    caches = opened(attachment, tokens)[0] if announced else make_prompt_cache(model)
    for start in range(0, len(tokens), 2048):
        model(mx.array([tokens[start : start + 2048]]), cache=caches)
        mx.eval(caches[0].state)
        assert pool.stats()["checkpoints"] <= 20
    assert attachment.release_list(caches, tokens)
    for d in (1, 255, 257, 800, 2049, 9000, 30000):
        n = len(tokens) - d
        caches, n_reused = opened(attachment, [*tokens[:n], 99, 99])
        assert n - n_reused <= d + 256 and caches[0][0].item() == sum(tokens[:n_reused])
    detach(model)


def test_a_short_turn_on_a_kept_cache_gets_a_checkpoint_too(target, attached):
    model, stored, chat = attached(max_bytes="1MB"), PromptCache(), []
    caches = make_prompt_cache(model)
    for turn in (text(20), text(10)):
        prompt = chat + turn
        chat = [*prompt, 1, 2]
        for tokens in (turn[:-1], turn[-1:], [1], [2]):
            model(mx.array([tokens]), cache=caches)
    stored.insert_cache("m", chat, caches)
    caches, rest = stored.fetch_nearest_cache("m", prompt)
    assert len(rest) == 8
    assert_continues(model, caches, prompt[:-8], rest)


def test_generate_takes_only_the_checkpoints_that_its_whole_prompt_needs(attached, monkeypatch):
    model, offsets = attached(**ROOMY), []
    monkeypatch.setattr(Pool, "checkpoint", lambda _, cache, arrays, at, row: offsets.append(at))
    greedy(model, text(400), 1, prefill_step_size=50)
    assert offsets == [400 - 256, 400 - 8]


def test_a_prompt_stored_after_a_long_reply_is_found_at_its_checkpoint(attached):
    model, stored, prompt = attached(rollback=2, **ROOMY), PromptCache(), text(40)
    caches = make_prompt_cache(model)
    list(generate_step(mx.array(prompt), model, prompt_cache=caches, max_tokens=9))
    stored.insert_cache("m", prompt, caches)
    caches, rest = stored.fetch_nearest_cache("m", [*prompt, 1])
    assert len(rest) == 9
    assert_continues(model, caches, prompt[:32], rest)


def test_without_a_pool_an_entry_serves_prompts_within_its_rollback(attached):
    model, stored, tokens = attached(rollback=4, target="ops"), PromptCache(), text(300)
    batch = merged([fed(model, tokens[:-1]), fed(model, [1, 2])])
    model(mx.array([tokens[-1:], [3]]), cache=batch)
    stored.insert_cache("m", tokens, [cache.extract(0) for cache in batch])
    caches, rest = stored.fetch_nearest_cache("m", [*tokens[:-4], 91])
    assert rest == [91] and stored.fetch_nearest_cache("m", tokens[:200])[0] is None
    assert_continues(model, caches, tokens[:-4])


@pytest.mark.parametrize("with_a_draft", [False, True])
def test_stored_prompts_do_not_keep_the_pools_of_dropped_models(with_a_draft):
    stored, pools = PromptCache(), []
    for seed in range(3):
        model = small("lfm2", seed)
        pools.append(weakref.ref(attach(model, max_bytes="1MB", target="ops").pool))
        gc.collect()
        caches = fed(model, text(9)) + (fed(model, text(9)) if with_a_draft else [])
        stored.insert_cache(seed, text(9), caches)
        detach(model) if seed < 2 else None
    gc.collect()
    assert [pool() is not None for pool in pools] == [False, False, True]
    detach(model)


def test_a_later_model_with_the_same_weights_finds_the_prompts_in_an_offered_pool(attached):
    first = attachment_of(attached(max_bytes="1MB", grow=True, target="ops"))
    assert first.release_list(fed(first.model, text(20)), text(20))
    options = {"max_bytes": "2MB", "grow": True, "target": "ops", "pool": first.pool}
    for seed, n_reused in ((1, 0), (0, 20)):
        later = attachment_of(attached(seed=seed, **options))
        assert later.pool is first.pool and later.open(text(21)).offsets == [n_reused]
    assert attachment_of(attached("llama", **options)).pool is not first.pool


@pytest.mark.parametrize("name", ["lfm2", "mamba2"])
def test_a_new_prompt_cache_finds_on_disk_what_the_same_weights_stored(attached, tmp_path, name):
    options, prompt = {"max_bytes": "1MB", "disk": tmp_path, "target": "ops"}, text(300)
    first = attached(name, **options)
    PromptCache().insert_cache("m", prompt, fed(first, prompt))
    detach(first)
    attached(name, seed=1, **options)
    assert PromptCache().fetch_nearest_cache("m", [*prompt, 1])[0] is None
    model = attached(name, **options)
    caches, rest = PromptCache().fetch_nearest_cache("m", [*prompt, 1])
    assert rest == [1]
    assert_continues(model, caches, prompt)


class Machine(RuleBasedStateMachine):
    """Sequences on a tight pool, as (caches, tokens, the lowest offset that trim must reach)."""

    models = {}  # noqa: RUF012

    @initialize()
    def start(self):
        name = self.name
        if name not in self.models:
            model = self.models[name] = small(name, num_hidden_layers=1 + (name == "lfm2"))
            attach(model, max_bytes="64KB", rollback=4, target="ops")
        self.model = self.models[name]
        self.attachment = attachment_of(self.model)
        self.live, self.seen = [], [text(30)]
        self.open(0, 30)

    def pick(self, n):
        return self.live[n % len(self.live)]

    def feed(self, sequence, tokens):
        caches, held, floor = sequence
        try:
            assert_continues(self.model, caches, held, tokens)
        except CacheOverflowError:
            return
        sequence[1:] = held + tokens, max(floor, len(held + tokens) - 4)

    @precondition(lambda self: len(self.live) < 4)
    @rule(n=st.integers(0, 9), length=st.integers(1, 60))
    def open(self, n, length):
        prompt = self.seen[n % len(self.seen)][:length] + text(1 + n, n)
        caches, n_reused = opened(self.attachment, prompt)
        self.live.append([caches, prompt[:n_reused], n_reused])
        self.feed(self.live[-1], prompt[n_reused:])

    @rule(n=st.integers(0, 3), n_tokens=st.sampled_from([1, 1, 3, 20]))
    def step(self, n, n_tokens):
        self.feed(self.pick(n), text(n_tokens, n))

    @rule(n=st.integers(0, 3), back=st.integers(0, 8))
    def trim(self, n, back):
        caches, held, floor = sequence = self.pick(n)
        kept = max(len(held) - back, 0)
        try:
            trim_prompt_cache(caches, back)
        except RollbackError:
            assert kept < floor
        else:
            sequence[1:] = held[:kept], min(floor, kept)
        self.feed(sequence, [back])

    @precondition(lambda self: len(self.live) < 4)
    @rule(n=st.integers(0, 3))
    def fork(self, n):
        self.live.append(copy.deepcopy(self.pick(n)))

    @rule(lengths=st.lists(st.sampled_from([0, 1, 2, 11]), min_size=4, max_size=4))
    def step_together(self, lengths):
        lengths, batch = lengths[: len(self.live)], merged([caches for caches, *_ in self.live])
        for cache in batch:
            cache.prepare(lengths=lengths)
        try:
            self.model(mx.array([text(max(*lengths, 1))] * len(lengths)), cache=batch)
        except CacheOverflowError:
            return
        for cache in batch:
            cache.finalize()
        for row, (sequence, n) in enumerate(zip(self.live, lengths, strict=True)):
            held = sequence[1] + text(n)
            sequence[:] = [c.extract(row) for c in batch], held, max(sequence[2], len(held) - 4)

    @rule(n=st.integers(0, 3), drop=st.booleans())
    def release(self, n, drop):
        caches, held, _ = self.pick(n)
        assert self.attachment.release_list(caches, held)
        self.seen.append(held)
        if drop and len(self.live) > 1:
            del self.live[n % len(self.live)]

    def teardown(self):
        for sequence in getattr(self, "live", ()):
            self.feed(sequence, [1])
        self.live = sequence = None
        if hasattr(self, "attachment"):
            assert_counts_agree(self.attachment.pool)


def test_steps_trims_forks_batches_releases_and_evictions_match_an_uncached_pass():
    try:
        for Machine.name in "lfm2", "mamba2", "falcon_h1":
            run_state_machine_as_test(
                Machine, settings=settings(max_examples=9, stateful_step_count=25)
            )
        pools = [attachment_of(model).pool for model in Machine.models.values()]
        assert len(pools) == 3
        assert sum(pool.stats()["evictions"] > 0 for pool in pools) >= 2
        for pool in pools:
            assert pool.stats()["hits"]
            assert_no_page_is_lost(pool)
    finally:
        while Machine.models:
            detach(Machine.models.popitem()[1])
