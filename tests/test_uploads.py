"""Integers sent as kernel parameters, as on CUDA."""

import mlx.core as mx
import numpy as np
import pytest
from support import feed, held, numbered

from kvcache import KVCacheError, Pool, targets
from kvcache.targets.carriers import MOST_CARRIED

pytestmark = pytest.mark.usefixtures("kernels", "many_splits")


@pytest.mark.parametrize("zeros", [0, 1, 333])
@pytest.mark.parametrize("n", [1, 19, 20, 21, 299, 300, 301, 600, MOST_CARRIED, MOST_CARRIED + 1])
def test_any_integers_arrive(n, zeros):
    values = np.random.default_rng(n).integers(-(2**31), 2**31, n + zeros, np.int32)
    values[::7], values[1::11], values[2::13] = -(2**31), 2**31 - 1, 0
    values[n - 1], values[n:] = -1, 0
    array = targets.untested(None).upload(values)
    assert array.dtype == mx.int32 and array.tolist() == values.tolist()


def test_only_zeros_arrive():
    assert targets.untested(None).upload(np.zeros(9, np.int32)).tolist() == [0] * 9


def test_the_self_test_notices_if_mlx_tidies_strides(monkeypatch):
    strided = mx.as_strided
    monkeypatch.setattr(targets, "_failures", {})
    monkeypatch.setattr(mx, "as_strided", lambda x, shape, _: strided(x, shape, [0] * len(shape)))
    with pytest.raises(KVCacheError, match="uploaded integers are wrong"):
        targets.resolve(None)


def test_reusing_a_prefix_makes_no_array_on_the_host(monkeypatch):
    """Each would cost CUDA two page faults, which add up in the wait for a first token."""
    pool = Pool(n_layers=2, n_kv_heads=2, head_dim=16, window=[32, None], max_bytes=2**22)
    pool.release(feed(pool.open()[0], range(200), n_layers=2), range(200))
    tokens, made, array = numbered(range(195, 240)), [], mx.array

    class Recording(type):
        def __instancecheck__(cls, x):
            return isinstance(x, array)

        def __call__(cls, *arguments):
            made.append(arguments)
            return array(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(mx, "array", Recording("array", (), {}))
        cache, n_reused = pool.open([*range(195), 0])
        for part in (np.s_[:20], *(np.s_[i : i + 1] for i in range(20, 45))):
            for layer in range(2):
                cache.attend(layer, *[tokens[:, :, part]] * 2, -tokens[:, :, part])
    assert (n_reused, made) == (195, [])
    assert held(cache, 0) == list(range(208, 240)) and held(cache, 1) == list(range(240))
