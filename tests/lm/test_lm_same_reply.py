"""Through PromptCache, a repeated prompt gives the same bits, and nothing wrong is reused."""

import mlx.core as mx
import pytest
from lm_support import fed, last_logits, rounding_by_shape, small, text
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

from kvcache.lm import PromptCache, attach, detach


def ask(model, stored, prompt, n_tokens=3, **options):
    """The tokens reused, and the reply's log-probabilities."""
    caches, rest = stored.fetch_nearest_cache("m", prompt)
    caches = caches or make_prompt_cache(model)
    steps = [
        *generate_step(mx.array(rest), model, prompt_cache=caches, max_tokens=n_tokens, **options)
    ]
    stored.insert_cache("m", prompt + [token for token, _ in steps], caches)
    return len(prompt) - len(rest), mx.stack([logprobs for _, logprobs in steps])


@pytest.mark.sweep
@pytest.mark.parametrize("place", ["copies", "pool", "disk"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "deepseek_v3", "lfm2", "mamba2"])
def test_a_repeated_prompt_gives_the_same_bits(name, place, tmp_path):
    options = {"max_bytes": "2MB"} if place != "copies" else {}
    options |= {"disk": tmp_path} if place == "disk" else {}
    model, stored = rounding_by_shape(small(name)), PromptCache()
    attach(model, **options)
    # Chunks that end before, on and after the last checkpoint, and a longer turn on a shorter one.
    for seed, n_tokens in [(0, 42), (1, 45), (2, 48), (3, 60), (3, 90), (3, 95)]:
        prompt = [seed, *text(n_tokens - 1, seed)]
        _, first = ask(model, stored, prompt, prefill_step_size=40)
        if place == "disk":
            attach(model, **options)
            stored = PromptCache()
        n_reused, second = ask(model, stored, prompt, prefill_step_size=40)
        assert n_reused >= n_tokens - 16 and mx.array_equal(first, second), n_tokens
    detach(model)


@pytest.mark.parametrize("options", [{}, {"max_bytes": "2MB"}])
def test_rows_under_dynamic_rope_are_reused_only_within_the_trained_length(attached, options):
    changes = {"max_position_embeddings": 128, "rope_scaling": {"type": "dynamic", "factor": 4.0}}
    model, stored = attached("llama", changes=changes, capacity=512, **options), PromptCache()
    prompt = text(400)
    for n_tokens, wanted in (400, 0), (100, 0), (110, 100), (300, 0), (120, 110):
        n_reused, got = ask(model, stored, prompt[:n_tokens], 1)
        fresh = ask(small("llama", **changes), PromptCache(), prompt[:n_tokens], 1)[1]
        assert n_reused == wanted and mx.allclose(got, fresh, atol=1e-4)
    assert "past 128 tokens" in str(attach(model))
    assert "RoPE" not in str(attach(attached("gpt_oss")))


@pytest.mark.parametrize("options", [{}, {"max_bytes": "2MB"}])
def test_a_prompt_that_overflows_spoils_no_later_one(attached, options):
    model, stored = attached("llama", dtype=mx.float16, **options), PromptCache()
    model.model.embed_tokens.weight[95] = mx.inf
    clean = text(30)
    assert mx.isnan(ask(model, stored, [*clean, 95, 1])[1]).all()
    assert mx.isfinite(ask(model, stored, [*clean, 2, 3])[1]).all()


def test_limits_on_memory_and_other_caches_leave_the_disk_alone(attached, tmp_path):
    model, prompt = attached("llama", max_bytes="2MB", disk=tmp_path), text(40)
    stored, unrelated = PromptCache(), PromptCache()
    stored.insert_cache("m", prompt, fed(model, prompt))
    unrelated.insert_cache("other", prompt, fed(model, prompt))
    pool = attach(model, max_bytes="2MB", disk=tmp_path).pool
    assert unrelated.fetch_nearest_cache("other", [*prompt, 1])[1] == [1]
    assert stored.fetch_nearest_cache("m", [*prompt, 1])[1] == [1]
    stored.trim_to(n_bytes=-5)
    unrelated.trim_to(n_sequences=0)
    assert pool.stats()["cached_bytes"] == 0
    assert unrelated.fetch_nearest_cache("other", [*prompt, 1])[0] is None
    caches, rest = stored.fetch_nearest_cache("m", [*prompt, 1])
    assert mx.allclose(
        last_logits(model, rest, caches), last_logits(model, [*prompt, 1]), atol=1e-4
    )
    assert rest == [1]
