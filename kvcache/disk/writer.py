"""The thread that writes a pool's backlog, and does all else that changes the folder."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue

import mlx.core as mx

from ..spec.recurrence import NEAR
from ..spec.retention import BLOCK_TOKENS
from ..storage.block_pool import BlockPool
from ..storage.hits import Stored
from ..storage.rows import Ending
from ..storage.tree import WIDTH
from . import copies, file_format
from .backlog import Backlog, Released, Write
from .file_format import STATE, Hasher
from .folder import Folder, log
from .index import Index, Role, is_damage
from .search import Files, Survey

Chore = Callable[[], object]
SOON_SECONDS, _MUCH_TOKENS = 3.0, 1024
"""How long a sequence stays idle before it is written, if a kill would lose so many tokens."""
_WORTHWHILE = 3
"""What waits for idleness is written anyway once that makes so many times its size reusable."""
_PAUSE = 40
"""While caches decode, the thread rests so many times as long as it held Python or the pool."""
_LONGEST_REST, _LOOK_SECONDS = 5.0, 0.25
WAY_SECONDS = 0.5
"""How long an eviction may wait for the disk, and longer only while that is written quickly."""
_QUICK_WRITING, _MOST_WAY_SECONDS, _HASTY_SECONDS = 100e6, 10.0, 30.0
_REPEAT_AFTER = 300.0


class Writer:
    def __init__(self, pool: BlockPool, folder: Folder, hasher: Hasher) -> None:
        self._pool, self.folder, self._hasher, self.backlog = pool, folder, hasher, Backlog(pool)
        self.written_bytes = self.folder_bytes = 0
        self.last_progress = time.monotonic()
        self.clearing: list[tuple[list[str], str | None]] = []
        """The models and the namespace of each clear() that has not reached the disk."""
        self._chores: SimpleQueue[Chore | None] = SimpleQueue()
        self._flushes: list[threading.Event] = []
        self._spare: Iterator[int] | None = None
        """Once the pool is being closed: the blocks that only memory has."""
        self._closed_at: float | None = None
        self.stopped, self._rest_until, self._hasty_until = False, 0.0, 0.0
        self._steps, self._stepped_at = pool.n_steps, -math.inf
        self._said: dict[str, float] = {}
        folder.on_progress = self._note_progress
        self.thread = threading.Thread(target=self._run, name="kvcache writer", daemon=True)
        self.on_end: Chore = lambda: None
        self.do(self._set_up)

    def do(self, chore: Chore | None = None) -> None:
        """Have the thread do this, and look at the backlog. Safe even in a finalizer."""
        self._chores.put(None if self.stopped else chore)

    def flush(self, done: threading.Event, end: bool) -> None:
        """A chore."""
        with self._pool.lock:
            for released in self.backlog.released:
                released.hurried = True
            if end and self._spare is None:
                self._spare = reversed(self._pool.index.unsaved())
        self._flushes.append(done)

    def hurry(self, blocks: set[int], going_on: Ending | None = None) -> list[Released]:
        """Backlog.hurry(), with the pool's lock held."""
        if hurried := self.backlog.hurry(blocks, going_on):
            self.do()
        return hurried

    def rescue(self, block: int) -> None:
        n_lost = self.backlog.n_lost
        if self.backlog.rescue(block):
            self.do()
        if self.backlog.n_lost > n_lost:
            self.complain(
                f"Prompts were evicted before {self.folder.root} took them. Raise `max_bytes`."
            )

    def wait_for(self, hurried: list[Released]) -> None:
        """Until what these sequences still owe could be rescued, if that is quick."""
        backlog, began, written = self.backlog, time.monotonic(), self.written_bytes
        while hurried and began >= self._hasty_until:
            with self._pool.lock:
                left = set(hurried).intersection(backlog.released)
                enough = backlog.can_rescue(write for released in left for write in released.owed)
            if enough:
                return
            earned = (self.written_bytes - written) / _QUICK_WRITING
            if time.monotonic() - began > min(WAY_SECONDS + earned, _MOST_WAY_SECONDS):
                self._hasty_until = time.monotonic() + _HASTY_SECONDS
            time.sleep(0.005)

    def complain(self, text: str) -> None:
        if (now := time.monotonic()) >= self._said.get(text, now):
            self._said = {t: at for t, at in self._said.items() if at > now}
            self._said[text] = now + _REPEAT_AFTER
            log.warning("%s", text)

    def _note_progress(self) -> None:
        self.last_progress = time.monotonic()

    def _run(self) -> None:
        wait: float | None = 0
        while not self.stopped:
            with suppress(Empty):
                chore = self._chores.get(timeout=wait)
                if chore is not None:
                    self._safely(chore)
                wait = 0
                continue
            wait = self._step()
            if self._flushes and not any(released.hurried for released in self.backlog.released):
                if self.clearing:
                    self._safely(self.clear)
                if self._spare is None:
                    while self._flushes:
                        self._flushes.pop().set()
                elif not self._add_spare(self._spare):
                    break
                wait = 0
        self.stopped = True
        self.backlog.drop(self.backlog.released)
        self._chores = SimpleQueue()  # What is left there refers to the pool's memory.
        self.folder.close()
        self.on_end()
        mx.clear_streams()

    def _add_spare(self, blocks: Iterator[int]) -> bool:
        """Put the next sequence that only memory has in the backlog, if there is one."""
        pool, index = self._pool, self._pool.index
        with pool.lock, pool.changing():
            found = (index.sequence_to(block) for block in blocks if block not in index.saved)
            hashed = ((key, self._hasher.hashes(key, text)) for key, text in filter(None, found))
            key, hashes = next((pair for pair in hashed if pair[1]), (None, None))
            if key and hashes:
                self.backlog.add_spare(hashes, index.stored(key, hashes.text))
        return key is not None

    def _safely(self, action: Chore, retry: bool = True) -> bool:
        try:
            action()
            if (index := self.folder.existing_index()) is not None and not index.blank:
                self.folder_bytes = index.size()
            self._note_progress()
            return True
        except Exception as error:  # Whatever it is, it may cost reuse and nothing else.
            if retry and is_damage(error):
                mended = self._safely(partial(self.mend, error), retry=False)
                return mended and self._safely(action, retry=False)
            reason = getattr(error, "strerror", None) or str(error) or repr(error)
            self.complain(f"Cannot write to {self.folder.root}: {reason}.")
            return False

    def mend(self, error: BaseException, damaged: Index | None = None) -> None:
        if damaged is not None and damaged.replaced:
            return
        self.complain(f"The index in {self.folder.path} is damaged ({error}). Building it again.")
        self.folder.existing_index()
        self.folder.discard_index()
        self.folder.index()

    def _set_up(self) -> None:
        os.makedirs(os.path.dirname(self.folder.root), exist_ok=True)
        self.folder.index()

    def clear(self) -> None:
        while self.clearing:
            self.folder.delete(*self.clearing[0])
            del self.clearing[0]

    def renew(self, names: list[str]) -> None:
        index = self.folder.index()
        with index.changing():
            index.renew([(name, Role.NEEDED) for name in names], index.now())

    def _step(self) -> float | None:
        """Do one thing. Returns how long there is nothing more to do."""
        with self._pool.lock:
            work, now = self.backlog.next_work(), time.monotonic()
        if work is None:
            return _LOOK_SECONDS if self.backlog.released else None
        released, write = work
        if self._steps != self._pool.n_steps:
            self._steps, self._stepped_at = self._pool.n_steps, now
        rest = min(self._rest_until, self._stepped_at + _LOOK_SECONDS) - now
        if write and rest > 0 and not released.hurried:
            return rest
        action = partial(self._write, released, write) if write else partial(self._sift, released)
        # What follows a clear() must not be written before it, nor count on what it deletes.
        if not (self._safely(self.clear) if self.clearing else True) or not self._safely(action):
            self._give_up(released)
        return 0

    def _give_up(self, released: Released) -> None:
        if released.spare:
            self._spare = iter(())
        with self._pool.lock:
            self.backlog.drop([released], lost=not released.spare)

    def _lacking(self, files: Files, write: Write, found: dict[str, Role]) -> int | None:
        """The first of a write's blocks that a search would not give. Adds the others' files.

        A file that is older than a block's own has its tokens from another computation.
        """
        for place, (_, tag) in enumerate(write.blocks):
            number, block = write.first // BLOCK_TOKENS + place, self._pool.blocks.tagged(tag)
            reach, entry = files.best(write.kind, number)
            if write.checkpoint:
                reach, entry = write.stop, files.checkpoints.get(write.stop)
            stale = entry is None or entry.serial < self._pool.index.saved.get(block, math.inf)
            if entry is None or stale or reach < min(write.stop, (number + 1) * BLOCK_TOKENS):
                return place
            found[entry.name] = max(write.role, found.get(entry.name, write.role))
        return None

    def _sift(self, released: Released) -> None:
        """Compare a sequence with the disk, before its first write and after its last."""
        index, found, stored = self.folder.index(), dict[str, Role](), released.stored
        kinds = [*range(len(stored.retentions)), *[STATE] * stored.recurrent]
        files = Files(e for kind in kinds for e in index.entries(released.hashes, kind))
        left = [w for w in released.planned if self._lacking(files, w, found) is not None]
        if gone := [name for name in found if not os.path.exists(self.folder.file(name))]:
            self.folder.remove(gone)
            return  # It is sifted again.
        with index.changing():
            used = index.now()
            index.renew(() if released.spare else found.items(), used)
        if released.used is None and left:
            self._set_delay(released, files, left)
            self._closed_at = self._closed_at or (used if released.spare else None)
            with self._pool.lock:
                self.backlog.keep_only(released, left)
                released.used = self._closed_at if released.spare else used
            return
        if not left and released.landmarks.prompt_end:
            self._retire(released, files, found)
        self._pool.change(partial(self._finish, released))

    def _finish(self, released: Released) -> None:
        if released in self.backlog.released and released.landmarks.prompt_end > 1:
            self.backlog.add_prompt(released)
        self.backlog.drop([released])

    def _retire(self, released: Released, files: Files, needed: dict[str, Role]) -> None:
        """Deal with the windows and checkpoints along a sequence that it does not need."""
        index, stored = self.folder.index(), released.stored
        others = [e for e in files.entries if e.shared == e.stop and e.name not in needed]
        with index.changing():
            index.demote(e.name for e in others if _is_state(stored, e.kind))
        # A repeat must go on from the prompt's own checkpoint, not from another's just after it.
        last = released.landmarks.n_exact(stored.n_matched)
        own = [write.stop for write in released.planned if write.checkpoint and write.stop <= last]
        floor = max([last - NEAR, *own])
        self.folder.remove([e.name for e in others if e.kind == STATE and floor < e.stop <= last])

    def _set_delay(self, released: Released, files: Files, left: list[Write]) -> None:
        """So that a kill loses little, even of a conversation that is never idle."""
        stored, layout = released.stored, self._pool.arenas.layout
        nothing = Stored(stored.retentions, stored.recurrent, stored.text, stored.line[:1], 0)
        end, n_prompt = stored.n_matched, released.landmarks.prompt_end or stored.n_matched
        reached = Survey(nothing, files).longest(end)[0]
        if end - min(reached, n_prompt) >= _MUCH_TOKENS:
            released.delay = min(released.delay, SOON_SECONDS)
        kinds = [kind for kind in range(len(layout.kinds)) if not _is_state(stored, kind)]
        per_token = sum(copies.token_bytes(layout, kind) for kind in kinds)
        size = sum(self.backlog.n_bytes(write) for write in left if write.kind not in kinds)
        reply = max(end - n_prompt, 0) * per_token  # The next prompt may drop it.
        if size and (end - reached) * per_token >= _WORTHWHILE * (size + reply):
            for write in left:
                write.urgent = True

    def _write(self, released: Released, write: Write) -> None:
        pool, index, began = self._pool, self.folder.index(), time.thread_time()
        assert released.used is not None
        # Another sequence may have written some of it meanwhile.
        files = Files(index.entries(released.hashes, write.kind, write.stop - 1, write.stop))
        if (place := self._lacking(files, write, {})) is not None:
            with pool.lock, pool.changing():
                locked, place = time.monotonic(), 0 if write.copy else place
                first = write.first + place * BLOCK_TOKENS
                rest = replace(write, first=first, blocks=write.blocks[place:])
                copy = write.copy or self.backlog.copy(released, rest)
            held = time.monotonic() - locked
            parts = copy.finished(pool.arenas) if copy else []
            busy = max(time.thread_time() - began, held)
            trusted = released.device_errors == pool.arenas.errors.count
            if not trusted or (parts and not self._put(released, rest, parts)):
                return self._give_up(released)
            self._rest_until = time.monotonic() + min(_PAUSE * busy, _LONGEST_REST)
        with pool.lock:
            self.backlog.keep_only(released, (w for w in released.owed if w is not write))

    def _put(self, released: Released, write: Write, parts: list[memoryview]) -> bool:
        assert released.used is not None
        specs = copies.specs_to_json(write.checkpoint.arrays if write.checkpoint else ())
        head = file_format.head_of(
            released.hashes.label(write.kind, write.first, write.stop, specs), parts
        )
        if (put := self.folder.put(head, parts, write.role, released.used)) is None:
            what = "What serves only an edit" if released.spare else "Part of a sequence"
            self.complain(
                f"{what} does not fit in {self.folder.root}. Raise `disk_bytes`, or free some "
                "space on that disk."
            )
            return False
        (size, serial), index = put, self._pool.index
        self.written_bytes += size
        with self._pool.lock:
            # A file that ends within a block's tokens leaves the others to be written.
            starts = count(write.first, BLOCK_TOKENS)
            held = [
                self._pool.blocks.tagged(tag)
                for (node, tag), start in zip(write.blocks, starts, strict=False)
                if index.holds(node, tag)
                and (write.checkpoint or start + len(node.tokens) // WIDTH <= write.stop)
            ]
            index.saved |= {block: min(index.saved.get(block, serial), serial) for block in held}
        return True


def _is_state(stored: Stored, kind: int) -> bool:
    return kind == STATE or stored.retentions[kind].bounded
