"""The engine as other threads see it."""

import itertools
import time
from contextlib import suppress
from queue import Empty
from typing import NamedTuple

from .errors import StoppedError
from .events import Failed, Listener
from .messages import Cancellation, NextTurn, Submission
from .metrics import Metrics
from .models import Limits, Models
from .pressure import PressureWatch
from .request import ModelKey, Request
from .scheduler import Scheduler
from .settings import Settings


class Generation(NamedTuple):
    """A request that the engine has been given."""

    scheduler: Scheduler
    number: int

    def cancel(self, choice: int | None = None) -> None:
        """End one choice or all. What has been computed is stored. Too late, it does nothing."""
        self.scheduler.inbox.put(Cancellation(self.number, choice))


class Engine:
    """The models live and die in the one thread that calls load(), run() and close().

    Any thread may call the rest. With several ranks, each runs an engine, and only the first is
    given requests.
    """

    def __init__(self, settings: Settings) -> None:
        self.metrics, self.models = Metrics(), Models(settings)
        self.scheduler = Scheduler(self.models, settings, self.metrics)
        self._numbers = itertools.count()
        self._closed = False
        self.computes_ahead, self.rested = settings.compute_ahead, self.scheduler.rested

    def load(self, key: ModelKey) -> None:
        """Before run(), which otherwise loads a model when a request names it."""
        self.scheduler.load(key)

    def run(self) -> None:
        """Serve requests until stop()."""
        with PressureWatch(self.models.budget):
            self.scheduler.run()

    def stop(self) -> None:
        """Safe in a signal handler."""
        self.scheduler.inbox.put(None)

    def close(self) -> None:
        """Fail the requests that are left, store what they have computed, and flush the disk."""
        self._closed, runner = True, self.scheduler.runner
        self._refuse_unread()
        for sequence in list(runner.all.values()):
            runner.fail(sequence, _stopped())
        self.models.close()

    def limits(self, key: ModelKey) -> Limits | None:
        """Those of a model, if it is loaded."""
        limits = self.models.limits
        return limits if limits is not None and limits.model == key else None

    def submit(
        self, request: Request, listener: Listener, arrived: float | None = None
    ) -> Generation:
        """Raises RequestError if the model is loaded and cannot take the request.

        `arrived` is the time.monotonic() from which the metrics count its wait, if not now.
        """
        if (limits := self.limits(request.model)) is not None:
            limits.check(request)
        submission = Submission(next(self._numbers), request, arrived or time.monotonic(), listener)
        self.scheduler.post(submission)
        if self._closed:
            self._refuse_unread()
        return Generation(self.scheduler, submission.number)

    def compute_ahead(self, guess: Request, after: Request) -> None:
        """While idle, compute the tokens that the next turn `after` a request should start with."""
        if self.computes_ahead and after.seed is None and guess.tokens:
            self.scheduler.post(NextTurn(guess, after))

    def _refuse_unread(self) -> None:
        with suppress(Empty):
            while True:
                if isinstance(message := self.scheduler.inbox.get_nowait(), Submission):
                    message.listener(Failed(_stopped()))


def _stopped() -> StoppedError:
    return StoppedError("The engine has been stopped.")
