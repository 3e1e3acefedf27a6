"""A chunk of a prompt needs no attention once every layer has its keys."""

import mlx.core as mx
import pytest
from lm_support import fed, greedy, last_logits, small, text
from mlx_lm.generate import BatchGenerator, speculative_generate_step
from mlx_lm.models.cache import make_prompt_cache

from kvcache import Step
from kvcache.model import forward
from kvcache.model.overrides import histories, latent

PROMPT = text(41)


@pytest.fixture
def calls(monkeypatch):
    """Each call of several tokens from now on: the layer if it attends, or that it gathers."""
    made, attend, extend = [], Step.attend, Step.extend

    def attending(cache, layer, queries, *args, **kwargs):
        made.extend([layer] * (queries.shape[2] > 2))
        return attend(cache, layer, queries, *args, **kwargs)

    def extending(step, layer, keys, *args):
        made.extend(["gather"] * (keys.shape[2] > 2))
        return extend(step, layer, keys, *args)

    monkeypatch.setattr(Step, "attend", attending)
    monkeypatch.setattr(Step, "extend", extending)
    return made


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"max_bytes": "1MB"}], ids=["contiguous", "paged"])
@pytest.mark.parametrize(
    ("name", "changes", "wanted"),
    [
        ("llama", {}, [0, "gather"]),
        ("gemma2", {}, [0, "gather"]),
        ("lfm2", {}, ["gather"]),
        ("lfm2", {"layer_types": ["full_attention", "conv"], "full_attn_idxs": [0]}, [0]),
    ],
    ids=["dense", "replaced", "hybrid", "state after the last attention"],
)
def test_a_chunks_last_layer_is_only_gathered(
    target, attached, calls, options, name, changes, wanted
):
    model = attached(name, changes=changes, **options)
    calls.clear()
    tokens = greedy(model, PROMPT, 3, prefill_step_size=20)
    # A pooled hybrid feeds what follows its last checkpoint apart, and so few tokens just attend.
    assert calls == wanted * 2 + [0] * (name == "lfm2" and bool(options))
    assert tokens == greedy(small(name, **changes), PROMPT, 3)


@pytest.mark.parametrize("n_tokens", [5, 41])
def test_layers_that_share_keys_neither_attend_nor_gather_again(build, calls, n_tokens):
    model, prompt = build("gemma4_text", attached=True), PROMPT[:n_tokens]
    n_stored = len(make_prompt_cache(model))
    assert n_stored < len(model.layers)
    calls.clear()
    assert greedy(model, prompt, 3) == greedy(build("gemma4_text"), prompt, 3)
    assert calls == [*range(n_stored - 2), "gather", "gather"]


def test_the_last_latents_are_not_expanded(attached, monkeypatch):
    model, modules, expanded = attached("deepseek_v3"), [], latent._expanded
    monkeypatch.setattr(histories, "MOST_FUSED", 4)
    monkeypatch.setattr(latent, "_expands", lambda *_: True)
    monkeypatch.setattr(latent, "_expanded", lambda *x: modules.append(id(x[0])) or expanded(*x))
    assert greedy(model, PROMPT, 3) == greedy(small("deepseek_v3"), PROMPT, 3)
    assert modules == [id(model.layers[0].self_attn)]


def test_a_history_larger_than_a_piece_is_not_gathered_whole(attached, calls, monkeypatch):
    model = attached("llama")
    view = make_prompt_cache(model)[1].view
    monkeypatch.setattr(forward, "piece_bytes", lambda: 20 * view.n_kv_heads * view.head_dim * 8)
    calls.clear()  # Those of the probe.
    greedy(model, PROMPT, 1, prefill_step_size=20)
    assert calls == [0, "gather", 0, 1]


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_a_wrapper_that_keeps_the_logits_after_all_gets_the_right_ones(target, attached, name):
    model, kept = attached(name, max_bytes="1MB"), []

    def wrapper(tokens, cache):
        kept.append(model(tokens, cache=cache))
        return kept[-1]

    caches = make_prompt_cache(model)
    greedy(wrapper, PROMPT, 1, prompt_cache=caches, prefill_step_size=20)
    caches[0].model_cache.trim(30)
    mx.eval(last_logits(model, text(30, 1), caches))
    assert mx.allclose(kept[1][0, -1], last_logits(small(name), PROMPT[:40]), atol=1e-4)


def test_passes_whose_logits_are_used_attend_in_every_layer(attached, calls):
    model, guide = attached("llama"), attached("llama", 1)
    calls.clear()

    def guided(_, logits):
        return logits + last_logits(guide, PROMPT, make_prompt_cache(guide))

    greedy(model, [1], 0, logits_processors=[guided])
    fed(model, PROMPT)
    assert calls == [0, 1] * 2


def test_speculation_skips_in_its_prompt_and_not_in_checking_drafts(attached, calls):
    models = attached("llama"), small("llama", 1)
    calls.clear()
    steps = speculative_generate_step(mx.array(PROMPT), *models, num_draft_tokens=10)
    assert [next(steps)[0] for _ in range(3)] == greedy(small("llama"), PROMPT, 3)
    assert calls[:4] == [0, "gather", 0, 1]


def test_a_ragged_batch(attached, calls):
    generator, prompts = BatchGenerator(attached("llama"), max_tokens=3), [PROMPT, PROMPT[:25]]
    calls.clear()
    replies = {uid: [] for uid in generator.insert(prompts)}
    while responses := generator.next_generated():
        for response in responses:
            replies[response.uid].append(response.token)
    generator.close()
    assert calls == [0, "gather"]
    assert [*replies.values()] == [greedy(small("llama"), prompt, 3) for prompt in prompts]
