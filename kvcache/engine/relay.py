"""Getting events from the engine's thread to asyncio, at little cost to the engine.

Whatever an event loop does with a token, it does with Python's lock held. So tokens are handed
over in rounds, which lie further apart the more requests have some. The loop's share of the time
then stays the same for any number of streams and any speed of model.
"""

import asyncio
from collections import deque
from contextlib import suppress

from .events import Event, Generated

_SECONDS_PER_STREAM = 0.012
_LONGEST_ROUND = 0.25


class Relay:
    """One for each event loop, made in its thread."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: deque[asyncio.Event] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._idle = True

    def post(self, ready: asyncio.Event, urgent: bool) -> None:
        """From any thread: set `ready` now, or in the next round."""
        self._due.append(ready)
        if urgent or self._idle:
            self._idle = False
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._round)

    def _round(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._idle = True  # First, so that whatever is posted from here on wakes the loop.
        if due := {self._due.popleft() for _ in range(len(self._due))}:
            for ready in due:
                ready.set()
            seconds = min(_SECONDS_PER_STREAM * len(due), _LONGEST_ROUND)
            self._timer, self._idle = self._loop.call_later(seconds, self._round), False


class Channel:
    """The events of some requests, each with its request's index. Only later tokens are delayed."""

    def __init__(self, relay: Relay) -> None:
        self._relay, self._ready = relay, asyncio.Event()
        self._events: deque[tuple[int, Event]] = deque()
        self._flowing = False

    def put(self, index: int, event: Event) -> None:
        """With its first argument bound, this is a request's listener."""
        self._events.append((index, event))
        flowed, self._flowing = self._flowing, isinstance(event, Generated)
        self._relay.post(self._ready, urgent=not (flowed and self._flowing))

    async def get(self) -> list[tuple[int, Event]]:
        """All that has come, which can be nothing."""
        await self._ready.wait()
        self._ready.clear()
        return [self._events.popleft() for _ in range(len(self._events))]
