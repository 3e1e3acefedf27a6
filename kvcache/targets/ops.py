"""The `ops` target: stock MLX operations, on any device.

Storage is an ordinary array here. A write is cheap only while MLX can donate the old buffer to
the new value, that is, while nothing else refers to it. Hence the evaluations below.
"""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..spec.formats import Opaque, Records
from ..spec.retention import Retention
from .base import MAX_BACKLOG, Allocation, Region, Seen, Target, backlog_of
from .plan import Plan, RowPlan, Run, ring_runs


def _as_rows(buffer: mx.array, record_bytes: int) -> tuple[mx.array, int]:
    """The buffer as the longest rows that its records are made of, and the rows in a record."""
    unit = math.gcd(buffer.nbytes, record_bytes)
    return buffer.reshape(-1, unit // buffer.itemsize), record_bytes // unit


def _rows_of(records: mx.array, per_record: int) -> mx.array:
    if per_record == 1:
        return records.flatten()
    return (records[..., None] * per_record + mx.arange(per_record)).flatten()


def _take(buffer: mx.array, records: mx.array, record_bytes: int) -> mx.array:
    rows, per_record = _as_rows(buffer, record_bytes)
    return rows[_rows_of(records, per_record)].reshape(*records.shape, -1)


def _put(buffer: mx.array, records: mx.array, new: mx.array) -> mx.array:
    rows, per_record = _as_rows(buffer, new.shape[-1] * new.itemsize)
    rows[_rows_of(records, per_record)] = new.reshape(-1, rows.shape[1])
    return rows.reshape(buffer.shape)


def _records_of(runs: Sequence[Run], n_strips: int, own_pitch: int) -> mx.array:
    strips = np.arange(n_strips)[:, None]
    parts = [
        (run.strip + strips) * (run.pitch or own_pitch) + run.slot + np.arange(run.length)
        for run in runs
    ]
    return mx.array(np.concatenate(parts, axis=1).astype(np.int32))


def _stored_pieces(row: RowPlan) -> list[tuple[int, int]]:
    pieces = (0, min(row.skip_from, row.count)), (row.skip_to, row.count)
    return [(first, stop) for first, stop in pieces if first < stop]


def _paged_records(region: Region, plan: Plan, row: RowPlan, first: int, stop: int) -> mx.array:
    """The numbers of the records, [heads, tokens], at some local positions on a pool."""
    assert plan.table is not None
    positions, n = np.arange(first, stop), plan.piece_tokens
    slots = np.where(positions < plan.spec.retention.keep, positions, positions + row.phase)
    pieces = plan.table[row.row, :, region.member][mx.array(slots // n, mx.int32)]
    return pieces + mx.array(slots % n, mx.int32) + n * mx.arange(plan.spec.heads)[:, None]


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

    def allocate(self, strips: int, slots: int, record_format: Records) -> Allocation:
        dtype = record_format.record_dtype
        return self.adopt(
            mx.zeros((strips, slots, record_format.record_bytes // dtype.size), dtype)
        )

    def adopt(self, records: mx.array) -> Allocation:
        return Allocation(records, ticket=records)

    def surrender(self, allocation: Allocation, record_format: Records) -> mx.array:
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
        buffer = region.allocation.buffer
        for low, high in _blocks(plan):
            row = plan.rows[low]
            strips = slice(row.row * heads, (row.row + high - low) * heads)
            for first, stop in _stored_pieces(row):
                piece = np.s_[low:high, :, first:stop]
                records = plan.spec.format.encode(keys[piece], values[piece]).flatten(0, 1)
                first, stop = row.start + first, row.start + stop
                if plan.table is not None:
                    buffer = _put(buffer, _paged_records(region, plan, row, first, stop), records)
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
        buffer = region.allocation.buffer
        blocks = []
        for low, high in _blocks(plan):
            row = plan.rows[low]
            if plan.table is not None:
                records = _paged_records(region, plan, row, 0, length)
                blocks.append(_take(buffer, records, plan.spec.format.record_bytes))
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
        record_format: Records,
    ) -> None:
        old, new = zip(*moves, strict=True)
        if len(moves) == 1 and isinstance(record_format, Opaque):  # Maybe a whole arena.
            buffer, (first, to) = target.buffer, moves[0]
            piece = source.buffer[first.slot : first.slot + first.length]
            if source is target:
                piece = self.detach(piece)
            buffer[to.slot : to.slot + to.length] = piece
            self._replace(target, buffer, 1)
            return
        if any(run.pitch for run in old + new):
            wanted = _records_of(old, n_strips, source.buffer.shape[1])
            records = _take(source.buffer, wanted, record_format.record_bytes)
            mx.eval(records)  # Frees the source, which may be gigabytes, for its next write.
            places = _records_of(new, n_strips, target.buffer.shape[1])
            self._replace(target, _put(target.buffer, places, records), len(moves))
            return
        buffer = target.buffer
        for (strip, slot, length, _), to in moves:
            piece = source.buffer[strip : strip + n_strips, slot : slot + length]
            buffer[to.strip : to.strip + n_strips, to.slot : to.slot + length] = piece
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
