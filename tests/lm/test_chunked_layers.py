"""Llama 4, three of whose four layers attend within chunks. The tiny one's have 16 tokens."""

from pathlib import Path

import architectures
import pytest
import tiny_models
from lm_support import PROMPT, assert_continues, fed
from mlx_lm.models.cache import load_prompt_cache, make_prompt_cache, save_prompt_cache

from kvcache.lm import PromptCache, attach, detach

NARROW = {"num_hidden_layers": 4, "head_dim": 4, "num_key_value_heads": 1}


def test_it_has_rollback_and_reuse():
    assert architectures.survey("llama4") == ("fused", "no", "yes", "yes", "")


def test_its_caches_offer_no_batches_as_its_own_do_not(attached):
    caches = make_prompt_cache(attached("llama4", changes=NARROW))
    assert not all(hasattr(cache, "merge") for cache in caches)


def test_calls_in_the_first_chunk_read_it_in_place(emulated, attached):
    model = attached("llama4", changes={"num_hidden_layers": 4}, max_bytes="1MB")
    caches = fed(model, PROMPT[:15])
    for n, n_fused in (15, 4), (16, 1):
        emulated.launches.clear()
        assert_continues(model, caches, PROMPT[:n], PROMPT[n : n + 1])
        assert emulated.launches.count("attend") == n_fused


def test_a_cache_goes_on_from_a_file_and_after_detach(attached, tmp_path):
    model, path = attached("llama4", changes=NARROW), str(tmp_path / "cache.safetensors")
    save_prompt_cache(path, caches := fed(model, PROMPT[:37]))
    assert_continues(model, load_prompt_cache(path), PROMPT[:37], PROMPT[37:55])
    detach(model)
    assert_continues(model, caches, PROMPT[:37], PROMPT[37:55])


@pytest.mark.parametrize("options", [{}, {"max_bytes": "1MB"}], ids=["contiguous", "paged"])
def test_a_prompt_cache_of_the_first_release_goes_on(options):
    """Version 0.1.0 wrote it after PROMPT[:20], with the chunked layers in mlx-lm's caches."""
    attach(model := tiny_models.build("llama4", **NARROW), **options)
    caches = load_prompt_cache(
        str(Path(__file__).with_name("data") / "version_1_llama4.safetensors")
    )
    assert_continues(model, caches, PROMPT[:20], PROMPT[20:35])
    (stored := PromptCache()).insert_cache("m", PROMPT[:35], caches)
    fetched, rest = stored.fetch_nearest_cache("m", PROMPT[:37])
    assert_continues(model, fetched, PROMPT[:35], rest)
    detach(model)
