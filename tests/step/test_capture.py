"""A captured function gives the bits of a plain one, from few traces."""

import gc
import weakref
from collections import defaultdict

import emulator
import mlx.core as mx
import pytest
from interrupts import interrupt_everywhere
from support import active_memory, new_cache

import kvcache.targets
from kvcache import KVCache, Pool, StepError, capture
from kvcache.step import capture as capturing
from kvcache.targets import selftest

SHAPE = {"n_layers": 2, "n_kv_heads": 2, "head_dim": 16, "window": [None, 20]}


def model(step, x):
    for layer in range(2):
        rotated = mx.fast.rope(x, 16, traditional=False, base=10, scale=1, offset=step.positions)
        x = step.attend(layer, rotated, rotated, x)
    return {"out": step.attend(1, x)}


def tokens(cache, n):
    key = mx.random.key(sum(cache.offsets))
    return mx.random.normal((len(cache.offsets), 2, n, 16), mx.bfloat16, key=key)


def run(cache, forward, lengths=1, accepted=None):
    step = cache.prepare(lengths)
    out = forward(step, tokens(cache, step.n_tokens))["out"]
    step.commit(accepted)
    return out


def assert_same(caches, captured, *how):
    assert mx.array_equal(run(caches[0], captured, *how), run(caches[1], model, *how))
    assert captured.reason == ""


def fill(cache, n):
    for layer in range(2):
        cache.append(layer, *[tokens(cache, n)] * 2)
    return cache


def test_traces_outlast_growth_joins_and_trims(kernels):
    pool, captured = Pool(**SHAPE, max_bytes="4MB", grow=True), capture(model)
    caches = [fill(pool.open()[0], 14) for _ in range(2)]
    for _ in range(4):
        assert_same(caches, captured)
    small = pool.nbytes
    other = fill(pool.open()[0], 4000)
    assert pool.nbytes > small and other.offsets == [4000]
    for cache in caches:
        cache.trim(3)
    assert_same(caches, captured)
    assert captured.n_traces == 1
    for extra in 3, 30:
        batches = [KVCache.join([cache.fork(), fill(cache.fork(), extra)]) for cache in caches]
        assert_same(batches, captured, [3, 2], [1, 2])
        assert_same(batches, captured, [1, 3])
    assert captured.n_traces == 2


@pytest.mark.parametrize("options", [{"reserve": 16}, {"paged": True, "key_bits": 8}])
def test_a_long_run_takes_few_traces(kernels, many_splits, options):
    caches, captured = [new_cache(**SHAPE, **options) for _ in range(2)], capture(model)
    for _ in range(12):
        assert_same([fill(cache, 22) for cache in caches], captured)
    assert captured.n_traces <= 7


def test_traces_are_bounded_and_keep_no_cache(kernels, monkeypatch):
    monkeypatch.setattr(capturing, "MOST_TRACES", 2)
    captured, before = capture(model), active_memory()
    pool = Pool(**SHAPE, max_bytes="8MB")
    for n_tokens in 1, 2, 3, 1:
        assert_same([fill(pool.open()[0], 5) for _ in range(2)], captured, n_tokens)
        assert 0 < captured.n_traces <= 2
    pool, alive = None, weakref.ref(pool)
    gc.collect()
    assert alive() is None and active_memory() - before < 2**20


def test_what_no_trace_can_serve_runs_plainly_and_says_why(kernels):
    def by_hand(step, x):
        step.append(0, x, x)
        return {"out": step.extend(1, x, x)[0][1]}

    for options, function, n_tokens, why in [
        ({"target": "ops"}, model, 1, '"ops"'),
        ({}, by_hand, 1, "asks for a layer's keys"),
        ({"rollback": 200}, model, 150, "gathers"),
    ]:
        caches, captured = [new_cache(**SHAPE, **options) for _ in range(2)], capture(function)
        got, wanted = run(caches[0], captured, n_tokens), run(caches[1], function, n_tokens)
        assert mx.array_equal(got, wanted) and why in captured.reason


def test_what_a_trace_would_freeze_is_refused(kernels):
    cache = new_cache(**SHAPE)
    step = cache.prepare(1)
    with pytest.raises(StepError, match=r"`offsets`.*frozen"):
        capture(lambda step: step.offsets)(step)
    with pytest.raises(StepError, match="captured function"):
        capture(lambda step: step.commit())(step)
    capture(model)(step, tokens(cache, 1))
    step.commit()
    assert cache.offsets == [1]


def test_a_device_that_reorders_a_trace_runs_uncaptured(kernels, monkeypatch):
    def reordering(function):
        """Gives what the second write stores to the read before it."""
        return lambda *args: [*function(*args)[:2], args[3]]

    target = kvcache.targets.untested(None)
    selftest.check_ordering(target, captured=True)
    monkeypatch.setattr(type(target), "compile", staticmethod(reordering))
    monkeypatch.setattr(kvcache.targets, "_failures", {})
    monkeypatch.setattr(kvcache.targets.Memo, "recall", lambda *_: None)
    assert "a delayed read before a write" in kvcache.targets.why_no_capture(target)
    kvcache.targets._failures = defaultdict(lambda: None, kvcache.targets._failures)
    captured = capture(model)
    run(new_cache(**SHAPE), captured)
    assert "self-test under capture" in captured.reason and not captured.n_traces


def test_traces_outlast_an_interrupt(kernels):
    captured, base = capture(model), fill(new_cache(paged=True, **SHAPE), 3)
    wanted = {3: run(after := base.fork(), model), 4: run(after, model)}

    def check(cache):
        emulator._last_tickets.clear()  # It has run a replay that a GPU would never have started.
        cache.trim(0)
        assert mx.array_equal(wanted[cache.offsets[0]], run(cache, captured))

    interrupt_everywhere(base.fork, lambda c: run(c, captured), check, within=capturing.__file__)
    assert captured.n_traces == 1
