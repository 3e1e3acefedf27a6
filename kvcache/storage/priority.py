"""What a cached block is good for, and which one goes next."""

from collections import OrderedDict
from collections.abc import Iterator
from enum import IntEnum


class Priority(IntEnum):
    """FAR, MIDDLE and NEAR serve only edits, by their distance from a sequence's end."""

    SUPERSEDED = 0
    """Part of a reply that a later prompt has rewritten."""
    FAR = 1
    MIDDLE = 2
    NEAR = 3
    LIKELY = 4
    """Going on from where a prompt ended or was edited, or from a guess."""
    NEEDED = 5
    """Going on from the end of a sequence."""
    TURN = 6
    """Going on from where the next turn will, once reasoning is dropped. It ranks as needed."""
    COMMON = 7
    """Going on from where conversations part, as after a system prompt."""


_PATIENCE = 16  # In a crowded pool, common blocks may grow so many times as old as needed ones.


def _rank(priority: int) -> int:
    return Priority.NEEDED if priority == Priority.TURN else priority


class Queues:
    """The cached blocks of each priority, oldest first."""

    def __init__(self) -> None:
        self._queues: list[OrderedDict[int, tuple[int, int]]] = [OrderedDict() for _ in Priority]
        """Each block's time of joining, and its pages."""
        self.pages = [0] * len(Priority)
        self._now = 0
        self.crowded = False
        """Whether the conversations have been seen not to fit."""

    def add(self, block: int, priority: int, n_pages: int) -> None:
        self._now += 1
        self._queues[rank := _rank(priority)][block] = self._now, n_pages
        self.pages[rank] += n_pages

    def remove(self, block: int, priority: int) -> int:
        """Returns its pages, or 0 if it was not queued."""
        _, n_pages = self._queues[rank := _rank(priority)].pop(block, (0, 0))
        self.pages[rank] -= n_pages
        return n_pages

    def next_out(self, max_pages: int) -> int:
        """While all conversations fit with an eighth to spare, none gives way to a common block."""
        for queue in self._queues[: Priority.NEEDED]:
            if queue:
                return next(iter(queue))
        needed, common = self._queues[Priority.NEEDED], self._queues[Priority.COMMON]
        if needed and self.pages[Priority.COMMON] <= max_pages // 8:
            self.crowded = True
        if not common or (needed and self.crowded and self._ages_first(needed, common)):
            return next(iter(needed))
        return next(iter(common))

    def in_order(self) -> Iterator[tuple[int, int]]:
        """The needed and common blocks with their pages, roughly in the order of their eviction."""
        for queue in self._queues[Priority.NEEDED :]:
            yield from ((block, n_pages) for block, (_, n_pages) in queue.items())

    def _ages_first(self, *queues: OrderedDict[int, tuple[int, int]]) -> bool:
        needed, common = (self._now - next(iter(queue.values()))[0] for queue in queues)
        return needed * _PATIENCE >= common

    def rebuilt(self, cached: dict[int, tuple[int, int]]) -> "Queues":
        """Queues of just these blocks, each with its priority and pages, that keep their ages."""
        times = {block: time for queue in self._queues for block, (time, _) in queue.items()}
        new = Queues()
        for block in sorted(cached, key=lambda block: times.get(block, self._now)):
            new._now = times.get(block, self._now) - 1
            new.add(block, *cached[block])
        new._now, new.crowded = self._now, self.crowded
        return new
