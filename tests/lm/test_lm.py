"""mlx-lm's entry points on attached tiny models."""

import copy
import gc
import inspect
import json
import os
import socket
import subprocess
import sys
import weakref
from pathlib import Path

import architectures
import mlx.core as mx
import mlx.nn as nn
import pytest
import tiny_models
from architectures import distance, one_row
from lm_support import PROMPT, fed, greedy
from mlx_lm.generate import BatchGenerator, generate_step, speculative_generate_step
from mlx_lm.models import base, gemma3_text, llama
from mlx_lm.models import cache as stock
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache

from kvcache import CacheOverflowError, KVCacheError
from kvcache.lm import attach, detach

PATHS = {
    **dict.fromkeys(["llama", "qwen2", "qwen3", "qwen3_moe", "mistral_sliding", "phi3"], "fused"),
    **dict.fromkeys(["gemma3_text", "gemma3n", "gemma4_text", "gpt_oss", "cohere2"], "fused"),
    **dict.fromkeys(["qwen3_next", "lfm2", "falcon_h1"], "fused"),
    **dict.fromkeys(["gemma2", "deepseek_v3"], "fused"),
    "plamo": "ops",
    **dict.fromkeys(["mamba", "plamo3"], "own"),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", PATHS)
def test_logits_equal_the_stock_caches_alone_and_in_a_batch(target, build, name):
    model = build(name)
    report, same, batches = architectures.examine(model, one_row(model))
    assert (report.path, same, batches) == (PATHS[name], True, True)
    assert bool(report.reason) == (report.path != "fused")


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["gemma3n", "gemma4_text", "deepseek_v3", "lfm2"])
def test_logits_on_a_pool(target, build, name):
    model = build(name)
    assert architectures.examine(model, one_row(model), max_bytes="4MB")[1:] == (True, True)


def test_decoding_runs_on_the_fused_kernel_alone_and_in_a_batch(emulated, build):
    generator = BatchGenerator(build(attached=True), max_tokens=9)
    generator.insert([PROMPT[:30], PROMPT[:2]])
    for _ in range(3):
        generator.next_generated()
    emulated.launches.clear()
    assert len(generator.next_generated()) == 2 and emulated.launches == ["attend"] * 4


def test_a_model_that_changes_its_keys_or_its_mask_is_not_routed(build, monkeypatch):
    def doubled(queries, keys, values, **options):
        return llama.scaled_dot_product_attention(queries, keys * 2, values, **options)

    def blind(queries, keys, values, **options):
        mask = mx.arange(queries.shape[2])[:, None] >= 0
        return llama.scaled_dot_product_attention(queries, keys, values, **options | {"mask": mask})

    for attention, reason in ((doubled, "keys or the mask"), (blind, "mask of its own")):
        source = inspect.getsource(llama.Attention).replace("scaled_dot_product_attention", "odd")
        namespace = vars(llama) | {"odd": attention}
        exec(source, namespace)
        with monkeypatch.context() as patch:
            patch.setattr(llama, "Attention", namespace["Attention"])
            model = build("llama")
        wanted, report = one_row(model), attach(model)
        assert report.path == "ops" and reason in report.reason
        assert distance(one_row(model), wanted) < 1e-4


def test_a_model_whose_logits_would_differ_keeps_its_own_cache(build):
    class Nosy(llama.Model):
        def __call__(self, inputs, cache=None):
            return super().__call__(inputs, cache) + getattr(cache[0], "step", 0)

    model = build("llama")
    model.__class__ = Nosy
    assert "logits differ" in attach(model).reason
    assert type(make_prompt_cache(model)[0]) is stock.KVCache
    with pytest.raises(ValueError, match="cannot be honoured"):
        attach(model, key_bits=8)


def test_detach_restores_and_other_models_are_unaffected(build):
    other = build()
    wanted, model = greedy(other, PROMPT), build(attached=True)
    assert greedy(other, PROMPT) == wanted
    assert type(make_prompt_cache(other)[0]) is stock.RotatingKVCache
    assert greedy(model, PROMPT, prompt_cache=make_prompt_cache(other)) == wanted
    caches = make_prompt_cache(model)
    model(mx.array([PROMPT[:30]]), cache=caches)
    detach(model)
    assert type(model) is gemma3_text.Model and vars(model) == vars(other)
    assert gemma3_text.scaled_dot_product_attention is base.scaled_dot_product_attention
    assert greedy(model, PROMPT[30:], prompt_cache=caches) == wanted


def test_a_copy_of_an_attached_model_is_attached_on_its_own(build):
    model = build(max_bytes="1MB")
    wanted, other = greedy(model, PROMPT), copy.deepcopy(model)
    detach(model)
    assert greedy(other, PROMPT) == wanted and make_prompt_cache(other)[0].model_cache.pooled
    detach(other)


def test_bad_options_are_refused_at_once_and_the_old_ones_stay(build):
    model = build(capacity=20)
    for error, options in (
        (TypeError, {"n_layers": 2}),
        (ValueError, {"key_bits": 3}),
        (ValueError, {"window": 0}),
    ):
        with pytest.raises(error, match=next(iter(options))):
            attach(model, **options)
    with pytest.raises(CacheOverflowError, match="of 20 tokens"):
        greedy(model, PROMPT)


def test_storage_starts_small_and_grows_to_the_context_length(build):
    model = build("llama", attached=True)
    caches = make_prompt_cache(model)
    small = caches[0].nbytes
    model(mx.zeros((1, 512), mx.int32), cache=caches)
    assert caches[0].nbytes == 2 * small == 512 * 2 * 32 * 4
    with pytest.raises(CacheOverflowError, match="512 of 512"):
        model(mx.array([[1]]), cache=caches)


def test_chat_on_a_kept_cache_with_trims(target, build):
    results = []
    for model in (build("llama"), build("llama", attached=True)):
        caches = make_prompt_cache(model)
        turns = [greedy(model, PROMPT[:20], prompt_cache=caches)]
        assert trim_prompt_cache(caches, 5) == 5 and caches[3].offset == 27
        turns.append(greedy(model, PROMPT[20:25], prompt_cache=caches))
        assert trim_prompt_cache(caches, 999) == 44
        results.append([*turns, greedy(model, PROMPT[:9], prompt_cache=caches)])
    assert results[0] == results[1]


def test_dropping_a_cache_frees_its_pages_without_the_garbage_collector(build):
    model = build()
    pool = attach(model, max_bytes="1MB").pool
    gc.disable()
    try:
        greedy(model, PROMPT)
        run_batch(model, [PROMPT, PROMPT[:3], PROMPT[:9]], [2, 5, 3])
        assert pool.stats()["live_bytes"] == 0
    finally:
        gc.enable()


def test_a_stored_prompt_does_not_keep_its_model_alive():
    model = tiny_models.build("gemma2")
    attach(model)
    caches, model = fed(model, PROMPT[:5]), weakref.ref(model)
    gc.collect()
    assert model() is None and caches[0].offset == 5


def test_a_plain_batch_of_equal_rows(build):
    tokens = mx.array([PROMPT[:12], PROMPT[12:24]])
    got, wanted = (m(tokens, cache=make_prompt_cache(m)) for m in (build(attached=True), build()))
    assert distance(got, wanted) < 1e-4


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["gemma3_text", "gemma3n"])
def test_speculative_decoding_past_the_window_equals_plain_decoding(target, build, name):
    def speculative(model):
        draft = build(seed=1, attached=True)
        steps = speculative_generate_step(
            mx.array(PROMPT[:5]), model, draft, num_draft_tokens=3, max_tokens=32
        )
        tokens, logprobs, _ = zip(*steps, strict=True)
        return list(tokens), mx.stack(logprobs)

    tokens, logprobs = zip(
        *generate_step(mx.array(PROMPT[:5]), build(name), max_tokens=32), strict=True
    )
    got = speculative(build(name, attached=True))
    assert got[0] == list(tokens) and distance(got[1], mx.stack(logprobs)) < 1e-4


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma3_text"])
def test_max_kv_size_is_honoured_alone_and_in_a_batch(target, build, name):
    model, prompts = build(name, attached=True), [PROMPT[:30], PROMPT[5:8]]
    assert [c.size() for c in fed(model, PROMPT, max_kv_size=12)][-1] == 12
    solo = [greedy(model, prompt, 16, max_kv_size=12) for prompt in prompts]
    assert run_batch(model, prompts, [16, 16], max_kv_size=12) == solo
    if name == "gemma2":  # Fed one token at a time, mlx-lm's own ring means the same.
        assert greedy(build(name), prompts[0], 16, max_kv_size=12, prefill_step_size=1) == solo[0]
    with pytest.raises(ValueError, match="max_kv_size"):
        make_prompt_cache(build(name, max_bytes="1MB"), max_kv_size=12)


def run_batch(model, prompts, lengths, **options):
    generator = BatchGenerator(model, completion_batch_size=2, prefill_batch_size=2, **options)
    tokens = {uid: [] for uid in generator.insert(prompts, lengths)}
    while responses := generator.next_generated():
        for response in responses:
            tokens[response.uid].append(response.token)
            if response.finish_reason:
                assert response.prompt_cache[-1].offset == len(response.all_tokens)
    return list(tokens.values())


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"max_bytes": "1MB"}, {"key_bits": 8, "value_bits": 4}])
def test_rows_joining_and_leaving_a_batch_equal_their_solo_runs(target, build, options):
    model = build(attached=True, **options)
    prompts, lengths = [PROMPT[:40], PROMPT[3:4], PROMPT[9:20], PROMPT[1:7]], [3, 14, 5, 9]
    solo = [greedy(model, prompt, n) for prompt, n in zip(prompts, lengths, strict=True)]
    assert run_batch(model, prompts, lengths) == solo


def test_copies_and_batches_leave_the_original_cache_alone(target, build):
    model = build(attached=True)
    caches, wanted = fed(model, PROMPT[:30]), greedy(build(), PROMPT[:33])
    generator = BatchGenerator(model, max_tokens=3)
    generator.insert([[1, 2]], caches=[caches])
    while generator.next_generated():
        pass
    greedy(model, [5], prompt_cache=copy.deepcopy(caches))
    assert greedy(model, PROMPT[30:33], prompt_cache=caches) == wanted


def test_kv_bits_quantizes_rings_too(target, build):
    model = build(attached=True)
    caches = make_prompt_cache(model)
    before, options = caches[0].nbytes, {"max_tokens": 8, "sampler": lambda x: mx.array([7])}
    steps = generate_step(
        mx.array(PROMPT), model, prompt_cache=caches, kv_bits=8, quantized_kv_start=62, **options
    )
    got, wanted = (
        mx.stack([p for _, p in s])
        for s in (steps, generate_step(mx.array(PROMPT), build(), **options))
    )
    assert caches[0].nbytes < 0.4 * before and 0 < distance(got, wanted) < 0.01


def test_an_interrupted_forward_says_so_and_trims_back(build, monkeypatch):
    class Interrupting(nn.Module):
        def __call__(self, x):
            raise KeyboardInterrupt

    model = build(attached=True)
    caches = fed(model, PROMPT[:30])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model.layers[1].mlp, "__class__", Interrupting)
        model(mx.array([[9]]), cache=caches)
    with pytest.raises(KVCacheError, match=r"2 of 4 layers.*trim\(0\)"):
        model(mx.array([[9]]), cache=caches)
    trim_prompt_cache(caches, 0)
    assert greedy(model, PROMPT[30:], prompt_cache=caches) == greedy(build(), PROMPT)


def test_two_sharded_ranks_equal_one_process(tmp_path, build):
    if mx.default_device() == mx.gpu and mx.cuda.is_available():
        pytest.skip("the ring backend runs on the CPU")
    with socket.socket() as a, socket.socket() as b:
        for listener in (a, b):
            listener.bind(("127.0.0.1", 0))
        hosts = [[f"127.0.0.1:{listener.getsockname()[1]}"] for listener in (a, b)]
    (tmp_path / "hosts.json").write_text(json.dumps(hosts))
    command = [sys.executable, str(Path(__file__).with_name("sharded_rank.py")), str(tmp_path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    wanted = one_row(build("mistral_sliding"))
    for rank in range(2):
        result = mx.load(str(tmp_path / f"{rank}.safetensors"))
        assert result["heads"].item() == 1 and distance(result["logits"], wanted) < 1e-4
