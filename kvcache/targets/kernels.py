"""The `metal` and `cuda` targets: the kernels in metal_src/, and how each is launched."""

import struct
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..formats import Format, dtype_name
from ..layout import MAX_ROWS, LayerSpec
from ..plan import PAGE_TOKENS, Plan, Run
from ..positions import MAX_FUSED_QUERIES
from . import tuning, uploads
from .base import Allocation, Region, Scoring, Seen, Target, backlog_of
from .launcher import LEAST_DEVICE_SIZE, Kernel, Launch, build_kernel, first_ticket, integers

_ELEMENTS = {"bfloat16": "bfloat16_t", "float16": "half", "float32": "float"}
_WORDS = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}
_STORAGE = ("storage", "ticket")
_PAGES = ("table", "layer_lane")
_MAX_FUSED_DIM = 256
_ROW_SIMDGROUPS = 4  # in kernels that give each token a simdgroup
_MERGE_SIMDGROUPS = 8
_COPY_THREADS = 256
_COPY_BYTES = 32  # per thread


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _element(dtype: mx.Dtype) -> str:
    return _ELEMENTS[dtype_name(dtype)]


def _as_words(records: mx.array) -> mx.array:
    """In the widest words, which transfers move."""
    size = records.shape[-1] * records.itemsize
    return records.view(_WORDS[min(size & -size, 8)])


def _format_defines(record_format: Format) -> dict[str, object]:
    keys, values = (
        f"{side.dim}, {side.bits or 0}, {side.group}, {side.data.start}, {side.scales.start}"
        for side in record_format.sides
    )
    return {
        "KV_ELEMENT": _element(record_format.dtype),
        "KV_LARGEST": f"{mx.finfo(record_format.dtype).max!r}f",
        "KV_RECORD": record_format.record_bytes,
        "KV_KEYS": keys,
        "KV_VALUES": values,
        "KV_QUANTIZED": record_format.quantized,
    }


def _plan_fields(
    plan: Plan, scoring: Scoring | None = None, split_tokens: int = 0, splits: Sequence[int] = ()
) -> list[int]:
    """The plan as metal_src/placement.h reads it."""
    retention, rows = plan.spec.retention, plan.rows
    fields = [retention.keep, retention.span, plan.spec.heads, plan.strips_per_page, len(rows)]
    if scoring is None:
        fields += (0, 0, 0)
        for row in rows:
            fields += (*row, 0, 0)
        return fields
    fields += struct.unpack("2i", struct.pack("2f", scoring.scale, scoring.softcap or 0))
    fields.append(split_tokens)
    owners: list[int] = []
    for i, (row, n_splits) in enumerate(zip(rows, splits, strict=True)):
        fields += (*row, len(owners), n_splits)
        owners += [i] * n_splits
    return fields + owners


class KernelTarget(Target):
    def __init__(self, name: str) -> None:
        self.name = name
        self.tuning = tuning.CUDA if name == "cuda" else tuning.METAL
        self._kernels: dict[Any, Kernel] = {}

    def _kernel(
        self,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        record_format: Format | None = None,
        contiguous: bool = False,
        **defines: object,
    ) -> Kernel:
        # The defines must tell apart every dtype that a kernel meets. On CUDA, MLX 0.32.5 reuses
        # the code compiled for one set of dtypes when the same text is launched with another.
        key = name, record_format, *defines.values()
        kernel = self._kernels.get(key)
        if kernel is None:
            defines = {f"KV_{macro.upper()}": value for macro, value in defines.items()}
            if record_format is not None:
                defines |= _format_defines(record_format)
            kernel = build_kernel(self.name == "cuda", name, defines, inputs, outputs, contiguous)
            self._kernels[key] = kernel
        return kernel

    def _layer_kernel(
        self, name: str, plan: Plan, inputs: list[str], outputs: list[str], **defines: object
    ) -> Kernel:
        paged = plan.table is not None
        return self._kernel(
            name,
            ["plan", *inputs, *(_PAGES if paged else ()), *_STORAGE],
            ["next_ticket", *outputs],
            plan.spec.format,
            False,
            paged=paged,
            page_tokens=PAGE_TOKENS,
            **defines,
        )

    def _upload(self, region: Region, plan: Plan, purpose: str, fields: list[int]) -> mx.array:
        if self.tuning.slow_uploads:
            return uploads.by_difference(
                region.allocation.last_plans, (purpose, id(plan.spec)), fields
            )
        return mx.array(fields, mx.int32)

    def allocate(self, strips: int, slots: int, record_format: Format) -> Allocation:
        size = record_format.record_bytes
        word = min(size & -size, 8)
        strips = max(strips, _ceil(LEAST_DEVICE_SIZE, slots * size // word))
        words = mx.zeros((strips, slots, size // word), _WORDS[word])
        # MLX ends a command buffer once the elements bound to it pass a limit, used or not. So
        # kernels get a view that has the buffer's address and shape, but spans one element.
        view = mx.broadcast_to(words[:1, :1, :1], words.shape)
        return Allocation(view, first_ticket(), whole=words)

    def adopt(self, records: mx.array) -> Allocation:
        words = _as_words(records)
        if words.size < LEAST_DEVICE_SIZE:
            words = mx.pad(words, [(0, LEAST_DEVICE_SIZE), (0, 0), (0, 0)])
        return Allocation(mx.contiguous(words), first_ticket())

    def surrender(self, allocation: Allocation, record_format: Format) -> mx.array:
        mx.eval(allocation.ticket)
        assert allocation.whole is not None
        return allocation.whole.view(record_format.record_dtype)

    def _append_launch(self, plan: Plan, longest: int) -> Launch:
        kernel = self._layer_kernel(
            "append", plan, ["keys", "values"], [], simdgroups=_ROW_SIMDGROUPS
        )
        groups = _ceil(longest, _ROW_SIMDGROUPS), plan.spec.heads, len(plan.rows)
        return Launch(kernel, groups, 32 * _ROW_SIMDGROUPS, (), 1, backlog_of(longest))

    def append(self, region: Region, plan: Plan, keys: mx.array, values: mx.array) -> None:
        prepared = plan.prepared.get("append")
        if prepared is None:
            launch = plan.lasting.get("append")
            if launch is None:
                longest = max(row.count for row in plan.rows)
                launch = plan.lasting["append"] = self._append_launch(plan, longest)
            plan_array = self._upload(region, plan, "append", _plan_fields(plan))
            prepared = plan.prepared["append"] = launch, plan_array
        inputs = [prepared[1], keys, values]
        if plan.table is not None:
            inputs += (plan.table, region.on_device)
        prepared[0].run(inputs, (region.allocation,))

    def gather(
        self, region: Region, plan: Plan, new: Sequence[mx.array] = (), screen: bool = False
    ) -> Seen:
        key = "gather", bool(new), screen
        prepared = plan.prepared.get(key)
        if prepared is None:
            kernel = self._layer_kernel(
                "gather",
                plan,
                ["keys", "values"] if new else [],
                ["seen_keys", "seen_values", *["spoils_below"] * screen],
                simdgroups=_ROW_SIMDGROUPS,
                new=bool(new),
                screen=screen,
            )
            length, record_format = plan.rows[0].start + plan.rows[0].count, plan.spec.format
            shape = len(plan.rows), plan.spec.heads, length
            outputs: list[tuple[Sequence[int], mx.Dtype]] = [
                ((*shape, side.dim), record_format.dtype) for side in record_format.sides
            ]
            outputs += [(shape, mx.uint32)] * screen
            groups = _ceil(length, _ROW_SIMDGROUPS), plan.spec.heads, len(plan.rows)
            # A gather's outputs live until its ticket is evaluated, so it weighs as a write does.
            launch = Launch(
                kernel, groups, 32 * _ROW_SIMDGROUPS, outputs, 1, backlog_of(length // 64)
            )
            prepared = plan.prepared[key] = (
                launch,
                self._upload(region, plan, "gather", _plan_fields(plan)),
            )
        inputs = [prepared[1], *new]
        if plan.table is not None:
            inputs += (plan.table, region.on_device)
        return Seen(*prepared[0].run(inputs, (region.allocation,)))

    def start(self, output: mx.array) -> None:
        mx.async_eval(output)

    def fuses(self, spec: LayerSpec, n_queries: int) -> bool:
        return n_queries <= MAX_FUSED_QUERIES and all(
            side.dim % 16 == 0 and side.dim <= _MAX_FUSED_DIM for side in spec.format.sides
        )

    def attend(
        self,
        region: Region,
        plan: Plan,
        scoring: Scoring,
        queries: mx.array,
        keys: mx.array | None,
        values: mx.array | None,
        sinks: mx.array | None,
    ) -> mx.array:
        # A plan serves calls of one shape and one scoring; only the sinks may come and go.
        key = "attend" if sinks is None else f"attend with {sinks.dtype} sinks"
        prepared = plan.prepared.get(key)
        if prepared is None:
            prepared = plan.prepared[key] = self._prepare_attend(
                region, plan, scoring, queries.shape, keys is not None, sinks
            )
        attend, merge, plan_array = prepared
        inputs: list[Any] = [plan_array, queries]
        if keys is not None:
            inputs += (keys, values)
        if sinks is not None:
            inputs.append(sinks)
        if plan.table is not None:
            inputs += (plan.table, region.on_device)
        out = attend.run(inputs, (region.allocation,))[0]
        return out if merge is None else merge.run([plan_array, out])[0]

    def _prepare_attend(
        self,
        region: Region,
        plan: Plan,
        scoring: Scoring,
        shape: Sequence[int],
        append: bool,
        sinks: mx.array | None,
    ) -> tuple[Launch, Launch | None, mx.array]:
        n_rows, n_heads, n_queries, _ = shape
        per_split = plan.spec.heads * _ceil(n_heads // plan.spec.heads * n_queries, 8)
        history = [row.start if row.count else 0 for row in plan.rows]
        split_tokens, splits = tuning.split_history(self.tuning, history, per_split)
        if sum(splits) > MAX_ROWS:
            split_tokens, splits = max(history), [1] * n_rows
        sizes = (
            per_split,
            sum(splits),
            self.tuning.simdgroups,
            sinks is not None and _element(sinks.dtype),
        )
        known, launches = plan.lasting.get("attend", (None, None))
        if known != sizes:
            launches = self._attend_launches(plan, shape, append, *sizes)
            plan.lasting["attend"] = sizes, launches
        fields = _plan_fields(plan, scoring, split_tokens, splits)
        attend, merge = launches
        return attend, merge, self._upload(region, plan, "attend" if append else "reuse", fields)

    def _attend_launches(
        self,
        plan: Plan,
        shape: Sequence[int],
        append: bool,
        per_split: int,
        n_splits: int,
        simdgroups: int,
        sinks: str | bool,
    ) -> tuple[Launch, Launch | None]:
        n_rows, n_heads, n_queries, _ = shape
        dim, dtype = plan.spec.format.value_dim, plan.spec.format.dtype
        kernel = self._layer_kernel(
            "attend",
            plan,
            ["queries", *["keys", "values"] * append, *["sinks"] * bool(sinks)],
            ["out"],
            simdgroups=simdgroups,
            append=append,
            sinks=sinks,
            split=n_splits > n_rows,
        )
        result = [((n_rows, n_heads, n_queries, dim), dtype)]
        merge, outputs = None, result
        if n_splits > n_rows:
            outputs = [((n_splits, n_heads, n_queries, dim + 2), mx.float32)]
            merger = self._kernel(
                "merge",
                ["plan", "partials"],
                ["out"],
                dim=dim,
                simdgroups=_MERGE_SIMDGROUPS,
                element=_element(dtype),
            )
            groups = n_heads * n_queries, n_rows, 1
            merge = Launch(merger, groups, 32 * _MERGE_SIMDGROUPS, result)
        return Launch(kernel, (per_split, n_splits, 1), 32 * simdgroups, outputs, 1), merge

    def _copying_kernel(
        self, name: str, inputs: Sequence[str], outputs: Sequence[str], word: int, **defines: object
    ) -> tuple[Kernel, int]:
        """A kernel built on elementwise.h, and the elements that one threadgroup takes."""
        batch = min(_COPY_BYTES // word, 16)
        word_type = {1: "uint8_t", 2: "uint16_t", 4: "uint32_t", 8: "uint64_t"}[word]
        kernel = self._kernel(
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
        record_format: Format,
    ) -> None:
        word = min(source.buffer.itemsize, target.buffer.itemsize)
        kernel, per_group = self._copying_kernel(
            "transfer",
            ["runs", "source", "source_ticket", *_STORAGE],
            ["next_source_ticket", "next_ticket"],
            word,
            record=record_format.record_bytes,
        )
        for first in range(0, len(moves), MAX_ROWS):
            some = moves[first : first + MAX_ROWS]
            runs = integers(tuple(n for old, new in some for n in (old.strip, old.slot, *new)))
            words = max(run.length for run, _ in some) * record_format.record_bytes // word
            groups = _ceil(words, per_group), n_strips, len(some)
            Launch(kernel, groups, _COPY_THREADS, (), 2).run([runs], (source, target))

    def _elementwise(
        self, name: str, inputs: dict[str, mx.array], like: mx.array, **defines: object
    ) -> mx.array:
        kernel, per_group = self._copying_kernel(
            name, list(inputs), ["out"], like.itemsize, **defines
        )
        groups = _ceil(like.size, per_group), 1, 1
        launch = Launch(kernel, groups, _COPY_THREADS, [(like.shape, like.dtype)])
        return launch.run(list(inputs.values()))[0]

    def copy(self, x: mx.array) -> mx.array:
        words = x.view(_WORDS[x.itemsize])
        return self._elementwise("copy", {"x": words}, words).view(x.dtype)

    def saxpy(self, a: float, x: mx.array, y: mx.array) -> mx.array:
        inputs = {"a": mx.array([a], mx.float32), "x": x, "y": y}
        return self._elementwise("saxpy", inputs, x, element=_element(x.dtype))

    def copy_rows(
        self, src: mx.array, cache: mx.array, row_size: int, capacity: int, slot: int, rows: range
    ) -> mx.array:
        kernel = self._kernel(
            "kv_cache_copy",
            ["sizes", "src", "cache"],
            ["out"],
            None,
            True,
            element=_element(src.dtype),
        )
        groups = _ceil(cache.size, _COPY_THREADS), 1, 1
        launch = Launch(kernel, groups, _COPY_THREADS, [(cache.shape, cache.dtype)])
        return launch.run(
            [integers((row_size, capacity, slot, rows.start, len(rows))), src, cache]
        )[0]

    def delay(self, x: mx.array, rounds: int) -> mx.array:
        """A copy of `x` that arrives late, for forcing races."""
        kernel = self._kernel(
            "delay", ["rounds", "x"], ["out"], None, True, element=_element(x.dtype)
        )
        launch = Launch(kernel, (_ceil(x.size, 32), 1, 1), 32, [(x.shape, x.dtype)])
        return launch.run([integers((rounds,)), x.reshape(-1)])[0]
