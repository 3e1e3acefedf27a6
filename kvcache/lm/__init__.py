"""kvcache inside mlx-lm and mlx-vlm. This is the only part of the package that imports them."""

from typing import Any

from . import hosts
from .attachment import attach, detach
from .loops import fork, kv_cache, trim

__all__ = ["attach", "detach", "fork", "kv_cache", "trim"]

if not hosts.installed():
    raise ModuleNotFoundError(
        'kvcache.lm needs mlx-lm or mlx-vlm. Install kvcache with its "lm" or "vlm" extra.',
        name="mlx_lm",
    )
if "mlx_lm" in hosts.installed():
    from . import mlx_lm_host  # noqa: F401  From here on, load_prompt_cache() knows our layers.
    from .prompt_cache import PromptCache

    __all__ += ["PromptCache"]


def __getattr__(name: str) -> Any:
    if name == "PromptCache":
        raise ModuleNotFoundError(
            'PromptCache needs mlx-lm. Install kvcache with its "lm" extra.', name="mlx_lm"
        )
    raise AttributeError(f"module 'kvcache.lm' has no attribute {name!r}")
