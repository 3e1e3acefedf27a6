"""One choice of a request: its tokens, from the prompt to the end of the reply."""

from collections.abc import Iterable
from typing import Any

import mlx.core as mx

from ..lm.batch_caches import BatchCache
from ..lm.driver import Driver
from . import ranks
from .events import Finished, FinishReason, Generated, Prefilling
from .messages import Submission
from .models import Loaded
from .sampling import Draw, Sampler

_LAST_PASS = 128  # For up to so many tokens, their logits cost less than another pass of the model.
_LARGE_CHUNK = 512
_UNLIMITED = 2**62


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
        """It was paused, and no request has ended since. Going on now would soon pause it again."""
        self.careful = False
        """A step failed with it, so it runs alone and without a draft, and is not tried again."""
        self.tokens: list[int] = []
        self.finished = False
        self.drivers: list[Driver] = []
        """While it runs: its model, and its draft if it uses one."""
        self.caches: list[BatchCache] = []
        """One for each of those, until a running batch takes them."""
        self.marks: dict[int, bool] = {}
        """Offsets at which to store the prompt on the way, and whether others branch there."""
        self.n_kept = 0
        """So many of its tokens were found in the store, or have been put there."""
        self._embeddings: tuple[int, mx.array] | None = None

    def begin(self, loaded: Loaded, seed: int) -> None:
        request, limits = self.request, loaded.limits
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
        if not self.request.images:
            return self.tokens
        return self.request.key.tolist() + self.tokens[len(self.request.tokens) :]

    @property
    def n_fed(self) -> int:
        return min((cache.offsets[0] for cache in self.caches), default=len(self.tokens) - 1)

    @property
    def n_generated(self) -> int:
        return len(self.tokens) - len(self.request.tokens)

    @property
    def n_left(self) -> int:
        return self._most_tokens - len(self.tokens)

    def send(self, drawn: Iterable[tuple[int, Draw | None]]) -> None:
        """Add tokens to the reply, as far as it goes. A plain sampler's need no draw."""
        event = Generated(self.choice, [], [])
        reason: FinishReason | None = None
        for token, draw in drawn:
            if draw is not None:
                self.sampler.accept(token, draw)
                if draw.logprob is not None:
                    event.logprobs.append(draw.reported())
            self.tokens.append(token)
            event.tokens.append(token)
            if reason := "stop" if self._stops_at(token) else None if self.n_left else "length":
                break
        self.tell(event)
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

    def open(self, drivers: list[Driver], n_tokens: int) -> bool:
        """Run, from what is stored of the first `n_tokens`. False if the rest has no room."""
        self.drivers, key = drivers, self.key[:n_tokens]
        self.caches = [self._open(driver, key) for driver in drivers]
        return self._make_room()

    def _open(self, driver: Driver, key: list[int]) -> BatchCache:
        cache = driver.open(key, self.request.namespace)
        while not ranks.everywhere((n := ranks.least(cache.offsets[0])) == cache.offsets[0]):
            cache = driver.open(key[: n + 1], self.request.namespace)
        return cache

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

    def prefill(self, most: int) -> mx.array | None:
        """Feed up to `most` tokens, stopping at a mark. After the last, give its logits."""
        start, end = self.n_fed, len(self.tokens)
        stop = min(end, start + most, *(mark for mark in self.marks if mark > start))
        if stop == end and end - start > _LAST_PASS:
            stop -= 1
        (main, *drafts), logits = self.caches, None
        for driver, cache in zip(self.drivers[1:], drafts, strict=True):
            if chunk := self.tokens[cache.offsets[0] : stop]:
                cache.forward(mx.minimum(mx.array([chunk]), driver.vocabulary - 1), n_logits=0)
        if chunk := self.tokens[main.offsets[0] : stop]:
            rows = self._image_rows(main.offsets[0], stop)
            logits = main.forward(mx.array([chunk]), n_logits=int(stop == end), embeddings=rows)
        if logits is not None:
            self._embeddings = None
            return logits[0]
        mx.eval([cache.pending() for cache in self.caches])
        if stop - start >= _LARGE_CHUNK:
            mx.clear_cache()  # The next chunk's temporaries have other sizes.
        self.tell(Prefilling(stop, end))
        return None

    def send_after_prefill(self, logits: mx.array) -> None:
        """The next token of this choice, and the first of each that forks from it."""
        choices, draws = [self, *self.forks], []
        for choice in choices:
            sampler, own = choice.sampler, mx.array(logits)  # Penalties assign to their argument.
            draws.append(sampler.draw(own, choice.tokens, None, sampler.state, *sampler.masks()))
        mx.eval(draws, [cache.pending() for cache in self.caches])
        for choice, draw in zip(choices, draws, strict=True):
            token: Any = draw.token.item()
            choice.send([(token, draw)])

    def _image_rows(self, start: int, stop: int) -> mx.array | None:
        """The embeddings of these tokens, if there are patches among them."""
        images, n_prompt = self.request.images, len(self.request.tokens)
        if not any(image.start < stop and start < image.stop for image in images):
            return None
        if self._embeddings is None:
            # Reuse may have ended inside an image, which can only be encoded whole.
            needed, driver = [image for image in images if image.stop > start], self.drivers[0]
            first, pixels = min(start, needed[0].start), [mx.array(x.pixels) for x in needed]
            rows = driver.embed(mx.array(self.tokens[first:n_prompt]), pixels)
            if reply := self.tokens[n_prompt:]:
                rows = mx.concatenate([rows, driver.embed(mx.array(reply))])
            self._embeddings = first, rows
        first, rows = self._embeddings
        return rows[None, start - first : stop - first]

    def keep(self, caches: list[BatchCache], row: int = 0, shared: bool = False) -> None:
        """Store what these hold of it."""
        for driver, cache in zip(self.drivers, caches, strict=True):
            if n_fed := cache.offsets[row]:
                driver.keep(cache, row, self.key[:n_fed], self.request.namespace, shared)
        self.n_kept = min(cache.offsets[row] for cache in caches)

    def let_go(self) -> None:
        self.drivers, self.caches, self.marks, self._embeddings = [], [], {}, None
