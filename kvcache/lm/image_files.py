"""An image file in a data URL. Its size comes from its header, and its pixels only on demand."""

import base64
import io
from typing import Any, NamedTuple

_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"
_ORIENTATION = 0x0112
_SIDEWAYS = 5, 6, 7, 8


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
            data = base64.b64decode(url.partition(",")[2] + "==")  # Some clients leave these out.
            header = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
            # PNG's own method would decode, to look behind the pixels too.
            orientation = PIL.Image.Image.getexif(header).get(_ORIENTATION, 1)
        except PIL.Image.DecompressionBombError as error:
            raise ValueError(f"{name} has too many pixels. Scale it down. {error}") from None
        except (OSError, ValueError, SyntaxError):
            raise ValueError(f"{name} must be one of {', '.join(_FORMATS)}, in base64.") from None
        width, height = header.size
        turned = orientation in _SIDEWAYS and header.format != "TIFF"  # Pillow turns those itself.
        return cls(name, url, data, (height, width) if turned else (width, height), orientation)

    def decoded(self) -> Any:
        """Upright and in RGB, as mlx-vlm's own loader gives it."""
        import PIL.Image
        import PIL.ImageOps

        try:
            image: Any = PIL.Image.open(io.BytesIO(self.data), formats=_FORMATS)
            image.load()
        except (OSError, ValueError, SyntaxError) as error:
            raise ValueError(f"{self.name} is damaged: {error}.") from None
        if image.format != "TIFF":
            image.getexif()[_ORIENTATION] = self.orientation  # The one that `size` went by.
            image = PIL.ImageOps.exif_transpose(image)
        if image.mode == "I;16":  # convert() would clip it to white.
            image = image.point(lambda value: value / 256)
        return image.convert("RGB")
