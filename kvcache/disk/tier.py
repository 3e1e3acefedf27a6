"""What a Pool calls. No call raises because of the disk, and none waits for it without a limit."""

import os
import threading
import time
from array import array
from collections.abc import Callable, Hashable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..spec.arguments import byte_size, show_bytes
from ..spec.lengths import SequenceLengths
from ..spec.origin import is_plain
from ..spec.recurrence import NEAR
from ..storage import sequences
from ..storage.block_pool import BlockPool
from ..storage.paged import PagedStore
from ..storage.rows import Landmarks, PagedRow
from ..storage.tree import Key
from . import exits, file_format
from .file_format import BlockHashes
from .folder import LEAST_BYTES, Folder
from .index import is_damage
from .progress import ProgressBar
from .restore import Restoration
from .search import Found, Held, Survey
from .threads import Readers
from .writer import Writer

Change = Callable[[Callable[[], Any]], Any]
Started = tuple[PagedStore, SequenceLengths, list[mx.array] | None]

SEARCH_SECONDS = 2.0
REST_SECONDS = 30.0
"""How long a disk that was too slow is not read."""
STALL_SECONDS = 20.0
"""flush() gives up once nothing was written for so long."""
WAY_SECONDS = 0.5
"""How long an eviction may wait for the disk, and longer only while that is written quickly."""
_QUICK_WRITING, _MOST_WAY_SECONDS = 100e6, 10.0
_LAST_FILE_SECONDS = 1.0
_ATTEMPTS = 3


def checked(disk: Any, disk_bytes: Any, weights: str | None) -> tuple[str, int | None] | None:
    """A pool's arguments, as the folder's path and its budget."""
    if disk is None:
        if disk_bytes is not None:
            raise ValueError("`disk_bytes` needs `disk`, the folder that it limits.")
        return None
    if not isinstance(disk, str | os.PathLike):
        raise TypeError(f"`disk` must be a folder, as a str or a Path, not {disk!r}.")
    root = folder_path(disk)
    if weights is None:
        raise ValueError(
            "`disk` needs `weights`, a name that changes whenever the model's weights or config "
            "do. Without it another model would get these rows."
        )
    budget = None if disk_bytes is None else byte_size("disk_bytes", disk_bytes)
    if budget is not None and budget < LEAST_BYTES:
        raise ValueError(
            f"`disk_bytes` is {budget:,}, but must be at least {show_bytes(LEAST_BYTES)}. Write a "
            'size like "50GB".'
        )
    return root, budget


def folder_path(disk: "str | os.PathLike[str]") -> str:
    if not os.fspath(disk) or "\0" in os.fspath(disk):
        raise ValueError(f"`disk` must name a folder, not {disk!r}.")
    root = str(Path(os.path.expanduser(disk)).absolute())
    if os.path.exists(root) and not os.path.isdir(root):
        raise ValueError(f"`disk` must be a folder, but {root} is a file.")
    return root


class Tier:
    def __init__(self, pool: BlockPool, root: str, budget: int | None) -> None:
        self._pool, self._layout = (
            pool,
            file_format.describe(pool.arenas.layout, pool.index.recurrent),
        )
        self._folder, self._searching = Folder(root, patience=SEARCH_SECONDS), threading.Lock()
        self._readers, self.writer = Readers(), Writer(pool, Folder(root, budget))
        self._models: set[str] = set()
        self._rest_until, self._hasty_until, self._process = 0.0, 0.0, os.getpid()
        self.root, self.reused_tokens, self._closing = root, 0, False
        self._n_lost = 0
        """As of the last flush."""
        self.writer.on_end = self._end
        pool.blocks.before_evict = self._before_evict
        exits.add(self)
        self.writer.thread.start()

    @property
    def is_open(self) -> bool:
        return not self._closing and os.getpid() == self._process  # A fork has no threads.

    def _hashes(self, key: Key, text: bytes) -> BlockHashes | None:
        weights, namespace = key
        if weights is None or not self.is_open:
            return None
        if not is_plain(namespace):
            self.writer.complain(
                f"Prefixes under a namespace of type {type(namespace).__name__} stay in memory. "
                "For the disk, use strings, numbers or tuples of them."
            )
            return None
        hashes = BlockHashes(self._layout, weights, namespace, text)
        self._models.add(hashes.model)
        return hashes

    def _search(self, survey: Survey, held: Held, at_least: int) -> Found | None:
        """Runs on a reader's thread."""
        with self._searching:
            if (index := self._folder.existing_index()) is None:
                return None
            with index.reading():
                if index.blank:
                    return None
                survey.index = index
                hit = survey.longest(held, at_least)
                if hit.n_tokens > at_least:
                    for read in survey.reads(held, hit.n_tokens):
                        self._folder.file(read.entry.name)
                survey.index = None
        return hit

    def _find(self, key: Key, text: bytes, unusable: set[str]) -> tuple[Survey, Found] | None:
        """What memory and disk have together, if the disk adds anything."""
        pool, hashes = self._pool, self._hashes(key, text)
        if hashes is None or time.monotonic() < self._rest_until or self._being_cleared(hashes):
            return None
        with pool.lock, pool.changing():
            own = pool.index.find(text, key)
            if own.n_tokens == hashes.n_tokens:
                return None
            held = Held.in_pool(pool, key, text)
        survey = Survey(hashes, pool.index.retentions, pool.index.recurrent)
        survey.unusable = unusable
        future = self._readers.submit(self._search, survey, held, own.n_tokens)
        try:
            hit = future.result(SEARCH_SECONDS)
        except TimeoutError:
            future.cancel()
            self._rest()
            return None
        except Exception as error:
            self.writer.complain(f"Cannot search {self._folder.root}: {error}.")
            if is_damage(error) or isinstance(error, TypeError | ValueError):
                self.writer.do(partial(self.writer.mend, error, self._folder.connection))
            return None
        if hit is None or (hit.n_tokens <= own.n_tokens and hit.n_matched <= own.n_matched):
            return None
        if hit.n_tokens == hit.n_matched == own.n_matched and own.differs:
            hit = hit._replace(reason="differs")
        return survey, hit

    def _being_cleared(self, hashes: BlockHashes) -> bool:
        return any(
            hashes.model in models and namespace in (None, hashes.namespace)
            for models, namespace in list(self.writer.clearing)
        )

    def _rest(self) -> None:
        self._rest_until = time.monotonic() + REST_SECONDS
        self.writer.complain(
            f"{self._folder.root} is too slow, so it is not read for {REST_SECONDS:.0f} seconds."
        )

    def find(self, tokens: "array[int]", namespace: Hashable) -> Found | None:
        found = self._find((self._pool.weights, namespace), tokens[:-1].tobytes(), set())
        return found and found[1]

    def start(
        self, tokens: "array[int]", reserve: int, namespace: Hashable, change: Change
    ) -> Started:
        """sequences.start(), once what the disk adds is in the pool.

        `change` runs an action as one change to the pool. No lock is held while the disk is read.
        """
        pool, key, text = self._pool, (self._pool.weights, namespace), tokens[:-1].tobytes()
        attempts: list[Restoration] = []
        unusable, had = set[str](), len(tokens)
        last: Found | None = None

        def end() -> None:
            while attempts:
                attempts.pop().end()

        def plan(survey: Survey) -> bool:
            nonlocal had
            end()
            own, held = pool.index.find(text, key).n_tokens, Held.in_pool(pool, key, text)
            attempt, offset = Restoration(pool, key, survey, change), survey.longest(held, own)[0]
            if offset > own and attempt.plan(held, offset, len(tokens) + reserve):
                attempts.append(attempt)
                had = min(had, own)
            return bool(attempts)

        def begin() -> Started:
            end()  # In the same change, so that nothing is evicted in between.
            started = sequences.start(
                pool, tokens, reserve, namespace, last.n_tokens if last else 0
            )
            self._note_start(key, tokens, started[0].rows[0], last)
            self.reused_tokens += max(started[1].offsets[0] - had, 0)
            return started

        if self.writer.backlog.jobs:
            with pool.lock, pool.changing():
                hit = sequences.find(pool, tokens, namespace)
                n_pages = sequences.pages_to_start(pool, hit, len(tokens))
            self.make_way(n_pages, key, tokens.tobytes())
        try:
            for _ in range(_ATTEMPTS):
                if (found := self._find(key, text, unusable)) is None:
                    break
                survey, last = found
                if not change(partial(plan, survey)):
                    break
                if (name := self._fill(attempts[-1], change)) is None:
                    break
                unusable.add(name)
            return change(begin)
        finally:
            if attempts:  # A traceback would keep them alive, and their pages with them.
                change(end)

    def _note_start(
        self, key: Key, tokens: "array[int]", row: PagedRow, found: Found | None
    ) -> None:
        marks = row.landmarks
        if found and found.differs and found.n_matched > max(marks.reused + NEAR, marks.branch):
            # Only the disk knows that sequences part here, and it lacks the state to do so.
            common = (*marks.common, found.n_matched)
            row.landmarks = marks = marks._replace(branch=found.n_matched, common=common)
        self.writer.backlog.opened(key, tokens.tobytes(), marks)

    def make_way(self, n_pages: int, key: Key | None = None, text: bytes = b"") -> None:
        """So many pages are about to be taken. Let what they evict be written, if that is quick."""
        pool, writer, backlog = self._pool, self.writer, self.writer.backlog
        with pool.lock, pool.changing():
            jobs = backlog.hurry(n_pages, key, text) if self.is_open else []
        if jobs:
            writer.do()
        began, written = time.monotonic(), writer.written_bytes
        while jobs and began >= self._hasty_until:
            with pool.lock:
                if backlog.can_rescue(t for job in jobs if job in backlog.jobs for t in job.tasks):
                    return
            earned = (writer.written_bytes - written) / _QUICK_WRITING
            if time.monotonic() - began > min(WAY_SECONDS + earned, _MOST_WAY_SECONDS):
                self._hasty_until = time.monotonic() + REST_SECONDS
            time.sleep(0.005)

    def _fill(self, attempt: Restoration, change: Change) -> str | None:
        self.writer.do(partial(self.writer.renew, attempt.unverified()))
        try:
            attempt.fill(self._folder, self._readers)
        except TimeoutError:
            self._rest()
        change(attempt.publish)
        if attempt.unusable is not None:  # Damage seldom comes alone.
            self.writer.do(partial(self.writer.folder.drop_damaged, attempt.unverified()))
        return attempt.unusable

    def released(self, key: Key, text: bytes, landmarks: Landmarks) -> None:
        """With the pool's lock held."""
        if (hashes := self._hashes(key, text)) is not None:
            self.writer.do()  # First, in case of an interrupt. The writer has to wait for the lock.
            self.writer.backlog.add(key, hashes, landmarks)

    def _before_evict(self, block: int) -> None:
        if self.writer.backlog.rescue(block):
            self.writer.do()

    def clear(self, namespaces: list[Hashable] | None) -> None:
        """With the pool's lock held. It is a miss from now on, whatever the disk does."""
        if not self.is_open:
            return
        self.writer.backlog.forget(namespaces)
        models = [*self._models, file_format.model_label(self._pool.weights or "")]
        if namespaces is None:
            self.writer.clearing.append((models, None))
        for namespace in filter(is_plain, namespaces or ()):
            self.writer.clearing.append((models, file_format.namespace_label(namespace)))

    def wait(self, flush: bool, end: bool = False) -> bool:
        """Until the writer has done its chores and, with `flush`, its backlog."""
        writer, done = self.writer, threading.Event()
        if writer.stopped or not writer.thread.is_alive():
            return True
        written, began = writer.written_bytes, time.monotonic()
        with self._pool.lock:
            n_bytes = sum(task.n_bytes for job in writer.backlog.jobs for task in job.tasks)
        if not flush:
            writer.do(writer.clear)
        writer.do(partial(writer.flush, done, end) if flush else done.set)
        with closing(ProgressBar("Writing prompts to disk", n_bytes)) as progress:
            while writer.thread.is_alive() and not done.is_set():
                (writer.thread.join if end else done.wait)(0.1)
                if time.monotonic() - max(writer.last_progress, began) > STALL_SECONDS:
                    writer.complain(f"{self._folder.root} does not answer. Not waiting for it.")
                    return False
                progress.reached(min(writer.written_bytes - written, n_bytes))
        if not flush:
            return True
        told, self._n_lost = self._n_lost, writer.n_lost
        return told == self._n_lost

    def close(self) -> bool:
        self._closing = True
        if not (whole := self.wait(flush=True, end=True)):
            self.stop()
        return whole

    def stop(self) -> None:
        """Write no further file. A thread that is inside MLX when Python ends would abort it."""
        self.writer.stopped = True
        self.writer.do()
        self.writer.thread.join(_LAST_FILE_SECONDS)
        exits.discard(self)

    def abandon(self) -> None:
        """Close without waiting, for a pool that was dropped."""
        self._closing = True
        self.writer.do(partial(self.writer.flush, threading.Event(), True))

    def _end(self) -> None:
        self._pool.blocks.before_evict = lambda block: None
        self._readers.submit(self._close_folder)
        self._readers.close()
        self.writer.on_end = lambda: None  # Without this cycle, the pool's memory goes at once.
        self.writer.folder.on_progress = lambda: None
        exits.discard(self)

    def _close_folder(self) -> None:
        with self._searching:
            self._folder.close()
