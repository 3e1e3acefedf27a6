"""Recurrent state that can be trimmed, forked, batched and saved."""

import copy
import gc
from collections import Counter
from pathlib import Path

import mlx.core as mx
import pytest
from architectures import distance
from lm_support import PROMPT, assert_continues, fed, greedy, last_logits, merged, small, text
from mlx_lm.generate import speculative_generate_step
from mlx_lm.models import cache as stock
from mlx_lm.models import lfm2, qwen3_5, qwen3_next
from mlx_lm.models.cache import can_trim_prompt_cache, make_prompt_cache, trim_prompt_cache
from support import active_memory

from kvcache import CacheOverflowError, RollbackError, Step
from kvcache.lm import PromptCache, attach, detach
from kvcache.lm.hooks import attachment_of
from kvcache.lm.layers import model_caches_in
from kvcache.model.capture import CapturedModel

_FOLDER = Path(stock.__file__).parent
RECURRENT = sorted(p.stem for p in _FOLDER.glob("*.py") if "ArraysCache(size" in p.read_text())
PADDED = {"qwen3_5", "qwen3_next", "kimi_linear", "lfm2", "granitemoehybrid"}


@pytest.mark.parametrize("name", RECURRENT)
def test_every_recurrent_architecture_trims_and_resumes_from_inside_a_padded_chunk(build, name):
    model, tokens = build(name), PROMPT[:19]
    wanted = model(mx.array([tokens]), cache=make_prompt_cache(model))[0]
    report, stored = attach(model, max_bytes="2MB", target="ops"), PromptCache()
    assert report.n_recurrent and not report.state_reason and "ArraysCache" not in report.kept

    batch = merged([make_prompt_cache(model) for _ in range(2)])
    for cache in batch:
        cache.prepare(lengths=[18, 2], right_padding=[0, 16])
    got = model(mx.array([tokens[:18], tokens[:2] + [0] * 16]), cache=batch)
    for cache in batch:
        cache.finalize()
    assert distance(got[0], wanted[:18]) < 1e-4
    assert distance(model(mx.array([[9], tokens[2:3]]), cache=batch)[1, 0], wanted[2]) < 1e-4

    caches = [cache.extract(0) for cache in batch]
    assert trim_prompt_cache(caches, 3) == 3
    stored.insert_cache("m", tokens[:16], caches)
    assert distance(last_logits(model, tokens[16:], caches), wanted[-1]) < 1e-4
    caches, rest = stored.fetch_nearest_cache("m", tokens[:14])
    assert rest == tokens[11:14] and distance(last_logits(model, rest, caches), wanted[13]) < 1e-4


def test_the_probe_accepts_a_model_in_16_bits(build):
    model = build("qwen3_5")
    model.set_dtype(mx.bfloat16)
    assert attach(model, target="ops").state_reason == ""


@pytest.mark.parametrize("calls", [[1] * 23, [3, 1, 1, 4, 2, 2, 2, 1, 5], [2, 300], [300, 1, 1]])
def test_a_trim_is_exact_up_to_rollback_across_calls(attached, calls):
    model, tokens, done = attached(rollback=5, target="ops"), text(sum(calls)), 0
    caches = make_prompt_cache(model)
    for n in calls:
        model(mx.array([tokens[done : (done := done + n)]]), cache=caches)
        for back in {1, min(done, 5)}:
            fork = copy.deepcopy(caches)
            trim_prompt_cache(fork, back - 1)
            trim_prompt_cache(fork, 1)
            assert_continues(model, fork, tokens[: done - back])
    with pytest.raises(RollbackError, match=rf"cannot go back {done - 1} .*higher `rollback`"):
        trim_prompt_cache(caches, done - 1)
    assert_continues(model, copy.deepcopy(caches), tokens)
    assert trim_prompt_cache(caches, 999) == done
    assert_continues(model, caches, [])


def test_a_trim_that_a_ring_refuses_leaves_the_state_alone(build):
    model = build("recurrent_gemma", rollback=2, target="ops")
    caches = fed(model, PROMPT)
    with pytest.raises(RollbackError, match="window"):
        trim_prompt_cache(caches, 40)
    assert greedy(model, [1], 3, prompt_cache=caches) == greedy(model, [*PROMPT, 1], 3)


def test_a_batch_trims_every_row_after_rows_have_joined_and_left(attached):
    model, rows = attached(target="ops"), [text(n, n) for n in (9, 4, 12)]
    batch, late = merged([fed(model, row) for row in rows[:2]]), merged([fed(model, rows[2])])
    model(mx.array([[1], [2]]), cache=batch)
    for own, other in zip(batch, late, strict=True):
        own.extend(other)
    model(mx.array([[3], [4], [5]]), cache=batch)
    for cache in batch:
        cache.filter([2, 0])
    trim_prompt_cache(batch, 3)
    for row, held in enumerate([rows[2][:-2], rows[0][:-1]]):
        assert_continues(model, [cache.extract(row) for cache in batch], held)


def replays_of(batch, counts):
    """Trim, and give the rows and tokens of each replay."""
    (cache,), shapes = model_caches_in(batch), []
    replay = cache._replay()

    def counted(given, *more):
        shapes.append(next(iter(given[0].values())).shape[:2])
        return replay(given, *more)

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(type(cache), "_replay", lambda _: counted)
        cache.trim(counts)
    return shapes


@pytest.mark.parametrize(
    ("counts", "replays"), [([0, 1, 0], [(1, 3)]), ([2, 0, 1], [(3, 4)]), ([4, 1, 3], [(2, 4)])]
)
def test_one_replay_serves_the_rows_that_go_back(attached, counts, replays):
    model, rows = attached(target="ops"), [text(n, n) for n in (9, 4, 12)]
    batch, fed_last = merged([fed(model, row) for row in rows]), [1, 2, 3, 4]
    model(mx.array([fed_last] * 3), cache=batch)
    assert replays_of(batch, counts) == replays
    trim_prompt_cache(batch, 1)
    for row, n in enumerate(counts):
        held = (rows[row] + fed_last)[: -1 - n]
        assert_continues(model, [own.extract(row) for own in batch], held)


@pytest.mark.parametrize("name", RECURRENT)
def test_every_recurrent_architecture_takes_back_another_count_in_each_row(build, name):
    model, tokens, kept = build(name), PROMPT[:19], [11, 6, 18]
    wanted = model(mx.array([tokens]), cache=make_prompt_cache(model))[0]
    attach(model, target="ops")
    for start in 0, 5:
        batch = merged(
            [fed(model, tokens[:start]) if start else make_prompt_cache(model) for _ in kept]
        )
        model(mx.array([tokens[start:]] * 3), cache=batch)
        assert len(replays_of(batch, [19 - n for n in kept])) == 1 or name not in PADDED
        got = model(mx.array([[tokens[n]] for n in kept]), cache=batch)[:, 0]
        assert distance(got, wanted[mx.array(kept)]) < 1e-4


class Fading(lfm2.ShortConv):
    """Padding changes its state, by less than rounding could."""

    def __call__(self, x, mask=None, cache=None):
        out = super().__call__(x, mask, cache)
        cache[0] *= 1 if mask is None else 0.9999
        return out


def test_rows_are_replayed_apart_where_padding_changes_a_state():
    model = small("lfm2")
    object.__setattr__(model.layers[0].conv, "__class__", Fading)
    assert attach(model, target="ops").n_recurrent == 1
    batch = merged([fed(model, PROMPT[:4]) for _ in range(2)])
    model(mx.array([PROMPT[4:8]] * 2), cache=batch)
    assert replays_of(batch, [1, 2]) == [(1, 3), (1, 2)]
    detach(model)


class Reading(lfm2.ShortConv):
    def __call__(self, x, mask=None, cache=None):
        assert mask is None or mask.any().item()
        return super().__call__(x, mask, cache)


def test_a_padded_replay_that_cannot_be_traced_runs_plainly():
    model = small("lfm2")
    object.__setattr__(model.layers[0].conv, "__class__", Reading)
    attach(model, target="ops")
    (cache,) = model_caches_in(fed(model, PROMPT[:4]))
    captured = CapturedModel(None, cache.runner.setup.recurrence.modules)
    span = cache.state.histories[0][0]
    (got,) = captured.replay(span.fed[0].arguments, span.arrays, mx.array([3]))
    assert distance(got, fed(model, PROMPT[:3])[0].cache[0]) < 1e-5
    detach(model)


def test_a_replay_runs_no_attention_and_no_mlp(build, monkeypatch):
    model, calls = build("qwen3_5", target="ops"), Counter()
    caches = fed(model, PROMPT[:9])
    for owner, name in (
        (Step, "attend"),
        (qwen3_next.Qwen3NextMLP, "__call__"),
        (qwen3_5.GatedDeltaNet, "__call__"),
    ):
        own = getattr(owner, name)

        def counted(*args, own=own, owner=owner, **kwargs):
            calls[owner] += 1
            return own(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)
    trim_prompt_cache(caches, 2)
    assert calls == {qwen3_5.GatedDeltaNet: 2}
    model(mx.array([[1]]), cache=caches)
    assert len(calls) == 3


@pytest.mark.parametrize(("rollback", "copies"), [(0, 1), (8, 4)])
def test_rollback_costs_at_most_three_more_copies_of_the_state(attached, rollback, copies):
    wide = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = attached("qwen3_5", changes=wide, rollback=rollback, reserve=64, target="ops")
    caches = fed(model, [1])
    mx.eval([cache.state for cache in caches])
    one, most = caches[0][1].nbytes, 0
    start = active_memory() - one
    for n in [1] * 18 + [3, 3, -2, 3, -1] + [2] * 6 + [1] * 3:
        if n > 0:
            mx.eval(model(mx.array([[7] * n]), cache=caches))
        elif rollback:
            trim_prompt_cache(caches, -n)
        mx.eval([cache.state for cache in caches])
        mx.synchronize()
        most = max(most, mx.get_active_memory() - start)
    assert copies - 1 < most / one < copies + 0.5
    assert caches[0].nbytes / one < copies + 0.5


def test_a_row_that_leaves_a_batch_keeps_only_its_own_state(attached):
    wide = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = attached("qwen3_5", changes=wide, rollback=2, reserve=16, target="ops")
    start, batch = active_memory(), merged([make_prompt_cache(model) for _ in range(8)])
    for token in range(5):
        mx.eval(model(mx.arange(token, token + 8)[:, None], cache=batch))
    caches, batch = [cache.extract(3) for cache in batch], None
    mx.eval([cache.state for cache in caches])
    assert active_memory() - start < 4 * caches[0][1].nbytes
    trim_prompt_cache(caches, 2)
    assert_continues(model, caches, [3, 4, 5])


def test_stats_report_the_state_of_running_sequences():
    model = small("lfm2")
    pool, own = attach(model, max_bytes="1MB", rollback=0, target="ops").pool, small("lfm2")
    one, rows = fed(own, [1, 2])[0].nbytes, [fed(model, [1, 2, n]) for n in range(3)]
    assert pool.stats()["state_bytes"] == 3 * one
    rows = merged(rows[:2])
    assert pool.stats()["state_bytes"] == 2 * one
    gc.disable()
    try:
        del rows
        assert pool.stats()["state_bytes"] == pool.stats()["live_bytes"] == 0
    finally:
        gc.enable()
        detach(model)


def speculate(model, draft, prompt, n, caches=None):
    steps = speculative_generate_step(
        mx.array(prompt), model, draft, num_draft_tokens=3, max_tokens=n, prompt_cache=caches
    )
    return [token for token, *_ in steps]


@pytest.mark.parametrize("name", ["qwen3_5", "mamba2", "nemotron_h", "gemma4_text"])
def test_speculation_with_a_prompt_cache_gives_greedy_tokens(build, attached, name):
    """The last two have fewer caches than layers."""
    model, draft = build(name), attached(seed=1, target="ops")
    wanted = greedy(model, PROMPT[:9], 10)
    attach(model, target="ops")
    caches = make_prompt_cache(model) + make_prompt_cache(draft)
    assert speculate(model, draft, PROMPT[:9], 10, caches) == wanted
    assert all(hasattr(layer, "parameters") for layer in model.layers)


def test_a_hybrid_that_drafts_for_itself_has_every_token_accepted(target, attached):
    model = attached(max_bytes="1MB")
    steps = [*speculative_generate_step(mx.array(PROMPT[:9]), model, model, max_tokens=9)]
    assert [token for token, *_ in steps] == greedy(small("lfm2"), PROMPT[:9], 9)
    assert [drafted for *_, drafted in steps] == [True, True, False] * 3


@pytest.mark.parametrize("options", [{}, {"max_bytes": "1MB"}])
def test_a_draft_may_pass_its_own_context_length(attached, options):
    model = attached(target="ops")
    draft = attached("llama", 1, {"max_position_embeddings": 24}, target="ops", **options)
    assert speculate(model, draft, PROMPT[:20], 9) == greedy(model, PROMPT[:20], 9)
    with pytest.raises(CacheOverflowError, match="of 24 tokens"):
        greedy(draft, PROMPT[:20], 9)


def test_a_step_that_does_not_fit_leaves_the_state_as_it_was(attached):
    for name in ("lfm2", "mamba2"):
        model = attached(name, capacity=12, target="ops")
        caches = fed(model, PROMPT[:9])
        with pytest.raises(CacheOverflowError):
            model(mx.array([PROMPT[:4]]), cache=caches)
        assert_continues(model, caches, PROMPT[:9])


def test_a_purely_recurrent_model_takes_no_room_for_options_about_keys(attached):
    model = attached("mamba2", reserve=None, keep=4)
    assert fed(model, [1, 2])[0].model_cache.kv.nbytes < 2**15
    for options in ({"window": 8}, {"key_bits": 8}):
        with pytest.raises(ValueError, match="cannot be honoured"):
            attach(model, **options)


class Counting(lfm2.ShortConv):
    """Its result depends on how its tokens are cut into calls."""

    def __call__(self, x, mask=None, cache=None):
        return super().__call__(x, mask, cache) * x.shape[1]


class Overwriting(lfm2.Lfm2DecoderLayer):
    """Changes the module's argument after the call."""

    def __call__(self, x, mask=None, cache=None):
        normed = self.operator_norm(x)
        x = x + self.conv(normed, mask=mask, cache=cache)
        normed *= 2
        return x


class Listening(lfm2.ShortConv):
    def __call__(self, x, mask=None, cache=None):
        return super().__call__(x * self.gain, mask, cache)


class Whispering(lfm2.Lfm2DecoderLayer):
    """Gives the module an input that is not among its arguments."""

    def __call__(self, x, mask=None, cache=None):
        self.conv.gain = float(x.sum())
        return super().__call__(x, mask, cache)


def test_a_replay_takes_an_argument_as_it_was_at_the_call():
    model = small("lfm2")
    object.__setattr__(model.layers[0], "__class__", Overwriting)
    wanted = fed(model, PROMPT[:7])[0].cache[0]
    assert attach(model, target="ops").n_recurrent == 1
    caches = fed(model, PROMPT[:9])
    trim_prompt_cache(caches, 2)
    assert distance(caches[0].cache[0], wanted) < 1e-5
    detach(model)


@pytest.mark.parametrize(("odd", "reason"), [(Counting, "two halves"), (Listening, "a replay")])
def test_a_model_that_disagrees_keeps_its_own_state_and_the_report_says_why(odd, reason):
    model = small("lfm2")
    layer = model.layers[0]
    object.__setattr__(layer.conv, "__class__", odd)
    if odd is Listening:
        object.__setattr__(layer, "__class__", Whispering)
    wanted, report = greedy(model, PROMPT[:9], 3), attach(model, max_bytes="1MB", target="ops")
    assert (report.n_recurrent, report.kept) == (0, ("ArraysCache",)) and reason in str(report)
    caches, stored = fed(model, PROMPT[:8]), PromptCache()
    assert type(caches[0]) is stock.ArraysCache and not can_trim_prompt_cache(caches)
    stored.insert_cache("m", PROMPT[:8], caches)
    assert stored.fetch_nearest_cache("m", PROMPT[:7]) == (None, PROMPT[:7])
    assert stored.fetch_nearest_cache("m", PROMPT[:9])[1] == PROMPT[8:9]
    assert greedy(model, PROMPT[:9], 3) == wanted
    detach(model)
    assert type(layer.conv) is odd


def test_the_stock_lru_cache_still_reuses_whole_entries_of_a_hybrid(attached):
    model, stored = attached(target="ops"), stock.LRUPromptCache()
    for n in (10, 50):
        stored.insert_cache("m", PROMPT[:n], fed(model, PROMPT[:n]))
    caches, rest = stored.fetch_nearest_cache("m", PROMPT[:20])
    assert_continues(model, caches, PROMPT[:10], rest)


def test_a_program_may_still_save_and_restore_the_state_by_hand(attached):
    model = attached(target="ops")
    caches = fed(model, PROMPT[:9])
    saved = copy.deepcopy(caches[0].cache)
    for restore in (
        lambda: setattr(caches[0], "cache", saved),
        lambda: caches[0].cache.__setitem__(0, saved[0]),
        lambda: setattr(caches[0], "state", (saved, None, None)),
    ):
        model(mx.array([PROMPT[:30]]), cache=caches)
        restore()
        assert not can_trim_prompt_cache(caches) and caches[1].trim(30) == 30
        assert_continues(model, copy.deepcopy(caches), PROMPT[:9])


def test_a_hybrids_caches_go_on_after_detach_and_in_a_copy_of_the_model():
    model = small("lfm2")
    attach(model, target="ops")
    caches, other = fed(model, PROMPT[:9]), copy.deepcopy(model)
    attachment = attachment_of(model)  # A traceback or a frame may keep it alive.
    detach(model)
    assert not attachment.attached and type(model.layers[0].conv) is lfm2.ShortConv
    with pytest.raises(RollbackError, match="detached"):
        trim_prompt_cache(caches, 2)
    assert_continues(model, copy.deepcopy(caches), PROMPT[:9])
    other(mx.array([[1]]), cache=caches)
    trim_prompt_cache(caches, 3)
    assert_continues(other, caches, PROMPT[:7])
    detach(other)


@pytest.mark.parametrize("name", ["lfm2", "falcon_h1", "mamba2"])
def test_a_saved_cache_has_its_state_and_can_be_batched_and_trimmed(attached, tmp_path, name):
    model, path = attached(name, max_bytes="1MB", target="ops"), str(tmp_path / "p.safetensors")
    stock.save_prompt_cache(path, fed(model, PROMPT[:9]))
    loaded = stock.load_prompt_cache(path)
    assert can_trim_prompt_cache(loaded)
    batch = merged([loaded, fed(model, PROMPT[:4])])
    model(mx.array([[1, 2], [3, 4]]), cache=batch)
    trim_prompt_cache(batch, 1)
    assert_continues(model, [cache.extract(0) for cache in batch], [*PROMPT[:9], 1])


def released_file(model, tokens, path):
    """As the first release wrote it: stock ArraysCaches, and no account of the group."""
    own, (_, layer) = small("lfm2"), fed(model, tokens)
    keys = layer.model_cache.kv.to_arrays()
    state = {"index": 0, "description": keys.pop("description"), "tensors": keys, "batched": False}
    stock.save_prompt_cache(
        path, [fed(own, tokens)[0], type("KVCacheLayer", (), {"state": state})()]
    )
    return stock.load_prompt_cache(path)


@pytest.mark.parametrize("joining", ["merge", "extend"])
@pytest.mark.parametrize("place", [0, 1])
def test_a_file_of_the_first_release_loads_and_joins_a_batch(attached, tmp_path, joining, place):
    model = attached(max_bytes="1MB", target="ops")
    rows = [fed(model, PROMPT[:4])]
    rows.insert(place, released_file(model, PROMPT[:9], str(tmp_path / "old.safetensors")))
    batch = merged(rows if joining == "merge" else rows[:1])
    for own, other in zip(batch, merged(rows[1:]), strict=True) if joining == "extend" else ():
        own.extend(other)
    model(mx.array([[1, 2], [1, 2]]), cache=batch)
    assert trim_prompt_cache(batch, 1) == 1
    for row, n in ((place, 9), (1 - place, 4)):
        assert_continues(model, [cache.extract(row) for cache in batch], [*PROMPT[:n], 1])
