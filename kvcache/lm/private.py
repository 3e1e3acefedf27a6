"""The names that kvcache calls in mlx-lm beyond its documented API.

They may change in any release. `serve` checks them when it starts. `callers` holds what is read
from mlx-lm's frames.
"""

import importlib
from importlib.metadata import version
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Any

from mlx_lm import utils

from ..errors import KVCacheError
from ..spec.versions import TESTED

SERVER_NEEDS = {
    "mlx_lm.generate": ["maybe_quantize_kv_cache"],
    "mlx_lm.models.cache": ["PromptTrie.search", "PromptTrie.get"],
    "mlx_lm.tokenizer_utils": [
        "TokenizerWrapper.rfind_think_start",
        "TokenizerWrapper.tool_parser",
    ],
    "mlx_lm.utils": ["_download", "_get_classes", "load_adapters", "sharded_load"],
}


def check_server() -> None:
    """Raise, naming the version to install, unless the server has all that it needs."""
    missing = []
    for module, names in SERVER_NEEDS.items():
        for name in names:
            try:
                attrgetter(name)(importlib.import_module(module))
            except (AttributeError, ImportError):
                missing.append(f"{module}.{name}")
    if missing:
        raise KVCacheError(
            f"The server cannot run on mlx-lm {version('mlx-lm')}, which lacks "
            f"{', '.join(missing)}. Run: pip install mlx-lm=={TESTED['mlx-lm'][1]}"
        )


def trie_of(prompt_cache: Any) -> Any:
    """The PromptTrie of an LRUPromptCache."""
    return prompt_cache._trie  # noqa: SLF001


def model_folder(name: str) -> Path:
    """Where a model's files are, once they have been downloaded."""
    return utils._download(name)  # noqa: SLF001


def model_classes(config: dict[str, Any]) -> tuple[Any, Any]:
    """The Model and ModelArgs of mlx-lm's own that a config names."""
    return utils._get_classes(config)  # noqa: SLF001


def inner_tokenizer(tokenizer: Any) -> Any:
    """The transformers tokenizer in a TokenizerWrapper."""
    return tokenizer._tokenizer  # noqa: SLF001


def image_processor(config: dict[str, Any]) -> Any:
    """The one for a model's config, or None. mlx-lm 0.32.0 takes no images."""
    if not config.get("vision_config") or not find_spec("mlx_lm.processors"):
        return None
    from mlx_lm.processors import load_processor

    model_class = object if "model_file" in config else model_classes(config)[0]
    return load_processor(model_class.__new__(model_class), config)  # It looks only at the class.
