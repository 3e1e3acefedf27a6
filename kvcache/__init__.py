"""A fast, exact key-value cache for LLM decoding on MLX."""

import importlib
from types import ModuleType

from .cache import KVCache
from .errors import CacheOverflowError, KVCacheError, RollbackError
from .pool import Pool
from .standalone import copy, kv_cache_copy, saxpy

__all__ = [
    "CacheOverflowError",
    "KVCache",
    "KVCacheError",
    "Pool",
    "RollbackError",
    "copy",
    "kv_cache_copy",
    "saxpy",
]


def __getattr__(name: str) -> ModuleType:
    # `kvcache.lm` needs mlx-lm, which is optional, so it is imported on first use.
    if name == "lm":
        return importlib.import_module(".lm", __name__)
    raise AttributeError(f"module 'kvcache' has no attribute {name!r}")
