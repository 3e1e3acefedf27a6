"""Interrupt, at every line, what a program does with an attached model's caches."""

import copy

import mlx.core as mx
from interrupts import interrupt_everywhere
from lm_support import PROMPT, fed, last_logits, merged
from mlx_lm.models.cache import trim_prompt_cache

from kvcache.lm import PromptCache

HELD, ASKED = PROMPT[:20], PROMPT[:22]


def step(tokens):
    return lambda model, caches, stored: model(mx.array([tokens]), cache=caches)


def rebatch(model, caches, stored):
    batch = merged([caches, caches])
    for cache in batch:
        cache.filter([1])
    return [cache.extract(0) for cache in batch]


ACTIONS = [
    (step([7]), [*HELD, 7]),
    (step(PROMPT[:19]), HELD + PROMPT[:19]),
    (lambda model, caches, stored: trim_prompt_cache(caches, 3), HELD[:-3]),
    (rebatch, HELD),
    (lambda model, caches, stored: stored.insert_cache("m", HELD[:-1], caches), HELD),
    (lambda model, caches, stored: stored.fetch_nearest_cache("m", ASKED), HELD),
]


def interrupt_actions(model, seen, sample=1):
    """Afterwards the cache is as before or as after, and so are its fork and the stored prompts."""
    base, stored, wanted, n_interrupts = fed(model, HELD), PromptCache(), {}, 0
    stored.insert_cache("m", HELD[:10], fed(model, HELD[:10]))

    def check(caches, *sequences):
        (held,) = {tuple(s) for s in sequences if len(s) == caches[0].model_cache.offsets[0]}
        if held not in wanted:
            wanted[held] = last_logits(model, [*held, 5])
        assert mx.abs(last_logits(model, [5], caches) - wanted[held]).max().item() < 1e-4

    for action, after in ACTIONS:

        def recover(caches, after=after):
            trim_prompt_cache(caches, 0)
            check(caches, HELD, after)

        n_interrupts += interrupt_everywhere(
            lambda: copy.deepcopy(base),
            lambda c, act=action: act(model, c, stored),
            recover,
            seen,
            sample=sample,
        )
        check(copy.deepcopy(base), HELD)
        caches, rest = stored.fetch_nearest_cache("m", ASKED)
        check(caches, ASKED[: -len(rest)])
    return n_interrupts
