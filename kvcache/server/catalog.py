"""Which model a request means, and that model's translator."""

import os
import threading
from collections import OrderedDict
from typing import Any

from ..engine.engine import Engine
from ..engine.models import weight_bytes
from ..engine.request import ModelKey
from ..lm.text import TextSource, downloaded_models, load_text
from .bodies import DEFAULT_MODEL
from .config import ServerConfig
from .errors import Refusal
from .translator import Translator

_MOST_TRANSLATORS = 4


def _plain(name: Any) -> Any:
    """A folder is one model, however it is spelled."""
    return os.path.realpath(name) if name and os.path.isdir(name) else name or None


class Catalog:
    def __init__(self, config: ServerConfig, engine: Engine) -> None:
        self._config, self._engine = config, engine
        self.served: str | None = _plain(config.model)
        self._translators: OrderedDict[str, tuple[Any, Translator]] = OrderedDict()
        self._lock = threading.Lock()

    def names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.served, *downloaded_models()])))

    def model_for(self, name: str) -> str | None:
        """Agents send names of their own, which are neither a path nor a repository id."""
        named = "/" in name or os.path.isfile(os.path.join(name, "config.json"))
        if name == DEFAULT_MODEL or (self.served and not named):
            return self.served
        return _plain(name)

    def key_for(
        self, name: str, adapter: str | None = None, draft: str | None = DEFAULT_MODEL
    ) -> ModelKey:
        """The served model comes with its adapter, under any of its names."""
        if (model := self.model_for(name)) is None:
            raise Refusal("The server has no default model. Name one, or give it --model.", 404)
        if adapter is None and model == self.served:
            adapter = self._config.adapter
        draft = self._config.draft if draft == DEFAULT_MODEL else draft
        return ModelKey(model, _plain(adapter), _plain(draft))

    def translator(self, key: ModelKey) -> Translator:
        """It may download the model."""
        known = self._translators.get(key.model)
        if known is not None and self._engine.limits(key) is not None:
            return known[1]
        weight_bytes(key)
        source = TextSource(key.model, self._config.trust_remote_code, self._config.chat_template)
        try:
            stamp = source.stamp()
            with self._lock:
                if (known := self._translators.get(key.model)) is None or known[0] != stamp:
                    known = stamp, Translator(load_text(source), self._config)
                self._translators[key.model] = known
                self._translators.move_to_end(key.model)
                if len(self._translators) > _MOST_TRANSLATORS:
                    self._translators.popitem(last=False)
        except Exception as error:  # Tokenizers raise whatever they like.
            status = 400 if isinstance(error, ValueError) else 404
            raise Refusal(f"The model cannot be loaded: {error}", status) from None
        return known[1]
