"""One cache object for a whole batch, which is all that the engine knows of a model's caches."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from operator import add
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import RotatingKVCache, can_trim_prompt_cache, trim_prompt_cache

from ..errors import CacheOverflowError, RollbackError
from ..model.cache import ModelCache
from ..model.host import leaves
from .attachment import Attachment
from .layers import model_caches_in

_ANY_DISTANCE = 2**31


class LateBits(NamedTuple):
    """Quantizing that begins only once a sequence has `start` tokens, as mlx-lm does it."""

    start: int
    group_size: int
    bits: int


class BatchCache(ABC):
    """All that a model remembers of some sequences, one in each row."""

    _model: Attachment
    _late_bits: LateBits | None

    @property
    @abstractmethod
    def offsets(self) -> list[int]:
        """How many tokens each row holds."""

    @property
    def most_drafts(self) -> int:
        """How many tokens a pass may add to its first, and trim() take back, changing no result."""
        late, (offset, *_) = self._late_bits, sorted(self.offsets, reverse=True)
        ends = [late.start] if late and offset < late.start else []
        if (limit := self._model.setup.reuse_limit) is not None:
            ends.append(limit)
        return max(min([self._rollback(), *(end - offset - 1 for end in ends)]), 0)

    @abstractmethod
    def _rollback(self) -> int: ...

    @property
    def replays(self) -> bool:
        """Whether trim() runs recurrent layers again."""
        return any(cache.slots.of_layer for cache in self._model_caches())

    @property
    def replays_together(self) -> bool:
        return all(cache.replays_together for cache in self._model_caches())

    def expect_prompt(self, n_tokens: int, grid: int) -> None:
        """For one row, which may have been opened on only a start of it. See ModelCache.grid."""
        for cache in self._model_caches():
            cache.grid = grid
            if cache.pooled and cache.prompts[0].end != n_tokens:
                cache.end_prompt(0, n_tokens, guessed=False)

    def checkpoints_until(self, stop: int) -> list[int]:
        """Where one row will store its recurrent state, from here up to an offset."""
        return [
            offset
            for cache in self._model_caches()
            if cache.pooled and cache.slots.of_layer and stop > cache.offsets[0]
            for offset in cache.kv.pool.checkpoint_offsets(cache.kv, stop - cache.offsets[0])
        ]

    def forward(
        self,
        tokens: mx.array,
        lengths: Sequence[int] | None = None,
        *,
        n_logits: int = 1,
        embeddings: mx.array | None = None,
    ) -> mx.array | None:
        """Feed `[rows, n]` tokens, and give the logits after the last `n_logits` of the `n`.

        Those are `[rows, n_logits, vocabulary]`, or None for 0. With `lengths`, only so many of
        each row's tokens count. `embeddings` stand in for the tokens' own.
        """
        more = {} if embeddings is None else {"input_embeddings": embeddings}
        logits = self._feed(tokens, lengths, n_logits, more)
        if not n_logits:
            return None
        return logits if n_logits == tokens.shape[1] else logits[:, -n_logits:]

    @abstractmethod
    def _feed(
        self, tokens: mx.array, lengths: Sequence[int] | None, n_logits: int, more: dict[str, Any]
    ) -> mx.array: ...

    @abstractmethod
    def pending(self) -> Any:
        """What to evaluate, so that all that was fed has been computed."""

    @abstractmethod
    def fork(self, rows: Sequence[int]) -> "BatchCache":
        """Copies of these rows, which share their pages and have no reservation."""

    @abstractmethod
    def join(self, other: Any) -> None:
        """Take over the one row of `other`, which must not be used again."""

    @abstractmethod
    def select(self, rows: Sequence[int]) -> None:
        """Keep only these rows of several."""

    @abstractmethod
    def trim(self, counts: Sequence[int]) -> None:
        """Take back so many tokens of each row."""

    @abstractmethod
    def as_list(self) -> list[Any]:
        """As the model takes it."""

    @abstractmethod
    def _model_caches(self) -> list[ModelCache]: ...

    def reserve(self, n_tokens: int) -> bool:
        """Make sure that every row can take so many more tokens. False if there is no room."""
        try:
            for cache in self._model_caches():
                cache.reserve(n_tokens)
        except CacheOverflowError:
            return False
        return True


class StepCache(BatchCache):
    """The usual case: kvcache holds all that the model keeps, and drives its steps."""

    def __init__(self, model: Attachment, cache: ModelCache, late_bits: LateBits | None) -> None:
        self._model, self.cache, self._late_bits = model, cache, late_bits

    @property
    def offsets(self) -> list[int]:
        return self.cache.offsets

    def _rollback(self) -> int:
        shape = self.cache.shape
        bounded = self.cache.slots.of_layer or any(r.bounded for r in shape.retentions)
        return shape.rollback if bounded or shape.recent else _ANY_DISTANCE

    def _feed(
        self, tokens: mx.array, lengths: Sequence[int] | None, n_logits: int, more: dict[str, Any]
    ) -> mx.array:
        cache, decoding = self.cache, n_logits == tokens.shape[1]
        cache.expect_padding(lengths)
        logits = self._model.forward(
            cache, tokens.astype(mx.uint32), not n_logits, decoding, **more
        )
        cache.expect_padding(None)
        if (
            (late := self._late_bits)
            and not cache.shape.quantized
            and cache.offsets[0] >= late.start
        ):
            cache.quantize(late.bits)
        return logits

    def pending(self) -> Any:
        return self.cache.pending()

    def fork(self, rows: Sequence[int]) -> "StepCache":
        return StepCache(self._model, self.cache.fork(rows), self._late_bits)

    def join(self, other: "StepCache") -> None:
        self.cache = ModelCache.join([self.cache, vars(other).pop("cache")])

    def select(self, rows: Sequence[int]) -> None:
        self.cache.select(rows)

    def trim(self, counts: Sequence[int]) -> None:
        self.cache.trim(counts)

    def as_list(self) -> list[Any]:
        return self._model.layers(self.cache)

    def _model_caches(self) -> list[ModelCache]:
        return [self.cache]


class ListCache(BatchCache):
    """For a model that keeps caches of mlx-lm's own, which can only be changed layer by layer."""

    def __init__(
        self, model: Attachment, caches: list[Any], n_tokens: int, late_bits: LateBits | None
    ) -> None:
        self._model, self._caches, self._late_bits = model, caches, late_bits
        self._offsets, self._merged = [n_tokens], False
        """A lone sequence keeps its own caches, since some models cannot run any other way."""

    @property
    def offsets(self) -> list[int]:
        return self._offsets

    def _rollback(self) -> int:
        # A stock ring can be trimmed only until it is full, and a batch only in all rows alike.
        rings = any(type(cache) is RotatingKVCache for cache in leaves(self._caches))
        if self._merged or rings or not can_trim_prompt_cache(self._caches):
            return 0
        return min((cache.shape.rollback for cache in self._model_caches()), default=_ANY_DISTANCE)

    def _feed(
        self, tokens: mx.array, lengths: Sequence[int] | None, n_logits: int, more: dict[str, Any]
    ) -> mx.array:
        n_rows, n_tokens = tokens.shape
        for cache in self._caches if lengths else ():
            cache.prepare(lengths=lengths, right_padding=[n_tokens - n for n in lengths or ()])
        logits = self._model.called((tokens,), {"cache": self._caches, **more}, not n_logits)
        for cache in self._caches if lengths else ():
            cache.finalize()
        if self._late_bits is not None:
            maybe_quantize_kv_cache(self._caches, *self._late_bits)
        self._offsets = [*map(add, self._offsets, lengths or [n_tokens] * n_rows)]
        return logits

    def pending(self) -> Any:
        return [cache.state for cache in self._caches]

    def fork(self, rows: Sequence[int]) -> "ListCache":
        first, *others = map(self._copy_of, rows)
        for other in others:
            first.join(other)
        return first

    def _copy_of(self, row: int) -> "ListCache":
        if self._merged:
            caches = [cache.extract(row) for cache in self._caches]
        else:
            caches = copy.deepcopy(self._caches)
        for cache in model_caches_in(caches) if self._model.pool is not None else ():
            cache.owned()  # Or the copy would take the original's reservation with it.
        return ListCache(self._model, caches, self._offsets[row], self._late_bits)

    def join(self, other: "ListCache") -> None:
        pairs = list(zip(self._caches, vars(other).pop("_caches"), strict=True))
        if self._merged:
            # The layers of one model make each change together, so the two must not alternate.
            joining = [cache.merge([cache]) for _, cache in pairs]
            for cache, theirs in zip(self._caches, joining, strict=True):
                cache.extend(theirs)
        else:
            self._caches = [cache.merge([cache, theirs]) for cache, theirs in pairs]
        self._offsets, self._merged = self._offsets + other.offsets, True

    def select(self, rows: Sequence[int]) -> None:
        for cache in self._caches:
            cache.filter(list(rows))
        self._offsets = [self._offsets[row] for row in rows]

    def trim(self, counts: Sequence[int]) -> None:
        n = counts[0]
        if set(counts) != {n} or (n and trim_prompt_cache(self._caches, n) != n):
            raise RollbackError(f"The model's cache cannot take back {list(counts)} tokens.")
        self._offsets = [offset - n for offset in self._offsets]

    def as_list(self) -> list[Any]:
        return self._caches

    def _model_caches(self) -> list[ModelCache]:
        return model_caches_in(self._caches)
