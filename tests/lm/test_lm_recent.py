"""attach(recent=n), on each way that a model reaches its keys."""

from itertools import pairwise

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

from kvcache.lm import attach

TOKENS = mx.arange(100)[None] * 7 % 50
BITS = {"key_bits": 4, "value_bits": 4}


def logits(model, *cuts):
    caches, edges = make_prompt_cache(model), [0, *cuts, TOKENS.shape[1]]
    parts = [model(TOKENS[:, a:b], cache=caches) for a, b in pairwise(edges)]
    return mx.concatenate(parts, axis=1)


@pytest.mark.sweep
@pytest.mark.parametrize("pool", [{}, {"max_bytes": "16 MiB"}], ids=["contiguous", "paged"])
@pytest.mark.parametrize("name", ["gemma3_text", "gemma3n", "deepseek_v3"])
def test_a_ring_as_long_as_the_text_gives_the_stock_logits(build, name, pool):
    model = build(name)
    stock = logits(model)
    attach(model, target="ops", **BITS)
    lost = mx.abs(logits(model) - stock).max()
    attach(model, target="ops", recent=100, **BITS, **pool)
    assert mx.abs(logits(model, 3, 4, 84) - stock).max() < lost / 100


def test_recent_is_refused_where_it_would_do_nothing(build):
    with pytest.raises(ValueError, match="Give `key_bits`"):
        build(recent=64)
    with pytest.raises(ValueError, match="attends by itself"):
        build("plamo", recent=64, **BITS)
