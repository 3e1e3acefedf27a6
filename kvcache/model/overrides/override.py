"""What an override is given, and the reshaping that all of them need."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from ..masks import CausalMask


class History(Protocol):
    """One layer of a cache. An override calls either attend() or extend(), once."""

    offset: int | mx.array

    def attend(
        self, queries: mx.array, keys: mx.array, values: mx.array, scale: Any = None, **how: Any
    ) -> mx.array:
        """Step.attend(), without its `layer`."""

    def extend(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array, CausalMask]:
        """Store the tokens, and give all that they see."""

    def extends(self, module: Any, n_new: int, cheaper: Callable[[Any, int, int], bool]) -> bool:
        """Whether to extend(). `cheaper` tells, given the module and the tokens new and held."""


class SparseHistory(History, Protocol):
    """A layer with index rows. After choose(), attend() reads only the tokens that have won."""

    def choose(self, queries: mx.array, rows: mx.array, k: int, block: int = 1, **how: Any) -> None:
        """Step.choose(), without its `layer`."""

    def group_positions(self) -> mx.array | None:
        """`[axes, batch, 1]`: where each row's unfinished group begins, if not as in plain text."""


Override = Callable[..., mx.array]
"""Takes the module, a History, and the module's arguments but for its mask and its cache."""


class Index(NamedTuple):
    """What a sparse module stores beside its keys and values."""

    dim: int
    group: int
    with_budget: Callable[[int], Any]
    """Gives a copy of the module that reads so many small blocks. It shares the weights."""


class Family(NamedTuple):
    """The attention modules that one override stands for."""

    name: str
    """That of their class."""
    override: Override
    marks: tuple[str, ...] = ()
    """Attributes that tell them from other classes of that name."""
    index_of: Callable[[Any], Index] | None = None


def split_heads(x: mx.array, head_dim: int) -> mx.array:
    """[batch, tokens, heads * head_dim] as [batch, heads, tokens, head_dim]."""
    return mx.unflatten(x, -1, (-1, head_dim)).swapaxes(1, 2)


def join_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).flatten(2)
