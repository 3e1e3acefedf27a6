"""From files into a pool. Blocks enter the prefix index only once their bytes are verified."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import mlx.core as mx
import numpy as np

from ..errors import CacheFileError
from ..spec.retention import BLOCK_TOKENS, n_blocks
from ..storage import eviction, finite
from ..storage.block_pool import BlockPool
from ..storage.blocks import BYTES, NONE, real
from ..storage.rows import Checkpoint, Landmarks
from ..storage.tree import WIDTH, Key, Node
from . import copies, file_format
from .file_format import SEGMENT_BYTES, SPAN, STATE, BlockHashes, Head
from .folder import Folder, log
from .index import Entry
from .progress import ProgressBar
from .search import Files, Survey
from .threads import Threads

T = TypeVar("T")
GRACE = 3.0
"""Seconds that reading may fall behind LEAST_SPEED."""
LEAST_SPEED = 25e6
"""Bytes a second. Below this a Mac computes the rows about as quickly."""
_LEAST_SECONDS = 0.25  # for a file. Beside a busy thread, each system call waits for Python's lock.
_FILES_AHEAD = 3  # One more is on its way to the pool.


@dataclass
class _Reading:
    entry: Entry
    path: str
    buffer: mx.array
    head: "Future[Head]"
    checksums: "list[Future[int]]"
    tickets: Sequence[mx.array] = ()
    """Of the launches that read `buffer`."""


class Restoration:
    """One attempt to bring a prefix into a pool. It holds it until it is closed or dropped.

    It takes the pool's lock only to copy one file in, or to swap one arena for a larger one.
    """

    def __init__(self, pool: BlockPool, key: Key) -> None:
        self._pool, self._key, self._origin = pool, key, pool.origin(key[1])
        self._row, self._state = pool.empty_row(), pool.empty_row()
        with pool.lock:
            self._registration = pool.register(self, [self._row, self._state])
        self._checkpoint: Checkpoint | None = None
        self._serials: dict[int, int] = {}
        self.offset = self._n_finite = self._n_new_pages = 0
        self.unread: dict[Entry, list[int]] = {}
        """The files to read, each with the blocks to take from it."""

    def plan(self, hashes: BlockHashes, files: Files, stop: int) -> bool:
        """Hold what memory has of the longest hit, if the sequence could then reach `stop`."""
        pool, blocks = self._pool, self._pool.blocks
        self._hashes, survey = hashes, Survey(pool.index.stored(self._key, hashes.text), files)
        self.offset = self._n_finite = offset = survey.found().n_tokens
        reads = survey.reads(offset)
        columns = [np.full(n_blocks(offset), NONE, np.int64) for _ in self._row.tables]
        for kind, column in enumerate(columns):
            for numbers in survey.window(kind, offset):
                column[numbers.start : numbers.stop] = survey.blocks(kind, numbers)
        n_new = 0
        for entry, taken in reads.items():
            n_new += max(len(taken), 1) * self._n_pages(entry)
            columns[entry.kind][taken] = NONE
        if survey.recurrent and (found := survey.checkpoint(offset)) and found[1].offset == offset:
            self._checkpoint = found[1]
        columns.append(np.array([c.block for c in [self._checkpoint] if c], np.int64))
        n_held = sum(blocks.pages_to_refer(real(column)) for column in columns)
        later = self._row.pages_to_reach(offset, stop)
        if not reads or n_held + n_new + later > blocks.unpromised:
            return False
        for table, column in zip((*self._row.tables, self._state.tables[0]), columns, strict=True):
            table.blocks = column
            blocks.refer(real(column))
        self.unread, self._n_new_pages = reads, n_new
        return True

    def make_room(self) -> bool:
        self._pool.grow_for(self._n_new_pages)
        return self._pool.change(partial(self._pool.spare_room, self._n_new_pages))

    def _n_pages(self, entry: Entry) -> int:
        """Of one of a file's blocks."""
        geometry = self._pool.arenas.geometry
        if entry.kind == STATE:
            return max(-(-entry.n_bytes // geometry.page_bytes), 1)
        return geometry.block_pages[entry.kind]

    def fill(self, folder: Folder, readers: Threads, cancelled: Callable[[], bool]) -> Entry | None:
        """Returns the first file that cannot be used. Raises TimeoutError if the disk is slow."""
        left, done = GRACE, 0
        total = sum(entry.n_bytes for entry in self.unread)
        with (
            closing(ProgressBar(f"Reading {self.offset:,} tokens from disk", total)) as progress,
            closing(self._readings(folder, readers)) as readings,  # type: ignore[type-var]
        ):
            for reading in readings:
                entry = reading.entry
                deadline = (
                    time.monotonic() + left + max(entry.n_bytes / LEAST_SPEED, _LEAST_SECONDS)
                )
                try:
                    head = self._verify(reading, deadline)
                except TimeoutError:
                    raise
                except (CacheFileError, OSError) as error:
                    reason = getattr(error, "strerror", None) or error
                    gone = isinstance(error, FileNotFoundError)  # Evicted, or replaced.
                    (log.info if gone else log.warning)(
                        "Cannot reuse %s: %s.", reading.path, reason
                    )
                    return entry
                left, done = min(deadline - time.monotonic(), GRACE), done + entry.n_bytes
                data = reading.buffer if entry.kind == STATE else self._screened(reading)
                if cancelled() or not self._pool.change(
                    partial(self._copy_in, reading, head, data)
                ):
                    break
                progress.reached(done)
        return None

    def _readings(self, folder: Folder, readers: Threads) -> Iterator[_Reading]:
        """Each is started well before it is given, in the buffer of one that is done with."""
        rows = [self._n_bytes(entry) for entry in self.unread if entry.kind != STATE]
        started, given = deque[_Reading](), deque[_Reading]()
        try:
            for entry in list(self.unread):
                if entry.kind == STATE:
                    shape = self._n_pages(entry), self._pool.arenas.geometry.page_bytes
                    buffer = mx.zeros(shape, mx.uint8)
                elif len(given) > 1:
                    mx.eval(given[0].tickets)
                    buffer = given.popleft().buffer
                else:
                    buffer = mx.zeros((max(rows),), mx.uint8)
                started.append(self._start(entry, folder.file(entry.name), buffer, readers))
                if len(started) == _FILES_AHEAD:
                    yield started[0]
                    given.append(started.popleft())
            yield from started
        finally:
            for reading in started:
                for future in reading.checksums:
                    future.cancel()

    def _n_bytes(self, entry: Entry) -> int:
        if entry.kind == STATE:
            return entry.n_bytes
        return (entry.stop - entry.first) * copies.token_bytes(self._pool.arenas.layout, entry.kind)

    def _start(self, entry: Entry, path: str, buffer: mx.array, readers: Threads) -> _Reading:
        """Reads straight into an array's memory, which on a Mac is the GPU's too."""
        n_bytes, read = self._n_bytes(entry), file_format.read_segment
        view = memoryview(buffer).cast("B")[:n_bytes]  # type: ignore[arg-type]
        head = readers.submit(file_format.read_head, path)
        checksums = [
            readers.submit(read, path, n_bytes - at, view[at : at + SEGMENT_BYTES])
            for at in range(0, n_bytes, SEGMENT_BYTES)
        ]
        return _Reading(entry, path, buffer, head, checksums)

    def _verify(self, reading: _Reading, deadline: float) -> Head:
        def result(future: "Future[T]") -> T:
            return future.result(max(deadline - time.monotonic(), 0))

        entry, head = reading.entry, result(reading.head)
        label, span = head.label, (entry.stop - 1) // SPAN
        first, stop, shared = (n - span * SPAN for n in (entry.first, entry.stop, entry.shared))
        if (
            (label.parent, label.kind, label.first)
            != (self._hashes.parent(span), entry.kind, first)
            or (len(label.tokens), head.n_bytes) != (stop * WIDTH, self._n_bytes(entry))
            or label.tokens[: shared * WIDTH] != self._hashes.tokens(span)[: shared * WIDTH]
        ):
            raise CacheFileError("it belongs to other tokens, weights or layers")
        head.compare([*map(result, reading.checksums)])
        return head

    def _screened(self, reading: _Reading) -> mx.array:
        """A file's records. Older versions of the package wrote rows that are not finite, too."""
        entry, layout = reading.entry, self._pool.arenas.layout
        records = copies.as_records(layout, entry.kind, reading.buffer[: self._n_bytes(entry)])
        flawed = entry.first + finite.flawed_tokens(records, layout.kinds[entry.kind].format)
        taken = np.isin(flawed // BLOCK_TOKENS, self.unread[entry])
        self._n_finite = int(flawed[taken].min(initial=self._n_finite))
        return records

    def _copy_in(self, reading: _Reading, head: Head, data: mx.array) -> bool:
        """Returns False if live caches have taken the room meanwhile."""
        entry, arenas, blocks = reading.entry, self._pool.arenas, self._pool.blocks
        numbers, size = self.unread[entry] or [0], self._n_pages(entry)
        if not self._pool.spare_room(len(numbers) * size):
            return False
        if entry.kind == STATE:
            self._state.tables[0].put(made := {0: blocks.allocate(size, BYTES)})
            arenas.copy_in(made[0], data)
            tag, specs = blocks.tag(made[0]), head.label.arrays
            self._checkpoint = Checkpoint(self.offset, tag, copies.specs_from_json(specs))
        else:
            made = {number: blocks.allocate(size, entry.kind) for number in numbers}
            self._row.tables[entry.kind].put(made)
            stretches = [
                copies.Stretch(block, at - entry.first, min(BLOCK_TOKENS, self.offset - at))
                for at, block in ((number * BLOCK_TOKENS, block) for number, block in made.items())
            ]
            reading.tickets = copies.rows_in(arenas, entry.kind, data, stretches)
        self._serials |= dict.fromkeys(made.values(), entry.serial)
        del self.unread[entry]
        return True

    def publish(self) -> int | None:
        """Index what was read. If some is not finite, returns the last offset that may be sound."""
        pool, tables = self._pool, self._row.tables
        missing = [
            n[0] for e, n in self.unread.items() if n and not tables[e.kind].retention.bounded
        ]
        read = min([self.offset, *(number * BLOCK_TOKENS for number in missing)])
        end = min(read, self._n_finite)
        states = [c for c in [self._checkpoint] if c and c.offset == end]
        sound = [checkpoint for checkpoint in states if finite.is_finite(pool, checkpoint)]
        pool.arenas.errors.confirm()
        text, landmarks = self._hashes.text[: end * WIDTH], Landmarks(end, prompt_end=end)
        if line := pool.change(partial(self._index, text, sound)):
            time.sleep(0)  # Python's locks are not fair, and both changes visit every block.
            pool.change(partial(eviction.rate, pool.index, line, text, landmarks))
        return end if end < read else end - 1 if sound != states else None

    def _index(self, text: bytes, checkpoints: list[Checkpoint]) -> list[Node]:
        pool, (weights, namespace) = self._pool, self._key
        if not text or weights != pool.weights or pool.outdated(self._origin, namespace):
            return []
        blocks = [
            table.blocks[: n_blocks(len(text) // WIDTH)].tolist() for table in self._row.tables
        ]
        line = pool.index.add(self._key, text, blocks, checkpoints)
        pool.index.saved |= {b: n for b, n in self._serials.items() if pool.blocks.cache_count[b]}
        return line

    def close(self) -> None:
        self._pool.change(partial(self._pool.unregister, self._registration))
