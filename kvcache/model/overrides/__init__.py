"""Attention for the model families that do more with their keys than hand them to mlx-lm's.

An override is a function that stands for one attention class's `__call__`. It uses the module's own
projections, so quantized weights, adapters and shards apply as they did, and it leaves the history
to Step.attend(). To add one, write the function and name it in OVERRIDES.
"""

from typing import Any

from ..host import Host
from . import dense, latent
from .override import Override

OVERRIDES: dict[str, Override] = {
    "bailing_hybrid.MultiLatentAttention": latent.bailing_hybrid,
    "bailing_moe_v3.BailingMLA": latent.bailing_moe_v3,
    "deepseek_v3.DeepseekV3Attention": latent.deepseek_v3,
    "gemma2.Attention": dense.gemma2,
    "glm4_moe_lite.Glm4MoeLiteAttention": latent.deepseek_v3,
    "kimi_k3.KimiK3MLAAttention": latent.kimi_k3,
    "kimi_linear.KimiMLAAttention": latent.deepseek_v3,
    "longcat_flash.LongcatFlashMLA": latent.longcat_flash,
    "mistral4.Mistral4Attention": latent.mistral4,
    "stablelm.Attention": dense.stablelm,
}


def override_of(own_class: Any, host: Host) -> Override | None:
    """A subclass has none, since it may attend in another way."""
    package, _, module = own_class.__module__.rpartition(".")
    return OVERRIDES.get(f"{module}.{own_class.__name__}") if package == host.models else None
