"""Finding a model's files, and loading its weights. They are apart from its tokenizer."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import utils

from . import private


def weight_bytes(name: str, is_adapter: bool = False) -> int:
    """Downloads what is missing. The hub's client raises errors of many kinds."""
    folder = Path(name) if is_adapter else private.model_folder(name)
    (folder / ("adapter_config.json" if is_adapter else "config.json")).stat()
    pattern = "adapters.safetensors" if is_adapter else "*.safetensors"
    if not (files := list(folder.glob(pattern))):
        raise FileNotFoundError(f"its folder has no {pattern}")
    return sum(file.stat().st_size for file in files)


def load_weights(name: str, adapter: str | None = None, trust_remote_code: bool = False) -> Any:
    model, _ = utils.load_model(private.model_folder(name), trust_remote_code=trust_remote_code)
    if adapter is not None:
        model = utils.load_adapters(model, adapter)
        model.eval()
    return model


def load_shard(name: str, pipeline: bool, trust_remote_code: bool) -> Any:
    """This rank's part of a model: some of its layers, or else a slice of each."""
    group, trust = mx.distributed.init(), {"trust_remote_code": trust_remote_code}
    groups = (group, None) if pipeline else (None, group)
    return utils.sharded_load(name, *groups, tokenizer_config=trust, **trust)[0]
