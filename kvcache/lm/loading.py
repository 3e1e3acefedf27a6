"""Finding a model's files, and loading its weights. They are apart from its tokenizer."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import utils

from ..model.runner import Runner
from . import hosts, private

INSTALL = 'For models that take images, install kvcache with its "vlm" extra.'


def weight_bytes(name: str, is_adapter: bool = False) -> int:
    """Downloads what is missing. The hub's client raises errors of many kinds."""
    folder = Path(name) if is_adapter else private.model_folder(name)
    (folder / ("adapter_config.json" if is_adapter else "config.json")).stat()
    pattern = "adapters.safetensors" if is_adapter else "*.safetensors"
    if not (files := list(folder.glob(pattern))):
        raise FileNotFoundError(f"its folder has no {pattern}")
    return sum(file.stat().st_size for file in files)


def lm_has_code(config: dict[str, Any]) -> bool:
    try:
        return "model_file" in config or bool(private.model_classes(config))
    except ValueError:
        return False


def needs_vlm(config: dict[str, Any]) -> bool:
    """Whether it takes images, and mlx-lm has no code for them."""
    if not config.get("vision_config"):
        return False
    return not lm_has_code(config) or private.image_processor(config) is None


def load_weights(name: str, adapter: str | None = None, trust_remote_code: bool = False) -> Any:
    """By mlx-lm wherever it can, since prompts on disk are stored under its weights' name."""
    folder = private.model_folder(name)
    if needs_vlm(config := utils.load_config(folder)) and not lm_has_code(config):
        if "mlx_vlm" not in hosts.installed():
            raise ValueError(f"mlx-lm has no model of the type {config['model_type']}. {INSTALL}")
        from .vlm.loading import load_whole

        return load_whole(folder, adapter, trust_remote_code)
    model, _ = utils.load_model(folder, trust_remote_code=trust_remote_code)
    if adapter is not None:
        model = utils.load_adapters(model, adapter)
        model.eval()
    return model


class Tower:
    """What load_weights() leaves out of a model that takes images. See vlm/lending.py.

    Text must be served whatever goes wrong with it, so failures become a reason.
    """

    def __init__(self, name: str, trust_remote_code: bool, n_ranks: int) -> None:
        self._whole, self._why = None, ""
        config = utils.load_config(folder := private.model_folder(name))
        if not (needs_vlm(config) and lm_has_code(config)):
            return
        if n_ranks > 1:
            self._why = "It runs on several ranks."
        elif "mlx_vlm" not in hosts.installed():
            self._why = INSTALL
        else:
            try:
                from .vlm import loading

                self._whole = loading.load_tower(folder, trust_remote_code)
            except Exception as error:
                self._why = f"mlx-vlm cannot load it: {error!s:.300}"

    def join(self, runner: Runner) -> str:
        """Let the runner of the model's text take images, or say why it cannot."""
        whole, self._whole = self._whole, None
        if whole is not None:
            from .vlm.lending import lend

            try:
                lend(runner, whole)
            except Exception as error:
                return str(error)
        return self._why


def load_shard(name: str, pipeline: bool, trust_remote_code: bool) -> Any:
    """This rank's part of a model: some of its layers, or else a slice of each."""
    group, trust = mx.distributed.init(), {"trust_remote_code": trust_remote_code}
    groups = (group, None) if pipeline else (None, group)
    return utils.sharded_load(name, *groups, tokenizer_config=trust, **trust)[0]
