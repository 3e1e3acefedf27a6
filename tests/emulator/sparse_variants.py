"""The sources of the kernels for sparse layers and recent tokens, as MLX would generate them."""

from unittest import mock

import mlx.core as mx

from kvcache.spec.formats import Format
from kvcache.spec.layout import LayerSpec
from kvcache.spec.retention import Global, Recent
from kvcache.targets.base import Choice, Listing, Scoring
from kvcache.targets.kernels import KernelTarget
from kvcache.targets.plan import Plan, RowPlan

from .generated import recording


def _recorded(record_format, n_queries, paged, launch):
    found, target = [], KernelTarget("metal")
    region = target.paged_region(target.allocate(1, 16, record_format), 0)
    table = mx.zeros((1, 8, 1), mx.int32) if paged else None
    rows = [RowPlan(0, 9000, n_queries, 0)]
    plan = Plan(LayerSpec(1, record_format, Global()), rows, table, 16 * paged)
    with mock.patch.object(mx.fast, "metal_kernel", recording(found)):
        launch(target, region, plan)
    return found


def choosing(dim, heads, summed=True, n_queries=1, dtype=mx.bfloat16, paged=True):
    """Scoring, and then selecting. Nothing, if the kernels do not take this shape."""

    def launch(target, region, plan):
        choice = Choice(16, 1, 1, 0, summed)
        if (variant := target.choosing_variant(plan, choice, heads, n_queries)) is not None:
            inputs = mx.zeros((1, heads, n_queries, dim), dtype), mx.zeros((1, heads, n_queries))
            reader = target.choosing(region, variant, choice, heads, plan, range(n_queries))
            reader.run(region, *inputs[: 1 + summed])

    return _recorded(Format(dtype, dim // 2, dim // 2), n_queries, paged, launch)


def chosen(record_format, heads, block=1, latent=False, n_queries=1, paged=True):
    def launch(target, region, plan):
        listing, scoring = Listing(1, 8, block), Scoring(1.0, None, latent)
        dim = record_format.key_dim + latent * record_format.value_dim
        queries = mx.zeros((1, heads, n_queries, dim), record_format.dtype)
        variant = target.chosen_variant(plan, listing, scoring, heads, n_queries, None)
        how = variant, listing, scoring, heads, plan, range(n_queries)
        lists = mx.zeros((1, 1, n_queries, 8), mx.int32)
        target.attending_chosen(region, *how).run(region, queries, lists, None)

    return _recorded(record_format, n_queries, paged, launch)


def taking(record_format, paged=True):
    def launch(target, region, plan):
        target.taking(region, plan, 3).run(region, mx.zeros((1, 1, 3), mx.int32))

    return _recorded(record_format, 1, paged, launch)


def grouping(record_format, group, paged=True):
    def launch(target, region, plan):
        rows = mx.zeros((1, 1, 1, 2 * record_format.key_dim), record_format.dtype)
        target.grouping(region, plan, group, 1).run(region, rows)

    return _recorded(record_format, 1, paged, launch)


def merging_recent(record_format, latent=False, paged=True):
    def launch(target, region, plan):
        spec = LayerSpec(1, record_format, Recent(64))
        ring, dims = Plan(spec, plan.rows, plan.table, 4 * paged), record_format.sides
        keys, values = (mx.zeros((1, 1, 1, side.dim), record_format.dtype) for side in dims)
        queries = mx.zeros((1, 4, 1, dims[0].dim + latent * dims[1].dim), record_format.dtype)
        how = Scoring(1.0, None, latent), queries.shape[:3]
        fused = target.fused_with_recent([region] * 2, [plan, ring], *how)
        fused.attend([region] * 2, queries, keys, values, None)

    return _recorded(record_format, 1, paged, launch)[-1:]
