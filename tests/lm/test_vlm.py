"""mlx-vlm's own loops, on attached models and with images."""

import copy
import functools
import subprocess
import sys
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest
import tiny_vlms
import vlm_architectures as table
import vlm_checkpoints
from mlx_vlm import batch_generate, generate, stream_generate
from mlx_vlm.apc import APCManager
from mlx_vlm.generate.common import PromptCacheState
from mlx_vlm.models.cache import make_prompt_cache
from mlx_vlm.tokenizer_utils import NaiveStreamingDetokenizer
from tiny_vlms import fed, prompt
from vlm_architectures import TEXT, agree, attached, decoded, generated
from vlm_checkpoints import picture

import kvcache.lm
from kvcache import KVCacheError

built = functools.cache(tiny_vlms.build)


@pytest.fixture(autouse=True)
def on_ops(monkeypatch):
    monkeypatch.setenv("KVCACHE_TARGET", "ops")


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5"])
def test_a_family_is_fused_and_has_batches_rollback_and_reuse(name):
    assert table.survey(name)[:4] == ("fused", "yes", "yes", "yes")


def test_cross_attention_keeps_the_models_own_cache():
    row = table.survey("mllama")
    assert row.path == "own" and "cross-attention" in row.note


def test_a_trace_follows_each_rows_positions(kernels):
    model, asked = built("qwen3_vl"), prompt("qwen3_vl", TEXT[:3], 1, TEXT[:2])
    wanted = generated(model, asked)
    with attached(model, compile=True, target=kernels) as report:
        assert report.compiled and agree(generated(model, asked), wanted)


def test_layers_that_share_keys_see_recent_tokens_with_fewer_queries_too():
    model, asked = built("gemma4_shared"), prompt("gemma4_shared", TEXT[:25])
    wanted = generated(model, asked)
    with attached(model, key_bits=4, value_bits=4, recent=32):
        assert agree(generated(model, asked, prefill_step_size=16), wanted)


def test_the_language_model_alone_is_attached_the_same_way():
    model, asked = built("gemma4"), prompt("gemma4", TEXT[:9], 1, TEXT[:2])
    wanted = generated(model, asked)
    with attached(model.language_model) as report:
        assert (report.path, report.n_layers) == ("fused", 2)
        assert agree(generated(model, asked), wanted)
    assert "kvcache" not in type(make_prompt_cache(model.language_model)[0]).__module__


def test_generate_and_batch_generate_say_what_they_did_before(tmp_path):
    stock = vlm_checkpoints.Stock(vlm_checkpoints.save(tmp_path, "qwen3_vl"))
    both, images = (stock.model, stock.processor), [picture(1), picture(2)]

    def said():
        alone = generate(*both, "w3 <|image_pad|> w4", image=images[:1], max_tokens=5)
        batch = batch_generate(*both, images=images, prompts=["w3", "w4 w5 w6"], max_tokens=5)
        return alone.token_ids, batch.texts

    wanted = said()
    with attached(stock.model):
        assert said() == wanted and len(wanted[0]) == 5 and all(wanted[1])


def streamed(model, asked, **options):
    """The log-probabilities of three steps, and how many tokens mlx-vlm reused."""
    tokenizer = SimpleNamespace(
        stopping_criteria=table.NeverStops(), decode=lambda *_, **__: "", all_special_ids=[]
    )
    processor = SimpleNamespace(
        tokenizer=tokenizer, detokenizer=NaiveStreamingDetokenizer(tokenizer)
    )
    options |= {"max_tokens": 3, "sampler": table.forced, **asked.inputs}
    results = [*stream_generate(model, processor, "", **options)]
    return mx.stack([result.logprobs for result in results[:3]]), results[-1].cached_tokens


@pytest.mark.parametrize(
    ("name", "store"),
    [
        ("gemma4", "prompt_cache_state"),
        ("qwen3_vl", "prompt_cache_state"),
        ("qwen3_5", "apc_manager"),
    ],
)
def test_the_hosts_own_prefix_caches_hit_and_keep_positions(name, store):
    model, start = built(name), (TEXT[:11], 1, TEXT[:30])
    first, second = prompt(name, *start), prompt(name, *start, [table.FORCED] * 3, TEXT[:4])
    wanted, _ = streamed(model, second)
    with attached(model):
        own = {store: APCManager(16) if store == "apc_manager" else PromptCacheState()}
        streamed(model, first, **own)
        streamed(model, prompt(name, 2, TEXT[:1], 3, TEXT[:1]))  # It has other positions.
        got, n_reused = streamed(model, second, **own)
    assert n_reused > first.images[0].stop and agree(got, wanted)


@pytest.mark.parametrize("name", ["gemma4", "qwen3_vl"])
def test_an_image_after_stored_text_is_as_in_one_prompt(name):
    model = built(name)
    wanted = generated(model, prompt(name, TEXT[:3], 1, TEXT[:9], 2, TEXT[:2]))
    with attached(model):
        _, caches = fed(model, prompt(name, TEXT[:3], 1, TEXT[:4]))
        got = generated(model, prompt(name, TEXT[4:9], 2, TEXT[:2]), prompt_cache=caches)
    assert agree(got, wanted)


def test_what_needs_the_hosts_insides_is_refused_with_the_way_out():
    model, asked = built("qwen3_vl"), prompt("qwen3_vl", TEXT[:3], 1, TEXT[:2])
    with attached(model):
        _, caches = fed(model, asked)
        with pytest.raises(KVCacheError, match="Leave `draft_model` out"):
            model.language_model(mx.array([[1]]), cache=caches, capture_layer_ids=[0])
        assert caches[0].offset == len(asked.tokens)
        with pytest.raises(ValueError, match="key_bits"):
            generated(model, asked, kv_bits=3.5, quantized_kv_start=0)


def test_a_model_of_an_unknown_host_is_not_blamed():
    class Cache:
        pass

    class Model(nn.Module):
        def make_cache(self):
            return [Cache()]

        def __call__(self, tokens, cache=None):
            return mx.zeros((*tokens.shape, 8))

    with attached(Model()) as report:
        assert report.path == "own"
        assert "kvcache knows the caches and attention of mlx-lm and mlx-vlm" in report.reason


def test_mlx_lm_is_not_needed():
    program = (
        "import sys; sys.modules['mlx_lm'] = None; sys.path[:0] = sys.argv[1:]\n"
        "import kvcache.lm, tiny_vlms; print(kvcache.lm.attach(tiny_vlms.build('smolvlm')).path)"
    )
    done = subprocess.run([sys.executable, "-c", program, *sys.path], capture_output=True)
    assert done.stdout == b"fused\n", done.stderr.decode()


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5"])
def test_a_lower_offset_trims_once(name):
    model = built(name)
    wanted = fed(model, prompt(name, TEXT[:9], 1, [*TEXT[:2], 5]))[0][-1]
    with attached(model):
        _, caches = fed(model, prompt(name, TEXT[:9], 1, TEXT[:6]))
        for layer in caches:
            layer.offset -= 4
        assert agree(decoded(model, caches, [5]), wanted)


def test_other_setters_name_the_alternative_and_change_nothing():
    model = built("gemma4")
    with attached(model):
        _, caches = fed(model, prompt("gemma4", TEXT[:9]))
        wanted = decoded(model, copy.deepcopy(caches), [5])
        for name in "keys", "values", "state", "meta_state", "_idx", "max_size":
            with pytest.raises(AttributeError, match="lower its `offset`"):
                setattr(caches[0], name, None)
        with pytest.raises(ValueError, match="A lower one trims"):
            caches[0].offset = 10
        assert kvcache.lm.kv_cache(caches).offsets == [9]
        assert agree(decoded(model, caches, [5]), wanted)
