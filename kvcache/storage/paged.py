"""Paged placement: a cache whose rows are tables of a pool's blocks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, zip_longest
from operator import attrgetter
from typing import Any

import mlx.core as mx
import numpy as np

from ..errors import KVCacheError
from ..spec.lengths import SequenceLengths
from ..spec.origin import Origin
from ..spec.retention import BLOCK_TOKENS, n_blocks
from ..targets.plan import Plan, RowPlan, Run
from . import eviction
from .block_pool import BlockPool
from .block_table import BlockTable
from .blocks import NONE, Move, real
from .priority import Priority
from .rows import PagedRow, Reservation
from .store import Store
from .table import PageTable

_RESERVE_WHEN_LOADED = 256


@dataclass(slots=True)
class _Need:
    """What one table lacks for a write, by block number."""

    kind: int
    row: int
    table: BlockTable
    copied: list[int]
    added: list[int]
    behind: range
    """Tokens already behind the window. They are stored for later hits, if there is room."""
    recycled: dict[int, int] = field(default_factory=dict)

    @property
    def n_pages(self) -> int:
        return (len(self.copied) + len(self.added) - len(self.recycled)) * self.table.block_pages


def _tokens_of(numbers: Sequence[int], start: int) -> tuple[int, int]:
    """Where some consecutive blocks begin and end in a write from `start`."""
    return numbers[0] * BLOCK_TOKENS - start, (numbers[-1] + 1) * BLOCK_TOKENS - start


def _forked(old: PagedRow, moving: bool) -> PagedRow:
    made = old.fork()
    if moving and old.reservation is not None:
        made.reservation = old.reservation
        old.reservation.holders += 1
    return made


class PagedStore(Store):
    reserve = _RESERVE_WHEN_LOADED  # What a file saved from a pool starts with outside one.
    shared = True

    def __init__(self, pool: BlockPool, rows: list[PagedRow], origins: list[Origin | None]) -> None:
        self.pool, self.arenas, self.guard = pool, pool.arenas, pool.lock
        self.layout, self.target = self.arenas.layout, self.arenas.target
        self.regions, self.rows, self.origins = self.arenas.regions, rows, origins
        self._allocated: Any = None
        self._skips: dict[tuple[int, int], tuple[int, int]] = {}
        self._islands: dict[tuple[int, int], list[tuple[int, int]]] = {}
        """By kind and row, like the skips: the ranges within those that are stored after all."""
        self._as_rings: set[int] = set()
        """The kinds that reuse their own blocks in this step."""
        self.key = pool.register(self, rows)

    @cached_property
    def _tables(self) -> list[tuple[BlockTable, ...]]:
        """For each kind, the table of each row."""
        return list(zip(*[row.tables for row in self.rows], strict=True))

    @cached_property
    def _page_tables(self) -> list[PageTable]:
        return [PageTable(self.arenas, kind, tables) for kind, tables in enumerate(self._tables)]

    moves = property(attrgetter("arenas.moves"))

    def close(self) -> None:
        with self.guard, self.pool.changing():
            self.pool.unregister(self.key)

    @property
    def nbytes(self) -> int:
        n_pages = 0
        for tables in self._tables:
            blocks = np.unique(np.concatenate([table.blocks for table in tables]))
            n_pages += len(real(blocks)) * tables[0].block_pages
        return n_pages * self.arenas.geometry.page_bytes

    def layer_bytes(self, layer: int) -> int:
        held = sum(len(table.blocks) for table in self._tables[self.layout.kind_of[layer]])
        return held * BLOCK_TOKENS * self.layout.layers[layer].token_bytes

    def tickets(self) -> list[mx.array]:
        with self.guard:  # Another thread's are lazy until it lets go.
            return [allocation.ticket for allocation in self.arenas.allocations]

    def submit(self, outputs: Sequence[mx.array] = ()) -> None:
        arrays = [table.array for table in self._page_tables if table.array is not None]
        self.arenas.submit([*outputs, *arrays])  # A call that launches nothing makes one too.

    def slot_of(self, kind: int, row: int, position: int) -> int:
        return position - self._tables[kind][row].dropped * BLOCK_TOKENS

    def skipped(self, kind: int, row: int, start: int, count: int) -> tuple[int, int]:
        return self._skips.get((kind, row), (0, 0))

    def islands(self, kind: int, plan: Plan) -> list[Plan]:
        if not self._islands:
            return []
        by_row = (self._islands.get((kind, row.row), ()) for row in plan.rows)
        plans = []
        for ranges in zip_longest(*by_row, fillvalue=(0, 0)):
            pairs = zip(plan.rows, ranges, strict=True)
            rows = [row._replace(count=stop, skip_from=0, skip_to=at) for row, (at, stop) in pairs]
            plans.append(self.plan_of(kind, rows))
        return plans

    def overruns(self, kind: int, count: int) -> bool:
        retention = self.layout.kinds[kind].retention
        if kind in self._as_rings:
            return retention.overruns(count)
        return count > retention.span + retention.slack

    def runs(self, layer: int, row: int, positions: range) -> list[Run]:
        if not positions:
            return []
        self._require_trusted(row)
        kind, geometry = self.layout.kind_of[layer], self.arenas.geometry
        table, size = self._tables[kind][row], geometry.packings[kind].piece_tokens
        first, stop = positions.start // BLOCK_TOKENS, n_blocks(positions.stop)
        blocks = table.blocks[table.column(first) :][: stop - first]
        pieces = geometry.first_records(kind, table.allocator.pages[blocks])
        records = pieces[:, geometry.places[layer].member].tolist()
        runs, position = [], positions.start
        while position < positions.stop:
            piece, slot = divmod(position - first * BLOCK_TOKENS, size)
            length = min(size - slot, positions.stop - position)
            runs.append(Run(0, records[piece] + slot, length, size))
            position += length
        return runs

    def plan_of(self, kind: int, rows: list[RowPlan]) -> Plan:
        size = self.arenas.geometry.packings[kind].piece_tokens
        return Plan(self.layout.kinds[kind], rows, self._page_tables[kind].current(), size)

    def allocate(self, starts: Sequence[int], counts: Sequence[int], capacity: int) -> None:
        if self._allocated == (starts, counts):
            return
        self.pool.n_steps += 1
        if self.arenas.errors.count:
            for row, start in enumerate(starts):
                if not start:
                    self.rows[row].device_errors = self.arenas.errors.count
                self._require_trusted(row)
        with self.pool.changing():
            needs = self._needs(starts, counts)
            if needs:
                self._recycle_if_short(needs, starts)
                self._admit(needs, starts, counts)
                self.arenas.make_room(sum(need.n_pages for need in needs))
                self._fill(needs)
                for row in {need.row for need in needs}:
                    self.rows[row].update_promise(starts[row] + counts[row])
            self._skips, self._islands = {}, {}
            for need in needs:
                if need.behind:
                    self._add_or_skip(need, starts[need.row], counts[need.row])
                self._rate_new(need)
            self._note_weights(starts, counts)
        self._allocated = starts, counts

    def _require_trusted(self, row: int) -> None:
        if self.rows[row].device_errors != self.arenas.errors.count:
            raise KVCacheError(
                f"The device has failed since row {row} of this cache began, so its keys and "
                "values may be wrong. Call reset() or open a new cache, and feed the tokens again."
            )

    def _note_weights(self, starts: Sequence[int], counts: Sequence[int]) -> None:
        for row, origin in enumerate(self.origins):
            if origin is None or not counts[row]:
                continue
            if not starts[row]:
                self.origins[row] = self.pool.origin(origin.namespace)
            elif origin.weights != self.pool.weights:
                self.origins[row] = origin._replace(reusable=False)

    def _needs(self, starts: Sequence[int], counts: Sequence[int]) -> list[_Need]:
        blocks, needs = self.pool.blocks, []
        leaving: Counter[int] = Counter()
        for kind, tables in enumerate(self._tables):
            for row, (table, start, count) in enumerate(zip(tables, starts, counts, strict=True)):
                if not count:
                    continue
                number, slot = divmod(start, BLOCK_TOKENS)
                block, copied = table.block(number), []
                if block != NONE and slot and blocks.shared(block):
                    # When all of a block's holders write at once, the last may keep it.
                    leaving[block] += 1
                    if leaving[block] < blocks.ref_count[block] or blocks.cache_count[block]:
                        copied.append(number)
                if copied or block == NONE or slot + count > BLOCK_TOKENS:
                    needs.append(
                        _Need(kind, row, table, copied, *table.missing(start, start + count))
                    )
        return needs

    def _recycle_if_short(self, needs: list[_Need], starts: Sequence[int]) -> None:
        """Have sliding layers write over their old window rather than evict what others need."""
        blocks, n_pages = self.pool.blocks, sum(need.n_pages for need in needs)
        must = n_pages > blocks.unpromised
        if self._allocated is not None or not (
            must or n_pages > blocks.room_below(Priority.NEEDED)
        ):
            return
        for need in needs:
            if (table := need.table).retention.bounded:
                need.recycled = {
                    new: old
                    for new, old in table.recyclable(starts[need.row], need.added).items()
                    if must or blocks.priority[table.block(old)] <= Priority.NEEDED
                }

    def _admit(self, needs: list[_Need], starts: Sequence[int], counts: Sequence[int]) -> None:
        blocks, total, unreserved = self.pool.blocks, 0, 0
        own: dict[Reservation, int] = {}
        for need in needs:
            reservation = self.rows[need.row].reservation
            total += need.n_pages
            if reservation is None or starts[need.row] + counts[need.row] > reservation.stop:
                unreserved += need.n_pages
                if reservation is not None:  # A write past its reservation may still use it up.
                    used = own.get(reservation, 0) + need.n_pages
                    own[reservation] = min(used, reservation.pages)
        unreserved -= sum(own.values())
        if total > blocks.obtainable or unreserved > max(blocks.unpromised, 0):
            left = min(blocks.obtainable, total - unreserved + blocks.unpromised)
            raise self.arenas.overflow(f"Adding {sum(counts):,} tokens", total, left)

    def _fill(self, needs: list[_Need]) -> None:
        """Allocate and copy first, so that no table ever names a block that lacks its tokens."""
        blocks, moves, made = self.pool.blocks, [], []
        for need in needs:
            table = need.table
            fresh = [n for n in need.copied + need.added if n not in need.recycled]
            made.append({number: blocks.allocate(table.block_pages, need.kind) for number in fresh})
            for number in need.copied:
                pair = blocks.pages[[table.block(number), made[-1][number]], : table.block_pages]
                moves += [Move(old, new, need.kind) for old, new in pair.T.tolist()]
        self.arenas.copy_pages(moves)
        for need, new in zip(needs, made, strict=True):
            table = need.table
            if need.recycled:
                self._as_rings.add(need.kind)
                table.unsound = table.unsound.union(need.recycled.values())
            for number, old in need.recycled.items():
                new[number] = block = table.block(old)
                blocks.revoke(block)
                blocks.refer(np.array([block]))
                blocks.rate(block, Priority.MIDDLE)
            replaced = np.array([*map(table.block, need.copied)], np.int64)
            if new:
                table.put(new)
            blocks.unrefer(replaced)

    def _foreseen(self, need: _Need) -> dict[int, Priority]:
        """The priority of the blocks in a sliding layer's windows at its sequence's landmarks."""
        if not need.table.retention.bounded:
            return {}
        offsets = eviction.foreseen(self.pool.index, self.rows[need.row].landmarks)
        return eviction.windows(need.table.retention, offsets)

    def _worth_keeping(self, row: PagedRow, table: BlockTable, stop: int) -> set[int]:
        """A checkpoint is taken after the step that passes it, so those to come count too."""
        taken = (checkpoint.offset for checkpoint in row.checkpoints)
        checkpoints = [*taken, *row.landmarks.checkpoints_wanted(0, stop)]
        return eviction.worth_keeping(
            self.pool.index, table.retention, row.landmarks, stop, checkpoints
        )

    def _add_or_skip(self, need: _Need, start: int, count: int) -> None:
        """Store the tokens behind the window that are worth it, or only those of some priority."""
        blocks, table, behind = self.pool.blocks, need.table, need.behind
        foreseen = {n: priority for n, priority in self._foreseen(need).items() if n in behind}
        worth = set(behind)
        if table.retention.thinned:
            worth &= self._worth_keeping(self.rows[need.row], table, start + count)
        choices: list[tuple[set[int], int]] = [] if need.recycled else [(worth, Priority.LIKELY)]
        if foreseen:
            choices.append((set(foreseen), max(foreseen.values()) + 1))
        for stored, above in choices:
            lacking = [n for n in sorted(stored) if table.block(n) == NONE]
            if self.pool.spare_room(len(lacking) * table.block_pages, above):
                if lacking:
                    table.put({n: blocks.allocate(table.block_pages, need.kind) for n in lacking})
                break
        else:
            stored = set()
        if skipped := [n for n in behind if n not in stored]:
            # Those with no block too, since another layer's shorter calls may yet give them one.
            table.unsound = table.unsound.union(skipped)
            span = range(skipped[0], skipped[-1] + 1)
            runs = ([*run] for is_stored, run in groupby(span, stored.__contains__) if is_stored)
            self._skips[need.kind, need.row] = _tokens_of(span, start)
            self._islands[need.kind, need.row] = [_tokens_of(run, start) for run in runs]

    def _rate_new(self, need: _Need) -> None:
        foreseen = self._foreseen(need)
        for number in foreseen.keys() & {*need.copied, *need.added, *need.behind}:
            if (block := need.table.block(number)) != NONE:
                self.pool.blocks.rate(block, foreseen[number])

    def deallocate(self, seq_lens: SequenceLengths) -> None:
        self._allocated, self._as_rings = None, set()
        with self.guard, self.pool.changing():
            for kind, tables in enumerate(self._tables):
                layer_lens = seq_lens.layers[self.layout.kind_of.index(kind)]
                for row, table, oldest, held in zip(
                    self.rows, tables, layer_lens.oldest, layer_lens.held, strict=True
                ):
                    dropped = table.dropped
                    table.hold_only(oldest, held)
                    if table.dropped > dropped and table.retention.thinned:
                        table.cache_only(self._worth_keeping(row, table, held))
            for row, offset in zip(self.rows, seq_lens.offsets, strict=True):
                row.go_to(offset)

    def fit(self, seq_lens: SequenceLengths, capacity: int) -> None:
        blocks, wanted = self.pool.blocks, []
        with self.pool.changing():
            for kind, tables in enumerate(self._tables):
                layer_lens = seq_lens.layers[self.layout.kind_of.index(kind)]
                for table, oldest, held in zip(
                    tables, layer_lens.oldest, layer_lens.held, strict=True
                ):
                    if oldest > table.retention.keep:
                        table.dropped = max(oldest // BLOCK_TOKENS - table.n_kept, 0)
                        # The blocks on both sides of the gap are partial.
                        edges = table.retention.keep, oldest
                        table.unsound = frozenset(
                            edge // BLOCK_TOKENS for edge in edges if edge % BLOCK_TOKENS
                        )
                    wanted.append((kind, table, n_blocks(held) - table.dropped))
            n_pages = sum(table.block_pages * n for _, table, n in wanted)
            if n_pages > blocks.unpromised:
                raise self.arenas.overflow("Loading", n_pages, blocks.unpromised)
            self.arenas.make_room(n_pages)
            for kind, table, n in wanted:
                made = [blocks.allocate(table.block_pages, kind) for _ in range(n)]
                table.blocks = np.array(made, np.int64)

    def of_rows(
        self,
        rows: Sequence[tuple[Any, int]],
        seq_lens: SequenceLengths,
        capacity: int,
        moving: bool,
    ) -> "PagedStore":
        with self.guard, self.pool.changing():
            if not moving and self.pool.blocks.unpromised < 0:
                # Sharing more blocks would turn more of the promised writes into copies.
                raise self.arenas.overflow("Forking", -self.pool.blocks.unpromised, 0)
            made = [_forked(store.rows[row], moving) for store, row in rows]
            return PagedStore(self.pool, made, [store.origins[row] for store, row in rows])
