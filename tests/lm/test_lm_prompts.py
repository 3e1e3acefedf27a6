"""Prompts under mlx-lm: when they are waited for, and reusing, saving and loading them."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
import tiny_models
from lm_support import PROMPT, fed, greedy
from mlx_lm.models import cache as stock
from mlx_lm.models.cache import make_prompt_cache

from kvcache import KVCache
from kvcache.lm import PromptCache, attach, detach


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"max_bytes": "1MB"}])
def test_prompt_reuse_never_misaligns(target, build, options):
    model, plain, stored = build(attached=True, **options), build(), PromptCache()
    stored.insert_cache("m", PROMPT[:20], fed(model, PROMPT[:20]))
    stored.insert_cache("m", PROMPT, fed(model, PROMPT))
    far_back = 30 if options else 20  # A ring cannot go from 60 to 30, but a pool kept those rows.
    for prompt, n_reused in (
        ([*PROMPT, 1], 60),
        (PROMPT, 59),
        ([*PROMPT[:58], 1, 2], 58),
        ([*PROMPT[:30], 1], far_back),
    ):
        caches, rest = stored.fetch_nearest_cache("m", prompt)
        assert rest == prompt[n_reused:] and {c.offset for c in caches} == {n_reused}
        assert greedy(model, rest, 4, prompt_cache=caches) == greedy(plain, prompt, 4)
    assert stored.fetch_nearest_cache("another model", PROMPT) == (None, PROMPT)


def test_without_rollback_or_a_pool_a_hybrid_reuses_only_whole_entries(build):
    model, stored = build("lfm2", rollback=0), PromptCache()
    for n in (10, 20):
        stored.insert_cache("m", PROMPT[:n], fed(model, PROMPT[:n]))
    assert [len(stored.fetch_nearest_cache("m", PROMPT[:n])[1]) for n in (10, 15, 20, 23)] == [
        10,
        5,
        10,
        3,
    ]


def test_the_stock_lru_cache_misses_rather_than_misaligns(build):
    stored = stock.LRUPromptCache()
    stored.insert_cache("m", PROMPT, fed(build(attached=True), PROMPT))
    assert {c.offset for c in stored.fetch_nearest_cache("m", [*PROMPT[:55], 1])[0]} == {55}
    assert stored.fetch_nearest_cache("m", [*PROMPT[:30], 1]) == (None, [*PROMPT[:30], 1])


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["gemma3_text", "falcon_h1", "gemma2"])
def test_save_and_load_prompt_cache(target, build, tmp_path, name):
    model, path = build(name, attached=True), str(tmp_path / "prompt.safetensors")
    stock.save_prompt_cache(path, fed(model, PROMPT[:40]), {"note": "x"})
    caches, metadata = stock.load_prompt_cache(path, return_metadata=True)
    assert metadata == {"note": "x"}
    assert greedy(model, PROMPT[40:], prompt_cache=caches) == greedy(build(name), PROMPT)
    if name != "falcon_h1":
        assert KVCache.load(path).offsets == [40]


@pytest.mark.parametrize("options", [{}, {"max_bytes": "4MB"}], ids=["contiguous", "paged"])
def test_a_short_fused_prompt_can_be_saved_by_another_thread(
    kernels, long_calls_fused, build, tmp_path, options
):
    model, path = build(attached=True, **options), str(tmp_path / "prompt.safetensors")
    wanted = greedy(build(), PROMPT)
    assert greedy(model, PROMPT, prefill_step_size=12) == wanted
    caches = make_prompt_cache(model)
    model(mx.array([PROMPT[:12]]), cache=caches)
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(stock.save_prompt_cache, path, caches).result()
    assert greedy(model, PROMPT[12:], prompt_cache=stock.load_prompt_cache(path)) == wanted


def test_a_cache_from_another_model_is_refused(build):
    caches = fed(build("llama", attached=True), PROMPT[:5])
    for changes, message in (
        ({"num_hidden_layers": 6}, "4 layers against the model's 6"),
        ({"head_dim": 32}, "head_dim 16"),
    ):
        other = tiny_models.build("llama", **changes)
        attach(other)
        with pytest.raises(ValueError, match=f"another shape: {message}"):
            other(mx.array([[1]]), cache=caches)
        detach(other)


def test_a_cache_with_another_models_windows_is_refused(build):
    caches = fed(build("mistral_sliding", attached=True), PROMPT[:5])
    with pytest.raises(ValueError, match="window 8 against the model's None in layer 0"):
        build("llama", attached=True)(mx.array([[1]]), cache=caches)
