"""A prompt with images: what it is stored under, where it may be cut, and feeding a part of it."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from ..pool import Lookup
from .cache import ModelCache
from .shifts import Shifts


class Image(NamedTuple):
    digest: str
    """The SHA-256 of its contents, in hex."""
    start: int
    stop: int
    """From its first placeholder to after its last. Tokens that part its tiles are included."""
    load: Callable[[], Any]
    """Gives what the model's processor makes of this image alone. A hit never calls it."""
    grid: tuple[int, int, int] | None = None
    """The processor's `image_grid_thw`, if it gives one. Positions need it after a hit too."""


class Piece(NamedTuple):
    """The part of an image that falls into a pass."""

    encoded: Any
    rows: slice
    """Among the image's tokens."""
    columns: slice
    """Among those of the pass."""


class Vision(Protocol):
    """What a host does with images."""

    see_ahead: bool
    """Whether an image's tokens see each other."""
    only_images: bool
    """Whether text is better left to the runner's own passes."""

    def identity(self, tokens: np.ndarray, image: Image) -> str:
        """A hex digest of all that the image's rows depend on, apart from the text before it."""

    def check(self, tokens: np.ndarray, images: Sequence[Image]) -> None:
        """Raise ValueError unless the model can take these."""

    def positions(self, tokens: np.ndarray, image: Image) -> np.ndarray | None:
        """`[axes, tokens + 1]`, from 0: the image's and the next token's. None if as for text."""

    def encode(self, tokens: np.ndarray, image: Image) -> Any: ...

    def feed(
        self,
        cache: ModelCache,
        tokens: np.ndarray,
        pieces: Sequence[Piece],
        positions: np.ndarray | None,
        drops_logits: bool,
    ) -> mx.array:
        """One pass. Of its logits, at least the last token's."""


def spliced(
    text: mx.array, pieces: Sequence[Piece], rows_of: Callable[[Any], mx.array]
) -> mx.array:
    """`[tokens, width]` embeddings, with the images' in the place of their placeholders'."""
    parts, done = [], 0
    for encoded, rows, columns in pieces:
        parts += [text[done : columns.start], rows_of(encoded)[rows].astype(text.dtype)]
        done = columns.stop
    return mx.concatenate([*parts, text[done:]])


class ImagePrompt:
    """What Runner.prompt() gives. With no images it is a plain prompt, on any model.

    prompt = runner.prompt(tokens, images)
    cache = prompt.open()
    while (stop := prompt.chunk_end(cache.offsets[0], 2048)) < len(tokens):
        prompt.feed(cache, stop, drops_logits=True)
    logits = prompt.feed(cache, len(tokens))
    runner.release(cache, prompt.key)
    """

    def __init__(self, runner: Any, tokens: Sequence[int], images: Sequence[Image]) -> None:
        self._runner, self._tokens, self._images = runner, np.array(tokens, np.int64), [*images]
        self._stops = [image.stop for image in images]
        self._encoded: dict[int, Any] = {}
        """By its start, an image that the last pass ended in."""
        for image, free in zip(images, [0, *self._stops], strict=False):
            if not free <= image.start < image.stop <= len(tokens):
                raise ValueError(
                    f"An image has the tokens from {image.start:,} to {image.stop:,}, but only "
                    f"those from {free:,} to {len(tokens):,} are left. List images in order."
                )
        if images:
            self._vision: Vision = runner.vision()
            self._vision.check(self._tokens, images)

    @cached_property
    def key(self) -> list[int]:
        """Two images of one size have the same tokens, so a negative number stands for each."""
        key = self._tokens.copy()
        for image in self._images:
            identity = self._vision.identity(self._tokens, image)
            key[image.start : image.stop] = -1 - int(identity[:15], 16)
        return key.tolist()

    def _uncut(self, offset: int) -> Image | None:
        """The image that a cut here would part, if its tokens see each other."""
        later = self._images[bisect_right(self._stops, offset) :]
        return later[0] if later and later[0].start < offset and self._vision.see_ahead else None

    def end_before(self, offset: int) -> int:
        """The last offset up to this one at which a chunk or a hit may end."""
        return image.start if (image := self._uncut(offset)) else offset

    def chunk_end(self, start: int, most: int) -> int:
        """Where a chunk from `start` ends. Only an image that cannot be cut has over `most`."""
        stop = min(start + most, len(self._tokens))
        if (image := self._uncut(stop)) is None:
            return stop
        return image.start if image.start > start else image.stop

    def lookup(self, reserve: int = 0, namespace: Hashable = None) -> Lookup:
        found = self._runner.lookup(self.key, reserve, namespace)
        while image := self._uncut(found.n_reused):
            found = self._runner.lookup(*self._short_of(image, reserve), namespace)
        return found

    def _short_of(self, image: Image, reserve: int) -> tuple[list[int], int]:
        return self.key[: image.start + 1], reserve and reserve + len(self.key) - image.start - 1

    def open(self, namespace: Hashable = None, reserve: int = 0) -> ModelCache:
        """Runner.open(), on a prefix that the model can go on from."""
        cache = self._runner.open(self.key, namespace, reserve)
        while image := self._uncut(cache.offsets[0]):
            del cache  # It holds a reservation.
            key, more = self._short_of(image, reserve)
            cache = self._runner.open(key, namespace, more)
            cache.end_prompt(0, len(self.key), guessed=False)
        cache.shifts = (self._shifts,)
        return cache

    @cached_property
    def _positions(self) -> np.ndarray | None:
        """`[axes, tokens + 1]`."""
        parts, done, position = [], 0, 0
        for image in self._images:
            if (own := self._vision.positions(self._tokens, image)) is None:
                return None
            text = np.arange(position, first := position + image.start - done)
            parts += [np.tile(text, (len(own), 1)), first + own[:, :-1]]
            done, position = image.stop, first + own[0, -1]
        if not parts:
            return None
        text = position + np.arange(len(self._tokens) + 1 - done)
        return np.concatenate([*parts, np.tile(text, (len(parts[0]), 1))], axis=1)

    @cached_property
    def _shifts(self) -> Shifts:
        if (positions := self._positions) is None:
            return Shifts()
        return Shifts().then((stop, int(positions[0, stop]) - stop) for stop in self._stops)

    def feed(self, cache: ModelCache, stop: int, drops_logits: bool = False) -> mx.array:
        """Bring a one-row cache that holds a prefix up to `stop`. Gives `[1, 1, vocabulary]`.

        From then on the cache knows its positions, and Runner.forward() can go on from it.
        """
        start = cache.offsets[0]
        if cache.n_rows != 1 or not start < stop <= len(self._tokens):
            raise ValueError(
                f"A cache of {cache.offsets} tokens cannot be fed up to {stop:,} of "
                f"{len(self._tokens):,}. It must be one row, with fewer tokens than that."
            )
        for offset in start, stop:
            if image := self._uncut(offset):
                raise ValueError(
                    f"The tokens from {image.start:,} to {image.stop:,} see each other, so no pass "
                    f"can begin or end at {offset:,}. Use end_before() and chunk_end()."
                )
        images = [image for image in self._images if image.start < stop and start < image.stop]
        cuts = {start, stop}
        if images and self._vision.only_images:
            cuts |= {max(images[0].start, start), min(images[-1].stop, stop)}
        # First, so that an image which cannot be read leaves the cache as it was.
        self._encoded = {image.start: self._encode(image) for image in images}
        for end in sorted(cuts)[1:]:
            logits = self._pass(cache, end, images, drops_logits or end < stop)
        self._encoded = {x.start: self._encoded[x.start] for x in images if x.stop > stop}
        return logits[:, -1:]

    def _encode(self, image: Image) -> Any:
        known = self._encoded.get(image.start)
        return self._vision.encode(self._tokens, image) if known is None else known

    def _pass(
        self, cache: ModelCache, stop: int, images: Sequence[Image], drops_logits: bool
    ) -> mx.array:
        start, pieces = cache.offsets[0], []
        for image in images:
            first, last = max(image.start, start), min(image.stop, stop)
            if first < last:
                rows = slice(first - image.start, last - image.start)
                pieces.append(
                    Piece(self._encoded[image.start], rows, slice(first - start, last - start))
                )
        tokens, cache.shifts = self._tokens[start:stop], (self._shifts,)
        if not pieces:
            return self._runner.forward(cache, mx.array(tokens[None], mx.uint32), drops_logits)
        positions = None if self._positions is None else self._positions[:, start:stop]
        try:
            return self._vision.feed(cache, tokens, pieces, positions, drops_logits)
        finally:  # A pass forgets the shifts that lie ahead of it.
            cache.shifts = (self._shifts,)
