"""Loading a checkpoint with its vision tower."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_vlm import utils


def load_whole(folder: Path, adapter: str | None, trust_remote_code: bool) -> Any:
    model = utils.load_model(folder, trust_remote_code=trust_remote_code)
    if adapter is not None:
        model = utils.apply_lora_layers(model, adapter)
        model.eval()
    return model


def load_tower(folder: Path, trust_remote_code: bool) -> Any:
    """For lend(). The weights of its language model are not read."""
    whole = utils.load_model(folder, lazy=True, trust_remote_code=trust_remote_code)
    tower = {name: x for name, x in whole.parameters().items() if name != "language_model"}
    if not tree_flatten(tower):
        raise ValueError("its files have no vision tower.")
    mx.eval(tower)
    return whole
