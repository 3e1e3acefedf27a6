"""attach(compile=True), and the probe that decides whether a model may be traced."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from lm_support import PROMPT, assert_continues, fed, greedy, last_logits, merged, small
from mlx_lm.models.cache import trim_prompt_cache

from kvcache.lm import attach, detach
from kvcache.lm.hooks import attachment_of


def n_traces(model):
    return attachment_of(model).captured()[0].n_traces


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3_text", {}),
        ("gemma4_text", {"changes": {"num_hidden_layers": 6}}),
        ("deepseek_v3", {}),
        ("lfm2", {"max_bytes": "1MB", "grow": True}),
        ("mamba2", {}),
    ],
)
def test_traces_give_the_models_logits_through_trims_and_batches(kernels, attached, name, options):
    model = attached(name, compile=True, **options)
    caches, held = fed(model, PROMPT[:14]), PROMPT[:14]
    before = n_traces(model)
    for token in 3, 4, 5:
        assert_continues(model, caches, held, [token])
        held.append(token)
    trim_prompt_cache(caches, 2)
    assert_continues(model, caches, held[:-2], [6])
    batch = merged([caches, fed(model, PROMPT[:9])])
    got = model(mx.array([[7], [8]]), cache=batch)[:, 0]
    for logits, tokens in zip(got, ([*held[:-2], 6, 7], [*PROMPT[:9], 8]), strict=True):
        assert mx.allclose(logits, last_logits(model, tokens), atol=1e-4)
    assert 2 <= before <= n_traces(model) <= before + 2


def test_a_replay_runs_none_of_the_models_code_until_it_has_other_weights(kernels, attached):
    model, calls = attached("llama"), []

    class Counted(nn.RMSNorm):
        def __call__(self, x):
            calls.append(x.shape[1])
            return super().__call__(x)

    model.model.norm.__class__ = Counted
    assert attach(model, compile=True).compiled
    for seed in 0, 1:
        model.update(small("llama", seed).parameters())
        assert greedy(model, PROMPT[:12], 2) == greedy(small("llama", seed), PROMPT[:12], 2)
        calls.clear()
        greedy(model, PROMPT[:12], 3)
        assert calls == [11]


class Scaled(nn.Module):
    """Goes around an attention module."""

    def __init__(self, inner, factor):
        super().__init__()
        self.inner, self.factor = inner, factor

    def __call__(self, x, mask, cache):
        return self.inner(x * self.factor(self, x, cache), mask, cache)


def remembering(module, x, cache):
    module._last = x
    return 1


def by_a_closure():
    """Counts the tokens where the probe cannot see it, as a table of the model's own would."""
    seen = {}

    def factor(module, x, cache):
        offset = cache.offset if isinstance(cache.offset, int) else seen["offset"]
        seen["offset"] = offset + x.shape[1]
        return 1 + offset

    return factor


@pytest.mark.parametrize(
    ("factor", "why"),
    [
        (lambda module, x, cache: 1 + int(mx.array(cache.offset).max()) / 8, "cannot be traced"),
        (lambda module, x, cache: 1 + cache.size() / 8, "cannot be traced"),
        (remembering, "changes its own attributes"),
        (by_a_closure(), "other logits"),
    ],
)
def test_a_model_that_a_trace_would_get_wrong_runs_plainly(kernels, factor, why):
    model = small("llama")
    model.layers[1].self_attn = Scaled(model.layers[1].self_attn, factor)
    wanted = greedy(model, PROMPT[:9], 3)
    report = attach(model, compile=True)
    try:
        assert not report.compiled and why in report.reason
        assert greedy(model, PROMPT[:9], 3) == wanted
    finally:
        detach(model)


def test_on_ops_nothing_is_traced_and_the_report_says_so(attached):
    report = attach(attached("llama"), compile=True, target="ops")
    assert not report.compiled and "not compiled" in str(report)
