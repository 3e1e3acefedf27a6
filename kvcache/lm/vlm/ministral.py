"""mlx-vlm's Ministral 3 scales every row's queries by the first row's offset, read on the host.

That is wrong in a ragged batch, and cannot be traced. So those two get a call of our own.
"""

import functools
from typing import Any

import mlx.core as mx

from ...model.layers import LayerCache
from ...model.overrides.replacement import set_class

_CLASS = "mlx_vlm.models.mistral3.language", "Ministral3"


def _by_row(model: Any, x: mx.array, caches: list[Any]) -> mx.array:
    rope, n_tokens = model.config.rope_parameters, x.shape[1]
    positions = caches[0].offset.reshape(-1, 1, 1, 1) + mx.arange(n_tokens)[:, None]
    contexts = mx.floor(positions / rope["original_max_position_embeddings"])
    gain = (1 + rope["llama_4_scaling_beta"] * mx.log(1 + contexts)).astype(x.dtype)
    masks: dict[bool, Any] = {}
    for layer, cache in zip(model.layers, caches, strict=True):
        if (sliding := layer.use_sliding) not in masks:
            window = model.sliding_window if sliding else None
            masks[sliding] = cache.make_mask(n_tokens, window_size=window)
        x = layer(x, gain, masks[sliding], cache=cache)
    return model.norm(x)


@functools.cache
def _replaced(own_class: Any) -> type:
    def call(self: Any, inputs: Any, cache: Any = None, inputs_embeds: Any = None) -> mx.array:
        if cache and isinstance(cache[0], LayerCache) and isinstance(cache[0].offset, mx.array):  # type: ignore[attr-defined]
            x = self.embed_tokens(inputs) if inputs_embeds is None else inputs_embeds
            return _by_row(self, x, cache)
        return own_class.__call__(self, inputs, cache, inputs_embeds)

    namespace = {"__call__": call, "__module__": own_class.__module__, "stands_for": own_class}
    return type(own_class.__name__, (own_class,), namespace)


def switch(model: Any, on: bool) -> None:
    for part in model.modules():
        if (type(part).__module__, type(part).__name__) == _CLASS:
            own_class = vars(type(part)).get("stands_for", type(part))
            set_class(part, _replaced(own_class) if on else own_class)
