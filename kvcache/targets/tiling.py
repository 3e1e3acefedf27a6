"""How a threadgroup of the attention kernel divides its work, so that it fits an Apple GPU.

The register counts here only steer the choice. scripts/check_apple_fit.py has the last word.
"""

from functools import lru_cache
from typing import NamedTuple

from ..spec.formats import Format, Side
from .tuning import Tuning

THREADGROUP_BYTES = 32 * 1024
_TEAMS = (1, 2, 4, 8)
_FEW_SUMS, _LEAST_AHEAD = 32, 8  # registers of a thread
_MOST_WAITING = 20  # columns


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
    tight: bool
    """Whether offsets are worked out at every turn, to save their registers."""
    direct: bool
    """Whether the sums are too many for threadgroup memory at once."""


class _Work(NamedTuple):
    format: Format
    latent: bool
    long_call: bool
    cuda: bool
    """There a register holds two operands, where on Metal each is widened to a float."""
    listed: bool
    """Then sums that are too many for threadgroup memory wait in registers for their turn."""

    @property
    def summed(self) -> Side:
        return self.format.sides[not self.latent]

    def widest_chunk(self, side: Side) -> int:
        return 16 if side.bits else 16 // self.format.dtype.size

    def slice(self, team: int) -> tuple[int, int]:
        """The elements that a lane sums, and its chunk: the widest that pads the least."""
        sizes = [size for size in (16, 8, 4, 2) if size <= self.widest_chunk(self.summed)]
        options = [(ceil_div(self.summed.dim, 8 * size * team) * size, size) for size in sizes]
        return min(options, key=lambda option: option[0] + option[0] // option[1])

    def spare_registers(self, team: int, tiles: int) -> int:
        """What the sums and the softmax leave, beyond the least that loads need."""
        sums = 2 * tiles * self.slice(team)[0]
        if self.cuda:
            return 48 - sums
        return 46 - sums - (6 if self.format.quantized else 4) * tiles

    def query_bytes(self, wide: bool) -> int:
        """Of one column."""
        total = 0
        for side in self.format.sides[: 1 + self.latent]:
            per_round = 4 * self.widest_chunk(side)
            size = 4 if wide and side.bits else self.format.dtype.size
            total += ceil_div(side.dim, per_round) * per_round * size
        return total

    def precisions(self) -> list[tuple[bool, bool]]:
        """The choices of `precise` and `wide_queries`, the best first."""
        if self.format.dtype.size == 4:
            return [(True, False)]
        if self.cuda:  # Precise weights take a second multiply, and wide queries a conversion.
            return [(not (self.long_call or self.summed.bits), False), (False, False)]
        return [(True, self.format.quantized), (True, False), (False, False)]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _fit(tuning: Tuning, work: _Work, columns: int) -> Tiling | None:
    """The smallest team that has registers to spare. Mirrors the spaces in sweep.h."""
    tiles = ceil_div(columns, 8)
    roomy = (
        team
        for team in _TEAMS
        if 2 * tiles * work.slice(team)[0] <= _FEW_SUMS and work.spare_registers(team, tiles) >= 4
    )
    team = next(roomy, _TEAMS[-1])
    spare = work.spare_registers(team, tiles)
    chunk = work.slice(team)[1]
    if spare < 0:
        # Narrower loads make room, and with this many columns it is not loads that take the time.
        if work.cuda or work.format.quantized or spare < -14:
            return None
        chunk = min(chunk, work.widest_chunk(work.summed) // 2)
    simdgroups = max(team, tuning.simdgroups)
    room = THREADGROUP_BYTES - simdgroups * 4 * (16 * tiles + 36)  # less scratch, places and votes
    results = columns * (work.summed.dim + 2) * 4
    while simdgroups > team and simdgroups // team * results > room:
        simdgroups //= 2
    if work.listed and results > room and spare < 0 and columns > _MOST_WAITING:
        return None
    crowded = spare < 10 or work.format.quantized
    ahead = _LEAST_AHEAD if crowded and not work.cuda else tuning.ahead
    for precise, wide in work.precisions():
        weights = (team > 1) * 16 * simdgroups * 8 * tiles * (4 if precise else 2)
        if columns * work.query_bytes(wide) + weights <= room:
            sizes = columns, simdgroups, team, chunk, ahead
            return Tiling(*sizes, int(precise), int(wide), not work.cuda, results > room)
    return None


@lru_cache(maxsize=256)
def tiling_for(
    tuning: Tuning,
    record_format: Format,
    latent: bool,
    n_columns: int,
    long_call: bool,
    cuda: bool,
    listed: bool = False,
) -> Tiling:
    """For `n_columns` on each KV head: the fewest reads of the history, then the least padding."""
    work = _Work(record_format, latent, long_call, cuda, listed)
    fitting = [t for n in range(4, tuning.columns + 1, 4) if (t := _fit(tuning, work, n))]
    return min(
        fitting,
        key=lambda t: (ceil_div(n_columns, t.columns), ceil_div(t.columns, 8), -t.columns),
    )
