"""attach() and detach()."""

import copy
import functools
import sys
from typing import Any

from mlx.utils import tree_flatten
from mlx_lm.models import cache as stock

from ..cache import KVCache
from ..pool import Pool
from ..spec.arguments import integer, requested_target
from ..spec.layout import Layout
from ..spec.model_config import context_length
from ..spec.retention import MAX_TOKENS
from . import routing
from .group import Group
from .layer import KVCacheLayer, leaves
from .probe import Profile, probe
from .report import Report
from .shapes import KEPT_BY_MAX_KV_SIZE, mismatch, narrowed

_STORAGE_OPTIONS = ("rollback", "dtype", "key_bits", "value_bits")
_OPTIONS = (*_STORAGE_OPTIONS, "window", "keep", "capacity", "reserve", "target", "max_bytes")
_FIRST_RESERVE = 256
_RECURRENT = ("ArraysCache", "NoneType")  # caches that do not grow


class Attachment:
    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self.model, self.options = model, options
        self.model_class = type(model)
        self.own_make_cache = getattr(model, "make_cache", None)
        self.pool: Pool | None = None
        self.weights: Any = None
        self.modules = routing.install(model)
        try:
            self._refresh()
        except BaseException:
            routing.uninstall(self.modules)
            raise

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attachment":
        """For a copy of the model, which may get other weights and so needs a pool of its own."""
        other = memo[id(self)] = copy.copy(self)
        other.model, other.own_make_cache = copy.deepcopy((self.model, self.own_make_cache), memo)
        other.modules, other.pool, other.weights = copy.deepcopy(self.modules, memo), None, None
        return other

    def _stock_caches(self) -> list[Any]:
        if self.own_make_cache is not None:
            return self.own_make_cache()
        return [stock.KVCache() for _ in self.model.layers]

    def _refresh(self) -> None:
        """Probe the model, unless its weights look as they did: sharding changes the keys."""
        weights = [(w.shape, w.dtype) for w in dict(tree_flatten(self.model.parameters())).values()]
        if weights == self.weights:
            return
        forward = functools.partial(self.model_class.__call__, self.model)
        self.profile: Profile = probe(self.model, forward, self._stock_caches)
        self._refuse_partial(
            {k: v for k, v in self.options.items() if k in ("window", "max_bytes")}
        )
        if self.profile.taken:
            self._configure()
        elif limits := self.options.keys() & {"capacity", "key_bits", "value_bits", "dtype"}:
            raise ValueError(
                f"{sorted(limits)} cannot be honoured: the model keeps its own cache, because "
                f"{self.profile.reason}. Leave these options out."
            )
        self.weights = weights

    def _refuse_partial(self, limits: dict[str, Any]) -> None:
        growing = sorted(set(self.profile.others) - set(_RECURRENT))
        if limits and (growing or not self.profile.taken):
            kept = ", ".join(growing) or "cache"
            raise ValueError(
                f"{limits} cannot be honoured: the model keeps its own {kept} "
                f"({self.profile.reason or 'not plain keys and values'}). Leave the limit out."
            )

    def _configure(self) -> None:
        options = self.options
        layout = self._layout(options.get("window"), options.get("keep", 0))
        args = getattr(getattr(self.model, "language_model", self.model), "args", None)
        args = args or getattr(self.model, "args", None)
        context = min((args and context_length(vars(args))) or MAX_TOKENS, MAX_TOKENS)
        self.capacity = integer("capacity", options.get("capacity", context), 1, MAX_TOKENS)
        if options.get("reserve") is not None:
            integer("reserve", options["reserve"], 1)
        self.target = options.get("target")
        pooled = "max_bytes" in options
        if not (self.profile.routed or pooled or layout.kinds[0].format.quantized):
            # There `ops` hands the model views of storage, where a kernel would have to copy.
            self.target = requested_target(self.target) or "ops"
        if pooled and (self.pool is None or self.pool.options != layout.options()):
            self.pool = None
            self.pool = Pool(
                **layout.options(),
                max_bytes=options["max_bytes"],
                capacity=self.capacity,
                target=self.target,
            )
        self.layout = layout
        sample = KVCache(**layout.options(), capacity=1, reserve=1, target=self.target)
        self.runner = sample.target
        self.n_unfused = sum(not sample.layer(i).fused for i in range(len(layout.layers)))

    def _layout(self, limit: Any, keep: Any) -> Layout:
        storage = {name: self.options[name] for name in _STORAGE_OPTIONS if name in self.options}
        return Layout(**narrowed(self.profile, limit, keep) | storage)

    def make_cache(self) -> list[Any]:
        # make_prompt_cache() drops `max_kv_size` for any model with a make_cache(). Callers have
        # imported it by name, so it cannot be wrapped; its frame is the one place to ask.
        caller = sys._getframe(1)  # noqa: SLF001
        asked = caller.f_code is stock.make_prompt_cache.__code__
        max_kv_size = caller.f_locals["max_kv_size"] if asked else None
        self._refresh()
        if max_kv_size is not None:
            self._refuse_partial({"max_kv_size": max_kv_size})
        if not self.profile.taken:
            return self._stock_caches()
        if self.pool is not None and max_kv_size is None:
            return self.wrap(self.pool.open()[0])
        layout = self.layout
        if max_kv_size is not None:
            if self.pool is not None or "window" in self.options:
                raise ValueError(
                    f"max_kv_size={max_kv_size} conflicts with the `window` or `max_bytes` that "
                    f"the model was attached with. Attach it with window={max_kv_size}, keep=4."
                )
            limit = integer("max_kv_size", max_kv_size, KEPT_BY_MAX_KV_SIZE + 1)
            layout = self._layout(limit, KEPT_BY_MAX_KV_SIZE)
        reserve = self.options.get("reserve", _FIRST_RESERVE)
        return self.wrap(
            KVCache(**layout.options(), capacity=self.capacity, reserve=reserve, target=self.target)
        )

    def wrap(self, cache: KVCache) -> list[Any]:
        group = Group(cache)
        group.attachment = self
        return self.profile.substitute(self._stock_caches(), group)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """The model's __call__. Attention is routed only for as long as this runs."""
        caches = kwargs.get("cache", args[2] if len(args) > 2 else None)
        listed = caches if isinstance(caches, list | tuple) else ()
        group = next((c.group for c in leaves(listed) if isinstance(c, KVCacheLayer)), None)
        if group is None:
            return self.model_class.__call__(*args, **kwargs)
        if group.attachment is not self:
            self._check(group, listed)
        cache = _readied(group, args[1] if len(args) > 1 else None)
        try:
            group.routed = self.profile.routed
            return cache.run_step(self.model_class.__call__, *args, **kwargs)
        finally:
            group.routed, group.deferred = False, None
            group.fetched.clear()

    def _check(self, group: Group, caches: Any) -> None:
        """Take on a cache that was loaded, or made under another attachment, if it fits."""
        expected = self.layout if self.profile.taken else None
        problem = mismatch(
            Layout(**group.cache.options), len(list(leaves(caches))), self.profile, expected
        )
        if problem:
            raise ValueError(
                f"This cache was made for a model of another shape: {problem}. "
                "Make a new one with make_prompt_cache(model)."
            )
        group.attachment = self
        group.reused_layers, group.mask_rank = self.profile.reused_layers, self.profile.mask_rank

    def report(self) -> Report:
        profile, reason = self.profile, self.profile.reason
        if not profile.taken:
            return Report("own", reason, 0, tuple(profile.others), None)
        if profile.routed and self.n_unfused and self.runner != "ops":
            reason = f"{self.n_unfused} gather first, as the kernel does not take their head size"
        path, kept = "fused" if profile.routed else "ops", tuple(profile.others)
        return Report(path, reason, len(profile.taken), kept, self.runner, self.pool)


def _readied(group: Group, inputs: Any) -> KVCache:
    """The cache that this step goes to. An empty one takes on the batch size of its first call."""
    if group.cache.mid_step:
        return group.cache
    n_rows = inputs.shape[0] if getattr(inputs, "ndim", 0) > 1 else 1
    if n_rows > 1 and not group.batched and group.cache.offsets == [0]:
        group.select([0] * n_rows)
    return group.owned()


def attachment_of(model: Any) -> Attachment | None:
    return vars(model).get("_kvcache")


def attach(model: Any, **options: Any) -> Report:
    """Make mlx-lm's entry points use kvcache for this model, and say how it will run.

    The options are KVCache's `capacity`, `reserve`, `window`, `keep`, `rollback`, `dtype`,
    `key_bits`, `value_bits` and `target`, and `max_bytes` to draw all caches from one Pool. Shapes
    come from the model. `window` narrows the model's own windows and never widens them. By default
    storage starts small and grows up to the model's context length.
    """
    if unknown := sorted(options.keys() - set(_OPTIONS)):
        raise TypeError(f"attach() has no option {unknown}. It takes {', '.join(_OPTIONS)}.")
    if not hasattr(model, "modules"):
        raise TypeError(
            f"`model` must be an mlx-lm model, not a {type(model).__name__}. load() returns the "
            "model first and the tokenizer second."
        )
    options = {k: v for k, v in options.items() if v is not None or k == "reserve"}
    previous = attachment_of(model)
    detach(model)
    try:
        attachment = Attachment(model, options)
    except BaseException:
        if previous is not None:
            previous.modules = routing.install(model)
            _hook(model, previous)
        raise
    _hook(model, attachment)
    return attachment.report()


def _hook(model: Any, attachment: Attachment) -> None:
    own_class = attachment.model_class

    @functools.wraps(own_class.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["_kvcache"].run(self, *args, **kwargs)

    vars(model)["_kvcache"] = attachment
    vars(model)["_kvcache_replaced"] = vars(model).get("make_cache")
    if attachment.profile.taken or attachment.own_make_cache is not None:
        vars(model)["make_cache"] = attachment.make_cache
    # Python looks __call__ up on the class, and other models share the original.
    namespace = {"__call__": call, "__module__": own_class.__module__}
    object.__setattr__(model, "__class__", type(own_class.__name__, (own_class,), namespace))


def detach(model: Any) -> None:
    """Restore the model. Caches made meanwhile keep working, without the fused kernel."""
    attachment = attachment_of(model)
    if attachment is None:
        return
    object.__setattr__(model, "__class__", attachment.model_class)
    routing.uninstall(attachment.modules)
    del vars(model)["_kvcache"]
    vars(model).pop("make_cache", None)
    if (replaced := vars(model).pop("_kvcache_replaced")) is not None:
        vars(model)["make_cache"] = replaced
