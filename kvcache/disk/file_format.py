"""One file of the disk tier: what it is known by, and how it is written, read and verified."""

import hashlib
import json
import os
import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..errors import CacheFileError
from ..spec.formats import dtype_name
from ..spec.layout import Layout
from ..spec.origin import is_plain
from ..storage.tree import WIDTH, Key

VERSION = 1
SPAN = 256
"""Tokens are digested in spans of this many, and a file never crosses from one to the next."""
STATE = -1
"""Stands where a kind of layer would, in a file that holds a checkpoint."""
SEGMENT_BYTES = 2**22
"""Each has a checksum of its own, so that several threads can verify one file."""

_START = b'{"__metadata__":{"kvcache_disk":"%d",' % VERSION
_MOST_HEADER_BYTES = 2**22


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def model_label(weights: str) -> str:
    """The name of some weights, safe to store and to print."""
    if len(weights) > 200:
        weights = f"{weights[:200]} {_digest(ascii(weights).encode()).hex()}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in weights)


def namespace_label(namespace: Hashable) -> str:
    return _digest(json.dumps(namespace).encode()).hex()


class Label(NamedTuple):
    """The rows of one kind of layer for `tokens[first:]`, or the checkpoint after `tokens`."""

    model: str
    namespace: str
    parent: str
    """The digest of the weights, the layout, the namespace and all tokens before `start`."""
    start: int
    kind: int
    first: int
    """Counted from `start`. For a checkpoint it is the number of `tokens`."""
    tokens: bytes
    arrays: Sequence[Any] = ()
    """The shape and type of each array in a checkpoint."""


class BlockHashes:
    """A sequence of tokens, and the digest that each of its spans hangs on."""

    def __init__(self, model: str, namespace: str, text: bytes, parents: list[bytes]) -> None:
        self.model, self.namespace, self.text, self._parents = model, namespace, text, parents
        self.n_tokens = len(text) // WIDTH
        self.n_spans = -(-self.n_tokens // SPAN)

    def up_to(self, offset: int) -> "BlockHashes":
        text, parents = self.text[: offset * WIDTH], self._parents[: offset // SPAN + 1]
        return BlockHashes(self.model, self.namespace, text, parents)

    def tokens(self, span: int) -> bytes:
        return self.text[span * SPAN * WIDTH : (span + 1) * SPAN * WIDTH]

    def parent(self, span: int) -> str:
        while (known := len(self._parents)) <= span:
            self._parents.append(_digest(self._parents[-1] + self.tokens(known - 1)))
        return self._parents[span].hex()

    def label(self, kind: int, first: int, stop: int, arrays: Sequence[Any] = ()) -> Label:
        span = (stop - 1) // SPAN
        start = span * SPAN
        tokens = self.text[start * WIDTH : stop * WIDTH]
        place = self.parent(span), start, kind, first - start
        return Label(self.model, self.namespace, *place, tokens, arrays)


class Hasher:
    def __init__(self, layout: Layout, recurrent: bool) -> None:
        layers = [
            [s.heads, s.format.key_dim, s.format.value_dim, s.retention.window, s.retention.keep]
            for s in layout.layers
        ]
        self._layout: list[object] = [
            dtype_name(layout.dtype),
            layout.key_bits,
            layout.value_bits,
            recurrent,
            layers,
        ]
        """All that decides what rows hold. `rollback` does not."""
        if companions := layout.companion_options():
            self._layout.append(companions)
        self.models: set[str] = set()

    def hashes(self, key: Key, text: bytes) -> BlockHashes | None:
        """None if the weights or the namespace would mean nothing to another process."""
        weights, namespace = key
        if weights is None or not is_plain(namespace):
            return None
        self.models.add(model := model_label(weights))
        root = _digest(json.dumps([VERSION, weights, namespace, self._layout]).encode())
        return BlockHashes(model, namespace_label(namespace), text, [root])


class Head(NamedTuple):
    """All of a file but its rows."""

    label: Label
    n_bytes: int
    checksums: list[int]

    def compare(self, checksums: list[int]) -> None:
        if checksums != self.checksums:
            raise CacheFileError("its checksum does not match, so it was altered")

    def encode(self) -> bytes:
        fields = self.label._asdict() | {"bytes": self.n_bytes, "checksums": self.checksums}
        tokens = self.label.tokens
        del fields["tokens"]
        about, n = json.dumps(fields), len(tokens)
        header = {
            "__metadata__": {
                "kvcache_disk": str(VERSION),
                "about": about,
                "crc32": str(zlib.crc32(about.encode() + tokens)),
            },
            "tokens": {"dtype": "I64", "shape": [n // WIDTH], "data_offsets": [0, n]},
            "data": {"dtype": "U8", "shape": [self.n_bytes], "data_offsets": [n, n + self.n_bytes]},
        }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text + tokens


def head_of(label: Label, parts: Iterable[memoryview]) -> Head:
    """For data that is these parts, one after the other."""
    checksums, done = [], 0
    for part in parts:
        while part:
            if done % SEGMENT_BYTES == 0:
                checksums.append(0)
            some = part[: SEGMENT_BYTES - done % SEGMENT_BYTES]
            checksums[-1] = zlib.crc32(some, checksums[-1])
            part, done = part[len(some) :], done + len(some)
    return Head(label, done, checksums)


@contextmanager
def opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe would wait for a writer.
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def read_head(path: str) -> Head:
    """Reads no rows. Raises CacheFileError unless the file is as long as this head says."""
    with opened(path) as file:
        size, length = os.fstat(file).st_size, int.from_bytes(os.pread(file, 8, 0), "little")
        start = os.pread(file, 8 + min(length, _MOST_HEADER_BYTES) + SPAN * WIDTH, 0)
    try:
        header = json.loads(start[8 : 8 + length])
        if (version := header["__metadata__"]["kvcache_disk"]) != str(VERSION):
            raise CacheFileError(f"it has format version {version!r:.20}, not {VERSION}")
        about = json.loads(header["__metadata__"]["about"])
        tokens = start[8 + length :][: header["tokens"]["data_offsets"][1]]
        n_bytes, checksums = about.pop("bytes"), about.pop("checksums")
        head = Head(Label(**about, tokens=tokens), n_bytes, checksums)
        expected = head.encode()
    except CacheFileError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        raise CacheFileError("its header is damaged, or another program wrote it") from None
    if not start.startswith(expected):
        raise CacheFileError("its header or its tokens were altered")
    if size != len(expected) + n_bytes:
        raise CacheFileError(f"it has {size:,} bytes instead of {len(expected) + n_bytes:,}")
    return head


def read_segment(path: str, from_end: int, into: memoryview) -> int:
    """Fill `into` from so many bytes before the file's end, and return its checksum."""
    with opened(path) as file:
        place = os.fstat(file).st_size - from_end
        if place < 0 or os.preadv(file, [into], place) != len(into):
            raise CacheFileError("it is truncated")
    return zlib.crc32(into)


def verify(path: str) -> None:
    head, buffer = read_head(path), memoryview(bytearray(SEGMENT_BYTES))
    lefts = range(head.n_bytes, 0, -SEGMENT_BYTES)
    head.compare([read_segment(path, left, buffer[:left]) for left in lefts])


def is_ours(path: str) -> bool:
    """Whether a file begins as ours do, or as one that a kill or a power cut left unfinished."""
    with opened(path) as file:
        start = os.pread(file, 8 + len(_START), 0)
    return not any(start) or (len(start) > 8 and _START.startswith(start[8:]))
