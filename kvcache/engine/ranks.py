"""Keeping the processes of a sharded model in step. With one process, all of this is free.

Every rank runs the same scheduler on the same requests. Whatever depends on a rank's own memory
is agreed on before it is acted on.
"""

import pickle
from functools import cache
from typing import Any

import mlx.core as mx


@cache
def count() -> int:
    return mx.distributed.init().size()


@cache
def first() -> bool:
    return mx.distributed.init().rank() == 0


def least(value: int) -> int:
    if count() == 1:
        return value
    values: Any = mx.distributed.all_gather(mx.array([value], mx.int64)).tolist()
    return min(values)


def everywhere(holds: bool) -> bool:
    return bool(least(int(holds)))


def from_first(value: Any) -> Any:
    """The first rank's value, on all of them."""
    if count() == 1:
        return value
    data: Any = pickle.dumps(value) if first() else b""
    size = -least(-len(data))
    sent: Any = mx.distributed.all_sum(mx.array(data) if first() else mx.zeros(size, mx.uint8))
    mx.eval(sent)
    return value if first() else pickle.loads(sent)
