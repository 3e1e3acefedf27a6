"""Images as mlx-vlm's processors prepare them."""

import hashlib
import json
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from mlx_vlm import utils

from ..image_files import ImageFile
from ..processors import Expansion, Processor

_SHOWN = [{"role": "user", "content": [{"type": "image", "image": ""}]}]
_SETTINGS = "preprocessor_config.json", "processor_config.json"
_lock = threading.Lock()  # A processor sets its tokenizer's padding in every call.


class VlmProcessor(Processor):
    """It is loaded for the first image, so that text never depends on it."""

    def __init__(self, folder: Path, tokenizer: Any, trust_remote_code: bool) -> None:
        super().__init__()
        self._folder, self._tokenizer, self._trusts = folder, tokenizer, trust_remote_code

    @cached_property
    def _own(self) -> Any:
        try:
            utils.get_model_and_args(utils.load_config(self._folder))  # It registers the class.
            return utils.load_processor(self._folder, False, trust_remote_code=self._trusts)
        except Exception as error:  # Processors raise whatever they like.
            raise ValueError(f"mlx-vlm cannot load the model's image processor: {error}") from None

    @cached_property
    def _settings(self) -> bytes:
        files = [self._folder / name for name in _SETTINGS]
        settings = [json.loads(file.read_bytes()) for file in files if file.exists()]
        return json.dumps(settings, sort_keys=True).encode()

    @cached_property
    def marker(self) -> str:
        """Gemma 3's template writes the token that opens an image, and others' the placeholder."""
        shown = self._tokenizer.apply_chat_template(_SHOWN, tokenize=False)
        for token in self.placeholder, getattr(self._own, "boi_token", None):
            if token and token in shown:
                return token
        raise ValueError(f"The model's chat template writes no {self.placeholder} for an image.")

    @cached_property
    def placeholder(self) -> str:
        if not (token := getattr(self._own, "image_token", None)):
            raise ValueError(f"The model's {type(self._own).__name__} names no image token.")
        return str(token)

    def process(self, image: Any) -> dict[str, Any]:
        with _lock:
            return utils.prepare_inputs(self._own, images=[image], prompts=[self.marker])

    def expand(self, image: Any) -> Expansion:
        output, tokenizer = self.process(image), self._tokenizer
        tokens = np.array(output["input_ids"])[0].tolist()
        ends = tokenizer.bos_token_id, tokenizer.eos_token_id  # Some processors always add them.
        text = tokenizer.decode(
            [token for token in tokens if token not in ends], clean_up_tokenization_spaces=False
        )
        grid = output.get("image_grid_thw")
        return Expansion(text, None if grid is None else tuple(np.array(grid)[0].tolist()))

    def digest(self, file: ImageFile) -> str:
        """Other settings would make other pixels of the same file."""
        digest = hashlib.sha256(self._settings)
        digest.update(file.data)
        return digest.hexdigest()
