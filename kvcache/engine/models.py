"""Loading the model that a request names, and giving it its share of the memory."""

import gc
import logging
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import mlx.core as mx

from ..lm import loading
from ..lm.driver import Copies, Driver
from ..pool import Pool
from ..spec.arguments import show_bytes
from ..spec.retention import MAX_TOKENS
from ..spec.sizes import memory_size
from ..step.warm import warm
from . import ranks, timing
from .budget import Budget
from .costs import WIDTHS, Costs
from .device import DeviceWatch
from .errors import ModelNotFoundError, RequestError, TooLongError
from .request import ModelKey, Request
from .settings import Settings

log = logging.getLogger("kvcache")
_PROBED_LENGTHS = 3, 30
_TOLERANCE = 0.05  # The two batches have one shape, so they round alike.


def weight_bytes(key: ModelKey) -> int:
    """Download what is missing, so that a wrong name does not cost anybody the loaded model."""
    n_bytes = 0
    for role, name in ("model", key.model), ("draft model", key.draft), ("adapter", key.adapter):
        try:
            n_bytes += 0 if name is None else loading.weight_bytes(name, role == "adapter")
        except Exception as error:
            raise ModelNotFoundError(
                f"The {role} {name!r:.200} cannot be found: {error!s:.500}"
            ) from None
    return n_bytes


class Limits(NamedTuple):
    """What a model takes. It holds no weights, so any thread may keep it."""

    model: ModelKey
    vocabulary: int
    capacity: int | None

    def check(self, request: Request) -> None:
        ids, biased = request.ids, request.penalties.logit_bias
        if not ids.size or request.key[-1] != ids[-1]:
            raise RequestError("A request needs a prompt, which ends in text.")
        extremes = [("The prompt", ids.min()), ("The prompt", ids.max())]
        extremes += [("logit_bias", end(biased)) for end in (min, max) if biased]
        for name, token in extremes:
            if not 0 <= token < self.vocabulary:
                raise RequestError(
                    f"{name} has the token {token}, but the model's are 0 to {self.vocabulary - 1}."
                )
        if self.capacity is not None and ids.size >= self.capacity:
            raise TooLongError(
                f"The prompt has {ids.size:,} tokens, which leaves no room in a capacity of "
                f"{self.capacity:,}.",
                "capacity",
            )


@dataclass
class Loaded:
    limits: Limits
    drivers: list[Driver]
    """The model's, and its draft's if that is of use."""
    n_batching: int
    """How many of those, from the first, can decode in batches."""
    costs: Costs | None
    """None if nothing is drafted."""
    widest: int
    """The most tokens in a row of a decoding pass that every rank could take back."""
    watch: DeviceWatch


class Models:
    """One model is loaded at a time, with its draft. What the others stored outlives them."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.copies = Copies(settings.prompt_cache_size)
        max_bytes = settings.options.get("max_bytes")
        self.budget = Budget(
            None if max_bytes is None else memory_size("max_bytes", max_bytes),
            settings.prompt_cache_bytes,
            settings.prefill_step_size,
            self.copies,
        )
        self.loaded: Loaded | None = None
        self.limits: Limits | None = None
        """The loaded model's, for other threads."""
        self._drivers: list[Driver] = []
        self._batching: set[Hashable] = set()
        """The kinds of model that have been found to decode in batches."""

    def unload(self) -> None:
        self.loaded = self.limits = None
        while self._drivers:
            self._drivers.pop().close()
        self.budget.park()

    def close(self) -> None:
        """This flushes the pools to disk."""
        self.unload()
        self.budget.close()
        self.copies.shrink(0)
        gc.collect()

    def load(self, key: ModelKey) -> None:
        if ranks.count() > 1 and (key.adapter or key.draft):
            raise RequestError("A model on several ranks can have no adapter and no draft.")
        n_bytes = weight_bytes(key)
        self.unload()
        gc.collect()
        mx.clear_cache()
        self.budget.clear_for_weights(n_bytes // ranks.count())
        try:
            self.loaded = self._load(key)
        except BaseException:
            self.unload()
            raise
        self.limits = self.loaded.limits

    def _load(self, key: ModelKey) -> Loaded:
        settings, budget = self._settings, self.budget
        if ranks.count() > 1:
            model = loading.load_shard(key.model, settings.pipeline, settings.trust_remote_code)
        else:
            model = loading.load_weights(key.model, key.adapter, settings.trust_remote_code)
        draft = loading.load_weights(key.draft) if key.draft and settings.drafts else None
        tower = loading.Tower(key.model, settings.trust_remote_code, ranks.count())
        total, name = budget.spare(), (key.model, key.adapter)
        main = self._drive(model, name, settings.options, total)
        if why := main.take_images(tower):
            log.warning("The model takes no images. %s", why)
        drivers: dict[Hashable, Driver] = {name: main}
        if draft is not None:
            drivers["draft", key.draft] = self._drive_draft(draft, key, main.capacity, total)
        budget.activate(total, _pools_of(drivers))
        log.info("%s; %s", main, self._memory_of(main))
        with budget.whole():
            for driver in drivers.values():
                log.info(warm(partial(_one_step, driver)))
                why = driver.why_uncaptured()
                log.info("Decoding %s.", f"runs plainly, since {why}" if why else "is captured")
            n_batching = len([*takewhile(self._can_batch, drivers.values())])
            costs = timing.costs_of(main, n_batching > 0) if settings.drafts else None
            widest = ranks.least(min(main.new_cache().most_drafts + 1, WIDTHS[-1]))
            uses_draft = bool(costs) and self._drivers[-1].new_cache().most_drafts > 0
        if not n_batching:
            log.info("Requests take their steps in turn, since this model cannot batch them.")
        if settings.drafts and not costs:
            log.info("Nothing is drafted, since the cache is too small or cannot be trimmed.")
        elif draft is not None and not uses_draft:
            log.warning("The draft model is not used, since its cache cannot take tokens back.")
        if draft is not None and not uses_draft:
            del drivers["draft", key.draft]
            self._drivers.pop().close()
            budget.park()
            budget.activate(total, _pools_of(drivers))
        limits = Limits(key, main.vocabulary, main.capacity)
        watch = DeviceWatch([*budget.active.values()], self.copies)
        return Loaded(limits, [*drivers.values()], n_batching, costs, widest, watch)

    def _can_batch(self, driver: Driver) -> bool:
        """A draft model's rows must also take back different numbers of tokens."""
        kind, ragged = driver.shape(), driver is self._drivers[0] or driver.holds_all
        if ragged and (kind in self._batching or ranks.everywhere(_batches(driver))):
            self._batching.add(kind)
        return ragged and kind in self._batching

    def _memory_of(self, driver: Driver) -> str:
        settings, total = self._settings, self.budget.total
        if driver.pool is None:
            why = settings.no_pool or "the caches that the model keeps"
            return f"no pool, because of {why}; up to {self.copies.most} stored prompts"
        memory = f"a pool that grows on demand, up to {show_bytes(total)}"
        if (most := self.budget.stored_bytes) is not None and most < total:
            memory += f", of which stored prompts get {show_bytes(most)}"
        return memory

    def _drive_draft(self, draft: Any, key: ModelKey, capacity: int | None, total: int) -> Driver:
        """It may run past its own context: its guesses get worse, and nothing else."""
        name = "draft", key.draft
        options = self._settings.options | {"capacity": capacity or MAX_TOKENS}
        try:
            driver = self._drive(draft, name, options, total)
        except ValueError as error:
            log.warning("The draft model runs without the cache's options: %s", error)
            few = {option: options.get(option) for option in ("rollback", "target")}
            driver = self._drive(draft, name, few, total)
        log.info("Draft model: %s", driver)
        if driver.vocabulary != (wanted := self._drivers[0].vocabulary):
            log.warning(
                "The draft model has %d tokens and the model %d. Unless that is only padding, its "
                "guesses will be wrong.",
                *(driver.vocabulary, wanted),
            )
        return driver

    def _drive(self, model: Any, name: Hashable, options: dict[str, Any], total: int) -> Driver:
        settings = self._settings
        pooled = {"max_bytes": total, "grow": True, "pool": self.budget.idle.get(name)}
        pool_options = None if settings.no_pool else pooled
        self._drivers.append(Driver(model, options, pool_options, self.copies, settings.late_bits))
        return self._drivers[-1]


def _pools_of(drivers: dict[Hashable, Driver]) -> dict[Hashable, Pool]:
    return {name: driver.pool for name, driver in drivers.items() if driver.pool is not None}


def _one_step(driver: Driver) -> None:
    driver.new_cache().forward(mx.array([[1]]), n_logits=0)


def _batches(driver: Driver) -> bool:
    """Whether a row's logits stay its own beside a longer row. Some models' masks forget it."""
    if driver.late_bits is not None:
        return False
    try:
        alike, ragged = (_logits_beside(driver, n_tokens) for n_tokens in _PROBED_LENGTHS)
        return bool(mx.linalg.norm(ragged - alike) <= _TOLERANCE * mx.linalg.norm(alike))
    except Exception:  # Such as a cache that cannot be joined, or code that wants one offset.
        return False


def _logits_beside(driver: Driver, n_tokens: int) -> mx.array:
    batch, other = driver.new_cache(), driver.new_cache()
    for cache, n in (batch, _PROBED_LENGTHS[0]), (other, n_tokens):
        cache.forward(mx.arange(1, n + 1)[None], n_logits=0)
        mx.eval(cache.pending())
    batch.join(other)
    logits: Any = batch.forward(mx.array([[1], [1]]))
    logits = logits[0, 0].astype(mx.float32)
    mx.eval(logits, batch.pending())
    return logits - logits.mean()
