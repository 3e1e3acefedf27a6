"""Which weights a model has: a quick check that they are unchanged, and a name for their contents.

Rows are valid only under the weights that made them. Watch is for every forward pass, and digest()
is for a name that means the same in another process.
"""

import dataclasses
import gc
import hashlib
import json
import operator
import weakref
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import mlx.core as mx
import numpy as np

from ..spec.origin import Origin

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
        """The keys and values of all modules and containers. The long loops run in C."""
        modules: list[Any] = [*map(operator.call, self._modules)]
        containers = [
            found
            for module, key in self._containers
            for found in _containers((module() or {}).get(key))
        ]
        dicts = [found for found in containers if isinstance(found, dict)]
        # The collector lists values several times as quickly as a loop over values() does. It puts
        # each module's class among them, which tells where one ends.
        values = gc.get_referents(*modules, *containers)
        addresses = np.fromiter(values, object, len(values)).tobytes()  # in half the time of id()
        return [*map(len, containers)], [*chain.from_iterable(modules + dicts)], addresses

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


def digest(model: Any, version: str = "") -> str:
    """A name such as "llama:5f0c..." for the weights' contents, the adapters and the config.

    The device reads the weights once, in integer arithmetic, so every device gives the same name.
    `version` is that of the model's code.
    """
    described: list[Any] = [version]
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


_latest: "weakref.WeakValueDictionary[int, Weights]" = weakref.WeakValueDictionary()


class Weights:
    """One model's weights for as long as they stay the same. It keeps none of them alive."""

    def __init__(self, model: Any, version: str) -> None:
        self.model: Callable[[], Any] = weakref.ref(model)
        self._watch: Watch | None = Watch(model)
        self._version, self._name = version, ""

    @classmethod
    def of(cls, model: Any, version: str) -> "Weights":
        found = _latest.get(id(model))
        if found is None or found.model() is not model or not found.in_place():
            found = _latest[id(model)] = cls(model, version)
        return found

    def __deepcopy__(self, memo: dict[int, Any]) -> "Weights":
        return self

    def __reduce__(self) -> Any:
        return str, (self.name or "unknown",)

    def in_place(self) -> bool:
        return self._watch is not None and self._watch.unchanged()

    def retire(self) -> None:
        """The model has changed in a way that its arrays do not show."""
        self._watch = None

    @property
    def name(self) -> str | None:
        """The digest of the contents. None if they changed before anybody asked."""
        if not self._name and (model := self.model()) is not None and self.in_place():
            self._name = digest(model, self._version)
        return self._name or None

    def now(self) -> "Weights | None":
        """Those that the model has at present, if it lives."""
        return None if (model := self.model()) is None else Weights.of(model, self._version)

    def made(self, origin: Origin | None) -> bool:
        """Whether the rows' newest tokens came from these. Rows that do not say are trusted."""
        if origin is None or origin.weights is None or origin.weights is self:
            return True
        return origin.name is not None and origin.name == self.name

    @classmethod
    def read_again(cls, model: Any) -> None:
        """Notice what was written in place, so that no new rows go under the old name."""
        found = _latest.get(id(model))
        if found and found.model() is model:
            found._check_name(model)  # noqa: SLF001

    def _check_name(self, model: Any) -> None:
        if self._name and self._name != digest(model, self._version):
            self.retire()


def is_reusable(origin: Origin | None) -> bool:
    """Whether the model that made these rows still has those weights or, if it is gone, any has."""
    if origin is None or not origin.reusable or origin.weights is None:
        return origin is None or origin.reusable
    if isinstance(origin.weights, Weights) and (present := origin.weights.now()) is not None:
        return present.made(origin)
    others = filter(None, [ref() for ref in _latest.valuerefs()])
    return any(other.in_place() and other.made(origin) for other in others)


Parameters = list[tuple[Any, str, mx.array]]


def parameters_of(model: Any) -> Parameters:
    entries = ((module, *entry) for module in model.modules() for entry in module.items())
    return [(m, key, x) for m, key, x in entries if isinstance(x, mx.array) and key[0] != "_"]


def reassigned(earlier: Parameters) -> list[tuple[Any, str]]:
    return [(module, key) for module, key, array in earlier if module.get(key) is not array]


def keeping(places: list[tuple[Any, str]], forward: Callable[[], Any]) -> Any:
    """Gemma 3n casts and clips some weights in every pass. That makes them no other weights."""
    if not places:
        return forward()
    kept = [(module, key, module[key]) for module, key in places]
    try:
        result = forward()
        _put_back(kept)
    except BaseException:  # Ctrl-C may come in the middle of putting them back, too.
        _put_back(kept)
        raise
    return result


def _put_back(earlier: Parameters) -> None:
    for module, key, array in earlier:
        module[key] = array
