"""mlx-vlm's entry."""

import mlx_vlm
from mlx_vlm.models import base, cache

from ...model.host import Host
from . import arguments, layers, probe
from .attachment import VlmAttachment

HOST = Host(
    models="mlx_vlm.models",
    version=mlx_vlm.__version__,
    attention=base.scaled_dot_product_attention,
    kv_cache=cache.KVCache,
    ring_cache=cache.RotatingKVCache,
    arrays_cache=cache.ArraysCache,
    cache_list=cache.CacheList,
    attention_layer=layers.KVCacheLayer,
    state_layer=layers.StateLayer,
    layer_list=layers.CacheList,
    logits=lambda output: getattr(output, "logits", output),
    output=base.LanguageModelOutput,
    for_text=arguments.for_text,
    objection=probe.objection,
    probe_more=probe.with_an_image,
)
ATTACHMENT = VlmAttachment
