"""The `ops` target: stock MLX operations, on any device.

Storage is an ordinary array here. A write is cheap only while MLX can donate the old buffer to
the new value, that is, while nothing else refers to it. Hence the evaluations below.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import mlx.core as mx
import numpy as np

from ..spec.formats import Format, Opaque, Records
from ..spec.retention import Retention
from .base import MAX_BACKLOG, Allocation, Lined, Reader, Region, Seen, Target, backlog_of
from .plan import Plan, RowPlan, Run, ring_runs

_DECODING_COPIES = 4  # of the tokens in float32, alive at once while they are rotated back
Index = tuple[Any, ...]


class _Planes(Allocation):
    """Plain keys in `buffer` and values in `values`, each [1, strips, slots, dim], as mlx-lm has.

    Attention takes these as they lie. The keys inside records would be a view with gaps, which
    MLX's matrix product first copies, once for each query head that shares them. Metal does so
    for one query, and the other backends always.
    """

    __slots__ = ("_token", "turn", "values")

    def __init__(self, keys: mx.array, values: mx.array) -> None:
        self.buffer, self.values, self.backlog = keys, values, 0
        self._token = mx.array(0)
        self.turn = 0
        """How many places further round than its number each slot of a ring lies."""

    def turned(self, turn: int) -> tuple[mx.array, mx.array]:
        shift = turn - self.turn
        return mx.roll(self.buffer, shift, axis=2), mx.roll(self.values, shift, axis=2)

    def bring_to_front(self, slot: int) -> None:
        """For a ring that keeps no first tokens."""
        turn = -slot % self.buffer.shape[2]
        (self.buffer, self.values), self.turn = self.turned(turn), turn  # Ctrl-C cannot split this.

    @property
    def ticket(self) -> mx.array:  # type: ignore[override]
        # Made on demand, since until it is evaluated it refers to both planes.
        return mx.depends([self._token], [self.buffer, self.values])[0]


def _arrays(allocation: Allocation) -> tuple[mx.array, ...]:
    """The arrays that hold the tokens. Assigning to a part of one changes the allocation."""
    if isinstance(allocation, _Planes):
        return allocation.buffer, allocation.values
    return (allocation.buffer,)


def _in_order(allocation: Allocation) -> tuple[mx.array, ...]:
    """_arrays() for reading, with every slot at its own number."""
    if isinstance(allocation, _Planes) and allocation.turn:
        return allocation.turned(0)
    return _arrays(allocation)


def _whole_records(allocation: Allocation) -> mx.array:
    if isinstance(allocation, _Planes):
        return mx.concatenate(list(_in_order(allocation)), axis=-1)[0]
    return allocation.buffer


def _recut(parts: Sequence[mx.array], n_arrays: int, record_format: Records) -> Sequence[mx.array]:
    """Records as planes, or planes as records, whichever an allocation of `n_arrays` takes."""
    if len(parts) == n_arrays:
        return parts
    assert isinstance(record_format, Format)
    return record_format.decode(*parts) if len(parts) == 1 else [record_format.encode(*parts)]


def _as_rows(buffer: mx.array, record_bytes: int) -> tuple[mx.array, int]:
    """The buffer as the longest rows that its records are made of, and the rows in a record."""
    unit = math.gcd(buffer.nbytes, record_bytes)
    return buffer.reshape(-1, unit // buffer.itemsize), record_bytes // unit


def _rows_of(records: mx.array, per_record: int) -> mx.array:
    if per_record == 1:
        return records.flatten()
    return (records[..., None] * per_record + mx.arange(per_record)).flatten()


def _take(buffer: mx.array, records: mx.array, record_format: Records) -> mx.array:
    """A pool's buffer holds bytes if any of its kinds is quantized, and plain records too."""
    rows, per_record = _as_rows(buffer, record_format.record_bytes)
    taken = rows[_rows_of(records, per_record)].reshape(*records.shape, -1)
    return taken.view(record_format.record_dtype)


def _put(buffer: mx.array, records: mx.array, new: mx.array) -> mx.array:
    rows, per_record = _as_rows(buffer, new.shape[-1] * new.itemsize)
    rows[_rows_of(records, per_record)] = new.view(buffer.dtype).reshape(-1, rows.shape[1])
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


def _blocks(rows: Sequence[RowPlan], heads: int) -> list[tuple[slice, slice, RowPlan]]:
    """The (rows, strips, plan) that one slice can serve: all rows at once, if they are alike."""
    first = rows[0]
    if all(row.row == first.row + i and row[1:] == first[1:] for i, row in enumerate(rows)):
        return [(slice(None), slice(first.row * heads, (first.row + len(rows)) * heads), first)]
    return [
        (slice(i, i + 1), slice(row.row * heads, (row.row + 1) * heads), row)
        for i, row in enumerate(rows)
    ]


def _runs(
    first: int, stop: int, keep: int, phase: int, slots: int, turn: int
) -> list[tuple[int, int]]:
    if turn:
        first, stop, phase = 0, stop - first, (first + phase + turn) % slots
    return ring_runs(first, stop, keep, phase, slots)


# These two are cached because every layer of a step asks for the same.
@lru_cache(maxsize=16)
def _writes(
    rows: tuple[RowPlan, ...], heads: int, keep: int, slots: int, turn: int, n_tokens: int
) -> list[tuple[Index | None, Index, int]]:
    """For each run: its part of the call's tokens unless it is all, its place, and its length."""
    writes: list[tuple[Index | None, Index, int]] = []
    for own, strips, row in _blocks(rows, heads):
        for first, stop in _stored_pieces(row):
            for slot, n in _runs(row.start + first, row.start + stop, keep, row.phase, slots, turn):
                whole = own == slice(None) and n == n_tokens
                part = None if whole else np.s_[own, :, first : first + n]
                writes.append((part, np.s_[..., strips, slot : slot + n, :], n))
                first += n
    return writes


@lru_cache(maxsize=16)
def _reads(
    rows: tuple[RowPlan, ...], heads: int, keep: int, slots: int, turn: int, length: int
) -> list[list[Index]]:
    """For each block of rows, the places of its first `length` local positions."""
    return [
        [
            np.s_[..., strips, slot : slot + n, :]
            for slot, n in _runs(0, length, keep, row.phase, slots, turn)
        ]
        for _, strips, row in _blocks(rows, heads)
    ]


def _places(allocation: Allocation, plan: Plan, length: int) -> list[list[Index]]:
    """_reads(), after turning a ring whose window has come round, if that spares later copies.

    Joining the window's halves would copy it at every step. Once it comes first, it slides through
    the slack with none. Only a call that writes may do this, as no other is sure to be submitted.
    """
    heads, keep = plan.spec.heads, plan.spec.retention.keep
    strips, slots = allocation.buffer.shape[-3:-1]
    ring = tuple(plan.rows), heads, keep, slots
    if not isinstance(allocation, _Planes):
        return _reads(*ring, 0, length)
    reads = _reads(*ring, allocation.turn, length)
    in_halves = len(reads[0]) > 1 and len(reads) == 1 and not keep
    if in_halves and plan.follows_write and len(plan.rows) * heads == strips:
        allocation.bring_to_front(plan.rows[0].phase)
        return _reads(*ring, allocation.turn, length)
    return reads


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
        if isinstance(record_format, Format) and not record_format.quantized:
            return _Planes(
                *(mx.zeros((1, strips, slots, s.dim), dtype) for s in record_format.sides)
            )
        return self.adopt(
            mx.zeros((strips, slots, record_format.record_bytes // dtype.size), dtype)
        )

    def adopt(self, records: mx.array) -> Allocation:
        return Allocation(records, ticket=records)

    def surrender(self, allocation: Allocation, record_format: Records) -> mx.array:
        return _whole_records(allocation)

    def paged_region(self, allocation: Allocation, member: int) -> Region:
        if isinstance(allocation, _Planes):
            allocation = self.adopt(_whole_records(allocation))
        return Region(allocation, member)

    def _wrote(self, allocation: Allocation, backlog: int) -> None:
        allocation.backlog += backlog
        if allocation.backlog >= MAX_BACKLOG:
            allocation.backlog = 0
            # A GPU would lose more by waiting in every layer than by the odd copy.
            (mx.eval if mx.default_device() == mx.cpu else mx.async_eval)(_arrays(allocation))

    def append(self, region: Region, plan: Plan, keys: mx.array, values: mx.array) -> None:
        spec, allocation, n_tokens = plan.spec, region.allocation, keys.shape[2]
        if plan.table is not None:
            self._append_paged(region, plan, keys, values)
            return
        slots = allocation.buffer.shape[-2]
        turn = allocation.turn if isinstance(allocation, _Planes) else 0
        writes = _writes(tuple(plan.rows), spec.heads, spec.retention.keep, slots, turn, n_tokens)
        for part, place, length in writes:
            new = (keys, values) if part is None else (keys[part], values[part])
            if len(plan.rows) > 1:
                new = new[0].flatten(0, 1), new[1].flatten(0, 1)
            if length == slots:  # MLX turns an assignment to the whole into its right side.
                new = mx.contiguous(new[0]), mx.contiguous(new[1])
            if isinstance(allocation, _Planes):
                allocation.buffer[place], allocation.values[place] = new
            else:
                allocation.buffer[place] = spec.format.encode(*new)
        allocation.backlog += 1
        if n_tokens > 1 or allocation.backlog >= MAX_BACKLOG:
            self._wrote(allocation, backlog_of(n_tokens) - 1)

    def _append_paged(self, region: Region, plan: Plan, keys: mx.array, values: mx.array) -> None:
        allocation = region.allocation
        for i, row in enumerate(plan.rows):
            for first, stop in _stored_pieces(row):
                records = plan.spec.format.encode(keys[i, :, first:stop], values[i, :, first:stop])
                places = _paged_records(region, plan, row, row.start + first, row.start + stop)
                allocation.buffer = allocation.ticket = _put(allocation.buffer, places, records)
        self._wrote(allocation, backlog_of(keys.shape[2]))

    def gather(
        self, region: Region, plan: Plan, new: Sequence[mx.array] = (), screen: bool = False
    ) -> Seen:
        record_format, first = plan.spec.format, plan.rows[0]
        length = first.start + (0 if new else first.count)
        allocation = region.allocation
        if (
            length
            and isinstance(allocation, _Planes)
            and len(plan.rows) == 1
            and not (new or screen)
        ):
            (places,) = _places(allocation, plan, length)
            if len(places) == 1:  # As in decoding: views, and none of the work below.
                return Seen(allocation.buffer[places[0]], allocation.values[places[0]])
        if new and record_format.quantized:
            new = record_format.decode(record_format.encode(*new))
        seen = _recut(self._stored(region, plan, length), 2, record_format) if length else new
        if length and new:
            seen = [mx.concatenate([old, x], axis=2) for old, x in zip(seen, new, strict=True)]
        keys, values = seen
        return _screened(keys, values, plan.spec.retention) if screen else Seen(keys, values)

    def taking(self, region: Region, plan: Plan, n_tokens: int) -> Reader:
        spec, n = plan.spec, plan.piece_tokens
        numbers = np.array([(row.row, row.start + row.count, row.phase) for row in plan.rows])
        rows, ends, phases = (mx.array(x[:, None, None], mx.int32) for x in numbers.T)
        heads = mx.arange(spec.heads)[:, None]

        def run(_: Any, region: Region, positions: mx.array) -> Seen:
            allocation, held = region.allocation, (positions >= 0) & (positions < ends)
            slots = mx.where(held, positions, 0) + phases
            if plan.table is None:
                n_slots = allocation.buffer.shape[-2]
                turn = allocation.turn if isinstance(allocation, _Planes) else 0
                strips, slots = rows * spec.heads + heads, (slots + turn) % n_slots
                taken = [x.reshape(x.shape[-3:])[strips, slots] for x in _arrays(allocation)]
            else:
                records = plan.table[:, :, region.member][rows, slots // n] + slots % n + n * heads
                wanted = mx.where(held, records, 0)
                taken = [_take(allocation.buffer, wanted, spec.format)]
                mx.eval(taken)  # As in _stored().
            keys, values = (mx.where(held[..., None], x, 0) for x in _recut(taken, 2, spec.format))
            return Seen(keys, values)

        return Reader(run, [], None)

    def grouping(self, region: Region, plan: Plan, group: int, n_tokens: int) -> Reader:
        take = self.taking(region, plan, group - 1)
        positions = mx.array([[row.start] for row in plan.rows]) + mx.arange(1 - group, n_tokens)
        firsts = positions[:, :n_tokens]
        ends = (firsts % group == 0)[:, None, :, None]

        def run(_: Any, region: Region, rows: mx.array) -> Lined:
            earlier = take.run(region, positions[:, None, : group - 1])
            lined = mx.concatenate([mx.concatenate(list(earlier[:2]), axis=3), rows], axis=2)
            return Lined(lined[:, None], firsts, ends)

        return Reader(run, [], None)

    def gathered_bytes(self, plan: Plan) -> int:
        if plan.spec.format.quantized:
            return _DECODING_COPIES * 4 * sum(side.dim for side in plan.spec.format.sides)
        return 0 if plan.table is None else 2 * super().gathered_bytes(plan)

    def _stored(self, region: Region, plan: Plan, length: int) -> list[mx.array]:
        """The first `length` local positions of each array, as [rows, heads, tokens, ...]."""
        spec, allocation = plan.spec, region.allocation
        if plan.table is not None:
            wanted = mx.stack([_paged_records(region, plan, row, 0, length) for row in plan.rows])
            records = _take(allocation.buffer, wanted, spec.format)
            # Other layers and sequences write to this buffer next, and it may be gigabytes.
            mx.eval(records)
            return [records]
        reads, arrays = _places(allocation, plan, length), _arrays(allocation)
        if len(reads) == len(reads[0]) == 1:
            stored = [array[reads[0][0]] for array in arrays]
        else:
            stored = [
                _join([_join([x[at] for at in own], -2) for own in reads], -3) for x in arrays
            ]
        if len(plan.rows) == 1 and len(arrays) == 2:
            return stored
        return [x.reshape(len(plan.rows), spec.heads, length, -1) for x in stored]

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
            first, to = moves[0]
            piece = source.buffer[first.slot : first.slot + first.length]
            # MLX turns an assignment to the whole into its right side, which holds the source.
            if source is target or to.length == len(target.buffer):
                piece = self.detach(piece)
            target.buffer[to.slot : to.slot + to.length] = piece
        elif any(run.pitch for run in old + new):
            wanted = _records_of(old, n_strips, source.buffer.shape[-2])
            records = _take(_whole_records(source), wanted, record_format)
            mx.eval(records)  # Frees the source, which may be gigabytes, for its next write.
            places = _records_of(new, n_strips, target.buffer.shape[-2])
            if isinstance(target, _Planes):
                keys, values = _recut([records], 2, record_format)
                target.buffer = _put(target.buffer, places, keys)
                target.values = _put(target.values, places, values)
            else:
                target.buffer = target.ticket = _put(target.buffer, places, records)
        else:
            sources, targets = _in_order(source), _arrays(target)
            for (strip, slot, length, _), to in moves:
                pieces = [
                    x[..., strip : strip + n_strips, slot : slot + length, :] for x in sources
                ]
                place = np.s_[..., to.strip : to.strip + n_strips, to.slot : to.slot + length, :]
                for array, piece in zip(
                    targets, _recut(pieces, len(targets), record_format), strict=True
                ):
                    array[place] = piece
        self._wrote(target, len(moves))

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
