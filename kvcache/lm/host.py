"""mlx-lm, as kvcache.model sees it."""

import mlx_lm
from mlx_lm.models import base, cache

from ..model.host import Host
from .layers import KVCacheLayer, LayerList, StateLayer

MLX_LM = Host(
    models="mlx_lm.models",
    version=mlx_lm.__version__,
    attention=base.scaled_dot_product_attention,
    kv_cache=cache.KVCache,
    ring_cache=cache.RotatingKVCache,
    arrays_cache=cache.ArraysCache,
    cache_list=cache.CacheList,
    attention_layer=KVCacheLayer,
    state_layer=StateLayer,
    layer_list=LayerList,
)
