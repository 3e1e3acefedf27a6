"""Images for a model of mlx-lm's that has embed_inputs()."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ..model.images import Image, Piece, spliced
from .batch_caches import BatchCache


class Embedded:
    """A Vision that feeds any BatchCache, since such a model may keep caches of its own."""

    see_ahead = is_guest = False

    def __init__(self, model: Any) -> None:
        self._embed = model.embed_inputs

    def identity(self, tokens: np.ndarray, image: Image) -> str:
        """The weights' name covers the vision tower. Prompts on disk are stored under this."""
        return image.digest

    def check(self, tokens: np.ndarray, images: Sequence[Image]) -> None:
        pass

    def positions(self, tokens: np.ndarray, image: Image) -> None:
        return None

    def encode(self, tokens: np.ndarray, image: Image) -> mx.array:
        own = mx.array(tokens[image.start : image.stop])
        mx.eval(rows := self._embed(own, pixel_values=[image.load()]))
        return rows

    def feed(
        self, cache: BatchCache, tokens: np.ndarray, pieces: Sequence[Piece], positions: Any
    ) -> None:
        ids = mx.array(tokens, mx.uint32)
        rows = spliced(self._embed(ids), pieces, lambda rows: rows)
        cache.forward(ids[None], n_logits=0, embeddings=rows[None])
