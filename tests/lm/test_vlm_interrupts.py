"""Ctrl-C in a pass that has an image."""

import copy

import pytest
import tiny_vlms
from interrupts import PACKAGE, interrupt_everywhere
from mlx_vlm.models.cache import make_prompt_cache
from tiny_vlms import fed, prompt
from vlm_architectures import TEXT, agree, attached, decoded

import kvcache.lm


@pytest.mark.parametrize(("name", "start"), [("gemma4", (TEXT[:3], 1, TEXT[:2])), ("qwen3_5", ())])
def test_the_cache_and_its_positions_are_as_before_or_as_after(name, start):
    model, more = tiny_vlms.build(name), (TEXT[:1], 2, TEXT[:2])
    wanted = {}
    for parts in start, start + more:
        logits = fed(model, prompt(name, *parts, [5]))[0]
        wanted[len(logits) - 1] = logits[-1]

    def recover(caches):
        kvcache.lm.trim(caches, 0)
        (offset,) = caches[0].model_cache.offsets
        assert agree(decoded(model, caches, [5]), wanted[offset])

    with attached(model, target="ops", rollback=32):
        base, asked = make_prompt_cache(model.language_model), prompt(name, *more)
        if start:
            fed(model, prompt(name, *start), base)
        within = f"{PACKAGE}/lm", f"{PACKAGE}/model"
        n_points = interrupt_everywhere(
            lambda: copy.deepcopy(base), lambda c: fed(model, asked, c), recover, None, within, 60
        )
    assert n_points > 300
