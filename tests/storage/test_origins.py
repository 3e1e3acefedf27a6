"""Rows are found only under the weights and the namespace that made them, and before a clear()."""

import threading

import emulator
import mlx.core as mx
import pytest
from engine import Engine, text
from support import feed, held, numbered

from kvcache import KVCache, KVCacheError

TOKENS = text(0, 40)


@pytest.fixture
def engine():
    return Engine(2**20, weights="one")


def filled(engine, namespace=None):
    return engine.feed(engine.pool.open(namespace=namespace)[0], TOKENS)


def found(pool, namespace=None):
    return pool.lookup([*TOKENS, 1], namespace=namespace).n_reused


WAYS = {
    "itself": lambda cache, path: cache,
    "a fork": lambda cache, path: cache.fork([0]),
    "a batch": lambda cache, path: KVCache.join([cache.pool.open()[0], cache]).fork([1]),
    "arrays": lambda cache, path: KVCache.from_arrays(cache.to_arrays(), pool=cache.pool),
    "a file": lambda cache, path: cache.save(path) or KVCache.load(path, pool=cache.pool),
    "two files": lambda cache, path: (
        cache.save(path) or KVCache.load(path).save(path) or KVCache.load(path, pool=cache.pool)
    ),
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@every_way
@pytest.mark.parametrize("namespace", ["a", ("model", 1), object()])
def test_a_namespace_stays_with_its_rows(engine, way, namespace, tmp_path):
    engine.pool.release(way(filled(engine, namespace), tmp_path / "a"), TOKENS)
    assert found(engine.pool) == 0
    assert found(engine.pool, namespace) == 40 or type(namespace) is object


@every_way
@pytest.mark.parametrize("cleared", [(), ("a",), ("b",)])
def test_what_was_live_across_a_clear_is_never_stored(engine, way, cleared, tmp_path):
    cache = filled(engine, "a")
    engine.pool.clear(*cleared)
    engine.pool.release(way(cache, tmp_path / "a"), TOKENS)
    assert found(engine.pool, "a") == 40 * (cleared == ("b",))
    engine.pool.release(filled(engine, "a"), TOKENS)
    assert found(engine.pool, "a") == 40


def test_a_cache_that_starts_again_after_a_clear_is_stored(engine):
    cache = filled(engine)
    engine.pool.clear()
    cache.reset()
    engine.pool.release(engine.feed(cache, TOKENS), TOKENS)
    assert found(engine.pool) == 40


@every_way
def test_rows_are_found_only_under_their_weights(engine, way, tmp_path):
    cache, pool = filled(engine), engine.pool
    pool.weights = "two"
    pool.release(way(cache, tmp_path / "a"), TOKENS)
    assert found(pool) == 0
    pool.weights = "one"
    assert found(pool) == 40


def test_rows_of_mixed_weights_are_found_under_neither(engine):
    cache, pool = engine.feed(engine.pool.open()[0], TOKENS[:20]), engine.pool
    pool.weights = "two"
    pool.release(engine.feed(cache, TOKENS), TOKENS)
    assert found(pool) == 0
    pool.weights = "one"
    assert found(pool) == 0


def test_a_file_of_other_weights_is_not_stored_under_these(engine, tmp_path):
    filled(engine).save(tmp_path / "a")
    for name, n_found in (("one", 40), ("two", 0)):
        pool = Engine(2**20, weights=name).pool
        pool.release(KVCache.load(tmp_path / "a", pool=pool), TOKENS)
        assert found(pool) == n_found


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("in_a_step", [False, True])
def test_a_thread_that_fails_between_layers_blocks_nobody(make, in_a_step):
    cache = feed(make(n_layers=2), [1, 2], 2)
    other = cache.fork()

    def forward():
        cache.attend(0, *[numbered([3])] * 3)
        raise RuntimeError

    thread = threading.Thread(target=lambda: cache.run_step(forward) if in_a_step else forward())
    thread.start()
    thread.join()
    assert held(feed(other, [4], 2), 1) == [1, 2, 4]
    lazy = cache.target == "ops" or not emulator.USABLE  # The emulator runs each launch at once.
    if cache.pool is None and not in_a_step and lazy:
        for _ in range(2):
            with pytest.raises(KVCacheError, match="Another thread left this cache in mid-step"):
                cache.trim(0)
    else:
        cache.trim(0)
        assert held(feed(cache, [5], 2), 0) == [1, 2, 5]


def test_a_transform_around_one_layer_is_refused_and_changes_nothing(make):
    cache, x = feed(make(n_layers=3), [1], 3), numbered([2])
    cache.append(0, x, -x)
    with pytest.raises(KVCacheError, match=r"under mx\.compile"):
        mx.compile(lambda y: cache.attend(1, y, y, -y))(x)
    for layer in (1, 2):
        cache.append(layer, x, -x)
    assert [held(cache, layer) for layer in range(3)] == [[1, 2]] * 3
