"""The sequences in the engine, and taking them forward a chunk or a step at a time."""

import logging
import time
import traceback
from bisect import insort
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from operator import attrgetter

import mlx.core as mx

from ..errors import CacheOverflowError
from ..lm.driver import Driver
from ..model.images import ImageError
from ..spec.arguments import show_bytes
from . import ranks
from .batches import RunningBatch
from .errors import EngineError, RequestError, TooLongError
from .events import Failed
from .metrics import Metrics
from .models import Loaded, Models
from .sequence import Sequence
from .settings import Settings

log = logging.getLogger("kvcache")
by_age = attrgetter("number")
_LARGE_CHUNK = 512
_LEAST_PASS = 32  # A pass of fewer tokens takes about as long as one of so many.


class Runner:
    """A sequence is waiting, then prefilling, then in a batch. A pause makes it wait again."""

    def __init__(self, models: Models, settings: Settings, metrics: Metrics) -> None:
        self._models, self._settings, self._metrics = models, settings, metrics
        self._budget = models.budget
        self.all: dict[int, Sequence] = {}
        """By number, oldest first."""
        self.waiting: list[Sequence] = []
        """Oldest first."""
        self.prefilling: list[Sequence] = []
        self._batches: list[RunningBatch] = []
        self._common: dict[int, RunningBatch] = {}
        """The batches that others may join, by their number of models."""
        self.changed = True
        """Whether a waiting request may fare better than when it was last tried."""

    @property
    def loaded(self) -> Loaded:
        assert self._models.loaded is not None
        return self._models.loaded

    def running(self) -> list[Sequence]:
        return self.prefilling + [row for batch in self._batches for row in batch.rows]

    def choices_of(self, submission: int) -> list[Sequence]:
        return [s for s in self.all.values() if s.submission.number == submission]

    def has_slot(self) -> bool:
        n_running = len(self.running())
        return n_running < self._settings.decode_concurrency and self._budget.has_room_for_state(
            n_running
        )

    @property
    def decoding(self) -> bool:
        return bool(self._batches)

    def restoring(self) -> list[Sequence]:
        return [sequence for sequence in self.waiting if sequence.restoring]

    def drivers_for(self, sequence: Sequence) -> list[Driver]:
        return self.loaded.drivers[: 2 if sequence.drafter else 1]

    def prefill(self) -> None:
        """About one chunk's worth for the shortest prompts, and always some for the oldest."""
        size = n_left = self._settings.prefill_step_size
        oldest = min(self.prefilling, key=by_age, default=None)
        for sequence in sorted(self.prefilling, key=lambda s: len(s.tokens) - s.n_fed):
            if sequence in self.prefilling and (n_left > 0 or sequence is oldest):
                with self.failing_alone([sequence]):
                    n_left -= self._feed(sequence, size)

    def _feed(self, sequence: Sequence, size: int) -> int:
        n_fed, logits = 0, None
        while logits is None:
            main, stop = sequence.caches[0], ranks.least(sequence.next_stop(size))
            work = max(stop - sequence.n_fed, min(_LEAST_PASS, size // 8))
            if n_fed and n_fed + work > size:
                break
            (before,) = main.offsets
            logits, n_fed = sequence.prefill(stop), n_fed + work
            self._metrics.prefilled.inc(main.offsets[0] - before)
            if sequence.n_fed in sequence.marks:
                sequence.keep(sequence.caches, shared=sequence.marks.pop(sequence.n_fed))
                self.changed = True
        if logits is None:
            sequence.wait()
        else:
            self.changed = True
            sequence.send_after_prefill(logits, self.loaded.watch)
            if sequence.n_generated == 1:
                self._metrics.first_token.observe(time.monotonic() - sequence.submission.arrived)
            self._go_on(sequence)
        if n_fed >= _LARGE_CHUNK:
            mx.clear_cache()  # The next chunks' temporaries have other sizes.
        return n_fed

    def _go_on(self, first: Sequence) -> None:
        """From prefilling to decoding. A choice that has no room waits, as after a pause."""
        forks, first.forks = first.forks, []
        for fork in forks:
            fork.started = True
            insort(self.waiting, fork, key=by_age)
        for fork in forks:
            if fork.finished:
                self.end(fork)
            elif self.has_slot() and fork.fork_from(first):
                self.waiting.remove(fork)
                self._join(fork)
        if first.finished:
            self.end(first)
        elif first in self.prefilling:
            self._join(first)

    def _join(self, sequence: Sequence) -> None:
        # Rounding depends on a batch's shape, so as in mlx-lm, a request with a seed runs alone.
        kind, alone = len(sequence.drivers), sequence.careful or sequence.grid
        batches = kind <= self.loaded.n_batching and not alone
        if batches and kind in self._common:
            self._settle(self._common[kind])
        if not sequence.drivers:  # Another choice of its request has just failed.
            return
        self.prefilling = [s for s in self.prefilling if s is not sequence]
        if batches and (common := self._common.get(kind)) is not None:
            with self.failing_alone(common.rows):
                common.add(sequence)
        else:
            batch = RunningBatch(sequence, self.loaded, self._metrics, self._budget.reclaim)
            self._batches.append(batch)
            if batches:
                self._common[kind] = batch

    def decode(self) -> None:
        for batch in list(self._batches):
            self._decode(batch)

    def _decode(self, batch: RunningBatch) -> None:
        with self.failing_alone(batch.rows):
            while batch.rows and not batch.reserve():
                self._make_room()
            if batch.rows:
                batch.step()
                if self.prefilling:
                    batch.settle()  # Or its tokens would wait for a whole chunk.
                self._sweep(batch)

    def _settle(self, batch: RunningBatch) -> None:
        with self.failing_alone(batch.rows):
            batch.settle()
            self._sweep(batch)

    def _sweep(self, batch: RunningBatch) -> None:
        if finished := [row for row in batch.rows if row.finished]:
            self.end(*finished)

    def _make_room(self) -> None:
        if self._budget.reclaim():
            return
        n_running = len(self.running())
        for batch in list(self._batches):
            self._settle(batch)
        if len(running := self.running()) < n_running:
            return
        if n_running > 1:
            self.pause(max(running, key=by_age))
        elif not self.drop_restored():
            self.outgrown(running[0])

    def drop_restored(self, but: Sequence | None = None) -> bool:
        """A last resort: free the pages that waiting sequences hold, once the disk is done."""
        others = [sequence for sequence in self.restoring() if sequence is not but]
        for sequence in others:
            futures.wait(sequence.restoring)
            for driver in self.drivers_for(sequence):
                driver.open(sequence.sought, sequence.namespace)  # This takes them, and is dropped.
            sequence.let_go()
            sequence.held_back = self.changed = True
        return bool(others)

    def _batch_of(self, sequence: Sequence) -> RunningBatch | None:
        return next((batch for batch in self._batches if sequence in batch.rows), None)

    def keep(self, sequence: Sequence) -> None:
        """Store what a running sequence has computed."""
        self._budget.borrow_for_checkpoints(max(len(self.running()), 1))
        if (batch := self._batch_of(sequence)) is None:
            sequence.keep(sequence.caches)
        else:
            batch.keep(sequence)

    def _take_out(self, sequences: list[Sequence]) -> None:
        """Store what these have computed, and give their pages back. They are of one batch."""
        for sequence in [s for s in sequences if s.drivers]:
            try:
                self.keep(sequence)
            except Exception as error:
                self.loaded.watch.saw(error)
                log.exception("%s could not be stored for reuse.", sequence.request.name)
            self._budget.trim_stored()
        if (batch := self._batch_of(sequences[0])) is not None:
            with self.failing_alone([row for row in batch.rows if row not in sequences]):
                batch.remove(sequences)
        for sequence in sequences:
            self._forget(sequence)

    def _forget(self, sequence: Sequence) -> None:
        sequence.let_go()
        self.prefilling = [s for s in self.prefilling if s is not sequence]
        self.waiting = [s for s in self.waiting if s is not sequence]
        self._batches = [batch for batch in self._batches if batch.rows]
        self._common = {kind: batch for kind, batch in self._common.items() if batch.rows}
        self.changed = True

    def pause(self, sequence: Sequence) -> None:
        if (batch := self._batch_of(sequence)) is not None:
            self._settle(batch)
        if sequence.drivers:
            self._take_out([sequence])
            insort(self.waiting, sequence, key=by_age)
            sequence.held_back = True
            self._metrics.pauses.inc()
            log.info("%s: paused for lack of room", sequence.request.name)

    def end(self, *sequences: Sequence) -> None:
        """These are of one batch, and have told their listeners of all but a `failure`."""
        self._take_out(list(sequences))
        for sequence in sequences:
            if sequence.failure is not None:
                self.fail(sequence, sequence.failure)
            self.all.pop(sequence.number, None)
        for other in self.waiting:
            other.held_back = False

    def cancel(self, sequence: Sequence) -> None:
        """If other choices wait for its prefill, the next of them takes that over."""
        for other in self.choices_of(sequence.submission.number):
            other.forks = [fork for fork in other.forks if fork is not sequence]
        if sequence.forks:
            heir, *heir.forks = sequence.forks
            heir.started = sequence.started
            insort(self.waiting, heir, key=by_age)
        sequence.finish("cancelled")
        self.end(sequence)

    def fail(self, sequence: Sequence, error: EngineError) -> None:
        """End all choices of its request."""
        if choices := self.choices_of(sequence.submission.number):
            sequence.tell(Failed(error))
        for choice in choices:
            choice.failure = None
            self.end(choice)

    def outgrown(self, sequence: Sequence) -> None:
        """End one that does not fit the pool even alone. The pool is then its context."""
        shared = ", of which the draft model has a share" * (len(self._budget.active) > 1)
        pool = f"the pool's {show_bytes(self._budget.total)}{shared}"
        if sequence.n_generated:
            log.warning("%s: the reply is cut short, as it fills %s.", sequence.request.name, pool)
            sequence.finish("length")
            self.end(sequence)
        else:
            problem = f"A prompt of {len(sequence.tokens):,} tokens can never fit {pool}."
            self.fail(sequence, TooLongError(problem, "max_bytes"))

    def recover(self) -> None:
        """After a device error no cache can be trusted. What has been sent was confirmed."""
        if (loaded := self._models.loaded) is None or not loaded.watch.recovers():
            return
        log.error("The device has dropped some work, so running requests are computed again.")
        running = self.running()
        for batch in self._batches:
            batch.remove(batch.rows)
        for sequence in (*running, *self.restoring()):
            self._forget(sequence)
            if sequence.finished:
                self.end(sequence)
            else:
                insort(self.waiting, sequence, key=by_age)

    @contextmanager
    def failing_alone(self, sequences: list[Sequence]) -> Iterator[None]:
        """After an error the caches cannot be trusted. Each sequence tries once more, by itself."""
        try:
            yield
        except Exception as error:
            if isinstance(error, ImageError):
                traceback.clear_frames(error.__traceback__)
                error = RequestError(str(error))
            if not isinstance(error, EngineError):
                log.exception("A step failed.")
                self.loaded.watch.saw(error)
            traceback.clear_frames(error.__traceback__)  # Their variables hold caches.
            # Those of several that have no drivers were paused before the error.
            struck = [s for s in sequences if s.drivers or len(sequences) == 1]
            for sequence in struck:
                if (batch := self._batch_of(sequence)) is not None:
                    batch.remove(batch.rows)
                self._forget(sequence)
            self.recover()
            for sequence in struck:
                if sequence.finished or sequence.number not in self.all:
                    self.end(sequence)
                elif sequence.careful or (isinstance(error, EngineError) and len(sequences) == 1):
                    self.fail(sequence, _engine_error(error))
                else:
                    sequence.careful, sequence.drafter = True, None
                    insort(self.waiting, sequence, key=by_age)


def _engine_error(error: Exception) -> EngineError:
    """Without a traceback, whose frames hold caches."""
    if isinstance(error, EngineError):
        return error.with_traceback(None)
    if isinstance(error, CacheOverflowError):
        return TooLongError(str(error), "max_bytes")
    return EngineError(f"The model failed on this request: {type(error).__name__}: {error}")
