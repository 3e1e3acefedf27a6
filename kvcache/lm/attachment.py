"""What kvcache keeps for one attached model: its setup, its pool, and which weights it has."""

import copy
import functools
import threading
import weakref
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as stock

from ..cache import KVCache
from ..errors import KVCacheError
from ..pool import Lookup, Pool, Tokens
from ..spec.arguments import integer
from ..spec.device import refuse_transforms
from ..spec.layout import Layout
from . import callers, forward, routing, stock_rows
from .group import Group
from .hooks import attachment_of, hook, unhook
from .layer import KVCacheLayer, LayerList
from .looks import Looks, kinds_of, places_of_sites
from .probe import Profile, probe
from .provenance import RowFacts, Weights, parameters_of, put_back, reassigned
from .recurrent import sites
from .recurrent.probe import probe_state
from .report import PoolSource, Report
from .seat import Seat, groups_in, leaves
from .setup import Setup, checked_options, context_of
from .shapes import KEPT_BY_MAX_KV_SIZE, mismatch

_attachments: "weakref.WeakValueDictionary[int, Attachment]" = weakref.WeakValueDictionary()


def attachments() -> list["Attachment"]:
    found = filter(None, [ref() for ref in _attachments.valuerefs()])
    return [each for each in found if each.attached]


class Attachment:
    setup: Setup
    layout: Layout

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self.model, self.model_class = model, type(model)
        self.own_make_cache = getattr(model, "make_cache", None)
        self.options = dict(options)
        self.begin(self.options.pop("pool", None))
        self.site_modules: list[Any] = []
        self.modules = routing.install(model)
        try:
            self.refresh()
        except BaseException:
            self.uninstall()
            raise
        if self.pool is options.get("pool", False):
            options["pool"].max_bytes = options["max_bytes"]

    def begin(self, pool: Pool | None) -> None:
        self._source, self.weights, self._lock = (
            PoolSource(self, pool),
            Weights(),
            threading.RLock(),
        )
        self._probed: Looks | None = None
        self._probed_weights: Weights | None = None
        self.stock_weights: Weights | None = None
        """Those that it last ran with on mlx-lm's own caches."""
        _attachments[id(self)] = self

    def install(self) -> None:
        self.modules = routing.install(self.model)
        for module in self.site_modules:
            sites.hook(module)

    def uninstall(self) -> None:
        sites.unhook(self.site_modules)
        routing.uninstall(self.modules)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attachment":
        """For a copy of the model, which may get other weights and so needs a pool of its own."""
        other = memo[id(self)] = copy.copy(self)
        other.model, other.own_make_cache = copy.deepcopy((self.model, self.own_make_cache), memo)
        other.modules, other.site_modules = copy.deepcopy((self.modules, self.site_modules), memo)
        other.setup = replace(self.setup, reassigned=copy.deepcopy(self.setup.reassigned, memo))
        other.begin(None)
        return other

    @property
    def attached(self) -> bool:
        return attachment_of(self.model) is self

    @property
    def pool(self) -> Pool | None:
        return self._source.pool

    @property
    def profile(self) -> Profile:
        return self.setup.profile

    @property
    def capacity(self) -> int:
        return self.setup.capacity

    @property
    def reuses(self) -> bool:
        """Whether release() stores prompts for open() to find."""
        return self.pool is not None and set(self.setup.kept) <= {"NoneType"}

    def has_more(self, caches: list[Any]) -> bool:
        """Whether the list has another model's caches too, such as a draft's."""
        return len(list(leaves(caches))) > self.profile.n_caches

    def stock_caches(self) -> list[Any]:
        if self.own_make_cache is not None:
            return self.own_make_cache()
        return [stock.KVCache() for _ in self.model.layers]

    def _follow_weights(self) -> None:
        if not self.weights.in_place():
            refuse_transforms()
            self.weights = Weights.of(self.model)
        if (pool := self.pool) is not None and pool.weights != self.weights.name:
            pool.weights = self.weights.name

    def refresh(self, caches: list[Any] | None = None) -> None:
        """Before a new cache is made: follow the weights, and if given stock caches the windows."""
        with self._lock:
            probed = self._probed
            if probed and caches and kinds_of(caches) != probed.kinds:
                self.weights.retire()
            if not (probed and self._probed_weights is self.weights and self.weights.in_place()):
                self._probe_if_changed(probed)
            self._follow_weights()

    def _probe_if_changed(self, probed: Looks | None) -> None:
        refuse_transforms()
        if probed is None or probed != Looks.of(self.model, self.stock_caches()):
            self._set_up()
        self._probed_weights = self.weights = Weights.of(self.model)
        self._probed = Looks.of(self.model, self.stock_caches())

    def _set_up(self) -> None:
        model, options = self.model, self.options
        call = functools.partial(self.model_class.__call__, model)
        untouched = parameters_of(model)
        profile = probe(model, call, self.stock_caches)
        found = probe_state(call, self.stock_caches, profile, self.site_modules)
        setup = Setup(options, *found, context_of(model), reassigned(untouched))
        self._probed = None  # Whatever fails from here on is done again by the next call.
        if setup.stores:
            self.layout = layout = setup.layout(options.get("window"), options.get("keep", 0))
            if "max_bytes" not in options:
                setup.new_cache(layout, sample=True)
            elif self.pool is None or not setup.suits(self.pool, layout):
                if self.pool is not None:
                    self.pool.flush()
                self._source.pool = None  # Its memory may be needed.
                self.weights = Weights.of(model)
                self._source.pool = setup.new_pool(layout, self.weights.name)
        self.setup = setup

    def make_cache(self) -> list[Any]:
        max_kv_size, caches = callers.max_kv_size(), self.stock_caches()
        self.refresh(caches)
        setup = self.setup
        if max_kv_size is not None:
            setup.refuse_partial({"max_kv_size": max_kv_size})
            if self.pool is not None or "window" in self.options:
                raise ValueError(
                    f"max_kv_size={max_kv_size} conflicts with the `window` or `max_bytes` that "
                    f"the model was attached with. Attach it with window={max_kv_size}, keep=4."
                )
            limit = integer("max_kv_size", max_kv_size, KEPT_BY_MAX_KV_SIZE + 1)
            return self._wrap(setup.new_cache(setup.layout(limit, KEPT_BY_MAX_KV_SIZE)), caches)
        if not setup.stores:
            return caches
        cache = setup.new_cache(self.layout) if self.pool is None else self.pool.open()[0]
        return self._wrap(cache, caches)

    def _wrap(self, cache: KVCache, caches: list[Any], **facts: Any) -> list[Any]:
        """Put the layers of `cache` into a new list of the model's own."""
        group, recurrence = Group(cache), self.setup.recurrence
        group.attachment, group.facts = self, (RowFacts.begun(self.weights)._replace(**facts),)
        caches = self.profile.substitute(caches, group)
        self._complete(caches, group)
        if recurrence and cache.checkpoint is not None:
            group.seat_state(recurrence.seating, recurrence.restored(cache.checkpoint))
            cache.checkpoint = None
        return caches

    def _complete(self, caches: Any, group: Group) -> None:
        """Take over the stock caches that lie among the group's layers."""
        if self.setup.recurrence and not group.seating.slots:
            self.setup.recurrence.take_over(caches, group)
        for cache in caches:
            if type(cache) is stock.CacheList and KVCacheLayer in map(type, leaves([cache])):
                cache.__class__ = LayerList

    def _current_pool(self, caches: list[Any]) -> Pool:
        self.refresh(caches)
        if self.pool is None:
            raise ValueError("This model has no pool. Attach it with `max_bytes`.")
        return self.pool

    def lookup(self, tokens: Tokens, reserve: int = 0, namespace: Hashable = None) -> Lookup:
        """Pool.lookup(), under the weights that the model has now."""
        return self._current_pool([]).lookup(tokens, reserve, namespace)

    def open(
        self, tokens: Tokens, namespace: Hashable = None, reserve: int = 0
    ) -> tuple[list[Any], int]:
        """The model's caches on the longest stored prefix of a prompt, and that prefix's length."""
        caches = self.stock_caches()
        cache, n_reused = self._current_pool(caches).open(tokens, reserve, namespace)
        facts = {"reused": n_reused > 0, "prompt_end": len(tokens), "guessed": False}
        return self._wrap(cache, caches, **facts), n_reused

    def release(
        self, caches: list[Any], tokens: Tokens, namespace: Hashable = None, shared: bool = False
    ) -> bool:
        """Store a one-row cache as far as `tokens` go, if it can be. The caches stay usable."""
        self.refresh()
        pool, groups = self.pool, groups_in(caches)
        if pool is None or not self.reuses or len(groups) != 1 or self.has_more(caches):
            return False
        self._fit(groups[0], caches)
        if not groups[0].facts[0].made_by(self.weights):
            return False
        group = groups[0].extract(0)
        extra, arrays = max(group.offsets[0] - len(tokens), 0), None
        if group.can_trim(extra):
            group.trim(extra)
            arrays = forward.checkpoint_of(group.arrays) or None
        elif group.can_trim_keys(extra):
            group.owned().trim(extra)  # Its earlier checkpoints still serve.
        else:
            return False
        try:
            cache = group.moved(pool, None, self.layout.options())
        except (KVCacheError, ValueError):  # One from a file, too large or in another format.
            return False
        if cache.pool is not pool:
            return False
        mx.async_eval(arrays)  # Another thread's would fail here, and not inside the pool.
        held = tokens[: cache.offsets[0]]
        pool.release(cache, held, namespace=namespace, checkpoint=arrays, shared=shared)
        return True

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """The model's __call__. Attention is routed only for as long as this runs."""
        if not self.setup.reassigned:
            return self._run(*args, **kwargs)
        # Gemma 3n casts and clips some weights in every pass. That makes them no other weights.
        kept = [(module, key, module[key]) for module, key in self.setup.reassigned]
        try:
            result = self._run(*args, **kwargs)
            put_back(kept)
        except BaseException:  # Ctrl-C may come in the middle of putting them back, too.
            put_back(kept)
            raise
        return result

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        caches = kwargs.get("cache", args[2] if len(args) > 2 else None)
        listed = caches if isinstance(caches, list | tuple) else ()
        group = next((c.group for c in leaves(listed) if isinstance(c, Seat)), None)
        if group is None:
            if listed and not self.setup.stores:
                self._follow_weights()
                self.stock_weights = self.weights
                stock_rows.note(listed, [self.weights])
            return self.model_class.__call__(*args, **kwargs)
        if self._probed is None:
            self.refresh()
        self._follow_weights()
        n_rows, n_tokens = forward.batch_shape(*args[1:], *kwargs.values())
        if n_rows > 1 and not (group.batched or group.mid_step) and group.offsets == [0]:
            group.select([0] * n_rows)  # An empty cache takes on the batch size of its first call.
        if group.checked is not self.weights or group.attachment is not self:
            if self._sites_moved():
                self.refresh()
            self._fit(group, listed)
            forward.note_weights(group, self.weights)
        if (stop := max(group.offsets) + n_tokens) > group.cache.capacity:
            self._let_a_draft_pass(group, stop)
        setup = self.setup
        if not setup.profile.routed:
            setup.refuse_shifted_keys(group)
        dropped = n_tokens > 1 and setup.profile.ends_in_attention and callers.drops_logits(caches)
        own = setup.recurrence.sites if setup.recurrence else ()
        call = functools.partial(self.model_class.__call__, *args, **kwargs)
        return forward.run(group, setup.profile.routed, own, n_tokens, call, dropped=dropped)

    def _sites_moved(self) -> bool:
        probed, changed = self._probed, self._probed_weights is not self.weights
        return bool(probed and changed and probed.sites != places_of_sites(self.model))

    def _let_a_draft_pass(self, group: Group, stop: int) -> None:
        """Past its own context length a draft model only guesses worse."""
        if "capacity" not in self.options and callers.is_drafting(self.model):
            group.owned().capacity = 2 * stop

    def _fit(self, group: Group, caches: Any) -> None:
        """Take on a cache that was loaded, or made under another setup, if it has the shape."""
        setup = self.setup
        if group.attachment is not self or any(f.weights is not self.weights for f in group.facts):
            expected, n_caches = self.layout if setup.stores else None, len(list(leaves(caches)))
            problem = mismatch(Layout(**group.cache.options), n_caches, setup.profile, expected)
            found, own = group.seating, setup.recurrence and setup.recurrence.seating
            if not problem and own and found.slots and found != own:
                problem = f"{len(found.slots)} recurrent layers unlike the model's {len(own.slots)}"
            if problem:
                raise ValueError(
                    f"This cache was made for a model of another shape: {problem}. "
                    "Make a new one with make_prompt_cache(model)."
                )
        if group.attachment is None:
            group.adopt(self.options.get("target"), self.options.get("capacity"))
        self._complete(caches, group)
        group.reused_layers, group.mask_rank = self.profile.reused_layers, self.profile.mask_rank
        group.attachment = self

    def check_window(self, layer: int, window: Any) -> None:
        """A mask that is wider than a ring would see tokens that the ring has dropped."""
        own = self.profile.shape["window"][layer]
        if own is not None and window > own:
            raise ValueError(
                f"The model now asks for a window of {window:,}, but layer {layer} of its cache "
                f"keeps {own:,}. Give its make_cache() the same window, and make a new cache."
            )

    def report(self) -> Report:
        setup, pool = self.setup, self.pool
        profile, reason, target = setup.profile, setup.profile.reason, None
        path = "fused" if profile.routed else "ops" if profile.taken else "own"
        if profile.taken:
            sample = setup.new_cache(self.layout, sample=True) if pool is None else _sample(pool)
            target = sample.target
            n_unfused = sum(not sample.layer(i).fused for i in range(len(profile.taken)))
            if profile.routed and n_unfused and target != "ops":
                reason = f"{n_unfused} gather first, as the kernel does not take their head size"
            reason = "; ".join(filter(None, [reason, sample.target_reason]))
        n_recurrent = len(setup.recurrence.places) if setup.recurrence else 0
        return Report(
            *(path, reason, len(profile.taken), setup.kept, target, n_recurrent),
            state_reason=setup.state_reason,
            _source=self._source,
        )


def _sample(pool: Pool) -> KVCache:
    """An empty cache of the pool's that does not count as a miss."""
    empty = KVCache(**pool.options, capacity=1, reserve=1, target="ops")
    return KVCache.from_arrays(empty.to_arrays(), pool=pool)


def attach(model: Any, **options: Any) -> Report:
    """Make mlx-lm's entry points use kvcache for this model, and say how it will run.

    The options are KVCache's `capacity`, `reserve`, `window`, `keep`, `rollback`, `dtype`,
    `key_bits`, `value_bits` and `target`. With `max_bytes` all caches come from one Pool, which
    also takes `grow`, `disk` and `disk_bytes`. `pool` offers that of an earlier report, which is
    used if it was made with the same shapes and options.

    Shapes come from the model. `window` narrows the model's own windows and never widens them. By
    default storage starts small and grows up to the model's context length.
    """
    options = checked_options(options)
    if not hasattr(model, "modules"):
        raise TypeError(
            f"`model` must be an mlx-lm model, not a {type(model).__name__}. load() returns the "
            "model first and the tokenizer second."
        )
    previous = attachment_of(model)
    detach(model)
    Weights.read_again(model)
    try:
        attachment = Attachment(model, options)
    except BaseException:
        if previous is not None:
            previous.install()
            hook(model, previous)
        raise
    hook(model, attachment)
    return attachment.report()


def detach(model: Any) -> None:
    """Restore the model. Caches made meanwhile keep working, without the fused kernel."""
    if (attachment := attachment_of(model)) is not None:
        unhook(model, attachment)
        attachment.uninstall()
        if attachment.pool is not None:
            attachment.pool.flush()
