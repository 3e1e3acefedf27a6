"""The names that kvcache calls in mlx-lm beyond its documented API.

They may change in any release. `serve` checks them when it starts. `callers` holds what is read
from mlx-lm's frames.
"""

import argparse
import importlib
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mlx_lm import utils

from ..errors import KVCacheError
from ..spec.versions import TESTED

SERVER_NEEDS = {
    "mlx_lm.generate": [
        "make_stop_sequences",
        "make_text_state_machine",
        "maybe_quantize_kv_cache",
        "StopSequences.matcher",
    ],
    "mlx_lm.models.cache": ["PromptTrie.search", "PromptTrie.get"],
    "mlx_lm.utils": ["_download"],
    "mlx_lm.server": [
        "APIHandler._set_completion_headers",
        "APIHandler.handle_completion",
        "APIHandler.validate_model_parameters",
        "GenerationContext",
        "Response",
        "ResponseGenerator._tokenize",
        "get_system_fingerprint",
    ],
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


def tokenize(
    tokenizer: Any, processor: Any, flags: argparse.Namespace, request: Any, args: Any
) -> tuple[list[int], list[list[int]], str, Any]:
    """A request's tokens, the same in segments, the state that its reply starts in, its images."""
    from mlx_lm import server

    generator = SimpleNamespace(model_provider=SimpleNamespace(processor=processor, cli_args=flags))
    found = server.ResponseGenerator._tokenize(generator, tokenizer, request, args)  # noqa: SLF001
    tokens, segments, _, state, *images = found  # mlx-lm 0.32.0 takes no images.
    return tokens, segments, state, images[0] if images else None


def begin_json(handler: Any, status: int) -> None:
    """Start an APIHandler's response afresh. It may hold a status line that it has not sent."""
    handler._headers_buffer = []  # noqa: SLF001
    handler._set_completion_headers(status)  # noqa: SLF001
