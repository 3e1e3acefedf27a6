"""An image file in a data URL. Its size comes from its header, and its pixels only on demand."""

import base64
import io
import struct
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"
_ORIENTATION = 0x0112
_SIDEWAYS = {5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"} | _SIDEWAYS


class ImageFile(NamedTuple):
    name: str
    """For messages."""
    url: str
    data: bytes
    size: tuple[int, int]
    """The width and height, when it stands upright."""
    orientation: int
    """As in Exif, where 1 is upright."""

    @classmethod
    def read(cls, name: str, url: str) -> "ImageFile":
        import PIL.Image  # Only models that take images need Pillow.

        try:
            data = _from_base64(url.partition(",")[2])
        except ValueError as error:
            raise ValueError(f"{name} must be in base64: {error}.") from None
        try:
            header = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        except PIL.Image.DecompressionBombError as error:
            raise ValueError(f"{name} has too many pixels. Scale it down. {error}") from None
        except (OSError, ValueError, SyntaxError):
            raise ValueError(f"{name} must be one of {', '.join(_FORMATS)}.") from None
        if header.mode in ("I", "F"):
            raise ValueError(
                f"{name} has signed or 32-bit samples, which do not say what is white. Save it "
                "with 8 or 16 bits."
            )
        orientation = 1
        with suppress(OSError, ValueError, SyntaxError, struct.error):  # Viewers ignore bad Exif.
            # PNG's own method would decode, to look behind the pixels too.
            orientation = PIL.Image.Image.getexif(header).get(_ORIENTATION, 1)
        width, height = header.size
        turned = orientation in _SIDEWAYS and header.format != "TIFF"  # Pillow turns those itself.
        return cls(name, url, data, (height, width) if turned else (width, height), orientation)

    def decoded(self, on_white: bool = True) -> Any:
        """Upright and in RGB. Transparent pixels are mostly stored as black, like ink on them."""
        import PIL.Image

        try:
            image: Any = PIL.Image.open(io.BytesIO(self.data), formats=_FORMATS)
            image.load()
        except (OSError, ValueError, SyntaxError) as error:
            raise ValueError(f"{self.name} is damaged: {error}.") from None
        # exif_transpose() would write all tags again, and fail on an odd one.
        if image.format != "TIFF" and self.orientation in _TURNS:
            image = image.transpose(PIL.Image.Transpose[_TURNS[self.orientation]])
        if image.mode.startswith("I;16"):  # convert() would clip it to white.
            image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if on_white and image.has_transparency_data:
            white = PIL.Image.new("RGBA", image.size, "white")
            image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def _from_base64(text: str) -> bytes:
    """In either alphabet, wrapped or not. Skipping any other character would shift the pixels."""
    digits = "".join(unquote(text).split()).rstrip("=")
    return base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
