"""Where one model's caches come from, and where they go to be reused."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache

from ...errors import CacheOverflowError, RollbackError
from ...pool import Lookup, Pool
from .. import callers, private
from ..hooks import attachment_of
from ..prompt_cache import PromptCache
from ..seat import groups_in
from . import ranks

Caches = list[Any]
_PROBED_LENGTHS = 3, 30
_TOLERANCE = 0.05  # The two batches have one shape, so they round alike.


class LateBits(NamedTuple):
    """mlx-lm's --quantized-kv-start, --kv-group-size and --kv-bits."""

    start: int
    group_size: int
    bits: int


class Store:
    """For a model without a pool: each sequence has its own memory, and is stored as a copy."""

    pool: Pool | None = None

    def __init__(
        self,
        model: Any,
        vocabulary: int,
        stored: PromptCache,
        weights: Hashable = None,
        late_bits: LateBits | None = None,
    ) -> None:
        self.model, self.vocabulary = model, vocabulary
        self._stored, self._weights, self._late_bits = stored, weights, late_bits

    def batches(self) -> bool:
        """Whether a row's logits stay its own beside a longer row. Some models' masks forget it."""
        if self._late_bits is not None:
            return False
        try:
            alike, ragged = (self._beside(n_tokens) for n_tokens in _PROBED_LENGTHS)
            agrees = (mx.linalg.norm(ragged - alike) <= _TOLERANCE * mx.linalg.norm(alike)).item()
        except Exception:  # Such as a cache without merge(), or code that wants one offset.
            agrees = False
        return ranks.everywhere(bool(agrees))

    def _beside(self, n_tokens: int) -> mx.array:
        rows = [make_prompt_cache(self.model) for _ in range(2)]
        for caches, n in zip(rows, (_PROBED_LENGTHS[0], n_tokens), strict=True):
            self.model(mx.arange(1, n + 1)[None], cache=caches)
            mx.eval([cache.state for cache in caches])
        batch = [first.merge([first, second]) for first, second in zip(*rows, strict=True)]
        logits = self.model(mx.array([[1], [1]]), cache=batch)[0, 0].astype(mx.float32)
        mx.eval(logits, [cache.state for cache in batch])
        return logits - logits.mean()

    def lookup(self, key: list[int], n_more: int, salt: str | None) -> Lookup:
        """An upper bound on the reuse: whether a cache can be trimmed shows only in open()."""
        found = private.trie_of(self._stored).search((self._weights, salt), key[:-1])
        n = len(key) - 1 if found.exact is not None else found.common_prefix
        differs = found.longer is not None and len(found.longer) > n
        reason: Any = "whole" if n == len(key) - 1 else "differs" if differs else "new"
        return Lookup(n, n, reason, fits=True, fits_alone=True)

    def open(self, key: list[int], salt: str | None) -> "Track":
        caches, n_reused = self._open(key, salt)
        while not ranks.everywhere((n := ranks.least(n_reused)) == n_reused):
            caches, n_reused = self._open(key[: n + 1], salt)
        return Track(self, caches, n_reused)

    def _open(self, key: list[int], salt: str | None) -> tuple[Caches, int]:
        caches, rest = self._stored.fetch_nearest_cache((self._weights, salt), key)
        return caches or make_prompt_cache(self.model), len(key) - len(rest)

    def keep(self, caches: Caches, key: list[int], salt: str | None, shared: bool) -> None:
        """Store one row for reuse. The caches can go on."""
        kind = "system" if shared else "assistant"
        self._stored.insert_cache((self._weights, salt), key, self._copy(caches), cache_type=kind)

    def _copy(self, caches: Caches) -> Caches:
        return copy.deepcopy(caches)

    def reserve(self, caches: Caches, n_tokens: int) -> bool:
        """Make sure that every row can take so many more tokens."""
        return True

    def forward(self, inputs: mx.array, caches: Caches, **more: Any) -> mx.array:
        logits = self.model(inputs, cache=caches, **more)
        if self._late_bits is not None:
            maybe_quantize_kv_cache(caches, *self._late_bits)
        return logits


class PinningStore(Store):
    """For a model with a pool and some state of its own. Its stored copies pin their pages."""

    pool: Pool

    def __init__(self, model: Any, *args: Any) -> None:
        super().__init__(model, *args)
        attachment: Any = attachment_of(model)
        self._attachment, self.pool = attachment, attachment.pool

    def lookup(self, key: list[int], n_more: int, salt: str | None) -> Lookup:
        room = self.pool.lookup((), len(key) + n_more)
        return (
            super().lookup(key, n_more, salt)._replace(fits=room.fits, fits_alone=room.fits_alone)
        )

    def _copy(self, caches: Caches) -> Caches:
        copied = super()._copy(caches)
        groups_in(copied)[0].owned()  # Storing it ends its reservation, and not the original's.
        return copied

    def reserve(self, caches: Caches, n_tokens: int) -> bool:
        try:
            self.pool.reserve(groups_in(caches)[0].owned(), n_tokens)
        except CacheOverflowError:
            return ranks.everywhere(False)
        return ranks.everywhere(True)


class PooledStore(PinningStore):
    """The usual case: the pool finds, shares and evicts what is stored."""

    def lookup(self, key: list[int], n_more: int, salt: str | None) -> Lookup:
        return self._attachment.lookup(key, n_more, salt)

    def _open(self, key: list[int], salt: str | None) -> tuple[Caches, int]:
        return self._attachment.open(key, salt)

    def keep(self, caches: Caches, key: list[int], salt: str | None, shared: bool) -> None:
        if self._stored.max_size:
            self._attachment.release(caches, key, salt, shared=shared)


@dataclass(eq=False)
class Track:
    """One sequence in one model. A sequence that is drafted for has two."""

    store: Store
    caches: Caches
    """Empty while a batch holds the row."""
    n_fed: int

    def feed(self, tokens: mx.array, **more: Any) -> mx.array:
        """The logits, `[tokens, vocabulary]`."""
        logits = self.store.forward(tokens[None], self.caches, **more)
        self.n_fed += tokens.size
        return logits[0]

    @callers.prefilling
    def prefill(self, tokens: mx.array, **more: Any) -> None:
        self.feed(tokens, **more)

    def trim_to(self, n_tokens: int) -> None:
        if (extra := self.n_fed - n_tokens) > 0:
            if trim_prompt_cache(self.caches, extra) != extra:
                raise RollbackError("The model's own cache cannot take back a draft.")
            self.n_fed = n_tokens

    def reserve_to(self, n_tokens: int) -> bool:
        return self.store.reserve(self.caches, n_tokens - self.n_fed)
