"""From a model's profile and attach()'s options to the caches that it will get."""

import weakref
from dataclasses import dataclass, is_dataclass
from typing import Any

from ..cache import KVCache
from ..errors import CacheOverflowError
from ..pool import Pool
from ..spec.arguments import integer, requested_target
from ..spec.layout import Layout
from ..spec.model_config import context_length
from ..spec.retention import MAX_TOKENS
from .cache import ModelCache
from .probe import Profile
from .shapes import narrowed
from .state_probe import Recurrence

_FORMAT_OPTIONS = ("dtype", "key_bits", "value_bits", "recent")
_POOL_OPTIONS = ("grow", "disk", "disk_bytes")
_FIRST_RESERVE = 256
_BOUNDED = ("ArraysCache", "NoneType")  # caches that do not grow

_made_with: "weakref.WeakKeyDictionary[Pool, dict[str, Any]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Setup:
    """All that follows from one probe of a model."""

    options: dict[str, Any]
    profile: Profile
    recurrence: Recurrence | None
    state_reason: str
    context: int | None
    reassigned: list[tuple[Any, str]]
    """The parameters, by module and name, that the model's own pass replaces."""
    reuse_limit: int | None
    """Longer sequences have rows that depend on their length. They neither give nor get a hit."""

    def __post_init__(self) -> None:
        options, profile = self.options, self.profile
        self.refuse_partial({k: v for k, v in options.items() if k in ("window", "max_bytes")})
        limits = options.keys() & {*_FORMAT_OPTIONS, *(() if self.stores else ["capacity"])}
        if limits and not profile.taken:
            raise ValueError(
                f"{sorted(limits)} cannot be honoured: the model keeps its own cache, because "
                f"{profile.reason}. Leave these options out."
            )
        if options.get("recent") and (profile.habits.chunked_layers or not profile.routed):
            raise ValueError(
                f"`recent` cannot be honoured: the model attends by itself, because "
                f"{profile.reason or 'it has chunked layers'}. Leave it out, and use 8 bits for "
                "the keys."
            )
        if options.get("reserve") is not None:
            integer("reserve", options["reserve"], 1)

    @property
    def stores(self) -> bool:
        """Whether the model's caches are kvcache's, in whole or in part."""
        return bool(self.profile.taken or self.recurrence)

    def may_reuse(self, n_tokens: int) -> bool:
        return self.reuse_limit is None or n_tokens <= self.reuse_limit

    @property
    def kept(self) -> tuple[str, ...]:
        tracked = "ArraysCache" if self.recurrence else None
        return tuple(name for name in self.profile.others if name != tracked)

    def refuse_partial(self, limits: dict[str, Any]) -> None:
        profile = self.profile
        growing = sorted(set(profile.others) - set(_BOUNDED))
        possible = self.stores if limits.keys() == {"max_bytes"} else profile.taken
        if limits and (growing or not possible):
            why = (not growing and self.state_reason) or profile.reason
            on_disk = "disk" in self.options
            raise ValueError(
                f"{'`disk`' if on_disk else limits} cannot be honoured: the model keeps its own "
                f"{', '.join(growing) or 'cache'} ({why or 'not plain keys and values'}). Leave "
                f"{'it and any' if on_disk else 'the'} limit out."
            )

    def refuse_shifted_keys(self, cache: ModelCache) -> None:
        """For a model that attends by itself, before each pass.

        Its layers that share keys have no offset, and may count those keys instead, as afm7's do.
        That goes wrong once a window that the model does not know of has evicted some.
        """
        for layer in self.profile.habits.shared_layers:
            window, own = cache.shape.retentions[layer].window, self.profile.shape["window"][layer]
            if window is not None and window != own and max(cache.offsets) >= window:
                raise CacheOverflowError(
                    f"This model cannot go on past a window of {window:,} tokens: its layers that "
                    "share keys would lose their position. Raise `window` or `max_kv_size`, or "
                    "leave it out."
                )

    def layout(self, limit: Any, keep: Any) -> Layout:
        names = "rollback", *_FORMAT_OPTIONS
        storage = {name: self.options[name] for name in names if name in self.options}
        return Layout(**narrowed(self.profile, limit, keep if self.profile.taken else 0) | storage)

    @property
    def capacity(self) -> int:
        context = self.context if self.profile.taken else None
        default = min(context or MAX_TOKENS, MAX_TOKENS)
        return integer("capacity", self.options.get("capacity", default), 1, MAX_TOKENS)

    def target(self, layout: Layout) -> str | None:
        target = self.options.get("target")
        if self.profile.routed or "max_bytes" in self.options or layout.kinds[0].format.quantized:
            return target
        # There `ops` hands the model views of storage, where a kernel would have to copy.
        return requested_target(target) or "ops"

    def new_cache(self, layout: Layout, reserve: int | None = None) -> KVCache:
        asked = self.options if self.profile.taken else {}  # A stand-in layer only counts tokens.
        reserve = reserve or asked.get("reserve", _FIRST_RESERVE)
        sizes: dict[str, Any] = {"capacity": self.capacity, "reserve": reserve}
        return KVCache(**layout.options(), **sizes, target=self.target(layout))

    def _pool_options(self, layout: Layout) -> dict[str, Any]:
        return {
            **layout.options(),
            **{name: self.options[name] for name in _POOL_OPTIONS if name in self.options},
            "capacity": self.capacity,
            "target": self.target(layout),
            "checkpoints": self.recurrence is not None,
        }

    def suits(self, pool: Pool, layout: Layout) -> bool:
        return _made_with.get(pool) == self._pool_options(layout)

    def new_pool(self, layout: Layout, weights: str | None) -> Pool:
        options = self._pool_options(layout)
        pool = Pool(**options, max_bytes=self.options["max_bytes"], weights=weights)
        _made_with[pool] = options
        return pool


def context_of(model: Any) -> int | None:
    args = getattr(getattr(model, "language_model", model), "args", None)
    args = args or getattr(model, "args", None)
    if args is None and is_dataclass(getattr(model, "config", None)):
        args = model.config
    return context_length(vars(args)) if args else None


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """Without those that ask for the default."""
    options = {k: v for k, v in options.items() if v is not None or k == "reserve"}
    if options.get("grow") is False:
        del options["grow"]
    if not isinstance(options.get("pool"), Pool | None):
        raise TypeError(f"`pool` must be an earlier report's pool, not {options['pool']!r}.")
    if options.get("recent") and not options.keys() & {"key_bits", "value_bits"}:
        raise ValueError("`recent` is for a quantized cache. Give `key_bits` and `value_bits` too.")
    if "max_bytes" not in options and (given := sorted(options.keys() & {*_POOL_OPTIONS, "pool"})):
        raise ValueError(f'{given} describe a pool. Give its size too, such as max_bytes="8GB".')
    return options
