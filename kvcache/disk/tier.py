"""A pool's disk: setting it up, flushing, clearing and closing it."""

import os
import shutil
import threading
import time
from collections.abc import Hashable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from ..spec.arguments import byte_size, show_bytes
from ..spec.origin import is_plain
from ..storage.block_pool import BlockPool
from ..storage.hits import Stored
from ..storage.rows import Landmarks
from . import exits, file_format
from .folder import LEAST_BYTES, Folder
from .prefetch import Prefetcher
from .progress import ProgressBar
from .writer import Writer

STALL_SECONDS = 20.0
"""flush() gives up once nothing was written for so long."""
_LAST_FILE_SECONDS = 1.0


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
    if disk_bytes is None:
        return root, None
    nearest = next(path for path in (Path(root), *Path(root).parents) if os.path.exists(path))
    budget = byte_size("disk_bytes", disk_bytes, lambda: shutil.disk_usage(nearest).total)
    if budget < LEAST_BYTES:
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
    """No call raises because of the disk, and none waits for it without a limit."""

    def __init__(self, pool: BlockPool, root: str, budget: int | None) -> None:
        self._pool, self.root, self._process = pool, root, os.getpid()
        self._hasher = file_format.Hasher(pool.arenas.layout, pool.index.recurrent)
        self.writer = writer = Writer(pool, Folder(root, budget), self._hasher)
        self.prefetcher = Prefetcher(pool, root, self._hasher, writer)
        self._n_lost = 0
        """As of the last flush."""
        writer.on_end, pool.index.before_evict = self._end, writer.rescue
        pool.owed = lambda block: writer.hurry({block})
        exits.add(self)
        writer.thread.start()

    @property
    def is_open(self) -> bool:
        return not self.prefetcher.closed and os.getpid() == self._process  # A fork has no threads.

    def released(self, stored: Stored, landmarks: Landmarks) -> None:
        """With the pool's lock held."""
        key = stored.line[0].key
        if (hashes := self._hasher.hashes(key, stored.text)) is not None:
            self.writer.do()  # First, in case of an interrupt. The writer has to wait for the lock.
            self.writer.backlog.add(hashes, stored, landmarks)
        elif not is_plain(key[1]):
            self.writer.complain(
                f"Prefixes under a namespace of type {type(key[1]).__name__} stay in memory. "
                "For the disk, use strings, numbers or tuples of them."
            )

    def make_way(self, n_pages: int) -> None:
        """So many pages are about to be taken. Let what they evict be written, if that is quick."""
        with self._pool.lock, self._pool.changing():
            hurried = self.writer.hurry(self._pool.blocks.first_out(n_pages))
        self.writer.wait_for(hurried)

    def clear(self, namespaces: list[Hashable] | None, delete: bool) -> None:
        """With the pool's lock held. What is deleted is a miss at once, whatever the disk does."""
        backlog = self.writer.backlog
        cleared = [r for r in backlog.released if namespaces is None or r.key[1] in namespaces]
        backlog.drop(cleared, lost=not delete)
        if not delete:
            return
        models = [*self._hasher.models, file_format.model_label(self._pool.weights or "")]
        if namespaces is None:
            self.writer.clearing.append((models, None))
        for namespace in filter(is_plain, namespaces or ()):
            self.writer.clearing.append((models, file_format.namespace_label(namespace)))
        self.writer.do(self.writer.clear)

    def wait(self, flush: bool, end: bool = False) -> bool:
        """Until the writer has done its chores and, with `flush`, its backlog."""
        pool, writer, backlog, done = (
            self._pool,
            self.writer,
            self.writer.backlog,
            threading.Event(),
        )
        if writer.stopped or not writer.thread.is_alive():
            return True
        written, began = writer.written_bytes, time.monotonic()
        with pool.lock:
            n_bytes = sum(backlog.n_bytes(write) for r in backlog.released for write in r.owed)
            n_pages = int(pool.blocks.size[pool.index.unsaved() if end else []].sum())
        n_bytes = max(n_bytes, n_pages * pool.arenas.geometry.page_bytes)
        writer.do(partial(writer.flush, done, end) if flush else done.set)
        with closing(ProgressBar("Writing prompts to disk", n_bytes)) as progress:
            while writer.thread.is_alive() and not done.is_set():
                (writer.thread.join if end else done.wait)(0.1)
                if time.monotonic() - max(writer.last_progress, began) > STALL_SECONDS:
                    writer.complain(f"{self.root} does not answer. Not waiting for it.")
                    return False
                progress.reached(min(writer.written_bytes - written, n_bytes))
        return not writer.clearing

    def flush(self, end: bool = False) -> bool:
        """Whether all was written that has been released since the last flush."""
        answered = self.wait(flush=True, end=end)
        told, self._n_lost = self._n_lost, self.writer.backlog.n_lost
        return answered and told == self._n_lost

    def close(self) -> bool:
        self.prefetcher.closed = True
        whole = self.flush(end=True)
        self.stop()
        return whole

    def stop(self) -> None:
        """Write no further file. A thread that is inside MLX when Python ends would abort it."""
        self.prefetcher.closed = self.writer.stopped = True
        self.writer.do()
        self.writer.thread.join(_LAST_FILE_SECONDS)
        exits.discard(self)

    def abandon(self) -> None:
        """Close without waiting, for a pool that was dropped."""
        self.prefetcher.closed = True
        self.writer.do(partial(self.writer.flush, threading.Event(), True))

    def _end(self) -> None:
        self._pool.index.before_evict = self._pool.owed = lambda block: None
        self.prefetcher.close(_LAST_FILE_SECONDS)
        self.writer.on_end = lambda: None  # Without this cycle, the pool's memory goes at once.
        self.writer.folder.on_progress = lambda: None
        exits.discard(self)
