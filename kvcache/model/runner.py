"""One model on kvcache: its setup, its pool, which weights it has, and its passes."""

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ..cache import KVCache
from ..errors import KVCacheError
from ..pool import Lookup, Pool, Tokens
from ..spec.device import refuse_transforms
from ..spec.layout import Layout
from ..spec.origin import Origin
from . import capture, pipeline
from .attention import Routing
from .cache import ModelCache, Prompt
from .fingerprint import Fingerprint, kinds_of, places_of_recurrent
from .forward import Pass, checkpoint_of
from .host import Host, leaves
from .images import Vision
from .overrides import replacement
from .overrides.dry_run import DryRun
from .probe import Profile, probe
from .recurrent import modules as recurrent_modules
from .rope import reuse_limit
from .setup import Setup, context_of
from .shapes import mismatch
from .state_probe import probe_state
from .weights import Weights, keeping, parameters_of, reassigned


class Runner:
    """It changes the model's classes until uninstall(). Other caches still pass through them."""

    setup: Setup
    layout: Layout
    weights: Weights
    _sending = False
    """Whether a pipeline's pass is running."""

    def __init__(self, model: Any, host: Host, options: dict[str, Any]) -> None:
        self.model, self.model_class, self.host = model, type(model), host
        self.own_make_cache = getattr(model, "make_cache", None)
        self.options, self._version = dict(options), host.version
        self._begin(self.options.pop("pool", None))
        self._hooked: list[Any] = []
        self.install()
        try:
            self.refresh()
        except BaseException:
            self.uninstall()
            raise
        if self.pool is options.get("pool", False):
            options["pool"].max_bytes = options["max_bytes"]

    def _begin(self, pool: Pool | None) -> None:
        self.latest_pool, self._lock = [pool], threading.RLock()
        """In a list, which a report can hold without holding the model."""
        self.watches = True
        """Whether to look for other weights before each pass. The model's owner need not."""
        self._probed: tuple[Fingerprint, Weights] | None = None
        self._captured: tuple[Weights, capture.CapturedModel, str] | None = None
        self.guest: tuple[Runner, Vision] | None = None
        """Another host's code for the same weights, which runs the passes that have images."""
        vars(self).pop("weights", None)

    def install(self) -> None:
        self._routing = Routing.of(self.model, self.host)
        self._replaced = replacement.replace(self.model, self.host)
        for module in self._hooked:
            recurrent_modules.hook(module)
        if self.guest:
            self.guest[0].install()
        self.installed = True

    def uninstall(self) -> None:
        self.installed, self._captured = False, None
        recurrent_modules.unhook(self._hooked)
        replacement.restore(self._replaced)
        self._routing.undo()
        if self.guest:
            self.guest[0].uninstall()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runner":
        """For a copy of the model, which may get other weights and so needs a pool of its own."""
        other = memo[id(self)] = copy.copy(self)
        for name in "model", "own_make_cache", "_routing", "_replaced", "_hooked":
            setattr(other, name, copy.deepcopy(getattr(self, name), memo))
        other.setup = replace(self.setup, reassigned=copy.deepcopy(self.setup.reassigned, memo))
        other._begin(None)  # noqa: SLF001
        return other

    @property
    def pool(self) -> Pool | None:
        return self.latest_pool[0]

    @property
    def profile(self) -> Profile:
        return self.setup.profile

    @property
    def capacity(self) -> int:
        return self.setup.capacity

    @property
    def holds_all(self) -> bool:
        """Whether a model cache is all that the model keeps of a sequence."""
        return self.setup.stores and set(self.setup.kept) <= {"NoneType"}

    @property
    def reuses(self) -> bool:
        """Whether release() stores prompts for open() to find."""
        return self.pool is not None and self.holds_all

    def stock_caches(self) -> list[Any]:
        if self.own_make_cache is not None:
            return self.own_make_cache()
        return [self.host.kv_cache() for _ in getattr(self.model, "layers", ())]

    def follow_weights(self) -> Weights:
        if "weights" not in vars(self) or (self.watches and not self.weights.in_place()):
            refuse_transforms()
            self.weights = Weights.of(self.model, self._version)
        if (pool := self.pool) is not None and pool.weights != self.weights.name:
            pool.weights = self.weights.name
        return self.weights

    def refresh(self, caches: list[Any] | None = None) -> None:
        """Before a new cache is made: follow the weights, and if given stock caches the windows."""
        with self._lock:
            probed = self._probed
            if probed and caches and kinds_of(caches) != probed[0].kinds:
                self.weights.retire()
            changed = not probed or probed[1] is not self.weights
            if changed or (self.watches and not self.weights.in_place()):
                refuse_transforms()
                if not probed or probed[0] != Fingerprint.of(self.model, self.stock_caches()):
                    self._set_up()
                self.weights = Weights.of(self.model, self._version)
                self._probed = Fingerprint.of(self.model, self.stock_caches()), self.weights
            self.follow_weights()

    def _set_up(self) -> None:
        model, options, host = self.model, self.options, self.host
        untouched = parameters_of(model)
        with pipeline.alone(stages := pipeline.stages_of(model)):
            profile, recurrence, why = self._probe()
        found = replace(profile, piped=bool(stages)), recurrence, why
        if stages and "max_bytes" in options and self._version == host.version:
            self._version = pipeline.whole_name(model, host.version)
            Weights.of(model, host.version).retire()
        limit = reuse_limit(model, profile.shape["head_dim"][0]) if profile.taken else None
        setup = Setup(options, *found, context_of(model), reassigned(untouched), limit)
        self._probed = None  # Whatever fails from here on is done again by the next call.
        if setup.stores:
            self.layout = layout = setup.layout(options.get("window"), options.get("keep", 0))
            if "max_bytes" not in options:
                setup.new_cache(layout, reserve=1)
            elif self.pool is None or not setup.suits(self.pool, layout):
                if self.pool is not None:
                    self.pool.flush()
                self.latest_pool[0] = None  # Its memory may be needed.
                self.weights = Weights.of(model, self._version)
                self.latest_pool[0] = setup.new_pool(layout, self.weights.name)
        self.setup = setup

    def _probe(self) -> tuple[Profile, Any, str]:
        model, host = self.model, self.host
        if reason := host.objection(self):
            return Profile(host, "").declined(reason, self.stock_caches()), None, ""
        profile = probe(model, host, self.logits, self.stock_caches)
        with DryRun(model).muted():
            profile = host.probe_more(profile, self)
            return probe_state(model, self.logits, self.stock_caches, profile, self._hooked)

    def replay_for(self, origins: Sequence[Origin | None]) -> recurrent_modules.Replay | None:
        """How to run the recurrent modules, if they still have the weights that made these rows."""
        if not (self.installed and self.setup.recurrence):
            return None
        weights = self.weights.now() if self.watches else self.weights
        if not (weights and all(map(weights.made, origins))):
            return None
        if not self.watches and self._captured and not self._captured[2]:
            return self._captured[1].replay
        return self.setup.recurrence.replay

    def sample(self) -> KVCache:
        """An empty cache like the model's, which takes no memory to speak of and is no miss."""
        if self.pool is None:
            return self.setup.new_cache(self.layout, reserve=1)
        empty = KVCache(**self.pool.options, capacity=1, reserve=1, target="ops")
        return KVCache.from_arrays(empty.to_arrays(), pool=self.pool)

    def new_cache(self, kv: KVCache | None = None) -> ModelCache:
        if kv is None:
            kv = self.setup.new_cache(self.layout) if self.pool is None else self.pool.open()[0]
        if kv.pool is None:
            kv.origins[0] = Origin.now(self.weights)
        cache, recurrence = ModelCache(kv), self.setup.recurrence
        cache.belong_to(self, self.profile.habits)
        if recurrence:
            state = None if kv.checkpoint is None else recurrence.restored(kv.checkpoint)
            cache.hold_state(recurrence.slots, state)
            kv.checkpoint = None
        return cache

    def layers(self, cache: Any, caches: list[Any] | None = None) -> list[Any]:
        """The list that the model takes: its own `caches`, with views of `cache` among them."""
        caches = self.profile.substitute(self.stock_caches() if caches is None else caches, cache)
        self._take_over(caches, cache)
        return caches

    def _take_over(self, caches: Any, cache: ModelCache) -> None:
        if self.setup.recurrence:
            self.setup.recurrence.take_over(caches, cache)
        for own in caches:
            ours = self.host.attention_layer
            if type(own) is self.host.cache_list and ours in map(type, leaves([own])):
                own.__class__ = self.host.layer_list

    def current_pool(self, caches: list[Any] | None = None) -> Pool:
        self.refresh(caches)
        if self.pool is None:
            raise ValueError("This model has no pool. Attach it with `max_bytes`.")
        return self.pool

    def lookup(
        self, tokens: Tokens, reserve: int = 0, namespace: Hashable = None, **how: bool
    ) -> Lookup:
        """Pool.lookup(), under the weights that the model has now."""
        tokens, reserve = self.reusable(tokens, reserve)
        return self.current_pool().lookup(tokens, reserve, namespace, **how)

    def reusable(self, tokens: Tokens, reserve: int) -> tuple[Tokens, int]:
        """What to ask the pool for, so that it gives only rows that are valid for this prompt."""
        if self.setup.may_reuse(len(tokens)):
            return tokens, reserve
        return tokens[:1], reserve and reserve + len(tokens) - 1

    def open(
        self, tokens: Tokens, namespace: Hashable = None, reserve: int = 0, **how: bool
    ) -> ModelCache:
        """A cache on the longest stored prefix of a prompt."""
        pool = self.current_pool(self.stock_caches())
        sought, reserve = self.reusable(tokens, reserve)
        kv, n_reused = pool.open(sought, reserve, namespace, **how)
        cache = self.new_cache(kv)
        cache.prompts = (Prompt(len(tokens), guessed=False, fetched=n_reused > 0),)
        return cache

    def release(
        self, cache: ModelCache, tokens: Tokens, namespace: Hashable = None, shared: bool = False
    ) -> bool:
        """Store a one-row cache as far as `tokens` go, if it can be. It stays usable."""
        self.refresh()
        pool, origin = self.pool, cache.kv.origins[0]
        if pool is None or not self.reuses:
            return False
        if not (self.weights.made(origin) and (origin is None or origin.reusable)):
            return False
        cache = cache.fork([0])
        extra, arrays = max(cache.offsets[0] - len(tokens), 0), None
        if cache.can_trim(extra):
            cache.trim(extra)
            arrays = checkpoint_of(cache.state.arrays) or None
        elif cache.can_trim_keys(extra):
            cache.owned().trim(extra)  # Its earlier checkpoints still serve.
        else:
            return False
        try:
            kv = cache.moved(pool, None, pool)
        except (KVCacheError, ValueError):  # One from a file, too large or in another format.
            return False
        if kv.pool is not pool:
            return False
        mx.async_eval(arrays)  # Another thread's would fail here, and not inside the pool.
        held = tokens[: kv.offsets[0]]
        pool.release(kv, held, namespace=namespace, checkpoint=arrays, shared=shared)
        return True

    def fit(self, cache: ModelCache, caches: Any) -> None:
        """Take on a cache that was loaded, or made under another setup, if it has the shape."""
        setup, own = self.setup, self.setup.recurrence and self.setup.recurrence.slots
        ours = self.weights.name if cache.pooled else self.weights
        if cache.runner is not self or any(o and o.weights != ours for o in cache.kv.origins):
            expected = self.layout if setup.stores else None
            problem = mismatch(
                Layout(**cache.kv.options), [*leaves(caches)], setup.profile, expected
            )
            if not problem and own and (found := cache.slots.of_layer) and cache.slots != own:
                problem = f"{len(found)} recurrent layers unlike the model's {len(own.of_layer)}"
            if problem:
                raise ValueError(
                    f"This cache was made for a model of another shape: {problem}. "
                    "Make a new one with make_prompt_cache(model)."
                )
        if cache.runner is None and not (cache.pooled or cache.mid_step):  # It is from a file.
            target, capacity = self.options.get("target"), self.options.get("capacity")
            if target not in (None, cache.kv.target):
                cache.relocate(None, target)
            if capacity not in (None, cache.kv.capacity):
                cache.owned().capacity = max(capacity, *cache.offsets)
        self._take_over(caches, cache)
        habits = self.profile.habits
        if len(cache.shape.views) < len(self.profile.taken):  # Its chunked layers are the host's.
            habits = habits._replace(chunked_layers=frozenset())
        cache.belong_to(self, habits)

    def check(self, cache: ModelCache, caches: Any = None) -> None:
        """Before a pass: that the cache suits the model as it is now."""
        if self._probed is None:
            self.refresh()
        if cache.checked is self.follow_weights() and cache.runner is self:
            return
        probed = self._probed
        changed = probed and probed[1] is not self.weights
        if probed and changed and probed[0].recurrent != places_of_recurrent(self.model):
            self.refresh()
        if caches is not None:
            self.fit(cache, caches)
        cache.require_whole("take more tokens")
        cache.note_weights(self.weights)
        cache.decoding = False

    def check_window(self, layer: int, window: Any) -> None:
        """A mask that is wider than a ring would see tokens that the ring has dropped."""
        own = self.profile.shape["window"][layer]
        if own is not None and window > own:
            raise ValueError(
                f"The model now asks for a window of {window:,}, but layer {layer} of its cache "
                f"keeps {own:,}. Give its make_cache() the same window, and make a new cache."
            )

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own __call__."""
        if self._sending:
            if "cache" in kwargs:
                kwargs["cache"] = [*kwargs["cache"], pipeline.Outbox(0)]
            else:
                args = args[0], [*args[1], pipeline.Outbox(0)], *args[2:]
        return self.model_class.__call__(self.model, *args, **kwargs)

    def call_on_text(self, tokens: mx.array, cache: Any, **more: Any) -> Any:
        """The same, with what the host adds to plain tokens."""
        return self.call(
            tokens, cache=cache, **self.host.for_text(self.model, tokens, cache) | more
        )

    def logits(self, tokens: mx.array, cache: Any, **more: Any) -> mx.array:
        return self.host.logits(self.call_on_text(tokens, cache, **more))

    def vision(self) -> Vision:
        """Raises ValueError, with the reason, if the model can take no images."""
        if self.guest is None:
            raise ValueError("This model takes no images.")
        return self.guest[1]

    def forward(
        self,
        cache: ModelCache,
        tokens: mx.array,
        drops_logits: bool = False,
        captured: bool = False,
        **more: Any,
    ) -> mx.array:
        """The logits for `[rows, tokens]`, from a model of which the cache `holds_all`."""
        self.check(cache)
        traces = self.captured()[0] if captured and not more else None
        return self._forward(cache, tokens, traces, drops_logits, **more)

    def _forward(
        self,
        cache: ModelCache,
        tokens: mx.array,
        traces: capture.CapturedModel | None,
        drops_logits: bool = False,
        **more: Any,
    ) -> mx.array:
        # No closure here or in run(): a logged traceback would keep it, and so the cache's pages.
        plainly = functools.partial(self._plainly, cache, tokens, more)
        return self.run(cache, tokens.shape[1], plainly, drops_logits, traces, tokens)

    def _plainly(self, cache: ModelCache, tokens: mx.array, more: dict[str, Any]) -> mx.array:
        return self.logits(tokens, self.layers(cache), **more)

    def run(
        self,
        cache: ModelCache,
        n_tokens: int,
        plainly: Callable[[], Any],
        drops_logits: bool = False,
        traces: capture.CapturedModel | None = None,
        tokens: Any = None,
    ) -> Any:
        """One pass on a cache that has passed check(): a trace on `tokens`, or else `plainly`."""
        profile, recurrence = self.setup.profile, self.setup.recurrence
        if not profile.routed:
            self.setup.refuse_shifted_keys(cache)
        run = Pass(cache, profile.routed, n_tokens)
        if drops_logits and n_tokens > 1 and profile.ends_in_attention:
            run.drop_logits()
        recurrent = run.recurrent_part(recurrence.modules) if recurrence else None
        forward = plainly
        if traces and not (drops_logits or cache.stops or (recurrent and not recurrent.is_whole)):
            forward = functools.partial(traces.run, run, recurrent, tokens, plainly)
        try:
            self._sending = profile.piped
            result = keeping(self.setup.reassigned, functools.partial(run.run, forward, recurrent))
            if profile.piped:
                mx.async_eval(cache.pending())
            return result
        finally:  # Not before: a row's first tokens give it a new origin.
            self._sending = False
            if not self.setup.may_reuse(max(run.offsets) + n_tokens):
                cache.spoil()

    def captured(self) -> tuple[capture.CapturedModel | None, str]:
        """The model's traces, or else why it has none. The first call for any weights probes."""
        if self._captured is None or self._captured[0] is not self.weights:
            self._captured = None
            modules = self.setup.recurrence.modules if self.setup.recurrence else ()
            traces = capture.CapturedModel(_caller(self), modules)
            self._captured = self.weights, traces, self._objection(traces)
        _, traces, reason = self._captured
        return None if reason else traces, reason

    def _objection(self, traces: capture.CapturedModel) -> str:
        if not self.holds_all:
            return "the model keeps caches of its own"
        if self.profile.piped:
            return "it is split into a pipeline, whose passes send as they run"
        if self.profile.habits.chunked_layers:
            return "the model masks its chunked layers by itself"
        if self.profile.taken and not self.profile.routed:
            return "the model attends by itself, to keys whose number changes at every step"

        def new_cache() -> ModelCache:
            small = None if self.pool else self.setup.new_cache(self.layout, reserve=16)
            return self.new_cache(small or self.sample())

        def feed(cache: ModelCache, tokens: list[list[int]], how: Any) -> mx.array:
            return self._forward(cache, mx.array(tokens, mx.uint32), how)

        return capture.objection(self.model, new_cache, feed, traces)


def _caller(runner: Runner) -> capture.Forward:
    """Without a cycle, so that a runner's pool goes when the runner does."""
    found = weakref.proxy(runner)
    return lambda tokens, cache: found.logits(tokens, found.layers(cache))
