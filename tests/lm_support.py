"""What the tests of the mlx-lm adapter share."""

import functools
import random

import mlx.core as mx
import tiny_models
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

PROMPT = [(7 * i + 3) % 90 for i in range(60)]


def greedy(model, prompt, n=12, **options):
    return [token for token, _ in generate_step(mx.array(prompt), model, max_tokens=n, **options)]


def fed(model, tokens, **options):
    caches = make_prompt_cache(model, **options)
    mx.eval(model(mx.array([tokens]), cache=caches))
    return caches


def text(n, seed=0):
    return random.Random(seed).choices(range(90), k=n)


def small(name, seed=0, **changes):
    """Two layers, for tests that run many passes. Nothing detaches it."""
    kinds = (
        {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]} if name == "lfm2" else {}
    )
    return tiny_models.build(name, seed, **{"num_hidden_layers": 2} | kinds | changes)


def last_logits(model, tokens, caches=None):
    return model(mx.array([tokens]), cache=caches)[0, -1]


def assert_continues(model, caches, held, more=(5, 6), tolerance=1e-4):
    """The caches hold just the tokens `held`, going by a pass with no cache."""
    got, wanted = last_logits(model, [*more], caches), last_logits(model, [*held, *more])
    assert mx.abs(got - wanted).max().item() < tolerance


def merged(rows):
    return [layers[0].merge(layers) for layers in zip(*rows, strict=True)]


@functools.cache
def _by_shape(norm_class):
    def call(self, x):
        return norm_class.__call__(self, x) * (1 + 2e-6 * ((3 * x.shape[0] + x.shape[1]) % 11))

    return type(norm_class.__name__, (norm_class,), {"__call__": call})


def rounding_by_shape(model):
    """A GPU picks kernels by shape, and so rounds by it. The CPU hardly does, so add that."""
    norms = [part for part in model.modules() if type(part).__name__ == "RMSNorm"]
    assert norms
    for norm in norms:
        norm.__class__ = _by_shape(type(norm))
    return model
