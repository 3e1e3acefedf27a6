"""attach(): a runner behind the model's own __call__ and make_cache()."""

import os
import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any

import mlx.core as mx

from ..errors import StepError
from ..model.cache import ModelCache
from ..model.host import leaves
from ..model.layers import LayerCache
from ..model.runner import Runner
from ..model.setup import checked_options
from ..model.shapes import KEPT_BY_MAX_KV_SIZE
from ..model.weights import Weights, keeping
from ..pool import Pool, Tokens
from ..spec.arguments import flag, integer
from ..spec.layout import PerLayer, PerLayerOrNone
from ..spec.recurrence import PROMPT_MARGIN
from ..spec.retention import LEAST_SLACK
from . import callers, hosts, prompt_ends, stock_rows
from .hooks import attachment_of, hook, unhook
from .layers import model_caches_in
from .report import Report

_attachments: "weakref.WeakValueDictionary[int, Attachment]" = weakref.WeakValueDictionary()


def attachments() -> list["Attachment"]:
    found = filter(None, [ref() for ref in _attachments.valuerefs()])
    return [each for each in found if each.attached]


class Attachment(Runner):
    stock_weights: Weights | None
    """Those that it last ran with on the host's own caches."""
    remark = ""
    """For the report, if the model is of no known host."""

    def _begin(self, pool: Pool | None) -> None:
        super()._begin(pool)
        self.stock_weights, _attachments[id(self)] = None, self

    def set_whole(self, model: Any) -> None:
        """Say what attach() was given, of which the model may be only a part."""

    @property
    def attached(self) -> bool:
        return attachment_of(self.model) is self

    def has_more(self, caches: list[Any]) -> bool:
        """Whether the list has another model's caches too, such as a draft's."""
        return len(list(leaves(caches))) > self.profile.n_caches

    def make_cache(self) -> list[Any]:
        max_kv_size, caches = callers.max_kv_size(), self.stock_caches()
        self.refresh(caches)
        setup, kv = self.setup, None
        if max_kv_size is not None:
            setup.refuse_partial({"max_kv_size": max_kv_size})
            limit = integer("max_kv_size", max_kv_size, KEPT_BY_MAX_KV_SIZE + 1)
            layout = setup.layout(limit, KEPT_BY_MAX_KV_SIZE)
            if self.pool is None and "window" not in self.options:
                kv = setup.new_cache(layout)
            elif layout.difference(self.layout):
                raise ValueError(
                    f"max_kv_size={max_kv_size} conflicts with the `window` or `max_bytes` that "
                    f"the model was attached with. Attach it with window={max_kv_size}, keep=4."
                )
        return self.layers(self.new_cache(kv), caches) if setup.stores else caches

    def release_list(
        self, caches: list[Any], tokens: Tokens, namespace: Hashable = None, shared: bool = False
    ) -> bool:
        self.refresh()
        found = model_caches_in(caches)
        if not self.reuses or len(found) != 1 or self.has_more(caches):
            return False
        self.fit(found[0], caches)
        return self.release(found[0], tokens, namespace, shared)

    def called(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], drops_logits: bool | None = None
    ) -> Any:
        """The model's __call__. Attention is routed only for as long as this runs."""
        caches = kwargs.get("cache", args[1] if len(args) > 1 else None)
        listed = caches if isinstance(caches, list | tuple) else ()
        cache = next((c.model_cache for c in leaves(listed) if isinstance(c, LayerCache)), None)
        if cache is None:
            if listed and not self.setup.stores:
                self.stock_weights = self.follow_weights()
                stock_rows.note(listed, [self.stock_weights])
            return keeping(self.setup.reassigned, partial(self.call, *args, **kwargs))
        n_rows, n_tokens = _batch_shape(*args, *kwargs.values())
        if n_rows > 1 and not (cache.batched or cache.mid_step) and cache.offsets == [0]:
            cache.select([0] * n_rows)  # An empty cache takes on the batch size of its first call.
        if cache.checked is None:
            self._require_one(cache, listed)
        tail = cache.scratch.get("tail")
        cache.scratch = {}  # What a round has left there may share the KVCache.
        self.check(cache, listed)
        if (stop := max(cache.offsets) + n_tokens) > cache.kv.capacity:
            self._let_a_draft_pass(cache, stop)
        if n_tokens > 1 and cache.pooled and self.setup.recurrence:
            prompt_ends.guess(cache, n_tokens)
        if (dropped := drops_logits) is None:
            matters = n_tokens > 1 and self.profile.ends_in_attention
            dropped = matters and callers.drops_logits(caches)
        if args and len(args) + len(kwargs) == 2 and self._ends_a_prompt(cache, n_tokens):
            feed = partial(self._feed, cache, caches, dropped)
            return self.host.output(prompt_ends.feed_as_a_repeat_will(cache, args[0], tail, feed))
        return self._pass(cache, dropped, args, kwargs, n_tokens)

    def _ends_a_prompt(self, cache: ModelCache, n_tokens: int) -> bool:
        """Whether a hybrid's pass passes the last checkpoint of a prompt of known length."""
        if not (self.setup.recurrence and cache.pooled and cache.n_rows == 1):
            return False
        if self.profile.piped:  # Its ranks must cut their calls alike, whatever their layers.
            return False
        end, guessed, *_ = cache.prompts[0]
        return (
            not (guessed or cache.stops) and 0 < end - cache.offsets[0] - n_tokens < PROMPT_MARGIN
        )

    def _pass(self, cache: ModelCache, dropped: bool, args: Any, kwargs: Any, n_tokens: int) -> Any:
        plainly = partial(self.call, *args, **kwargs)
        only_tokens = len(args) + len(kwargs) == 2 and args
        if "compile" in self.options and only_tokens and n_tokens <= LEAST_SLACK:
            return self.run(cache, n_tokens, plainly, dropped, self.captured()[0], args[0])
        return self.run(cache, n_tokens, plainly, dropped)

    def _feed(self, cache: ModelCache, caches: Any, dropped: bool, tokens: mx.array) -> Any:
        output = self._pass(cache, dropped, (tokens,), {"cache": caches}, tokens.shape[1])
        return self.host.logits(output)

    def _require_one(self, cache: ModelCache, caches: Any) -> None:
        own = [*leaves(caches)][: self.profile.n_caches]
        if any(isinstance(c, LayerCache) and c.model_cache is not cache for c in own):
            raise StepError(
                "The layers in this list come from different caches. Copy, extract or merge every "
                "layer of a list in one go, or use kvcache.lm.fork(caches)."
            )

    def _let_a_draft_pass(self, cache: ModelCache, stop: int) -> None:
        """Past its own context length a draft model only guesses worse."""
        if "capacity" not in self.options and callers.is_drafting(self.model):
            cache.owned().capacity = 2 * stop


def _batch_shape(*given: Any) -> tuple[int, int]:
    """The rows and tokens of a call. With embeddings, its array of tokens may be empty."""
    for value in given:
        if isinstance(value, mx.array) and value.ndim > 1 and value.size:
            return value.shape[0], value.shape[1]
    return 1, 0


def attach(
    model: Any,
    *,
    capacity: int | None = None,
    reserve: int | None = 256,
    window: PerLayerOrNone = None,
    keep: PerLayer | None = None,
    rollback: int | None = None,
    dtype: mx.Dtype | None = None,
    key_bits: int | None = None,
    value_bits: int | None = None,
    recent: int | None = None,
    target: str | None = None,
    max_bytes: int | str | None = None,
    grow: bool | None = None,
    disk: str | os.PathLike[str] | None = None,
    disk_bytes: int | str | None = None,
    pool: Pool | None = None,
    compile: bool = False,
) -> Report:
    """Make mlx-lm or mlx-vlm use kvcache for this model, and say how it will run.

    Shapes come from the model. The options up to `target` are KVCache's.

    Args:
        capacity: By default the model's context length.
        reserve: Storage starts with room for so many tokens. None allocates `capacity` at once.
        window: Narrows the model's own windows, and never widens them.
        max_bytes: All caches come from one Pool, which also takes `grow`, `disk` and `disk_bytes`.
        pool: That of an earlier report. It is used if it has the same shapes and options.
        compile: Replay decoding passes as traces, which ignore later changes to the model's code.
    """
    options = {name: value for name, value in locals().items() if name != "model"}
    options = checked_options(options | {"compile": flag("compile", compile) or None})
    if not hasattr(model, "modules"):
        raise TypeError(
            f"`model` must be an mlx-lm or mlx-vlm model, not a {type(model).__name__}. load() "
            "returns the model first and the tokenizer second."
        )
    whole, model = model, hosts.language_model_of(model)
    previous = attachment_of(model)
    detach(model)
    Weights.read_again(model)
    try:
        entry, remark = hosts.entry_for(model)
        attachment = entry.ATTACHMENT(model, entry.HOST, options)
    except BaseException:
        if previous is not None:
            previous.install()
            hook(model, previous)
        raise
    attachment.remark = remark
    attachment.set_whole(whole)
    hook(model, attachment)
    return Report.of(attachment)


def detach(model: Any) -> None:
    """Restore the model. Caches made meanwhile keep working, without the fused kernel."""
    if (attachment := attachment_of(model)) is not None:
        unhook(hosts.language_model_of(model), attachment)
        attachment.uninstall()
        if attachment.pool is not None:
            attachment.pool.flush()
