"""A cache's shape and a context length, from a model's config.json alone."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_CONTEXT_KEYS = (
    "max_position_embeddings",
    "max_sequence_length",
    "max_seq_len",
    "seq_length",
    "n_positions",
    "model_max_length",
)
_LARGEST_CONFIG = 16 * 2**20


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's settings, which a multimodal config nests."""
    nested = config.get("text_config") or config.get("llm_config") or {}
    return {**config, **(nested if isinstance(nested, Mapping) else vars(nested))}


def context_length(config: Mapping[str, Any]) -> int | None:
    config = text_config(config)
    lengths = [config[k] for k in _CONTEXT_KEYS if isinstance(config.get(k), int | float)]
    stated = next((int(n) for n in lengths if 0 < n < math.inf), None)
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    if stated and isinstance(scaling, Mapping) and isinstance(scaling.get("factor"), int | float):
        # Some configs leave the unscaled length in place when they scale the rotary embedding.
        original = scaling.get("original_max_position_embeddings") or stated
        return max(stated, int(original * scaling["factor"]))
    return stated


def read_config(model: str) -> dict[str, Any]:
    """`model` is a config file, a folder that holds config.json, or a name on Hugging Face."""
    path = Path(model).expanduser()
    if path.is_dir():
        path /= "config.json"
        if not path.is_file():
            raise ValueError(f"The folder {path.parent} has no config.json.")
    elif not path.exists():
        path = _download(model)
    if path.stat().st_size > _LARGEST_CONFIG:
        raise ValueError(f"{path} is over 16 MiB, too large for a config.json. Name the folder.")
    try:
        config = json.loads(path.read_bytes())  # As bytes, UTF-16 and byte-order marks work too.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds a JSON {type(config).__name__}, not a model's settings.")
    return config


def _download(name: str) -> Path:
    if name.endswith(".json") or name.startswith((".", "/", "~")):
        raise ValueError(f"There is no file or folder {name}.")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ValueError(
            f"{name} is no file or folder. To look it up on Hugging Face, install huggingface_hub."
        ) from None
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # The hub raises many kinds, its HTTP client's among them.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{name} is no file or folder, and Hugging Face gave no config.json for it: {reason}"
        ) from None
