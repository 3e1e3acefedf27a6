"""The `metal` and `cuda` targets: each operation as launches of the kernels in metal_src/."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import mlx.core as mx

from ..spec.formats import Format, Opaque, Records
from ..spec.layout import MAX_ROWS, LayerSpec
from ..spec.retention import MAX_TOKENS, Sliding
from . import choosing, tuning
from .base import (
    Allocation,
    Choice,
    Integers,
    Lined,
    Listing,
    Reader,
    Region,
    Scoring,
    Seen,
    Target,
)
from .cuda_uploads import CudaUploads
from .launcher import LEAST_DEVICE_SIZE, Kernel, Launch, first_ticket, integers, pages
from .plan import Plan, RowPlan, Run
from .tiling import ceil_div, tiling_for
from .uploads import FIXED_FIELDS, Uploads, fields_of
from .variants import (
    STORAGE,
    AttentionVariant,
    GroupVariant,
    RecentVariant,
    ScoreVariant,
    TakeVariant,
    Variants,
    element_type,
)

_WORDS = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}
_MAX_FUSED_DIM = 576
_SHORT_QUERIES = 8
_WIDEST_ENCODED = {8: 256, 4: 128}
_LAYERS_AHEAD = 2
_COPY_THREADS = 256
_COPY_BYTES = 32  # per thread


def _as_words(records: mx.array) -> mx.array:
    """In the widest words, which transfers move."""
    size = records.shape[-1] * records.itemsize
    return records.view(_WORDS[min(size & -size, 8)])


def _appends_apart(record_format: Format, n_tokens: int) -> bool:
    """In one launch, every column encodes the new tokens for itself, which takes registers too."""
    for side in record_format.sides:
        if side.bits and side.dim > _WIDEST_ENCODED[side.bits]:
            return True
    return n_tokens > _SHORT_QUERIES


class _Launches(NamedTuple):
    """Those of one call, which serve every step whose `sizes` are the same."""

    sizes: Hashable
    append: Launch | None = None
    attend: Launch | None = None
    merge: Launch | None = None
    inline: bool = False
    swaps: bool = False
    """Whether the result has its queries before its heads."""
    variant: AttentionVariant | None = None


class _Fused:
    __slots__ = ("arrays", "launches", "sizes")

    def __init__(self, launches: _Launches, arrays: list[Any]) -> None:
        self.launches, self.sizes, self.arrays = launches, launches.sizes, arrays
        """The plan, and the page table or None."""

    @property
    def variant(self) -> Any:
        return self.launches.variant

    def reading(self, arrays: list[Any]) -> "_Fused":
        return _Fused(self.launches, arrays)

    def attend(self, region: Region, queries: Any, keys: Any, values: Any, sinks: Any) -> Any:
        (_, append, attend, merge, inline, swaps, _), (plan, table) = self.launches, self.arrays
        paged = () if table is None else (table, region.on_device)
        if append is not None:
            append.run([plan, keys, values, *paged], region.allocation)
        if attend is None:
            return None
        inputs = [plan, queries, keys, values] if inline else [plan, queries]
        if sinks is not None:
            inputs.append(sinks)
        inputs += paged
        (out,) = attend.run(inputs, region.allocation)
        if merge is not None:
            (out,) = merge.start(inputs=[plan, out])
        return out.swapaxes(1, 2) if swaps else out


class _RecentLaunches(NamedTuple):
    sizes: Hashable
    append: Launch | None
    """That of the codes, where the merge does not store them."""
    sweep: Launch
    merge: Launch
    swaps: bool
    variant: RecentVariant


class _FusedWithRecent:
    """A sweep over the codes, and a merge that adds the recent tokens and stores the call's."""

    __slots__ = ("_launches", "arrays", "sizes", "variant")

    def __init__(self, launches: _RecentLaunches, arrays: list[Any]) -> None:
        self._launches, self.sizes, self.variant = launches, launches.sizes, launches.variant
        self.arrays = arrays
        """The plans of the append, the sweep and the ring, and the last two's page tables."""

    def reading(self, arrays: list[Any]) -> "_FusedWithRecent":
        return _FusedWithRecent(self._launches, arrays)

    def attend(self, region: Any, queries: Any, keys: Any, values: Any, sinks: Any) -> Any:
        _, append, sweep, merge, swaps, variant = self._launches
        codes, ring = region[:2]
        writing, plan, ring_plan, table, ring_table = self.arrays
        paged = () if table is None else (table, codes.on_device)
        if append is not None:
            append.run([writing, keys, values, *paged], codes.allocation)
        inputs = [plan, queries, *paged] if sinks is None else [plan, queries, sinks, *paged]
        inputs = [plan, *sweep.run(inputs, codes.allocation), ring_plan, queries]
        if variant.stores:
            inputs += (keys, values)
        if paged:
            inputs += (ring_table, ring.on_device)
        if variant.encodes:
            (out,) = merge.run([*inputs, *paged], codes.allocation, ring.allocation)
        else:
            (out,) = merge.run(inputs, ring.allocation)
        return out.swapaxes(1, 2) if swaps else out


class _StoringTwice(NamedTuple):
    """The appends to a layer and to its ring."""

    parts: Sequence[_Fused]
    sizes: Any
    variant: Any = None

    @property
    def arrays(self) -> Any:
        return [part.arrays for part in self.parts]

    def reading(self, arrays: list[Any]) -> Any:
        return self._replace(parts=[*map(_Fused.reading, self.parts, arrays)])

    def attend(self, region: Any, queries: Any, keys: Any, values: Any, sinks: Any) -> None:
        for part, own in zip(self.parts, region, strict=False):
            part.attend(own, None, keys, values, None)


@cache
def _without_newest(spec: LayerSpec, n: int) -> LayerSpec:
    """Past its newest n tokens, a query sees what one n places back does in a narrower window."""
    keep, span = spec.retention.keep, min(spec.retention.span - n, MAX_TOKENS)
    return replace(spec, retention=Sliding(keep + span, keep))


class KernelTarget(Target):
    def __init__(self, name: str) -> None:
        self.name = name
        self.tuning = tuning.CUDA if name == "cuda" else tuning.METAL
        self.uploads = CudaUploads() if name == "cuda" else Uploads()
        self._variants = Variants(cuda=name == "cuda")
        self._transfers = lru_cache(maxsize=4)(self._plan_transfers)
        """Every layer of a fork, a growth or a restore makes the same moves."""

    def upload(self, values: Integers) -> mx.array:
        return self.uploads.array(values)

    def _plan_array(self, region: Region, plan: Plan, purpose: str, fields: list[int]) -> mx.array:
        return self.uploads.plan(region.allocation, (purpose, id(plan.spec)), fields)

    def allocate(self, strips: int, slots: int, record_format: Records) -> Allocation:
        size = record_format.record_bytes
        word = min(size & -size, 8)
        strips = max(strips, ceil_div(LEAST_DEVICE_SIZE, slots * size // word))
        words = mx.zeros((strips, slots, size // word), _WORDS[word])
        # MLX ends a command buffer once the elements bound to it pass a limit, used or not. So
        # kernels get a view that has the buffer's address and shape, but spans one element.
        # A pool's kernels never ask for its length. Leaving that out lets a trace outlast growth.
        shown = LEAST_DEVICE_SIZE if isinstance(record_format, Opaque) else strips
        view = mx.broadcast_to(words[:1, :1, :1], (shown, *words.shape[1:]))
        return Allocation(view, first_ticket(), whole=words)

    def adopt(self, records: mx.array) -> Allocation:
        words = _as_words(records)
        if words.size < LEAST_DEVICE_SIZE:
            words = mx.pad(words, [(0, LEAST_DEVICE_SIZE), (0, 0), (0, 0)])
        return Allocation(mx.contiguous(words), first_ticket())

    def surrender(self, allocation: Allocation, record_format: Records) -> mx.array:
        mx.eval(allocation.ticket)
        assert allocation.whole is not None
        return allocation.whole.view(record_format.record_dtype)

    def positions(self, region: Region, offsets: Sequence[int]) -> mx.array:
        fields = [*[0] * FIXED_FIELDS, *offsets]
        return self.uploads.plan(region.allocation, "positions", fields)[FIXED_FIELDS:]

    def append(self, region: Region, plan: Plan, keys: mx.array, values: mx.array) -> None:
        if "append" not in plan.prepared:
            plan.prepared["append"] = self.fused(region, plan, None)
        plan.prepared["append"].attend(region, None, keys, values, None)

    def gather(
        self, region: Region, plan: Plan, new: Sequence[mx.array] = (), screen: bool = False
    ) -> Seen:
        key = f"gather {len(new)} {screen}"
        if key not in plan.prepared:
            plan.prepared[key] = (
                self._variants.gather(plan, bool(new), screen),
                self._plan_array(region, plan, "gather", fields_of(plan)),
            )
        launch, fields = plan.prepared[key]
        inputs: list[Any] = [fields, *new]
        if plan.table is not None:
            inputs += (plan.table, region.on_device)
        return Seen(*launch.run(inputs, region.allocation))

    def taking(self, region: Region, plan: Plan, n_tokens: int) -> Reader:
        launch = self._variants.gather(plan, False, False, n_tokens)

        def run(arrays: Sequence[Any], region: Region, positions: mx.array) -> Seen:
            fields, table = arrays
            return Seen(*launch.run([fields, positions, *pages(table, region)], region.allocation))

        arrays = self._plan_array(region, plan, "take", fields_of(plan)), plan.table
        sizes = plan.piece_tokens, n_tokens
        return Reader(run, arrays, sizes, TakeVariant(plan.spec.format, plan.piece_tokens))

    def grouping(self, region: Region, plan: Plan, group: int, n_tokens: int) -> Reader:
        launch = self._variants.group(plan, group, n_tokens)

        def run(arrays: Sequence[Any], region: Region, rows: mx.array) -> Lined:
            fields, table = arrays
            return Lined(*launch.run([fields, rows, *pages(table, region)], region.allocation))

        arrays = self._plan_array(region, plan, "group", fields_of(plan)), plan.table
        variant = GroupVariant(plan.spec.format, plan.piece_tokens, group)
        return Reader(run, arrays, (plan.piece_tokens, n_tokens), variant)

    def choosing_variant(
        self, plan: Plan, choice: Choice, n_heads: int, n_queries: int
    ) -> ScoreVariant | None:
        return choosing.variant(plan, choice, n_heads, n_queries) if self.fuses(plan.spec) else None

    def choosing(
        self, region: Region, variant: Any, choice: Choice, n_heads: int, plan: Plan, queries: range
    ) -> Reader:
        sizes, fields = choosing.planned(self.tuning, variant, choice, plan, len(queries))
        kernels = self._variants.score(plan, variant), self._variants.select()
        run = choosing.launches(self.uploads, *kernels, variant, choice, sizes)
        arrays = self._plan_array(region, plan, "choose", fields), plan.table
        return Reader(run, arrays, (plan.piece_tokens, sizes))

    def chosen_variant(
        self,
        plan: Plan,
        listing: Listing,
        scoring: Scoring,
        n_heads: int,
        n_queries: int,
        sinks: mx.Dtype | None,
    ) -> AttentionVariant | None:
        """Queries have their own tokens, so only the heads of one share a read of them."""
        if not self.fuses(plan.spec):
            return None
        record_format, long_call = plan.spec.format, n_queries > _SHORT_QUERIES
        work = record_format, scoring.latent, n_heads // plan.spec.heads, long_call
        tiling = tiling_for(self.tuning, *work, self.name == "cuda", listed=True)
        how = scoring.latent, scoring.softcap is not None, sinks, listing.block
        split = not long_call
        return AttentionVariant(record_format, plan.piece_tokens, tiling, False, split, *how)

    def attending_chosen(
        self,
        region: Region,
        variant: Any,
        listing: Listing,
        scoring: Scoring,
        n_heads: int,
        plan: Plan,
        queries: range,
    ) -> Reader:
        n_rows, heads, tiling = len(plan.rows), plan.spec.heads, variant.tiling
        per_split = len(queries) * heads * ceil_div(n_heads // heads, tiling.columns)
        split_tokens, splits, _ = tuning.split_history(
            self.tuning, [listing.n_tokens] * n_rows, per_split, tiling.simdgroups
        )
        if not variant.split or sum(splits) > MAX_ROWS:
            split_tokens, splits = listing.n_tokens, [1] * n_rows
        shape = n_rows, n_heads, len(queries)
        attend, merge = self._variants.attend(plan, variant, shape, per_split, sum(splits))

        def run(arrays: Sequence[Any], region: Region, *inputs: Any) -> mx.array:
            (fields, table), (queries, chosen, sinks) = arrays, inputs
            if chosen.size < LEAST_DEVICE_SIZE:  # No launch reaches the rows that this adds.
                chosen = mx.pad(chosen, [(0, LEAST_DEVICE_SIZE), (0, 0), (0, 0), (0, 0)])
            own = [fields, queries, mx.contiguous(chosen), *[sinks] * (sinks is not None)]
            (out,) = attend.run([*own, *pages(table, region)], region.allocation)
            if merge is not None:
                (out,) = merge.start(inputs=[fields, out])
            return out.swapaxes(1, 2) if shape[2] > 1 else out

        fields = fields_of(plan, scoring, split_tokens, splits, sum(splits))
        arrays = self._plan_array(region, plan, "chosen", fields), plan.table
        return Reader(run, arrays, (plan.piece_tokens, shape, splits[0]))

    def pace(self, running: list[mx.array], output: mx.array) -> None:
        mx.async_eval(output)
        running.append(output)
        if len(running) > _LAYERS_AHEAD:
            mx.eval(running.pop(0))

    def fuses(self, spec: LayerSpec) -> bool:
        return all(side.dim % 16 == 0 and side.dim <= _MAX_FUSED_DIM for side in spec.format.sides)

    def beats_gathering(self, n_queries: int, n_scores: int) -> bool:
        return n_queries <= self.tuning.most_queries and n_scores <= self.tuning.most_scores

    def variant(
        self,
        record_format: Format,
        piece_tokens: int,
        scoring: Scoring,
        group: int,
        n_queries: int,
        has_keys: bool = True,
        sinks: mx.Dtype | None = None,
    ) -> AttentionVariant:
        """For `group` query heads on each KV head. One that is not `split` becomes so on long rows.

        Only short calls have both forms. Sparing long ones the merge is not worth more variants.
        """
        long_call = n_queries > _SHORT_QUERIES
        work = record_format, scoring.latent, group * n_queries, long_call
        tiling = tiling_for(self.tuning, *work, self.name == "cuda")
        return AttentionVariant(
            record_format,
            piece_tokens,
            tiling,
            inline=has_keys and not _appends_apart(record_format, n_queries),
            split=long_call or tiling.direct,
            latent=scoring.latent,
            softcap=scoring.softcap is not None,
            sinks=sinks,
        )

    def fused(
        self,
        region: Region,
        plan: Plan,
        scoring: Scoring | None,
        shape: Sequence[int] = (),
        has_keys: bool = True,
        sinks: mx.Dtype | None = None,
    ) -> _Fused:
        longest = max([row.count for row in plan.rows])
        if scoring is None:
            return self._storing(region, plan, (plan.piece_tokens, longest))

        n_rows, n_heads, n_queries = shape
        group, variant = n_heads // plan.spec.heads, plan.launches.get("variant")
        if variant is None or variant.piece_tokens != plan.piece_tokens:
            variant = plan.launches["variant"] = self.variant(
                plan.spec.format, plan.piece_tokens, scoring, group, n_queries, has_keys, sinks
            )
        inline, tiling = variant.inline, variant.tiling
        per_split = plan.spec.heads * ceil_div(group * n_queries, tiling.columns)
        # Tokens that are already stored are history to the queries after them.
        history = [row.count and row.start + (0 if inline else row.count - 1) for row in plan.rows]
        split_tokens, splits, n_launched = tuning.split_history(
            self.tuning, history, per_split, tiling.simdgroups
        )
        if n_launched > MAX_ROWS:
            split_tokens, splits, n_launched = max(history), [1] * n_rows, n_rows
        n_appended = longest * (has_keys and not inline)
        sizes, launches = (plan.piece_tokens, n_appended, n_launched), plan.launches.get("attend")
        if launches is None or launches.sizes != sizes:
            variant = variant._replace(split=variant.split or n_launched > n_rows)
            attend, merge = self._variants.attend(plan, variant, shape, per_split, n_launched)
            append = self._variants.append(plan) if n_appended else None
            launches = _Launches(sizes, append, attend, merge, inline, n_queries > 1, variant)
            plan.launches["attend"] = launches
        fields = fields_of(plan, scoring, split_tokens, splits, n_launched)
        purpose = "attend" if inline else "reuse"
        return _Fused(launches, [self._plan_array(region, plan, purpose, fields), plan.table])

    def recent_variant(
        self,
        codes: tuple[Format, int],
        ring: tuple[int, int],
        scoring: Scoring,
        group: int,
        n_queries: int,
        has_keys: bool = True,
        sinks: mx.Dtype | None = None,
    ) -> RecentVariant:
        """`codes` is a format and the tokens in a piece, and `ring` a span and the same."""
        sweep = self.variant(*codes, scoring, group, n_queries, False, sinks)._replace(split=True)
        # In a call that is longer than the ring's span, the sweep needs the call's own codes.
        apart = n_queries > ring[0] or _appends_apart(codes[0], n_queries)
        return RecentVariant(sweep, ring[1], has_keys, has_keys and not apart)

    def fused_with_recent(
        self,
        regions: Sequence[Region],
        plans: Sequence[Plan],
        scoring: Scoring | None,
        shape: Sequence[int] = (),
        has_keys: bool = True,
        sinks: mx.Dtype | None = None,
    ) -> Any:
        (codes, ring), known = plans, plans[0].launches
        if scoring is None:
            parts = [self.fused(*own, None) for own in zip(regions, plans, strict=True)]
            return _StoringTwice(parts, (parts[0].sizes, parts[1].sizes))
        n, heads = ring.spec.retention.span, codes.spec.heads
        if "recent" not in known:  # The self-test names the variant that it wants.
            storage = (codes.spec.format, codes.piece_tokens), (n, ring.piece_tokens)
            how = scoring, shape[1] // heads, shape[2], has_keys, sinks
            known["recent"] = self.recent_variant(storage[0], storage[1], *how)
        variant = known["recent"]
        rows = [RowPlan(row.row, row.start - n, row.count, row.phase) for row in codes.rows]
        older = Plan(_without_newest(codes.spec, n), rows, codes.table, codes.piece_tokens)
        older.launches, known["variant"] = known, variant.codes
        sweep = self.fused(regions[0], older, scoring, shape, False, sinks)
        apart = has_keys and not variant.encodes and any(row.count for row in rows)
        store = self.fused(regions[0], codes, None) if apart else None
        sizes, launches = (sweep.sizes, store and store.sizes), known.get("both")
        if launches is None or launches.sizes != sizes:
            merge = self._variants.merge_with_recent(variant, shape, heads)
            first: Any = store and store.launches.append, sweep.launches.attend
            launches = _RecentLaunches(sizes, first[0], first[1], merge, shape[2] > 1, variant)
            known["both"] = launches
        ring_plan = self._plan_array(regions[1], ring, "recent", fields_of(ring))
        writing = store and store.arrays[0]
        return _FusedWithRecent(
            launches, [writing, sweep.arrays[0], ring_plan, codes.table, ring.table]
        )

    def _storing(self, region: Region, plan: Plan, sizes: Hashable) -> _Fused:
        launches = plan.launches.get("append")
        if launches is None or launches.sizes != sizes:
            launches = plan.launches["append"] = _Launches(sizes, self._variants.append(plan))
        fields = self._plan_array(region, plan, "append", fields_of(plan))
        return _Fused(launches, [fields, plan.table])

    def attend(
        self,
        region: Region,
        plan: Plan,
        scoring: Scoring,
        queries: mx.array,
        keys: mx.array | None,
        values: mx.array | None,
        sinks: mx.array | None,
        variant: AttentionVariant | None = None,
    ) -> mx.array:
        """fused(), for a single launch. A `variant` replaces the one that the shape would get."""
        plan.launches["variant"] = variant
        dtype = None if sinks is None else sinks.dtype
        fused = self.fused(region, plan, scoring, queries.shape[:3], keys is not None, dtype)
        return fused.attend(region, queries, keys, values, sinks)

    def _copying_kernel(
        self, name: str, inputs: Sequence[str], outputs: Sequence[str], word: int, **defines: object
    ) -> tuple[Kernel, int]:
        """A kernel built on elementwise.h, and the elements that one threadgroup takes."""
        batch = min(_COPY_BYTES // word, 16)
        word_type = {1: "uint8_t", 2: "uint16_t", 4: "uint32_t", 8: "uint64_t"}[word]
        kernel = self._variants.kernel(
            name,
            inputs,
            outputs,
            None,
            "storage" not in inputs,
            threads=_COPY_THREADS,
            batch=batch,
            word=word_type,
            **defines,
        )
        return kernel, _COPY_THREADS * batch

    def transfer(
        self,
        source: Allocation,
        target: Allocation,
        moves: Sequence[tuple[Run, Run]],
        n_strips: int,
        record_format: Records,
    ) -> None:
        size, old, new = record_format.record_bytes, source.buffer, target.buffer
        word, pitches = min(old.itemsize, new.itemsize, size & -size), (old.shape[1], new.shape[1])
        for launch, runs in self._transfers(tuple(moves), n_strips, size, word, pitches):
            launch.run([runs], target, source)

    def _plan_transfers(
        self,
        moves: Sequence[tuple[Run, Run]],
        n_strips: int,
        record_bytes: int,
        word: int,
        pitches: tuple[int, int],
    ) -> list[tuple[Launch, mx.array]]:
        kernel, per_group = self._copying_kernel(
            "transfer",
            ["runs", "source", "source_ticket", *STORAGE],
            ["next_source_ticket", "next_ticket"],
            word,
            record=record_bytes,
        )
        launches = []
        for first in range(0, len(moves), MAX_ROWS):
            some = moves[first : first + MAX_ROWS]
            fields: list[int] = []
            for old, new in some:
                fields += (old.strip, old.slot, old.pitch or pitches[0])
                fields += (new.strip, new.slot, new.pitch or pitches[1], new.length)
            words = max(run.length for run, _ in some) * record_bytes // word
            groups = ceil_div(words, per_group), n_strips, len(some)
            launches.append((Launch(kernel, groups, _COPY_THREADS, (), 2), integers(fields)))
        return launches

    def _elementwise(
        self, name: str, inputs: dict[str, mx.array], like: mx.array, **defines: object
    ) -> mx.array:
        kernel, per_group = self._copying_kernel(
            name, list(inputs), ["out"], like.itemsize, **defines
        )
        groups = ceil_div(like.size, per_group), 1, 1
        launch = Launch(kernel, groups, _COPY_THREADS, [(like.shape, like.dtype)])
        return launch.start(inputs=list(inputs.values()))[0]

    def copy(self, x: mx.array) -> mx.array:
        words = x.view(_WORDS[x.itemsize])
        return self._elementwise("copy", {"x": words}, words).view(x.dtype)

    def saxpy(self, a: float, x: mx.array, y: mx.array) -> mx.array:
        inputs = {"a": mx.array([a], mx.float32), "x": x, "y": y}
        return self._elementwise("saxpy", inputs, x, element=element_type(x.dtype))

    def copy_rows(
        self, src: mx.array, cache: mx.array, row_size: int, capacity: int, slot: int, rows: range
    ) -> mx.array:
        kernel = self._variants.kernel(
            "kv_cache_copy",
            ["sizes", "src", "cache"],
            ["out"],
            None,
            True,
            element=element_type(src.dtype),
        )
        groups = ceil_div(cache.size, _COPY_THREADS), 1, 1
        launch = Launch(kernel, groups, _COPY_THREADS, [(cache.shape, cache.dtype)])
        return launch.start(
            inputs=[integers((row_size, capacity, slot, rows.start, len(rows))), src, cache]
        )[0]

    def delay(self, x: mx.array, rounds: int) -> mx.array:
        """A copy of `x` that arrives late, for forcing races."""
        kernel = self._variants.kernel(
            "delay", ["rounds", "x"], ["out"], None, True, element=element_type(x.dtype)
        )
        launch = Launch(kernel, (ceil_div(x.size, 32), 1, 1), 32, [(x.shape, x.dtype)])
        return launch.start(inputs=[integers((rounds,)), x.reshape(-1)])[0]
