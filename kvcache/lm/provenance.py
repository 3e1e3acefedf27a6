"""Which weights made a sequence's rows, and when."""

import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from .weights import Watch, digest

_latest: "weakref.WeakValueDictionary[int, Weights]" = weakref.WeakValueDictionary()


class Weights:
    """One model's weights for as long as they stay the same, or only a name from a file.

    It keeps neither the model nor its arrays alive.
    """

    def __init__(self, model: Any = None, name: str | None = None) -> None:
        self.model: Callable[[], Any] = (lambda: None) if model is None else weakref.ref(model)
        self._watch = None if model is None else Watch(model)
        self._name = name

    @classmethod
    def of(cls, model: Any) -> "Weights":
        found = _latest.get(id(model))
        if found is None or found.model() is not model or not found.in_place():
            found = _latest[id(model)] = cls(model)
        return found

    @classmethod
    def read_again(cls, model: Any) -> None:
        """Notice what was written in place, so that no new rows go under the old name."""
        found = _latest.get(id(model))
        if found and found.model() is model and found._name and found._name != digest(model):  # noqa: SLF001
            found.retire()

    def in_place(self) -> bool:
        watch = self._watch
        return watch is not None and watch.unchanged()

    def retire(self) -> None:
        """The model has changed in a way that its arrays do not show."""
        self._watch = None

    @property
    def name(self) -> str | None:
        """The digest of the contents. None if they changed before anybody asked."""
        if self._name is None and (model := self.model()) is not None and self.in_place():
            self._name = digest(model)
        return self._name

    def same_as(self, other: "Weights") -> bool:
        return self is other or (self.name is not None and self.name == other.name)

    def in_use(self) -> bool:
        """Whether their model has them now or, if it is gone, some attached model does."""
        if (model := self.model()) is not None:
            return self.same_as(Weights.of(model))
        others = filter(None, [ref() for ref in _latest.valuerefs()])
        return any(other.in_place() and self.same_as(other) for other in others)


def parameters_of(model: Any) -> list[tuple[Any, str, mx.array]]:
    entries = ((module, *entry) for module in model.modules() for entry in module.items())
    return [(m, key, x) for m, key, x in entries if isinstance(x, mx.array) and key[0] != "_"]


def reassigned(earlier: list[tuple[Any, str, mx.array]]) -> list[tuple[Any, str]]:
    return [(module, key) for module, key, array in earlier if module.get(key) is not array]


def put_back(earlier: list[tuple[Any, str, mx.array]]) -> None:
    for module, key, array in earlier:
        module[key] = array


class RowFacts(NamedTuple):
    """What is known of one row of a cache, besides its tokens."""

    weights: Weights | None = None
    """Those of its newest tokens. A file of an older release does not say."""
    mixed: bool = False
    """Whether older tokens came from other weights."""
    since: int = 0
    """When it began, in nanoseconds of the wall clock, which a file can carry."""
    reused: bool = False
    """Whether it is a stored prompt that has not been continued yet."""
    prompt_end: int = 0
    guessed: bool = True
    """Whether `prompt_end` was inferred from the lengths of the calls."""

    def made_by(self, weights: Weights) -> bool:
        return not self.mixed and (self.weights is None or self.weights.same_as(weights))

    def reusable(self) -> bool:
        return not self.mixed and (self.weights is None or self.weights.in_use())

    def to_json(self) -> list[Any]:
        name = self.weights and self.weights.name
        return [name, self.mixed or (self.weights is not None and name is None), self.since]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "RowFacts":
        name, mixed, since = fields
        return cls(Weights(name=str(name)) if name else None, bool(mixed), int(since))

    @classmethod
    def begun(cls, weights: Weights | None) -> "RowFacts":
        return cls(weights, since=time.time_ns())
