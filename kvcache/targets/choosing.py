"""The launches that choose: one scores the index, and a few select the best in a tournament."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import mlx.core as mx

from ..spec.layout import MAX_ROWS
from . import tuning
from .base import Choice, Region, Scoring
from .launcher import Kernel, Launch, pages
from .plan import Plan
from .tiling import THREADGROUP_BYTES, ceil_div
from .uploads import Uploads, fields_of
from .variants import MOST_SEGMENT, MOST_SELECTED, SCORE_SIMDGROUPS, SELECT_THREADS, ScoreVariant

_LEAST_WIDTH = 1024
_SHORT_QUERIES = 8


class Sizes(NamedTuple):
    n_rows: int
    n_queries: int
    width: int
    """Room for each query's scores. It is part of a trace, and so a power of two."""
    n_splits: int


def variant(plan: Plan, choice: Choice, n_heads: int, n_queries: int) -> ScoreVariant | None:
    """None if one query's heads do not fit a threadgroup, or its list a round of the tournament."""
    made = ScoreVariant(plan.spec.format, plan.piece_tokens, n_heads, 1, choice.summed)
    column_bytes = ceil_div(plan.spec.format.record_bytes, 128) * 128
    # A lane has registers for the products of 64 columns, and for four results.
    most = min(4 * max(made.padded_heads, 8), 64) if choice.summed else 16
    most = min(most, (THREADGROUP_BYTES - 512) // column_bytes // 8 * 8)
    if made.padded_heads > most or choice.k > MOST_SELECTED:
        return None
    # A call of a few tokens gets a tile or two, so that its lengths share few variants.
    wanted = 8 if n_queries == 1 else 32 if n_queries <= _SHORT_QUERIES else most
    return made._replace(queries=max(min(wanted, most) // made.padded_heads, 1))


def planned(
    sizes: tuning.Tuning, own: ScoreVariant, choice: Choice, plan: Plan, n_queries: int
) -> tuple[Sizes, list[int]]:
    lengths = [row.count and choice.n_blocks(row.start + row.count) for row in plan.rows]
    per_split = ceil_div(n_queries, own.queries)
    size, splits, n_launched = tuning.split_history(sizes, lengths, per_split, SCORE_SIMDGROUPS)
    if n_launched > MAX_ROWS:
        size, splits, n_launched = max(lengths), [1] * len(lengths), len(lengths)
    width = 1 << (max(*lengths, _LEAST_WIDTH) - 1).bit_length()
    fields = fields_of(plan, Scoring(1.0), size, splits, n_launched)
    return Sizes(len(lengths), n_queries, width, n_launched), fields


def _segment(width: int, k: int) -> int:
    """The shortest whose winners fit one more, which spreads a long row over many cores."""
    segment = 4 * SELECT_THREADS
    while segment < MOST_SEGMENT and width // segment * k > segment:
        segment *= 2
    return segment


@lru_cache(maxsize=64)
def launches(
    uploads: Uploads, score: Kernel, select: Kernel, own: ScoreVariant, choice: Choice, sizes: Sizes
) -> Callable[..., mx.array]:
    n_rows, n_queries, width, n_splits = sizes
    lists, segment = (n_rows, choice.n_lists(own.n_heads), n_queries), _segment(width, choice.k)
    groups = ceil_div(n_queries, own.queries), n_splits, 1
    scoring = Launch(score, groups, 32 * SCORE_SIMDGROUPS, [((*lists, width), mx.uint32)], 1)
    rounds: list[tuple[Launch, mx.array]] = []
    while width:
        n_segments = 1 if width <= MOST_SEGMENT else ceil_div(width, segment)
        kept = choice.length if n_segments == 1 else ceil_div(n_segments * choice.k, 4) * 4
        outputs = [((*lists, kept), dtype) for dtype in (mx.uint32, mx.int32)]
        groups = lists[1] * n_queries, n_segments, n_rows
        # As metal_src/include/rule.h reads it.
        rule = uploads.array([*choice[:4], width, segment, len(rounds), kept])
        mx.eval(rule)
        rounds.append((Launch(select, groups, SELECT_THREADS, outputs), rule))
        width = kept if n_segments > 1 else 0

    def run(arrays: Sequence[Any], region: Region, *inputs: mx.array) -> mx.array:
        plan, table = arrays
        own = [plan, rounds[0][1], *inputs, *pages(table, region)]
        (ranks,), numbers = scoring.run(own, region.allocation), plan  # The first round reads none.
        for launch, rule in rounds:
            ranks, numbers = launch.start(inputs=[plan, rule, ranks, numbers])
        return numbers

    return run
