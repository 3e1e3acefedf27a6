"""mlx-lm's HTTP handler, and the tokenizer that it works with."""

from typing import Any

from mlx_lm import server, utils
from mlx_lm.generate import make_text_state_machine
from mlx_lm.server import APIHandler, GenerationContext, Response, get_system_fingerprint

from . import private

__all__ = [
    "APIHandler",
    "GenerationContext",
    "Response",
    "get_system_fingerprint",
    "make_text_state_machine",
]


def load_text(name: str, options: dict[str, Any]) -> tuple[Any, Any]:
    """A model's tokenizer, and its image processor or None."""
    folder = private.model_folder(name)
    config = utils.load_config(folder)
    tokenizer = utils.load_tokenizer(folder, options, eos_token_ids=config.get("eos_token_id"))
    if not hasattr(server, "load_processor"):
        return tokenizer, None
    model_class = private.model_classes(config)[0] if config.get("vision_config") else dict
    return tokenizer, server.load_processor(model_class.__new__(model_class), config)
