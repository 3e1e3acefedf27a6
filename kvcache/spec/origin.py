"""Where a sequence's rows came from, which decides under what name they may be found again.

This is the only record of which weights made a row. It follows the row through forks and files.
"""

import time
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol


class Named(Protocol):
    """Weights whose name is costly, and is worked out only if a row is stored or saved."""

    @property
    def name(self) -> str | None:
        """None if they changed before anybody asked."""


class Origin(NamedTuple):
    weights: str | Named | None = None
    """None if nobody said. Rows in a pool have the name itself."""
    namespace: Hashable = None
    reusable: bool = True
    """False once the rows are of mixed weights, or their namespace is lost."""
    since: int = 0
    """When the sequence began, in nanoseconds of the wall clock, which a file can carry."""
    pool: str = ""
    """The name that the pool which opened the sequence drew at random."""
    epoch: int = 0
    """How often that pool had been cleared by then."""

    @classmethod
    def now(cls, weights: str | Named | None, **more: Any) -> "Origin":
        return cls(weights, since=time.time_ns(), **more)

    @property
    def name(self) -> str | None:
        weights = self.weights
        return weights if weights is None or isinstance(weights, str) else weights.name

    def named(self) -> "Origin":
        """With the weights' name in their place."""
        lost = self.weights is not None and self.name is None
        return self._replace(weights=self.name, reusable=self.reusable and not lost)

    def to_json(self) -> list[Any]:
        own = self.named()
        if not is_plain(own.namespace):
            own = own._replace(namespace=None, reusable=False)
        return [own.pool, own.epoch, own.weights, own.namespace, own.reusable, own.since]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Origin":
        pool, epoch, weights, namespace, reusable, since = (*fields, 0)[:6]  # Older files have 5.
        name = str(weights) if weights else None
        return cls(name, _tupled(namespace), bool(reusable), int(since), str(pool), int(epoch))


def is_plain(namespace: Hashable) -> bool:
    """Whether JSON gives this namespace back, so that it means the same in another process."""
    if type(namespace) is tuple:
        return all(map(is_plain, namespace))
    return namespace is None or type(namespace) in (str, int, bool, float)


def _tupled(value: Any) -> Hashable:
    if isinstance(value, dict):
        raise TypeError("a namespace cannot be a mapping")
    return tuple(map(_tupled, value)) if isinstance(value, list) else value
