"""What released sequences have yet to write, and when. Callers hold the pool's lock.

A prompt's whole spans of global rows never change, so they are due at once, and so is the state
where conversations part. The rest is soon outdated: the next turn moves the window and the
checkpoint on, and may rewrite the reply. That waits until the conversation has been idle, or is
about to be evicted, or the pool is flushed.

Nothing here holds a block. Rows are found through the prefix index at the moment they are copied.
"""

import time
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from ..spec import recurrence
from ..spec.retention import BLOCK_TOKENS, n_blocks
from ..storage.block_pool import BlockPool
from ..storage.blocks import NONE
from ..storage.priority import Priority
from ..storage.rows import ArraySpecs, Landmarks
from ..storage.tree import WIDTH, Key, Node, checkpoints_on, tail
from . import copies
from .copies import Copy
from .file_format import SPAN, STATE, BlockHashes
from .index import Role

IDLE_SECONDS = 30.0
FILE_BYTES = 2**25
"""The most rows in one file, unless a single block has more."""
RESCUE_BYTES = 2 * FILE_BYTES
"""The most rows that wait outside the pool after their eviction. One checkpoint may wait too."""
_MOST_JOBS = 1024


@dataclass(eq=False, slots=True)
class Task:
    """One file: the rows from `first` up to `stop`, or the checkpoint where both are equal."""

    kind: int
    first: int
    stop: int
    n_bytes: int
    use: Role
    urgent: bool
    arrays: ArraySpecs = ()
    copy: Copy | None = None


@dataclass(eq=False)
class Released:
    """One released sequence."""

    key: Key
    hashes: BlockHashes
    line: list[Node]
    prompt_end: int
    branches: tuple[int, ...]
    """Where other conversations part from this one."""
    replies: list[int]
    """Where a later prompt may put another reply."""
    idle_at: float
    tasks: dict[Task, None] = field(default_factory=dict)
    task_of: dict[int, Task] = field(default_factory=dict)
    """By block, as it was at the release."""
    sequel: Landmarks | None = None
    """Those of the sequence that was opened to go on from this one."""
    due: bool = False
    hurried: bool = False
    used: float | None = None
    """Its time in the index, once the writer has seen it."""
    kept: set[str] = field(default_factory=set)
    """The files that it was found to need."""
    whole: bool = True

    def leads_to(self, key: Key, text: bytes, prompt_end: int) -> bool:
        """Whether these tokens are a later turn. A template may have rewritten the reply."""
        if key != self.key:
            return False
        prompt = (self.prompt_end - recurrence.PROMPT_MARGIN) * WIDTH
        later = prompt_end > self.prompt_end and prompt > 0
        return text.startswith(self.hashes.text[:prompt] if later else self.hashes.text)


class Backlog:
    def __init__(self, pool: BlockPool) -> None:
        self._pool, self._layout = pool, pool.arenas.layout
        self.jobs: list[Released] = []

    def add(self, key: Key, hashes: BlockHashes, landmarks: Landmarks) -> None:
        """A sequence that has just entered the prefix index. It replaces its earlier turns."""
        line, end = self._pool.index.line(key, hashes.text)
        if end < hashes.n_tokens:
            return
        prompt_end = min(landmarks.prompt_end, end) or end
        turn = [landmarks.turn] if self._pool.index.rewrites and 0 < landmarks.turn < end else []
        idle_at = time.monotonic() + IDLE_SECONDS
        job = Released(
            key, hashes, line, prompt_end, landmarks.common, [prompt_end, *turn], idle_at
        )
        earlier = [old for old in self.jobs if old.leads_to(key, hashes.text, prompt_end)]
        if earlier:  # Where a turn leaves the one before, no other conversation does.
            known = {end, *(offset for old in earlier for offset in old.branches)}
            job.branches = tuple(offset for offset in job.branches if offset in known)
            job.hurried = any(old.hurried for old in earlier)
        for task, blocks in (*self._rows(job), *self._checkpoints(job)):
            job.tasks[task] = None
            job.task_of |= dict.fromkeys(blocks, task)
        # What was rescued is no longer in the pool, where this job would look for it.
        replaced = [j for j in earlier if not any(task.copy for task in j.tasks)]
        self.jobs = [*(j for j in self.jobs if j not in replaced), job][-_MOST_JOBS:]

    def _rows(self, job: Released) -> Iterator[tuple[Task, list[int]]]:
        end = job.hashes.n_tokens
        settled = max([job.prompt_end // SPAN * SPAN, *job.branches])
        for kind, spec in enumerate(self._layout.kinds):
            retention, size = spec.retention, copies.token_bytes(self._layout, kind)
            uses: dict[int, Role] = {}
            anchors = [end, *job.replies, *job.branches] if retention.bounded else [end]
            for offset in anchors:
                kept = retention.blocks_to_continue(offset)[0]
                recent = range(retention.oldest_held(offset) // BLOCK_TOKENS, n_blocks(offset))
                branch = retention.bounded and offset in job.branches
                uses |= dict.fromkeys([*kept, *recent], Role.BRANCH if branch else Role.NEEDED)
            numbers = [n for n in sorted(uses) if job.line[n + 1].blocks[kind] != NONE]
            per_file = SPAN // BLOCK_TOKENS
            while per_file > 1 and per_file * BLOCK_TOKENS * size > FILE_BYTES:
                per_file //= 2
            files = [(n // per_file, n - i, uses[n]) for i, n in enumerate(numbers)]
            for (_, _, use), group in groupby(zip(files, numbers, strict=True), lambda x: x[0]):
                run = [number for _, number in group]
                first, stop = run[0] * BLOCK_TOKENS, min((run[-1] + 1) * BLOCK_TOKENS, end)
                urgent = use == Role.BRANCH if retention.bounded else first < settled
                task = Task(kind, first, stop, (stop - first) * size, use, urgent)
                yield task, [job.line[number + 1].blocks[kind] for number in run]

    def _checkpoints(self, job: Released) -> Iterator[tuple[Task, list[int]]]:
        if not self._pool.index.recurrent:
            return
        end, chosen = job.hashes.n_tokens, {}
        found = [c for _, c in checkpoints_on(job.line, job.hashes.text, end)]
        for offset, reach, use in (
            (end, end, Role.NEEDED),
            *((n - recurrence.PROMPT_MARGIN, recurrence.NEAR, Role.NEEDED) for n in job.replies),
            *((offset, recurrence.NEAR, Role.BRANCH) for offset in job.branches),
        ):
            if near := [c for c in found if offset - reach <= c.offset <= offset]:
                chosen[near[0].offset] = near[0], use
        for at, (checkpoint, use) in chosen.items():
            size, specs = copies.state_bytes(checkpoint.arrays), checkpoint.arrays
            yield Task(STATE, at, at, size, use, use == Role.BRANCH, specs), [checkpoint.block]

    def opened(self, key: Key, text: bytes, landmarks: Landmarks) -> None:
        for job in self.jobs:
            if job.leads_to(key, text, landmarks.prompt_end):
                job.sequel = landmarks

    def hurry(self, n_pages: int, key: Key | None = None, text: bytes = b"") -> list[Released]:
        """Those jobs that would lose something if this prompt took so many pages."""
        blocks = self._pool.blocks
        first = blocks.queues.first_needed(n_pages - blocks.room_below(Priority.NEEDED))
        every = n_pages > blocks.room_below(Priority.COMMON)
        jobs = [
            job
            for job in self.jobs
            if (every or any(self._needs(job, block) for block in first & job.task_of.keys()))
            and not (self.goes_on(job) or (key and job.leads_to(key, text, len(text) // WIDTH)))
        ]
        for job in jobs:
            job.hurried = True
        return jobs

    def can_rescue(self, tasks: Iterable[Task]) -> bool:
        """Whether there is room for copies of these, beside those that there are."""
        waiting = {*tasks, *(task for job in self.jobs for task in job.tasks if task.copy)}
        state = max((task.n_bytes for task in waiting if task.kind == STATE), default=0)
        return sum(task.n_bytes for task in waiting) - state <= RESCUE_BYTES

    def _needs(self, job: Released, block: int) -> Task | None:
        task = job.task_of.get(block)
        if task in job.tasks and self._pool.blocks.priority[block] >= Priority.NEEDED:
            return task
        return None

    def goes_on(self, job: Released) -> bool:
        rows = (row for key, rows in self._pool.stores.items() if key() for row in rows)
        return job.sequel is not None and any(row.landmarks == job.sequel for row in rows)

    def next_task(self) -> tuple[Released, Task] | None:
        """Copies first, since they take memory. Then what is hurried, then what is due."""
        now, choices = time.monotonic(), []
        for job in self.jobs:
            if not job.due and now >= job.idle_at:
                job.due, job.idle_at = not self.goes_on(job), now + IDLE_SECONDS
            if job.used is None:
                continue
            if task := next((t for t in job.tasks if t.copy), None):
                return job, task
            if task := next((t for t in job.tasks if t.urgent or job.due or job.hurried), None):
                choices.append((job, task))
        return max(choices, key=lambda choice: choice[0].hurried, default=None)

    def finish(self, job: Released) -> None:
        self.jobs = [other for other in self.jobs if other is not job]

    def forget(self, namespaces: list[Hashable] | None) -> None:
        self.jobs = [j for j in self.jobs if namespaces is not None and j.key[1] not in namespaces]

    def _blocks(self, job: Released, task: Task, first: int) -> list[int] | None:
        line, holds = job.line, self._pool.index.holds
        if task.kind == STATE:
            nodes = line[task.stop // BLOCK_TOKENS :][:1]
            found = nodes and nodes[0].checkpoints.get(tail(job.hashes.text, task.stop))
            blocks = [found.block] if found and found.arrays == task.arrays else [NONE]
        else:
            nodes = line[1 + first // BLOCK_TOKENS : 1 + n_blocks(task.stop)]
            blocks = [node.blocks[task.kind] for node in nodes]
            if len(nodes) < n_blocks(task.stop - first):
                return None
        return blocks if nodes and all(map(holds, nodes, blocks)) else None

    def copy(self, job: Released, task: Task, first: int) -> Copy | None:
        """From `first` on. None if the pool no longer has it all."""
        if (blocks := self._blocks(job, task, first)) is None:
            # A longer sequence may have replaced the last node.
            line, matched = self._pool.index.line(job.key, job.hashes.text)
            whole = matched == job.hashes.n_tokens
            job.line = line if whole else line[: 1 + matched // BLOCK_TOKENS]
            if (blocks := self._blocks(job, task, first)) is None:
                return None
        arenas, copy = self._pool.arenas, None
        try:
            if task.kind == STATE:
                copy = copies.state_out(arenas, blocks[0], task.arrays)
            else:
                copy = copies.rows_out(arenas, task.kind, blocks, task.stop - first)
        finally:  # No other thread could evaluate these launches.
            arenas.submit([allocation.ticket for allocation, _ in copy.parts] if copy else ())
        return copy

    def rescue(self, block: int) -> bool:
        """Copy out what is about to be evicted, if it fits. Returns whether any job needed it."""
        needed = False
        for job in self.jobs:
            if (task := self._needs(job, block)) and not task.copy and not self.goes_on(job):
                needed = job.hurried = True
                if self.can_rescue([task]):
                    task.copy = self.copy(job, task, task.first)
        return needed
