"""A call on a quantized layer that keeps its newest tokens as they were given, in a ring.

The query at position p sees p - n + 1 to p in the ring, and the rest through their codes. Both get
every token, so what a query sees does not depend on how the tokens were cut into calls.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from ..errors import RollbackError
from ..targets.base import Fused, Region, Seen
from ..targets.plan import Plan
from .attention import Exact
from .call import Call

Blocks = list[tuple[slice, Seen]]

Regions = tuple[Region, Region, dict[int, tuple[Region, Blocks | None, Blocks]]]
"""What such a call takes in the place of a region: the codes, the ring, and what was gathered.

That is, by kind, what the step's latest call with keys saw in rings, which a long one overwrites.
Layers that share that one's keys attend to it again from there.
"""


class RecentCall(Call):
    ring: Call
    _copies = 2
    _evicted = False

    def __init__(self, ring: Call, *args: Any) -> None:
        self.ring = ring
        super().__init__(*args)

    def _fuses(self) -> bool:
        # Even where pages would let it, since a layer that shares these keys needs them gathered.
        overruns = (call.spec.retention.overruns(max(self.counts)) for call in (self, self.ring))
        return not (self.writes and any(overruns)) and super()._fuses()

    def _launches(self, plan: Plan, shape: Sequence[int]) -> Fused:
        own, plans = self.signature, (plan, self.ring._plan(writing=False))
        how = self.scoring, shape, own.has_keys, own.sinks
        return self.store.target.fused_with_recent(self._some_regions, plans, *how)

    @property
    def _some_regions(self) -> tuple[Region, Region]:
        return self._a_region, self.ring._a_region

    def traceable(self) -> Fused | None:
        if self.signature.has_queries:
            return self.fused
        if self.islands or self.ring.islands:
            return None
        plans = self.write_plan, self.ring.write_plan
        return self.store.target.fused_with_recent(self._some_regions, plans, None)

    def check_history(self, layer: int) -> None:
        try:
            super().check_history(layer)
            self.ring.check_history(layer)
        except RollbackError:
            self._evicted, self.fused = True, None

    def write(self, region: Any, keys: mx.array, values: mx.array) -> None:
        super().write(region[0], keys, values)
        self.ring.write(region[1], keys, values)

    def extend(self, region: Any, keys: Any, values: Any, own_use: bool = False) -> Blocks:
        """One array cannot show each query a token in another form, so these are all codes."""
        self.ring.write(region[1], keys, values)
        return super().extend(region[0], keys, values, own_use)

    def attend(self, region: Any, queries: mx.array, keys: Any, values: Any, sinks: Any) -> Any:
        regions: Regions = region
        codes, ring, gathered = regions
        if not self._evicted:
            exact, window = self.ring.extend(ring, keys, values), None
            if self.spec.retention.bounded:
                window = super().extend(codes, keys, values, own_use=True)
            if self.writes:
                gathered[self.kind] = ring, window, exact
        else:
            source, window, exact = gathered.get(self.kind, (None, None, []))
            if source is not ring:
                raise RollbackError(
                    f"The layer has evicted tokens that the first of these {self.n_tokens:,} "
                    "queries sees. Attend again before the next layer of its shape gets its keys, "
                    f"or use shorter calls, or a `rollback` of at least {self.n_tokens - 1:,}."
                )
        exact_of = partial(self._exact_of, exact)
        if self._pieces is not None:
            super().write(codes, keys, values)
            return self._pieces.attend(codes, queries, sinks, self.signature.out_dim, exact_of)
        if window is None:
            window = super().extend(codes, keys, values, own_use=True)
        return self._attend_by_rows(window, queries, sinks, exact_of)

    def _exact_of(self, blocks: Blocks, rows: slice) -> Exact:
        """Rows that are alike in the layer are alike in its ring too."""
        own, seen = next(block for block in blocks if rows.stop <= block[0].stop)
        exact = Exact(seen.keys, seen.values, self.ring.spec.retention.span)
        return exact.of(slice(rows.start - own.start, rows.stop - own.start))
