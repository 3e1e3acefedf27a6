"""Where a folder's files are found and counted: an SQLite database that processes share.

It is only a guide. Every file is verified against the tokens themselves when it is read, and the
index can be built again from the files' headers.
"""

import errno
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from .file_format import SPAN, STATE, BlockHashes, Head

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
_SKETCH_WIDTH = 3
# For each span and each offset at which its files begin: the two that share most of the tokens,
# which in sorted order are next to where those would go, and any that are whole blocks of them.
# It gives one row, since Python lets other threads run, for up to 5 ms, at each.
_ENTRIES = f"""
WITH RECURSIVE
spans(n) AS (VALUES (0) UNION ALL SELECT n + 1 FROM spans WHERE n + 1 < :n_spans),
widths(width) AS (VALUES {", ".join(f"({n * _SKETCH_WIDTH})" for n in range(16, SPAN, 16))}),
places(n, own, at, tokens) AS (
    SELECT n, CAST(substr(:parents, 32 * n + 1, 32) AS TEXT), -1,
        substr(:sketch, {SPAN * _SKETCH_WIDTH} * n + 1, {SPAN * _SKETCH_WIDTH}) FROM spans
    UNION ALL
    SELECT n, own, (SELECT min(first) FROM files WHERE parent = own AND kind = :kind
        AND first > at), tokens FROM places WHERE at IS NOT NULL),
starts AS (SELECT * FROM places WHERE at >= 0),
found(n, serial) AS (
    SELECT n, (SELECT rowid FROM files WHERE parent = own AND kind = :kind AND first = at
        AND sketch >= tokens ORDER BY sketch ASC LIMIT 1) FROM starts
    UNION
    SELECT n, (SELECT rowid FROM files WHERE parent = own AND kind = :kind AND first = at
        AND sketch < tokens ORDER BY sketch DESC LIMIT 1) FROM starts
    UNION
    SELECT n, (SELECT rowid FROM files WHERE parent = own AND kind = :kind AND first = at
        AND sketch = substr(tokens, 1, width)) FROM starts, widths WHERE :kind != {STATE})
SELECT group_concat(printf('%d %d %d %d %s %s', n, serial, first, n_bytes, name, hex(sketch)))
FROM found CROSS JOIN files ON files.rowid = serial
"""
_PASSING = {
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR),
    *(sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM, sqlite3.SQLITE_NOMEM),
}


class Role(IntEnum):
    SPARE = 0
    """What serves only an edit, such as state that a later turn has outdated. It goes first."""
    NEEDED = 1
    BRANCH = 2
    """State where conversations part, which no single one of them outdates."""


class Entry(NamedTuple):
    """A file, as it compares with a sequence. Of two with the same tokens, the newer one counts."""

    name: str
    serial: int
    kind: int
    first: int
    stop: int
    shared: int
    """The offset up to which it has the sequence's tokens."""
    n_bytes: int


def is_damage(error: BaseException) -> bool:
    """Whether the fault lies in the database, rather than in the disk or another process."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, sqlite3.DatabaseError) and code not in _PASSING


def is_full(error: BaseException) -> bool:
    """SQLite gives the last two if it cannot make its journal, or cannot write it."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    codes = sqlite3.SQLITE_FULL, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR
    return code in codes or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT)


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
    def changing(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    def entries(self, hashes: BlockHashes, kind: int, start: int = 0, stop: int = 0) -> list[Entry]:
        """A few files for each span between two offsets, however many others there are."""
        spans = range(start // SPAN, -(-stop // SPAN) or hashes.n_spans)
        sketch, size = _sketch(b"".join(map(hashes.tokens, spans))), SPAN * _SKETCH_WIDTH
        parents, found = "".join(map(hashes.parent, spans)).encode(), []
        values = {"n_spans": len(spans), "parents": parents, "sketch": sketch, "kind": kind}
        (rows,) = self._db.execute(_ENTRIES, values).fetchall()[0]
        for row in rows.split(",") if rows else ():
            *numbers, name, digits = row.split(" ")
            (n, serial, first, n_bytes), own = map(int, numbers), bytes.fromhex(digits)
            at, shared = spans[n] * SPAN, _shared(own, sketch[n * size : (n + 1) * size])
            offsets = at + first, at + len(own) // _SKETCH_WIDTH, at + shared
            found.append(Entry(name, serial, kind, *offsets, n_bytes))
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

    def twin(self, head: Head) -> tuple[str, Role, float] | None:
        """The name, role and last use of the file that has the same tokens."""
        query = (
            "SELECT name, use, used FROM files WHERE (parent, kind, first, sketch) = (?, ?, ?, ?)"
        )
        label = head.label
        rows = self._db.execute(
            query, (label.parent, label.kind, label.first, _sketch(label.tokens))
        )
        return next(iter(rows.fetchall()), None)

    def publish(self, name: str, parent: str) -> int | None:
        """Returns the file's serial number, or None if its reservation is gone."""
        self._db.execute("UPDATE files SET parent = ? WHERE name = ?", (parent, name))
        return self._value("SELECT rowid FROM files WHERE name = ?", name)

    def renew(self, uses: Iterable[tuple[str, Role]], used: float) -> None:
        self._db.executemany(
            "UPDATE files SET use = max(use, ?), used = max(used, ?) WHERE name = ?",
            [(int(use), used, name) for name, use in uses],
        )

    def demote(self, names: Iterable[str]) -> None:
        query = f"UPDATE files SET use = {Role.SPARE} WHERE use = {Role.NEEDED} AND name = ?"
        self._db.executemany(query, [(name,) for name in names])

    def least_useful(self, role: Role, before: float) -> str | None:
        """What gives way to a file: spare ones, then the oldest, and of one sequence the end."""
        query = "SELECT name, use, used FROM files ORDER BY use > 0, used, -start LIMIT 1"
        for name, use, used in self._db.execute(query).fetchall():
            return name if (use > Role.SPARE, used) < (role > Role.SPARE, before) else None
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
