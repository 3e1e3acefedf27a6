"""Checks that a GPU runs the kernels as written. Each raises SelfTestFailure if it does not.

Writing through an input is outside MLX's contract, so a compiler or a scheduler may one day drop
or reorder those writes. These checks read every kind of write back in a later launch.
"""

from copy import copy
from dataclasses import replace

import mlx.core as mx
import numpy as np

from ..spec.formats import Format
from ..spec.layout import LayerSpec
from ..spec.retention import BLOCK_TOKENS, Global
from .base import Region, Scoring, Target
from .kernels import KernelTarget
from .ops import OpsTarget
from .plan import Plan, RowPlan, Run

_DELAY_ROUNDS = 200_000  # about a millisecond on a GPU


class SelfTestFailure(Exception):
    pass


def _on_host(array: mx.array | np.ndarray) -> np.ndarray:
    if isinstance(array, mx.array):
        array = np.array(array.astype(mx.float32))
    return array.astype(np.float64)


def expect(what: str, got: mx.array, wanted: mx.array | np.ndarray, tolerance: float = 0.0) -> None:
    """Compared in numpy, so that the verdict rests on as little of the device as possible."""
    if got.shape != wanted.shape:
        raise SelfTestFailure(f"{what} has shape {got.shape} instead of {wanted.shape}")
    error = np.abs(_on_host(got) - _on_host(wanted)).max()
    if not error <= tolerance:
        raise SelfTestFailure(f"{what} is off by {error:.3g}")


def _noise(seed: int, n_tokens: int, dim: int, dtype: mx.Dtype) -> mx.array:
    # From numpy, to leave MLX's random state as the user seeded it.
    rows = np.random.default_rng(seed).standard_normal((1, 1, n_tokens, dim), np.float32)
    return mx.array(rows).astype(dtype)


def check_format(target: KernelTarget, record_format: Format, paged: bool) -> None:
    """Write by append, by fused attention and by transfer; compare with the `ops` target."""
    spec, n_old = LayerSpec(1, record_format, Global()), BLOCK_TOKENS + 3
    keys = _noise(0, n_old + 2, record_format.key_dim, record_format.dtype)
    values = _noise(1, n_old + 2, record_format.value_dim, record_format.dtype)
    query = _noise(2, 1, record_format.key_dim, record_format.dtype)
    scoring = Scoring(record_format.key_dim**-0.5)
    table = mx.array([BLOCK_TOKENS, 0] + [0] * 6).reshape(1, 8, 1) if paged else None
    strips, slots = (2, BLOCK_TOKENS) if paged else (1, 2 * BLOCK_TOKENS)

    def plan(start: int, count: int) -> Plan:
        return Plan(spec, [RowPlan(0, start, count, 0)], table, BLOCK_TOKENS * paged)

    def filled(runner: Target, n_tokens: int) -> Region:
        region = runner.paged_region(runner.allocate(strips, slots, record_format), 0)
        runner.append(region, plan(0, n_tokens), keys, values)
        return region

    wanted = OpsTarget().gather(filled(OpsTarget(), n_old + 2), plan(0, n_old + 2))[:2]
    exact = 0.05 if record_format.quantized else 0.0
    fused = target.fuses(spec)
    region = filled(target, n_old if fused else n_old + 2)
    if fused:
        splitting = copy(target)
        splitting.tuning = replace(target.tuning, whole_row=0, least_split=16)
        for position, runner in enumerate((target, splitting), n_old):
            new = np.s_[:, :, position : position + 1]
            out = runner.attend(
                region, plan(position, 1), scoring, query, keys[new], values[new], None
            )
            seen_keys, seen_values = (_on_host(x)[:, :, : position + 1] for x in wanted)
            weights = np.exp(_on_host(query) @ seen_keys.swapaxes(2, 3) * scoring.scale)
            what = "fused attention" if runner is target else "fused attention in splits"
            expect(what, out, weights / weights.sum() @ seen_values, 0.05)

    moved = target.paged_region(target.allocate(strips, slots, record_format), 0)
    whole = Run(0, 0, slots)
    target.transfer(region.allocation, moved.allocation, [(whole, whole)], strips, record_format)
    last = keys[:, :, -1:], values[:, :, -1:]
    for what, seen in (
        ("a stored row", target.gather(region, plan(0, n_old + 2))),
        ("a transferred row", target.gather(moved, plan(0, n_old + 2))),
        ("a screened row", target.gather(region, plan(n_old + 1, 1), last, screen=True)),
    ):
        for got, array in zip(seen[:2], wanted, strict=True):
            expect(what, got, array, exact)


def check_ordering(target: KernelTarget, repeats: int = 1) -> None:
    """Force both races: a read behind a late write, and a write behind a late read."""
    record_format = Format(mx.bfloat16, 64, 64)
    spec = LayerSpec(1, record_format, Global())
    plan = Plan(spec, [RowPlan(0, 0, 1, 0)])
    for repeat in range(repeats):
        first, second = (_noise(2 * repeat + i, 1, 64, mx.bfloat16) for i in range(2))
        region = Region(target.allocate(1, 8, record_format))
        mx.eval(first, second, region.allocation.buffer, region.allocation.ticket)

        target.append(region, plan, target.delay(first, _DELAY_ROUNDS), first)
        written, read = region.allocation.ticket, target.gather(region, plan)[0]
        mx.eval(read, written)
        expect("a read after a delayed write", read, first)

        late_query = target.delay(first, _DELAY_ROUNDS)
        read = target.attend(region, plan, Scoring(1.0), late_query, None, None, None)
        target.append(region, plan, second, second)
        mx.eval(region.allocation.ticket, read)
        expect("a delayed read before a write", read, first)
