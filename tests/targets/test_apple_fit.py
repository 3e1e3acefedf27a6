"""The kernels against an Apple GPU's limits. scripts/check_apple_fit.py tries many more shapes."""

import itertools
from functools import cache

import mlx.core as mx
import pytest
from emulator import proxy
from emulator.attention_variants import Variant

from kvcache.spec.formats import Format
from kvcache.targets import tuning
from kvcache.targets.tiling import tiling_for


def shape(dim, bits=None, value_dim=None, dtype=mx.bfloat16):
    return Format(dtype, dim, value_dim or dim, bits, bits)


@cache
def cost_of(variant):
    return proxy.cost_of(variant.sources()[0])


LLAMA = Variant(shape(128), 4)
AT_4_BITS = [Variant(shape(128, 4), 4), Variant(shape(256, 4), 8)]
MODELS = [
    LLAMA,
    Variant(shape(128), 4, 64, paged=False),
    Variant(shape(128, dtype=mx.float32), 1, history=1),
    Variant(shape(64), 8, 4, extras=True),
    Variant(shape(256), 6, 4),
    Variant(shape(256, 8, dtype=mx.float16), 8, history=1),
    Variant(shape(512), 8, paged=False, history=1),
    Variant(shape(512), 8, 4),
    Variant(shape(512, value_dim=64), 20, latent=True),
    Variant(shape(512, 4, 64), 128, latent=True),
    *AT_4_BITS,
]


@pytest.mark.parametrize("variant", MODELS, ids=str)
def test_a_real_models_kernel_fits(variant):
    assert cost_of(variant).fits, str(cost_of(variant))


def test_the_merge_fits():
    assert proxy.cost_of(LLAMA.sources()[1]).fits


@pytest.mark.parametrize(("variant", "most"), [(LLAMA, 6), *((v, 19) for v in AT_4_BITS)], ids=str)
def test_lane_cycles_for_each_byte(variant, most):
    per_byte = 32 * cost_of(variant).lane_cycles / (16 * variant.format.record_bytes)
    products = 8 * (variant.format.key_dim + variant.format.value_dim)
    assert products / variant.format.record_bytes < per_byte <= most


@pytest.mark.parametrize(
    ("right", "wrong", "field"),
    [
        ("KV_COLUMNS 8", "KV_COLUMNS 24", "spilled_bytes"),
        ("workspace[kv::WORKSPACE]", "workspace[2048]", "threadgroup_bytes"),
    ],
)
def test_a_kernel_that_does_not_fit_is_caught(right, wrong, field):
    cost = proxy.cost_of(LLAMA.sources()[0].replace(right, wrong))
    assert not cost.fits and getattr(cost, field) > getattr(cost_of(LLAMA), field)


@pytest.mark.parametrize("cuda", [False, True], ids=["metal", "cuda"])
def test_16_columns_share_one_read_of_the_history(cuda):
    sizes = [(dim, dim, False) for dim in (64, 80, 96, 128, 192, 256, 512)] + [(512, 64, True)]
    for (dim, value_dim, latent), bits in itertools.product(sizes, (None, 8, 4)):
        default = tuning.CUDA if cuda else tuning.METAL
        tiling = tiling_for(default, shape(dim, bits, value_dim), latent, 16, False, cuda)
        assert tiling.columns == 16


@pytest.mark.parametrize(("kv_heads", "least_threads"), [(8, 16_384), (2, 4_096)])
def test_a_row_of_1024_tokens_is_spread_over_the_cores(kv_heads, least_threads):
    simdgroups = tuning.METAL.simdgroups
    _, [n_splits], _ = tuning.split_history(tuning.METAL, [1024], kv_heads, simdgroups)
    assert kv_heads * n_splits * 32 * simdgroups >= least_threads
