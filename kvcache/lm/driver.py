"""A model as the engine drives it: one cache object for a whole batch, and what is stored of it.

Nothing else that the engine uses knows of attachments, or of mlx-lm's lists of layer caches.
"""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import can_trim_prompt_cache, make_prompt_cache, trim_prompt_cache

from ..errors import CacheOverflowError, RollbackError
from ..pool import Lookup, Pool
from . import callers, private, weights
from .attachment import attach, detach
from .hooks import attachment_of
from .layer import KVCacheLayer
from .prompt_cache import PromptCache
from .seat import groups_in, leaves

POOL_OPTIONS = {"max_bytes", "disk", "disk_bytes"}
_ANY_DISTANCE = 2**31


class LateBits(NamedTuple):
    """Quantizing that begins only once a sequence has `start` tokens, as mlx-lm does it."""

    start: int
    group_size: int
    bits: int


class Copies:
    """The prompts that are stored outside any pool, of all models. With `most` 0, none anywhere."""

    def __init__(self, most: int) -> None:
        self.most, self.entries = most, PromptCache(most)

    @property
    def nbytes(self) -> int:
        return self.entries.nbytes

    def shrink(self, n_bytes: int) -> None:
        self.entries.trim_to(n_bytes=max(n_bytes, 1))  # 0 would empty the pools too.


class BatchCache:
    """All that a model remembers of some sequences, one in each row."""

    def __init__(self, driver: "Driver", caches: list[Any], offsets: list[int], merged: bool):
        self._driver, self.caches = driver, caches
        self.offsets = offsets
        """How many tokens each row holds."""
        self._merged = merged
        """A lone sequence keeps its own caches, since some models cannot run any other way."""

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
        n_rows, n_tokens = tokens.shape
        more = {} if embeddings is None else {"input_embeddings": embeddings}
        for cache in self.caches if lengths else ():
            cache.prepare(lengths=lengths, right_padding=[n_tokens - n for n in lengths or ()])
        logits = self._feed(tokens, more) if n_logits else self._prefill(tokens, more)
        for cache in self.caches if lengths else ():
            cache.finalize()
        self.offsets = list(map(int.__add__, self.offsets, lengths or [n_tokens] * n_rows))
        return logits if logits is None or n_logits == n_tokens else logits[:, -n_logits:]

    def _feed(self, tokens: mx.array, more: dict[str, mx.array]) -> mx.array:
        logits = self._driver.model(tokens, cache=self.caches, **more)
        if (late_bits := self._driver.late_bits) is not None:
            maybe_quantize_kv_cache(self.caches, *late_bits)
        return logits

    @callers.prefilling
    def _prefill(self, tokens: mx.array, more: dict[str, mx.array]) -> None:
        self._feed(tokens, more)

    def pending(self) -> Any:
        """What to evaluate, so that all that was fed has been computed."""
        return [cache.state for cache in self.caches]

    def fork(self, rows: Sequence[int]) -> "BatchCache":
        """Copies of these rows, which share their pages and have no reservation."""
        first, *others = map(self._copy_of, rows)
        for other in others:
            first.join(other)
        return first

    def _copy_of(self, row: int) -> "BatchCache":
        if self._merged:
            caches = [cache.extract(row) for cache in self.caches]
        else:
            caches = copy.deepcopy(self.caches)
        for group in groups_in(caches) if self._driver.pool is not None else ():
            group.owned()  # Or the copy would take the original's reservation with it.
        return BatchCache(self._driver, caches, [self.offsets[row]], merged=False)

    def join(self, other: "BatchCache") -> None:
        """Take over the one row of `other`, which must not be used again."""
        pairs = list(zip(self.caches, other.caches, strict=True))
        if self._merged:
            # The layers of one model make each change together, so the two must not alternate.
            joining = [cache.merge([cache]) for _, cache in pairs]
            for cache, theirs in zip(self.caches, joining, strict=True):
                cache.extend(theirs)
        else:
            self.caches = [cache.merge([cache, theirs]) for cache, theirs in pairs]
        self.offsets, self._merged, other.caches = self.offsets + other.offsets, True, []

    def select(self, rows: Sequence[int]) -> None:
        """Keep only these rows of several."""
        for cache in self.caches:
            cache.filter(list(rows))
        self.offsets = [self.offsets[row] for row in rows]

    def trim(self, counts: Sequence[int]) -> None:
        """Take back so many tokens of each row."""
        n = counts[0]
        if set(counts) != {n} or (n and trim_prompt_cache(self.caches, n) != n):
            raise RollbackError(f"The model's cache cannot take back {list(counts)} tokens.")
        self.offsets = [offset - n for offset in self.offsets]

    def reserve(self, n_tokens: int) -> bool:
        """Make sure that every row can take so many more tokens. False if there is no room."""
        if (pool := self._driver.pool) is not None:
            try:
                pool.reserve(groups_in(self.caches)[0].owned(), n_tokens)
            except CacheOverflowError:
                return False
        return True


class Driver:
    """Attaches a model until close(), to a pool if `pool_options` are given and it can have one.

    `options` are attach()'s. The pool's own among them make a pool a must.
    """

    def __init__(
        self,
        model: Any,
        options: dict[str, Any],
        pool_options: dict[str, Any] | None,
        copies: Copies,
        late_bits: LateBits | None = None,
    ) -> None:
        self.model, self._copies = model, copies
        self.vocabulary: int = model(mx.array([[0]]), cache=make_prompt_cache(model)).shape[-1]
        pooled = pool_options is not None and self._attach_to_pool(options, pool_options)
        if not pooled:
            self._report = attach(model, **options)
        self._attachment: Any = attachment_of(model)
        self.pool: Pool | None = self._attachment.pool
        self.late_bits = None if pooled else late_bits
        self.stores_copies = not self._attachment.reuses
        """Without a pool, or with some state of the model's own. Then the copies pin pages."""
        self._weights = weights.digest(model) if self.stores_copies else None
        bounded = self._report.n_layers and self._attachment.layout.first_global is not None
        self.capacity: int | None = self._attachment.capacity if bounded else None
        """The most tokens in a row."""

    def _attach_to_pool(self, options: dict[str, Any], pool_options: dict[str, Any]) -> bool:
        required = bool(options.keys() & POOL_OPTIONS)
        try:
            self._report = attach(self.model, **options | pool_options)
        except ValueError:
            if required:
                raise
            return False
        attachment: Any = attachment_of(self.model)
        return required or attachment.reuses

    def __str__(self) -> str:
        return str(self._report)

    def close(self) -> None:
        detach(self.model)

    @property
    def rollback(self) -> int:
        """How many tokens a cache can always take back."""
        caches = make_prompt_cache(self.model)
        if not can_trim_prompt_cache(caches):
            return 0
        groups = groups_in(caches)
        plain = all(isinstance(c, KVCacheLayer) and c.view.window is None for c in leaves(caches))
        return _ANY_DISTANCE if plain or not groups else groups[0].cache.options["rollback"]

    def embed(self, tokens: mx.array, images: Sequence[mx.array] = ()) -> mx.array:
        """`[tokens, width]`, with the rows of each whole image in the place of its patches."""
        return self.model.embed_inputs(tokens, **({"pixel_values": images} if images else {}))

    def new_cache(self) -> BatchCache:
        """One empty row."""
        return BatchCache(self, make_prompt_cache(self.model), [0], merged=False)

    def lookup(self, key: list[int], n_more: int, namespace: Hashable) -> Lookup:
        """Pool.lookup(). For copies it is an upper bound: only open() shows what can be trimmed."""
        if not self.stores_copies:
            return self._attachment.lookup(key, n_more, namespace)
        trie = private.trie_of(self._copies.entries)
        found = trie.search((self._weights, namespace), key[:-1])
        n = len(key) - 1 if found.exact is not None else found.common_prefix
        differs = found.longer is not None and len(found.longer) > n
        reason: Any = "whole" if n == len(key) - 1 else "differs" if differs else "new"
        if self.pool is None:
            return Lookup(n, n, reason, fits=True, fits_alone=True)
        room = self.pool.lookup((), len(key) + n_more)
        return Lookup(n, n, reason, room.fits, room.fits_alone)

    def open(self, key: list[int], namespace: Hashable) -> BatchCache:
        """One row, with the longest stored prefix of a prompt short of its last token."""
        if self.stores_copies:
            caches, rest = self._copies.entries.fetch_nearest_cache((self._weights, namespace), key)
            caches, n_reused = caches or make_prompt_cache(self.model), len(key) - len(rest)
        else:
            caches, n_reused = self._attachment.open(key, namespace)
        return BatchCache(self, caches, [n_reused], merged=False)

    def keep(
        self, cache: BatchCache, row: int, key: list[int], namespace: Hashable, shared: bool
    ) -> None:
        """Store a row for reuse, under the tokens that it holds. The cache can go on."""
        if not self._copies.most:
            return
        caches = cache.fork([row]).caches
        if self.stores_copies:
            kind = "system" if shared else "assistant"
            name = self._weights, namespace
            self._copies.entries.insert_cache(name, key, caches, cache_type=kind)
        else:
            self._attachment.release(caches, key, namespace, shared=shared)
