"""The calls that mlx-vlm makes of a language model, as passes on a model cache."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import mlx.core as mx
import numpy as np

from ...model.cache import ModelCache
from ...model.host import leaves
from ...model.images import Vision
from ...model.layers import LayerCache
from ...pool import Pool
from ...spec.retention import LEAST_SLACK
from .. import callers
from ..attachment import Attachment
from . import arguments, ministral, positions
from .arguments import TOKENS, TYPES, Arguments
from .layers import refuse_drafter
from .vision import VlmVision

_FOR_DRAFTERS = "speculative_verify", "return_shared_kv", "capture_layer_ids"
_TRACEABLE = {"cache", "logits_to_keep", "n_to_process", "has_image_tokens"}
_MASKS = "mask", "padding_mask", "attention_mask", "attention_mask_4d"
_OWN_DECODING = "_supports_batch_invariant_decode"
"""At a yes, Qwen4 decodes by code that calls none of its attention and recurrent modules."""


class VlmAttachment(Attachment):
    def _begin(self, pool: Pool | None) -> None:
        super()._begin(pool)
        self._whole: Callable[[], Any] = lambda: None
        self._vision: VlmVision | None = None

    def set_whole(self, model: Any) -> None:
        if hasattr(model, "get_input_embeddings"):
            self._whole = weakref.ref(model)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        other: Any = super().__deepcopy__(memo)
        other.set_whole(memo.get(id(self._whole())))
        return other

    def install(self) -> None:
        super().install()
        ministral.switch(self.model, on=True)
        if hasattr(self.model, _OWN_DECODING):
            vars(self.model)[_OWN_DECODING] = lambda: False

    def uninstall(self) -> None:
        ministral.switch(self.model, on=False)
        vars(self.model).pop(_OWN_DECODING, None)
        super().uninstall()

    def vision(self) -> Vision:
        if (whole := self._whole()) is None:
            raise ValueError("Images need the vision tower. Attach the whole model.")
        self._vision = self._vision or VlmVision(whole, self, self)
        return self._vision

    @property
    def brings_positions(self) -> bool:
        return arguments.takes_positions(self.model)

    @cached_property
    def _names(self) -> list[str]:
        return [*inspect.signature(self.model_class.__call__).parameters][1:]

    def called(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], drops_logits: bool | None = None
    ) -> Any:
        given = dict(zip(self._names, args, strict=False), **kwargs)
        caches = given.get("cache")
        listed = leaves(caches if isinstance(caches, list | tuple) else ())
        cache = next((c.model_cache for c in listed if isinstance(c, LayerCache)), None)
        if cache is None:
            return super().called(args, kwargs)
        first = {TOKENS: given.pop(self._names[0], None), "inputs_embeds": None}
        given = {name: value for name, value in (first | given).items() if value is not None}
        if any(given.get(name, False) is not False for name in _FOR_DRAFTERS):
            refuse_drafter()
        dropped = "n_to_process" in given if drops_logits is None else drops_logits
        n_tokens = _n_tokens(given)
        if "inputs_embeds" in given and not cache.batched and cache.offsets != [0]:
            given = self._continuing(cache, given, n_tokens)
        if any(prompt.padding for prompt in cache.prompts):
            return self._left_padded(cache, given, n_tokens, dropped)
        return self._unpadded(given, dropped)

    def _unpadded(self, given: Arguments, dropped: bool) -> Any:
        rest = {name: value for name, value in given.items() if name != TOKENS}
        return super().called((given.get(TOKENS),), rest, dropped)

    def _continuing(self, cache: ModelCache, given: Arguments, n_tokens: int) -> Arguments:
        """generate_step() describes only the tokens that it was given, as if they came first.

        A model would cut those arrays at its cache's offset, and count positions from 0.
        """
        if (part := callers.vlm_prompt_part(given["cache"], n_tokens)) is None:
            return given
        (n_done, n_given), (offset,) = part, cache.offsets
        if not (start := offset - n_done):
            return given
        if self.brings_positions:
            own = given.get("position_ids", getattr(self.model, "_position_ids", None))
            if own is None or own.shape[-1] not in (n_given, start + n_given):
                own = mx.arange(n_given)[None]
            if own.shape[-1] == n_given:
                own = own + (start + cache.shifts[0].at(start))
            given = given | {"position_ids": mx.broadcast_to(own[..., -n_given:], (3, 1, n_given))}
            given.pop("rope_deltas", None)
        types = {name: given[name] for name in TYPES if name in given}  # They hold only uncut.
        return arguments.part_of(given, n_given, n_done, n_done + n_tokens) | types

    def _left_padded(
        self, cache: ModelCache, given: Arguments, n_tokens: int, dropped: bool
    ) -> Any:
        """kvcache stores no padding, so each row's is moved to its end, and its logits back."""
        n_wanted = given.get("logits_to_keep") or n_tokens
        if n_wanted == 1 < n_tokens and not dropped:
            last = arguments.part_of(given, n_tokens, n_tokens - 1, n_tokens)
            if not self._has_media(last):  # That spares the logits of all the padding.
                rest = arguments.part_of(given, n_tokens, 0, n_tokens - 1)
                self._left_padded(cache, rest, n_tokens - 1, dropped=True)
                return self._left_padded(cache, last, 1, dropped=False)
        owed = [prompt.padding for prompt in cache.prompts]
        now = [min(n, n_tokens) for n in owed]
        columns = (mx.arange(n_tokens) + mx.array(now)[:, None]) % n_tokens
        moved = arguments.changed(given, n_tokens, partial(arguments.taken, columns=columns))
        if "logits_to_keep" in given:
            moved["logits_to_keep"] = min(n_wanted + max(now), n_tokens)
        try:
            cache.expect_padding([n_tokens - n for n in now])
            output = self._unpadded(moved, dropped)
            cache.expect_left_padding([n - done for n, done in zip(owed, now, strict=True)])
        finally:
            cache.expect_padding(None)
        n_given = (logits := self.host.logits(output)).shape[1]
        back = mx.arange(n_given - min(n_wanted, n_given), n_given) - mx.array(now)[:, None]
        logits = arguments.taken(logits, 1, mx.maximum(back, 0))
        return logits if isinstance(output, mx.array) else replace(output, logits=logits)

    def _has_media(self, given: Arguments) -> bool:
        """True also where nothing tells."""
        media = arguments.media_tokens(self.model) | arguments.media_tokens(self._whole())
        types = [given[name] for name in TYPES if name in given]
        types = [x for x in types if x.shape[-1] == _n_tokens(given)]
        if any(np.array(x).any() for x in types):
            return True
        if media and TOKENS in given:
            return bool(np.isin(np.array(given[TOKENS]), [*media]).any())
        return not types and "inputs_embeds" in given

    def _pass(self, cache: ModelCache, dropped: bool, args: Any, kwargs: Any, n_tokens: int) -> Any:
        (tokens,), more = args, {k: v for k, v in kwargs.items() if k != "rope_deltas"}
        given = kwargs if tokens is None else {TOKENS: tokens, **kwargs}
        arrays = any(isinstance(v, mx.array | list) for k, v in more.items() if k != "cache")
        may_see_ahead = n_tokens > 1 and self.profile.images.see_ahead
        media = (arrays or may_see_ahead) and self._has_media(given)
        if arrays or media or tokens is None:
            try:
                return self.run(
                    cache, n_tokens, partial(self._as_given, cache, given, media), dropped
                )
            finally:  # Its tokens do not say which image it had.
                if media:
                    cache.spoil()
        if "rope_deltas" in kwargs and self.brings_positions:
            positions.note_deltas(cache, kwargs["rope_deltas"], cache.offsets)
        if "compile" in self.options and more.keys() <= _TRACEABLE and n_tokens <= LEAST_SLACK:
            plainly = partial(self.logits, tokens, more["cache"])
            logits = self.run(cache, n_tokens, plainly, dropped, self.captured()[0], tokens)
            n_wanted = more.get("logits_to_keep") or n_tokens
            return self.host.output(logits if n_wanted >= n_tokens else logits[:, -n_wanted:])
        return self.run(cache, n_tokens, partial(self._on_text, cache, tokens, more), dropped)

    def _on_text(self, cache: ModelCache, tokens: mx.array, more: Arguments) -> Any:
        cache.current.narrows = 0 < more.get("logits_to_keep", 0) < tokens.shape[1]
        return self.call_on_text(
            tokens, **{k: v for k, v in more.items() if k != "has_image_tokens"}
        )

    def _as_given(self, cache: ModelCache, given: Arguments, media: bool) -> Any:
        run, habits, n_tokens = cache.current, self.profile.images, _n_tokens(given)
        run.unshift()
        run.narrows = 0 < given.get("logits_to_keep", 0) < n_tokens
        rest = {name: value for name, value in given.items() if name != TOKENS}
        if masked := any(name in given for name in _MASKS):
            run.take_images(routed=False)
        elif media:
            run.take_images(habits.routed, self._spans(cache, given, n_tokens))
        if hasattr(self.model, "bidirectional_image_token_id") and not (media or masked):
            rest["has_image_tokens"] = False
        output = self.call(given.get(TOKENS), **rest)
        if self.brings_positions:
            positions.note(cache, self.model, given, n_tokens)
        return output

    def _spans(self, cache: ModelCache, given: Arguments, n_tokens: int) -> list[tuple[int, int]]:
        """The images that follow stored tokens, in a model that would then mask them as text."""
        types = next((given[name] for name in TYPES if name in given), None)
        if not self.profile.images.masked_by_cache or cache.offsets == [0] or types is None:
            return []
        whole = types.shape == (1, n_tokens)
        return arguments.runs(np.isin(np.array(types[0]), (1, 2))) if whole else []


def _n_tokens(given: Arguments) -> int:
    return given["inputs_embeds" if "inputs_embeds" in given else TOKENS].shape[1]
