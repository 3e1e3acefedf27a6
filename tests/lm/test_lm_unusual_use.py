"""Inner modules, moved layers, draft lists and attaching again: right, a miss, or a refusal."""

import gc

import mlx.core as mx
import numpy as np
import pytest
from lm_support import PROMPT, assert_continues, fed, last_logits, merged, small
from mlx.utils import tree_flatten
from mlx_lm.models import cache as stock
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache

from kvcache import RollbackError
from kvcache.lm import PromptCache, attach, detach
from kvcache.lm.hooks import attachment_of

HELD, ASKED = PROMPT[:20], PROMPT[:22]


@pytest.fixture(autouse=True)
def on_ops(monkeypatch):
    monkeypatch.setenv("KVCACHE_TARGET", "ops")


def retrain(model, seed=1):
    model.load_weights(tree_flatten(small(model.model_type, seed=seed).parameters()))


def reused(stored):
    return len(ASKED) - len(stored.fetch_nearest_cache("m", ASKED)[1])


@pytest.mark.parametrize("batched", [False, True])
def test_a_models_own_caches_are_not_reused_under_other_weights(attached, batched):
    model, stored = attached("plamo3"), PromptCache()
    caches, late = fed(model, HELD), fed(model, HELD)
    stored.insert_cache("m", HELD, [c.extract(0) for c in merged([caches])] if batched else caches)
    assert reused(stored) == len(HELD)
    fetched, rest = stored.fetch_nearest_cache("m", ASKED)
    retrain(model)
    last_logits(model, rest, fetched)
    stored.insert_cache("m", HELD, late)
    stored.insert_cache("m", ASKED, fetched)
    assert reused(stored) == 0


def test_rows_that_an_inner_module_made_under_other_weights_are_not_stored(attached):
    model, stored = attached("llama", max_bytes="1MB"), PromptCache()
    caches = make_prompt_cache(model)
    retrain(model)
    mx.eval(model.model(mx.array([HELD]), cache=caches))
    retrain(model, seed=0)
    stored.insert_cache("m", HELD, caches)
    assert reused(stored) == 0


def test_emptying_after_a_write_in_place_keeps_the_disk_right(attached, tmp_path):
    model, stored = attached("llama", max_bytes="1MB", disk=tmp_path), PromptCache()
    model.layers[0].self_attn.v_proj.weight += 1
    stored.trim_to(n_sequences=0)
    stored.insert_cache("m", HELD, fed(model, HELD))
    assert reused(stored) == len(HELD)
    detach(model)
    attached("llama", max_bytes="1MB", disk=tmp_path)
    assert reused(PromptCache()) == 0


def test_a_new_prompt_cache_can_empty_the_disk_of_a_key_that_it_has_used(attached, tmp_path):
    model = attached("llama", max_bytes="1MB", disk=tmp_path)
    PromptCache().insert_cache("m", HELD, fed(model, HELD))
    attachment_of(model).pool.flush()
    stored = PromptCache()
    stored.trim_to(n_sequences=0)
    assert reused(stored) == len(HELD)
    stored.trim_to(n_sequences=0)
    assert not list(tmp_path.rglob("*.safetensors")) and reused(stored) == 0


@pytest.mark.parametrize("made_before", [False, True])
def test_recurrent_layers_that_change_places(attached, made_before):
    model, plain = attached("mamba2"), small("mamba2")
    early = make_prompt_cache(model)
    for each in (model, plain):
        each.layers.reverse()
    caches = early if made_before else make_prompt_cache(model)
    last_logits(model, HELD, caches)
    trim_prompt_cache(caches, 2)
    assert mx.allclose(
        last_logits(model, [5], caches), last_logits(plain, [*HELD[:-2], 5]), atol=1e-4
    )


def test_state_that_an_inner_module_wrote_can_be_emptied_but_not_trimmed(attached):
    model = attached()
    caches = make_prompt_cache(model)
    mx.eval(model.model(mx.array([HELD]), cache=caches))
    with pytest.raises(RollbackError, match="written outside"):
        caches[0].trim(3)
    for cache in caches:
        cache.trim(len(HELD))
    assert_continues(model, caches, [])


def test_a_count_is_checked_before_a_hybrid_changes(attached):
    model = attached()
    caches = fed(model, HELD)
    with pytest.raises(ValueError, match="at least 0, not -2"):
        trim_prompt_cache(caches, -2)
    assert trim_prompt_cache(caches, np.int64(2)) == 2
    assert_continues(model, caches, HELD[:-2])


def test_a_replay_does_not_see_later_writes_to_the_callers_tokens(build):
    model = build("longcat_flash_ngram", attached=True)
    caches, buffer = make_prompt_cache(model), mx.zeros((1, 1), mx.int32)
    for token in HELD[:8]:
        buffer[0, 0] = token
        mx.eval(model(buffer, cache=caches))
    trim_prompt_cache(caches, 3)
    assert_continues(model, caches, HELD[:5])


def test_a_stored_entry_does_not_follow_the_callers_cache(attached):
    model, stored = attached(), PromptCache()
    caches = fed(model, HELD)
    stored.insert_cache("m", HELD, caches)
    trim_prompt_cache(caches, 5)
    last_logits(model, [0] * 5, caches)
    assert_continues(model, stored.fetch_nearest_cache("m", ASKED)[0], HELD)


@pytest.mark.parametrize("draft_is_attached", [False, True])
def test_an_entry_with_a_draft_is_whole_and_pins_no_page(attached, draft_is_attached):
    model, stored = attached(max_bytes="1MB"), PromptCache()
    draft, pool = (attached if draft_is_attached else small)("llama"), attachment_of(model).pool
    stored.insert_cache("m", HELD, fed(model, HELD) + fed(draft, HELD))
    gc.collect()
    assert pool.stats()["live_bytes"] == 0
    caches, rest = stored.fetch_nearest_cache("m", ASKED)
    assert rest == ASKED[20:] and pool.stats()["live_bytes"] > 0
    assert_continues(model, caches[:2], HELD)
    assert_continues(draft, caches[2:], HELD)


def test_a_pool_that_is_attached_again_keeps_each_prompt_caches_prompts(attached):
    model, owner, other = attached("llama", max_bytes="1MB"), PromptCache(), PromptCache()
    owner.insert_cache("m", HELD, fed(model, HELD))
    pool = attachment_of(model).pool
    attach(model, max_bytes="2MB", pool=pool)
    other.insert_cache("m", [1, 1], fed(model, [1, 1]))
    assert (reused(owner), reused(other)) == (len(HELD), 0)
    detach(model)
    gc.collect()
    owner.trim_to(n_sequences=0)
    attach(model, max_bytes="2MB", pool=pool)
    assert reused(owner) == 0


def test_a_loaded_cache_follows_the_target_and_capacity_of_attach(attached, kernels, tmp_path):
    path = str(tmp_path / "p.safetensors")
    stock.save_prompt_cache(path, fed(attached("llama", capacity=20, target="ops"), HELD))
    caches = stock.load_prompt_cache(path)
    assert caches[0].model_cache.kv.target == kernels
    assert_continues(attached("llama", capacity=99, target="ops"), caches, HELD)
    assert caches[0].model_cache.kv.target == "ops"
