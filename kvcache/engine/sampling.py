"""From logits to a token. Each sequence has a random state of its own, and never uses MLX's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..lm import filters
from .errors import RequestError
from .events import Logprob
from .request import Request

_COLDEST = 1e-4  # Below this temperature, scaled logits overflow half precision. It counts as 0.


class Draw(NamedTuple):
    """Lazy arrays. A draw that is thrown away leaves no trace in its sampler."""

    token: mx.array
    state: mx.array | None
    """The random state after it."""
    logprob: mx.array | None = None
    top_ids: mx.array | None = None
    top_logprobs: mx.array | None = None

    def reported(self) -> Logprob:
        value: Any = self.logprob
        top: Any = []
        if self.top_ids is not None and self.top_logprobs is not None:
            columns: Any = self.top_ids.tolist(), self.top_logprobs.tolist()
            top = sorted(zip(*columns, strict=True), key=lambda pair: -pair[1])
        return Logprob(value.item(), top)


@mx.compile
def _choose(logprobs: mx.array, coldness: mx.array, state: mx.array) -> tuple[mx.array, mx.array]:
    """MLX splits its own state in this way, so a seed gives the tokens that it gives in mlx-lm."""
    state, key = mx.random.split(state)
    return mx.random.categorical(logprobs * coldness, key=key), state


@mx.compile
def _masked(logits: mx.array, mask: mx.array) -> mx.array:
    bits = (mask[:, None] >> mx.arange(32, dtype=mx.int32)) & 1
    return mx.where(bits.flatten()[: logits.shape[-1]], logits, -mx.inf)


class Sampler:
    def __init__(self, request: Request, vocabulary: int, seed: int) -> None:
        self._settings = settings = request.sampling
        self._top_k = settings.top_k if settings.top_k < vocabulary else 0
        self._spared = [token for token in settings.xtc_spared if token < vocabulary]
        penalties = vars(request.penalties)
        self._processors = filters.make_logits_processors(**penalties)
        sizes = [n for name, n in penalties.items() if name.endswith("context_size")]
        self._n_context = max(sizes) if all(sizes) else 0
        self._n_top = request.logprobs and min(request.logprobs, vocabulary)
        self._matcher = request.constraint.matcher(vocabulary) if request.constraint else None
        self.constrained = self._matcher is not None
        """Then a draw needs the values of the tokens before it."""
        self.state = mx.random.key(seed) if settings.temperature >= _COLDEST else None
        """The random state after the last token that was sent."""
        self.plain = (
            self.state is None and self._n_top is None and not (self._processors or self._matcher)
        )
        """Whether the largest logit is all that the request wants."""

    def masks(self, guesses: Sequence[int] = ()) -> list[np.ndarray | None]:
        """For the next token, and after each guess up to the first that the constraint forbids."""
        if (matcher := self._matcher) is None:
            return [None] * (len(guesses) + 1)
        masks: list[np.ndarray | None] = [matcher.mask()]
        for guess in guesses:
            if not matcher.advance(guess):
                break
            masks.append(matcher.mask())
        matcher.rollback(len(masks) - 1)
        return masks

    def draw(
        self,
        logits: mx.array,
        sent: list[int],
        unsent: mx.array | None,
        state: mx.array | None,
        mask: np.ndarray | None,
    ) -> Draw:
        """`logits` is `[1, vocabulary]`, and follows the tokens `sent` and then `unsent`."""
        if self._processors:
            context = mx.array(sent[-self._n_context :], mx.uint32)
            context = context if unsent is None else mx.concatenate([context, unsent])
            for processor in self._processors:
                logits = processor(context, logits)
        if mask is not None:
            logits = _masked(logits, mx.array(mask))
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        if state is None:
            draw = Draw(mx.argmax(logprobs, axis=-1), None)
        else:
            draw = Draw(*self._sample(logprobs, state))
        if self._n_top is not None:
            draw = draw._replace(logprob=logprobs[0, draw.token])
        if self._n_top:
            ids = mx.argpartition(-logprobs[0], kth=self._n_top - 1)[: self._n_top]
            draw = draw._replace(top_ids=ids, top_logprobs=logprobs[0, ids])
        return draw

    def _sample(self, logprobs: mx.array, state: mx.array) -> tuple[mx.array, mx.array]:
        settings = self._settings
        if 0 < settings.top_p < 1:
            logprobs = filters.apply_top_p(logprobs, settings.top_p)
        if settings.min_p:
            logprobs = filters.apply_min_p(logprobs, settings.min_p)
        if settings.xtc_probability:
            logprobs, state = self._exclude_top_choices(logprobs, state)
        if self._top_k:
            logprobs = filters.apply_top_k(logprobs, self._top_k)
        return _choose(logprobs, mx.array(1 / settings.temperature, logprobs.dtype), state)

    def _exclude_top_choices(
        self, logprobs: mx.array, state: mx.array
    ) -> tuple[mx.array, mx.array]:
        """XTC: now and then, of the tokens above a threshold only the least likely stays."""
        settings, chances = self._settings, mx.softmax(logprobs, axis=-1)
        state, key = mx.random.split(state)
        least = mx.where(chances > settings.xtc_threshold, chances, mx.inf).min()
        excluded = (chances > least) & (mx.random.uniform(key=key) <= settings.xtc_probability)
        if self._spared:
            excluded[:, self._spared] = False
        return mx.where(excluded, -mx.inf, logprobs), state

    def accept(self, token: int, draw: Draw) -> None:
        self.state = draw.state
        if self._matcher is not None and not self._matcher.advance(token):
            raise RequestError("No token is left that both the constraint and `logit_bias` allow.")
