"""Which request runs when. Only this thread touches the models and their caches.

Age decides who gives way: the newest request is paused when the pool runs short, and the oldest
may pause any other to get in. So a request that passes a waiting one can never keep it out.

While replies are running, a round tries one waiting request at most, and never waits for the disk.
"""

import itertools
import logging
import random
import threading
from collections.abc import Iterator
from concurrent import futures
from contextlib import suppress
from queue import Empty, SimpleQueue

import mlx.core as mx

from ..pool import Lookup
from ..spec.recurrence import PROMPT_MARGIN
from . import ranks
from .ahead import Ahead
from .errors import ModelNotFoundError, RequestError
from .events import Started
from .messages import Cancellation, Message, NextTurn, Submission
from .metrics import Metrics
from .models import Models
from .request import ModelKey, n_common
from .runner import Runner, by_age
from .sequence import Sequence
from .settings import Settings

log = logging.getLogger("kvcache")
_HEADROOM = 32  # tokens beyond its prompt that a request needs, to join others
_WORTH_SHARING = 16  # tokens
_IDLE_SECONDS = 0.5
_PAUSE_SECONDS = 0.1  # An agent's next request comes sooner, and a person's later.
_DISK_SECONDS = 0.005
_ROUNDS_PER_LOOK = 16  # at the pools, for the metrics
_ROUNDS_PER_POLL = 8  # With several ranks, each look at the inbox costs a collective.


def _why_no_more(n_reused: int, n_tokens: int, found: Lookup) -> str:
    matched = found.n_matched
    if n_reused == n_tokens - 1:
        return "the last one is always computed"
    if found.reason == "evicted" and n_reused == found.n_reused:
        if n_reused < matched:
            return f"{matched:,} match a stored prompt, whose window there is not stored"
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
        self._ahead = Ahead(metrics)
        self._admitting: Iterator[bool] | None = None
        self._awaited: list[Sequence] = []
        """Those for which the disk is working."""
        self.rested, self._resting = threading.Event(), threading.Lock()
        """Set while nothing is left to do."""

    def post(self, message: Message) -> None:
        with self._resting:
            self.rested.clear()
            self.inbox.put(message)

    def run(self) -> None:
        """Until None comes in the inbox."""
        runner = self.runner
        for n_rounds in itertools.count():
            runner.recover()
            self._budget.pay()
            idle = not (runner.changed or self._admitting or runner.running())
            if idle or ranks.count() == 1 or n_rounds % _ROUNDS_PER_POLL == 0:
                if not self._take_messages(idle):
                    break
                self._notice_the_disk()
            if runner.changed and not self._admitting:
                runner.changed, self._admitting = False, self._admit()
            if self._admitting:
                while (more := next(self._admitting, False)) and not runner.decoding:
                    pass
                self._admitting = self._admitting if more else None
                self._observe()
            elif n_rounds % _ROUNDS_PER_LOOK == 0:
                self._observe()
            if runner.running():
                self._metrics.fresh.clear()
            runner.prefill()
            runner.decode()

    def _notice_the_disk(self) -> None:
        for sequence in list(self._awaited):
            if ranks.everywhere(all(future.done() for future in sequence.restoring)):
                self._awaited.remove(sequence)
                self.runner.changed = True

    def _rest(self) -> float:
        """With no request running. Returns how long to wait for a message."""
        if self._awaited:
            futures.wait(self._awaited[0].restoring, _DISK_SECONDS)
            return 0
        self._budget.rest()
        self._observe()
        if self._ahead.due:
            return 0 if self._ahead.begun else _PAUSE_SECONDS
        with self._resting:
            if self.inbox.empty():
                self.rested.set()
        return _IDLE_SECONDS

    def _observe(self) -> None:
        runner = self.runner
        paused = sum(sequence.started for sequence in runner.waiting)
        waiting, running = len(runner.waiting) - paused, len(runner.running())
        self._metrics.observe(self._models, waiting=waiting, paused=paused, running=running)

    def _take_messages(self, idle: bool) -> bool:
        messages: list[Message] = []
        patience = self._rest() if idle else 0
        with suppress(Empty):
            while ranks.first():
                messages.append(self.inbox.get(patience > 0 and not messages, patience))
        if messages := ranks.from_first(messages):
            self._ahead.give_way(self._models.loaded)
        elif idle and self._ahead.due and not self._awaited:
            self._ahead.step(self._models.loaded)
        elif patience:
            mx.clear_cache()  # An idle engine holds no more than its metrics say.
        for message in messages:
            if isinstance(message, NextTurn):
                self._ahead.turns.append(message)
            elif isinstance(message, Submission):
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
        self.runner.changed = True

    def _admit(self) -> Iterator[bool]:
        """Try the waiting requests, oldest first, with a break before each further one."""
        runner = self.runner
        while runner.waiting and not runner.running():
            wanted, limits = runner.waiting[0].request.model, self._models.limits
            if limits is not None and limits.model == wanted:
                break
            self._switch(wanted)
        other_model, has_tried = None, False
        for sequence in list(runner.waiting):
            if sequence.request.model != runner.loaded.limits.model:
                other_model = other_model or sequence
                continue
            if has_tried and self._may_try(sequence, other_model):
                yield True
            if self._may_try(sequence, other_model):
                has_tried = True
                with runner.failing_alone([sequence]):
                    self._try_to_start(sequence)

    def _may_try(self, sequence: Sequence, other_model: Sequence | None) -> bool:
        runner = self.runner
        if sequence not in runner.waiting or sequence in self._awaited:
            return False
        if sequence.held_back and runner.running():
            return False
        return self._has_slot(sequence) and self._may_pass(sequence, other_model)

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
        for sequence in self.runner.restoring():
            sequence.let_go()
        self._models.load(key)
        self._metrics.loads.inc()
        self._loaded_at = next(self._numbers)

    def _has_slot(self, sequence: Sequence) -> bool:
        """Those that the disk is working for may take as many slots again."""
        runner, most = self.runner, self._settings.prompt_concurrency
        may_restore = sequence.restoring or len(self._awaited) < most
        return bool(may_restore) and len(runner.prefilling) < most and runner.has_slot()

    def _may_pass(self, sequence: Sequence, other_model: Sequence | None) -> bool:
        """Once a request for another model is the oldest, no newcomer may put the switch off."""
        if other_model is None or sequence.started or sequence.number < self._loaded_at:
            return True
        return other_model is not next(iter(self.runner.all.values()))

    def _lookup(self, sequence: Sequence, n_more: int = 0) -> Lookup:
        """What the model would reuse, and whether there is room in its draft's pool too."""
        key, drivers = sequence.sought, self.runner.drivers_for(sequence)
        n_more += len(sequence.tokens) - len(key)
        found = [driver.lookup(key, n_more, sequence.namespace) for driver in drivers]
        return found[0]._replace(
            n_reused=ranks.least(found[0].n_reused),
            fits=ranks.everywhere(all(each.fits for each in found)),
            fits_alone=all(each.fits_alone for each in found),
        )

    def _fits_alone(self, sequence: Sequence) -> bool:
        first, n_more = sequence.tokens[:1], len(sequence.tokens) - 1
        with self._budget.whole():
            found = [d.lookup(first, n_more, None) for d in self.runner.drivers_for(sequence)]
        return ranks.everywhere(all(each.fits_alone for each in found))

    def _try_to_start(self, sequence: Sequence) -> None:
        runner = self.runner
        if not sequence.tokens:
            self._begin(sequence)
        if self._follows_another(sequence):
            return sequence.let_go()
        while not (found := self._lookup(sequence, self._headroom(sequence))).fits:
            if not (ranks.everywhere(found.fits_alone) or self._fits_alone(sequence)):
                return runner.outgrown(sequence)
            if self._budget.reclaim():
                continue
            if not runner.running():
                if runner.drop_restored(but=sequence):
                    continue
                break  # Without the stored prefix, whose window takes room too, it may fit.
            if any(s.number < sequence.number for s in self._contenders()):
                sequence.held_back = True
                return sequence.let_go()
            runner.pause(max(runner.running(), key=by_age))
        drivers = runner.drivers_for(sequence)
        if (pool := drivers[0].pool) is not None:
            self._budget.expect(pool, len(sequence.tokens) - found.n_reused)
        if not sequence.restoring:
            sought, n_more = sequence.sought, len(sequence.tokens) - len(sequence.sought)
            started = (driver.prefetch(sought, n_more, sequence.namespace) for driver in drivers)
            sequence.restoring = [future for future in started if future is not None]
            if sequence.restoring:
                return self._awaited.append(sequence)
        self._start(sequence, found)

    def _begin(self, first: Sequence) -> None:
        loaded, seed = self.runner.loaded, first.request.seed
        loaded.limits.check(first.request)
        seeds = self._entropy if seed is None else random.Random(seed)
        for sequence in (first, *first.forks):
            own = seeds.getrandbits(64) if seed is None or sequence.choice else seed
            sequence.begin(loaded, own, self._settings.prefill_step_size)

    def _contenders(self) -> list[Sequence]:
        runner = self.runner
        return [s for s in runner.all.values() if s.request.model == runner.loaded.limits.model]

    def _headroom(self, sequence: Sequence) -> int:
        """The last token of a reply is never fed."""
        return min(sequence.n_left - 1, _HEADROOM) if self.runner.running() else 0

    def _follows_another(self, sequence: Sequence) -> bool:
        """Share what running requests have computed. True if one will soon have computed more."""
        own = sequence.request.key[:-1]  # A last token is never reused.
        shares = {
            other: n
            for other in self.runner.running()
            if other.namespace == sequence.namespace
            and (n := other.reusable(n_common(own, other.request.key[:-1]))) > other.n_kept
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
        runner, drivers = self.runner, self.runner.drivers_for(sequence)
        n_from_disk = sum(future.result() for future in sequence.restoring[:1])
        if not sequence.open(drivers):
            if runner.running() or runner.drop_restored():
                return
            if not sequence.open(drivers, reuses=False):
                return runner.outgrown(sequence)
        runner.waiting.remove(sequence)
        runner.prefilling.append(sequence)
        sequence.n_kept = sequence.n_fed
        sequence.marks = self._marks(sequence, found)
        if not sequence.started:
            self._announce(sequence, found, n_from_disk)

    def _marks(self, sequence: Sequence, found: Lookup) -> dict[int, bool]:
        request, n_tokens = sequence.request, len(sequence.tokens)
        if sequence.drivers[0].pool is None:  # A copy cannot always be trimmed.
            branches = sequence.images.branches if sequence.images else ()
            ends = dict.fromkeys((*branches, *request.marks), False) | {request.system_end: True}
        else:  # A repeat starts at the last checkpoint, and would make no later cut.
            ends = (
                {request.system_end: True} if request.system_end <= n_tokens - PROMPT_MARGIN else {}
            )
        if not sequence.grid:
            return {n: x for n, x in ends.items() if sequence.n_fed + _WORTH_SHARING < n < n_tokens}
        n_prompt = len(request.tokens)
        ends = {n_prompt: False, n_prompt - PROMPT_MARGIN: False} | ends
        if branch := ranks.least(found.n_matched * (found.reason == "differs")):
            ends[branch] = True
        return {at: x for n, x in ends.items() if (at := sequence.reusable(n)) > sequence.n_fed}

    def _announce(self, sequence: Sequence, found: Lookup, n_added: int) -> None:
        (n_reused,), n_tokens = sequence.caches[0].offsets, len(sequence.tokens)
        n_from_disk = max(min(n_reused - (found.n_reused - n_added), n_added), 0)
        self._metrics.prompt_tokens.inc(n_tokens)
        self._metrics.from_memory.inc(n_reused - n_from_disk)
        self._metrics.from_disk.inc(n_from_disk)
        parts = found.reason == "differs" or found.n_reused < found.n_matched
        differs_at = found.n_matched if parts and 0 < found.n_matched < n_tokens - 1 else None
        sequence.started = True
        why = _why_no_more(n_reused, n_tokens, found)
        if sequence.grid and n_reused == sequence.reusable(found.n_matched) and not differs_at:
            why = f"a seed reuses only other seeded prompts, in chunks of {sequence.grid}"
        sequence.tell(Started(n_reused, n_from_disk, why, differs_at))
