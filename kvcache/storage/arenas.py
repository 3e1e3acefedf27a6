"""The memory behind a pool: its buffers, how they grow and shrink, and copies of whole pages."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product

import mlx.core as mx

from .. import targets
from ..errors import CacheOverflowError, DeviceMemoryError
from ..spec.arguments import show_bytes
from ..spec.device import largest_buffer, require_memory, require_room_for
from ..spec.formats import Opaque
from ..spec.layout import Layout
from ..spec.retention import BLOCK_TOKENS
from ..targets.base import Allocation
from ..targets.plan import Run
from .blocks import BYTES, BlockAllocator, Move
from .device_errors import DeviceErrors
from .geometry import MAX_RECORDS, Geometry
from .rows import ArraySpecs

_ADVICE = "Lower `max_bytes`."
_LEAST_GROWTH = 1.25
_MOST_EXTRA = 0.1
_SMALLEST = 2**20  # A growing pool starts at about this many bytes.
_ALIGNMENT = 16  # of each array in a checkpoint
_LONGEST_RUN = 16  # pages. A launch gives every run as many threads as its longest needs.


def _aligned(n_bytes: int) -> int:
    return -(-n_bytes // _ALIGNMENT) * _ALIGNMENT


def packed_bytes(sizes: Iterable[int]) -> int:
    """What arrays of these sizes take, one after the other in a checkpoint."""
    return sum(map(_aligned, sizes))


def _runs(moves: Iterable[tuple[int, int]]) -> list[tuple[Run, Run]]:
    """Moves of single pages, joined where both pages follow those of the move before."""
    joined: list[list[int]] = []
    for old, new in moves:
        first, to, length = joined[-1] if joined else (0, 0, _LONGEST_RUN)
        if length < _LONGEST_RUN and (old, new) == (first + length, to + length):
            joined[-1][2] += 1
        else:
            joined.append([old, new, 1])
    return [(Run(0, first, n, 1), Run(0, to, n, 1)) for first, to, n in joined]


class Arenas:
    """Callers hold the pool's lock, and submit what is launched here before they let it go."""

    def __init__(self, layout: Layout, max_bytes: int, grows: bool, target: str | None) -> None:
        self.layout, self.grows, self.errors = layout, grows, DeviceErrors()
        self.geometry = geometry = Geometry(layout, max_bytes, largest_buffer())
        self.blocks = BlockAllocator(self.pages_in(max_bytes), max(geometry.block_pages))
        n_pages = self.rung(0)
        require_memory(n_pages * geometry.page_bytes, n_pages * geometry.arena_page_bytes, _ADVICE)
        self.target = targets.for_pool(target, layout, [p.piece_tokens for p in geometry.packings])
        self.page_format = Opaque(geometry.arena_page_bytes, layout.kinds[0].format.record_dtype)
        self.allocations = [self.allocate(n_pages) for _ in range(geometry.n_arenas)]
        self.regions = [
            self.target.paged_region(self.allocations[place.arena], place.member)
            for place in geometry.places
        ]
        mx.eval([(allocation.buffer, allocation.ticket) for allocation in self.allocations])
        self.blocks.resize(n_pages)
        self.moves = 0
        """How often blocks have changed their pages, which outdates every table and plan."""

    def pages_in(self, max_bytes: int) -> int:
        geometry = self.geometry
        least = sum(geometry.block_pages) * geometry.page_bytes
        if max_bytes < least:
            raise ValueError(
                f"`max_bytes` is {max_bytes:,}, but the first {BLOCK_TOKENS} tokens of this shape "
                f"take {least:,}. Raise it."
            )
        require_room_for(max_bytes, max_bytes // geometry.n_arenas, _ADVICE)
        most = MAX_RECORDS * geometry.unit // geometry.arena_page_bytes
        return min(max_bytes // geometry.page_bytes, most)

    @property
    def nbytes(self) -> int:
        return self.blocks.n_pages * self.geometry.page_bytes

    def allocate(self, n_pages: int) -> Allocation:
        return self.target.allocate(n_pages, 1, self.page_format)

    def submit(self, outputs: Sequence[mx.array] = ()) -> None:
        """Start all pending launches, since no other thread could evaluate them."""
        try:
            self.errors.note_stream()
            self.target.schedule([*outputs, *[arena.ticket for arena in self.allocations]])
        except RuntimeError as error:
            self.errors.saw(error)
            raise

    def rung(self, n_pages: int) -> int:
        """The size at which the pool holds so many pages.

        Growth holds one old arena beside the new ones. With few arenas the steps are larger, so
        that this stays within a tenth of the new size.
        """
        size = self.blocks.max_pages
        step = max(_LEAST_GROWTH, 1 / _MOST_EXTRA / self.geometry.n_arenas)
        least = max(n_pages, 1, min(_SMALLEST // self.geometry.page_bytes, size // 16))
        while self.grows and int(size / step) >= least:
            size = int(size / step)
        return size

    def size_for(self, n_pages: int) -> int:
        """The size at which so many more pages evict nothing, or as little as the budget allows."""
        blocks = self.blocks
        if n_pages <= blocks.free_pages:
            return blocks.n_pages
        return max(self.rung(blocks.used_pages + n_pages), blocks.n_pages)

    def make_room(self, n_pages: int) -> None:
        """Grow rather than evict. Where the machine is short of memory, eviction has to do."""
        blocks = self.blocks
        if (size := self.size_for(n_pages)) > blocks.n_pages:
            try:
                self.resize(size)
            except DeviceMemoryError:
                if n_pages > blocks.n_pages - blocks.live_pages:
                    raise

    def shrink(self) -> None:
        self.resize(min(self.rung(self.blocks.used_pages), self.blocks.n_pages))

    def set_budget(self, n_pages: int) -> None:
        blocks = self.blocks
        taken = blocks.live_pages + blocks.promised_pages
        if n_pages < min(taken, blocks.max_pages):
            page = self.geometry.page_bytes
            raise CacheOverflowError(
                f"`max_bytes` cannot go down to {n_pages * page:,}: live sequences and "
                f"reservations hold {taken * page:,}. Release them first."
            )
        if n_pages < blocks.n_pages or not self.grows:
            self.resize(n_pages)
        blocks.queues.crowded &= n_pages <= blocks.max_pages
        blocks.max_pages = n_pages

    def resize(self, n_pages: int) -> None:
        """To no fewer pages than are live. An interrupt leaves some arenas larger than needed."""
        blocks = self.blocks
        if n_pages > blocks.n_pages:
            self.require_memory_for(n_pages)
        elif n_pages < blocks.n_pages:
            blocks.evict_down_to(n_pages)
            moves = blocks.moves_below(n_pages)
            self.copy_pages(moves)
            self.moves += 1
            blocks.resize(n_pages, moves)
        for allocation in self.allocations:
            if allocation.n_strips != n_pages:
                self.swap(allocation, self.allocate(n_pages))
                self.free_swapped()
        if n_pages > blocks.n_pages:
            blocks.max_pages = max(blocks.max_pages, n_pages)
            blocks.resize(n_pages)

    def require_memory_for(self, n_pages: int) -> None:
        """To grow to this size, with one old arena beside the new ones."""
        page = self.geometry.arena_page_bytes
        if sizes := [arena.n_strips for arena in self.allocations if arena.n_strips < n_pages]:
            extra = sum(n_pages - size for size in sizes) + max(sizes)
            require_memory(extra * page, n_pages * page, _ADVICE)

    def swap(self, old: Allocation, new: Allocation) -> None:
        """Give an arena the memory of `new`, and start to copy its pages there."""
        run = Run(0, 0, self.blocks.n_pages, 1)
        self.target.transfer(old, new, [(run, run)], 1, self.page_format)
        mx.async_eval(new.buffer, new.ticket)  # If there is no such memory, `old` stays as it is.
        old.buffer, old.whole, old.ticket, old.old_ticket = new.buffer, new.whole, new.ticket, None

    @staticmethod
    def free_swapped() -> None:
        """Wait for a swap() of this thread's. It needs no lock."""
        mx.synchronize()
        mx.clear_cache()  # MLX would keep the old buffer for a request of its size.

    def _transfer(
        self,
        sources: Iterable[Allocation],
        targets: Iterable[Allocation],
        moves: Iterable[tuple[int, int]],
    ) -> None:
        """Make the same moves of pages from each source to its target."""
        if runs := _runs(moves):
            for source, target in zip(sources, targets, strict=True):
                self.target.transfer(source, target, runs, 1, self.page_format)

    def copy_pages(self, moves: Sequence[Move]) -> None:
        """As bytes, or record by record where the records' places differ from page to page."""
        geometry, as_bytes = self.geometry, []
        as_records: dict[int, list[tuple[Run, Run]]] = defaultdict(list)
        for old, new, kind in moves:
            if kind == BYTES or not geometry.shifts(kind):
                as_bytes.append((old, new))
                continue
            packing, heads = geometry.packings[kind], self.layout.kinds[kind].heads
            n = packing.pieces_per_page * heads * packing.piece_tokens
            first, to = (Run(0, geometry.page_start(kind, page), n, 1) for page in (old, new))
            as_records[kind].append((first, to))
        self._transfer(self.allocations, self.allocations, as_bytes)
        for (kind, runs), arena in product(as_records.items(), self.allocations):
            self.target.transfer(arena, arena, runs, 1, self.layout.kinds[kind].format)

    def pages_for(self, arrays: Sequence[mx.array]) -> int:
        return max(-(-packed_bytes(x.nbytes for x in arrays) // self.geometry.page_bytes), 1)

    def write_arrays(self, block: int, arrays: Sequence[mx.array]) -> None:
        pages, parts = self.blocks.pages_of(block).tolist(), []
        for array in arrays:
            if array.size:
                parts.append(array.reshape(-1).view(mx.uint8))
            if gap := -array.nbytes % _ALIGNMENT:
                parts.append(mx.zeros((gap,), mx.uint8))
        n_left = len(pages) * self.geometry.page_bytes - sum(part.size for part in parts)
        self.copy_in(block, mx.concatenate([*parts, mx.zeros((n_left,), mx.uint8)]))

    def copy_in(self, block: int, data: mx.array) -> None:
        """Fill all of a block's pages with these bytes. Each arena takes an equal share."""
        pages = self.blocks.pages_of(block).tolist()
        shares = data.view(self.page_format.record_dtype).reshape(
            len(self.allocations), len(pages), 1, -1
        )
        self._transfer(map(self.target.adopt, shares), self.allocations, enumerate(pages))

    def copy_out(self, block: int) -> list[Allocation]:
        """The reverse of copy_in(): a copy of each arena's share."""
        pages = self.blocks.pages_of(block).tolist()
        copies = [self.allocate(len(pages)) for _ in self.allocations]
        self._transfer(self.allocations, copies, [(page, i) for i, page in enumerate(pages)])
        return copies

    def read_arrays(self, block: int, specs: ArraySpecs) -> list[mx.array]:
        pages, copies = self.blocks.pages_of(block), self.copy_out(block)
        mx.eval([copy.ticket for copy in copies])
        shares = [self.target.surrender(copy, self.page_format)[: len(pages)] for copy in copies]
        data, arrays, done = mx.concatenate(shares).view(mx.uint8).reshape(-1), [], 0
        for shape, dtype in specs:
            size = math.prod(shape) * dtype.size
            part = data[done : done + size].view(dtype) if size else mx.zeros((0,), dtype)
            arrays.append(part.reshape(shape))
            done += _aligned(size)
        mx.eval(arrays)
        return arrays

    def overflow(self, wanted: str, n_pages: int, obtainable: int) -> CacheOverflowError:
        page = self.geometry.page_bytes
        return CacheOverflowError(
            f"{wanted} needs {show_bytes(n_pages * page)}, but live sequences and reservations "
            f"leave {show_bytes(max(obtainable, 0) * page)} of the pool's "
            f"{show_bytes(self.blocks.max_pages * page)}. Release a cache, call trim(), or raise "
            "`max_bytes`."
        )
