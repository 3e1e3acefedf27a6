"""Prompt reuse that knows how far a ring can go back, and that uses a pool where there is one."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from mlx_lm.models.cache import LRUPromptCache

from ..spec.arguments import token_ids
from .attachment import Attachment
from .layer import KVCacheLayer, groups_in, leaves


def _fed(cache: Any) -> int | None:
    offset = getattr(cache, "offset", None)
    return offset if isinstance(offset, int) else None


def _can_keep(caches: list[Any], n_stored: int, n_kept: int) -> bool:
    """Whether every layer can be brought to hold exactly the first `n_kept` tokens."""
    for cache in leaves(caches):
        extra = (n_stored if _fed(cache) is None else cache.offset) - n_kept
        if extra < 0 or (extra and not cache.is_trimmable()):
            return False
    return all(group.can_trim(group.cache.offsets[0] - n_kept) for group in groups_in(caches))


def _keeping(caches: list[Any], n_stored: int, n_kept: int) -> list[Any]:
    caches = copy.deepcopy(caches)
    extras = [(n_stored if _fed(c) is None else c.offset) - n_kept for c in leaves(caches)]
    for cache, extra in zip(leaves(caches), extras, strict=True):
        if extra:
            cache.trim(extra)
    return caches


class PromptCache(LRUPromptCache):
    """mlx-lm's LRUPromptCache for attached models.

    It trims a stored cache only as far as all its layers can go, keeps the shorter entries that a
    ring cannot be trimmed back to, and always leaves a token to feed. The caches of a model
    attached with `max_bytes` go to its pool, which evicts by its own budget.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pooled: WeakValueDictionary[Hashable, Attachment] = WeakValueDictionary()

    def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
        attachment = self._pooled.get(model)
        if attachment is not None and attachment.pool is not None and (ids := _as_ids(tokens)):
            cache, n_reused = attachment.pool.open(ids, namespace=model)
            return (attachment.wrap(cache) if n_reused else None), tokens[n_reused:]

        limit = len(tokens) - 1
        while limit > 0:
            found = self._trie.search(model, tokens[:limit])
            candidates = [(found.exact, limit), (found.longer, found.common_prefix)]
            if found.shorter is not None:
                candidates.append((found.shorter, len(found.shorter)))
            for key, n_shared in candidates:
                if key is None:
                    continue
                stored = self._trie.get(model, key).prompt_cache
                # Speculative decoding stores a key with one token more than its caches hold.
                n_kept = min([n_shared, *filter(None, map(_fed, leaves(stored)))])
                if _can_keep(stored, len(key), n_kept):
                    return _keeping(stored, len(key), n_kept), tokens[n_kept:]
            limit = len(found.exact or found.shorter or ()) - 1
        return None, tokens

    def insert_cache(
        self,
        model: Any,
        tokens: list[int],
        prompt_cache: list[Any],
        *,
        cache_type: str = "assistant",
    ) -> None:
        groups = groups_in(prompt_cache)
        attachment = groups[0].attachment if len(groups) == 1 else None
        all_ours = all(isinstance(cache, KVCacheLayer) for cache in leaves(prompt_cache))
        if (
            attachment
            and attachment.pool is not None
            and groups[0].cache.pool is attachment.pool
            and all_ours
            and _as_ids(tokens) is not None
        ):
            self._publish(attachment, model, tokens, prompt_cache)
            return
        for group in groups:
            group.reserve_to(None)
        # The base class deletes the entries that a trimmable one extends. A wrapped ring cannot
        # stand in for those, so it is made to look untrimmable for the length of this call.
        for group in groups:
            group.hides_trim = group.cache.trimmable != group.cache.offsets
        try:
            super().insert_cache(model, tokens, prompt_cache, cache_type=cache_type)
        finally:
            for group in groups:
                group.hides_trim = False

    def _publish(
        self, attachment: Attachment, model: Any, tokens: list[int], caches: list[Any]
    ) -> None:
        assert attachment.pool is not None
        group = groups_in(caches)[0].extract(0)
        extra = max(group.cache.offsets[0] - len(tokens), 0)
        if group.can_trim(extra):
            group.trim(extra)
            attachment.pool.release(group.cache, tokens[: group.cache.offsets[0]], namespace=model)
            self._pooled[model] = attachment


def _as_ids(tokens: list[Any]) -> Sequence[int] | None:
    """The server puts other things than token ids in the key of a prompt with images."""
    try:
        return token_ids(tokens)
    except TypeError:
        return None
