"""From how many queries on it is quicker to gather a long history than to attend in place.

The fused kernel reads the history once for every 32 columns, where gathering copies it once and
stock attention may have a faster multiply. So the two race, once for each shape on a machine.
"""

from bisect import bisect_left
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from .. import targets
from ..errors import DeviceMemoryError
from ..spec.device import free_memory
from ..spec.layout import LayerSpec
from ..spec.retention import BLOCK_TOKENS
from ..targets import race, timing
from ..targets.base import Region, Scoring, Target
from ..targets.kernels import KernelTarget
from ..targets.plan import Plan, RowPlan
from .attention import causal_attention
from .signature import Signature

LEAST_HISTORY = 1024
"""For the mean row. On less, a call's launches cost more than its arithmetic, and it is fused."""
_MOST_HISTORY, _LAYERS = 16384, 4
_BYTES = 192 * 2**20  # of history: more than a GPU's own caches hold
_MOST_SCORES = 2**26  # that stock attention may spell out


class Shape(NamedTuple):
    spec: LayerSpec
    n_heads: int
    scoring: Scoring
    sinks: mx.Dtype | None = None

    @classmethod
    def of(cls, signature: Signature) -> "Shape":
        return cls(signature.spec, signature.n_heads, signature.scoring, signature.sinks)

    @property
    def races(self) -> bool:
        return not self.spec.retention.evicts(LEAST_HISTORY)


def length(target: Target, shape: Shape, piece_tokens: int, again: bool = False) -> int:
    """The fewest queries that gather. Without a result, one more than the tuning ever fuses."""
    assert isinstance(target, KernelTarget)
    spec, n_heads, scoring, _ = shape
    # Not the length of a piece, which follows the pool's size and so may differ between processes.
    placement = "paged" if piece_tokens else "contiguous"
    how = spec.retention.window, scoring.latent, scoring.softcap is not None
    subject = "gathering", placement, spec.format, spec.heads, n_heads, *how
    found = targets.race_result(target, subject, partial(_race, target, shape, piece_tokens), again)
    return target.tuning.most_queries + 1 if found is None else int(found)


def _race(target: KernelTarget, shape: Shape, piece_tokens: int) -> int:
    layers, most = _Layers(target, shape, piece_tokens), target.tuning.most_queries
    if not layers.gathering_wins(most):
        return most + 1
    return bisect_left(range(most), True, lo=2, key=layers.gathering_wins)


class _Layers:
    """A few layers of one row, each with storage of its own, and a long history in it."""

    def __init__(self, target: KernelTarget, shape: Shape, piece_tokens: int) -> None:
        spec, most = shape.spec, target.tuning.most_queries
        fitting = min(_BYTES // _LAYERS // spec.token_bytes, _MOST_SCORES // most // shape.n_heads)
        n_held = min(max(fitting, LEAST_HISTORY), _MOST_HISTORY, spec.retention.n_seen(2**30) - 1)
        slots = -(-(n_held + most) // BLOCK_TOKENS) * BLOCK_TOKENS
        if free_memory() < 4 * _LAYERS * slots * spec.token_bytes:
            raise DeviceMemoryError("There is too little free memory to race the kernels.")
        self.target, self.shape, self._n_held = target, shape, n_held
        self._plan, size = Plan(spec, []), (spec.heads, slots)
        if piece_tokens:
            order = np.random.default_rng(0).permutation(slots // piece_tokens)[None, :, None]
            table = target.upload((order * spec.heads * piece_tokens).astype(np.int32))
            self._plan, size = Plan(spec, [], table, piece_tokens), (1, spec.heads * slots)
        self.regions = [
            target.paged_region(target.allocate(*size, spec.format), 0) for _ in range(_LAYERS)
        ]
        history = [timing.noise(spec.heads, n_held, s.dim, spec.format) for s in spec.format.sides]
        for region in self.regions:
            target.append(region, self._planned(0, n_held), *history)
        mx.eval([region.allocation.ticket for region in self.regions])

    def _planned(self, start: int, count: int) -> Plan:
        return replace(self._plan, rows=[RowPlan(0, start, count, 0)], prepared={}, launches={})

    def gathering_wins(self, n_queries: int) -> bool:
        spec, n_heads, scoring, dtype = self.shape
        plan, sizes = self._planned(self._n_held, n_queries), (1, n_heads, n_queries)
        fused = self.target.fused(self.regions[0], plan, scoring, sizes, sinks=dtype)
        if not targets.admits(self.target, fused.variant):
            return False  # Such calls gather whatever is found here.
        sinks = None if dtype is None else mx.zeros((n_heads,), dtype)
        ways = fused.attend, partial(self._by_gathering, plan, {})
        arrays = timing.inputs([timing.Layer(spec, n_heads, scoring.latent)] * _LAYERS, n_queries)
        sides = [_Side(way, self.regions, sinks) for way in ways]
        return race.ratio_of(sides, arrays) >= race.CLEAR_LOSS

    def _by_gathering(
        self,
        plan: Plan,
        shared: dict[Any, mx.array],
        region: Region,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        sinks: mx.array | None,
    ) -> mx.array:
        retention = plan.spec.retention
        self.target.append(region, plan, keys, values)
        screen = retention.evicts(self._n_held + queries.shape[2])
        seen = self.target.gather(region, plan, (), screen)
        return causal_attention(queries, seen, retention, self.shape.scoring, sinks, shared)


class _Side(NamedTuple):
    attend: Any
    regions: list[Region]
    sinks: mx.array | None

    def step(self, arrays: Any) -> list[mx.array]:
        out: Any = None
        for region, (queries, keys, values) in zip(self.regions, arrays, strict=True):
            out = self.attend(region, timing.after(out, queries), keys, values, self.sinks)
        return [out]

    def trim(self, n_tokens: int) -> None:
        """Nothing to do: every step writes to the same slots."""
