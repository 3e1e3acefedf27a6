"""How a threadgroup of the attention kernel divides its work, so that it fits an Apple GPU."""

from functools import lru_cache
from typing import NamedTuple

from ..spec.formats import Format, Side
from .tuning import Tuning

THREADGROUP_BYTES = 32 * 1024
_TEAMS = (1, 2, 4, 8)
_FEW_SUMS, _MOST_SUMS = 32, 48  # registers of a thread
_SHORT_QUERIES = 8


class Tiling(NamedTuple):
    """Each field is a define of metal_src/attend.metal."""

    columns: int
    """The columns that share one read of the history."""
    simdgroups: int
    team: int
    """The simdgroups that share a block of tokens, each summing a slice of the value."""
    chunk: int
    """The elements of a value that a lane loads at once."""
    ahead: int
    """Registers for loads in flight."""
    precise: int
    """Whether the weights keep more than 16 bits."""
    wide_queries: int
    """Whether queries that meet a quantized side are kept as floats."""
    direct: bool
    """Whether the sums go straight to the partials, being too many for threadgroup memory."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _widest_chunk(record_format: Format, side: Side) -> int:
    return 16 if side.bits else 16 // record_format.dtype.size


def _slice(record_format: Format, side: Side, team: int) -> tuple[int, int]:
    """The elements of a value that a lane sums, and its chunk: the widest that pads the least."""
    sizes = [size for size in (16, 8, 4, 2) if size <= _widest_chunk(record_format, side)]
    options = [(ceil_div(side.dim, 8 * size * team) * size, size) for size in sizes]
    return min(options, key=lambda option: option[0] + option[0] // option[1])


def _query_bytes(record_format: Format, latent: bool, wide: bool) -> int:
    """Of one column."""
    total = 0
    for side in record_format.sides[: 1 + latent]:
        per_round = 4 * _widest_chunk(record_format, side)
        size = 4 if wide and side.bits else record_format.dtype.size
        total += ceil_div(side.dim, per_round) * per_round * size
    return total


def _fit(
    tuning: Tuning, record_format: Format, latent: bool, columns: int, rough: bool, cuda: bool
) -> Tiling | None:
    """The smallest team whose sums fit its registers. Mirrors the spaces in sweep.h."""
    summed, tiles = record_format.sides[not latent], ceil_div(columns, 8)
    sums = {team: 2 * tiles * _slice(record_format, summed, team)[0] for team in _TEAMS}
    team = next((team for team in _TEAMS if sums[team] <= _FEW_SUMS), _TEAMS[-1])
    if sums[team] > _MOST_SUMS:
        return None
    simdgroups = max(team, tuning.simdgroups)
    room = THREADGROUP_BYTES - simdgroups * tiles * 8 * 4
    results = columns * (summed.dim + 2) * 4
    while simdgroups > team and simdgroups // team * results > room:
        simdgroups //= 2
    # On CUDA precise weights take a second multiply, and wide queries a conversion.
    floats = record_format.dtype.size == 4
    options = [(not (rough or summed.bits), False)] if cuda else [(True, True), (True, False)]
    for precise, wide in [(True, False)] if floats else [*options, (False, False)]:
        weights = (team > 1) * 16 * simdgroups * 8 * tiles * (4 if precise else 2)
        if columns * _query_bytes(record_format, latent, wide) + weights <= room:
            chunk = _slice(record_format, summed, team)[1]
            ahead = tuning.ahead if sums[team] + 8 * tiles <= 48 else min(tuning.ahead, 16)
            wide = wide and record_format.quantized
            return Tiling(
                columns, simdgroups, team, chunk, ahead, int(precise), int(wide), results > room
            )
    return None


@lru_cache(maxsize=256)
def tiling_for(
    tuning: Tuning, record_format: Format, latent: bool, n_heads: int, n_queries: int, cuda: bool
) -> Tiling:
    """For `n_heads` query heads on each KV head: the fewest reads of the history that fit."""
    n_columns, rough = n_heads * n_queries, n_queries > _SHORT_QUERIES
    fitting = {
        columns: tiling
        for columns in range(4, tuning.columns + 1, 4)
        if (tiling := _fit(tuning, record_format, latent, columns, rough, cuda))
    }
    most = max(fitting)
    even = ceil_div(n_columns, ceil_div(n_columns, most))
    return fitting.get(ceil_div(even, 8) * 8, fitting[most])
