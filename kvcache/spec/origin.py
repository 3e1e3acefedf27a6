"""Where a sequence's rows came from, which decides under what name they may be found again."""

from collections.abc import Hashable
from typing import Any, NamedTuple


class Origin(NamedTuple):
    pool: str
    """The name that the pool which opened the sequence drew at random."""
    epoch: int
    """How often that pool had been cleared by then."""
    weights: str | None
    namespace: Hashable
    reusable: bool = True
    """False once the rows are of mixed weights, or their namespace is lost."""

    def to_json(self) -> list[Any]:
        if is_plain(self.namespace):
            return list(self)
        return list(self._replace(namespace=None, reusable=False))

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Origin":
        pool, epoch, weights, namespace, reusable = fields
        return cls(str(pool), int(epoch), weights and str(weights), _tupled(namespace), reusable)


def is_plain(namespace: Hashable) -> bool:
    """Whether JSON gives this namespace back, so that it means the same in another process."""
    if type(namespace) is tuple:
        return all(map(is_plain, namespace))
    return namespace is None or type(namespace) in (str, int, bool, float)


def _tupled(value: Any) -> Hashable:
    if isinstance(value, dict):
        raise TypeError("a namespace cannot be a mapping")
    return tuple(map(_tupled, value)) if isinstance(value, list) else value
