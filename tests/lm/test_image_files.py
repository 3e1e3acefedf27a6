"""Image files as people save them, and the limits on a prompt's."""

import base64
import io
import struct
import zlib
from unittest import mock

import numpy as np
import PIL.Image
import PIL.ImageFile
import pytest
from vlm_checkpoints import picture, url_of

from kvcache.lm.image_files import ImageFile
from kvcache.lm.processors import Expansion, Processor

UPRIGHT = picture(1)


def no_decoding():
    return mock.patch.object(PIL.ImageFile.ImageFile, "load", side_effect=AssertionError)


def on_its_side(kind, **options):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return url_of(UPRIGHT.transpose(PIL.Image.Transpose.ROTATE_90), kind, exif=exif, **options)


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
    ],
    ids=range(7),
)
def test_a_file_gives_its_size_undecoded_and_then_the_same_pixels(url):
    with no_decoding():
        file = ImageFile.read("It", url)
    assert file.size == UPRIGHT.size and np.array_equal(file.decoded(), UPRIGHT)


def test_sixteen_bits_of_grey_are_not_clipped():
    grey = np.array(UPRIGHT)[..., 0]
    file = ImageFile.read("It", url_of(PIL.Image.fromarray(grey.astype(np.uint16) * 257)))
    assert np.array_equal(np.array(file.decoded())[..., 1], grey)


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
    ],
    ids=range(6),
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
