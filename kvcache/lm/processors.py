"""From a rendered prompt and its image files to tokens, without decoding any of them.

How many tokens an image gets depends only on its size. So a blank image of each size is processed
once, and a file is decoded only if a pass needs its rows. That holds after a restart too.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ..model.images import Image
from .image_files import ImageFile

MOST_IMAGES, MOST_PIXELS, MOST_PIXELS_IN_ALL = 128, 50_000_000, 1_000_000_000
_MOST_SIZES = 1024
_CUT = "\ufdd0"  # Unicode keeps it for a program's own use.


class Expansion(NamedTuple):
    """What an image of some size is in a prompt."""

    text: str
    grid: tuple[int, int, int] | None = None


class Processor(ABC):
    """Any thread may use it."""

    fetches = False
    """Whether the server takes an image's URL in the place of its data."""

    def __init__(self) -> None:
        self._expansions: dict[tuple[int, int], Expansion] = {}

    @property
    @abstractmethod
    def marker(self) -> str:
        """What the chat template writes for an image. Raises ValueError if none can be taken."""

    @property
    def placeholder(self) -> str:
        """The token in whose place an image's rows go."""
        return self.marker

    @abstractmethod
    def expand(self, image: Any) -> Expansion: ...

    @abstractmethod
    def process(self, image: Any) -> Any:
        """What the host's Vision takes."""

    @abstractmethod
    def digest(self, file: ImageFile) -> str: ...

    def escaped(self, value: Any) -> Any:
        """Messages or tools, marked so that prompt() takes no text in them for an image."""
        if isinstance(value, dict):
            is_image = value.get("type") == "image" and "image" in value
            return value if is_image else {key: self.escaped(x) for key, x in value.items()}
        if isinstance(value, list):
            return [*map(self.escaped, value)]
        for token in {self.marker, self.placeholder} if isinstance(value, str) else ():
            value = value.replace(token, token[0] + _CUT + token[1:])
        return value

    def prompt(
        self,
        text: str,
        urls: Sequence[str],
        encode: Callable[[str], list[int]],
        capacity: int | None = None,
    ) -> tuple[list[int], list[Image]]:
        """`text` has a marker for each data URL. Raises ValueError, or OverflowError."""
        first, *rest = text.split(self.marker)
        if len(rest) != len(urls):
            raise ValueError(
                f"The messages have {len(urls)} images, of which the model's chat template shows "
                f"{len(rest)}. Put them in messages of the user."
            )
        files, expansions, counts = _within_limits(urls), [], []
        for file in files:
            expansions.append(self._expansion(file))
            counts.append(expansions[-1].text.count(self.placeholder))
            if capacity is not None and sum(counts) >= capacity:
                raise OverflowError(
                    f"Up to image {len(counts)} it has {sum(counts):,} tokens or more, which "
                    f"leaves no room in a capacity of {capacity:,}."
                )
        text = first + "".join(x.text + after for x, after in zip(expansions, rest, strict=True))
        tokens = [*chain.from_iterable(map(encode, text.split(_CUT)))]
        places = np.flatnonzero(np.array(tokens) == encode(self.placeholder)[-1])
        if len(places) != sum(counts) or not all(counts):
            raise ValueError(
                f"The images need {sum(counts):,} tokens of {self.placeholder}, but the model's "
                f"tokenizer finds {len(places):,}."
            )
        spans = np.split(places, np.cumsum(counts)[:-1])
        return tokens, [
            Image(self.digest(file), int(at[0]), int(at[-1]) + 1, partial(self._load, file), x.grid)
            for file, x, at in zip(files, expansions, spans, strict=True)
        ]

    def _expansion(self, file: ImageFile) -> Expansion:
        import PIL.Image

        if (known := self._expansions.get(size := file.size)) is None:
            if len(self._expansions) >= _MOST_SIZES:
                self._expansions.clear()
            try:
                known = self._expansions[size] = self.expand(PIL.Image.new("RGB", size))
            except ValueError as error:
                raise ValueError(
                    f"{file.name} has {size[0]:,} x {size[1]:,} pixels, which the model's "
                    f"processor refuses. Crop or scale it. {error}"
                ) from None
        return known

    def _load(self, file: ImageFile) -> Any:
        return self.process(file.decoded())


def check_number(n_images: int) -> None:
    if n_images > MOST_IMAGES:
        raise ValueError(f"The prompt has {n_images:,} images. The limit is {MOST_IMAGES}.")


def _within_limits(urls: Sequence[str]) -> list[ImageFile]:
    check_number(len(urls))
    files = [ImageFile.read(f"Image {number}", url) for number, url in enumerate(urls, 1)]
    for file in files:
        if (width := file.size[0]) * (height := file.size[1]) > MOST_PIXELS:
            raise ValueError(
                f"{file.name} has {width:,} x {height:,} pixels. The limit is {MOST_PIXELS:,}. "
                "Scale it down."
            )
    if (n_pixels := sum(file.size[0] * file.size[1] for file in files)) > MOST_PIXELS_IN_ALL:
        raise ValueError(
            f"The images have {n_pixels:,} pixels in all. The limit is {MOST_PIXELS_IN_ALL:,}. "
            "Scale them down, or leave some out."
        )
    return files


class LmProcessor(Processor):
    """Around one of mlx_lm.processors."""

    fetches = True

    def __init__(self, own: Any) -> None:
        super().__init__()
        self._own = own

    @property
    def marker(self) -> str:
        return self._own.image_token

    def expand(self, image: Any) -> Expansion:
        return Expansion(self._own(self.marker, images=[np.asarray(image)])[0])

    def process(self, image: Any) -> Any:
        return self._own(self.marker, images=[np.asarray(image)])[1][0]

    def _load(self, file: ImageFile) -> Any:
        """Prompts on disk were computed with transparency dropped, as mlx-lm drops it."""
        return self.process(file.decoded(on_white=False))

    def digest(self, file: ImageFile) -> str:
        """Prompts on disk are stored under it. Those of an image on its side were left so."""
        turned = "" if file.orientation == 1 else "upright"
        return hashlib.sha256((turned + file.url).encode()).hexdigest()
