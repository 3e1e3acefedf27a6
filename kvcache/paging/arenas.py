"""What the caches of one pool share: the arenas, the blocks, and the lock around both."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx

from .. import targets
from ..arguments import show_bytes
from ..device import require_memory
from ..errors import CacheOverflowError, StepError
from ..layout import Layout
from ..plan import PAGE_TOKENS
from ..targets.base import Region
from .blocks import BlockAllocator
from .geometry import Geometry

_PATIENCE_SECONDS = 30.0
_MAX_STRIPS = 2**31 - 1


class Arenas:
    """Entering this as a context gives a thread its turn to launch kernels.

    All caches of a pool chain their launches on the same tickets, and MLX cannot evaluate another
    thread's lazy array. So a thread schedules its launches before another may add any: after each
    launch if other threads may want the pool, and otherwise, which is cheaper, when its step ends.
    A thread that turns up unexpectedly waits for that end.
    """

    def __init__(self, layout: Layout, max_bytes: int, target: str | None) -> None:
        self.layout = layout
        self.geometry = geometry = Geometry(layout)
        n_pages = min(
            max_bytes // geometry.page_bytes, _MAX_STRIPS // max(geometry.strips_per_page)
        )
        if n_pages < sum(geometry.lanes):
            least = sum(geometry.lanes) * geometry.page_bytes
            raise ValueError(
                f"`max_bytes` is {max_bytes:,}, but the first {PAGE_TOKENS} tokens of this shape "
                f"take {least:,}. Raise it."
            )
        self.nbytes = n_pages * geometry.page_bytes
        require_memory(self.nbytes, self.nbytes // geometry.n_arenas, "Lower `max_bytes`.")
        self.target = targets.resolve(target, [spec.format for spec in layout.kinds], paged=True)
        self.blocks = BlockAllocator(n_pages, max(geometry.lanes))

        # Cut by the kind whose records are least aligned, so that every kind is whole words.
        sizes = [spec.format.record_bytes for spec in layout.kinds]
        self.cut = min(range(len(sizes)), key=lambda kind: sizes[kind] & -sizes[kind])
        shape = n_pages * geometry.strips_per_page[self.cut], PAGE_TOKENS
        self.allocations = [
            self.target.allocate(*shape, layout.kinds[self.cut].format)
            for _ in range(geometry.n_arenas)
        ]
        self.regions = [
            Region.paged(self.allocations[place.arena], place.lane, place.first_strip)
            for place in geometry.places
        ]
        mx.eval([(allocation.buffer, allocation.ticket) for allocation in self.allocations])

        self.steps_are_brief = False
        """Whether other threads may simply wait for a step to end, as under a model's forward."""
        self._lock = threading.RLock()
        self._condition = threading.Condition(self._lock)
        self._lazy_thread: int | None = None
        self._threads_seen: set[int] = set()
        self._crowded = False
        self._chores: deque[Callable[[], None]] = deque()

    def later(self, chore: Callable[[], None]) -> None:
        """For finalizers, which may run on any thread and in the middle of anything."""
        self._chores.append(chore)

    def bookkeeping(self) -> AbstractContextManager[Any]:
        """The lock to hold while counting blocks, with the chores done."""
        if self._chores:
            with self._lock:
                while self._chores:
                    self._chores.popleft()()
        return self._lock

    def __enter__(self) -> None:
        self._lock.acquire()
        me = threading.get_ident()
        if self._lazy_thread == me:
            return
        if self._lazy_thread is not None:
            try:
                if not self._condition.wait_for(lambda: not self._lazy_thread, _PATIENCE_SECONDS):
                    raise StepError(
                        "Another thread has left a step unfinished on this pool. It must finish "
                        "the step, or call trim(0), before other threads can go on."
                    )
            except BaseException:
                self._lock.release()
                raise
        if len(self._threads_seen) < 2:
            self._threads_seen.add(me)
        # Daemon threads are progress bars and the like, until one of them comes here.
        self._crowded = not self.steps_are_brief and (
            len(self._threads_seen) > 1
            or [t.daemon for t in threading.enumerate()].count(False) > 1
        )
        self._lazy_thread = me

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        try:
            if (self._crowded or error_type) and self._lazy_thread:
                self.hand_over()
        finally:
            self._lock.release()

    def hand_over(self, outputs: Sequence[mx.array] = ()) -> None:
        self.target.schedule([*outputs, *[allocation.ticket for allocation in self.allocations]])
        self._lazy_thread = None
        self._condition.notify_all()

    def overflow(self, wanted: str, n_pages: int, obtainable: int) -> CacheOverflowError:
        page = self.geometry.page_bytes
        return CacheOverflowError(
            f"{wanted} needs {show_bytes(n_pages * page)}, but live sequences and reservations "
            f"leave {show_bytes(max(obtainable, 0) * page)} of the pool's "
            f"{show_bytes(self.nbytes)}. Release a cache, call trim(), or raise `max_bytes`."
        )
