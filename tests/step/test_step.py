"""prepare(), a step's calls, and commit()."""

import importlib.metadata
import threading

import mlx.core as mx
import pytest
from interrupts import interrupt_everywhere
from support import feed, held, new_cache, numbered

import kvcache
from kvcache import CacheOverflowError, RollbackError, StepError
from kvcache.spec import lengths as lengths_module
from kvcache.step import planner
from kvcache.step import step as step_module
from kvcache.storage import store


def give(step, positions, layers=(0, 1)):
    x = numbered(positions, len(step.offsets))
    return [step.attend(layer, x, x, -x) for layer in layers]


def test_a_step_gives_what_bare_calls_give(make):
    caches = [feed(make(n_layers=2, window=[None, 6], batch_size=2), range(9), 2) for _ in range(2)]
    queries, keys = (mx.random.normal((2, n, 3, 16), key=mx.random.key(n)) for n in (4, 2))
    step = caches[0].prepare([3, 1])
    assert (step.offsets, step.lengths, step.positions.tolist()) == ((9, 9), (3, 1), [9, 9])
    for layer in range(2):
        wanted = caches[1].attend(layer, queries, keys, -keys, lengths=[3, 1], softcap=3.0)
        assert mx.array_equal(step.attend(layer, queries, keys, -keys, softcap=3.0), wanted)
        again = caches[1].attend(layer, queries, lengths=[3, 1])
        assert mx.array_equal(step.attend(layer, queries), again)
    assert caches[0].mid_step and caches[0].offsets == [9, 9]
    step.commit()
    assert caches[0].offsets == caches[1].offsets == [12, 10] and not caches[0].mid_step


def test_each_row_keeps_what_it_accepted(make):
    cache = feed(make(n_layers=2, window=[None, 4], batch_size=3), range(6), 2)
    step = cache.prepare([3, 2, 3], padded_to=4)
    step.run(give, step, [6, 7, 8, 99])
    with pytest.raises(ValueError, match="`accepted` must be at most 2, not 3"):
        step.commit(3)
    step.commit(mx.array([3, 1, 0]))
    feed(cache, [50], 2)
    assert [held(cache, 1, row) for row in range(3)] == [
        [6, 7, 8, 50],
        [4, 5, 6, 50],
        [3, 4, 5, 50],
    ]


def test_a_ring_that_cannot_give_tokens_back_leaves_the_step_open(make):
    cache = feed(make(window=4, rollback=8), range(6))
    give(step := cache.prepare(12), range(6, 18), [0])
    with pytest.raises(RollbackError, match="must keep 4 of its 12 new tokens, not 3"):
        step.commit(3)
    step.commit(4)
    assert held(cache) == [6, 7, 8, 9]


def test_a_refused_step_changes_nothing(make):
    cache = feed(make(capacity=8), range(6))
    for lengths, error in (3, CacheOverflowError), (-1, ValueError), ([1, 1], ValueError):
        with pytest.raises(error):
            cache.prepare(lengths)
    assert not cache.mid_step and held(feed(cache, [6, 7])) == [*range(8)]


def test_calls_that_do_not_fit_the_step_are_refused():
    cache, x = feed(new_cache(n_layers=2, target="ops"), [0], 2), numbered([1])
    step = cache.prepare(1)
    step.run(give, step, [1], [0])
    for call, message in [
        (lambda: give(step, [1], [0]), "Layer 0 already has"),
        (lambda: step.attend(1, x), "Layer 1 lacks"),
        (lambda: give(step, [1, 2], [1]), "2 tokens in a step of 1.*padded_to"),
        (step.commit, "layer 1 does not"),
        (lambda: cache.prepare(1), "Only 1 of 2 layers"),
        (lambda: cache.append(1, x, x), "mid-step"),
        (cache.fork, "mid-step"),
    ]:
        with pytest.raises(StepError, match=message):
            step.run(call)
    for layer in -1, 2:
        with pytest.raises(IndexError):
            step.run(give, step, [1], [layer])
    step.append(1, x, -x)
    step.commit()
    assert held(cache, 0) == held(cache, 1) == [0, 1]


@pytest.mark.parametrize("end", ["commit", "drop", "trim"])
def test_an_ended_step_is_over(make, end):
    cache = feed(make(), [0])
    give(step := cache.prepare(1), [1], [0])
    cache.trim(0) if end == "trim" else getattr(step, end)()
    later = cache.prepare(1)
    step.drop()  # Not the later one.
    for call in step.commit, lambda: give(step, [2], [0]), lambda: step.attend(0, numbered([1])):
        with pytest.raises(StepError, match="committed or dropped"):
            step.run(call)
    give(later, [3], [0])
    later.commit()
    assert held(cache) == ([0, 1, 3] if end == "commit" else [0, 3])


def test_a_step_on_a_pool_holds_up_no_other_thread_between_its_calls(target):
    cache = feed(new_cache(paged=True, n_layers=2), [0], 2)
    other, step = cache.fork(), cache.prepare(1)
    give(step, [1], [0])
    thread = threading.Thread(target=feed, args=(other, [7], 2))
    thread.start()
    thread.join()
    give(step, [1], [1])
    step.commit()
    assert (held(cache, 1), held(other, 1)) == ([0, 1], [0, 7])


@pytest.mark.parametrize("paged", [False, True])
def test_after_an_interrupt_a_step_is_whole_or_can_be_dropped(paged):
    def set_up():
        return feed(new_cache(paged, n_layers=2, window=[None, 4], target="ops"), range(15), 2)

    def action(cache):
        step = cache.prepare(3)
        step.run(give, step, [15, 16, 17])
        step.commit(2)

    def check(cache):
        cache.trim(0)
        (end,) = cache.offsets
        assert end in (15, 17) and held(feed(cache, [end], 2), 1) == [*range(end - 3, end + 1)]

    own = step_module.__file__, planner.__file__, store.__file__, lengths_module.__file__
    assert interrupt_everywhere(set_up, action, check, within=own, sample=4) > 100


def test_the_version_is_the_installed_one():
    assert kvcache.__version__ == importlib.metadata.version("kvcache")
