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
    """Lazy arrays, for some positions in a row. One that is thrown away leaves no trace."""

    tokens: mx.array
    state: mx.array | None
    """The random state after it."""
    logprobs: mx.array | None = None
    top_ids: mx.array | None = None
    top_logprobs: mx.array | None = None

    def reported(self) -> list[Logprob]:
        if self.logprobs is None:
            return []
        values: Any = self.logprobs.tolist()
        if self.top_ids is None or self.top_logprobs is None:
            return [Logprob(value, []) for value in values]
        tops: Any = self.top_ids.tolist(), self.top_logprobs.tolist()
        return [
            Logprob(value, sorted(zip(*top, strict=True), key=lambda pair: -pair[1]))
            for value, *top in zip(values, *tops, strict=True)
        ]


@mx.compile
def _choose(logprobs: mx.array, coldness: mx.array, state: mx.array) -> tuple[mx.array, mx.array]:
    """MLX splits its own state in this way, so a seed gives the tokens that it gives in mlx-lm."""
    state, key = mx.random.split(state)
    return mx.random.categorical(logprobs * coldness, key=key), state


@mx.compile
def _masked(logits: mx.array, masks: mx.array) -> mx.array:
    bits = (masks[..., None] >> mx.arange(32, dtype=mx.int32)) & 1
    return mx.where(bits.flatten(1)[:, : logits.shape[-1]], logits, -mx.inf)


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
        self._vocabulary, self._problem = vocabulary, ""
        """Why the constraint gave up. accept() raises it, as a draw is part of a shared step."""
        self.state = mx.random.key(seed) if settings.temperature >= _COLDEST else None
        """The random state after the last token that was sent."""
        self.plain = (
            self.state is None and self._n_top is None and not (self._processors or self._matcher)
        )
        """Whether the largest logit is all that the request wants."""

    def draw(
        self, logits: mx.array, sent: list[int], unsent: mx.array | None, state: mx.array | None
    ) -> Draw:
        """From `[1, vocabulary]`, which follows the tokens `sent` and then `unsent`."""
        return self._draw(logits, sent, unsent, state, self._masks(()))

    def draw_along(self, logits: mx.array, sent: list[int], guesses: list[int]) -> Draw:
        """After `sent`, and after each guess up to the first that a constraint forbids.

        Each draw is the model's own, given the guesses before it. So the draws up to the first that
        differs from its guess have exactly the distribution of plain decoding.
        """
        masks = self._masks(guesses)
        n_draws = len(masks) or len(guesses) + 1
        unsent = mx.array(guesses[: n_draws - 1], mx.uint32) if self._processors else None
        return self._draw(logits[:n_draws], sent, unsent, self.state, masks)

    def _masks(self, guesses: Sequence[int]) -> list[np.ndarray]:
        if (matcher := self._matcher) is None:
            return []
        try:
            masks = [matcher.mask()]
            for guess in guesses:
                if not matcher.advance(guess):
                    break
                masks.append(matcher.mask())
        except RequestError as error:
            self._problem = self._problem or str(error)
            return [np.full(-(-self._vocabulary // 32), -1, np.int32)]
        matcher.rollback(len(masks) - 1)
        return masks

    def _draw(
        self,
        logits: mx.array,
        sent: list[int],
        unsent: mx.array | None,
        state: mx.array | None,
        masks: list[np.ndarray],
    ) -> Draw:
        if self._processors:
            context = mx.array(sent[-self._n_context :], mx.uint32)
            context = context if unsent is None else mx.concatenate([context, unsent])
            ends = enumerate(range(context.size - len(logits) + 1, context.size + 1))
            logits = mx.concatenate(
                [self._penalized(logits[i, None], context[:n]) for i, n in ends]
            )
        if masks:
            logits = _masked(logits, mx.array(np.stack(masks)))
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        if state is None:
            draw = Draw(mx.argmax(logprobs, axis=-1), None)
        else:
            draw = Draw(*self._sample(logprobs, state))
        if self._n_top is not None:
            draw = draw._replace(logprobs=logprobs[mx.arange(len(logits)), draw.tokens])
        if self._n_top:
            ids = mx.argpartition(-logprobs, kth=self._n_top - 1)[:, : self._n_top]
            draw = draw._replace(top_ids=ids, top_logprobs=mx.take_along_axis(logprobs, ids, 1))
        return draw

    def _penalized(self, logits: mx.array, context: mx.array) -> mx.array:
        for processor in self._processors:
            logits = processor(context, logits)
        return logits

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
        least = mx.where(chances > settings.xtc_threshold, chances, mx.inf).min(-1, keepdims=True)
        applies = mx.random.uniform(shape=least.shape, key=key) <= settings.xtc_probability
        excluded = (chances > least) & applies
        if self._spared:
            excluded[:, self._spared] = False
        return mx.where(excluded, -mx.inf, logprobs), state

    def accept(self, token: int, draw: Draw) -> None:
        self.state = draw.state
        if self._problem:
            raise RequestError(self._problem)
        if self._matcher is not None and not self._matcher.advance(token):
            raise RequestError("No token is left that both the constraint and `logit_bias` allow.")
