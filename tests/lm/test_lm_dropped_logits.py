"""A chunk of a prompt needs no attention once every layer has its keys."""

import mlx.core as mx
import pytest
from lm_support import fed, greedy, small, text
from mlx_lm.generate import BatchGenerator, speculative_generate_step
from mlx_lm.models.cache import make_prompt_cache

from kvcache import KVCache
from kvcache.lm.families import latent, replacement

PROMPT = text(40)


@pytest.fixture
def lazy(monkeypatch):
    """The layer of each lazy call from now on, in order."""
    layers, attend = [], KVCache.attend

    def noting(cache, layer, *args, **kwargs):
        layers.extend([layer] * kwargs["lazy"])
        return attend(cache, layer, *args, **kwargs)

    monkeypatch.setattr(KVCache, "attend", noting)
    return layers


@pytest.mark.parametrize("options", [{}, {"max_bytes": "1MB"}], ids=["contiguous", "paged"])
@pytest.mark.parametrize(
    ("name", "changes", "wanted"),
    [
        ("llama", {}, [1]),
        ("gemma2", {}, [1]),
        ("lfm2", {}, [0]),
        ("lfm2", {"layer_types": ["full_attention", "conv"], "full_attn_idxs": [0]}, []),
    ],
    ids=["dense", "replaced", "hybrid", "state after the last attention"],
)
def test_only_the_last_layer_of_a_chunk_is_lazy(
    target, attached, lazy, options, name, changes, wanted
):
    model = attached(name, changes=changes, **options)
    tokens = greedy(model, PROMPT, 3, prefill_step_size=20)
    assert lazy == wanted * 2
    assert tokens == greedy(small(name, **changes), PROMPT, 3)


def test_so_are_the_layers_that_share_its_keys(build, lazy):
    model, wanted = build("gemma4_text", attached=True), greedy(build("gemma4_text"), PROMPT, 3)
    assert greedy(model, PROMPT, 3) == wanted
    last = len(make_prompt_cache(model)) - 1
    assert len(lazy) > 1 and {*lazy} == {last}


def test_a_pass_whose_logits_are_used_is_not(attached, lazy):
    model = attached("llama")
    greedy(model, PROMPT, 1, prompt_cache=(caches := make_prompt_cache(model)))
    lazy.clear()
    model(mx.array([PROMPT]), cache=caches)
    fed(model, PROMPT)
    assert not lazy


def test_speculation_is_lazy_in_its_prompt_and_not_in_checking_drafts(attached, lazy):
    steps = speculative_generate_step(mx.array(PROMPT), attached("llama"), small("llama", 1))
    assert [next(steps)[0] for _ in range(6)] == greedy(small("llama"), PROMPT, 6)
    assert lazy == [1]


def test_a_ragged_batch(attached, lazy):
    model, prompts = attached("llama"), [PROMPT, PROMPT[:25]]
    generator = BatchGenerator(model, max_tokens=3)
    uids = generator.insert(prompts)
    replies = {uid: [] for uid in uids}
    while responses := generator.next_generated():
        for response in responses:
            replies[response.uid].append(response.token)
    generator.close()
    assert {*lazy} == {1}
    assert [*replies.values()] == [greedy(small("llama"), prompt, 3) for prompt in prompts]


def test_the_last_latents_are_not_expanded(attached, monkeypatch):
    model, evaluated, merged = attached("deepseek_v3"), [], latent._merged
    monkeypatch.setattr(replacement, "MOST_FUSED", 4)
    monkeypatch.setattr(latent, "_expands", lambda *_: True)
    monkeypatch.setattr(latent, "_LARGEST_PIECE", 13)
    pieces, async_eval = [], mx.async_eval

    def merging(*parts):
        pieces.append(merged(*parts))
        return pieces[-1]

    def submitting(*arrays):
        evaluated.extend(i for i, piece in enumerate(pieces) if piece[0] is arrays[0])
        async_eval(*arrays)

    monkeypatch.setattr(latent, "_merged", merging)
    monkeypatch.setattr(mx, "async_eval", submitting)
    assert greedy(model, PROMPT, 3) == greedy(small("deepseek_v3"), PROMPT, 3)
    assert (len(pieces), evaluated) == (6, [0, 1, 2])
