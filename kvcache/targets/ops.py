"""The `ops` target: stock MLX operations, on any device.

Storage is an ordinary array here. A write is cheap only while MLX can donate the old buffer to
the new value, that is, while nothing else refers to it. Hence the evaluations below.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..formats import Format
from ..plan import PAGE_TOKENS, Plan, RowPlan, Run, ring_runs
from ..positions import Retention
from .base import MAX_BACKLOG, Allocation, Region, Seen, Target, backlog_of


def _strips(allocation: Allocation, record_format: Format) -> mx.array:
    """The buffer cut into records of this format. A pool's pages hold several formats."""
    buffer = allocation.buffer
    words = record_format.record_bytes // buffer.itemsize
    return buffer if buffer.shape[2] == words else buffer.reshape(-1, buffer.shape[1], words)


def _stored_pieces(row: RowPlan) -> list[tuple[int, int]]:
    pieces = (0, min(row.skip_from, row.count)), (row.skip_to, row.count)
    return [(first, stop) for first, stop in pieces if first < stop]


def _page_index(
    region: Region, plan: Plan, row: RowPlan, first: int, stop: int
) -> tuple[mx.array, mx.array]:
    """The [heads, tokens] strips and [1, tokens] slots of some local positions on a pool."""
    assert plan.table is not None
    positions = np.arange(first, stop)
    slots = np.where(positions < plan.spec.retention.keep, positions, positions + row.phase)
    pages = plan.table[row.row, :, region.lane][mx.array(slots // PAGE_TOKENS, mx.int32)]
    heads = region.first_strip + mx.arange(plan.spec.heads)[:, None]
    return pages * plan.strips_per_page + heads, mx.array(slots % PAGE_TOKENS, mx.int32)[None]


def _blocks(plan: Plan) -> list[tuple[int, int]]:
    """Ranges of the plan's rows that one slice can serve: all at once, if they are alike."""
    first = plan.rows[0]
    if plan.table is None and all(
        row.row == first.row + i and row[1:] == first[1:] for i, row in enumerate(plan.rows)
    ):
        return [(0, len(plan.rows))]
    return [(i, i + 1) for i in range(len(plan.rows))]


def _join(arrays: list[mx.array], axis: int) -> mx.array:
    return arrays[0] if len(arrays) == 1 else mx.concatenate(arrays, axis=axis)


def _screened(keys: mx.array, values: mx.array, retention: Retention) -> Seen:
    # Zero times a finite number is the only zero.
    unsound = ((keys * 0).sum(-1) + (values * 0).sum(-1)) != 0
    tokens = mx.arange(keys.shape[2], dtype=mx.uint32)
    reach = mx.where(tokens < retention.keep, keys.shape[2], tokens + retention.span)
    keys, values = (mx.where(unsound[..., None], 0, x) for x in (keys, values))
    return Seen(keys, values, unsound * reach)


class OpsTarget(Target):
    name = "ops"

    def allocate(self, strips: int, slots: int, record_format: Format) -> Allocation:
        dtype = record_format.record_dtype
        return self.adopt(
            mx.zeros((strips, slots, record_format.record_bytes // dtype.size), dtype)
        )

    def adopt(self, records: mx.array) -> Allocation:
        return Allocation(records, ticket=records)

    def surrender(self, allocation: Allocation, record_format: Format) -> mx.array:
        return allocation.buffer

    def _replace(self, allocation: Allocation, buffer: mx.array, backlog: int) -> None:
        allocation.buffer = allocation.ticket = buffer
        allocation.backlog += backlog
        if allocation.backlog >= MAX_BACKLOG:
            allocation.backlog = 0
            # A GPU would lose more by waiting in every layer than by the odd copy.
            (mx.eval if mx.default_device() == mx.cpu else mx.async_eval)(buffer)

    def append(self, region: Region, plan: Plan, keys: mx.array, values: mx.array) -> None:
        heads, keep = plan.spec.heads, plan.spec.retention.keep
        buffer = _strips(region.allocation, plan.spec.format)
        for low, high in _blocks(plan):
            row = plan.rows[low]
            strips = slice(row.row * heads, (row.row + high - low) * heads)
            for first, stop in _stored_pieces(row):
                piece = np.s_[low:high, :, first:stop]
                records = plan.spec.format.encode(keys[piece], values[piece]).flatten(0, 1)
                first, stop = row.start + first, row.start + stop
                if plan.table is not None:
                    buffer[_page_index(region, plan, row, first, stop)] = records
                    continue
                done = 0
                for slot, length in ring_runs(first, stop, keep, row.phase, buffer.shape[1]):
                    buffer[strips, slot : slot + length] = records[:, done : done + length]
                    done += length
        self._replace(region.allocation, buffer, backlog_of(keys.shape[2]))

    def gather(
        self, region: Region, plan: Plan, new: Sequence[mx.array] = (), screen: bool = False
    ) -> Seen:
        record_format, first = plan.spec.format, plan.rows[0]
        parts: list[Sequence[mx.array]] = []
        length = first.start + (0 if new else first.count)
        if length:
            parts.append(record_format.decode(self._records(region, plan, length)))
        if new:
            quantized = record_format.quantized
            parts.append(record_format.decode(record_format.encode(*new)) if quantized else new)
        keys, values = (_join(list(side), 2) for side in zip(*parts, strict=True))
        return _screened(keys, values, plan.spec.retention) if screen else Seen(keys, values)

    def _records(self, region: Region, plan: Plan, length: int) -> mx.array:
        heads, keep = plan.spec.heads, plan.spec.retention.keep
        buffer = _strips(region.allocation, plan.spec.format)
        blocks = []
        for low, high in _blocks(plan):
            row = plan.rows[low]
            if plan.table is not None:
                blocks.append(buffer[_page_index(region, plan, row, 0, length)])
            else:
                strips = slice(row.row * heads, (row.row + high - low) * heads)
                runs = ring_runs(0, length, keep, row.phase, buffer.shape[1])
                blocks.append(_join([buffer[strips, slot : slot + n] for slot, n in runs], 1))
        records = _join(blocks, 0)
        if plan.table is not None:
            # Other layers and sequences write to this buffer next, and it may be gigabytes.
            mx.eval(records)
        return mx.unflatten(records, 0, (len(plan.rows), heads))

    def schedule(self, arrays: Sequence[mx.array]) -> None:
        # An evaluation that is still running refers to the buffer, and the next write would copy.
        mx.eval(arrays)
        mx.synchronize()

    def detach(self, array: mx.array) -> mx.array:
        array = self.copy(array)
        mx.eval(array)
        return array

    def transfer(
        self,
        source: Allocation,
        target: Allocation,
        moves: Sequence[tuple[Run, Run]],
        n_strips: int,
        record_format: Format,
    ) -> None:
        origin = _strips(source, record_format)
        pieces = [
            origin[run.strip : run.strip + n_strips, run.slot : run.slot + run.length]
            for run, _ in moves
        ]
        if source is target:
            pieces = [self.copy(piece) for piece in pieces]
            mx.eval(pieces)
        del origin
        buffer = _strips(target, record_format)
        for piece, (_, run) in zip(pieces, moves, strict=True):
            buffer[run.strip : run.strip + n_strips, run.slot : run.slot + run.length] = piece
        self._replace(target, buffer, len(moves))

    def copy(self, x: mx.array) -> mx.array:
        # mx.array() and mx.contiguous() may share the buffer; a selection cannot.
        with mx.stream(mx.cpu if x.dtype == mx.float64 else mx.default_device()):
            return mx.where(mx.array(True), x, mx.zeros((), x.dtype))

    def saxpy(self, a: float, x: mx.array, y: mx.array) -> mx.array:
        return (a * x.astype(mx.float32) + y.astype(mx.float32)).astype(x.dtype)

    def copy_rows(
        self, src: mx.array, cache: mx.array, row_size: int, capacity: int, slot: int, rows: range
    ) -> mx.array:
        out, done = mx.array(cache), rows.start * row_size
        for first, length in ring_runs(0, len(rows), 0, slot, capacity):
            size = length * row_size
            out[first * row_size : first * row_size + size] = src[done : done + size]
            done += size
        return out
