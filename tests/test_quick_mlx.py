"""The multiply that stands in for MLX's under the other tests."""

import mlx.core as mx
import numpy as np
import pytest
import quick_mlx
from support import F32, assert_same_bits, noise


@pytest.mark.skipif(not quick_mlx.USED, reason="MLX runs as it is here")
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_products_are_summed_in_order(orders):
    rng = np.random.default_rng(0)
    for m, k, n in (1, 1, 1), (3, 19, 37), (20, 130, 16):
        a, b = noise(rng, (m, k), F32), noise(rng, (k, n), F32)
        left, right = (
            mx.array(x) if order == "C" else mx.array(x.T.copy()).T
            for x, order in zip((a, b), orders, strict=True)
        )
        assert_same_bits(left @ right, sum(map(np.outer, a.T, b)))
