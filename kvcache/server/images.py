"""The images in some messages, as data URLs."""

import base64
from urllib.request import urlopen

from ..lm import hosts, loading
from ..lm.processors import Processor, check_number
from .bodies import MOST_BYTES
from .errors import Refusal
from .query import ChatMessage

_FETCH_SECONDS = 30


def urls_in(messages: list[ChatMessage]) -> list[str]:
    contents = [message["content"] for message in messages if isinstance(message["content"], list)]
    return [part["image"] for content in contents for part in content if "image" in part]


def require(processor: Processor | None) -> Processor:
    if processor is None:
        hint = f" {loading.INSTALL}" * ("mlx_vlm" not in hosts.installed())
        raise Refusal(f"A message has an image, but the model takes only text.{hint}")
    return processor


def inline(urls: list[str], fetches: bool) -> list[str]:
    check_number(len(urls))
    return [_data_url(url, fetches) for url in urls]


def _data_url(url: str, fetches: bool) -> str:
    if url.startswith("data:"):
        return url
    if not (fetches and url.startswith(("http://", "https://"))):
        kinds = "a data URL, or one of http or https" if fetches else "a data URL here"
        raise Refusal(f"An image must be {kinds}, not {url!r:.60}.")
    with urlopen(url, timeout=_FETCH_SECONDS) as response:
        if len(data := response.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise Refusal(f"The image at {url!r:.200} passes the limit of {MOST_BYTES:,} bytes.")
        kind = response.headers.get_content_type()
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
