"""From the images in some messages to the patches of a prompt."""

import base64
import hashlib
import io
from typing import Any
from urllib.request import urlopen

import numpy as np

from ..engine.request import Image
from .bodies import MOST_BYTES
from .errors import Refusal
from .query import ChatMessage

MOST_IMAGES = 128
_FETCH_SECONDS = 30


def urls_in(messages: list[ChatMessage]) -> list[str]:
    contents = [message["content"] for message in messages if isinstance(message["content"], list)]
    return [part["image"] for content in contents for part in content if "image" in part]


def with_images(
    text: str, urls: list[str], tokenizer: Any, processor: Any, fetches: bool
) -> tuple[list[int], list[Image]]:
    """The tokens of a rendered prompt, which has one placeholder for each image."""
    if len(urls) > MOST_IMAGES:
        raise Refusal(f"The prompt has {len(urls):,} images. The limit is {MOST_IMAGES}.")
    urls = [_data_url(url, fetches) for url in urls]
    text, pixels = processor(text, images=[_decoded(url) for url in urls])
    tokens = tokenizer.encode(text, add_special_tokens=False)
    is_patch = np.array(tokens) == tokenizer.convert_tokens_to_ids(processor.image_token)
    spans = np.flatnonzero(np.diff(is_patch, prepend=False, append=False)).reshape(-1, 2).tolist()
    return tokens, [
        Image(start, stop, _identity(url), np.array(values))
        for (start, stop), url, values in zip(spans, urls, pixels, strict=True)
    ]


def _identity(url: str) -> int:
    """Prompts on disk are stored under it, so it must stay as it is."""
    return -1 - int(hashlib.sha256(url.encode()).hexdigest()[:15], 16)


def _data_url(url: str, fetches: bool) -> str:
    if url.startswith("data:"):
        return url
    if not (fetches and url.startswith(("http://", "https://"))):
        kinds = "a data URL, or one of http or https" if fetches else "a data URL on this route"
        raise Refusal(f"An image must be {kinds}, not {url!r:.60}.")
    with urlopen(url, timeout=_FETCH_SECONDS) as response:
        if len(data := response.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise Refusal(f"The image at {url!r:.200} passes the limit of {MOST_BYTES:,} bytes.")
        kind = response.headers.get_content_type()
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _decoded(url: str) -> np.ndarray:
    import PIL.Image  # Only models that take images need Pillow.

    file = io.BytesIO(base64.b64decode(url.partition(",")[2]))
    return np.asarray(PIL.Image.open(file).convert("RGB"))
