"""Which request runs when. Only this thread touches the models and their caches.

Age decides who gives way: the newest request is paused when the pool runs short, and the oldest
may pause any other to get in. So a request that passes a waiting one can never keep it out.
"""

import itertools
import logging
import random
from contextlib import suppress
from queue import Empty, SimpleQueue

import mlx.core as mx
import numpy as np

from ..lm.driver import Driver
from ..pool import Lookup
from . import ranks
from .errors import ModelNotFoundError, RequestError
from .events import Started
from .messages import Cancellation, Message, Submission
from .metrics import Metrics
from .models import Models
from .request import ModelKey
from .runner import Runner, by_age
from .sequence import Sequence
from .settings import Settings

log = logging.getLogger("kvcache")
_HEADROOM = 32  # tokens beyond its prompt that a request needs, to join others
_WORTH_SHARING = 16  # tokens
_IDLE_SECONDS = 0.5
_ROUNDS_PER_LOOK = 16  # at the pools, for the metrics
_ROUNDS_PER_POLL = 8  # With several ranks, each look at the inbox costs a collective.


def _n_common(a: np.ndarray, b: np.ndarray) -> int:
    """Short of either's last token, which is never reused."""
    n = min(len(a), len(b)) - 1
    different = np.flatnonzero(a[:n] != b[:n])
    return int(different[0]) if different.size else n


def _why_no_more(n_reused: int, n_tokens: int, found: Lookup) -> str:
    matched = found.n_matched
    if n_reused == n_tokens - 1:
        return "the last one is always computed"
    if found.reason == "evicted" and n_reused == found.n_reused:
        if n_reused < matched:
            return (
                f"{matched:,} match a stored prompt, whose window there is evicted or not on disk"
            )
        return "more was stored, and has been evicted"
    if n_reused < matched:
        lacks = "no checkpoint" if found.reason == "no checkpoint" else "no state to go on from"
        return f"{matched:,} match a stored prompt, which has {lacks} after token {n_reused:,}"
    if not n_reused:
        return "nothing stored starts this way"
    if found.reason == "differs" and n_reused == matched:
        return f"the prompt differs from the stored one at token {matched:,}"
    return "the rest is new"


class Scheduler:
    def __init__(self, models: Models, settings: Settings, metrics: Metrics) -> None:
        self.inbox: SimpleQueue[Message] = SimpleQueue()
        self.runner = Runner(models, settings, metrics)
        self._models, self._settings, self._metrics = models, settings, metrics
        self._budget = models.budget
        self._entropy = random.Random(ranks.from_first(random.SystemRandom().getrandbits(64)))
        self._numbers = itertools.count()
        self._loaded_at = 0

    def run(self) -> None:
        """Until None comes in the inbox."""
        runner = self.runner
        for n_rounds in itertools.count():
            idle = not (runner.changed or runner.running())
            if idle:
                self._budget.rest()
                self._observe()
            polls = idle or ranks.count() == 1 or n_rounds % _ROUNDS_PER_POLL == 0
            if polls and not self._take_messages(idle):
                break
            if runner.changed:
                runner.changed = False
                self._admit()
                self._observe()
            elif n_rounds % _ROUNDS_PER_LOOK == 0:
                self._observe()
            if runner.running():
                self._metrics.fresh.clear()
            runner.prefill()
            runner.decode()

    def _observe(self) -> None:
        runner = self.runner
        paused = sum(sequence.started for sequence in runner.waiting)
        waiting, running = len(runner.waiting) - paused, len(runner.running())
        self._metrics.observe(self._models, waiting=waiting, paused=paused, running=running)

    def _take_messages(self, wait: bool) -> bool:
        messages: list[Message] = []
        with suppress(Empty):
            while ranks.first():
                messages.append(self.inbox.get(wait and not messages, _IDLE_SECONDS))
        messages = ranks.from_first(messages)
        if wait and not messages:
            mx.clear_cache()  # An idle engine holds no more than its metrics say.
        for message in messages:
            self.runner.changed = True
            if isinstance(message, Submission):
                self._enter(message)
            elif isinstance(message, Cancellation):
                for sequence in reversed(self.runner.choices_of(message.number)):
                    if message.choice in (None, sequence.choice):
                        self.runner.cancel(sequence)
        return None not in messages

    def _enter(self, submission: Submission) -> None:
        choices = range(submission.request.n)
        first, *first.forks = (Sequence(submission, i, next(self._numbers)) for i in choices)
        self.runner.all |= {sequence.number: sequence for sequence in (first, *first.forks)}
        self.runner.waiting.append(first)
        self._budget.count_request()

    def _admit(self) -> None:
        runner = self.runner
        while runner.waiting and not runner.running():
            wanted, limits = runner.waiting[0].request.model, self._models.limits
            if limits is not None and limits.model == wanted:
                break
            self._switch(wanted)
        other_model = None
        for sequence in list(runner.waiting):
            if sequence.request.model != runner.loaded.limits.model:
                other_model = other_model or sequence
            elif sequence.number not in runner.all or (sequence.held_back and runner.running()):
                continue
            elif self._has_slot() and self._may_pass(sequence, other_model):
                with runner.failing_alone([sequence]):
                    self._try_to_start(sequence)

    def _switch(self, key: ModelKey) -> None:
        try:
            self.load(key)
        except Exception as error:
            log.error("Cannot load %r: %s", key.model, error)
            refused = isinstance(error, ValueError) and not isinstance(error, ModelNotFoundError)
            kind = RequestError if refused else ModelNotFoundError
            for sequence in [s for s in self.runner.waiting if s.request.model == key]:
                self.runner.fail(sequence, kind(f"The model cannot be loaded: {error}"))

    def load(self, key: ModelKey) -> None:
        """No request may be running."""
        self._models.load(key)
        self._metrics.loads.inc()
        self._loaded_at = next(self._numbers)

    def _has_slot(self) -> bool:
        runner = self.runner
        return len(runner.prefilling) < self._settings.prompt_concurrency and runner.has_slot()

    def _may_pass(self, sequence: Sequence, other_model: Sequence | None) -> bool:
        """Once a request for another model is the oldest, no newcomer may put the switch off."""
        if other_model is None or sequence.started or sequence.number < self._loaded_at:
            return True
        return other_model is not next(iter(self.runner.all.values()))

    def _drivers_for(self, sequence: Sequence) -> list[Driver]:
        return self.runner.loaded.drivers[: 2 if self.runner.n_draft(sequence) else 1]

    def _lookup(self, sequence: Sequence, n_more: int = 0) -> Lookup:
        """What the model would reuse, and whether there is room in its draft's pool too."""
        key, namespace = sequence.key, sequence.request.namespace
        found = [driver.lookup(key, n_more, namespace) for driver in self._drivers_for(sequence)]
        return found[0]._replace(
            n_reused=ranks.least(found[0].n_reused),
            fits=ranks.everywhere(all(each.fits for each in found)),
            fits_alone=ranks.everywhere(all(each.fits_alone for each in found)),
        )

    def _try_to_start(self, sequence: Sequence) -> None:
        runner = self.runner
        if not sequence.tokens:
            self._begin(sequence)
        if self._follows_another(sequence):
            return
        while not (found := self._lookup(sequence, self._headroom(sequence))).fits:
            with self._budget.whole():
                fits_alone = self._lookup(sequence).fits_alone
            if not fits_alone:
                return runner.outgrown(sequence)
            if self._budget.reclaim():
                continue
            if not runner.running():
                break  # Without the stored prefix, whose window takes room too, it may fit.
            if any(s.number < sequence.number for s in self._contenders()):
                return
            runner.pause(max(runner.running(), key=by_age))
        self._start(sequence, found)

    def _begin(self, first: Sequence) -> None:
        loaded, seed = self.runner.loaded, first.request.seed
        loaded.limits.check(first.request)
        seeds = self._entropy if seed is None else random.Random(seed)
        for sequence in (first, *first.forks):
            own = seeds.getrandbits(64) if seed is None or sequence.choice else seed
            sequence.begin(loaded, own)

    def _contenders(self) -> list[Sequence]:
        runner = self.runner
        return [s for s in runner.all.values() if s.request.model == runner.loaded.limits.model]

    def _headroom(self, sequence: Sequence) -> int:
        """The last token of a reply is never fed."""
        return min(sequence.n_left - 1, _HEADROOM) if self.runner.running() else 0

    def _follows_another(self, sequence: Sequence) -> bool:
        """Share what running requests have computed. True if one will soon have computed more."""
        shares = {
            other: n
            for other in self.runner.running()
            if other.request.namespace == sequence.request.namespace
            and (n := _n_common(sequence.request.key, other.request.key)) > other.n_kept
        }
        if not shares or not self._settings.prompt_cache_size:
            return False
        n_reused = self._lookup(sequence).n_reused
        for other, n in sorted(shares.items(), key=lambda share: -share[1]):
            if n - n_reused > _WORTH_SHARING:
                if other.n_fed < n:
                    other.marks[n] = True
                    return True
                self.runner.keep(other)
                n_reused = self._lookup(sequence).n_reused
        return False

    def _start(self, sequence: Sequence, found: Lookup) -> None:
        runner, request = self.runner, sequence.request
        drivers, n_tokens = self._drivers_for(sequence), len(sequence.tokens)
        if (pool := drivers[0].pool) is not None:
            self._budget.expect(pool, n_tokens - found.n_reused)
        if not sequence.open(drivers, n_tokens):
            if runner.running():
                return
            if not sequence.open(drivers, 1):
                return runner.outgrown(sequence)
        runner.waiting.remove(sequence)
        runner.prefilling.append(sequence)
        sequence.n_kept = sequence.n_fed
        # A copy outside a pool cannot always be trimmed, so it is stored at every mark.
        ends = [request.system_end, *(request.marks if pool is None else ())]
        worth = [end for end in ends if sequence.n_fed + _WORTH_SHARING < end < n_tokens]
        sequence.marks = {end: end == request.system_end for end in worth}
        if not sequence.started:
            self._announce(sequence, found)

    def _announce(self, sequence: Sequence, found: Lookup) -> None:
        (n_reused,), n_tokens = sequence.caches[0].offsets, len(sequence.tokens)
        n_from_disk = max(n_reused - (found.n_reused - found.n_from_disk), 0)
        n_from_disk = min(n_from_disk, found.n_from_disk)
        self._metrics.prompt_tokens.inc(n_tokens)
        self._metrics.from_memory.inc(n_reused - n_from_disk)
        self._metrics.from_disk.inc(n_from_disk)
        parts = found.reason == "differs" or found.n_reused < found.n_matched
        differs_at = found.n_matched if parts and 0 < found.n_matched < n_tokens - 1 else None
        sequence.started = True
        why = _why_no_more(n_reused, n_tokens, found)
        sequence.tell(Started(n_reused, n_from_disk, why, differs_at))
