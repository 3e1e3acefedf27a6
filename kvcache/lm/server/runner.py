"""The requests in the server, and taking them forward a chunk or a step at a time."""

import argparse
import logging
import time
import traceback
from bisect import insort
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

from ...errors import CacheOverflowError
from ...spec.arguments import show_bytes
from .job import Refusal, too_long
from .lanes import Batch, Lane, Speculation
from .metrics import Metrics
from .models import Loaded, Models
from .sequence import Sequence
from .stores import Track

log = logging.getLogger("kvcache")
by_age = attrgetter("number")


class Runner:
    """A request is waiting, then prefilling, then in a lane. A pause makes it wait again."""

    def __init__(self, models: Models, flags: argparse.Namespace, metrics: Metrics) -> None:
        self._models, self._flags, self._metrics = models, flags, metrics
        self._budget = models.budget
        self.all: dict[str, Sequence] = {}
        """By name, oldest first."""
        self.waiting: list[Sequence] = []
        """Oldest first."""
        self.prefilling: list[Sequence] = []
        self._lanes: list[Lane] = []
        self._batch: Batch | None = None
        """The lane that others may join."""
        self.changed = True
        """Whether a waiting request may fare better than when it was last tried."""

    @property
    def loaded(self) -> Loaded:
        assert self._models.loaded is not None
        return self._models.loaded

    def running(self) -> list[Sequence]:
        return self.prefilling + [row for lane in self._lanes for row in lane.rows]

    def n_draft(self, sequence: Sequence) -> int:
        wanted = 0 if sequence.careful else sequence.job.args.num_draft_tokens
        return min(wanted, self.loaded.most_drafts)

    def prefill(self) -> None:
        """About one chunk's worth for the shortest prompts, and always some for the oldest."""
        size = n_left = self._flags.prefill_step_size
        oldest = min(self.prefilling, key=by_age, default=None)
        for sequence in sorted(self.prefilling, key=lambda s: len(s.tokens) - s.n_fed):
            if n_left > 0 or sequence is oldest:
                with self.failing_alone([sequence]):
                    n_left -= self._feed(sequence, size)

    def _feed(self, sequence: Sequence, size: int) -> int:
        n_fed, done = 0, False
        while not done and n_fed < size:
            main, start = sequence.tracks[0], sequence.n_fed
            before = main.n_fed
            done = sequence.prefill(size - n_fed)
            n_fed += sequence.n_fed - start
            self._metrics.prefilled.inc(main.n_fed - before)
            if sequence.n_fed in sequence.marks:
                sequence.keep(sequence.tracks, shared=sequence.marks.pop(sequence.n_fed))
                self.changed = True
        if done:
            self.changed = True
            if sequence.n_generated == 1:
                self._metrics.first_token.observe(time.monotonic() - sequence.job.arrived)
            if sequence.finished:
                self.end(sequence)
            else:
                self._join(sequence)
        return n_fed

    def _join(self, sequence: Sequence) -> None:
        # Rounding depends on a batch's shape, so as in mlx-lm, a request with a seed runs alone.
        alone = sequence.careful or sequence.job.args.seed is not None
        capacity, drafted = self.loaded.capacity, len(sequence.tracks) > 1
        batches = self.loaded.batches and not (alone or drafted)
        if batches and (batch := self._batch) is not None:
            self._settle(batch)
        self.prefilling.remove(sequence)
        if drafted:
            self._lanes.append(Speculation(sequence, capacity, self.n_draft(sequence)))
        elif batches and (batch := self._batch) is not None:
            with self.failing_alone(batch.rows):
                batch.add(sequence)
        else:
            self._lanes.append(lane := Batch(sequence, capacity))
            self._batch = lane if batches else self._batch

    def decode(self) -> None:
        for lane in list(self._lanes):
            self._decode(lane)

    def _decode(self, lane: Lane) -> None:
        with self.failing_alone(lane.rows):
            for sequence in lane.full():
                self.end(sequence, self.past_capacity())
            while lane.rows and not lane.reserve():
                self._make_room()
            if lane.rows:
                lane.step()
                if self.prefilling:
                    lane.settle()  # Or its tokens would wait for a whole chunk.
                self._sweep(lane)

    def _settle(self, lane: Lane) -> None:
        with self.failing_alone(lane.rows):
            lane.settle()
            self._sweep(lane)

    def _sweep(self, lane: Lane) -> None:
        if finished := [row for row in lane.rows if row.finished]:
            self._end_all(finished)

    def _make_room(self) -> None:
        if self._budget.reclaim():
            return
        n_running = len(self.running())
        for lane in list(self._lanes):
            self._settle(lane)
        if len(running := self.running()) < n_running:
            return
        if n_running == 1:
            self.end(running[0], self.past_pool(running[0]))
        else:
            self.pause(max(running, key=by_age))

    def _lane_of(self, sequence: Sequence) -> Lane | None:
        return next((lane for lane in self._lanes if sequence in lane.rows), None)

    def tracks_of(self, sequence: Sequence) -> list[Track]:
        lane = self._lane_of(sequence)
        return sequence.tracks if lane is None else lane.tracks_of(sequence)

    def _take_out(self, sequences: list[Sequence]) -> None:
        """Store what these have computed, and give their pages back. They are of one lane."""
        for sequence in [s for s in sequences if s.tracks]:
            try:
                sequence.keep(self.tracks_of(sequence))
            except Exception:
                log.exception("%s could not be stored for reuse.", sequence.job.name)
            self._budget.trim_stored()
        if (lane := self._lane_of(sequences[0])) is not None:
            with self.failing_alone([row for row in lane.rows if row not in sequences]):
                lane.remove(sequences)
        for sequence in sequences:
            self._forget(sequence)

    def _forget(self, sequence: Sequence) -> None:
        sequence.let_go()
        self.prefilling = [s for s in self.prefilling if s is not sequence]
        self.waiting = [s for s in self.waiting if s is not sequence]
        self._lanes = [lane for lane in self._lanes if lane.rows]
        self._batch = self._batch if self._batch in self._lanes else None
        self.changed = True

    def pause(self, sequence: Sequence) -> None:
        if (lane := self._lane_of(sequence)) is not None:
            self._settle(lane)
        if sequence.tracks:
            self._take_out([sequence])
            insort(self.waiting, sequence, key=by_age)
            sequence.held_back = True
            self._metrics.pauses.inc()
            log.info("%s: paused for lack of room", sequence.job.name)

    def end(self, sequence: Sequence, refusal: Refusal | None = None) -> None:
        if refusal is not None:
            sequence.job.events.put(refusal)
        self._end_all([sequence])

    def _end_all(self, sequences: list[Sequence]) -> None:
        self._take_out(sequences)
        for sequence in sequences:
            self.all.pop(sequence.job.name, None)
        for other in self.waiting:
            other.held_back = False

    @contextmanager
    def failing_alone(self, sequences: list[Sequence]) -> Iterator[None]:
        """After an error the caches cannot be trusted. Each request tries once more, by itself."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, Refusal):
                log.exception("A step failed.")
            traceback.clear_frames(error.__traceback__)  # Their variables hold caches.
            for sequence in [s for s in sequences if s.job.name in self.all]:
                if len(sequences) > 1 and not sequence.tracks:  # It was paused before the error.
                    continue
                if (lane := self._lane_of(sequence)) is not None:
                    lane.remove(lane.rows)
                self._forget(sequence)
                if sequence.finished:
                    self.end(sequence)
                elif isinstance(error, Refusal) or sequence.careful:
                    self.end(sequence, _refusal_for(error))
                else:
                    sequence.careful = True
                    insort(self.waiting, sequence, key=by_age)

    def past_capacity(self) -> Refusal:
        return too_long(
            f"The reply reached the cache's capacity of {self.loaded.capacity:,} tokens. "
            "Shorten the prompt, lower max_tokens, or raise --capacity."
        )

    def past_pool(self, sequence: Sequence) -> Refusal:
        reply = f" and a reply of {sequence.n_generated:,}" if sequence.n_generated else ""
        shared = ", of which the draft model has a share" * (len(self._budget.active) > 1)
        return too_long(
            f"A prompt of {len(sequence.prompt.tokens):,} tokens{reply} can never fit the pool's "
            f"{show_bytes(self._budget.total)}{shared}. Shorten the prompt, lower max_tokens, or "
            "raise --max-bytes."
        )


def _refusal_for(error: Exception) -> Refusal:
    """A new object, since the error's traceback holds caches."""
    if isinstance(error, Refusal):
        return Refusal(str(error), error.status, error.code)
    if isinstance(error, CacheOverflowError):
        return too_long(str(error))
    return Refusal(f"The model failed on this request: {type(error).__name__}: {error}", 500)
