"""What plain tokens do not show of a language model: its positions, and its masks for an image.

The image is made up of token embeddings, so the vision tower is neither needed nor run. Only calls
of the same lengths are compared, since a deep model in 16 bits rounds others differently.
"""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...model.cache import ModelCache
from ...model.forward import Pass
from ...model.probe import ImageHabits, Profile, describe
from ...model.runner import Runner
from ...model.state_probe import gap, rounding
from . import arguments

_CROSS_ATTENTION = {"cross_attention_states", "encoder_outputs"}
_TEXT, _SHIFT = [1, 2, 3], 50
_IMAGE, _OTHER_IMAGE, _SPAN = [1, 2, 3, 4, 5], [1, 2, 3, 6, 5], (1, 4)
_UNCHANGED = 1e-4


def objection(runner: Runner) -> str:
    if _CROSS_ATTENTION & inspect.signature(runner.model_class.__call__).parameters.keys():
        return "it has cross-attention, whose keys come from an image and not from its tokens"
    if arguments.takes_positions(runner.model) and not _shifts_text(runner):
        return "it numbers its tokens by a rule that kvcache does not know"
    return ""


def _shifts_text(runner: Runner) -> bool:
    """Whether the model's own positions for text are its offset and its `_rope_deltas`."""
    model, token = runner.model, mx.array([[3]])
    before = {name: getattr(model, name, None) for name in ("_rope_deltas", "_position_ids")}
    try:
        theirs, ours = runner.stock_caches(), runner.stock_caches()
        for caches in theirs, ours:
            runner.logits(mx.array([_TEXT]), caches)
        deltas = model._rope_deltas = mx.array([[_SHIFT]])  # noqa: SLF001
        wanted = runner.host.logits(runner.call(token, cache=theirs, rope_deltas=deltas))
        got = runner.logits(token, ours, position_ids=mx.full((3, 1, 1), len(_TEXT) + _SHIFT))
        return float(gap(got, wanted)) <= rounding([wanted])
    except Exception:  # It takes positions of another shape.
        return False
    finally:
        for name, value in before.items():
            setattr(model, name, value)


class _Trial:
    def __init__(self, runner: Runner, profile: Profile) -> None:
        self.runner, self.profile = runner, profile
        kinds = nn.Embedding, nn.QuantizedEmbedding
        tables = {name: m for name, m in runner.model.named_modules() if isinstance(m, kinds)}
        self.embed = tables[max(tables, key=lambda name: name.endswith("embed_tokens"))]

    def call(self, caches: Any, contents: list[int], typed: bool = True) -> mx.array:
        model, (start, stop) = self.runner.model, _SPAN
        marked = mx.array([[start <= place < stop for place in range(len(contents))]])
        placeholder = min(arguments.media_tokens(model, "image"), default=contents[start])
        more: dict[str, Any] = dict.fromkeys(arguments.TYPES * typed, marked.astype(mx.int32))
        if hasattr(model, "bidirectional_image_token_id"):
            more["has_image_tokens"] = True
        tokens, rows = mx.where(marked, placeholder, mx.array([_IMAGE])), mx.array([contents])
        return self.runner.logits(tokens, caches, inputs_embeds=self.embed(rows), **more)

    def stock(self, contents: list[int], after_text: bool = False) -> mx.array:
        caches = self.runner.stock_caches()
        if after_text:
            self.runner.logits(mx.array([_TEXT]), caches)
        return self.call(caches, contents)

    def sees_ahead(self, logits: mx.array, after_text: bool = False) -> bool:
        """Whether the image's last token changes the logits of its first."""
        other, first = self.stock(_OTHER_IMAGE, after_text), _SPAN[0]
        return float(gap(other[:, first], logits[:, first])) > _UNCHANGED

    def agrees(self, wanted: mx.array, routed: bool, spans: Sequence[tuple[int, int]] = ()) -> bool:
        cache = self.profile.trial_cache()
        try:
            run = Pass(cache, self.profile.routed, len(_IMAGE))
            run.take_images(routed, spans)
            got = run.run(partial(self._on, cache, typed=not spans))
            return float(gap(got, wanted)) <= rounding([wanted]) / 10
        except Exception:  # Anything that a model does with a stand-in.
            return False

    def _on(self, cache: ModelCache, typed: bool) -> mx.array:
        return self.call(self.profile.substitute(self.runner.stock_caches(), cache), _IMAGE, typed)


def with_an_image(profile: Profile, runner: Runner) -> Profile:
    if not profile.taken:
        return profile
    try:
        trial = _Trial(runner, profile)
        wanted = trial.stock(_IMAGE)
        see_ahead = trial.sees_ahead(wanted)
        only_first = see_ahead and not trial.sees_ahead(trial.stock(_IMAGE, True), after_text=True)
    except Exception as error:  # It needs more of an image than its embeddings.
        why = f"it does not run on an image's embeddings alone ({describe(error)})"
        return replace(profile, images=ImageHabits(False, True, objection=why))
    routed = not see_ahead and trial.agrees(wanted, routed=True)
    if not (routed or trial.agrees(wanted, routed=False)):
        reason = "with an image, its logits differ from those on its own cache"
        return profile.declined(reason, runner.stock_caches())
    if only_first and not trial.agrees(wanted, False, [_SPAN]):
        why = "it masks an image in a way of its own, and only on an empty cache"
        return replace(profile, images=ImageHabits(False, True, objection=why))
    return replace(profile, images=ImageHabits(routed, see_ahead, only_first))
