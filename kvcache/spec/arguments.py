"""Checks on the plain values that users pass."""

import math
import operator
import os
import re
import struct
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any

TARGETS = ("metal", "cuda", "ops")
TARGET_VARIABLE = "KVCACHE_TARGET"

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?)b?|b|bytes|(%))?", re.IGNORECASE)


def integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except (TypeError, ValueError):
        raise TypeError(f"`{name}` must be an integer, not {value!r}.") from None
    if number < least:
        raise ValueError(f"`{name}` must be at least {least}, not {number:,}.")
    if most is not None and number > most:
        raise ValueError(f"`{name}` must be at most {most:,}, not {number:,}.")
    return number


def finite(name: str, value: Any) -> float:
    try:
        if isinstance(value, str | bytes | bool):
            raise TypeError
        number = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"`{name}` must be a number, not {value!r}.") from None
    except OverflowError:
        number = math.inf
    if not math.isfinite(number) or abs(number) > 3e38:
        raise ValueError(f"`{name}` must be finite in float32, not {number}.")
    return number


def index(name: str, value: Any, count: int) -> int:
    number = integer(name, value, -(2**63))
    if not 0 <= number < count:
        raise IndexError(f"There is no {name} {number}: they run from 0 to {count - 1}.")
    return number


def plain(value: Any) -> Any:
    """An MLX or numpy array as a list or a number, a sequence as a list, the rest untouched."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(value)
    return value


def one_each(name: str, value: Any, count: int, of: str) -> list[Any]:
    """`count` values, from either a single one or a sequence of that length."""
    value = plain(value)
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise ValueError(
            f"`{name}` has {len(value)} entries for {count} {of}s. Give one per {of}, "
            "or a single value for all."
        )
    return value


def byte_size(name: str, value: Any, whole: Callable[[], int], least: int = 1) -> int:
    """Bytes, or text such as "16GB" and "16g" (decimal), "16 GiB" (binary) and "50%" of `whole`."""
    if isinstance(value, str):
        match = _SIZE.fullmatch(value.strip().replace("_", ""))
        if match is None or (match[4] and float(match[1]) > 100):
            raise ValueError(f"`{name}` is {value!r}. Write a size like 16GB, 16 GiB, 500m or 50%.")
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        unit = whole() / 100 if match[4] else (1024 if match[3] else 1000) ** power
        value = float(match[1]) * unit
    if isinstance(value, float):
        value = int(finite(name, value))
    return integer(name, value, least)


def show_bytes(n_bytes: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if n_bytes >= 2**power:
            return f"{n_bytes / 2**power:,.1f} {unit}"
    return f"{n_bytes} B"


def token_ids(tokens: Any) -> "array[int]":
    try:
        if isinstance(tokens, str | bytes | bytearray):
            raise TypeError
        ids = tokens.tolist() if hasattr(tokens, "shape") else tokens
        if type(ids) is list:  # struct converts one in half the time that array takes.
            return array("q", struct.pack(f"{len(ids)}q", *ids))
        return array("q", ids)
    except (TypeError, OverflowError, struct.error):
        raise TypeError(
            f"`tokens` must be a flat sequence of 64-bit token ids, not {repr(tokens)[:60]}."
        ) from None


def requested_target(name: str | None) -> str | None:
    """The target that the caller or the environment names, if either does."""
    source = "`target`"
    if name is None:
        name = os.environ.get(TARGET_VARIABLE, "").strip().lower() or None
        source = f"${TARGET_VARIABLE}"
    if name is not None and name not in TARGETS:
        raise ValueError(f'{source} must be "metal", "cuda" or "ops", not {name!r}.')
    return name


def check_namespace(namespace: Any) -> Hashable:
    try:
        hash(namespace)
    except TypeError:
        raise TypeError(
            f"`namespace` must be hashable, such as a string, not {namespace!r}."
        ) from None
    return namespace


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"`{name}` must be True or False, not {value!r}.")
    return value


def weights_name(weights: Any) -> str | None:
    if weights is not None and not (isinstance(weights, str) and weights):
        raise TypeError(f"`weights` must be a name for them, as text, not {repr(weights)[:60]}.")
    return weights
