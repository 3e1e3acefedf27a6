"""The one method of all benchmarks: sides take turns, and each side's figure is its median.

A suite is a file `suite_NAME.py` whose `run()` yields Results, with its NAME in run.py.
"""

import gc
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import mlx.core as mx
from result import Result

import kvcache
import kvcache.targets

T = TypeVar("T")
K = 1024
ON_GPU = mx.default_device() == mx.gpu
MODE = os.environ.get("KVCACHE_BENCH") or ("real" if ON_GPU else "tiny")
TINY = MODE == "tiny"
"""Sizes that a CPU runs in seconds. They show that a suite works, and their times mean nothing."""
WARMING = MODE == "warm"
"""Real shapes, once each and beside other suites, only to compile."""
if ON_GPU:  # An automatic choice may take `ops`, after a race that other suites disturbed.
    os.environ.setdefault("KVCACHE_TARGET", "metal" if mx.metal.is_available() else "cuda")
    # The self-tests lie outside every timed region, and on CUDA they compile more than is timed.
    assert isinstance(kvcache.targets._failures, dict)
    kvcache.targets._failures = defaultdict(lambda: None)


def share(items: Sequence[T]) -> Sequence[T]:
    """All of a suite's cases, or under --warm this process's part of them: see run.py."""
    part, n_parts = map(int, os.environ.get("KVCACHE_BENCH_PART", "0/1").split("/"))
    return items[len(items) * part // n_parts : len(items) * (part + 1) // n_parts]


def sized(real: T, tiny: T) -> T:
    return tiny if TINY else real


def repeats(n: int) -> int:
    return n if MODE == "real" else 1


@dataclass
class Timing:
    """Microseconds per layer."""

    median: float
    host: float
    """The part spent building and submitting work. Near `median`, the host is the limit."""


def in_turns(*sides: Callable[[], float], rounds: int = 9) -> list[float]:
    """The median of what each side measures of itself. One more round comes first, to warm up."""
    table = [[side() for side in sides] for _ in range(1 + repeats(rounds))]
    return [statistics.median(own) for own in zip(*table[1:], strict=True)]


def stopwatch(action: Callable[[], Any]) -> float:
    """The seconds that it takes to call `action` and evaluate the arrays that it returns."""
    start = time.perf_counter()
    mx.eval(action())
    return time.perf_counter() - start


def seconds(*actions: Callable[[], Any], n: int = 5) -> list[float]:
    return in_turns(*(partial(stopwatch, action) for action in actions), rounds=n)


def decoding_ms(advance: Callable[[], Any], n: int = 4) -> float:
    """The mean of a run of a generator's steps, after two that fill the pipeline."""
    for _ in range(repeats(2)):
        advance()
    start = time.perf_counter()
    for _ in range(repeats(n)):
        advance()
    return (time.perf_counter() - start) * 1e3 / repeats(n)


def time_steps(step: Callable[[], Any], n_layers: int, overlap: bool = True, n: int = 40) -> Timing:
    """The mean of a run of steps, each submitted with async_eval as in mlx-lm's generate_step.

    With `overlap`, a step is built while the one before runs. Steps then end unevenly, so the
    median of single steps could be less than the device needs.
    """
    n, host, previous = repeats(n), 0.0, None
    mx.eval(step())
    start = time.perf_counter()
    for _ in range(n):
        began = time.perf_counter()
        out = step()
        mx.async_eval(out)
        host += time.perf_counter() - began
        mx.eval(previous if overlap else out)
        previous = out if overlap else None
    mx.eval(out)
    return Timing(*(total * 1e6 / n / n_layers for total in (time.perf_counter() - start, host)))


def race(
    steps: Sequence[Callable[[], Any]],
    n_layers: int,
    overlaps: Sequence[bool] = (True, False),
    rounds: int = 5,
    n: int = 8,
) -> list[Timing]:
    """Each step's median run. Overlap does not suit every cache, so each keeps its better way."""

    def median(runs: Sequence[Timing]) -> Timing:
        return sorted(runs, key=lambda run: run.median)[len(runs) // 2]

    table = [
        [[time_steps(step, n_layers, overlap, n) for overlap in overlaps] for step in steps]
        for _ in range(repeats(rounds))
    ]
    return [
        min(map(median, zip(*own, strict=True)), key=lambda run: run.median)
        for own in zip(*table, strict=True)
    ]


def compare(name: str, ours: Timing, peer: Timing, target: float | None, **more: Any) -> Result:
    details = {"our_host_us": ours.host, "peer_host_us": peer.host} | more.pop("details", {})
    return Result(name, ours.median, peer.median, "us", target, details=details, **more)


def memory_budget() -> int:
    info = mx.device_info()
    total = info.get("max_recommended_working_set_size") or info.get("total_memory") or 2**33
    return int(0.6 * total)


def layers_that_fit(layer_bytes: int, most: int = 32) -> int:
    """Layers with storage of their own keep a long history out of the device's caches."""
    return max(2, min(most, memory_budget() // 2 // layer_bytes)) if MODE == "real" else 2


def clean() -> None:
    gc.collect()
    mx.synchronize()
    mx.clear_cache()
    mx.synchronize()  # Only now does CUDA hand the memory to other processes.


def unclaimed_memory() -> int:
    """MLX assumes that it has the whole device, of which other processes may hold a part."""
    return int(0.9 * (mx.device_info().get("free_memory") or memory_budget() / 0.6))


@cache
def copy_bandwidth() -> float:
    """Bytes read plus bytes written per second, by the faster of two copies of a large array."""
    x = mx.random.normal((sized(min(2**28, memory_budget() // 32), 2**16),))
    copies = race([partial(mx.negative, x), partial(kvcache.copy, x)], 1, overlaps=[True])
    return 2 * x.nbytes / (min(timing.median for timing in copies) * 1e-6)


def against_floor(name: str, ours: Timing, live_bytes: int, target: float | None) -> Result:
    """The floor is the time to read a layer's live bytes once, at this run's copy bandwidth."""
    floor = live_bytes / copy_bandwidth() * 1e6
    details = {"our_host_us": ours.host, "live_bytes": live_bytes}
    return Result(name, ours.median, floor, "us", target, "of the memory limit", details)


def size_name(n_tokens: int) -> str:
    return f"{n_tokens // K}K" if n_tokens >= K else str(n_tokens)
