"""Qwen4 in mlx-vlm, whose index has a row for each four tokens."""

import functools

import mlx.core as mx
import pytest
import tiny_vlms
import vlm_architectures as table
from tiny_vlms import fed, prompt
from vlm_architectures import TEXT, agree, attached, decoded, prefilled

import kvcache.lm
from kvcache import KVCacheError
from kvcache.lm.hooks import attachment_of
from kvcache.spec.layout import Layout
from kvcache.spec.model_shape import from_config

built = functools.cache(tiny_vlms.build)


@pytest.fixture(autouse=True)
def on_ops(monkeypatch):
    monkeypatch.setenv("KVCACHE_TARGET", "ops")


def test_it_is_fused_and_has_batches_rollback_and_reuse():
    assert table.survey("qwen4_exp")[:4] == ("fused", "yes", "yes", "yes")


def summaries(caches):
    """The index as it is stored. A wrong position there need not change which groups win."""
    return kvcache.lm.kv_cache(caches).to_arrays()


def assert_same(got, wanted):
    for name in wanted.keys() - {"description"}:
        assert mx.allclose(*(x[name].view(mx.float32) for x in (got, wanted)), atol=1e-4)


def test_a_group_is_rotated_alike_wherever_calls_are_cut_around_an_image():
    model, asked = built("qwen4"), prompt("qwen4", TEXT[:4], 1, TEXT[:13])
    logits = fed(model, asked)[0][-1]
    with attached(model, max_bytes="8MB"):
        runner, (whole, caches) = attachment_of(model), fed(model, asked)
        wanted = summaries(caches)
        assert agree(whole[-1], logits)
        assert_same(summaries(runner.layers(prefilled(runner, asked, most=1)[1])), wanted)
        caches = kvcache.lm.fork(caches)
        kvcache.lm.trim(caches, 14)
        decoded(model, caches, *([token] for token in asked.tokens[-14:]))
        assert_same(summaries(caches), wanted)


def test_a_trace_goes_on_right_after_an_image(kernels):
    model, asked = built("qwen4"), prompt("qwen4", TEXT[:6], 1, [])
    wanted = fed(model, prompt("qwen4", TEXT[:6], 1, TEXT[:7]))
    with attached(model, compile=True) as report:
        caches, whole = fed(model, asked)[1], fed(model, prompt("qwen4", TEXT[:6], 1, TEXT[:7]))
        assert agree(decoded(model, caches, *([token] for token in TEXT[:7])), wanted[0][-1])
        assert report.compiled
        assert_same(summaries(caches), summaries(whole[1]))


def test_a_prompt_with_an_image_comes_back_from_the_disk(tmp_path):
    model, first = built("qwen4_exp"), (TEXT[:21], 1, TEXT[:12])
    asked = prompt("qwen4_exp", *first, TEXT[:3])
    wanted = fed(model, asked)[0][-1]
    for each in prompt("qwen4_exp", *first), asked:
        with attached(model, max_bytes="8MB", disk=tmp_path):
            logits, _, n_reused, n_read = prefilled(attachment_of(model), each)
    assert agree(logits, wanted) and (n_reused, n_read) == (len(asked.tokens) - 3, 0)


def test_a_row_that_is_empty_beside_others_has_no_earlier_tokens():
    """Its n-grams then begin with the end token, for which zeros do not stand."""
    model = built("qwen4_exp")
    wanted = fed(model, prompt("qwen4_exp", TEXT[:3]))[0]
    with attached(model):
        caches = kvcache.lm.fork(fed(model, prompt("qwen4_exp", TEXT[:5]))[1], [0, 0])
        kvcache.lm.trim(caches, [0, 5])
        assert agree(model.language_model(mx.array([TEXT[:3]] * 2), cache=caches).logits[1], wanted)


def test_a_cache_needs_its_model_attached_and_has_the_planned_layers():
    with attached(model := built("qwen4")):
        caches = fed(model, prompt("qwen4", TEXT[:5]))[1]
    with pytest.raises(KVCacheError, match="attach"):
        decoded(model, caches, [5])
    wanted = fed(model, prompt("qwen4", [*TEXT[:5], 6]))[0][-1]
    with attached(model):
        assert agree(decoded(model, caches, [6]), wanted)
        planned = Layout(**from_config(tiny_vlms.config("qwen4")).options, dtype=mx.float32)
        assert not planned.difference(attachment_of(model).layout)
