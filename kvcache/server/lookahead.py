"""Telling the engine how each conversation's next prompt will start.

Templates drop old reasoning at a new user turn, and some spell a call otherwise than the model did.
The engine can compute that history while the user reads the reply, or while a tool runs.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from ..engine.engine import Engine
from .errors import Refusal
from .exchange import Answered, in_thread

log = logging.getLogger("kvcache")
_MOST_CONVERSATIONS = 16
_QUIET_SECONDS = 0.1  # A quick tool's result comes sooner than a long history is rendered.


class Lookahead:
    """It lives in the event loop.

    A template holds Python's lock, so none is rendered here while the server has a request.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waiting: deque[Answered] = deque(maxlen=_MOST_CONVERSATIONS)
        self._n_requests = 0
        self._guessing: asyncio.Task[None] | None = None

    @property
    def rested(self) -> bool:
        """Whether the engine has been told all. Any thread may ask."""
        return not (self._n_requests or self._waiting)

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """For as long as a request is in the server."""
        if self._guessing is not None:
            self._guessing.cancel()
        self._n_requests += 1
        try:
            yield
        finally:
            self._n_requests -= 1
            if self._waiting and not self._n_requests:
                self._guessing = asyncio.create_task(self._guess())

    def add(self, answered: Answered) -> None:
        """It takes the place of its conversation's earlier replies."""
        if self._engine.computes_ahead:
            others = [earlier for earlier in self._waiting if not answered.follows(earlier)]
            self._waiting = deque([*others, answered], _MOST_CONVERSATIONS)

    async def _guess(self) -> None:
        await asyncio.sleep(_QUIET_SECONDS)
        while self._waiting:
            answered = self._waiting[0]
            try:
                self._engine.compute_ahead(await in_thread(answered.guess), answered.request)
            except Refusal as refusal:
                log.debug("%s: nothing is computed ahead. %s", answered.request.name, refusal)
            self._waiting.popleft()
