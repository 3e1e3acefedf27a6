"""The arguments of mlx-vlm's language models: which of them go by token, and what they say."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from ...model.host import leaves

Arguments = dict[str, Any]
TOKENS = "inputs"
TYPES = "mm_token_type_ids", "token_type_ids"
"""Per token: 0 for text, 1 for an image, 2 for video and 3 for sound."""
_MEDIA = re.compile(r"(image|video|audio)_token_(id|index)$")
_BY_TOKEN = (
    *(TOKENS, "inputs_embeds", "per_layer_inputs", "visual_pos_masks", *TYPES),
    *("attention_mask", "pos_hw", "position_ids"),
)


def takes_positions(model: Any) -> bool:
    """Whether it has multimodal RoPE, for which it keeps the last prompt's shift in itself."""
    return hasattr(model, "_rope_deltas")


def for_text(model: Any, tokens: mx.array, caches: Any) -> Arguments:
    added: Arguments = {}
    if hasattr(model, "bidirectional_image_token_id"):
        added["has_image_tokens"] = False
    if takes_positions(model):
        first = next(cache.offset for cache in leaves(caches) if hasattr(cache, "offset"))
        first = first.reshape(-1, 1) if isinstance(first, mx.array) else first
        added["position_ids"] = mx.broadcast_to(
            mx.arange(tokens.shape[1]) + first, (3, *tokens.shape)
        )
    return added


def media_tokens(model: Any, kind: str = "") -> set[int]:
    """The placeholders that a model's config names. A language model's may name none."""
    named = dict(getattr(getattr(model, "config", None), "__dict__", {}))
    named["image_token_id"] = getattr(
        model, "bidirectional_image_token_id", named.get("image_token_id")
    )
    fitting = (value for name, value in named.items() if _MEDIA.match(name) and kind in name)
    return {value for value in fitting if isinstance(value, int)}


def runs(marked: np.ndarray) -> list[tuple[int, int]]:
    """The ranges in which it is true."""
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False))
    return [(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def _by_token(given: Arguments, n_tokens: int) -> Iterator[tuple[str, int]]:
    """The arrays that have an entry for each of so many tokens, and along which axis."""
    for name in _BY_TOKEN:
        if isinstance(value := given.get(name), mx.array) and value.ndim > 1:
            axis = value.ndim - 1 if name == "position_ids" else 1
            if value.shape[axis] == n_tokens:
                yield name, axis


def changed(
    given: Arguments, n_tokens: int, change: Callable[[mx.array, int], mx.array]
) -> Arguments:
    return given | {name: change(given[name], axis) for name, axis in _by_token(given, n_tokens)}


def part_of(given: Arguments, n_tokens: int, start: int, stop: int) -> Arguments:
    """With the arrays that cover `n_tokens` cut to these."""
    part = changed(
        given, n_tokens, lambda x, axis: x[(slice(None),) * axis + (slice(start, stop),)]
    )
    visual, deep = given.get("visual_pos_masks"), given.get("deepstack_visual_embeds")
    if deep is not None and visual is not None and visual.shape[1] == n_tokens:
        columns = np.nonzero(np.array(visual))[1]  # It has a row for each of these alone.
        rows = mx.array(np.flatnonzero((start <= columns) & (columns < stop)), mx.uint32)
        part["deepstack_visual_embeds"] = [layer[rows] for layer in deep]
    return part


def taken(x: mx.array, axis: int, columns: mx.array) -> mx.array:
    """Each row's own `columns`, along the axis after that of the rows."""
    shape = (1,) * (axis - 1) + columns.shape + (1,) * (x.ndim - axis - 1)
    return mx.take_along_axis(x, columns.reshape(shape), axis)
