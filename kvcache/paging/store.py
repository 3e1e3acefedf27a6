"""Paged placement: a cache whose rows are chains of a pool's blocks."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from ..plan import PAGE_TOKENS, Plan, RowPlan, Run
from ..positions import Ledger, Retention
from ..store import Store
from .arenas import Arenas
from .blocks import NONE
from .chain import Chain, as_numpy
from .geometry import n_blocks
from .table import PageTable

_RESERVE_WHEN_LOADED = 256


@dataclass(eq=False, slots=True)
class Reservation:
    """Pages set aside so that a sequence can reach offset `stop`."""

    stop: int
    pages: int = 0
    holders: int = 1


@dataclass(eq=False, slots=True)
class PagedRow:
    chains: list[Chain]
    namespace: Hashable = None
    reservation: Reservation | None = None

    @classmethod
    def empty(cls, arenas: Arenas, namespace: Hashable = None) -> "PagedRow":
        kinds = zip(arenas.layout.kinds, arenas.geometry.lanes, strict=True)
        return cls(
            [Chain(arenas.blocks, spec.retention, lanes) for spec, lanes in kinds], namespace
        )

    def update_promise(self, offset: int) -> None:
        if (reservation := self.reservation) is not None:
            pages = sum(chain.pages_to_reach(offset, reservation.stop) for chain in self.chains)
            self.chains[0].allocator.promised_pages += pages - reservation.pages
            reservation.pages = pages

    def reserve(self, offset: int, stop: int | None) -> None:
        """Replace this row's reservation with one that reaches `stop`, or with none."""
        if (old := self.reservation) is not None:
            old.holders -= 1
            if not old.holders:
                self.chains[0].allocator.promised_pages -= old.pages
        self.reservation = None if stop is None else Reservation(stop)
        self.update_promise(offset)


def _drop(rows: list[PagedRow]) -> None:
    while rows:
        row = rows.pop()
        for chain in row.chains:
            chain.hold_only(0, 0)
        row.reserve(0, None)


class PagedStore(Store):
    reserve = _RESERVE_WHEN_LOADED  # What a file saved from a pool starts with outside one.

    def __init__(self, arenas: Arenas, rows: list[PagedRow]) -> None:
        self.arenas: Arenas = arenas
        self.guard = arenas
        self.layout, self.target, self.regions = arenas.layout, arenas.target, arenas.regions
        self.rows = rows
        self._secured: Any = None
        self._skips: dict[tuple[int, int], tuple[int, int]] = {}

    def __del__(self) -> None:
        rows = self.rows
        self.arenas.later(lambda: _drop(rows))

    @cached_property
    def _chains(self) -> list[tuple[Chain, ...]]:
        """For each kind, the chain of each row."""
        return list(zip(*[row.chains for row in self.rows], strict=True))

    @cached_property
    def _tables(self) -> list[PageTable]:
        return [PageTable(chains, self.target.upload) for chains in self._chains]

    def close(self) -> None:
        with self.arenas.bookkeeping():
            _drop(self.rows)

    def reserve_to(self, offsets: Sequence[int], stop: int | None) -> None:
        """Guarantee every row room up to offset `stop`, or with None withdraw the guarantee."""
        with self.arenas.bookkeeping():
            for row, offset in zip(self.rows, offsets, strict=True):
                row.reserve(offset, None)
                n_pages = sum(chain.pages_to_reach(offset, stop or 0) for chain in row.chains)
                if stop is not None and n_pages > self.arenas.blocks.unpromised:
                    wanted = f"Reserving room for {stop:,} tokens"
                    raise self.arenas.overflow(wanted, n_pages, self.arenas.blocks.unpromised)
                row.reserve(offset, stop)

    @property
    def nbytes(self) -> int:
        n_pages = 0
        for chains in self._chains:
            blocks = np.unique(np.concatenate([as_numpy(chain.blocks) for chain in chains]))
            n_pages += int((blocks != NONE).sum()) * chains[0].lanes
        return n_pages * self.arenas.geometry.page_bytes

    def layer_bytes(self, layer: int) -> int:
        """Counts a shared block once for each row that holds it."""
        held = sum(len(chain.blocks) for chain in self._chains[self.layout.kind_of[layer]])
        return held * PAGE_TOKENS * self.layout.layers[layer].token_bytes

    def tickets(self) -> list[mx.array]:
        with self.arenas:
            self.hand_over()  # They are every thread's, so none may be lazy.
            return [allocation.ticket for allocation in self.arenas.allocations]

    def hand_over(self, outputs: Sequence[mx.array] = ()) -> None:
        tables = [table.array for table in self._tables if table.array is not None]
        self.arenas.hand_over([*outputs, *tables])  # A call that launches nothing makes one too.

    def slot_of(self, kind: int, row: int, position: int) -> int:
        return position - self._chains[kind][row].dropped * PAGE_TOKENS

    def skipped(self, kind: int, row: int, start: int, count: int) -> tuple[int, int]:
        return self._skips.get((kind, row), (0, 0))

    def longest_harmless_write(self, retention: Retention) -> int:
        return retention.span + retention.slack

    def runs(self, layer: int, row: int, positions: range) -> list[Run]:
        kind, place = self.layout.kind_of[layer], self.arenas.geometry.places[layer]
        chain, strips = self._chains[kind][row], self.arenas.geometry.strips_per_page[kind]
        runs, position = [], positions.start
        while position < positions.stop:
            number, slot = divmod(position, PAGE_TOKENS)
            page = chain.allocator.pages.item(chain.blocks[chain.column(number)], place.lane)
            length = min(PAGE_TOKENS - slot, positions.stop - position)
            runs.append(Run(page * strips + place.first_strip, slot, length))
            position += length
        return runs

    def plan_of(self, kind: int, rows: list[RowPlan]) -> Plan:
        strips = self.arenas.geometry.strips_per_page[kind]
        return Plan(self.layout.kinds[kind], rows, strips, self._tables[kind].current())

    def secure(self, starts: Sequence[int], counts: Sequence[int], capacity: int) -> None:
        if self._secured == (starts, counts):
            return
        with self.arenas.bookkeeping():
            copies, additions, optional = self._needs(starts, counts)
            if copies or additions:
                self._admit(copies + additions, starts, counts)
                self._unshare(copies)
                for kind, row, number in additions:
                    self._add(kind, row, number)
                for row in {row for _, row, _ in additions}:
                    self.rows[row].update_promise(starts[row] + counts[row])
            self._skips = {}
            for kind, row, numbers in optional:
                self._add_or_skip(kind, row, numbers, starts[row])
        self._secured = starts, counts

    def _needs(self, starts: Sequence[int], counts: Sequence[int]) -> tuple[list[Any], ...]:
        """(kind, row, block number) to copy and to add, and ranges of blocks to add if possible."""
        blocks = self.arenas.blocks
        copies, additions, optional = [], [], []
        leaving: dict[int, int] = {}
        for kind, chains in enumerate(self._chains):
            for row, (chain, start, count) in enumerate(zip(chains, starts, counts, strict=True)):
                number, slot = divmod(start, PAGE_TOKENS)
                present = count and not chain.lacks(number)
                if present and blocks.shared(block := chain.blocks[chain.column(number)]):
                    # When all of a block's holders write at once, the last may keep it.
                    leaving[block] = leaving.get(block, 0) + 1
                    if leaving[block] < blocks.pins[block] or blocks.claims[block]:
                        copies.append((kind, row, number))
                if count and not (present and slot + count <= PAGE_TOKENS):
                    needed, behind = chain.missing(start, start + count)
                    additions += [(kind, row, number) for number in needed]
                    if behind:
                        optional.append((kind, row, behind))
        return copies, additions, optional

    def _admit(self, wanted: list[Any], starts: Sequence[int], counts: Sequence[int]) -> None:
        blocks, total, unreserved = self.arenas.blocks, 0, 0
        own: dict[Reservation, int] = {}
        for kind, row, _ in wanted:
            lanes, reservation = self.arenas.geometry.lanes[kind], self.rows[row].reservation
            total += lanes
            if reservation is None or starts[row] + counts[row] > reservation.stop:
                unreserved += lanes
                if reservation is not None:  # A write past its reservation may still use it up.
                    own[reservation] = min(own.get(reservation, 0) + lanes, reservation.pages)
        unreserved -= sum(own.values())
        if total > blocks.obtainable or unreserved > max(blocks.unpromised, 0):
            left = min(blocks.obtainable, total - unreserved + blocks.unpromised)
            raise self.arenas.overflow(f"Adding {sum(counts):,} tokens", total, left)

    def _add(self, kind: int, row: int, number: int) -> None:
        chain = self._chains[kind][row]
        self._tables[kind].changed(row, chain.column(number))
        chain.add(number)

    def _add_or_skip(self, kind: int, row: int, numbers: range, start: int) -> None:
        """Tokens already behind the window are stored for later prefix hits, if there is room."""
        chain = self._chains[kind][row]
        lacking = [number for number in numbers if chain.lacks(number)]
        if len(lacking) * chain.lanes <= self.arenas.blocks.unpromised:
            for number in lacking:
                self._add(kind, row, number)
        else:
            chain.sound_from = max(chain.sound_from, numbers.stop)
            first, stop = numbers.start * PAGE_TOKENS, numbers.stop * PAGE_TOKENS
            self._skips[kind, row] = first - start, stop - start

    def _unshare(self, copies: list[Any]) -> None:
        arenas, moves, originals = self.arenas, [], []
        strips = arenas.geometry.strips_per_page[arenas.cut]
        for kind, row, number in copies:
            chain = self._chains[kind][row]
            old, new = chain.unshare(number)
            self._tables[kind].changed(row, chain.column(number))
            originals.append(old)
            for pages in arenas.blocks.pages[[old, new], : chain.lanes].T.tolist():
                source, target = (Run(page * strips, 0, PAGE_TOKENS) for page in pages)
                moves.append((source, target))
        if moves:
            record_format = self.layout.kinds[arenas.cut].format
            for allocation in arenas.allocations:
                self.target.transfer(allocation, allocation, moves, strips, record_format)
        for block in originals:
            arenas.blocks.unpin(np.array([block]))

    def settle(self, ledger: Ledger) -> None:
        self._secured = None
        with self.arenas.bookkeeping():
            for kind, chains in enumerate(self._chains):
                progress = ledger.layers[self.layout.kind_of.index(kind)]
                for row, chain in enumerate(chains):
                    if chain.hold_only(progress.oldest[row], progress.held[row]):
                        self._tables[kind].changed(row, chain.n_kept)
            for paged_row, offset in zip(self.rows, ledger.offsets, strict=True):
                paged_row.update_promise(offset)

    def fit(self, ledger: Ledger, capacity: int) -> None:
        with self.arenas.bookkeeping():
            wanted = []
            for kind, chains in enumerate(self._chains):
                progress = ledger.layers[self.layout.kind_of.index(kind)]
                for row, chain in enumerate(chains):
                    oldest = progress.oldest[row]
                    if (
                        oldest > chain.retention.keep
                    ):  # The blocks on both sides of the gap are partial.
                        chain.dropped = max(oldest // PAGE_TOKENS - chain.n_kept, 0)
                        chain.sound_from, chain.kept_sound = oldest // PAGE_TOKENS + 1, False
                    wanted.append((chain, n_blocks(progress.held[row]) - chain.dropped))
            n_pages = sum(chain.lanes * n for chain, n in wanted)
            if n_pages > self.arenas.blocks.unpromised:
                raise self.arenas.overflow("Loading", n_pages, self.arenas.blocks.unpromised)
            for chain, n in wanted:
                chain.blocks.extend(chain.allocator.take(chain.lanes) for _ in range(n))

    def of_rows(
        self, rows: Sequence[tuple[Any, int]], ledger: Ledger, capacity: int, moving: bool
    ) -> "PagedStore":
        with self.arenas.bookkeeping():
            if not moving and self.arenas.blocks.unpromised < 0:
                # Sharing more blocks would turn more of the promised writes into copies.
                raise self.arenas.overflow("Forking", -self.arenas.blocks.unpromised, 0)
            made = []
            for (store, row), offset in zip(rows, ledger.offsets, strict=True):
                old = store.rows[row]
                made.append(PagedRow([chain.fork(offset) for chain in old.chains], old.namespace))
                if moving and old.reservation is not None:
                    made[-1].reservation = old.reservation
                    old.reservation.holders += 1
            return PagedStore(self.arenas, made)
