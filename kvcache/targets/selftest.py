"""Checks that a GPU runs the kernels as written. Each raises SelfTestFailure if it does not.

Writing through an input is outside MLX's contract, so a compiler or a scheduler may one day drop
or reorder those writes. These checks read every kind of write back in a later launch, and compare
attention with numpy's. They draw their numbers from numpy too, to leave MLX's random state alone.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..spec.formats import Format
from ..spec.layout import LayerSpec
from ..spec.retention import Global, Index, Retention, Sliding
from . import selftest_sparse
from .base import Allocation, Region, Scoring
from .kernels import KernelTarget
from .plan import Plan, RowPlan, Run
from .tiling import ceil_div
from .timing import looks_latent
from .variants import (
    AttentionVariant,
    GroupVariant,
    RecentVariant,
    ScoreVariant,
    TakeVariant,
    Variant,
)
from .verdicts import SelfTestFailure as SelfTestFailure
from .verdicts import expect, expect_near, noise, on_host

_DELAY_ROUNDS = 200_000  # about a millisecond on a GPU
RACE_REPEATS = 20
_HEADS, _KEEP, _SLACK = 2, 3, 24
_USUAL_GROUP, _LATENT_GROUP = 4, 20
_USUAL_SPREAD = 1.5
"""Of the scores. At this one the running maximum keeps rising, and yet most tokens count."""


class LayerCase(NamedTuple):
    """What a kind of layer asks of the kernels, as far as it is known when its cache is made."""

    format: Format
    piece_tokens: int = 0
    """That of a pool, or 0 for contiguous storage."""
    latent: bool = False
    sliding: bool = False
    attended: bool = True

    @classmethod
    def of(cls, spec: LayerSpec, piece_tokens: int = 0) -> "LayerCase":
        traits = looks_latent(spec), spec.retention.bounded, not isinstance(spec.retention, Index)
        return cls(spec.format, piece_tokens, *traits)

    def variant(
        self, target: KernelTarget, n_queries: int = 1, split: bool = True, extras: bool = False
    ) -> AttentionVariant:
        """That of most models with such a layer. `extras` are sinks and a softcap."""
        group = _LATENT_GROUP if self.latent else _USUAL_GROUP
        scoring = Scoring(1.0, 1.0 if extras else None, self.latent)
        sinks = self.format.dtype if extras else None
        made = target.variant(*self[:2], scoring, group, n_queries, sinks=sinks)
        return made._replace(split=made.split or split)


class _Call(NamedTuple):
    what: str
    counts: tuple[int, int]
    """New tokens in the long row and in the short one."""
    least_split: int


_DECODING = _Call("fused attention", (1, 1), 128)
_SEVERAL = _Call("fused attention with several queries", (5, 2), 160)
_LONG = _Call("fused attention with many queries", (13, 9), 16)


def _attention(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    start: int,
    retention: Retention,
    scoring: Scoring,
    sinks: np.ndarray | None,
    recent: int = 0,
) -> np.ndarray:
    """Of one row's [heads, tokens, dim] arrays, with the first query at `start`.

    With `recent`, they hold every token twice: all as codes, and then all as they were given.
    """
    if scoring.latent:
        keys, values = np.concatenate([keys, values], axis=-1), keys
    n_heads, n_queries, dim = queries.shape
    scores = queries.reshape(_HEADS, -1, dim) @ keys.swapaxes(1, 2) * scoring.scale
    if scoring.softcap is not None:
        scores = np.tanh(scores / scoring.softcap) * scoring.softcap
    at, behind = start + np.arange(n_queries)[:, None], np.arange(keys.shape[1])
    seen = (behind <= at) & ((behind < retention.keep) | (at - behind < retention.span))
    if recent:
        seen, newest = (x[:, : len(behind) // 2] for x in (seen, at - behind < recent))
        seen = np.concatenate([seen & ~newest, seen & newest], axis=1)
    weights = np.exp(scores).reshape(n_heads, n_queries, -1) * seen
    totals = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    out = (weights / totals).reshape(scores.shape) @ values
    return out.reshape(n_heads, n_queries, -1)


class _Layer:
    """A sliding layer with two rows. The first fills its window, and the second is short.

    Without pages the long row has come round its ring. With them, the pieces are shuffled, and
    lie among those of another layer.
    """

    def __init__(
        self,
        target: KernelTarget,
        record_format: Format,
        piece_tokens: int,
        window: int,
        keep: int = _KEEP,
    ) -> None:
        self.target, self.rng = target, np.random.default_rng(_KEEP - keep)
        self.spec = LayerSpec(_HEADS, record_format, Sliding(window, keep, _SLACK))
        self.held = [0, 0]
        self._piece_tokens, self._phases = piece_tokens, (window // 2 + 1, 0)
        n_slots = self.spec.retention.slots(0)
        self._table, self._size = None, (2 * _HEADS, n_slots)
        if piece_tokens:
            n_pieces = max(-(-(n_slots + self._phases[0]) // piece_tokens), 2)
            order = self.rng.permutation(4 * n_pieces).reshape(2, n_pieces, 2)
            self._table = mx.array(order * _HEADS * piece_tokens, mx.int32)
            self._size = 1, order.size * _HEADS * piece_tokens
        self.region = self._allocate()
        self.tokens = [
            noise(self.rng, (2, _HEADS, n_slots, side.dim), record_format.dtype)
            for side in record_format.sides
        ]
        target.append(self.region, *self.advance((window + 1, 5 + window // 10)))

    def _allocate(self) -> Region:
        return self.target.paged_region(self.target.allocate(*self._size, self.spec.format), 1)

    def plan(self, starts: dict[int, int], counts: Sequence[int]) -> Plan:
        rows = []
        for (row, start), count in zip(starts.items(), counts, strict=True):
            gap = self.spec.retention.oldest_seen(start) - self.spec.retention.keep
            rows.append(RowPlan(row, start - gap, count, self._phases[row] + gap))
        return Plan(self.spec, rows, self._table, self._piece_tokens)

    def advance(self, counts: Sequence[int]) -> tuple[Plan, mx.array, mx.array]:
        """The plan, the keys and the values for each row's next tokens."""
        plan = self.plan(dict(enumerate(self.held)), counts)
        keys, values = (
            mx.stack([side[row, :, n : n + max(counts)] for row, n in enumerate(self.held)])
            for side in self.tokens
        )
        self.held = [n + count for n, count in zip(self.held, counts, strict=True)]
        return plan, keys, values

    def read_back(self) -> list[list[np.ndarray]]:
        """Each row's keys and values, once they are found to be those that were written."""
        stored = []
        for row, n_held in enumerate(self.held):
            seen = self.target.gather(self.region, self.plan({row: 0}, [n_held]))
            self.expect_rows("a stored row", (seen.keys, seen.values), row)
            stored.append([on_host(side[0]) for side in (seen.keys, seen.values)])
        return stored

    def transferred(self) -> Sequence[mx.array]:
        """The long row, picked out of a copy of storage by the host.

        Kernels that all look in the same wrong place would agree with one another.
        """
        moved, (n_strips, n_slots) = self._allocate(), self._size
        runs = [Run(0, 0, 5), Run(0, 5, n_slots - 5)]
        moves = list(zip(runs, runs, strict=True))
        self.target.transfer(
            self.region.allocation, moved.allocation, moves, n_strips, self.spec.format
        )
        records = self.target.surrender(moved.allocation, self.spec.format).flatten(0, 1)
        positions, heads = np.arange(self.held[0]), np.arange(_HEADS)[:, None]
        slots = np.where(positions < _KEEP, positions, positions + self._phases[0])
        if self._table is None:
            places = heads * n_slots + np.where(slots < n_slots, slots, slots - n_slots + _KEEP)
        else:
            pieces, within = np.divmod(slots, self._piece_tokens)
            places = np.array(self._table)[0, pieces, 1] + heads * self._piece_tokens + within
        return self.spec.format.decode(records[mx.array(places[None], mx.int32)])

    def expect_rows(self, what: str, got: Sequence[mx.array], row: int, first: int = 0) -> None:
        """`got` must be the row's kept tokens, and then the newest from `first` more on."""
        record_format, n = self.spec.format, self.held[row]
        wanted: Sequence[mx.array] = [side[row : row + 1, :, :n] for side in self.tokens]
        if record_format.quantized:
            wanted = record_format.decode(record_format.encode(*wanted))
        for side, mine, whole in zip(record_format.sides, got, wanted, strict=True):
            array = np.delete(on_host(whole), np.s_[_KEEP : _KEEP + first], axis=2)
            if side.bits is None:
                expect(what, mine, array)
            else:  # A GPU's division may tip the odd code the other way.
                expect_near(what, mine, array, axis=None)


def _attend(
    layer: _Layer, variant: AttentionVariant, call: _Call, spread: float
) -> Callable[[Sequence[Sequence[np.ndarray]]], None]:
    """Launch the call. The function returned checks its result, given each row as stored."""
    record_format, starts, runner = layer.spec.format, layer.held, copy(layer.target)
    runner.tuning = replace(
        runner.tuning,
        threadgroups=1024 if variant.split else 1,
        whole_row=0 if variant.split else 1024,
        least_split=call.least_split,
    )
    dim = record_format.key_dim + variant.latent * record_format.value_dim
    # Enough columns for two threadgroups, and to leave the second one's last tile partly empty.
    n_heads = _HEADS * ceil_div(variant.tiling.columns + 2, max(call.counts))
    scoring = Scoring(spread * dim**-0.5, 4.0 if variant.softcap else None, variant.latent)
    queries = noise(layer.rng, (2, n_heads, max(call.counts), dim), record_format.dtype)
    sinks = None
    if variant.sinks is not None:  # About as heavy as all the tokens together.
        sinks = mx.array(np.linspace(4, 8, n_heads, dtype=np.float32)).astype(variant.sinks)
    plan, keys, values = layer.advance(call.counts)
    out = runner.attend(layer.region, plan, scoring, queries, keys, values, sinks, variant)

    def check(stored: Sequence[Sequence[np.ndarray]]) -> None:
        logits = None if sinks is None else on_host(sinks)
        for row, (keys, values) in enumerate(stored):
            wanted = _attention(
                on_host(queries[row]),
                keys,
                values,
                starts[row],
                layer.spec.retention,
                scoring,
                logits,
            )
            wanted[:, call.counts[row] :] = 0
            expect_near(call.what, out[row], wanted, axis=-1)

    return check


def check_attention(
    target: KernelTarget,
    variant: AttentionVariant,
    window: int = 300,
    spread: float = _USUAL_SPREAD,
) -> None:
    """Attend with this very variant, and read back what it stored."""
    layer = _Layer(target, variant.format, variant.piece_tokens, window)
    calls = _DECODING, _SEVERAL if variant.inline else _LONG
    checks = [_attend(layer, variant, call, spread) for call in calls]
    stored = layer.read_back()
    for check in checks:
        check(stored)


def check_recent(target: KernelTarget, variant: RecentVariant) -> None:
    """The ring's tokens differ from the codes, so that each is seen to be read where it should."""
    codes = _Layer(target, variant.codes.format, variant.codes.piece_tokens, 300)
    plain = replace(variant.codes.format, key_bits=None, value_bits=None)
    ring = _Layer(target, plain, variant.ring_piece_tokens, 300, keep=0)
    n, latent, sinks = 40, variant.codes.latent, None
    call = _SEVERAL if variant.encodes else _LONG
    record_format, starts, runner = codes.spec.format, codes.held, copy(target)
    runner.tuning = replace(runner.tuning, threadgroups=1024, whole_row=0, least_split=16)
    dim = record_format.key_dim + latent * record_format.value_dim
    n_heads = _HEADS * ceil_div(variant.codes.tiling.columns + 2, max(call.counts))
    scoring = Scoring(_USUAL_SPREAD * dim**-0.5, 4.0 if variant.codes.softcap else None, latent)
    queries = noise(codes.rng, (2, n_heads, max(call.counts), dim), record_format.dtype)
    if variant.codes.sinks is not None:
        sinks = mx.linspace(4, 8, n_heads, dtype=variant.codes.sinks)
    for row, start in enumerate(starts):  # One call gives both the same new tokens.
        for mine, theirs in zip(ring.tokens, codes.tokens, strict=True):
            mine[row, :, start:] = theirs[row, :, start:]
    (plan, *new), (wide, *_) = codes.advance(call.counts), ring.advance(call.counts)
    narrow = replace(wide, spec=replace(wide.spec, retention=Sliding(n)))
    plan.launches["recent"], regions = variant, (codes.region, ring.region)
    if not variant.stores:
        target.append(codes.region, plan, *new)
        target.append(ring.region, wide, *new)
    how = scoring, queries.shape[:3], variant.stores, variant.codes.sinks
    fused = runner.fused_with_recent(regions, (plan, narrow), *how)
    out = fused.attend(regions, queries, *new, sinks)
    for row, both in enumerate(zip(codes.read_back(), ring.read_back(), strict=True)):
        keys, values = (np.concatenate(pair, axis=1) for pair in zip(*both, strict=True))
        seeing = codes.spec.retention, scoring, None if sinks is None else on_host(sinks), n
        wanted = _attention(on_host(queries[row]), keys, values, starts[row], *seeing)
        wanted[:, call.counts[row] :] = 0
        expect_near("attention with recent tokens", out[row], wanted, axis=-1)


def check_variant(target: KernelTarget, variant: Variant) -> None:
    if isinstance(variant, RecentVariant):
        check_recent(target, variant)
    elif isinstance(variant, TakeVariant):
        selftest_sparse.check_taking(target, variant)
    elif isinstance(variant, GroupVariant):
        selftest_sparse.check_grouping(target, variant)
    elif isinstance(variant, ScoreVariant):
        selftest_sparse.check_choosing(target, variant)
    else:
        (selftest_sparse.check_chosen if variant.block else check_attention)(target, variant)


def _check_gathers(layer: _Layer, screen: bool, from_inputs: bool) -> None:
    """Of two more tokens. To be screened, the last is not finite."""
    start, retention = layer.held[0], layer.spec.retention
    plan, keys, values = layer.advance((2, 2))
    if screen:
        keys[:, :, 1] = values[:, :, 1] = mx.nan
        for side in layer.tokens:
            side[0, :, start + 1] = 0
    reading, new = layer.plan({0: start}, [2]), (keys[:1], values[:1])
    found = [layer.target.gather(layer.region, reading, new, screen)] if from_inputs else []
    layer.target.append(layer.region, plan, keys, values)
    found.append(layer.target.gather(layer.region, reading, (), screen))
    for seen in found:
        what = "a screened row" if screen else "a gathered window"
        layer.expect_rows(what, (seen.keys, seen.values), 0, retention.oldest_seen(start) - _KEEP)
        if seen.spoils_below is not None:
            wanted = np.zeros(seen.keys.shape[:3])
            wanted[..., -1] = wanted.shape[2] - 1 + retention.span
            expect("the reach of a screened token", seen.spoils_below, wanted)


def check_storage(target: KernelTarget, case: LayerCase) -> None:
    """Write by append and by transfer, and read back with each gather that such a layer uses."""
    fuses = target.fuses(LayerSpec(_HEADS, case.format, Global()))
    # What is not fused may be very wide.
    layer = _Layer(target, case.format, case.piece_tokens, 300 if fuses else 12)
    layer.read_back()
    layer.expect_rows("a transferred row", layer.transferred(), 0)
    _check_gathers(layer, screen=False, from_inputs=case.sliding or case.format.quantized)
    if case.sliding:
        _check_gathers(layer, screen=True, from_inputs=True)


def check_ordering(target: KernelTarget, repeats: int = 1, captured: bool = False) -> None:
    """Force both races: a read behind a late write, and a write behind a late read."""
    record_format, rng = Format(mx.bfloat16, 64, 64), np.random.default_rng(0)
    plan = Plan(LayerSpec(1, record_format, Global()), [RowPlan(0, 0, 1, 0)])
    # Used once here, so that no trace has to make the plan's arrays.
    sample, token = (
        Region(target.allocate(1, 8, record_format)),
        mx.zeros((1, 1, 1, 64), mx.bfloat16),
    )
    target.append(sample, plan, token, token)
    target.gather(sample, plan)
    attention = target.fused(sample, plan, Scoring(1.0), (1, 1, 1), has_keys=False)

    def races(buffer: mx.array, ticket: mx.array, first: mx.array, second: mx.array) -> Any:
        region = Region(Allocation.traced(buffer, ticket))
        target.append(region, plan, target.delay(first, _DELAY_ROUNDS), first)
        read = target.gather(region, plan).keys
        # Delayed from here, or it would arrive with the write above and not be late.
        late = attention.attend(region, target.delay(read, _DELAY_ROUNDS), None, None, None)
        target.append(region, plan, second, second)
        return [region.allocation.ticket, read, late]

    run = target.compile(races) if captured else races
    for _ in range(repeats):
        first, second = (noise(rng, (1, 1, 1, 64), mx.bfloat16) for _ in range(2))
        storage = target.allocate(1, 8, record_format)
        mx.eval(first, second, storage.buffer, storage.ticket)
        mx.eval(results := run(storage.buffer, storage.ticket, first, second))
        expect("a read after a delayed write", results[1], first)
        expect("a delayed read before a write", results[2], first)


def check_copies(target: KernelTarget) -> None:
    """The kernels that work on the caller's own arrays."""
    i = np.arange(3000, dtype=np.float32)
    expect("a copy", target.copy(mx.array(i)), i)
    expect("saxpy", target.saxpy(2, mx.array(i), mx.array(1 - i)), i + 1)
    ring = target.copy_rows(mx.array(-i[:2000]), mx.array(i), 1000, 3, 2, range(2))
    expect("a row copied into a ring", ring, np.r_[-i[1000:2000], i[1000:2000], -i[:1000]])


def check_case(
    target: KernelTarget, case: LayerCase, calls: Sequence[dict[str, Any]], **how: Any
) -> None:
    """`calls` are arguments of LayerCase.variant(), and `how` those of check_attention()."""
    check_storage(target, case)
    for call in calls:
        check_attention(target, case.variant(target, **call), **how)


EVERY_CALL: list[dict[str, Any]] = [
    {},
    {"split": False},
    {"n_queries": 8, "extras": True},
    {"n_queries": 64},
]


def of_formats(target: KernelTarget) -> dict[str, Callable[[], None]]:
    """Every dtype, quantization, placement and way of tiling, by title."""
    plain, check = partial(Format, mx.bfloat16), partial(partial, check_case, target)
    split, whole_row, several, long = ([call] for call in EVERY_CALL)
    storage = (plain(128, 128, 4, 4), 0), (64, 0)
    recent = target.recent_variant(*storage, Scoring(1.0), _USUAL_GROUP, 1)
    cases = {
        "bfloat16": check(LayerCase(plain(128, 128), sliding=True), EVERY_CALL),
        # Over 64 splits, which is more than the merge loads at once.
        "float16, paged, long": check(
            LayerCase(Format(mx.float16, 64, 64), 8, sliding=True), long, window=1100
        ),
        "float32, head size 80": check(LayerCase(Format(mx.float32, 80, 80)), split),
        "8 and 4 bits": check(LayerCase(plain(128, 128, 8, 4), sliding=True), split + several),
        "4 and 8 bits, head size 256, paged": check(
            LayerCase(plain(256, 256, 4, 8), 16), whole_row
        ),
        "head size 512": check(LayerCase(plain(512, 512)), split),
        # Without the right maximum these overflow. Quantized keys are too rough for them.
        "large scores": check(LayerCase(plain(512, 512)), split, spread=100),
        "latent, paged": check(LayerCase(plain(512, 64), 16, latent=True), split),
        "4 bits with recent tokens": partial(check_recent, target, recent),
    }
    return {f"attend, append, gather: {name}": case for name, case in cases.items()}


def whole(target: KernelTarget) -> dict[str, Callable[[], None]]:
    return (
        of_formats(target)
        | selftest_sparse.of_shapes(target)
        | {
            "copies of many threadgroups": partial(check_copies, target),
            "forced ordering races": partial(check_ordering, target, RACE_REPEATS),
        }
    )
