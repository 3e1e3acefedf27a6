"""Loading and attaching the model that a request names."""

import argparse
import gc
import logging
import os
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import can_trim_prompt_cache, make_prompt_cache
from mlx_lm.server import ModelProvider

from ...spec.arguments import show_bytes
from ...spec.retention import MAX_TOKENS
from .. import private, weights
from ..attachment import attach, detach
from ..hooks import attachment_of
from ..layer import KVCacheLayer
from ..prompt_cache import PromptCache
from ..report import Report
from ..seat import groups_in, leaves
from . import ranks
from .budget import Budget
from .job import ModelKey, Refusal
from .prompts import Reader
from .settings import DEFAULT_MODEL, POOL_OPTIONS, Settings
from .stores import PinningStore, PooledStore, Store

log = logging.getLogger("kvcache")
_MOST_DRAFTS = 64


def key_of(flags: argparse.Namespace, model: str, adapter: str | None, draft: Any) -> ModelKey:
    """As in mlx-lm, the default model comes with the default adapter."""
    if model == DEFAULT_MODEL:
        model, adapter = flags.model, flags.adapter_path
    if model is None:
        raise Refusal("The server has no default model. Name one, or start it with --model.", 404)
    names = model, adapter, flags.draft_model if draft == DEFAULT_MODEL else draft
    return ModelKey(*(_plain(name) for name in names))


def _plain(name: Any) -> Any:
    """A folder is one model, however it is spelled."""
    return name and (os.path.realpath(name) if os.path.isdir(name) else name)


def weight_bytes(key: ModelKey) -> int:
    """Download what is missing, so that a wrong name does not cost anybody the loaded model."""
    n_bytes = 0
    for role, name in ("model", key.model), ("draft model", key.draft), ("adapter", key.adapter):
        if name is None:
            continue
        try:
            folder = Path(name) if role == "adapter" else private.model_folder(name)
            (folder / ("adapter_config.json" if role == "adapter" else "config.json")).stat()
            pattern = "adapters.safetensors" if role == "adapter" else "*.safetensors"
            if not (files := list(folder.glob(pattern))):
                raise FileNotFoundError(f"its folder has no {pattern}")
            n_bytes += sum(file.stat().st_size for file in files)
        except Exception as error:  # The hub's client has errors of many kinds.
            raise Refusal(
                f"The {role} {name!r:.200} cannot be found: {error!s:.500}", 404
            ) from None
    return n_bytes


@dataclass
class Loaded:
    key: ModelKey
    reader: Reader
    stores: list[Store]
    """The model's, and its draft's."""
    capacity: int | None
    most_drafts: int
    batches: bool


class Models:
    """One model is loaded at a time, with its draft. What the others stored outlives them."""

    def __init__(self, settings: Settings) -> None:
        self._settings, flags = settings, settings.flags
        self._provider = ModelProvider(flags)
        self.stored = PromptCache(flags.prompt_cache_size)
        self.budget = Budget(
            settings.options.get("max_bytes"),
            flags.prompt_cache_bytes,
            flags.prefill_step_size,
            self.stored,
        )
        self.loaded: Loaded | None = None
        self._batching: set[Hashable] = set()
        """The kinds of model that have been found to decode in batches."""

    def unload(self) -> None:
        self.loaded, provider = None, self._provider
        for model in (provider.model, provider.draft_model):
            if model is not None:
                detach(model)
        provider.reset()
        self.budget.park()

    def load(self, key: ModelKey) -> None:
        n_bytes = weight_bytes(key)
        self.unload()
        gc.collect()
        self.budget.clear_for_weights(n_bytes // ranks.count())
        try:
            self.loaded = self._load(key)
        except BaseException:
            self.unload()
            raise

    def _load(self, key: ModelKey) -> Loaded:
        provider, settings, budget = self._provider, self._settings, self.budget
        model, tokenizer = provider.load(*key)
        total, name = budget.spare(), (key.model, key.adapter)
        store, report = self._attach(model, name, settings.options, total)
        attachment: Any = attachment_of(model)
        bounded = report.n_layers and attachment.layout.first_global is not None
        capacity = attachment.capacity if bounded else None
        stores: dict[Hashable, Store] = {name: store}
        if provider.draft_model is not None:
            stores["draft", key.draft] = self._attach_draft(key, capacity, total)
        budget.activate(total, {k: s.pool for k, s in stores.items() if s.pool is not None})
        if store.pool is not None:
            memory = f"a pool that grows on demand, up to {show_bytes(total)}"
            if (most := settings.flags.prompt_cache_bytes) is not None and most < total:
                memory += f", of which stored prompts get {show_bytes(most)}"
        else:
            why = settings.no_pool or "the caches that the model keeps"
            memory = f"no pool, because of {why}; up to {self.stored.max_size} stored prompts"
        log.info("%s; %s", report, memory)
        reader = Reader(
            tokenizer,
            getattr(provider, "processor", None),
            settings.flags,
            store.vocabulary,
            capacity,
        )
        most_drafts = min(map(_most_drafts, stores.values())) if len(stores) > 1 else 0
        if len(stores) > 1 and not most_drafts:
            log.warning("The draft model is not used, since a cache cannot take its tokens back.")
        kind = type(model).__module__, key.model
        with budget.whole():
            batches = kind in self._batching or store.batches()
        if batches:
            self._batching.add(kind)
        else:
            log.info("Requests take their steps in turn, since this model cannot batch them.")
        return Loaded(key, reader, list(stores.values()), capacity, most_drafts, batches)

    def _attach_draft(self, key: ModelKey, capacity: int | None, total: int) -> Store:
        """It may run past its own context: its guesses get worse, and nothing else."""
        draft, name = self._provider.draft_model, ("draft", key.draft)
        options = self._settings.options | {"capacity": capacity or MAX_TOKENS}
        try:
            store, report = self._attach(draft, name, options, total)
        except ValueError as error:
            log.warning("The draft model runs without the cache's options: %s", error)
            few = {option: options.get(option) for option in ("rollback", "target")}
            store, report = self._attach(draft, name, few, total)
        log.info("Draft model: %s", report)
        return store

    def _attach(
        self, model: Any, name: Hashable, options: dict[str, Any], total: int
    ) -> tuple[Store, Report]:
        settings = self._settings
        vocabulary = model(mx.array([[0]]), cache=make_prompt_cache(model)).shape[-1]
        if not settings.no_pool:
            pooled = {"max_bytes": total, "grow": True, "pool": self.budget.idle.get(name)}
            try:
                report = attach(model, **options | pooled)
                attachment: Any = attachment_of(model)
                if attachment.reuses:
                    return PooledStore(model, vocabulary, self.stored), report
                if options.keys() & POOL_OPTIONS:
                    return PinningStore(
                        model, vocabulary, self.stored, weights.digest(model)
                    ), report
            except ValueError:
                if options.keys() & POOL_OPTIONS:
                    raise
        report = attach(model, **options)
        store = Store(model, vocabulary, self.stored, weights.digest(model), settings.late_bits)
        return store, report


def _most_drafts(store: Store) -> int:
    """How many tokens the model's caches can always take back."""
    caches = make_prompt_cache(store.model)
    if not can_trim_prompt_cache(caches):
        return 0
    groups = groups_in(caches)
    plain = all(isinstance(c, KVCacheLayer) and c.view.window is None for c in leaves(caches))
    return _MOST_DRAFTS if plain or not groups else groups[0].cache.options["rollback"]
