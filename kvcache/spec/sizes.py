"""Sizes of memory as users write them."""

from typing import Any

from .arguments import byte_size
from .device import _limits


def memory_size(name: str, value: Any, least: int = 1) -> int:
    """As byte_size(). A percentage is of the memory that the device can use without harm."""
    return byte_size(name, value, lambda: _limits()[0], least)
