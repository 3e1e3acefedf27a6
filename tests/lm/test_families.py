"""The models whose attention modules are replaced: latent attention, Gemma 2 and StableLM."""

import copy
from pathlib import Path

import architectures
import mlx.core as mx
import mlx.nn as nn
import pytest
import tiny_models
from architectures import distance, one_row
from lm_support import PROMPT, fed, greedy
from mlx_lm.models import cache as stock
from mlx_lm.models import deepseek_v3
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers

from kvcache.lm import attach, detach
from kvcache.model.overrides import histories, latent
from kvcache.model.overrides.replacement import Replaced

NAMES = [
    *("bailing_hybrid", "bailing_moe_v3", "deepseek_v3", "gemma2", "glm4_moe_lite", "kimi_k3"),
    *("kimi_linear", "longcat_flash", "mistral4", "stablelm"),
]


@pytest.fixture
def tiny():
    models = []

    def builder(name, **changes):
        if name not in tiny_models.architectures():
            pytest.skip(f"this mlx-lm has no {name}")
        models.append(tiny_models.build(name, **{"num_hidden_layers": 2} | changes))
        return models[-1]

    yield builder
    for model in models:
        detach(model)


@pytest.fixture
def same_weights_on_every_mlx(monkeypatch):
    """MLX 0.32.2 leaves a convolution's groups out of the scale of its first weights."""
    stock_init = nn.Conv1d.__init__

    def init(self, in_channels, *args, **kwargs):
        stock_init(self, in_channels, *args, **kwargs)
        self.weight *= self.groups**0.5

    if nn.Conv1d(64, 64, 1, groups=64).weight.max() <= 64**-0.5:
        monkeypatch.setattr(nn.Conv1d, "__init__", init)


@pytest.fixture
def expanding(monkeypatch):
    """Calls of more than four tokens expand the history, seven tokens at a time."""
    monkeypatch.setattr(histories, "MOST_FUSED", 4)
    monkeypatch.setattr(latent, "_expands", lambda module, n_new, n_held: True)
    monkeypatch.setattr(latent, "_LARGEST_PIECE", 7)


def logits(model, caches, tokens):
    return model(mx.array([tokens]), cache=caches)


@pytest.mark.parametrize("name", NAMES)
def test_each_family_is_fused_and_gives_the_stock_logits(tiny, expanding, name):
    model = tiny(name)
    wanted = one_row(model)
    assert attach(model, target="ops").path == "fused"
    assert distance(one_row(model), wanted) < 1e-4


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["glm4_moe_lite", "gemma2", "stablelm"])
def test_a_pooled_batch(target, tiny, expanding, name):
    model = tiny(name)
    wanted = mx.concatenate([architectures.batch(model, [p]) for p in architectures.PROMPTS])
    attach(model, max_bytes="1MB")
    assert distance(architectures.batch(model), wanted) < 1e-4


@pytest.mark.parametrize("options", [{}, {"max_bytes": "1MB"}], ids=["contiguous", "paged"])
def test_quantized_latents(target, tiny, expanding, options):
    model = tiny("deepseek_v3")
    wanted = one_row(model)
    attach(model, key_bits=8, value_bits=8, **options)
    assert 0 < distance(one_row(model), wanted) < 0.02


def test_latents_in_a_window_are_the_same_expanded_and_absorbed(tiny, request):
    model = tiny("deepseek_v3")
    whole = one_row(model)
    attach(model, window=9, keep=2, target="ops")
    absorbed = one_row(model)
    request.getfixturevalue("expanding")
    assert distance(one_row(model), absorbed) < 1e-4 < 0.01 < distance(absorbed, whole)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16], ids=str)
def test_a_short_row_sees_none_of_the_first_pieces(tiny, expanding, dtype):
    model = tiny("deepseek_v3", first_k_dense_replace=2)
    model.set_dtype(dtype)
    wanted = mx.concatenate([logits(model, fed(model, PROMPT[:n]), PROMPT[:6]) for n in (30, 2)])
    attach(model, target="ops")
    rows = [fed(model, PROMPT[:n]) for n in (30, 2)]
    batch = [layers[0].merge(layers) for layers in zip(*rows, strict=True)]
    got = model(mx.array([PROMPT[:6]] * 2), cache=batch)
    assert distance(got, wanted) < (1e-4 if dtype == mx.float32 else 0.01)


def test_a_latent_is_stored_once(tiny):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_attention_heads": 20}
    model = tiny("glm4_moe_lite", num_hidden_layers=1, **sizes)
    model.set_dtype(mx.bfloat16)
    assert attach(model, capacity=100, reserve=None, target="ops").path == "fused"
    assert make_prompt_cache(model)[0].nbytes == 100 * 576 * 2


@pytest.mark.parametrize("name", ["glm4_moe_lite", "gemma2", "stablelm"])
def test_short_calls_read_the_history_in_the_kernel(emulated, tiny, name):
    model = tiny(name)
    attach(model, max_bytes="1MB")
    caches = fed(model, PROMPT[:5])
    emulated.launches.clear()
    mx.eval(logits(model, caches, [1]), logits(model, caches, [2, 3, 4]))
    assert emulated.launches == ["attend"] * 4


def test_the_temporaries_of_a_long_call_do_not_grow_by_head_with_the_history(tiny, monkeypatch):
    monkeypatch.setattr(latent, "_LARGEST_PIECE", 128)
    model = tiny("deepseek_v3", num_hidden_layers=1, num_attention_heads=16, kv_lora_rank=64)
    attach(model, capacity=4096, reserve=None, target="ops")

    def peak(n_held):
        caches = make_prompt_cache(model)
        mx.eval(caches[0].update_and_fetch(*(mx.ones((1, 1, n_held, n)) for n in (64, 16))))
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(logits(model, caches, [1] * 128))
        return mx.get_peak_memory() - before

    scores = 16 * 128 * (3072 - 1024) * 4
    assert peak(3072) - peak(1024) < scores / 4


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize("name", ["deepseek_v3", "gemma2"])
def test_half_precision_is_as_accurate_as_stock(tiny, expanding, name, dtype):
    def error():
        return float(mx.square(one_row(model) - exact).mean().sqrt())

    model = tiny(name, first_k_dense_replace=2)
    model.set_dtype(dtype)
    model.set_dtype(mx.float32)
    exact = one_row(model)
    model.set_dtype(dtype)
    stock_error = error()
    assert attach(model, target="ops").path == "fused"
    assert error() < 1.5 * stock_error


def test_quantized_weights_and_adapters_apply(tiny, expanding):
    model = tiny("deepseek_v3", qk_nope_head_dim=32, first_k_dense_replace=2)
    nn.quantize(model, group_size=32, bits=4)
    plain = one_row(model)
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 1.0, "dropout": 0.0})
    for layer in model.layers:
        adapter = layer.self_attn.kv_a_proj_with_mqa
        adapter.lora_b = mx.random.normal(adapter.lora_b.shape)
    wanted = one_row(model)
    assert attach(model, target="ops").path == "fused"
    assert distance(one_row(model), wanted) < 1e-4 < 0.01 < distance(wanted, plain)


@pytest.mark.parametrize("fault", ["the module changed", "a name changed", "expanding is wrong"])
def test_a_family_that_disagrees_with_its_module_is_not_used(tiny, monkeypatch, fault):
    own, expanded = deepseek_v3.DeepseekV3Attention.__call__, latent._expanded
    model = tiny("deepseek_v3")
    if fault == "the module changed":
        changed = lambda self, x, mask=None, cache=None: own(self, x, mask, cache) * 1.05  # noqa: E731
        monkeypatch.setattr(deepseek_v3.DeepseekV3Attention, "__call__", changed)
    elif fault == "a name changed":
        del model.layers[1].self_attn.v_head_dim
        monkeypatch.setattr(latent, "_queries", lambda module, x: module.v_head_dim)
    else:
        monkeypatch.setattr(latent, "_expanded", lambda *given: expanded(*given) * 1.05)
    wanted, report = one_row(model), attach(model, target="ops")
    assert report.path == "ops" and "family" in report.reason
    assert distance(one_row(model), wanted) < 1e-4


def test_detach_gives_the_modules_back_in_a_copy_too(tiny):
    def replaced(model):
        return sum(isinstance(module, Replaced) for module in model.modules())

    model = tiny("gemma2")
    wanted = greedy(model, PROMPT[:9], 4)
    attach(model, target="ops")
    other = copy.deepcopy(model)
    detach(model)
    assert (replaced(model), replaced(other)) == (0, 2) and greedy(other, PROMPT[:9], 4) == wanted
    detach(other)
    assert replaced(other) == 0


def test_a_ragged_batch_goes_on_in_gemma_2s_own_code_after_detach(tiny):
    model = tiny("gemma2")
    wanted = mx.concatenate([logits(model, fed(model, PROMPT[:n]), [5]) for n in (9, 2)])
    attach(model, target="ops")
    rows = [fed(model, PROMPT[:n]) for n in (9, 2)]
    batch = [layers[0].merge(layers) for layers in zip(*rows, strict=True)]
    detach(model)
    assert distance(model(mx.array([[5], [5]]), cache=batch), wanted) < 1e-4


@pytest.mark.sweep
@pytest.mark.parametrize(
    "saved", ["deepseek_v3", "deepseek_v3_8_bits", "kimi_linear", "gemma2", "stablelm"]
)
@pytest.mark.parametrize("options", [{}, {"max_bytes": "1MB"}], ids=["contiguous", "paged"])
def test_prompt_caches_of_the_first_release_go_on(same_weights_on_every_mlx, tiny, saved, options):
    """Version 0.1.0 wrote these after PROMPT[:12], running each model's own attention."""
    model = tiny(saved.removesuffix("_8_bits"))
    wanted = logits(model, fed(model, PROMPT[:12]), PROMPT[12:15])
    assert attach(model, **options).path == "fused"
    path = Path(__file__).with_name("data") / f"version_1_{saved}.safetensors"
    got = logits(model, stock.load_prompt_cache(str(path)), PROMPT[12:15])
    assert distance(got, wanted) < (0.02 if "bits" in saved else 1e-4)
