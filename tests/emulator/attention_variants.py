"""The sources of attention's variants, as MLX would generate them for Metal."""

from typing import NamedTuple
from unittest import mock

import mlx.core as mx

from kvcache.spec.formats import Format
from kvcache.spec.layout import LayerSpec
from kvcache.spec.retention import Global
from kvcache.targets.base import Scoring
from kvcache.targets.kernels import KernelTarget
from kvcache.targets.plan import Plan, RowPlan
from kvcache.targets.tuning import METAL, Tuning

from .generated import recording


class Variant(NamedTuple):
    format: Format
    heads: int
    """Query heads for each KV head."""
    n_queries: int = 1
    latent: bool = False
    paged: bool = True
    extras: bool = False
    """Whether it has sinks and a softcap."""
    history: int = 9000
    tuning: Tuning = METAL

    def __str__(self):
        sides = (f"{side.dim}@{side.bits or self.format.dtype}" for side in self.format.sides)
        flags = [name for name in ("latent", "paged", "extras") if getattr(self, name)]
        words = [*sides, f"{self.heads}x{self.n_queries}", *flags, f"on-{self.history}"]
        return "-".join(words).replace("mlx.core.", "")

    def sources(self):
        """Of the attention kernel, and then of the merge if there is one."""
        found, target, record_format = [], KernelTarget("metal"), self.format
        target.tuning = self.tuning
        dims = [side.dim for side in record_format.sides]
        queries, keys, values = (
            mx.zeros((1, heads, self.n_queries, dim), record_format.dtype)
            for heads, dim in ((self.heads, sum(dims[: 1 + self.latent])), *((1, n) for n in dims))
        )
        region = target.paged_region(target.allocate(1, 16, record_format), 0)
        table = mx.zeros((1, 8, 1), mx.int32) if self.paged else None
        rows = [RowPlan(0, self.history, self.n_queries, 0)]
        plan = Plan(LayerSpec(1, record_format, Global()), rows, table, 16 * self.paged)
        scoring = Scoring(1.0, 50.0 if self.extras else None, self.latent)
        sinks = mx.zeros((self.heads,)) if self.extras else None
        with mock.patch.object(mx.fast, "metal_kernel", recording(found)):
            target.attend(region, plan, scoring, queries, keys, values, sinks)
        return [source for source in found if "kvcache_append" not in source]
