"""The argument types and flags that several commands share."""

import argparse
import re
from typing import Any

from ..spec.arguments import TARGETS
from ..spec.sizes import memory_size


def size(text: str) -> int:
    """Bytes of memory, written like 16GB, 16GiB or 50%."""
    try:
        return memory_size("size", text)
    except ValueError as error:  # argparse would hide the message of a ValueError.
        raise argparse.ArgumentTypeError(str(error)) from None


def disk_size(text: str) -> int | str:
    """The same for a disk. A percentage stays text, since it depends on the folder."""
    n_bytes = size(text)
    return text if "%" in text else n_bytes


def count(text: str, least: int = 1) -> int:
    """A whole number, written like 32768, 32,768, 32k or 1M. A k is 1,024, and an M 1,024 k."""
    match = re.fullmatch(r"(-?\d+|\d{1,3}(?:[,_]\d{3})+)\s*([km]?)", text.strip().lower())
    if match is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} is no whole number. Write it like 40, 32768, 32k or 1M."
        )
    if (
        number := int(match[1].replace(",", "")) * {"": 1, "k": 2**10, "m": 2**20}[match[2]]
    ) < least:
        raise argparse.ArgumentTypeError(f"it must be at least {least}, not {number:,}.")
    return number


def count_or_zero(text: str) -> int:
    return count(text, least=0)


_ATTACH_FLAGS: dict[str, dict[str, Any]] = {
    "max_bytes": {"type": size, "help": "draw all caches from one pool of this size, such as 8GB"},
    "disk": {"metavar": "FOLDER", "help": "keep prompts in this folder, to reuse after a restart"},
    "disk_bytes": {"type": disk_size, "help": "the most that --disk may hold"},
    "capacity": {"type": count, "help": "the most tokens in a sequence; default: the model's"},
    "reserve": {"type": count, "help": "tokens of room that a sequence starts with"},
    "window": {"type": count, "help": "make every layer slide over at most this many tokens"},
    "keep": {"type": count_or_zero, "help": "first tokens that --window never evicts"},
    "rollback": {"type": count_or_zero, "help": "tokens that can always be trimmed back"},
    "key_bits": {"type": int, "choices": (8, 4), "help": "quantize the keys"},
    "value_bits": {"type": int, "choices": (8, 4), "help": "quantize the values"},
    "recent": {"type": count_or_zero, "help": "with bits: newest tokens kept exact; 64 is advised"},
}


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", choices=TARGETS, help="default: the best one here")


def add_attach_flags(parser: argparse.ArgumentParser) -> None:
    for name, settings in _ATTACH_FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", **settings)
    add_target(parser)


def attach_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of attach() that the user gave as flags."""
    given = {name: getattr(args, name) for name in (*_ATTACH_FLAGS, "target")}
    return {name: value for name, value in given.items() if value is not None}
