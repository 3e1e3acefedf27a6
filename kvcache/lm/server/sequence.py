"""A request's tokens, from its prompt to the end of its reply."""

from typing import Any

import mlx.core as mx

from .job import Job, Progress, Token
from .prompts import Prompt
from .sampling import Draw, Sampler
from .stores import Track

_LAST_PASS = 128  # For up to so many tokens, their logits cost less than another pass of the model.
_LARGE_CHUNK = 512


class Sequence:
    """Its tokens are all that it needs to go on, so its caches can be taken away at any time."""

    prompt: Prompt
    sampler: Sampler

    def __init__(self, job: Job, number: int) -> None:
        self.job = job
        self.number = number
        """In order of arrival, which is the order of priority."""
        self.ready = False
        """Whether the first rank has the prompt."""
        self.asked = False
        self.started = False
        self.held_back = False
        """It was paused, and no request has ended since. Going on now would soon pause it again."""
        self.careful = False
        """A step failed with it, so it runs alone and without a draft, and is not tried again."""
        self.tokens: list[int] = []
        self.finished = False
        self.tracks: list[Track] = []
        self.marks: dict[int, bool] = {}
        """Offsets at which to store the prompt on the way, and whether others branch there."""
        self.n_kept = 0
        """So many of its tokens were found in the store, or have been put there."""
        self._embeddings: tuple[int, mx.array] | None = None

    def begin(self, prompt: Prompt, sampler: Sampler) -> None:
        self.prompt, self.sampler, self.tokens = prompt, sampler, list(prompt.tokens)
        self._stops = prompt.stop_sequences.matcher()

    @property
    def key(self) -> list[int]:
        """What it is stored under."""
        if self.prompt.images is None:
            return self.tokens
        return self.prompt.images.cache_key + self.tokens[len(self.prompt.tokens) :]

    @property
    def n_fed(self) -> int:
        return min(track.n_fed for track in self.tracks)

    @property
    def n_generated(self) -> int:
        return len(self.tokens) - len(self.prompt.tokens)

    @property
    def n_left(self) -> int:
        return self.job.args.max_tokens - self.n_generated

    def send(self, token: int, draw: Draw | None) -> None:
        self.tokens.append(token)
        reason = "stop" if self._stops.advance(token) else None if self.n_left else "length"
        self.finished = reason is not None
        logprob: Any = 0.0
        top: Any = []
        if draw is not None:
            self.sampler.state = draw.state
            if draw.logprob is not None:
                logprob = draw.logprob.item()
            if draw.top_ids is not None and draw.top_logprobs is not None:
                columns: Any = draw.top_ids.tolist(), draw.top_logprobs.tolist()
                top = sorted(zip(*columns, strict=True), key=lambda pair: -pair[1])
        self.job.events.put(Token(token, logprob, top, reason))

    def prefill(self, most: int) -> bool:
        """Feed up to `most` tokens, stopping at a mark. After the last, send the next token."""
        start, end = self.n_fed, len(self.tokens)
        stop = min(end, start + most, *(mark for mark in self.marks if mark > start))
        if stop == end and end - start > _LAST_PASS:
            stop -= 1
        main, *drafts = self.tracks
        for track in drafts:
            if chunk := self.tokens[track.n_fed : stop]:
                track.prefill(mx.minimum(mx.array(chunk), track.store.vocabulary - 1))
        if chunk := self.tokens[main.n_fed : stop]:
            feed = main.feed if stop == end else main.prefill
            logits: Any = feed(mx.array(chunk), **self._images(main, stop))
        states = [cache.state for track in self.tracks for cache in track.caches]
        if stop < end:
            mx.eval(states)
            if stop - start >= _LARGE_CHUNK:
                mx.clear_cache()  # The next chunk's temporaries have other sizes.
            self.job.events.put(Progress(stop, end))
            return False
        draw = self.sampler.draw(logits[-1:], self.tokens, None, self.sampler.state)
        mx.eval(draw, states)
        self._embeddings = None
        self.send(draw.token.item(), draw)  # type: ignore[arg-type]
        return True

    def _images(self, track: Track, stop: int) -> dict[str, mx.array]:
        """The embeddings of the tokens up to `stop`, if the prompt has images."""
        images, start, key = self.prompt.images, track.n_fed, self.prompt.key
        if images is None or not (key[start:stop] < 0).any():
            return {}
        model, n_prompt = track.store.model, len(key)
        if self._embeddings is None:
            # Reuse may have ended inside an image, which can only be encoded whole.
            n_past = sum(first <= start for first in images.starts) - int(key[start] < 0)
            first = min(start, images.starts[n_past])
            rows = model.embed_inputs(
                mx.array(self.tokens[first:n_prompt]), pixel_values=images.pixel_values[n_past:]
            )
            if reply := self.tokens[n_prompt:]:
                rows = mx.concatenate([rows, model.embed_inputs(mx.array(reply))])
            self._embeddings = first, rows
        first, rows = self._embeddings
        return {"input_embeddings": rows[None, start - first : stop - first]}

    def keep(self, tracks: list[Track], shared: bool = False) -> None:
        for track in tracks:
            if track.n_fed:
                track.store.keep(track.caches, self.key[: track.n_fed], self.job.salt, shared)
        self.n_kept = min(track.n_fed for track in tracks)

    def let_go(self) -> None:
        self.tracks, self.marks, self._embeddings = [], {}, None
