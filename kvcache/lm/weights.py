"""Which weights a model has: a quick check that they are unchanged, and a name for their contents.

Rows are valid only under the weights that made them. Watch is for every forward pass, and digest()
is for a name that means the same in another process.
"""

import dataclasses
import hashlib
import json
import operator
import weakref
from collections.abc import Iterator
from itertools import chain
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np

_CONTAINERS = (dict, list, tuple)
_PLAIN = (bool, int, float, str)
_scale = operator.attrgetter("scale")

_ROW_WORDS = 2048  # 64-bit words that the device reduces to one
_PIECE_BYTES = 2**25
_BYTES_IN_FLIGHT = 2**27
_HOST_BYTES = 2**16  # Below this, launches cost more than hashing on the host.


def _is_module(value: Any) -> bool:
    return isinstance(value, dict) and hasattr(value, "parameters")


def _parts(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every module and parameter. As in MLX, a name that starts with "_" holds none."""
    if isinstance(value, mx.array) or _is_module(value):
        yield path, value
    if isinstance(value, _CONTAINERS):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if not str(key).startswith("_"):
                yield from _parts(inner, f"{path}.{key}")


def _is_container(kind: type) -> bool:
    return issubclass(kind, _CONTAINERS) and not hasattr(kind, "parameters")


def _containers(value: Any) -> Iterator[Any]:
    """The lists and dicts that make up `value`, at any depth short of a module."""
    if _is_container(type(value)):
        yield value
        inner = value.values() if isinstance(value, dict) else value
        if any(map(_is_container, {*map(type, inner)})):
            yield from chain.from_iterable(map(_containers, inner))


class Watch:
    """Whether a model still has the very modules, arrays and adapter scales, each in its place.

    It keeps none of them alive. Writing into an array, as `weight[0] = 1` and `weight += 1` do,
    leaves it the same object and is not seen.
    """

    def __init__(self, model: Any) -> None:
        self._paths, parts = zip(*_parts(model), strict=True)
        # While nothing has died, no id can have been given to another object.
        self._died: list[Any] = []
        self._parts = [weakref.ref(part, self._died.append) for part in parts]
        modules = [*filter(_is_module, parts)]
        self._modules = [*map(weakref.ref, modules)]
        self._adapters = [weakref.ref(m) for m in modules if "lora_a" in m and "scale" in vars(m)]
        self._scales = self._scales_now()
        self._note_contents()

    def _scales_now(self) -> list[Any]:
        return [*map(_scale, map(operator.call, self._adapters))]

    def _note_contents(self) -> None:
        self._containers = [
            (module, key)
            for module in self._modules
            for key, value in (module() or {}).items()
            if _is_container(type(value)) and not key.startswith("_")
        ]
        self._contents = self._contents_now()

    def _contents_now(self) -> tuple[list[int], list[Any], bytes]:
        """The sizes, keys and values of all modules and containers. The long loops run in C."""
        dicts: list[Any] = [*map(operator.call, self._modules)]
        lists: list[Any] = []
        for module, key in self._containers:
            for found in _containers((module() or {}).get(key)):
                (dicts if isinstance(found, dict) else lists).append(found)
        values = chain.from_iterable(chain(map(dict.values, dicts), lists))
        addresses = np.fromiter(values, object).tobytes()  # in half the time of id() on each
        return [*map(len, dicts + lists)], [*chain.from_iterable(dicts)], addresses

    def unchanged(self) -> bool:
        if self._died or self._scales_now() != self._scales:
            return False
        if self._contents_now() == self._contents:
            return True
        # A module may only have replaced something private, such as a cached mask.
        now = [(path, id(part)) for path, part in _parts(self._parts[0]())]
        if now != [*zip(self._paths, (id(part()) for part in self._parts), strict=True)]:
            return False
        self._note_contents()
        return True


def _settings(value: Any) -> Any:
    """The plain values in a config or among a module's attributes, without where it came from."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if type(value) is dict:
        named = ((str(key), _settings(inner)) for key, inner in value.items())
        return {
            key: inner
            for key, inner in named
            if inner is not None and not key.startswith("_") and not key.endswith("_path")
        }
    if isinstance(value, list | tuple):
        return [*map(_settings, value)]
    return value if isinstance(value, _PLAIN) else None


def _mixed(words: mx.array, keys: mx.array, multiplier: mx.array) -> mx.array:
    """One to one for each key, so that a change in a single word always changes a sum of these."""
    words = (words ^ keys) * multiplier
    words = (words ^ (words >> 32)) * multiplier
    return words ^ (words >> 29)


_mixed_at_once = mx.compile(_mixed, shapeless=True)


def _pieces(array: mx.array) -> Iterator[mx.array]:
    if array.nbytes <= _PIECE_BYTES:
        yield array
    elif (step := _PIECE_BYTES // (array.nbytes // len(array))) == 0:
        for row in array:
            yield from _pieces(row)
    else:
        yield from (array[first : first + step] for first in range(0, len(array), step))


def _summaries(arrays: list[mx.array]) -> Iterator[np.ndarray]:
    """Bytes that stand for the arrays: a keyed sum for each row of words, and what is left over."""
    stream = hashlib.shake_128(b"kvcache").digest(8 * _ROW_WORDS)
    keys = mx.array(np.frombuffer(stream, "<u8"))
    multiplier = mx.array(np.array(0x9E3779B97F4A7C15, np.uint64))
    pending, n_bytes = [], 0
    for piece in chain.from_iterable(_pieces(array) for array in arrays if array.size):
        data = piece.reshape(-1).view(mx.uint8)
        whole = 0 if data.size < _HOST_BYTES else data.size - data.size % (8 * _ROW_WORDS)
        if whole:
            words = data[:whole].view(mx.uint64).reshape(-1, _ROW_WORDS)
            pending.append(_mixed_at_once(words, keys, multiplier).sum(axis=1).view(mx.uint8))
        if whole < data.size:
            pending.append(data[whole:])
        if (n_bytes := n_bytes + data.size) >= _BYTES_IN_FLIGHT:
            yield np.array(mx.concatenate(pending))
            pending, n_bytes = [], 0
    if pending:
        yield np.array(mx.concatenate(pending))


def digest(model: Any) -> str:
    """A name such as "llama:5f0c..." for the weights' contents, the adapters and the config.

    The device reads the weights once, in integer arithmetic, so every device gives the same name.
    mlx-lm's version counts too, since a fix to a model's code changes its keys.
    """
    described: list[Any] = [mlx_lm.__version__]
    arrays = []
    for path, part in sorted(_parts(model), key=operator.itemgetter(0)):
        if isinstance(part, mx.array):
            described.append([path, part.shape, str(part.dtype)])
            arrays.append(part)
        else:
            kind = f"{type(part).__module__}.{type(part).__name__}"
            described.append([path, kind, _settings({**vars(part), **part})])
    total = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    for summary in _summaries(arrays):
        total.update(summary.data)
    return f"{getattr(model, 'model_type', type(model).__name__)}:{total.hexdigest()[:32]}"
