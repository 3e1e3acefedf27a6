"""Which request runs when. Only this thread touches the models and their caches.

Age decides who gives way: the newest request is paused when the pool runs short, and the oldest
may pause any other to get in. So a request that passes a waiting one can never keep it out.
"""

import argparse
import itertools
import logging
import random
from contextlib import suppress
from queue import Empty, SimpleQueue

import mlx.core as mx
import numpy as np

from ...pool import Lookup
from . import ranks
from .job import Job, Message, ModelKey, Read, Ready, Refusal, Started
from .metrics import Metrics, reuse_line
from .models import Models
from .runner import Runner, by_age
from .sampling import Sampler
from .sequence import Sequence
from .stores import Store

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


class Scheduler:
    def __init__(self, models: Models, flags: argparse.Namespace, metrics: Metrics) -> None:
        self.inbox: SimpleQueue[Message] = SimpleQueue()
        self._models, self._flags, self._metrics = models, flags, metrics
        self._budget = models.budget
        self._entropy = random.Random(ranks.from_first(random.SystemRandom().getrandbits(64)))
        self._numbers = itertools.count()
        self._runner = Runner(models, flags, metrics)
        self._loaded_at = 0

    def run(self) -> None:
        """Until None comes in the inbox. What the running requests have computed is stored."""
        runner = self._runner
        mx.random.seed(self._entropy.getrandbits(64))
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
        for sequence in list(runner.all.values()):
            runner.end(sequence, Refusal("The server is shutting down.", 503))

    def _observe(self) -> None:
        runner = self._runner
        paused = sum(sequence.started for sequence in runner.waiting)
        waiting, running = len(runner.waiting) - paused, len(runner.running())
        self._metrics.observe(self._models, waiting=waiting, paused=paused, running=running)

    def _take_messages(self, wait: bool) -> bool:
        runner = self._runner
        messages: list[Message] = []
        with suppress(Empty):
            while ranks.first():
                messages.append(self.inbox.get(wait and not messages, _IDLE_SECONDS))
        messages = ranks.from_first(messages)
        if wait and not messages:
            mx.clear_cache()  # An idle server holds no more than its metrics say.
        for message in messages:
            runner.changed = True
            if message is None:
                return False
            if isinstance(message, Job):
                runner.all[message.name] = Sequence(message, next(self._numbers))
                runner.waiting.append(runner.all[message.name])
                self._budget.count_request()
            elif (sequence := runner.all.get(message.name)) is None:
                continue
            elif isinstance(message, Ready):
                sequence.ready = True
            else:
                runner.end(sequence)
        return True

    def _admit(self) -> None:
        runner = self._runner
        while runner.waiting and not runner.running():
            oldest, loaded = runner.waiting[0], self._models.loaded
            if loaded is not None and loaded.key == oldest.job.model:
                break
            del loaded  # Its weights must go before the next ones come.
            self._switch(oldest.job.model)
        other_model = None
        for sequence in list(runner.waiting):
            if sequence.job.model != runner.loaded.key:
                other_model = other_model or sequence
            elif not sequence.ready:
                if not sequence.asked:
                    sequence.job.events.put(Read(runner.loaded.reader))
                sequence.asked = True
            elif sequence.held_back and runner.running():
                continue
            elif self._has_slot() and self._may_pass(sequence, other_model):
                with runner.failing_alone([sequence]):
                    self._try_to_start(sequence)

    def _switch(self, key: ModelKey) -> None:
        try:
            self._models.load(key)
        except Exception as error:
            log.error("Cannot load %r: %s", key.model, error)
            status = 400 if isinstance(error, ValueError) else 404
            for sequence in [s for s in self._runner.waiting if s.job.model == key]:
                self._runner.end(sequence, Refusal(f"The model cannot be loaded: {error}", status))
        else:
            self._metrics.loads.inc()
            self._loaded_at = next(self._numbers)

    def _has_slot(self) -> bool:
        n_running = len(self._runner.running())
        return (
            len(self._runner.prefilling) < self._flags.prompt_concurrency
            and n_running < self._flags.decode_concurrency
            and self._budget.has_room_for_state(n_running)
        )

    def _may_pass(self, sequence: Sequence, other_model: Sequence | None) -> bool:
        """Once a request for another model is the oldest, no newcomer may put the switch off."""
        if other_model is None or sequence.started or sequence.number < self._loaded_at:
            return True
        return other_model is not next(iter(self._runner.all.values()))

    def _stores_for(self, sequence: Sequence) -> list[Store]:
        return self._runner.loaded.stores[: 2 if self._runner.n_draft(sequence) else 1]

    def _lookup(self, sequence: Sequence, n_more: int = 0) -> Lookup:
        """What the model would reuse, and whether there is room in its draft's pool too."""
        key, salt = sequence.key, sequence.job.salt
        n_more = min(n_more, (self._runner.loaded.capacity or 2**62) - len(key))
        found = [store.lookup(key, max(n_more, 0), salt) for store in self._stores_for(sequence)]
        return found[0]._replace(
            n_reused=ranks.least(found[0].n_reused),
            fits=ranks.everywhere(all(each.fits for each in found)),
            fits_alone=ranks.everywhere(all(each.fits_alone for each in found)),
        )

    def _try_to_start(self, sequence: Sequence) -> None:
        runner = self._runner
        job, loaded = sequence.job, runner.loaded
        if not sequence.tokens:
            prompt = job.prompt or loaded.reader.read(job)
            vocabulary = loaded.stores[0].vocabulary
            sequence.begin(prompt, Sampler(job.args, prompt.tokenizer, vocabulary, self._entropy))
        if len(sequence.tokens) > (loaded.capacity or 2**62):
            raise runner.past_capacity()
        if self._follows_another(sequence):
            return
        while not (found := self._lookup(sequence, self._headroom(sequence))).fits:
            with self._budget.whole():
                if not self._lookup(sequence).fits_alone:
                    raise runner.past_pool(sequence)
            if self._budget.reclaim():
                continue
            if not runner.running():
                break  # Without the stored prefix, whose window takes room too, it may fit.
            if any(s.ready and s.number < sequence.number for s in self._contenders()):
                return
            runner.pause(max(runner.running(), key=by_age))
        self._start(sequence, found)

    def _contenders(self) -> list[Sequence]:
        return [s for s in self._runner.all.values() if s.job.model == self._runner.loaded.key]

    def _headroom(self, sequence: Sequence) -> int:
        return min(sequence.n_left, _HEADROOM) if self._runner.running() else 0

    def _follows_another(self, sequence: Sequence) -> bool:
        """Share what running requests have computed. True if one will soon have computed more."""
        shares = {
            other: n
            for other in self._runner.running()
            if other.job.salt == sequence.job.salt
            and (n := _n_common(sequence.prompt.key, other.prompt.key)) > other.n_kept
        }
        if not shares or not self._flags.prompt_cache_size:
            return False
        n_reused = self._lookup(sequence).n_reused
        for other, n in sorted(shares.items(), key=lambda share: -share[1]):
            if n - n_reused > _WORTH_SHARING:
                if other.n_fed < n:
                    other.marks[n] = True
                    return True
                other.keep(self._runner.tracks_of(other))
                n_reused = self._lookup(sequence).n_reused
        return False

    def _start(self, sequence: Sequence, found: Lookup) -> None:
        runner = self._runner
        stores, key, prompt = self._stores_for(sequence), sequence.key, sequence.prompt
        if (pool := stores[0].pool) is not None:
            self._budget.expect(pool, len(key) - found.n_reused)
        sequence.tracks = [store.open(key, sequence.job.salt) for store in stores]
        if not all(track.reserve_to(len(key)) for track in sequence.tracks):
            sequence.let_go()
            if runner.running():
                return
            sequence.tracks = [store.open(key[:1], sequence.job.salt) for store in stores]
            if not all(track.reserve_to(len(key)) for track in sequence.tracks):
                raise runner.past_pool(sequence)
        runner.waiting.remove(sequence)
        runner.prefilling.append(sequence)
        sequence.n_kept = sequence.n_fed
        # A copy outside a pool cannot always be trimmed, so it is stored where mlx-lm stores it.
        ends = [prompt.system_end] if pool is not None else prompt.segment_ends[:-1]
        worth = [end for end in ends if end - sequence.n_fed > _WORTH_SHARING]
        sequence.marks = {end: end == prompt.system_end for end in worth}
        if not sequence.started:
            self._announce(sequence, found)

    def _announce(self, sequence: Sequence, found: Lookup) -> None:
        n_reused, n_tokens, metrics = sequence.tracks[0].n_fed, len(sequence.tokens), self._metrics
        n_from_disk = max(n_reused - (found.n_reused - found.n_from_disk), 0)
        n_from_disk = min(n_from_disk, found.n_from_disk)
        metrics.prompt_tokens.inc(n_tokens)
        metrics.from_memory.inc(n_reused - n_from_disk)
        metrics.from_disk.inc(n_from_disk)
        log.info("%s: %s", sequence.job.name, reuse_line(n_reused, n_from_disk, n_tokens, found))
        parts = found.reason == "differs" or found.n_reused < found.n_matched < n_tokens - 1
        if parts and log.isEnabledFor(logging.DEBUG):
            near = sequence.tokens[max(found.n_matched - 16, 0) : found.n_matched + 16]
            log.debug("The prompt differs in %r", sequence.prompt.tokenizer.decode(near))
        sequence.started = True
        sequence.job.events.put(Started(n_reused))
