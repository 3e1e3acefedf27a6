"""mlx-lm's entry."""

from typing import Any

import mlx_lm
from mlx_lm.models import base, cache

from ..model import layers as model_layers
from ..model.host import Host
from . import layers
from .attachment import Attachment


class StateLayer(layers.StateLayer, cache.ArraysCache):
    stock_class = cache.ArraysCache


class ChunkedLayer(layers.KVCacheLayer, model_layers.ChunkedLayer):
    merge: Any = property()
    """As mlx-lm's own has none, which tells its server that the model takes no batches."""


class CacheList(layers.LayerList, cache.CacheList):
    pass


# load_prompt_cache() looks class names up in its own module.
cache.KVCacheLayer, cache.StateLayer = layers.KVCacheLayer, StateLayer
cache.ChunkedLayer = ChunkedLayer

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
    chunked_cache=cache.ChunkedKVCache,
    chunked_layer=ChunkedLayer,
)
ATTACHMENT = Attachment
