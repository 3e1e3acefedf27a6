"""Images by mlx-vlm's vision towers, one at a time, for an ImagePrompt."""

import hashlib
import json
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_vlm.models.base import to_mlx

from ...model.cache import ModelCache
from ...model.images import Image, Piece, spliced
from ...model.runner import Runner
from ...model.weights import Weights
from . import arguments
from .arguments import TYPES, Arguments

_OF_THE_TEXT = {"input_ids", "attention_mask", *TYPES}
_FROM_TOKENS = {"per_layer_inputs", "position_ids", "rope_deltas"}
_FROM_PIXELS = {"inputs_embeds", "visual_pos_masks", "deepstack_visual_embeds"}
_MOST_LAYOUTS = 256


class _Encoded(NamedTuple):
    rows: mx.array
    deep: list[mx.array]
    """What the first layers add to the placeholders' rows."""
    visual: np.ndarray
    """Which of the image's tokens are placeholders."""


class VlmVision:
    """An image loads as the processor's output for it. `runner` runs the whole's language model.

    The caches are `owner`'s, which is the same runner unless it runs text by another host's code.
    """

    def __init__(self, whole: Any, runner: Runner, owner: Runner) -> None:
        habits, placeholders = runner.profile.images, arguments.media_tokens(whole, "image")
        why = habits.objection or (not runner.holds_all and "it keeps caches of its own")
        if why := why or (not placeholders and "its config names no image token"):
            raise ValueError(f"This model's images cannot be fed in parts, since {why}.")
        self._whole, self._runner, self._owner = whole, runner, weakref.proxy(owner)
        self._placeholders = [*placeholders]
        self.see_ahead, self.is_guest = habits.see_ahead, owner is not runner
        self._shared = owner.weights if self.is_guest else None
        self._tower = nn.Module()
        dict.update(self._tower, {k: v for k, v in whole.items() if v is not runner.model})
        self._tower.config = whole.config
        self._tower_weights = Weights.of(self._tower, runner.host.version)
        self._layouts: dict[Any, np.ndarray] = {}

    def identity(self, tokens: np.ndarray, image: Image) -> str:
        """The weights' name is the language model's alone, which text has too."""
        if self._owner.watches:
            self._tower_weights = Weights.of(self._tower, self._runner.host.version)
        grid = image.grid and [*map(int, image.grid)]
        named = json.dumps([image.digest, self._tower_weights.name, grid]).encode()
        return hashlib.sha256(named + tokens[image.start : image.stop].tobytes()).hexdigest()

    def check(self, tokens: np.ndarray, images: Sequence[Image]) -> None:
        stray = np.isin(tokens, self._placeholders)
        for image in images:
            if not stray[image.start] or not stray[image.stop - 1]:
                raise ValueError(
                    f"The image from {image.start:,} to {image.stop:,} must begin and end with the "
                    f"model's placeholder, token {self._placeholders[0]}."
                )
            if image.grid is None and arguments.takes_positions(self._runner.model):
                raise ValueError("This model's positions need each image's `grid`.")
            stray[image.start : image.stop] = False
        if stray.any():
            raise ValueError(
                f"Token {stray.argmax():,} is the placeholder of an image, but belongs to none. "
                "Take it out of the text."
            )

    def _alone(self, tokens: np.ndarray, image: Image) -> mx.array:
        """The image between two tokens of text. Models find it by the one before."""
        before = tokens[image.start - 1] if image.start else 0
        before = 0 if before in self._placeholders else before
        return mx.array(np.r_[before, tokens[image.start : image.stop], 0][None], mx.int32)

    def positions(self, tokens: np.ndarray, image: Image) -> np.ndarray | None:
        if not arguments.takes_positions(model := self._runner.model):
            return None
        key = tokens[max(image.start - 1, 0) : image.stop].tobytes(), *(image.grid or ())
        if key not in self._layouts:
            if len(self._layouts) == _MOST_LAYOUTS:
                self._layouts.clear()
            found, _ = model.get_rope_index(self._alone(tokens, image), mx.array([image.grid]))
            self._layouts[key] = np.array(found)[:, 0, 1:] - 1
        return self._layouts[key]

    def encode(self, tokens: np.ndarray, image: Image) -> _Encoded:
        given = to_mlx({k: v for k, v in dict(image.load()).items() if k not in _OF_THE_TEXT})
        grid = given.get("image_grid_thw")
        if image.grid and grid is not None and grid.tolist() != [list(image.grid)]:
            raise ValueError(
                f"An image was listed with the grid {image.grid}, but has {grid.tolist()}."
            )
        ids = self._alone(tokens, image)
        found = self._features(ids, given.pop("pixel_values"), **given)
        visual = np.isin(tokens[image.start : image.stop], self._placeholders)
        rows, deep = found["inputs_embeds"][0], [*found.get("deepstack_visual_embeds", ())]
        unknown = sorted(found.keys() - _FROM_TOKENS - _FROM_PIXELS)
        if unknown or len(rows) != ids.size or any(len(x) != visual.sum() for x in deep):
            why = (
                f"need {', '.join(unknown)}" if unknown else "do not match their tokens one to one"
            )
            raise ValueError(f"This model's images cannot be fed in parts, since they {why}.")
        mx.eval(rows := rows[1:-1], deep)
        return _Encoded(rows, deep, visual)

    def _features(self, ids: mx.array, pixels: Any = None, **given: Any) -> Arguments:
        found = self._whole.get_input_embeddings(ids, pixels, **given).to_dict()
        return {name: value for name, value in found.items() if value is not None}

    def feed(
        self,
        cache: ModelCache,
        tokens: np.ndarray,
        pieces: Sequence[Piece],
        positions: np.ndarray | None,
    ) -> None:
        self._owner.check(cache)
        if self._shared not in (None, self._owner.weights):
            raise ValueError(
                "The model has other weights than it lent for images. Lend them again."
            )
        ids, visual = mx.array(tokens[None], mx.int32), np.isin(tokens, self._placeholders)
        text = self._features(ids)
        types = mx.array(visual[None].astype(np.int32))
        given: Arguments = dict.fromkeys(TYPES, types)
        given["inputs_embeds"] = spliced(text["inputs_embeds"][0], pieces, lambda x: x.rows)[None]
        given["logits_to_keep"] = 1
        if "per_layer_inputs" in text:
            given["per_layer_inputs"] = text["per_layer_inputs"]
        if positions is not None:
            given["position_ids"] = mx.array(positions[:, None], mx.int32)
        if pieces[0].encoded.deep:
            given["visual_pos_masks"] = types == 1
            by_layer = zip(*map(_deep_rows, pieces), strict=True)
            given["deepstack_visual_embeds"] = [mx.concatenate([*parts]) for parts in by_layer]
        if hasattr(self._runner.model, "bidirectional_image_token_id"):
            given["has_image_tokens"] = True
        plainly = partial(self._call, cache, ids, given, arguments.runs(visual))
        self._runner.run(cache, len(tokens), plainly, drops_logits=True)
        if self.is_guest:  # The owner's modules cannot replay what these were given.
            cache.settle(cache.state._replace(histories=((),) * len(cache.state.histories)))

    def _call(self, cache: ModelCache, ids: mx.array, given: Arguments, spans: Any) -> mx.array:
        run, habits = cache.current, self._runner.profile.images
        run.unshift()
        run.take_images(habits.routed, spans if habits.masked_by_cache else ())
        run.narrows = True
        return self._runner.logits(ids, self._runner.layers(cache), **given)


def _deep_rows(piece: Piece) -> list[mx.array]:
    (_, deep, visual), rows = piece.encoded, piece.rows
    first, last = (int(visual[:end].sum()) for end in (rows.start, rows.stop))
    return [layer[first:last] for layer in deep]
