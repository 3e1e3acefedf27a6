"""kvcache inside mlx-lm. This is the only part of the package that imports mlx-lm."""

try:
    import mlx_lm  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'kvcache.lm needs mlx-lm ({error}). Install kvcache with its "lm" extra.', name=error.name
    ) from None

from .attachment import attach, detach
from .loops import fork, kv_cache, trim
from .prompt_cache import PromptCache

__all__ = ["PromptCache", "attach", "detach", "fork", "kv_cache", "trim"]
