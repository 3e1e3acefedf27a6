"""Read a model's config.json, and the context length in it."""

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
_SCALED_ALREADY = ("llama3", "longrope", "su")  # With these, the stated length is the scaled one.
_GEMMA3_CONTEXT = 131_072
_LARGEST_CONFIG = 16 * 2**20


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's settings, which a multimodal config nests."""
    nested = config.get("text_config") or config.get("llm_config") or {}
    if not isinstance(nested, Mapping) and not hasattr(nested, "__dict__"):
        raise ValueError(f"The config's `text_config` must hold settings, not {nested!r:.60}.")
    return {**config, **(nested if isinstance(nested, Mapping) else vars(nested))}


def context_length(config: Mapping[str, Any]) -> int | None:
    config = text_config(config)
    lengths = [config[k] for k in _CONTEXT_KEYS if isinstance(config.get(k), int | float)]
    stated = next((int(n) for n in lengths if 0 < n < math.inf), None)
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(scaling, Mapping) or not isinstance(scaling.get("factor"), int | float):
        return stated
    factor, original = scaling["factor"], scaling.get("original_max_position_embeddings") or stated
    if not 0 < factor < 2**32 or not isinstance(original or 1, int | float) or original == math.inf:
        raise ValueError(
            f"The config scales its rotary embedding by a `factor` of {factor} from a length of "
            f"{original!r}. Both must be finite numbers above 0."
        )
    if config.get("model_type") in ("gemma3", "gemma3_text"):
        # The scaled Gemma 3s state no length, or the scaled one. mlx-lm's default is the 1B's.
        return max(stated or 0, _GEMMA3_CONTEXT)
    if not stated or (scaling.get("rope_type") or scaling.get("type")) in _SCALED_ALREADY:
        return stated
    # Some configs leave the unscaled length in place when they scale the rotary embedding.
    return max(stated, int((original or stated) * factor))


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
        config = json.loads(path.read_bytes(), parse_float=_number, object_hook=_untagged)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds a JSON {type(config).__name__}, not a model's settings.")
    return config


def _number(text: str) -> int | float:
    """Some tools write 32 as 32.0."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _untagged(found: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(str(found["__float__"])) if found.keys() == {"__float__"} else found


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
