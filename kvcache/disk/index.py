"""Where a folder's files are found and counted: an SQLite database that processes share.

It is only a guide. Every file is verified against the tokens themselves when it is read, and the
index can be built again from the files' headers.
"""

import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from .file_format import Head

_VERSION = 1
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS files (
    name TEXT UNIQUE, model TEXT, namespace TEXT, size INT, use INT, used REAL, start INT,
    parent TEXT, kind INT, first INT, n_bytes INT, sketch BLOB  -- No parent until it is whole.
);
CREATE UNIQUE INDEX IF NOT EXISTS by_tokens ON files (parent, kind, first, sketch);
CREATE INDEX IF NOT EXISTS by_use ON files (use > 0, used, -start);
CREATE TABLE IF NOT EXISTS folder (one INTEGER PRIMARY KEY, size INT, budget INT, clock REAL);
INSERT OR IGNORE INTO folder VALUES (1, 0, NULL, 0);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON files
    BEGIN UPDATE folder SET size = size + new.size; END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON files
    BEGIN UPDATE folder SET size = size - old.size; END;
PRAGMA user_version = {_VERSION};
COMMIT;
"""
_NEAREST = """
SELECT name, sketch, n_bytes FROM files WHERE parent = ? AND kind = ? AND first = ? AND sketch {} ?
ORDER BY sketch {} LIMIT 1
"""
_AFTER, _BEFORE = _NEAREST.format(">=", "ASC"), _NEAREST.format("<", "DESC")
_NEXT_FIRST = "SELECT min(first) FROM files WHERE parent = ? AND kind = ? AND first > ?"
_SKETCH_WIDTH = 3
_PASSING = {
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR),
    *(sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM, sqlite3.SQLITE_NOMEM),
}


class Role(IntEnum):
    SPARE = 0
    """State that a later turn has outdated. It serves only an edit, and goes first."""
    NEEDED = 1
    BRANCH = 2
    """State where conversations part, which no single one of them outdates."""


class Entry(NamedTuple):
    """A file, as it compares with some tokens. Offsets count from the start of its span."""

    name: str
    first: int
    stop: int
    shared: int
    n_bytes: int


def is_damage(error: BaseException) -> bool:
    """Whether the fault lies in the database, rather than in the disk or another process."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, sqlite3.DatabaseError) and code not in _PASSING


def _sketch(tokens: bytes) -> bytes:
    """Three bytes a token, so that an entry fits SQLite's page. Ids below 2^22 never collide."""
    hashed = np.frombuffer(tokens, np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return hashed.view(np.uint8).reshape(-1, 8)[:, -_SKETCH_WIDTH:].tobytes()


def _shared(a: bytes, b: bytes) -> int:
    n = min(len(a), len(b))
    differing = int.from_bytes(a[:n]) ^ int.from_bytes(b[:n])
    return (n - (differing.bit_length() + 7) // 8) // _SKETCH_WIDTH


class Index:
    """One connection, for one thread at a time. Changes go inside changing()."""

    def __init__(self, path: str, patience: float) -> None:
        self._path, self._inode = path, os.stat(path).st_ino
        self._db = sqlite3.connect(
            path, timeout=patience, isolation_level=None, check_same_thread=False
        )

    def set_up(self) -> None:
        self._db.execute("PRAGMA synchronous = OFF")  # After a power cut it is built again.
        if self.blank:
            self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._db.close()

    @property
    def blank(self) -> bool:
        if (version := self._value("PRAGMA user_version")) not in (0, _VERSION):
            raise sqlite3.DatabaseError(f"the index has version {version}")
        return not version

    @property
    def replaced(self) -> bool:
        with suppress(OSError):
            return os.stat(self._path).st_ino != self._inode
        return True

    def _value(self, query: str, *values: Any) -> Any:
        rows = self._db.execute(query, values).fetchall()
        return rows[0][0] if rows else None

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[None]:
        self._db.execute(f"BEGIN {kind}")
        with self._db:
            yield

    def reading(self) -> Any:
        return self._transaction("DEFERRED")

    def changing(self) -> Any:
        return self._transaction("IMMEDIATE")

    def entries(self, parent: str, kind: int, tokens: bytes) -> list[Entry]:
        """For each offset at which files of a span begin, those that share most of `tokens`.

        In sorted order they are next to where the tokens would go, however many others there are.
        """
        sketch, found, first = _sketch(tokens), [], -1
        while (first := self._value(_NEXT_FIRST, parent, kind, first)) is not None:
            for query in _AFTER, _BEFORE:
                for name, own, size in self._db.execute(query, (parent, kind, first, sketch)):
                    stop = len(own) // _SKETCH_WIDTH
                    found.append(Entry(name, first, stop, _shared(own, sketch), size))
        return found

    def size(self) -> int:
        """Of the files and of the index itself."""
        own = self._value("PRAGMA page_count") - self._value("PRAGMA freelist_count")
        return self._value("SELECT size FROM folder") + own * self._value("PRAGMA page_size")

    def budget(self) -> int | None:
        return self._value("SELECT budget FROM folder")

    def set_budget(self, n_bytes: int) -> None:
        self._db.execute("UPDATE folder SET budget = ?", (min(n_bytes, 2**62),))

    def recount(self) -> None:
        self._db.execute(
            "UPDATE folder SET (size, clock) = (SELECT total(size), max(used) FROM files)"
        )

    def now(self) -> float:
        """The time, but later than any given before, even if the clock was set back."""
        self._db.execute(
            "UPDATE folder SET clock = max(ifnull(clock, 0) + 1e-5, ?)", (time.time(),)
        )
        return self._value("SELECT clock FROM folder")

    def reserve(self, name: str, head: Head, size: int, use: Role, used: float) -> None:
        label = head.label
        row = name, label.model, label.namespace, size, int(use), used, label.start + label.first
        self._db.execute(
            "INSERT OR IGNORE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, NULL, ?, ?, ?, ?)",
            (*row, label.kind, label.first, head.n_bytes, _sketch(label.tokens)),
        )

    def publish(self, name: str, parent: str) -> bool:
        """Fails if the reservation is gone, or another file has the same tokens."""
        query = "UPDATE OR IGNORE files SET parent = ? WHERE name = ?"
        return self._db.execute(query, (parent, name)).rowcount == 1

    def renew(self, uses: Iterable[tuple[str, Role]], used: float) -> None:
        self._db.executemany(
            "UPDATE files SET use = max(use, ?), used = max(used, ?) WHERE name = ?",
            [(int(use), used, name) for name, use in uses],
        )

    def demote(self, names: Iterable[str]) -> None:
        query = f"UPDATE files SET use = {Role.SPARE} WHERE use = {Role.NEEDED} AND name = ?"
        self._db.executemany(query, [(name,) for name in names])

    def least_useful(self, before: float) -> str | None:
        """Spare state, then the oldest, and of one sequence the end. Nothing needed since."""
        query = "SELECT name, use, used FROM files ORDER BY use > 0, used, -start LIMIT 1"
        for name, use, used in self._db.execute(query).fetchall():
            return name if use == Role.SPARE or used < before else None
        return None

    def remove(self, name: str) -> bool:
        return self._db.execute("DELETE FROM files WHERE name = ?", (name,)).rowcount > 0

    def whole(self, name: str) -> bool | None:
        return self._value("SELECT parent IS NOT NULL FROM files WHERE name = ?", name)

    def names(self, model: str | None = None, namespace: str | None = None) -> dict[str, bool]:
        """Each with whether its file is whole."""
        query = """SELECT name, parent IS NOT NULL FROM files
            WHERE model = ifnull(?, model) AND namespace = ifnull(?, namespace)"""
        return dict(self._db.execute(query, (model, namespace)))

    def models(self) -> list[tuple[str, int, int, float]]:
        """Each with its number of files, their bytes and its last use. The latest come first."""
        query = """SELECT model, count(), sum(size), max(used) FROM files
            GROUP BY model ORDER BY max(used) DESC"""
        return self._db.execute(query).fetchall()
