"""Attention for the model families that do more with their keys than hand them to the host's.

An override is a function that stands for one attention class's `__call__`. It uses the module's own
projections, so quantized weights, adapters and shards apply as they did, and it leaves the history
to the step. To add one, write the function and list it in FAMILIES.
"""

from typing import Any

from ..host import Host
from . import dense, latent, sparse
from .override import Family

# By host, since two that use one name need not mean the same attention.
FAMILIES = {
    "mlx_lm.models": (
        Family("Attention", dense.gemma2, ("attn_logit_softcapping", "repeats")),
        Family("Attention", dense.stablelm, ("qk_layernorm", "partial_rotary_factor")),
        Family("Attention", sparse.minimax_m3, ("index_topk_blocks",), sparse.minimax_m3_index),
        Family("BailingMLA", latent.bailing_moe_v3),
        Family("DeepseekV32Attention", sparse.deepseek_v32, (), sparse.deepseek_v32_index),
        Family("DeepseekV3Attention", latent.deepseek_v3),
        Family("Glm4MoeLiteAttention", latent.deepseek_v3),
        Family("KimiK3MLAAttention", latent.kimi_k3),
        Family("KimiMLAAttention", latent.deepseek_v3),
        Family("LongcatFlashMLA", latent.longcat_flash),
        Family("Mistral4Attention", latent.mistral4),
        Family("MultiLatentAttention", latent.bailing_hybrid),
    ),
    "mlx_vlm.models": (Family("Qwen4ExpAttention", sparse.qwen4, (), sparse.qwen4_index),),
}


def family_of(module: Any, host: Host) -> Family | None:
    """Wherever among its models the host keeps the class. A subclass may attend in another way."""
    own_class = type(module)
    if not own_class.__module__.startswith(f"{host.models}."):
        return None
    named = (family for family in FAMILIES[host.models] if family.name == own_class.__name__)
    return next((f for f in named if all(hasattr(module, mark) for mark in f.marks)), None)
