"""The thread that writes a pool's backlog, and does all else that changes the folder."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

import mlx.core as mx

from ..spec.retention import BLOCK_TOKENS, n_blocks
from ..storage.block_pool import BlockPool
from ..storage.blocks import NONE
from . import copies, file_format
from .backlog import Backlog, Released, Task
from .file_format import SPAN, STATE
from .folder import Folder, log
from .index import Index, Role, is_damage
from .search import Held, Survey

Chore = Callable[[], object]
_PAUSE = 40
"""While caches are live, the thread rests so many times as long as it held Python or the pool."""
_LONGEST_REST = 5.0
_WORTHWHILE = 3
"""What waits for idleness is written anyway once that makes so many times its size reusable."""
_REPEAT_AFTER = 300.0


class Writer:
    def __init__(self, pool: BlockPool, folder: Folder) -> None:
        self._pool, self.folder, self.backlog = pool, folder, Backlog(pool)
        self.written_bytes = self.folder_bytes = self.n_lost = 0
        self.last_progress = time.monotonic()
        self.clearing: list[tuple[list[str], str | None]] = []
        """The models and the namespace of each clear() that has not reached the disk."""
        self._chores: SimpleQueue[Chore | None] = SimpleQueue()
        self._flushes: list[threading.Event] = []
        self.stopped, self._ending, self._rest_until = False, False, 0.0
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
            for job in self.backlog.jobs:
                job.hurried = True
        self._flushes.append(done)
        self._ending |= end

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
            if self._flushes and not any(job.hurried for job in self.backlog.jobs):
                if self.clearing:
                    self._safely(self.clear)
                if self._ending:
                    break
                while self._flushes:
                    self._flushes.pop().set()
        self.stopped = True
        self.backlog.forget(None)
        self._chores = SimpleQueue()  # What is left there refers to the pool's memory.
        self.folder.close()
        self.on_end()
        mx.clear_streams()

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
            models, namespace = self.clearing[0]
            for model in models:
                self.folder.remove(self.folder.index().names(model, namespace))
            del self.clearing[0]

    def renew(self, names: list[str]) -> None:
        index = self.folder.index()
        with index.changing():
            index.renew([(name, Role.NEEDED) for name in names], index.now())

    def _step(self) -> float | None:
        """Do one thing. Returns how long there is nothing more to do."""
        with self._pool.lock:
            jobs, now = self.backlog.jobs, time.monotonic()
            job = next((job for job in jobs if job.used is None or not job.tasks), None)
            chosen = None if job else self.backlog.next_task()
        if job is not None:
            self._attempt(job, lambda: self._sift(job) if job.used is None else self._finish(job))
        elif chosen is None:
            return min((max(job.idle_at - now, 0.01) for job in jobs), default=None)
        elif now < self._rest_until and self._pool.stores and not chosen[0].hurried:
            return min(self._rest_until - now, 0.25)
        else:
            self._attempt(chosen[0], lambda: self._write(*chosen))
        return 0

    def _attempt(self, job: Released, action: Chore) -> None:
        # What follows a clear() must not be written before it, nor count on what it deletes.
        if not (self._safely(self.clear) if self.clearing else True) or not self._safely(action):
            self._give_up(job)

    def _give_up(self, job: Released) -> None:
        self.n_lost += 1
        with self._pool.lock:
            self.backlog.finish(job)

    def _survey(self, job: Released, index: Index) -> Survey:
        survey = Survey(job.hashes, self._pool.index.retentions, self._pool.index.recurrent)
        survey.index = index
        return survey

    def _lacking(self, survey: Survey, task: Task, found: dict[str, Role]) -> int | None:
        """The offset from which the disk lacks a task's data. Adds the files that have the rest."""
        if task.kind == STATE:
            if (entry := survey.checkpoint(task.stop, task.stop - 1)[1]) is None:
                return task.first
            found[entry.name] = task.use
            return None
        for number in range(task.first // BLOCK_TOKENS, n_blocks(task.stop)):
            reach, entry = survey.best(task.kind, number)
            if entry is None or reach < min(task.stop, (number + 1) * BLOCK_TOKENS):
                return number * BLOCK_TOKENS
            found[entry.name] = max(task.use, found.get(entry.name, task.use))
        return None

    def _sift(self, job: Released) -> None:
        """Renew the files that a new job needs, and leave it only the tasks that have none."""
        index, found = self.folder.index(), dict[str, Role]()
        with index.reading():
            survey = self._survey(job, index)
            left = [t for t in list(job.tasks) if self._lacking(survey, t, found) is not None]
            worthwhile = self._state_is_worthwhile(job, survey, left)
        if gone := [name for name in found if not os.path.exists(self.folder.file(name))]:
            self.folder.remove(gone)
            return  # It is sifted again.
        with index.changing():
            used = index.now()
            index.renew(found.items(), used)
        with self._pool.lock:
            job.tasks, job.used, job.due = dict.fromkeys(left), used, job.due or worthwhile
        job.kept.update(found)

    def _is_state(self, kind: int) -> bool:
        return kind == STATE or self._pool.index.retentions[kind].bounded

    def _state_is_worthwhile(self, job: Released, survey: Survey, tasks: list[Task]) -> bool:
        """So that a conversation which is never idle, and then killed, does not lose everything."""
        layout, n_tokens = self._pool.arenas.layout, job.hashes.n_tokens
        kinds = range(len(layout.kinds))
        size = sum(task.n_bytes for task in tasks if self._is_state(task.kind))
        per_token = sum(copies.token_bytes(layout, k) for k in kinds if not self._is_state(k))
        if not (size and per_token):
            return False
        size += (n_tokens - job.prompt_end) * per_token  # The next prompt may drop the reply.
        only_global = [NONE if self._is_state(kind) else 0 for kind in kinds]
        reached = survey.longest(Held(n_tokens, [only_global] * n_blocks(n_tokens))).n_tokens
        return (n_tokens - reached) * per_token >= _WORTHWHILE * size

    def _write(self, job: Released, task: Task) -> None:
        assert job.used is not None
        index, found, began = self.folder.index(), dict[str, Role](), time.thread_time()
        with index.reading():
            first = self._lacking(self._survey(job, index), task, found)
        if found.keys() - job.kept:  # Another job wrote them meanwhile.
            with index.changing():
                index.renew(found.items(), job.used)
            job.kept.update(found)
        if first is not None:
            with self._pool.lock, self._pool.changing():
                first, locked = task.first if task.copy else first, time.monotonic()
                copy = task.copy or self.backlog.copy(job, task, first)
            held = time.monotonic() - locked
            if copy is None:
                job.whole = False
            else:
                parts = copy.views(copy.finished(self._pool.arenas.target))
                busy = max(time.thread_time() - began, held)
                label = job.hashes.label(
                    task.kind, first, task.stop, copies.specs_to_json(task.arrays)
                )
                size = self.folder.put(file_format.head_of(label, parts), parts, task.use, job.used)
                if size is None:
                    self.complain(
                        f"Part of a sequence does not fit in {self.folder.root}. Raise "
                        "`disk_bytes`, or free some space on that disk."
                    )
                    return self._give_up(job)
                self.written_bytes += size
                self._rest_until = time.monotonic() + min(_PAUSE * busy, _LONGEST_REST)
        with self._pool.lock:
            job.tasks.pop(task, None)

    def _finish(self, job: Released) -> None:
        """Mark the windows and checkpoints of a conversation's earlier turns as spare."""
        kinds = [k for k in range(len(self._pool.index.retentions)) if self._is_state(k)]
        kinds += [STATE] * self._pool.index.recurrent
        if kinds and job.whole:
            index, needed = self.folder.index(), dict[str, Role]()
            with index.reading():
                survey = self._survey(job, index)
                for task in set(job.task_of.values()):
                    if self._is_state(task.kind):
                        self._lacking(survey, task, needed)
                spans = range(-(-job.hashes.n_tokens // SPAN))
                entries = [e for k in kinds for span in spans for e in survey.entries(k, span)]
            with index.changing():
                index.demote(e.name for e in entries if e.shared == e.stop and e.name not in needed)
        with self._pool.lock:
            self.backlog.finish(job)
