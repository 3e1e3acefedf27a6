"""A folder of files, within a budget, that several processes use and any of them may be killed in.

A file is counted before it is written and deleted before it is uncounted, so a kill can only make
the count too high. It is found only once it is whole, and its writer locks it until then.
"""

import ctypes
import fcntl
import logging
import math
import os
import plistlib
import re
import shutil
import sqlite3
import sys
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice

from ..errors import CacheFileError
from . import file_format
from .file_format import Head, Label
from .index import Index, Role, is_full

log = logging.getLogger("kvcache.disk")

DEFAULT_BYTES = 20 * 10**9
LEAST_BYTES = 2**17
_OWN_FOLDER = f"kvcache-v{file_format.VERSION}"
_NAME = re.compile(r"[0-9a-f]{32}\.safetensors")
_DISK_BLOCK = 4096
_LEFT_FREE = 10**10  # for swap, or a tenth of a small disk
_PER_TRANSACTION = 200


def _on_disk(n_bytes: int) -> int:
    return -(-n_bytes // _DISK_BLOCK) * _DISK_BLOCK


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _modified(path: str) -> float:
    with suppress(OSError):
        return os.stat(path).st_mtime
    return 0


def _is_being_written(path: str) -> bool:
    with suppress(FileNotFoundError), file_format.opened(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _keep_out_of_backups(path: str) -> None:
    """What `tmutil addexclusion` does. Python's os.setxattr() is for Linux only."""
    if sys.platform == "darwin":
        name = b"com.apple.metadata:com_apple_backup_excludeItem"
        value = plistlib.dumps("com.apple.backupd", fmt=plistlib.FMT_BINARY)
        ctypes.CDLL(None).setxattr(
            os.fsencode(path), name, value, ctypes.c_size_t(len(value)), 0, 0
        )


class Folder:
    """For one thread at a time. Its methods raise OSError and sqlite3.Error."""

    def __init__(self, root: str, budget: int | None = None, patience: float = 5.0) -> None:
        self.root, self.path = root, os.path.join(root, _OWN_FOLDER)
        self._index_path = os.path.join(self.path, "index.sqlite")
        self._budget, self._patience = budget, patience
        self.connection: Index | None = None
        self._tidied: Index | None = None
        self.on_progress: Callable[[], None] = lambda: None

    def file(self, name: str) -> str:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise sqlite3.DatabaseError(f"the index names the file {name!r:.60}")
        return os.path.join(self.path, name)

    def close(self) -> None:
        index, self.connection = self.connection, None
        if index is not None:
            index.close()

    def _check_owner(self) -> None:
        # Checksums tell damage, but whoever can write the folder can write checksums too.
        if os.stat(self.path).st_uid not in (0, os.geteuid()):
            raise PermissionError(f"{self.path} belongs to another user")

    def existing_index(self) -> Index | None:
        """Writes nothing."""
        if self.connection is None or self.connection.replaced:
            self.close()
            with suppress(FileNotFoundError, NotADirectoryError):
                self._check_owner()
                self.connection = Index(self._index_path, self._patience)
        return self.connection

    def index(self) -> Index:
        """The index, made if need be and brought in line with the files."""
        if (index := self.existing_index()) is None:
            # Folders above are not made again: they may be those of a disk that was unplugged.
            for folder in self.root, self.path:
                with suppress(FileExistsError):
                    os.mkdir(folder, 0o700)
            with suppress(FileExistsError):
                open(self._index_path, "xb", opener=_private).close()
            self._check_owner()
            index = self.connection = Index(self._index_path, self._patience)
        if index is not self._tidied:
            index.set_up()
            self._tidy(index)
            self._tidied = index
        return index

    def discard_index(self) -> None:
        if self.connection is not None and not self.connection.replaced:
            for suffix in "-journal", "":
                with suppress(FileNotFoundError):
                    os.unlink(self._index_path + suffix)
        self.close()

    def _in_turns(self, index: Index, names: Collection[str], act: Callable[[str], object]) -> None:
        """In short transactions, between which other processes get their turn."""
        left = iter(names)
        while some := list(islice(left, _PER_TRANSACTION)):
            with index.changing():
                for name in some:
                    act(name)
            self.on_progress()

    def _tidy(self, index: Index) -> None:
        """Take in the files that the index lacks, and drop what killed writers left."""
        with index.changing():
            index.now()  # A folder that cannot be written fails here, before it is listed.
            if self._budget is not None and not (self._tidied and index.budget()):
                index.set_budget(self._budget)
        with suppress(OSError):  # A copy may have lost its mode, and some file systems have none.
            os.chmod(self.path, 0o700)
        _keep_out_of_backups(self.path)
        present, known = set(filter(_NAME.fullmatch, os.listdir(self.path))), index.names()

        def drop_if_dead(name: str) -> None:
            path = self.file(name)
            if not (os.path.exists(path) if index.whole(name) else _is_being_written(path)):
                self._remove(index, name)

        doubtful = [name for name, whole in known.items() if not (whole and name in present)]
        self._in_turns(index, doubtful, drop_if_dead)
        if unknown := present - known.keys():
            log.warning(
                "Reading the headers of %d files that %s lacks.", len(unknown), self._index_path
            )
        oldest_first = sorted(unknown, key=lambda name: _modified(self.file(name)))
        self._in_turns(index, oldest_first, lambda name: self._adopt(index, name))
        with index.changing():
            index.recount()
            if index.budget() is None and (size := index.size()) > DEFAULT_BYTES * 0.99:
                index.set_budget(size + size // 100 + LEAST_BYTES)  # It was lost with an index.
            self._make_room(index, 0, Role.NEEDED, math.inf)

    def _adopt(self, index: Index, name: str) -> None:
        path = self.file(name)
        try:
            if index.whole(name) is not None or _is_being_written(path):
                return
            if not (status := os.stat(path)).st_size:
                raise CacheFileError("its writer was killed before it began")
            head = file_format.read_head(path)
            index.reserve(name, head, _on_disk(status.st_size), Role.NEEDED, status.st_mtime)
            if self._publish(index, name, head):
                return
        except FileNotFoundError:
            return
        except (CacheFileError, OSError) as error:
            log.warning("Cannot use %s: %s.", path, error)
        self._remove(index, name)

    def _publish(self, index: Index, name: str, head: Head) -> int | None:
        """In place of any file with the same tokens. Returns what Index.publish() does."""
        if twin := index.twin(head):
            index.renew([(name, twin[1])], twin[2])
            self._remove(index, twin[0])
        return index.publish(name, head.label.parent)

    def _remove(self, index: Index, name: str) -> bool:
        path, ours = self.file(name), False
        with suppress(OSError):
            ours = file_format.is_ours(path)
        if ours:
            with suppress(FileNotFoundError):
                os.unlink(path)
        return index.remove(name)

    def budget(self, index: Index) -> int:
        self._budget = index.budget() or self._budget  # For a new index, if this one is deleted.
        return self._budget or DEFAULT_BYTES

    def _make_room(self, index: Index, size: int, role: Role, used: float) -> bool:
        budget, disk = self.budget(index), shutil.disk_usage(self.path)
        budget -= 2**16 + budget // 1000  # for the index's journal
        to_spare = max(disk.free - min(_LEFT_FREE, disk.total // 10), 0)
        most = min(budget, index.size() + to_spare) - size
        if size and most < 0:
            return False
        while index.size() > most:
            if (name := index.least_useful(role, used)) is None:
                return False
            if not self._remove(index, name):
                raise sqlite3.DatabaseError("the index contradicts itself")
            self.on_progress()
        return True

    @contextmanager
    def _draft(self, index: Index, name: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with suppress(OSError):
                os.unlink(self.file(name))
            with suppress(sqlite3.Error), index.changing():
                index.remove(name)
            raise

    def put(
        self, head: Head, parts: Sequence[memoryview], role: Role, used: float
    ) -> tuple[int, int] | None:
        """Returns the file's size and serial number, or None if nothing gives way to it."""
        index, name, start = self.index(), f"{uuid.uuid4().hex}.safetensors", head.encode()
        size = len(start) + head.n_bytes
        with self._draft(index, name), ExitStack() as stack:
            with index.changing():
                if not self._make_room(index, _on_disk(size), role, used):
                    return None
                index.reserve(name, head, _on_disk(size), role, used)
                file = stack.enter_context(open(self.file(name), "xb", opener=_private))
                fcntl.flock(file, fcntl.LOCK_EX)
            file.writelines([start, *parts])
            file.flush()
            with index.changing():
                if (serial := self._publish(index, name, head)) is None:
                    raise FileNotFoundError("another process cleared the folder")
        return size, serial

    def delete(self, models: Collection[str], namespace: str | None) -> None:
        """The files of these models, in one namespace or in all."""
        for model in models:
            try:
                self.remove(self.index().names(model, namespace))
            except (OSError, sqlite3.Error) as error:
                if not is_full(error):
                    raise
                self.unlink(lambda x: x.model in models and namespace in (None, x.namespace))
                self.remove(self.index().names(model, namespace))

    def unlink(self, doomed: Callable[[Label], bool]) -> int:
        """Delete files by their headers, since on a full disk the index cannot change."""
        n_bytes = 0
        for path in map(self.file, filter(_NAME.fullmatch, os.listdir(self.path))):
            with suppress(CacheFileError, OSError):
                if doomed((head := file_format.read_head(path)).label):
                    os.unlink(path)
                    n_bytes += head.n_bytes
            self.on_progress()
        return n_bytes

    def remove(self, names: Collection[str]) -> None:
        index = self.index()
        self._in_turns(index, names, lambda name: self._remove(index, name))

    def drop_damaged(self, names: Collection[str]) -> None:
        """The first is known to be of no use."""
        for number, name in enumerate(names):
            with suppress(CacheFileError, OSError):
                if number:
                    file_format.verify(self.file(name))
                    self.on_progress()
                    continue
            self.remove([name])

    def strangers(self, index: Index) -> list[str]:
        """What else lies in the tier's own folder."""
        known = index.names()
        own = os.path.basename(self._index_path)
        return [n for n in os.listdir(self.path) if n not in known and not n.startswith((own, "."))]
