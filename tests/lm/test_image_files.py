"""Image files as people save them, and the limits on a prompt's."""

import base64
import io
import struct
import zlib
from unittest import mock

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
import pytest
from vlm_checkpoints import picture, url_of

from kvcache.lm.image_files import ImageFile
from kvcache.lm.processors import Expansion, Processor

UPRIGHT = picture(1)


def no_decoding():
    return mock.patch.object(PIL.ImageFile.ImageFile, "load", side_effect=AssertionError)


def tagged(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return exif


def on_its_side(kind, exif=None, **options):
    turned = UPRIGHT.transpose(PIL.Image.Transpose.ROTATE_90)
    return url_of(turned, kind, exif=exif or tagged(6), **options)


# The orientation, and a resolution that is text where a fraction belongs.
ODD_EXIF = b"II*\0" + struct.pack("<IH HHII HHI4s I", 8, 2, 0x112, 3, 1, 6, 0x11A, 2, 3, b"72", 0)


@pytest.mark.parametrize(
    "url",
    [
        url_of(UPRIGHT).rstrip("="),
        url_of(UPRIGHT).replace("image/png", "image/jpeg").replace("AA", "A\r\nA"),
        url_of(UPRIGHT.convert("RGBA")),
        url_of(UPRIGHT, "BMP"),
        on_its_side("PNG"),
        on_its_side("TIFF"),
        on_its_side("WEBP", lossless=True),
        on_its_side("PNG", ODD_EXIF),
        url_of(UPRIGHT, exif=b"not Exif"),
        url_of(UPRIGHT, "WEBP", lossless=True, exif=ODD_EXIF[:5]),
        url_of(UPRIGHT, "BMP").replace("+", "-").replace("/", "_"),
        url_of(UPRIGHT, "BMP").replace("+", "%2B").replace("=", "%3D"),
    ],
    ids=range(12),
)
def test_a_file_gives_its_size_undecoded_and_then_the_same_pixels(url):
    with no_decoding():
        file = ImageFile.read("It", url)
    assert file.size == UPRIGHT.size and np.array_equal(file.decoded(), UPRIGHT)


def test_every_orientation_is_turned_as_pillow_turns_it():
    for orientation in range(10):
        file = ImageFile.read("It", url_of(UPRIGHT, exif=tagged(orientation)))
        wanted = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(file.data)))
        assert file.size == wanted.size and np.array_equal(file.decoded(), wanted)


@pytest.mark.parametrize(("kind", "dtype"), [("PNG", "<u2"), ("TIFF", ">u2")])
def test_sixteen_bits_of_grey_are_not_clipped(kind, dtype):
    grey = np.array(UPRIGHT)[..., 0]
    wide = PIL.Image.fromarray((grey.astype(np.uint16) * 256 + 9).astype(dtype))
    assert np.array_equal(
        np.array(ImageFile.read("It", url_of(wide, kind)).decoded())[..., 1], grey
    )


@pytest.mark.parametrize(("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("GIF", "RGBA")])
def test_black_ink_on_nothing_is_seen_on_white(kind, mode):
    ink = np.eye(8, dtype=np.uint8) * 255
    drawing = PIL.Image.fromarray(np.dstack([0 * ink] * 3 + [ink])).convert(mode)
    file = ImageFile.read("It", url_of(drawing, kind))
    assert np.array_equal(np.array(file.decoded())[..., 1], 255 - ink)


class Counting(Processor):
    """A token for each row of pixels."""

    marker = "<i>"

    def expand(self, image):
        return Expansion("(" + self.marker * image.height + ")")

    def process(self, image):
        return image

    def digest(self, file):
        return ""


def encode(text):
    return [*map(ord, text.replace("<i>", "\1"))]


def claiming(width, height):
    UPRIGHT.save(file := io.BytesIO(), "PNG")
    data = bytearray(file.getvalue())
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        ([url_of(UPRIGHT)] * 129, "129 images. The limit is 128"),
        ([url_of(UPRIGHT), claiming(8000, 6251)], "Image 2 has 8,000 x 6,251 pixels"),
        ([claiming(10**5, 10**5)], "too many pixels"),
        ([claiming(8000, 6000)] * 21, "1,008,000,000 pixels in all"),
        (["data:image/svg+xml;base64,PHN2Zy8+"], "Image 1 must be one of PNG, JPEG"),
        (["data:image/png;base64,é"], "in base64"),
        ([url_of(UPRIGHT, "BMP")[:-50] + "\\n" + "A" * 99], "in base64"),
        ([url_of(UPRIGHT.convert("F"), "TIFF")], "32-bit samples"),
    ],
    ids=range(8),
)
def test_a_prompt_past_a_limit_is_refused_before_anything_is_decoded(urls, cause):
    unused = mock.patch.object(Counting, "expand", side_effect=AssertionError)
    with no_decoding(), unused, pytest.raises(ValueError, match=cause):
        Counting().prompt("<i>" * len(urls), urls, encode)


def test_text_that_names_the_marker_stays_text():
    processor, urls = Counting(), [url_of(picture(1, (4, 2))), url_of(picture(1, (4, 3)))]
    (said,) = processor.escaped([{"content": "an <i> tag"}])
    tokens, images = processor.prompt(f"<i><i>{said['content']}", urls, encode)
    assert "".join(map(chr, tokens)) == "(\1\1)(\1\1\1)an <i> tag"
    assert [(image.start, image.stop) for image in images] == [(1, 3), (5, 8)]
