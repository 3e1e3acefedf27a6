"""One choice of a request: its tokens, from the prompt to the end of the reply.

A GPU picks kernels by shape, so rounding follows how tokens are cut into passes. A repeated request
must therefore end its prompt in the same passes as the first time. One with a seed cuts all of its
prompt on a grid, and shares only rows that were cut in that way.

    any request    ... stored | chunk | chunk | tail | last      a repeat starts at `tail` or `last`
                                              ^ a hybrid's last checkpoint
    with a seed    | 512 | 512 | 512 | tail | last               only whole chunks are stored
"""

from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any

import mlx.core as mx

from ..lm.batch_caches import BatchCache
from ..lm.driver import Driver
from ..model.images import ImagePrompt
from . import ranks
from .device import DeviceWatch
from .drafts import NOTHING, ContextDrafter, Draft, Rate
from .errors import RequestError
from .events import Finished, FinishReason, Generated, Prefilling
from .messages import Submission
from .models import Loaded
from .sampling import Draw, Sampler

_GRID = 512
_UNLIMITED = 2**62
_DRAFT_MODEL_PRIOR = 0.7


class Sequence:
    """Its tokens are all that it needs to go on, so its caches can be taken away at any time."""

    sampler: Sampler

    def __init__(self, submission: Submission, choice: int, number: int) -> None:
        self.submission, self.choice = submission, choice
        self.request, self.tell = submission.request, submission.listener
        self.number = number
        """In order of arrival, which is the order of priority."""
        self.forks: list[Sequence] = []
        """The request's other choices, until this one has the prompt's logits for them."""
        self.started = False
        self.held_back = False
        """It found no room or was paused, and no request has ended since. So it is not tried."""
        self.careful = False
        """A step failed with it, so it runs alone and without a draft, and is not tried again."""
        self.tokens: list[int] = []
        self.finished = False
        self.failure: RequestError | None = None
        """Why it has finished in a batch, until its listener is told."""
        self.drivers: list[Driver] = []
        """While it runs: its model, and its draft if it uses one."""
        self.caches: list[BatchCache] = []
        """One for each of those, until a running batch takes them."""
        self.marks: dict[int, bool] = {}
        """Offsets at which to store the prompt on the way, and whether others branch there."""
        self.n_kept = 0
        """So many of its tokens were found in the store, or have been put there."""
        self.restoring: list[Future[int]] = []
        """While it waits: what the disk is adding to each of its models' pools."""
        self.grid = 0
        """With a seed, the length of every chunk."""
        self.namespace: Hashable = self.request.namespace
        self.drafter: ContextDrafter | None = None
        self.draft_rate = Rate(_DRAFT_MODEL_PRIOR)
        self.guessed: tuple[int, list[int]] = 0, []
        """The draft model's latest guesses, and the offset of the first."""
        self.images: ImagePrompt | None = None

    def begin(self, loaded: Loaded, seed: int, step_size: int) -> None:
        request, limits = self.request, loaded.limits
        if request.seed is not None:
            self.grid = min(_GRID, step_size)
            self.namespace = "seeded", self.grid, request.namespace
        elif request.n_draft and loaded.costs:
            self.drafter = ContextDrafter(request.ids)
        if request.images:
            self.images = ImagePrompt(loaded.drivers[0], request.tokens, request.images, self.grid)
        self.sampler = Sampler(request, limits.vocabulary, seed)
        self.tokens = list(request.tokens)
        wanted = len(self.tokens) + (request.max_tokens or _UNLIMITED)
        self._most_tokens = min(wanted, (limits.capacity or _UNLIMITED) + 1)  # The last is not fed.
        self._stops: dict[int, list[list[int]]] = {}
        for stop in filter(None, request.stop):
            self._stops.setdefault(stop[-1], []).append(list(stop))

    @property
    def key(self) -> list[int]:
        """What it is stored under."""
        if self.images is None:
            return self.tokens
        return self.images.key + self.tokens[len(self.request.tokens) :]

    @property
    def n_fed(self) -> int:
        return min((cache.offsets[0] for cache in self.caches), default=len(self.tokens) - 1)

    @property
    def n_generated(self) -> int:
        return len(self.tokens) - len(self.request.tokens)

    @property
    def n_left(self) -> int:
        return self._most_tokens - len(self.tokens)

    def draft(self, most: int) -> Draft:
        if self.drafter is None or self.finished:
            return NOTHING
        return self.drafter.draft(self.tokens, min(most, self.n_left - 1))

    def send(self, tokens: list[int], draw: Draw | None) -> None:
        """Add tokens to the reply, as far as it goes. A plain sampler's need no draw."""
        n_before = len(self.tokens)
        reason: FinishReason | None = None
        for token in tokens:
            self.tokens.append(token)  # First, since the cache may hold it already.
            if draw is not None:
                self.sampler.accept(token, draw)
            if reason := "stop" if self._stops_at(token) else None if self.n_left else "length":
                break
        sent = self.tokens[n_before:]
        self.tell(Generated(self.choice, sent, draw.reported()[: len(sent)] if draw else []))
        if reason is not None:
            self.finish(reason)

    def _stops_at(self, token: int) -> bool:
        return token in self._stops and any(
            len(stop) <= self.n_generated and self.tokens[-len(stop) :] == stop
            for stop in self._stops[token]
        )

    def finish(self, reason: FinishReason) -> None:
        if not self.finished:
            self.finished = True
            self.tell(Finished(self.choice, reason))

    def reusable(self, n_tokens: int) -> int:
        """How many of its first `n_tokens` may come from the store, or go there."""
        if self.grid:
            n_tokens = min(n_tokens, len(self.request.tokens) - 1)
        if self.images is not None:
            return self.images.hit_end(n_tokens)
        return n_tokens // self.grid * self.grid if self.grid else n_tokens

    @property
    def sought(self) -> list[int]:
        """What the store is asked for. Its last token is never reused."""
        return self.key[: self.reusable(len(self.tokens) - 1) + 1]

    def open(self, drivers: list[Driver], reuses: bool = True, guess: bool = False) -> bool:
        """Run, from what is stored in memory. False if the rest has no room."""
        self.drivers, key = drivers, self.sought if reuses else self.key[:1]
        self.caches = [self._open(driver, key, guess) for driver in drivers]
        self.restoring = []
        if self.images is not None:
            drivers[0].resume(self.images, self.caches[0])
        return self._make_room()

    def _open(self, driver: Driver, key: list[int], guess: bool) -> BatchCache:
        while True:
            cache = driver.open(key, self.namespace, guess)
            n_reused = self.reusable(ranks.least(cache.offsets[0]))
            if ranks.everywhere(n_reused == cache.offsets[0]):
                cache.expect_prompt(len(self.tokens), self.grid)
                return cache
            key = key[: n_reused + 1]

    def fork_from(self, other: "Sequence") -> bool:
        """Run, from another choice that has just been prefilled. False if there is no room."""
        self.drivers, self.caches = other.drivers, [cache.fork([0]) for cache in other.caches]
        self.n_kept = other.n_kept
        return self._make_room()

    def _make_room(self) -> bool:
        fits = all(cache.reserve(len(self.tokens) - cache.offsets[0]) for cache in self.caches)
        if not (fits := ranks.everywhere(fits)):
            self.let_go()
        return fits

    def next_stop(self, step_size: int) -> int:
        """Where the next pass of its prefill ends. After a pause, the reply is part of that."""
        stop = self._stop_for_text(step_size)
        return stop if self.images is None else self.images.chunk_end(self.n_fed, stop)

    def _stop_for_text(self, step_size: int) -> int:
        start, last = self.n_fed, len(self.request.tokens if self.grid else self.tokens) - 1
        if start >= last:
            return start + 1
        if self.grid:
            return min(start + self.grid, last)
        checkpoints = [n for cache in self.caches for n in cache.checkpoints_until(last)[-1:]]
        return min(last, start + step_size, *(n for n in (*self.marks, *checkpoints) if n > start))

    def prefill(self, stop: int) -> mx.array | None:
        """Feed up to next_stop(). After the last token, give its logits."""
        end = len(self.tokens)
        (main, *drafts), logits = self.caches, None
        for driver, cache in zip(self.drivers[1:], drafts, strict=True):
            if chunk := self.tokens[cache.offsets[0] : stop]:
                cache.forward(mx.minimum(mx.array([chunk]), driver.vocabulary - 1), n_logits=0)
        chunk = self.tokens[main.offsets[0] : stop]
        if chunk and self.images is not None and self.images.has_image(main.offsets[0], stop):
            self.drivers[0].feed(self.images, main, stop)
        elif chunk:
            decodes = stop == end or (self.grid and stop >= len(self.request.tokens))
            logits = main.forward(mx.array([chunk]), n_logits=int(decodes))
        return logits[0] if stop == end and logits is not None else None

    def wait(self) -> None:
        """For the passes that prefill() has started."""
        mx.eval([cache.pending() for cache in self.caches])
        self.tell(Prefilling(self.n_fed, len(self.tokens)))

    def send_after_prefill(self, logits: mx.array, watch: DeviceWatch) -> None:
        """The next token of this choice, and the first of each that forks from it."""
        choices = [self, *self.forks]
        draws = [c.sampler.draw(logits, c.tokens, None, c.sampler.state) for c in choices]
        mx.eval(draws, [cache.pending() for cache in self.caches])
        watch.confirm(draws[0].tokens)
        for choice, draw in zip(choices, draws, strict=True):
            tokens: Any = draw.tokens.tolist()
            choice.send(tokens, draw)

    def keep(self, caches: list[BatchCache], row: int = 0, shared: bool = False) -> None:
        """Store what these hold of it."""
        for driver, cache in zip(self.drivers, caches, strict=True):
            if 0 < (n_fed := cache.offsets[row]) == self.reusable(n_fed):
                driver.keep(cache, row, self.key[:n_fed], self.namespace, shared)
        self.n_kept = min(cache.offsets[row] for cache in caches)

    def let_go(self) -> None:
        self.drivers, self.caches, self.marks = [], [], {}
        self.guessed = 0, []
        for future in self.restoring:
            future.cancel()
        self.restoring = []
