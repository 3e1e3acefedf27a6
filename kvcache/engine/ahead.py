"""Computing a conversation's next turn while the engine is idle.

Chat templates drop old reasoning at each new user turn, so the history is then new to the cache.
Whoever renders prompts knows that history before the user has typed anything.
"""

import logging
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from ..errors import CacheOverflowError
from ..spec.recurrence import NEAR
from . import ranks
from .messages import NextTurn, Submission
from .metrics import Metrics
from .models import Loaded
from .request import Request, n_common
from .sequence import Sequence

log = logging.getLogger("kvcache")
CHUNK = 128
"""A real request waits for at most so many tokens."""
_MOST_CONVERSATIONS = 32
_MOST_MISSES = 2
_QUOTED = 32
_WORTH_COMPUTING = NEAR // 2


@dataclass(eq=False)
class _Guess:
    """The latest for one conversation."""

    place: object
    key: np.ndarray
    n_stem: int
    """The tokens that it shares with the prompt before it, if they go past the system prompt."""
    n_misses: int
    """How many before it, in a row, went unused or would have."""
    request: Request | None
    """Until nothing is left to do for it."""
    wanted: bool = False
    """Whether the pool lacked it."""
    computed: bool = False

    def precedes(self, request: Request) -> bool:
        """A client may change a history's start, so its last words count too."""
        if self.place != (request.model, request.namespace):
            return False
        if self.n_stem and n_common(self.key, request.key) >= self.n_stem:
            return True
        return self.key[-_QUOTED:].tobytes() in request.key.tobytes()


class Ahead:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self.turns: deque[NextTurn] = deque(maxlen=_MOST_CONVERSATIONS)
        self._guesses: deque[_Guess] = deque(maxlen=_MOST_CONVERSATIONS)
        self._running: tuple[_Guess, Sequence] | None = None
        self.begun = False
        """Whether it has worked since the last message."""

    @property
    def due(self) -> bool:
        return bool(self.turns) or any(guess.request for guess in self._guesses)

    def step(self, loaded: Loaded | None) -> None:
        """One small piece of work, for the conversation that was last active."""
        self.begun = True
        while self.turns:
            self._weigh(self.turns.popleft())
        guess = next(guess for guess in reversed(self._guesses) if guess.request)
        try:
            if loaded is not None and (self._running or self._start(guess, loaded)):
                self._feed()
            else:
                guess.request = None
        except Exception as error:
            self._running = guess.request = None
            if loaded is not None and not isinstance(error, CacheOverflowError):
                log.exception("A next turn could not be computed ahead.")
                loaded.watch.saw(error)

    def _weigh(self, turn: NextTurn) -> None:
        (request, after), n_misses = turn, 0
        if earlier := next((g for g in reversed(self._guesses) if g.precedes(after)), None):
            self._guesses.remove(earlier)
            used = n_common(earlier.key, after.key) >= len(earlier.key) - NEAR
            n_misses = 0 if used and earlier.wanted else earlier.n_misses + earlier.wanted
            if earlier.computed:
                self._metrics.guesses.labels("used" if used else "unused").inc()
        n_stem = n_common(request.key, after.key)
        n_stem *= n_stem > after.system_end + NEAR
        place = request.model, request.namespace
        self._guesses.append(_Guess(place, request.key, n_stem, n_misses, request))

    def _start(self, guess: _Guess, loaded: Loaded) -> bool:
        request, driver = guess.request, loaded.drivers[0]
        if request is None or request.model != loaded.limits.model or not driver.keeps_guesses:
            return False
        # A prompt's last token stands in for the user's message, and is never fed.
        request = replace(request, tokens=[*request.tokens, 0], constraint=None)
        if len(request.tokens) >= (loaded.limits.capacity or 2**62):
            return False
        sequence = Sequence(Submission(-1, request, 0), 0, -1)
        sequence.begin(loaded, 0, CHUNK)
        found = driver.lookup(sequence.sought, 0, sequence.namespace, guess=True)
        guess.wanted |= len(guess.key) - ranks.least(found.n_reused) > _WORTH_COMPUTING
        if not guess.wanted or not ranks.everywhere(found.fits):
            return False
        if guess.n_misses >= _MOST_MISSES:
            self._metrics.guesses.labels("skipped").inc()
        elif sequence.open([driver], guess=True):
            self._running = guess, sequence
        return self._running is not None

    def _feed(self) -> None:
        assert self._running is not None
        guess, sequence = self._running
        start, stop = sequence.n_fed, min(ranks.least(sequence.next_stop(CHUNK)), len(guess.key))
        sequence.prefill(stop)
        sequence.wait()
        self._metrics.ahead.inc(stop - start)
        if stop == len(guess.key):
            sequence.keep(sequence.caches)
            self._running, guess.request, guess.computed = None, None, True
            self._metrics.guesses.labels("computed").inc()

    def give_way(self, loaded: Loaded | None) -> None:
        """Store what has been computed, and hold no memory. It goes on at the next pause."""
        running, self._running, self.begun = self._running, None, False
        if running is not None and loaded is not None:
            try:
                running[1].keep(running[1].caches)
            except Exception as error:
                log.exception("A next turn could not be stored.")
                loaded.watch.saw(error)
