"""The kernels for sparse layers and recent tokens, against Metal's rules and Apple's limits."""

import re
from functools import partial

import mlx.core as mx
import pytest
from emulator import metal_rules, proxy, sparse_variants
from sweeps import one_in

from kvcache.spec.formats import Format

plain = partial(Format, mx.bfloat16)
SHAPES = {
    "DeepSeek's index": partial(sparse_variants.choosing, 128, 64),
    "Qwen4's index": partial(sparse_variants.choosing, 256, 16, n_queries=64, paged=False),
    "qwen4_exp's index": partial(sparse_variants.choosing, 128, 4, n_queries=64),
    "MiniMax's index": partial(sparse_variants.choosing, 128, 4, summed=False, n_queries=64),
    "DeepSeek's tokens": partial(sparse_variants.chosen, plain(512, 64), 128, latent=True),
    "Qwen4's blocks": partial(sparse_variants.chosen, plain(256, 256, 8, 4), 12, 4, n_queries=64),
    "qwen4_exp's blocks": partial(sparse_variants.chosen, plain(256, 256), 12, 4),
    "MiniMax's blocks": partial(sparse_variants.chosen, plain(128, 128), 16, 128, paged=False),
    "listed rows": partial(sparse_variants.taking, plain(64, 64)),
    "qwen4_exp's groups": partial(sparse_variants.grouping, plain(64, 64), 4),
    "recent tokens": partial(sparse_variants.merging_recent, plain(128, 128, 4, 4)),
}
_checked = set()


@pytest.mark.parametrize("shape", one_in(2, list(SHAPES)))
def test_a_real_models_kernels_obey_metal_and_fit(shape):
    sources = SHAPES[shape]()
    assert sources
    for source in set(sources) - _checked:
        metal_rules.check_variant(source, re.findall(r"\[\[buffer", source), 0)
        metal_rules.check_precedents(source)
        metal_rules.check_names(source)
        metal_rules.check_address_spaces(source)
        assert (cost := proxy.cost_of(source)).fits, str(cost)
        _checked.add(source)
