"""A model as the engine drives it, and what is stored of its sequences."""

from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from ..model.images import ImagePrompt, Vision
from ..model.weights import digest
from ..pool import Lookup, Pool
from . import hosts, private
from .attachment import Attachment, attach, detach
from .batch_caches import BatchCache, LateBits, ListCache, StepCache
from .embedded import Embedded
from .hooks import attachment_of
from .layers import model_caches_in
from .loading import Tower
from .prompt_cache import PromptCache

POOL_OPTIONS = {"max_bytes", "disk", "disk_bytes"}


class Copies:
    """The prompts that are stored outside any pool, of all models. With `most` 0, none anywhere."""

    def __init__(self, most: int) -> None:
        self.most, self.entries = most, PromptCache(most)

    @property
    def nbytes(self) -> int:
        return self.entries.nbytes

    def shrink(self, n_bytes: int) -> None:
        self.entries.trim_to(n_bytes=max(n_bytes, 1))  # 0 would empty the pools too.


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
        self.model, self._copies, self._no_images = model, copies, ""
        self._embeds = hasattr(model, "embed_inputs")
        text = hosts.language_model_of(model)
        output = text(mx.array([[0]]), cache=make_prompt_cache(text))
        self.vocabulary: int = getattr(output, "logits", output).shape[-1]
        pooled = pool_options is not None and self._attach_to_pool(options, pool_options)
        if not pooled:
            self._report = attach(model, **options)
        self._attachment: Attachment = attachment_of(model)
        self._attachment.watches = False  # Nobody else has this model.
        if text is not model and not self._attachment.holds_all:
            self.close()
            raise ValueError(f"A model of mlx-vlm's cannot be served on caches of its own. {self}")
        self.pool: Pool | None = self._attachment.pool
        self.late_bits = None if pooled else late_bits
        self.stores_copies = not self._attachment.reuses
        """Without a pool, or with some state of the model's own. Then the copies pin pages."""
        self._weights = digest(model) if self.stores_copies else None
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
    def holds_all(self) -> bool:
        return self._attachment.holds_all

    @property
    def keeps_guesses(self) -> bool:
        """A copy outside a pool would push out a real prompt."""
        return bool(self._copies.most) and not self.stores_copies

    def shape(self) -> str:
        """All that the time of a pass depends on, besides the device."""
        model = self._attachment
        weights: Any = tree_flatten(self.model.parameters())
        stored = (model.layout.options(), model.sample().target) if model.setup.stores else None
        sizes = [(name, x.shape, x.dtype) for name, x in weights]
        name, args = model.model_class.__module__, getattr(self.model, "args", None)
        return repr(
            (name, vars(args) if args else None, sizes, stored, self.pool is None, self.late_bits)
        )

    def why_uncaptured(self) -> str:
        """Why decoding passes run plainly, or "" if they are traces. The first call probes."""
        return self._attachment.captured()[1]

    def take_images(self, tower: Tower) -> str:
        """Gives the reason if the model should take images and cannot."""
        self._no_images = tower.join(self._attachment)
        return self._no_images

    def vision(self) -> Vision:
        if self._no_images:
            raise ValueError(f"The model takes no images. {self._no_images}")
        return Embedded(self.model) if self._embeds else self._attachment.vision()

    def resume(self, prompt: ImagePrompt, cache: Any) -> None:
        """For what open() gave."""
        if isinstance(cache, StepCache):
            prompt.resume(own := cache.cache)
            if self.pool is not None:
                self.pool.end_prompt(own.owned(), own.prompts[0].end, branches=prompt.branches)

    def feed(self, prompt: ImagePrompt, cache: Any, stop: int) -> None:
        prompt.feed(self, cache if self._embeds else cache.cache, stop)

    def new_cache(self) -> BatchCache:
        """One empty row."""
        model = self._attachment
        if model.holds_all:
            return StepCache(model, model.new_cache(), self.late_bits)
        return ListCache(model, make_prompt_cache(self.model), 0, self.late_bits)

    def prefetch(self, key: list[int], n_more: int, namespace: Hashable) -> Future[int] | None:
        """Pool.prefetch(), if there is a disk. Nothing else here reads it."""
        if self.stores_copies or self.pool is None or self.pool.disk is None:
            return None
        return self.pool.prefetch(*self._attachment.reusable(key, n_more), namespace)

    def lookup(
        self, key: list[int], n_more: int, namespace: Hashable, guess: bool = False
    ) -> Lookup:
        """Pool.lookup(). For copies it is an upper bound: only open() shows what can be trimmed."""
        if not self.stores_copies:
            return self._attachment.lookup(key, n_more, namespace, disk=False, guess=guess)
        trie = private.trie_of(self._copies.entries)
        found = trie.search((self._weights, namespace), key[:-1])
        n = len(key) - 1 if found.exact is not None else found.common_prefix
        differs = found.longer is not None and len(found.longer) > n
        reason: Any = "whole" if n == len(key) - 1 else "differs" if differs else "new"
        if self.pool is None:
            return Lookup(n, n, reason, fits=True, fits_alone=True)
        room = self.pool.lookup((), len(key) + n_more)
        return Lookup(n, n, reason, room.fits, room.fits_alone)

    def open(self, key: list[int], namespace: Hashable, guess: bool = False) -> BatchCache:
        """One row, with the longest stored prefix of a prompt short of its last token."""
        model = self._attachment
        if not self.stores_copies:
            return StepCache(model, model.open(key, namespace, disk=False, guess=guess), None)
        caches, rest = self._copies.entries.fetch_nearest_cache((self._weights, namespace), key)
        if not caches:
            return self.new_cache()
        if model.holds_all:
            (cache,) = model_caches_in(caches)
            model.fit(cache, caches)
            return StepCache(model, cache, self.late_bits)
        return ListCache(model, caches, len(key) - len(rest), self.late_bits)

    def keep(
        self, cache: BatchCache, row: int, key: list[int], namespace: Hashable, shared: bool
    ) -> None:
        """Store a row for reuse, under the tokens that it holds. The cache can go on."""
        if not self._copies.most:
            return
        own = cache.fork([row])
        if isinstance(own, StepCache) and not self.stores_copies:
            self._attachment.release(own.cache, key, namespace, shared)
        else:
            mx.eval(own.pending())
            mx.synchronize()  # This raises if the device has dropped any of the work.
            name, kind = (self._weights, namespace), "system" if shared else "assistant"
            self._copies.entries.insert_cache(name, key, own.as_list(), cache_type=kind)
