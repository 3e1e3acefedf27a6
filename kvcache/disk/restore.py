"""From files into a pool. Blocks enter the prefix index only once their bytes are verified."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from ..errors import CacheFileError, DeviceMemoryError
from ..spec.retention import BLOCK_TOKENS, n_blocks
from ..storage import eviction
from ..storage.block_pool import BlockPool
from ..storage.blocks import BYTES, NONE, real
from ..storage.rows import Checkpoint, Landmarks
from ..storage.tree import WIDTH, Key
from . import copies, file_format
from .file_format import SEGMENT_BYTES, SPAN, STATE, Head
from .folder import Folder, log
from .progress import ProgressBar
from .search import FileRead, Held, Survey
from .threads import Readers

T = TypeVar("T")
GRACE = 3.0
"""Seconds that reading may fall behind LEAST_SPEED."""
LEAST_SPEED = 25e6
"""Bytes a second. Below this a Mac computes the rows about as quickly."""
_FILES_AHEAD = 3  # One more is on its way to the pool.


@dataclass
class _Reading:
    read: FileRead
    path: str
    buffer: mx.array
    head: "Future[Head]"
    checksums: "list[Future[int]]"
    tickets: Sequence[mx.array] = ()
    """Of the launches that read `buffer`."""


class Restoration:
    """One attempt to bring a sequence's prefix into a pool. Its blocks count while it lives."""

    def __init__(
        self, pool: BlockPool, key: Key, survey: Survey, change: Callable[..., Any]
    ) -> None:
        self._pool, self._key, self._survey, self._change = pool, key, survey, change
        self._origin = pool.origin(key[1])
        self._row, self._state = pool.empty_row(), pool.empty_row()
        self._offset, self._reads = 0, list[FileRead]()
        self._checkpoint: Checkpoint | None = None
        self._n_verified = 0
        self.unusable: str | None = None
        """The name of a file that ended the attempt."""

    def plan(self, held: Held, offset: int, stop: int) -> bool:
        """Hold what memory has and allocate the rest, if the sequence could then reach `stop`."""
        pool, blocks, survey = self._pool, self._pool.blocks, self._survey
        reads, n_state = survey.reads(held, offset), 0
        columns = [np.full(n_blocks(offset), NONE, np.int64) for _ in self._row.tables]
        for kind, column in enumerate(columns):
            numbers = [n for n in survey.numbers(held, kind, offset) if n < len(held.blocks)]
            column[numbers] = [held.blocks[number][kind] for number in numbers]
        rows = [read for read in reads if read.kind != STATE]
        for read in rows:
            columns[read.kind][read.numbers] = NONE
        self._checkpoint = next((c for c in held.checkpoints if c.offset == offset), None)
        state = np.array([self._checkpoint.block] if self._checkpoint else [], np.int64)
        if len(rows) < len(reads):
            n_state = max(-(-reads[-1].entry.n_bytes // pool.arenas.geometry.page_bytes), 1)

        sizes = pool.arenas.geometry.block_pages
        n_new = n_state + sum(len(read.numbers) * sizes[read.kind] for read in rows)
        n_held = sum(blocks.pages_to_refer(real(column)) for column in (*columns, state))
        later = self._row.pages_to_reach(offset, stop)
        if n_held + n_new + max(later - n_state, 0) > blocks.unpromised:
            return False
        self._registration = pool.register(self, [self._row, self._state])
        tables = [*self._row.tables, self._state.tables[0]]
        for table, column in zip(tables, (*columns, state), strict=True):
            table.blocks = column
            blocks.refer(real(column))
        try:
            pool.arenas.make_room(n_new)
        except DeviceMemoryError:
            pool.unregister(self._registration)
            return False
        for read in rows:
            kind = read.kind
            tables[kind].put({n: blocks.allocate(sizes[kind], kind) for n in read.numbers})
        if n_state:
            tables[-1].put({0: blocks.allocate(n_state, BYTES)})
        self._offset, self._reads = offset, reads
        return True

    def fill(self, folder: Folder, readers: Readers) -> None:
        """Stops at the first file that cannot be used. Raises TimeoutError if the disk is slow."""
        began, done = time.monotonic(), 0
        total = sum(read.entry.n_bytes for read in self._reads)
        with (
            closing(ProgressBar(f"Reading {self._offset:,} tokens from disk", total)) as progress,
            closing(self._readings(folder, readers)) as readings,  # type: ignore[type-var]
        ):
            for reading in readings:
                done += reading.read.entry.n_bytes
                try:
                    head = self._verify(reading, began + GRACE + done / LEAST_SPEED)
                except TimeoutError:
                    raise
                except (CacheFileError, OSError) as error:
                    reason = getattr(error, "strerror", None) or error
                    log.warning("Cannot reuse %s: %s.", reading.path, reason)
                    self.unusable = reading.read.entry.name
                    return
                waited_until = time.monotonic()
                self._copy_in(reading, head)
                self._n_verified += 1
                progress.reached(done)
                began += time.monotonic() - waited_until  # That was not the disk's time.

    def _readings(self, folder: Folder, readers: Readers) -> Iterator[_Reading]:
        """Each is started well before it is given, in the buffer of one that is done with."""
        rows = [self._n_bytes(read) for read in self._reads if read.kind != STATE]
        started, given = deque[_Reading](), deque[_Reading]()
        try:
            for read in self._reads:
                if read.kind == STATE:
                    size = self._pool.blocks.size.item(self._state.tables[0].block(0))
                    buffer = mx.zeros((size, self._pool.arenas.geometry.page_bytes), mx.uint8)
                elif len(given) > 1:
                    mx.eval(given[0].tickets)
                    buffer = given.popleft().buffer
                else:
                    buffer = mx.zeros((max(rows),), mx.uint8)
                started.append(self._start(read, folder.file(read.entry.name), buffer, readers))
                if len(started) == _FILES_AHEAD:
                    yield started[0]
                    given.append(started.popleft())
            yield from started
        finally:
            for reading in started:
                for future in reading.checksums:
                    future.cancel()

    def _n_bytes(self, read: FileRead) -> int:
        if read.kind == STATE:
            return read.entry.n_bytes
        n_tokens = read.entry.stop - read.entry.first
        return n_tokens * copies.token_bytes(self._pool.arenas.layout, read.kind)

    def _start(self, read: FileRead, path: str, buffer: mx.array, readers: Readers) -> _Reading:
        """Reads straight into an array's memory, which on a Mac is the GPU's too."""
        n_bytes = self._n_bytes(read)
        view = memoryview(buffer).cast("B")[:n_bytes]  # type: ignore[arg-type]
        head = readers.submit(file_format.read_head, path)
        checksums = [
            readers.submit(
                file_format.read_segment, path, n_bytes - at, view[at : at + SEGMENT_BYTES]
            )
            for at in range(0, n_bytes, SEGMENT_BYTES)
        ]
        return _Reading(read, path, buffer, head, checksums)

    def _verify(self, reading: _Reading, deadline: float) -> Head:
        def result(future: "Future[T]") -> T:
            return future.result(max(deadline - time.monotonic(), 0))

        (kind, span, entry, _), head = reading.read, result(reading.head)
        label, hashes, shared = head.label, self._survey.hashes, entry.shared * WIDTH
        if (
            (label.parent, label.kind, label.first) != (hashes.parent(span), kind, entry.first)
            or (len(label.tokens), head.n_bytes)
            != (entry.stop * WIDTH, self._n_bytes(reading.read))
            or label.tokens[:shared] != hashes.tokens(span)[:shared]
        ):
            raise CacheFileError("it belongs to other tokens, weights or layers")
        head.compare([*map(result, reading.checksums)])
        return head

    def _copy_in(self, reading: _Reading, head: Head) -> None:
        read, arenas = reading.read, self._pool.arenas

        def launch() -> None:
            if read.kind == STATE:
                block = self._state.tables[0].blocks
                arenas.copy_in(block.item(), reading.buffer)
                mx.eval([allocation.ticket for allocation in arenas.allocations])
                specs = copies.specs_from_json(head.label.arrays)
                self._checkpoint = Checkpoint(self._offset, arenas.blocks.tags(block).item(), specs)
            else:
                table, first = self._row.tables[read.kind], read.span * SPAN + read.entry.first
                stretches = [
                    copies.Stretch(table.block(n), at - first, min(BLOCK_TOKENS, self._offset - at))
                    for n in read.numbers
                    for at in [n * BLOCK_TOKENS]
                ]
                data = reading.buffer[: head.n_bytes]
                reading.tickets = copies.rows_in(arenas, read.kind, data, stretches)

        self._change(launch)

    def unverified(self) -> list[str]:
        return [read.entry.name for read in self._reads[self._n_verified :]]

    def publish(self) -> None:
        """Index as much as was verified. The blocks stay held until end()."""
        pool, offset = self._pool, self._offset
        if self._key[0] != pool.weights or pool.outdated(self._origin, self._key[1]):
            return
        columns = [table.blocks.copy() for table in self._row.tables]
        for read in self._reads[self._n_verified :]:
            if read.kind != STATE:
                columns[read.kind][read.numbers] = NONE
                if not self._row.tables[read.kind].retention.bounded:
                    offset = min(offset, read.numbers[0] * BLOCK_TOKENS)
        if offset:
            text = self._survey.hashes.text[: offset * WIDTH]
            state = [c for c in [self._checkpoint] if c and c.offset == offset]
            blocks = [column[: n_blocks(offset)].tolist() for column in columns]
            line = pool.index.add(text, self._key, blocks, state)
            eviction.rate(pool.index, line, text, Landmarks(offset, prompt_end=offset))

    def end(self) -> None:
        self._pool.unregister(self._registration)
