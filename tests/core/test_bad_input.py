"""Bad input gets an error that names it, and leaves the cache as it was."""

import mlx.core as mx
import numpy as np
import pytest
from support import SMALL, feed, held, new_cache, numbered

from kvcache import KVCache, Pool
from kvcache.spec.sizes import memory_size

X = numbered([1, 2])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *(
            ({name: 0}, ValueError, f"`{name}` must be at least 1, not 0")
            for name in (*SMALL, "capacity")
        ),
        *(
            ({name: -1}, ValueError, f"`{name}` must be at least")
            for name in ("window", "keep", "rollback")
        ),
        *(({name: 0}, ValueError, f"`{name}`") for name in ("reserve", "batch_size", "value_dim")),
        ({"head_dim": 64.0}, TypeError, "`head_dim` must be an integer, not 64.0"),
        ({"n_layers": True}, TypeError, "`n_layers` must be an integer"),
        ({"n_layers": 10**9}, ValueError, "at most 4,096"),
        ({"window": "8"}, TypeError, "`window` must be an integer"),
        ({"window": [4, 4]}, ValueError, "2 entries for 1 layers"),
        ({"keep": 2}, ValueError, "needs a sliding layer"),
        ({"keep": 4, "window": 4}, ValueError, "must be below the window of 4"),
        ({"dtype": mx.int8}, ValueError, "`dtype` must be"),
        ({"dtype": "bfloat16"}, TypeError, "`dtype` must be"),
        ({"target": "tpu"}, ValueError, "not 'tpu'"),
        ({"capacity": 2**30, "batch_size": 4096}, ValueError, "needs 512.0 TiB of memory"),
        ({"capacity": 10**13}, ValueError, "at most 1,073,741,824"),
    ],
)
def test_construction(options, error, message):
    with pytest.raises(error, match=message):
        KVCache(**SMALL | options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.append(1, X, X), IndexError, "no layer 1"),
        (lambda c: c.append(-1, X, X), IndexError, "no layer -1"),
        (lambda c: c.append(0.0, X, X), TypeError, "`layer` must be an integer"),
        (lambda c: c.append(0, X[0], X), ValueError, r"`keys` has shape \[2, 2, 16\]"),
        (lambda c: c.append(0, X, X[:, :, :1]), ValueError, r"`values` .* takes \[1, 2, 2, 16\]"),
        (lambda c: c.append(0, X[..., :8], X), ValueError, r"takes \[1, 2, any, 16\]"),
        (lambda c: c.append(0, X.astype(mx.int32), X), TypeError, "must hold floats"),
        (lambda c: c.append(0, np.zeros(X.shape), X), TypeError, "not ndarray"),
        (lambda c: c.append(0, None, None), TypeError, "`keys` must be an mx.array"),
        (lambda c: c.append(0, X, X, [3]), ValueError, "`lengths` must be at most 2, not 3"),
        (lambda c: c.append(0, X, X, [-1]), ValueError, "at least 0"),
        (lambda c: c.append(0, X, X, [1, 1]), ValueError, "2 entries for 1 rows"),
        (lambda c: c.attend(0, X, X), TypeError, "`values` must be an mx.array"),
        (lambda c: c.attend(0, None, X, X), TypeError, "`queries` must be an mx.array"),
        (lambda c: c.attend(0, numbered([1, 2], heads=3), X, X), ValueError, "not a multiple"),
        (lambda c: c.attend(0, X[:, :, :1], X, X), ValueError, "`queries` has shape"),
        (lambda c: c.attend(0, X, X, X, scale=float("nan")), ValueError, "`scale` must be finite"),
        (lambda c: c.attend(0, X, X, X, softcap=0), ValueError, "`softcap` must be above 0"),
        (lambda c: c.attend(0, X, X, X, softcap=1e-46), ValueError, "above 0 in float32"),
        (lambda c: c.attend(0, X, X, X, scale=10**400), ValueError, "`scale` must be finite"),
        (lambda c: c.attend(0, X, X, X, sinks=mx.zeros((3,))), ValueError, "`sinks` has shape"),
        (lambda c: c.read(0, row=1), IndexError, "no row 1"),
        (lambda c: c.trim(-1), ValueError, "at least 0"),
        (lambda c: c.trim(1.5), TypeError, "must be an integer"),
        (lambda c: c.reset(4), IndexError, "no row 4"),
        (lambda c: c.fork([1]), IndexError, "no row 1"),
        (lambda c: c.fork([]), ValueError, "at least 1"),
        (lambda c: c.fork(0), TypeError, "list of row numbers"),
        (lambda c: c.save("unwritten", {"n": 1}), TypeError, "strings to strings"),
    ],
)
def test_calls(make, call, error, message):
    cache = feed(make(), [5, 6])
    with pytest.raises(error, match=message):
        call(cache)
    assert held(feed(cache, [7])) == [5, 6, 7]


def test_growth_beyond_the_device_is_refused_and_changes_nothing(target):
    cache = feed(new_cache(batch_size=512), [1])
    with pytest.raises(ValueError, match="of memory, but the device has"):
        cache.capacity = 2**30
    assert cache.capacity == 512
    cache = feed(new_cache(batch_size=512, capacity=2**30, reserve=1), [1])
    huge = mx.broadcast_to(mx.zeros((), mx.bfloat16), (512, 2, 2**24, 16))
    with pytest.raises(ValueError, match="of memory, but the device has"):
        cache.append(0, huge, huge)
    assert held(feed(cache, [2])) == [1, 2]


def test_an_unknown_target_in_the_environment(monkeypatch):
    monkeypatch.setenv("KVCACHE_TARGET", "gpu")
    with pytest.raises(ValueError, match=r"\$KVCACHE_TARGET must be"):
        new_cache()


@pytest.mark.parametrize(
    ("text", "n_bytes"),
    [
        ("16GB", 16e9),
        ("16 GiB", 2**34),
        ("16g", 16e9),
        (" 1.5mb ", 1.5e6),
        ("4096", 4096),
        (1e6, 1e6),
    ],
)
def test_sizes(text, n_bytes):
    assert memory_size("size", text) == n_bytes


@pytest.mark.parametrize("size", ["", "GB", "16 bananas", "-1GB", "1,5GB", 0, 100, "900 TB"])
def test_bad_pool_sizes(size):
    with pytest.raises(ValueError, match="max_bytes"):
        Pool(**SMALL, max_bytes=size)
