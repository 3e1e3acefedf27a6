"""The self-test of the kernels that sparse layers use, against numpy, as in selftest.py."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np

from ..spec.formats import Format
from ..spec.layout import LayerSpec
from ..spec.retention import Global
from .base import Choice, Listing, Scoring
from .kernels import KernelTarget
from .plan import Plan, RowPlan
from .variants import MOST_SEGMENT, AttentionVariant, GroupVariant, ScoreVariant, TakeVariant
from .verdicts import SelfTestFailure, expect, expect_near, noise, on_host

_COUNTS = 3, 2  # queries in the long row and in the short one


class _Layer:
    """A global layer with a long row and a short one, each with its queries' tokens stored."""

    def __init__(
        self, target: KernelTarget, record_format: Format, piece: int, heads: int, length: int
    ) -> None:
        self.rng, self.held = np.random.default_rng(0), (length, 11)
        spec, table, size = LayerSpec(heads, record_format, Global()), None, (2 * heads, length)
        if piece:
            order = self.rng.permutation(4 * -(-length // piece)).reshape(2, -1, 2)
            table, size = mx.array(order * heads * piece, mx.int32), (1, order.size * heads * piece)
        self.region = target.paged_region(target.allocate(*size, record_format), 1)
        rows = [RowPlan(row, 0, n, 0) for row, n in enumerate(self.held)]
        shapes = [(2, heads, length, side.dim) for side in record_format.sides]
        tokens = (noise(self.rng, shape, record_format.dtype) for shape in shapes)
        target.append(self.region, Plan(spec, rows, table, piece), *tokens)
        self.stored = [
            [on_host(x[0]) for x in target.gather(self.region, Plan(spec, [row], table, piece))[:2]]
            for row in rows
        ]
        asking = zip(rows, _COUNTS, strict=True)
        rows = [row._replace(start=row.count - n, count=n) for row, n in asking]
        self.plan = Plan(spec, rows, table, piece)


def _finely_split(target: KernelTarget) -> KernelTarget:
    target = copy(target)
    target.tuning = replace(target.tuning, threadgroups=1024, whole_row=0, least_split=80)
    return target


def check_taking(target: KernelTarget, variant: TakeVariant) -> None:
    layer = _Layer(target, *variant, heads=2, length=40)
    positions = np.broadcast_to(np.arange(-2, 42), (2, 2, 44)).copy()
    positions = layer.rng.permuted(positions, axis=2)
    # Without the queries' tokens, so that what lies past each row's end is not zeros already.
    plan = replace(layer.plan, rows=[row._replace(count=0) for row in layer.plan.rows])
    seen = target.taking(layer.region, plan, 44).run(layer.region, mx.array(positions, mx.int32))
    for row, sides in enumerate(layer.stored):
        at, n_held = positions[row][..., None], plan.rows[row].start
        for got, side in zip(seen, sides, strict=False):
            wanted = np.take_along_axis(side, at % n_held, axis=1)
            expect("a listed row", got[row], wanted * ((at >= 0) & (at < n_held)))


def check_grouping(target: KernelTarget, variant: GroupVariant) -> None:
    record_format, piece, group = variant
    layer = _Layer(target, record_format, piece, heads=1, length=group + 20)
    given = noise(layer.rng, (2, 1, 3, 2 * record_format.key_dim), record_format.dtype)
    starts = group + 17, 1
    rows = [row._replace(start=n) for row, n in zip(layer.plan.rows, starts, strict=True)]
    reader = target.grouping(layer.region, replace(layer.plan, rows=rows), group, 3)
    lined, firsts, ends = reader.run(layer.region, given)
    for row, (start, halves) in enumerate(zip(starts, layer.stored, strict=True)):
        before = np.pad(np.concatenate(halves, axis=-1)[0, :start], [(group, 0), (0, 0)])
        wanted = np.concatenate([before[1 - group :], on_host(given[row, 0])])
        expect("a group's index rows", lined[row, 0, 0], wanted)
        begins = np.arange(3) + start + 1 - group
        expect("a group's first position", firsts[row], begins)
        expect("the end of a group", ends[row, 0, :, 0], begins % group == 0)


def check_chosen(target: KernelTarget, variant: AttentionVariant) -> None:
    record_format, block = variant.format, variant.block
    layer = _Layer(target, record_format, variant.piece_tokens, heads=2, length=300)
    dim = record_format.key_dim + variant.latent * record_format.value_dim
    group, listing = variant.tiling.columns + 2, Listing(2, max(200 // block, 2), block)
    scoring = Scoring(1.5 * dim**-0.5, 4.0 if variant.softcap else None, variant.latent)
    queries = noise(layer.rng, (2, 2 * group, 3, dim), record_format.dtype)
    chosen = layer.rng.integers(-1, 300 // block + 2, (2, 2, 3, listing.length))
    chosen[..., 0] = 0
    sinks = None if variant.sinks is None else mx.linspace(3, 6, 2 * group, dtype=variant.sinks)
    how = variant, listing, scoring, 2 * group, layer.plan, range(3)
    reader = _finely_split(target).attending_chosen(layer.region, *how)
    out = reader.run(layer.region, queries, mx.array(chosen, mx.int32), sinks)
    asked, wanted = on_host(queries), np.zeros(out.shape)
    for row, head, query in np.ndindex(2, 2, 3):
        if query >= _COUNTS[row]:
            continue
        tokens = (chosen[row, head, query, :, None] * block + np.arange(block)).ravel()
        tokens = tokens[(tokens >= 0) & (tokens <= layer.plan.rows[row].start + query)]
        keys, values = (side[head, tokens] for side in layer.stored[row])
        if variant.latent:
            keys, values = np.concatenate([keys, values], axis=-1), keys
        heads = slice(head * group, (head + 1) * group)
        scores = asked[row, heads, query] @ keys.T * scoring.scale
        weights = np.exp(4 * np.tanh(scores / 4) if variant.softcap else scores)
        totals = weights.sum(-1) + (0 if sinks is None else np.exp(on_host(sinks))[heads])
        wanted[row, heads, query] = weights @ values / totals[:, None]
    expect_near("attention to chosen tokens", out, wanted, axis=-1)


def check_choosing(target: KernelTarget, variant: ScoreVariant, length: int = 700) -> None:
    """By tokens, blocks and groups. Scores are compared, since near ties may fall either way."""
    layer = _Layer(target, variant.format, variant.piece_tokens, heads=1, length=length)
    queries = noise(layer.rng, (2, variant.n_heads, 3, 2 * variant.format.key_dim), mx.float32)
    queries = queries.astype(variant.format.dtype)
    weights = layer.rng.standard_normal(queries.shape[:3], np.float32)
    inputs = [queries, mx.array(weights)][: 1 + variant.summed]
    for k, block, group, local in (70, 1, 1, 0), (9, 6, 1, 2), (30, 4, 4, 0):
        choice = Choice(k, block, group, local, variant.summed)
        how = variant, choice, variant.n_heads, layer.plan, range(3)
        reader = _finely_split(target).choosing(layer.region, *how)
        lists = np.array(reader.run(layer.region, *inputs))
        if (lists[1, :, _COUNTS[1] :] != -1).any():
            raise SelfTestFailure("a padded query has chosen something")
        for row, halves in enumerate(layer.stored):
            scores = on_host(queries[row]) @ np.concatenate(halves, axis=-1)[0].T
            if variant.summed:
                scores = (np.maximum(scores, 0) * weights[row, ..., None]).sum(0, keepdims=True)
            for head, query in np.ndindex(len(scores), _COUNTS[row]):
                n_seen = layer.plan.rows[row].start + query + 1
                _expect_best(lists[row, head, query], scores[head, query, :n_seen], choice)


def _expect_best(listed: np.ndarray, scores: np.ndarray, choice: Choice) -> None:
    k, block, group, local, _ = choice
    rows = scores[group - 1 :: group]
    best = np.maximum.reduceat(rows, range(0, len(rows), block // group))
    best[max(len(best) - local, 0) :] = 1e30
    n, unfinished = min(k, len(best)), [len(best)] * (len(scores) % group > 0)
    winners, rest = listed[:n], listed[n:].tolist()
    sound = (np.diff([-1, *winners, len(best)]) > 0).all()
    if not sound or rest != unfinished + [-1] * (len(rest) - len(unfinished)):
        raise SelfTestFailure(f"a list of {len(best)} blocks is {listed.tolist()}")
    if best[winners].min() < np.sort(best)[-n] - 1e-3 * np.abs(rows).max():
        raise SelfTestFailure("a list lacks one of the best blocks")


def of_shapes(target: KernelTarget) -> dict[str, Callable[[], None]]:
    """Those of the models that have sparse layers, by title."""
    plain = partial(Format, mx.bfloat16)

    def chosen(record_format: Format, piece: int, group: int, n: int, block: int) -> None:
        plan = Plan(LayerSpec(1, record_format, Global()), [], None, piece)
        scoring = Scoring(1.0, latent=record_format.key_dim > record_format.value_dim)
        variant = target.chosen_variant(plan, Listing(1, 1, block), scoring, group, n, None)
        assert variant is not None
        check_chosen(target, variant)

    index, scored = plain(64, 64), partial(partial, check_choosing, target)
    return {
        "chosen tokens: latent, paged": partial(chosen, plain(512, 64), 16, 128, 1, 1),
        "chosen tokens: latent, unsplit": partial(chosen, plain(512, 64), 0, 128, 64, 1),
        "chosen blocks: 8 and 4 bits": partial(chosen, plain(256, 256, 8, 4), 0, 12, 64, 4),
        "listed rows": partial(check_taking, target, TakeVariant(index, 8)),
        "groups of index rows": partial(check_grouping, target, GroupVariant(index, 8, 4)),
        "choosing: 64 heads, summed, paged": scored(ScoreVariant(index, 16, 64, 1, True)),
        "choosing: a list for each head": scored(ScoreVariant(index, 0, 4, 2, False)),
        "choosing: in two rounds": scored(
            ScoreVariant(plain(16, 16), 0, 4, 2, True), MOST_SEGMENT + 100
        ),
    }
