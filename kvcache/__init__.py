"""A fast, exact key-value cache for LLM decoding on MLX."""

import importlib
from types import ModuleType

from .cache import KVCache
from .errors import CacheOverflowError, KVCacheError, RollbackError, StepError
from .pool import Pool
from .standalone import copy, kv_cache_copy, saxpy
from .step.capture import capture
from .step.step import Step

__version__ = "0.2.0"
__all__ = [
    "CacheOverflowError",
    "KVCache",
    "KVCacheError",
    "Pool",
    "RollbackError",
    "Step",
    "StepError",
    "capture",
    "copy",
    "kv_cache_copy",
    "saxpy",
]


def __getattr__(name: str) -> ModuleType:
    # `kvcache.lm` needs mlx-lm, which is optional, so it is imported on first use.
    if name == "lm":
        return importlib.import_module(".lm", __name__)
    raise AttributeError(f"module 'kvcache' has no attribute {name!r}")
