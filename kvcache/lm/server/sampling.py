"""From logits to a token, with mlx-lm's samplers and a random state per seeded request."""

import random
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.sample_utils import make_logits_processors, make_sampler


class Draw(NamedTuple):
    """Lazy arrays. A draw that is thrown away leaves no trace in its sampler."""

    token: mx.array
    logprob: mx.array | None = None
    top_ids: mx.array | None = None
    top_logprobs: mx.array | None = None
    state: mx.array | None = None
    """MLX's random state after a seeded draw."""


def normalized(logits: mx.array) -> mx.array:
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


class Sampler:
    def __init__(self, args: Any, tokenizer: Any, vocabulary: int, entropy: random.Random) -> None:
        sampling, logits = args.sampling, args.logits
        special = [*tokenizer.encode("\n"), *tokenizer.eos_token_ids]
        self._sample = make_sampler(
            sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k if sampling.top_k < vocabulary else 0,
            min_p=sampling.min_p,
            xtc_probability=sampling.xtc_probability,
            xtc_threshold=sampling.xtc_threshold,
            xtc_special_tokens=[token for token in special if token < vocabulary],
        )
        self._processors = make_logits_processors(**vars(logits))
        sizes = [n for name, n in vars(logits).items() if name.endswith("context_size")]
        self._n_context = max(sizes) if all(sizes) else 0  # To mlx-lm, 0 means all.
        self._logprobs, self._n_top = args.logprobs, min(args.top_logprobs, vocabulary)
        self._entropy = entropy
        seeded = args.seed is not None and sampling.temperature
        self.state = mx.random.key(args.seed) if seeded else None
        """The state after the last token that was sent."""
        self.plain = not (
            sampling.temperature or self._processors or self._logprobs or self._n_top > 0
        )
        """Whether the largest logit is all that the request wants."""

    def draw(
        self, logits: mx.array, sent: list[int], unsent: mx.array | None, state: mx.array | None
    ) -> Draw:
        """`logits` is `[1, vocabulary]`, and follows the tokens `sent` and then `unsent`."""
        if self._processors:
            context = mx.array(sent[-self._n_context :], mx.uint32)
            context = context if unsent is None else mx.concatenate([context, unsent])
            for processor in self._processors:
                logits = processor(context, logits)
        logprobs = normalized(logits)
        if state is None:
            token = self._sample(logprobs)
        else:
            # mlx-lm's samplers take no key, so MLX's own state is lent to them.
            high, low = map(int, (state[0].item(), state[1].item()))  # type: ignore[arg-type]
            mx.random.seed(high << 32 | low)
            token, state = self._sample(logprobs), mx.random.state[0]  # type: ignore[index]
            mx.random.seed(self._entropy.getrandbits(64))
        draw = Draw(token, logprobs[0, token] if self._logprobs else None, state=state)
        if self._n_top > 0:
            ids = mx.argpartition(-logprobs[0], kth=self._n_top - 1)[: self._n_top]
            draw = draw._replace(top_ids=ids, top_logprobs=logprobs[0, ids])
        return draw
