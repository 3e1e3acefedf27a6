"""mlx-lm's models that choose tokens by an index. The tiny ones have a budget of 12 tokens."""

import copy

import architectures
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import sparse_accuracy
from architectures import distance, one_row
from lm_support import PROMPT, assert_continues, fed, greedy, last_logits, merged, small
from mlx_lm.generate import speculative_generate_step
from mlx_lm.models import cache as stock
from mlx_lm.models import deepseek_v32
from mlx_lm.tuner.utils import linear_to_lora_layers

import kvcache.lm
from kvcache import KVCacheError
from kvcache.lm import PromptCache, attach, detach
from kvcache.lm.hooks import attachment_of
from kvcache.model.overrides import histories, latent


@pytest.fixture(autouse=True)
def on_ops(monkeypatch):
    monkeypatch.setenv("KVCACHE_TARGET", "ops")


@pytest.mark.parametrize("name", ["glm_moe_dsa", "minimax_m3_vl"])
def test_a_family_is_fused_and_has_batches_rollback_and_reuse(monkeypatch, name):
    build = architectures.tiny_models.config
    two_layers = lambda name: build(name, num_hidden_layers=2)  # noqa: E731
    monkeypatch.setattr(architectures.tiny_models, "config", two_layers)
    assert architectures.survey(name) == ("fused", "yes", "yes", "yes", "")


def test_half_precision_is_as_accurate_as_stock():
    ours, own = sparse_accuracy.errors("deepseek_v32", mx.bfloat16, 1)
    assert np.median(ours) < 1.5 * np.median(own)


def test_traces_choose_as_the_model_does(kernels, attached):
    model = attached("deepseek_v32", compile=True, max_bytes="1MB")
    traces, caches = attachment_of(model).captured()[0], fed(model, PROMPT[:21])
    batch = merged([caches, fed(model, PROMPT[:11])])
    for n in 1, 2, 3:
        got = model(mx.array([[7], [7]]), cache=batch)[:, 0]
        for logits, held in zip(got, (21, 11), strict=True):
            assert mx.allclose(logits, last_logits(model, PROMPT[:held] + [7] * n), atol=1e-4)
    assert traces.n_traces and not traces.reason


def test_a_long_call_within_the_budget_expands_its_latents(attached, monkeypatch):
    expanded, calls = latent._expanded, []
    model = attached("deepseek_v32")
    monkeypatch.setattr(histories, "MOST_FUSED", 4)
    monkeypatch.setattr(latent, "_expanded", lambda *given: calls.append(1) or expanded(*given))
    assert_continues(model, fed(model, PROMPT[:12]), PROMPT[:12], PROMPT[12:30])
    assert len(calls) == 2


def test_a_draft_model_changes_no_token(attached):
    model, draft = attached("deepseek_v32"), attached("minimax_m3_vl")
    steps = speculative_generate_step(mx.array(PROMPT[:20]), model, draft, max_tokens=6)
    assert [token for token, *_ in steps] == greedy(small("deepseek_v32"), PROMPT[:20], 6)


def test_the_index_comes_back_from_the_disk_and_from_files(attached, tmp_path):
    name = "minimax_m3_vl"  # Only some of its layers have one.
    options, held = {"max_bytes": "1MB", "disk": tmp_path / "disk"}, PROMPT[:41]
    model, path = attached(name, **options), str(tmp_path / "ours.safetensors")
    PromptCache().insert_cache("m", held, caches := fed(model, held))
    stock.save_prompt_cache(path, caches)
    detach(model)
    # The first release left these models their own caches, and so wrote such files.
    stock.save_prompt_cache(own_path := str(tmp_path / "own.safetensors"), fed(model, held))
    model = attached(name, **options)
    restored, rest = PromptCache().fetch_nearest_cache("m", [*held, 5, 6])
    assert rest == [5, 6]
    for caches in restored, stock.load_prompt_cache(path), stock.load_prompt_cache(own_path):
        assert_continues(model, caches, held)


def test_bits_leave_the_index_exact(attached):
    model = attached("deepseek_v32", changes={"num_hidden_layers": 1}, key_bits=8, value_bits=8)
    wanted = one_row(small("deepseek_v32", num_hidden_layers=1))
    assert 0 < distance(one_row(model), wanted) < 0.01


def test_an_inner_module_goes_on_from_the_same_cache(attached):
    model = attached("minimax_m3_vl")
    caches = fed(model, PROMPT[:9])
    for part in PROMPT[9:11], PROMPT[11:20]:
        model.model(mx.array([part]), cache=caches)
    assert_continues(model, caches, PROMPT[:20])


def test_a_cache_says_that_it_needs_its_model_attached(attached):
    model = attached("minimax_m3_vl")
    caches = fed(model, PROMPT[:20])
    detach(model)
    with pytest.raises(KVCacheError, match="attach"):
        last_logits(model, [5], caches)
    attach(model)
    assert_continues(model, caches, PROMPT[:20])


def test_quantized_weights_and_adapters_apply():
    model = small("deepseek_v32", qk_nope_head_dim=32, first_k_dense_replace=2)
    nn.quantize(model, group_size=32, bits=4)
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 1.0, "dropout": 0.0})
    plain, adapter = one_row(model), model.layers[0].self_attn.indexer.wk
    adapter.lora_b = mx.random.normal(adapter.lora_b.shape)
    wanted = one_row(model)
    assert attach(model).path == "fused"
    assert distance(one_row(model), wanted) < 1e-4 < 0.01 < distance(wanted, plain)
    detach(model)


def test_a_change_that_shows_only_past_the_budget_is_found(monkeypatch):
    model, own = small("deepseek_v32", index_topk=2048), deepseek_v32.Indexer.__call__
    assert attach(model).path == "fused"
    other_queries = lambda self, x, qr, *rest, **more: own(self, x, qr + 0.3, *rest, **more)  # noqa: E731
    monkeypatch.setattr(deepseek_v32.Indexer, "__call__", other_queries)
    report = attach(model)
    assert report.path == "own" and "family" in report.reason
    assert model.layers[0].self_attn.indexer.index_topk == 2048
    detach(model)


@pytest.mark.parametrize(
    ("package", "path"), [("mlx_lm.models.deepseek.v32.attention", "fused"), ("mine", "own")]
)
def test_a_class_is_known_wherever_its_host_keeps_it(monkeypatch, package, path):
    monkeypatch.setattr(deepseek_v32.DeepseekV32Attention, "__module__", package)
    model = small("deepseek_v32")
    assert attach(model).path == path
    detach(model)


@pytest.mark.parametrize("name", ["deepseek_v32", "llama4"])
def test_a_window_is_refused(build, name):
    with pytest.raises(ValueError, match="sparse or chunked"):
        attach(build(name), window=9)


def test_another_models_index_is_refused(attached):
    caches = fed(attached("deepseek_v32", changes={"index_head_dim": 64}), PROMPT[:5])
    with pytest.raises(ValueError, match="index_dim 64 against the model's 32"):
        last_logits(attached("deepseek_v32"), [5], copy.deepcopy(caches))
    assert kvcache.lm.kv_cache(caches).offsets == [5]
