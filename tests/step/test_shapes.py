"""The attention shapes of real models, each on the tiling that it gets."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from attention_pair import Pair, error
from support import BF16, F16, F32, assert_holds, new_cache, to_mlx
from sweeps import one_in

from kvcache import targets

BITS_4, BITS_8 = ({"key_bits": bits, "value_bits": bits} for bits in (4, 8))
LATENT = {"dims": (512, 64), "latent": True}

# Each row costs a compilation, so formats and placements are spread over the shapes.
CASES = {
    "glm-4.7-flash": (LATENT | {"heads": (20, 1), "paged": True}, 1),
    "deepseek, 4 bits": (LATENT | BITS_4 | {"heads": (40, 1)}, 1),
    "latent, float32": (LATENT | {"heads": (3, 1), "dtype": F32, "key_bits": 8, "window": 99}, 4),
    "gemma 4 global": ({"dims": (512, 512), "heads": (16, 2)}, 4),
    "qwen3.6, 8 bits": (BITS_8 | {"dims": (256, 256), "heads": (6, 1), "paged": True}, 3),
    "gpt-oss": ({"dims": (64, 64), "heads": (16, 2), "window": 128, "dtype": F16}, 4),
    "llama 3, a chunk": ({"dims": (128, 128), "heads": (4, 1)}, 17),
    "widest": ({"dims": (576, 576), "heads": (2, 1), "dtype": F32}, 1),
    "one head, 4 bits": (BITS_4 | {"dims": (80, 560), "heads": (9, 1)}, 1),
}


@pytest.mark.parametrize("name", one_in(3, list(CASES)))
def test_a_real_shape_is_fused_and_right(kernels, monkeypatch, name):
    options, n = CASES[name]
    options = dict(options)
    make = partial(new_cache, paged=options.pop("paged", False))
    n_old = targets.resolve(kernels).tuning.whole_row + 142  # split, by the target's own tuning
    pair = Pair(make, n_rows=2, capacity=2048, **options)
    pair.append(n_old, [n_old, 5])
    monkeypatch.delattr(mx.fast, "scaled_dot_product_attention")
    pair.check(n)
    pair.check(n, [0, 1])
    assert_holds(pair.cache, pair.reference)


@pytest.mark.parametrize("window", [None, 20])
def test_latent_attention_on_every_path(make, window):
    pair = Pair(make, (32, 16), (3, 1), n_rows=2, latent=True, window=window)
    for n, lengths in ((70, [70, 3]), (1, None), (2, [0, 2])):
        pair.check(n, lengths)
    assert_holds(pair.cache, pair.reference)


def test_a_long_call_with_no_tokens_gives_zeros(target):
    pair = Pair(new_cache)
    pair.append(3)
    assert not pair.attend(12, [0])[0].any()
    assert pair.cache.offsets == [3]


def test_scores_that_rise_along_the_row(kernels):
    """Each block then rescales all that was summed before it."""
    pair = Pair(new_cache, (128, 128), (4, 1))
    queries, keys, values = pair.tokens(317)
    keys += (np.arange(317)[:, None] / 150).astype(BF16)
    pair.cache.append(0, to_mlx(keys[:, :, :300]), to_mlx(values[:, :, :300]))
    pair.reference.append(0, keys[:, :, :300], values[:, :, :300])
    tokens = [x[:, :, 300:] for x in (np.abs(queries), keys, values)]
    assert error(*pair.attend(17, tokens=tokens)) < 0.005


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["deepseek, 4 bits", "qwen3.6, 8 bits", "llama 3, a chunk"])
@pytest.mark.parametrize("spread", [1, 4])
def test_error_is_within_one_and_a_half_times_stock_attentions(kernels, name, spread):
    """Stock attention is taken at its best: in float32, on the rows that read() gives."""
    options, n = CASES[name]
    options = dict(options)
    pair = Pair(partial(new_cache, paged=options.pop("paged", False)), **options)
    pair.append(200)
    queries, *new = pair.tokens(n)
    queries = (queries * spread).astype(BF16)
    got, wanted = pair.attend(n, tokens=[queries, *new])
    keys, values = (x.astype(mx.float32) for x in pair.cache.read(0))
    if pair.latent:
        keys, values = mx.concatenate([keys, values], axis=-1), keys
    stock = mx.fast.scaled_dot_product_attention(
        to_mlx(queries).astype(mx.float32), keys, values, scale=keys.shape[3] ** -0.5, mask="causal"
    )
    assert error(got, wanted) <= 1.5 * error(stock.astype(mx.bfloat16), wanted)


@pytest.mark.parametrize(("window", "keep"), [(None, 0), (1, 0), (9, 4), (33, 0), (70, 50)])
def test_threadgroups_that_share_out_a_calls_queries(target, window, keep):
    """With 3 heads to a group, a query's columns also straddle two threadgroups."""
    pair = Pair(new_cache, heads=(3, 1), n_rows=2, window=window, keep=keep, rollback=64)
    for n, lengths in ((64, [64, 12]), (40, [11, 40]), (64, None)):
        pair.check(n, lengths)
    pair.check(30, [30, 8], append=False)
