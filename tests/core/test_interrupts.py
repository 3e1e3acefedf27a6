"""Ctrl-C at every line of every public call."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import pytest
from interrupts import interrupt_everywhere
from support import assert_counts_agree, assert_no_page_is_lost, numbered

from kvcache import KVCache, KVCacheError, Pool, RollbackError

WINDOW, KEEP, N = 20, 2, 74
SHAPE = {"n_layers": 2, "n_kv_heads": 1, "head_dim": 16, "window": [None, WINDOW], "keep": KEEP}
PAGE = 16 * 64
TOKENS = numbered(range(256), heads=1)
NEGATED = -TOKENS


def step(cache, n, how="append", first=None):
    first = cache.offsets[0] if first is None else first
    keys, values = (x[:, :, first : first + n] for x in (TOKENS, NEGATED))
    for layer in range(2):
        if how == "append":
            cache.append(layer, keys, values)
        elif how == "attend":
            cache.attend(layer, keys, keys, values)
        else:
            cache.layer(layer).extend(keys, values)
    return cache


def assert_right(cache):
    """Every sequence here is 0, 1, 2 and so on."""
    for layer, span in enumerate((999, WINDOW - KEEP)):
        for row, n in enumerate(cache.layer(layer).offsets):
            wanted = [*range(min(KEEP, n)), *range(max(n - span, KEEP), n)]
            keys, values = cache.read(layer, row)
            assert keys[0, 0, :, 0].tolist() == wanted == (-values)[0, 0, :, -1].tolist()


def set_up(placement, path):
    """A cache, a fork that shares its pages, and on a pool a stored prefix that shares them too."""
    if placement == "contiguous":
        cache = step(KVCache(**SHAPE, capacity=256, reserve=N + 1), N)
        return SimpleNamespace(pool=None, cache=cache, others=[cache.fork()], path=path)
    options = {"grow": True, "checkpoints": True} if placement == "recurrent" else {}
    pool = Pool(**SHAPE, max_bytes=(16 if placement == "tight" else 40) * PAGE, **options)
    cache = step(step(pool.open(range(N))[0], 40), N - 40)
    if placement == "recurrent":
        pool.checkpoint(cache, [mx.array([N])])
    pool.release(cache.fork(), range(N))
    others = [] if placement == "tight" else [cache.fork()]
    return SimpleNamespace(pool=pool, cache=cache, others=others, path=path)


def check(state, offsets, other_thread):
    cache, pool = state.cache, state.pool
    # First, and from another thread: they owe nothing to a repair.
    other_thread.submit(lambda: [*map(assert_right, state.others)]).result(timeout=20)
    try:
        assert_right(cache)
        cache.fork()  # Refuses in mid-step.
    except KVCacheError as refusal:
        if "consumed" in str(refusal):
            cache = None
        else:
            try:
                cache.trim(0)
            except RollbackError:
                cache.reset()
                offsets = [0]
    if cache is not None:
        assert cache.offsets[0] in offsets
        assert_right(step(cache, 3))
    if pool is not None:
        assert_counts_agree(pool)
        del cache, state.cache, state.others
        hit, n_reused = pool.open(range(200))
        assert hit.checkpoint is None or hit.checkpoint[0].item() == n_reused
        assert_right(hit)
        del hit
        assert_no_page_is_lost(pool)


def shrink(state):
    state.pool.max_bytes = 14 * PAGE


def widen(state):
    state.cache.capacity = 512


def save_and_load(state):
    state.cache.save(state.path)
    state.others.append(KVCache.load(state.path, pool=state.pool))


def join(state):
    state.others.append(KVCache.join([state.cache, state.cache.fork()]))


def release_with_state(state):
    step(state.cache, 3)
    state.pool.checkpoint(state.cache, [mx.array([N + 1])], N + 1)
    state.pool.release(state.cache, range(N + 3), checkpoint=[mx.array([N + 3])], shared=True)


def evict(state):
    del state.cache
    state.cache = step(state.pool.open(namespace="other")[0], 150)


ANYWHERE = {
    "append": (lambda s: step(s.cache, 7), [N, N + 7]),
    "attend": (lambda s: step(s.cache, 7, "attend"), [N, N + 7]),
    "a long attend": (lambda s: step(s.cache, 61, "attend"), [N, N + 61]),
    "extend": (lambda s: s.cache.run_step(step, s.cache, 2, "extend"), [N, N + 2]),
    "trim": (lambda s: s.cache.trim(12), [N, N - 12]),
    "reset": (lambda s: s.cache.reset(), [N, 0]),
    "read": (lambda s: s.cache.read(1), [N]),
    "fork": (lambda s: s.others.append(s.cache.fork([0, 0])), [N]),
    "join": (join, [N]),
    "capacity": (widen, [N]),
    "save and load": (save_and_load, [N]),
}
POOLED = {
    "open": (lambda s: s.others.append(s.pool.open(range(N + 5), reserve=9)[0]), [N]),
    "release": (lambda s: s.pool.release(step(s.cache, 9), range(N + 9)), [N, N + 9]),
    "reserve": (lambda s: (s.pool.lookup(range(9)), s.pool.reserve(s.cache, 30)), [N]),
    "clear": (lambda s: s.pool.clear(), [N]),
    "max_bytes": (shrink, [N]),
}
CASES = {
    "contiguous": ANYWHERE,
    "pooled": ANYWHERE | POOLED,
    "tight": {"recycling": ANYWHERE["a long attend"], "eviction": (evict, [0, 150])},
    "recurrent": {
        "checkpoints": (release_with_state, [N, N + 3]),
        "growth": (lambda s: step(s.cache, 150), [N, N + 150]),
        "open": POOLED["open"],
        "shrinking": (lambda s: (s.others.clear(), s.cache.trim(16), s.pool.clear()), [N, N - 16]),
    },
}


@pytest.fixture
def other_thread():
    thread = ThreadPoolExecutor(1)
    yield thread
    thread.shutdown(wait=False)  # It may be stuck on a lock, if the test failed.


def interrupt_cases(placement, seen, tmp_path, other_thread, in_full=()):
    """What calls have in common is interrupted under the first of them, unless named `in_full`."""
    for name, (action, offsets) in CASES[placement].items():

        def checked(state, offsets=offsets):
            if not hasattr(state, "cache"):
                state.cache = state.pool.open()[0]
            check(state, offsets, other_thread)

        fresh = set() if name in in_full else seen
        yield interrupt_everywhere(
            lambda: set_up(placement, tmp_path / "saved"), action, checked, fresh, sample=12
        )


@pytest.mark.parametrize("placement", CASES)
def test_an_interrupt_leaves_each_cache_right_or_refusing(
    placement, tmp_path, other_thread, monkeypatch
):
    monkeypatch.setenv("KVCACHE_TARGET", "ops")
    in_full = "trim", "release", "open"
    assert all(interrupt_cases(placement, set(), tmp_path, other_thread, in_full))


def test_an_interrupt_on_the_kernels_does_too(kernels, tmp_path, other_thread):
    seen = set()
    for placement in CASES:
        assert sum(interrupt_cases(placement, seen, tmp_path, other_thread)), placement


def test_a_trim_that_has_not_let_go_of_its_blocks_cannot_write_into_a_forks():
    cache = step(Pool(**SHAPE, max_bytes=40 * PAGE, target="ops").open()[0], 40)
    fork, store = cache.fork(), cache._store
    interrupted = mock.patch.object(store, "deallocate", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        cache.trim(8)
    with pytest.raises(KVCacheError, match="trim was interrupted"):
        step(cache, 3, first=100)
    cache.trim(0)
    step(cache, 3, first=100)
    assert_right(fork)
