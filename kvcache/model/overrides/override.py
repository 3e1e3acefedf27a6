"""What an override is given, and the reshaping that all of them need."""

from collections.abc import Callable
from typing import Any, Protocol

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


Override = Callable[..., mx.array]
"""Takes the module, a History, and the module's arguments but for its mask and its cache."""


def split_heads(x: mx.array, head_dim: int) -> mx.array:
    """[batch, tokens, heads * head_dim] as [batch, heads, tokens, head_dim]."""
    return mx.unflatten(x, -1, (-1, head_dim)).swapaxes(1, 2)


def join_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).flatten(2)
