"""Getting a prompt ready: search the disk, let the writer clear the way, and restore."""

import os
import time
from array import array
from collections.abc import Hashable
from concurrent.futures import Future
from functools import partial
from weakref import WeakValueDictionary

from ..spec.recurrence import NEAR
from ..spec.retention import BLOCK_TOKENS
from ..storage import conversations
from ..storage.block_pool import BlockPool
from ..storage.hits import Hit
from ..storage.tree import WIDTH, Key
from .backlog import Released
from .file_format import STATE, BlockHashes, Hasher
from .folder import Folder, log
from .index import Entry, is_damage
from .restore import Restoration
from .search import Files, Found, Survey
from .threads import Threads
from .writer import Writer

SEARCH_SECONDS = 2.0
REST_SECONDS = 30.0
"""How long a disk that was too slow is not read."""
_N_READERS = min(max(os.cpu_count() or 1, 2), 12)
_ATTEMPTS = 4


class Prefetch(Future[int]):
    """The tokens that the disk adds. It stays pending while it runs, so it can be cancelled."""

    def __init__(self, key: Key, tokens: "array[int]", reserve: int) -> None:
        super().__init__()
        self.key, self.tokens, self.reserve = key, tokens, reserve
        self.n_in_memory = len(tokens)
        """What memory alone would have given, if anything was restored."""
        self.branch = 0
        """Where the prompt parts from a sequence on disk."""
        self.restoration: Restoration | None = None

    def close(self) -> None:
        if self.restoration is not None:
            self.restoration.close()
            self.restoration = None


class Prefetcher:
    """No call raises because of the disk, and none waits for it without a limit."""

    def __init__(self, pool: BlockPool, root: str, hasher: Hasher, writer: Writer) -> None:
        self._pool, self._hasher, self._writer = pool, hasher, writer
        self._folder = Folder(root, patience=SEARCH_SECONDS)
        self._searcher, self._readers = Threads("searcher"), Threads("reader", _N_READERS)
        self._scout, self._restorer = Threads("scout"), Threads("restorer")
        self._waiting = WeakValueDictionary[tuple[Key, bytes], Prefetch]()
        self._rest_until, self.closed = 0.0, False

    def _search(self, hashes: BlockHashes, starts: dict[int, int]) -> list[Entry]:
        if (index := self._folder.existing_index()) is None or index.blank:
            return []
        entries = [e for kind, start in starts.items() for e in index.entries(hashes, kind, start)]
        for entry in entries:
            self._folder.file(entry.name)
        return entries

    def _entries(self, key: Key, text: bytes) -> tuple[Hit, BlockHashes | None, list[Entry]]:
        """What memory gives, and the files that may add to it."""
        pool, writer = self._pool, self._writer
        with pool.lock, pool.changing():
            own = pool.index.find(key, text)
        # Where memory has a prompt but for its last few tokens, a repeat must start from there.
        enough = (
            own.n_matched * WIDTH == len(text)
            and own.n_matched - own.n_tokens <= NEAR * pool.index.recurrent
        )
        resting = self.closed or time.monotonic() < self._rest_until
        hashes = None if enough or resting else self._hasher.hashes(key, text)
        if hashes is None or any(
            hashes.model in models and namespace in (None, hashes.namespace)
            for models, namespace in list(writer.clearing)
        ):
            return own, None, []
        held = own.n_matched - own.n_matched % BLOCK_TOKENS
        starts = {kind: 0 if r.bounded else held for kind, r in enumerate(pool.index.retentions)}
        starts |= {STATE: own.n_tokens} if pool.index.recurrent else {}
        hashes.parent(hashes.n_spans - 1)  # Hashing is not the disk's time.
        future = self._searcher.submit(self._search, hashes, starts)
        try:
            return own, hashes, future.result(SEARCH_SECONDS)
        except TimeoutError:
            future.cancel()
            self._rest()
        except Exception as error:
            writer.complain(f"Cannot search {self._folder.root}: {error}.")
            if is_damage(error) or isinstance(error, TypeError | ValueError):
                writer.do(partial(writer.mend, error, self._folder.connection))
        return own, None, []

    def _rest(self) -> None:
        self._rest_until = time.monotonic() + REST_SECONDS
        self._writer.complain(
            f"{self._folder.root} is too slow, so it is not read for {REST_SECONDS:.0f} seconds."
        )

    def _found(self, key: Key, text: bytes, entries: list[Entry]) -> Found | None:
        """It needs no lock, since it is only a forecast."""
        return (
            Survey(self._pool.index.stored(key, text), Files(entries)).found() if entries else None
        )

    def find(self, tokens: "array[int]", namespace: Hashable) -> Found | None:
        key, text = (self._pool.weights, namespace), tokens[:-1].tobytes()
        return self._found(key, text, self._entries(key, text)[2])

    def start(self, tokens: "array[int]", reserve: int, namespace: Hashable) -> Prefetch:
        """On other threads. Prompts with nothing to wait for do not queue behind the others."""
        prefetch = Prefetch((self._pool.weights, namespace), tokens, reserve)
        self._waiting[prefetch.key, tokens.tobytes()] = prefetch
        if self.closed:
            prefetch.set_result(0)
        else:
            self._scout.submit(self._resolve, prefetch, False)
        return prefetch

    def take(self, tokens: "array[int]", reserve: int, namespace: Hashable, read: bool) -> Prefetch:
        """For open(), which closes it. With `read`, the work is done now."""
        new = Prefetch((self._pool.weights, namespace), tokens, reserve)
        earlier = self._waiting.pop((new.key, tokens.tobytes()), None)
        if earlier is not None and earlier.done() and not earlier.cancelled():
            new, earlier.reserve = earlier, reserve
        if read:
            self._run(new, may_wait=True)
        return new

    def _resolve(self, prefetch: Prefetch, may_wait: bool) -> None:
        try:
            if (n_added := 0 if prefetch.cancelled() else self._run(prefetch, may_wait)) is None:
                self._restorer.submit(self._resolve, prefetch, True)
            elif prefetch.set_running_or_notify_cancel():
                prefetch.set_result(n_added)
            else:
                prefetch.close()
        except Exception as error:
            if not prefetch.cancelled() and prefetch.set_running_or_notify_cancel():
                prefetch.set_exception(error)

    def _run(self, prefetch: Prefetch, may_wait: bool) -> int | None:
        """Returns the tokens added, or None if that takes a wait which is not allowed."""
        pool, key, text = self._pool, prefetch.key, prefetch.tokens[:-1].tobytes()
        own, _, entries = self._entries(key, text)
        found = self._found(key, text, entries)
        if found and found.differs and found.n_matched > own.n_matched:
            prefetch.branch = found.n_matched
        reads = found is not None and found.n_tokens > own.n_tokens
        with pool.lock, pool.changing():
            hurried = self._clear_the_way(prefetch) if self._writer.backlog.released else []
        if not may_wait and (reads or hurried):
            return None
        self._writer.wait_for(hurried)
        if not reads:
            return 0
        prefetch.n_in_memory = min(prefetch.n_in_memory, own.n_tokens)
        try:
            with pool.arenas.errors.watching():
                return max(self._restore(prefetch, text) - own.n_tokens, 0)
        except BaseException:
            prefetch.close()  # A traceback would keep it alive, and its pages with it.
            raise

    def _clear_the_way(self, prefetch: Prefetch) -> list[Released]:
        pool, tokens = self._pool, prefetch.tokens
        hit = pool.index.find(prefetch.key, tokens[:-1].tobytes())
        last_turn = conversations.last_turn(pool.index, hit, tokens.tobytes())
        n_pages = pool.empty_row().pages_to_reach(hit.n_tokens, len(tokens))
        doomed = pool.blocks.first_out(n_pages, {block for own in hit.blocks for block in own})
        return self._writer.hurry(doomed, last_turn)

    def _restore(self, prefetch: Prefetch, text: bytes) -> int:
        """After a file or a row that cannot be used, a shorter hit may still be there."""
        pool, writer, key, unusable = self._pool, self._writer, prefetch.key, set[str]()
        stop = len(prefetch.tokens) + prefetch.reserve
        for _ in range(_ATTEMPTS):
            prefetch.close()
            attempt = prefetch.restoration = Restoration(pool, key)  # First, to notice a clear().
            _, hashes, entries = self._entries(key, text)
            files = Files(entry for entry in entries if entry.name not in unusable)
            planned = hashes is not None and pool.change(partial(attempt.plan, hashes, files, stop))
            if not (planned and attempt.make_room()):
                break
            writer.do(partial(writer.renew, [entry.name for entry in attempt.unread]))
            try:
                bad = attempt.fill(
                    self._folder, self._readers, lambda: self.closed or prefetch.cancelled()
                )
            except TimeoutError:
                bad = None
                self._rest()
            if (sound := attempt.publish()) is not None:
                log.warning("%s has an infinity or a NaN after token %d.", self._folder.root, sound)
                text = text[: sound * WIDTH]
            elif bad is not None:  # Damage seldom comes alone.
                writer.do(partial(writer.folder.drop_damaged, [e.name for e in attempt.unread]))
                unusable.add(bad.name)
            elif attempt.unread:
                break
            else:
                return attempt.offset
        prefetch.close()
        with pool.lock, pool.changing():
            return pool.index.find(key, text).n_tokens

    def close(self, patience: float) -> None:
        self.closed = True
        self._scout.close(patience)
        self._restorer.close(patience)
        self._searcher.submit(self._folder.close)
        self._searcher.close()
        self._readers.close()
