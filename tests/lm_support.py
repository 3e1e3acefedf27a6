"""What the tests of the mlx-lm adapter share."""

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

PROMPT = [(7 * i + 3) % 90 for i in range(60)]


def greedy(model, prompt, n=12, **options):
    return [token for token, _ in generate_step(mx.array(prompt), model, max_tokens=n, **options)]


def fed(model, tokens, **options):
    caches = make_prompt_cache(model, **options)
    mx.eval(model(mx.array([tokens]), cache=caches))
    return caches
