"""A prompt with images: what it is stored under, where it may be cut, and feeding a part of it."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from .shifts import GroupStarts, Shifts

_OPENING = 2  # Up to so many tokens before an image's first placeholder change with it.


class ImageError(ValueError):
    """The model cannot take an image. No cache has been changed."""


def stand_in(digest: str) -> int:
    """The number in a key for a hex digest. No token is negative."""
    return -1 - int(digest[:15], 16)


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
    is_guest: bool
    """Whether its passes run other code than those of text do."""

    def identity(self, tokens: np.ndarray, image: Image) -> str:
        """A hex digest of all that the image's rows depend on, apart from the text before it."""

    def check(self, tokens: np.ndarray, images: Sequence[Image]) -> None:
        """Raise ValueError unless the model can take these."""

    def positions(self, tokens: np.ndarray, image: Image) -> np.ndarray | None:
        """`[axes, tokens + 1]`, from 0: the image's and the next token's. None if as for text."""

    def encode(self, tokens: np.ndarray, image: Image) -> Any: ...

    def feed(
        self,
        cache: Any,
        tokens: np.ndarray,
        pieces: Sequence[Piece],
        positions: np.ndarray | None,
    ) -> None:
        """One pass, whose logits nobody wants."""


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
    """A prompt that has images and ends in text. It keeps no model alive.

    cache = runner.open(prompt.key)
    prompt.resume(cache)
    for each chunk, which ends where chunk_end() says:
        prompt.feed(runner, cache, stop) if prompt.has_image(start, stop) else runner.forward(...)
    """

    def __init__(
        self, runner: Any, tokens: Sequence[int], images: Sequence[Image], grid: int = 0
    ) -> None:
        """`runner` has a vision(). With `grid`, chunks end near its multiples, whatever has hit."""
        self._tokens, self._images = np.array(tokens, np.int64), [*images]
        self._stops = [image.stop for image in images]
        self._encoded: dict[int, Any] = {}
        """By its start, an image that the last pass ended in."""
        for image, free in zip(images, [0, *self._stops], strict=False):
            if not free <= image.start < image.stop < len(tokens):
                raise ImageError(
                    f"An image has the tokens from {image.start:,} to {image.stop:,}, but only "
                    f"those from {free:,} to {len(tokens) - 1:,} can be its own. List images in "
                    "order, and end the prompt with text."
                )
        try:
            vision: Vision = runner.vision()
            vision.check(self._tokens, images)
        except ValueError as error:
            raise ImageError(str(error)) from None
        self._see_ahead = vision.see_ahead
        # Text alone can find the rows before the first image, so they are left to its code.
        self._cuts = [images[0].start] * vision.is_guest
        if vision.see_ahead:  # Under their mask, text would not see its `recent` tokens exactly.
            self._cuts = [edge for image in images for edge in (image.start, image.stop)]
        if grid:
            ends = map(self._outside, range(0, len(tokens), grid))
            self._cuts = sorted({*self._cuts, *ends})
        self._grid, self._positions = grid, self._positions_by(vision)
        self.key = self._key_by(vision)
        """What it is stored under. Its tokens would not do: two images of a size have the same."""

    def _key_by(self, vision: Vision) -> list[int]:
        key = self._tokens.copy()
        for image in self._images:
            key[image.start : image.stop] = stand_in(vision.identity(self._tokens, image))
        # Rounding follows all of a chunk, so on a grid it is shared whole or not at all.
        for start, stop in pairwise([*self._cuts, len(key)] if self._grid else ()):
            if self.has_image(start, stop + 1):
                key[start] = stand_in(hashlib.sha256(key[start:stop].tobytes()).hexdigest())
        return key.tolist()

    def _positions_by(self, vision: Vision) -> np.ndarray | None:
        """`[axes, tokens]`."""
        parts, done, position = [], 0, 0
        for image in self._images:
            if (own := vision.positions(self._tokens, image)) is None:
                return None
            text = np.arange(position, first := position + image.start - done)
            parts += [np.tile(text, (len(own), 1)), first + own[:, :-1]]
            done, position = image.stop, first + own[0, -1]
        text = position + np.arange(len(self._tokens) - done)
        return np.concatenate([*parts, np.tile(text, (len(parts[0]), 1))], axis=1)

    def _overlapping(self, start: int, stop: int) -> list[Image]:
        return [x for x in self._images[bisect_right(self._stops, start) :] if x.start < stop]

    def has_image(self, start: int, stop: int) -> bool:
        return bool(self._overlapping(start, stop))

    def _uncut(self, offset: int) -> Image | None:
        """The image that a cut here would part, if its tokens see each other."""
        return next(iter(self._overlapping(offset, offset)), None) if self._see_ahead else None

    def _outside(self, offset: int) -> int:
        return image.start if (image := self._uncut(offset)) else offset

    def hit_end(self, offset: int) -> int:
        """The last offset up to this one from which the prompt can go on."""
        if self._grid:
            return self._cuts[bisect_right(self._cuts, offset) - 1]
        return self._outside(offset)

    def chunk_end(self, start: int, stop: int) -> int:
        """Where a chunk from `start` ends, that would end at `stop` if it were all text."""
        if start >= (last := len(self._tokens) - 1):
            return stop
        stop = min([last, *[stop] * (not self._grid), *(cut for cut in self._cuts if cut > start)])
        if (image := self._uncut(stop)) is None:
            return stop
        return image.start if image.start > start else image.stop

    @property
    def branches(self) -> list[int]:
        """Where other prompts may leave this one: with another last image, or another question."""
        last = self._images[-1]
        return [self._outside(max(last.start - _OPENING, 0)), last.stop]

    def resume(self, cache: Any) -> None:
        """Tell a one-row cache that holds a prefix where the text after each image stands."""
        if (positions := self._positions) is not None:
            changes = ((stop, int(positions[0, stop]) - stop) for stop in self._stops)
            cache.shifts = (Shifts().then(changes),)
            held = positions[:, : min(cache.offsets[0], self._stops[-1])]
            cache.group_starts = (GroupStarts().then(0, held, cache.shape.index_group),)

    def feed(self, runner: Any, cache: Any, stop: int) -> None:
        """Bring such a cache up to `stop`, by a chunk that has an image."""
        (start,), vision = cache.offsets, runner.vision()
        if image := self._uncut(start) or self._uncut(stop):
            raise ValueError(
                f"The tokens from {image.start:,} to {image.stop:,} see each other, so no pass can "
                f"go from {start:,} to {stop:,}. Use hit_end() and chunk_end()."
            )
        pieces = []
        for image in self._overlapping(start, stop):
            first, last = max(image.start, start), min(image.stop, stop)
            rows = slice(first - image.start, last - image.start)
            pieces.append(
                Piece(self._encode(vision, image), rows, slice(first - start, last - start))
            )
            self._encoded = {image.start: pieces[-1].encoded} if image.stop > stop else {}
        positions = None if self._positions is None else self._positions[:, start:stop]
        try:
            vision.feed(cache, self._tokens[start:stop], pieces, positions)
        finally:  # A pass forgets the shifts that lie ahead of it.
            self.resume(cache)

    def _encode(self, vision: Vision, image: Image) -> Any:
        if image.start in self._encoded:
            return self._encoded[image.start]
        try:
            return vision.encode(self._tokens, image)
        except ValueError as error:
            raise ImageError(str(error)) from None
