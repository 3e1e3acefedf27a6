"""Prompt reuse that knows how far each layer can go back, and uses a pool where there is one."""

import copy
import time
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import LRUPromptCache

from ..errors import CacheOverflowError
from ..model import pipeline
from ..model.cache import ModelCache
from ..model.host import leaves
from ..model.layers import LayerCache
from ..model.weights import Weights, is_reusable
from ..pool import Pool
from ..spec.arguments import token_ids
from ..spec.recurrence import NEAR
from . import stock_rows
from .attachment import Attachment, attachments
from .layers import model_caches_in

_owners: "WeakKeyDictionary[Pool, dict[Hashable, object]]" = WeakKeyDictionary()
"""Which PromptCache has each of a pool's namespaces."""


def _fed(cache: Any) -> int | None:
    offset = getattr(cache, "offset", None)
    return offset if isinstance(offset, int) else None


def _can_keep(caches: list[Any], n_stored: int, n_kept: int) -> bool:
    """Whether every layer can be brought to hold exactly the first `n_kept` tokens."""
    for cache in leaves(caches):
        extra = (n_stored if _fed(cache) is None else cache.offset) - n_kept
        if extra < 0 or (extra and not cache.is_trimmable()):
            return False
    return all(
        not own.mid_step and own.reusable() and own.can_trim(own.offsets[0] - n_kept)
        for own in model_caches_in(caches)
    )


def _keeping(caches: list[Any], n_stored: int, n_kept: int) -> list[Any]:
    caches = copy.deepcopy(caches)
    extras = [(n_stored if _fed(c) is None else c.offset) - n_kept for c in leaves(caches)]
    for cache, extra in zip(leaves(caches), extras, strict=True):
        if extra:
            cache.trim(extra)
    for own in model_caches_in(caches):
        own.mark_fetched()
    return caches


class PromptCache(LRUPromptCache):
    """mlx-lm's LRUPromptCache for attached models.

    It trims a stored cache only as far as all its layers can go, keeps the shorter entries that
    they cannot be trimmed back to, always leaves a token to feed, and forgets what other weights
    made. The caches of a model attached with `max_bytes` go to its pool, which evicts by its own
    budget.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._models: WeakValueDictionary[Hashable, Attachment] = WeakValueDictionary()
        self._keys: WeakKeyDictionary[Pool, set[Hashable]] = WeakKeyDictionary()
        self._identity = object()
        self._emptied_at = 0

    def _namespace(self, pool: Any, model: Hashable) -> Hashable:
        """The key itself for the first PromptCache to use it, and where prompts are to last."""
        self._keys.setdefault(pool, set()).add(model)
        owner = _owners.setdefault(pool, {}).setdefault(model, self._identity)
        return model if pool.disk or owner is self._identity else (self._identity, model)

    def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
        """The ranks of a pipeline must all call this. They get the longest hit that each has."""
        caches, rest = self._fetch(model, tokens)
        n_reused = len(tokens) - len(rest)
        while any(each.profile.piped for each in attachments()):
            least, most = pipeline.extremes(n_reused)
            if least == most:
                return caches, tokens[n_reused:]
            if n_reused > least:
                caches, rest = self._fetch(model, tokens[: least + 1])
                n_reused = least + 1 - len(rest)
        return caches, rest

    def _fetch(self, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
        self._drop_outdated(model)
        stored, n_stored, n_kept = self._nearest_entry(model, tokens)
        ids = _as_ids(tokens)
        attachment = self._known(model) or (self._on_disk(model, ids) if ids else None)
        if ids and attachment is not None and attachment.attached and attachment.reuses:
            namespace = self._namespace(attachment.pool, model)
            if not n_kept or attachment.lookup(ids, 0, namespace).n_reused >= n_kept:
                opened = attachment.open(ids, namespace)
                caches, n_reused = attachment.layers(opened), opened.offsets[0]
                # An empty cache that knows where its prompt branches off takes a checkpoint there.
                if n_reused or (
                    attachment.setup.recurrence
                    and attachment.lookup(ids, 0, namespace).n_matched > NEAR
                ):
                    return caches, tokens[n_reused:]
        runners = filter(None, (own.runner for own in model_caches_in(stored)))
        if not n_kept or not all(runner.setup.may_reuse(len(tokens)) for runner in runners):
            return None, tokens
        caches = _keeping(stored, n_stored, n_kept)
        for own in model_caches_in(caches):
            owner = own.runner
            if owner and owner.pool and owner.has_more(caches):
                with suppress(CacheOverflowError, ValueError):  # No room, or another format.
                    own.relocate(owner.pool)
        return caches, tokens[n_kept:]

    def _known(self, model: Hashable) -> Attachment | None:
        """A key's model, which may have been attached again with the same pool."""
        if (known := self._models.get(model)) is not None and known.attached:
            return known
        return next(
            (a for a in attachments() if a.pool and model in self._keys.get(a.pool, ())), None
        )

    def _on_disk(self, model: Hashable, ids: Sequence[int]) -> Attachment | None:
        """Before any insertion, a key can only be known from what an earlier process stored."""
        lasting = [each for each in attachments() if "disk" in each.options and each.reuses]
        found = [each for each in lasting if each.lookup(ids, 0, model).n_reused]
        if len(found) != 1:
            return None
        self._models[model] = found[0]
        return found[0]

    def _nearest_entry(self, model: Any, tokens: list[int]) -> tuple[list[Any], int, int]:
        """Stored caches, the length of their key, and how many of their tokens can be used."""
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
                    return stored, len(key), n_kept
            limit = len(found.exact or found.shorter or ()) - 1
        return [], 0, 0

    def _drop_outdated(self, model: Any) -> None:
        """Entries under this key from other weights, and any that keep an unused pool alive."""
        pools = [each.pool for each in attachments()]

        def outdated(own: ModelCache, key: Any) -> bool:
            if own.pooled and own.kv.pool not in pools:
                return True
            return key == model and not own.reusable()

        for key, tokens in [entry for order in self._lru._lrus.values() for entry in order]:  # noqa: SLF001
            entry = self._trie.get(key, tokens)
            stale = key == model and not _stock_rows_reusable(entry.prompt_cache)
            if stale or any(outdated(own, key) for own in model_caches_in(entry.prompt_cache)):
                self._lru.remove(key, tokens)
                self._trie.pop(key, tokens)
                self._n_bytes -= entry.nbytes
                self._n_bytes_by_type[entry.cache_type] -= entry.nbytes

    def insert_cache(
        self,
        model: Any,
        tokens: list[int],
        prompt_cache: list[Any],
        *,
        cache_type: str = "assistant",
    ) -> None:
        self._drop_outdated(model)
        ours = model_caches_in(prompt_cache)
        for origin in filter(None, (origin for own in ours for origin in own.kv.origins)):
            # Asked for now, the weights' name outlasts the model.
            if origin.since < self._emptied_at or not (
                is_reusable(origin) and origin.named().reusable
            ):
                return
        attachment = self._attachment_for(model, ours[0]) if len(ours) == 1 else None
        if attachment is not None:
            self._models[model] = attachment
            # Another model may still have the weights that a file names.
            if not attachment.follow_weights().made(ours[0].kv.origins[0]):
                return
            alone = not attachment.has_more(prompt_cache)
            if alone and attachment.reuses and _as_ids(tokens) is not None:
                namespace, shared = self._namespace(attachment.pool, model), cache_type == "system"
                if (
                    attachment.release_list(prompt_cache, tokens, namespace, shared)
                    or ours[0].pooled
                ):
                    return
        self._insert_entry(model, list(tokens), prompt_cache, cache_type)

    def _attachment_for(self, model: Any, own: ModelCache) -> Attachment | None:
        """A cache from a file has none of its own, but names its weights."""
        for known in (own.runner, self._known(model)):
            if known is not None and known.attached:
                return known
        if (origin := own.kv.origins[0]) is None or origin.weights is None:
            return None
        fitting = [each for each in attachments() if each.pool and each.weights.made(origin)]
        return fitting[0] if len(fitting) == 1 else None

    def _insert_entry(self, model: Any, tokens: list[int], caches: list[Any], kind: str) -> None:
        if any(own.mid_step for own in model_caches_in(caches)):
            return
        caches = copy.deepcopy(caches)  # The caller's own may go on.
        ours = model_caches_in(caches)
        if not (ours or stock_rows.origins(caches)):  # A batch makes new caches for its rows.
            stock_rows.note(caches, filter(None, (each.stock_weights for each in attachments())))
        if not (_stock_rows_reusable(caches) and _is_finite(caches)):
            return
        for own in ours:
            own.reserve(0)
            if own.pooled and own.runner and own.runner.has_more(caches):
                own.relocate(None)  # The pool could not evict it.
            own.compact()
        super().insert_cache(model, tokens, caches, cache_type=kind)

    def trim_to(self, *, n_sequences: int | None = None, n_bytes: int | None = None) -> None:
        """As in LRUPromptCache. A limit of 0 or less also takes its prompts out of the pools.

        `n_sequences=0` deletes them from the disk too. A limit on bytes is one on memory.
        """
        for_good = n_sequences is not None and n_sequences <= 0
        if for_good or (n_bytes is not None and n_bytes <= 0):
            for pool, keys in list(self._keys.items()):
                for model in list(keys):
                    pool.clear(self._namespace(pool, model), disk=for_good)
        if for_good or n_bytes == 0:
            self._emptied_at = time.time_ns()
            for each in attachments():
                Weights.read_again(each.model)
        super().trim_to(n_sequences=n_sequences, n_bytes=n_bytes)


def _stock_rows_reusable(caches: list[Any]) -> bool:
    return all(map(is_reusable, stock_rows.origins(caches)))


def _is_finite(caches: list[Any]) -> bool:
    """This waits for the device, and so also raises any error of its work."""

    def flawed(tree: Any) -> bool:
        arrays = [x for x in dict(tree_flatten(tree)).values() if isinstance(x, mx.array)]
        return bool(sum((x * 0).sum() for x in arrays if mx.issubdtype(x.dtype, mx.inexact)))

    for own in model_caches_in(caches):
        rows = product(range(len(own.shape.views)), range(own.n_rows))
        if flawed(own.state.arrays) or any(flawed(own.kv.read(*place)) for place in rows):
            return False
    stock = (c for c in leaves(caches) if c is not None and not isinstance(c, LayerCache))
    return not any(flawed(c.state) for c in stock if getattr(c, "offset", True))


def _as_ids(tokens: list[Any]) -> Sequence[int] | None:
    """The server puts other things than token ids in the key of a prompt with images."""
    try:
        return token_ids(tokens)
    except TypeError:
        return None
