"""What the benchmarks share: the shape, the clock, and caches filled to a length."""

import gc
import operator
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx_lm.models import base
from mlx_lm.models import cache as stock

from kvcache import KVCache, copy

KV_HEADS, QUERY_HEADS, HEAD_DIM, LAYERS = 8, 32, 128, 32
TOKEN_BYTES = KV_HEADS * HEAD_DIM * 2 * 2
K = 1024
RAGGED = [512 * (i + 1) for i in range(16)]


@dataclass
class Result:
    """`ratio` is peer / ours, so above 1 is a win, unless `meaning` says otherwise."""

    name: str
    ours: float
    peer: float
    unit: str
    target: float | None = None
    meaning: str = "faster than mlx-lm"
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def ratio(self) -> float:
        return self.peer / self.ours

    @property
    def verdict(self) -> str:
        return "" if self.target is None else "met" if self.ratio >= self.target else "MISSED"


@dataclass
class Timing:
    """Microseconds per layer."""

    median: float
    host: float
    """The part spent building and submitting work. Near `median`, the host is the limit."""
    best: float
    """The median of the quickest round."""


def memory_budget() -> int:
    info = mx.device_info()
    return int(
        0.6 * (info.get("max_recommended_working_set_size") or info.get("total_memory") or 2**33)
    )


def layers_that_fit(layer_bytes: int) -> int:
    return max(2, min(LAYERS, memory_budget() // 2 // layer_bytes))


def clean() -> None:
    gc.collect()
    mx.synchronize()
    mx.clear_cache()


def time_steps(step: Callable[[], Any], n_layers: int, overlap: bool = True, n: int = 40) -> Timing:
    """Steps are submitted with async_eval, as in mlx-lm's generate_step. With `overlap`, a step is
    also built while the one before runs.
    """
    totals, hosts, previous = [], [], None
    for _ in range(n + 3):
        start = time.perf_counter()
        out = step()
        mx.async_eval(out)
        hosts.append(time.perf_counter() - start)
        mx.eval(previous if overlap else out)
        totals.append(time.perf_counter() - start)
        previous = out if overlap else None
    mx.eval(out)
    total, host = (statistics.median(times[3:]) * 1e6 / n_layers for times in (totals, hosts))
    return Timing(total, host, total)


def race(
    steps: Sequence[Callable[[], Any]],
    n_layers: int,
    overlaps: Sequence[bool] = (True, False),
    rounds: int = 6,
    n: int = 12,
) -> list[Timing]:
    """Each contestant's typical time, over rounds in which all take turns.

    A busy host changes speed between rounds, so times are compared only within one: a contestant's
    time is its median ratio to the last contestant, times that one's median. Overlap does not suit
    every cache, so each is run with and without, and keeps the better.
    """
    table = [
        [[time_steps(step, n_layers, overlap, n) for overlap in overlaps] for step in steps]
        for _ in range(rounds)
    ]
    series = [
        min(zip(*own, strict=True), key=lambda mode: statistics.median(t.median for t in mode))
        for own in zip(*table, strict=True)
    ]
    reference = [timing.median for timing in series[-1]]

    def typical(times: list[float]) -> float:
        ratios = map(operator.truediv, times, reference)
        return statistics.median(ratios) * statistics.median(reference)

    return [
        Timing(
            typical([t.median for t in own]),
            typical([t.host for t in own]),
            min(t.best for t in own),
        )
        for own in series
    ]


def noise(n_rows: int, heads: int, n_tokens: int) -> mx.array:
    """Laid out as a model's projections are: [batch, tokens, heads, dim], transposed."""
    x = mx.random.normal((n_rows, n_tokens, heads, HEAD_DIM), mx.bfloat16).swapaxes(1, 2)
    mx.eval(x)
    return x


def fill(cache: KVCache, n_layers: int, lengths: Sequence[int]) -> KVCache:
    size = min(max(lengths), 32 * K // len(lengths))
    keys, values = noise(len(lengths), KV_HEADS, size), noise(len(lengths), KV_HEADS, size)
    for done in range(0, max(lengths), size):
        for layer in range(n_layers):
            cache.append(layer, keys, values, [min(max(n - done, 0), size) for n in lengths])
    mx.eval(cache.state)
    return cache


def our_cache(n_layers: int, lengths: Sequence[int], **options: Any) -> KVCache:
    options = {"capacity": max(lengths) + 1024, "batch_size": len(lengths)} | options
    cache = KVCache(n_layers=n_layers, n_kv_heads=KV_HEADS, head_dim=HEAD_DIM, **options)
    return fill(cache, n_layers, lengths)


def stock_caches(
    n_layers: int, lengths: Sequence[int], make: Callable[[], Any] = stock.KVCache
) -> list[Any]:
    keys, values = noise(1, KV_HEADS, max(lengths)), noise(1, KV_HEADS, max(lengths))
    layers = []
    for _ in range(n_layers):
        rows = [make() for _ in lengths]
        for row, n in zip(rows, lengths, strict=True):
            row.update_and_fetch(keys[:, :, :n] + 0, values[:, :, :n] + 0)
        layers.append(rows[0] if len(rows) == 1 else rows[0].merge(rows))
        mx.eval(layers[-1].state)
    return layers


def _inputs(n_rows: int, n_tokens: int) -> list[mx.array]:
    return [noise(n_rows, heads, n_tokens) for heads in (QUERY_HEADS, KV_HEADS, KV_HEADS)]


def our_step(cache: KVCache, n_layers: int, n_tokens: int = 1) -> Callable[[], mx.array]:
    """Each layer's output is the next one's query, so layers cannot overlap, as in a model."""
    queries, keys, values = _inputs(len(cache.offsets), n_tokens)

    def step() -> mx.array:
        out = queries
        for layer in range(n_layers):
            out = cache.attend(layer, out, keys, values)
        return out

    return step


def stock_step(layers: list[Any], n_rows: int = 1, n_tokens: int = 1) -> Callable[[], mx.array]:
    queries, keys, values = _inputs(n_rows, n_tokens)

    def step() -> mx.array:
        # A new object, since mlx-lm's quantized attention scales its queries in place.
        out, mask = (
            mx.array(queries),
            layers[0].make_mask(n_tokens, return_array=False, window_size=None),
        )
        for layer in layers:
            seen = layer.update_and_fetch(keys, values)
            out = base.scaled_dot_product_attention(out, *seen, layer, HEAD_DIM**-0.5, mask)
        return out

    return step


def against_stock(
    lengths: Sequence[int],
    settings: Sequence[dict[str, Any]] = ({},),
    n_tokens: int = 1,
    make: Callable[[], Any] = stock.KVCache,
    rounds: int = 6,
) -> list[Timing]:
    """Append plus attention: kvcache with each of the `settings`, and last mlx-lm."""
    clean()
    n_layers = layers_that_fit(max(lengths) * len(lengths) * TOKEN_BYTES)
    steps = [our_step(our_cache(n_layers, lengths, **s), n_layers, n_tokens) for s in settings]
    steps.append(stock_step(stock_caches(n_layers, lengths, make), len(lengths), n_tokens))
    return race(steps, n_layers, rounds=rounds)


def compare(name: str, ours: Timing, peer: Timing, target: float | None, **more: Any) -> Result:
    details = {"our_host_us": ours.host, "peer_host_us": peer.host}
    details["best_rounds_us"] = [ours.best, peer.best]
    return Result(name, ours.median, peer.median, "us", target, details=details, **more)


def seconds(*actions: Callable[[], Any], n: int = 5) -> list[float]:
    """The median time of each action, taking turns, with the arrays that it returns evaluated."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(n + 1):
        for action, own in zip(actions, times, strict=True):
            start = time.perf_counter()
            mx.eval(action())
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


def copy_bandwidth() -> float:
    """Bytes read plus bytes written per second, by the faster of two copies of a large array."""
    x = mx.random.normal((min(2**29, memory_budget() // 32),))
    times = (time_steps(lambda f=f: f(x), 1, n=10).median for f in (mx.negative, copy))
    return 2 * x.nbytes / (min(times) * 1e-6)


def size_name(n_tokens: int) -> str:
    return f"{n_tokens // K}K"
