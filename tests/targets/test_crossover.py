"""The race of fused attention against gathering, on a clock of the test's own."""

import mlx.core as mx
import pytest
from support import feed, new_cache

from kvcache import capture
from kvcache.step import crossover
from kvcache.targets import kernels, memo, race, selftest, timing


class Clock:
    """A step by gathering takes 1, and a fused one `fused(n_queries)`."""

    def __init__(self):
        self.now, self.raced, self.fused = 0.0, [], lambda n: 1.0


@pytest.fixture
def clock(automatic, monkeypatch):
    clock, step = Clock(), crossover._Side.step

    def timed(side, arrays):
        n_queries = arrays[0][0].shape[2]
        is_fused = isinstance(getattr(side.attend, "__self__", None), kernels._Fused)
        clock.now += clock.fused(n_queries) if is_fused else 1
        clock.raced.append(n_queries)
        return step(side, arrays) if len(clock.raced) <= 2 else []

    for name in ("check_storage", "check_attention", "check_ordering"):
        monkeypatch.setattr(selftest, name, lambda *args, **options: None)
    for name, value in (("LEAST_HISTORY", 32), ("_MOST_HISTORY", 32), ("_LAYERS", 1)):
        monkeypatch.setattr(crossover, name, value)
    monkeypatch.setattr(race, "run", lambda *args: 0.5)
    monkeypatch.setattr(crossover._Side, "step", timed)
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    return clock


def attend(step, x):
    return step.attend(0, x, x, x)


def gathers(n_tokens, n_held=40, **options):
    cache, captured = feed(new_cache(**options), range(n_held)), capture(attend)
    captured(cache.prepare(n_tokens), mx.ones((len(cache.offsets), 2, n_tokens, 16), mx.bfloat16))
    return "gathers" in captured.reason


@pytest.mark.parametrize(
    ("options", "least"),
    [({}, 21), ({"paged": True}, 2), ({"paged": True, "window": 36}, 5), ({"key_bits": 8}, 64)],
)
def test_calls_gather_from_the_length_that_clearly_lost(clock, restart, options, least):
    clock.fused = lambda n: 1.2 if n < least else 1.3
    for _ in range(2):
        assert gathers(least, **options) and not gathers(least - 1, **options)
        clock.fused = lambda n: pytest.fail("A later process raced again.")
        restart()


def test_a_win_at_the_longest_call_ends_the_race(clock, automatic):
    assert not gathers(2) and not gathers(64)
    assert set(clock.raced) == {automatic.tuning.most_queries}


def test_each_shape_format_and_placement_has_its_own_result(clock):
    assert not gathers(2)
    clock.fused = lambda n: 2
    assert gathers(2, paged=True) and gathers(2, dtype=mx.float16) and gathers(2, window=36)
    assert not gathers(2, batch_size=2, capacity=99)


def test_decoding_short_rows_and_named_targets_never_race(clock, automatic):
    clock.fused = lambda n: 2
    assert not (gathers(1) or gathers(2, n_held=29) or gathers(2, target=automatic.name))
    assert clock.raced == []


def test_where_nothing_can_be_remembered_nothing_races(clock):
    memo.folder().parent.write_text("a file, where the folder should be")
    clock.fused = lambda n: 2
    assert not gathers(2) and clock.raced == []


def test_a_race_without_room_is_not_run_by_a_later_process(clock, restart, monkeypatch):
    clock.fused = lambda n: 2
    with monkeypatch.context() as patch:
        patch.setattr(crossover, "free_memory", lambda: 0)
        assert not gathers(2)
    restart()
    assert not gathers(2)


def test_of_two_processes_that_race_at_once_both_follow_the_first(clock, restart, monkeypatch):
    def overtaken(*args):
        monkeypatch.setattr(crossover, "_race", lambda *args: 3)
        assert gathers(3)
        restart()
        return 9

    monkeypatch.setattr(crossover, "_race", overtaken)
    assert gathers(3)


@pytest.mark.parametrize("options", [{}, {"paged": True, "window": 36}])
def test_both_sides_of_the_race_do_the_same_work(clock, monkeypatch, options):
    results = []

    def ratio_of(sides, arrays):
        results.extend(side.step(arrays)[0] for side in sides)
        return 1.0

    monkeypatch.setattr(race, "ratio_of", ratio_of)
    gathers(2, **options)
    assert mx.abs(results[0]).max() > 0.3 and mx.allclose(*results, atol=0.03)
