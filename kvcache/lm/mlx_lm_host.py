"""mlx-lm's entry."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np
from mlx_lm.models import base, cache

from ..model.cache import ModelCache
from ..model.host import Host
from ..model.images import Image, Piece, Vision, spliced
from . import layers
from .attachment import Attachment


class StateLayer(layers.StateLayer, cache.ArraysCache):
    stock_class = cache.ArraysCache


class CacheList(layers.LayerList, cache.CacheList):
    pass


# load_prompt_cache() looks class names up in its own module.
cache.KVCacheLayer, cache.StateLayer = layers.KVCacheLayer, StateLayer

HOST = Host(
    models="mlx_lm.models",
    version=mlx_lm.__version__,
    attention=base.scaled_dot_product_attention,
    kv_cache=cache.KVCache,
    ring_cache=cache.RotatingKVCache,
    arrays_cache=cache.ArraysCache,
    cache_list=cache.CacheList,
    attention_layer=layers.KVCacheLayer,
    state_layer=StateLayer,
    layer_list=CacheList,
)


class _Embedded:
    """The Vision of a model with embed_inputs(). An image loads as its array of pixels."""

    see_ahead = only_images = False

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    def identity(self, tokens: np.ndarray, image: Image) -> str:
        """The weights' name covers the vision tower. Prompts on disk are stored under this."""
        return image.digest

    def check(self, tokens: np.ndarray, images: Sequence[Image]) -> None:
        pass

    def positions(self, tokens: np.ndarray, image: Image) -> None:
        return None

    def encode(self, tokens: np.ndarray, image: Image) -> mx.array:
        own = mx.array(tokens[image.start : image.stop])
        mx.eval(
            rows := self._attachment.model.embed_inputs(own, pixel_values=[mx.array(image.load())])
        )
        return rows

    def feed(
        self,
        cache: ModelCache,
        tokens: np.ndarray,
        pieces: Sequence[Piece],
        positions: Any,
        drops_logits: bool,
    ) -> mx.array:
        ids = mx.array(tokens, mx.uint32)
        rows = spliced(self._attachment.model.embed_inputs(ids), pieces, lambda rows: rows)
        return self._attachment.forward(cache, ids[None], drops_logits, input_embeddings=rows[None])


class LmAttachment(Attachment):
    def vision(self) -> Vision:
        return _Embedded(self) if hasattr(self.model, "embed_inputs") else super().vision()


ATTACHMENT = LmAttachment
