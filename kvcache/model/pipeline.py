"""One rank of a model whose layers are split among several processes.

A rank receives its input from the one before, runs its own layers, and sends their output on. MLX
does either only when something that needs it is evaluated. The ranks hold different caches and
would do that at different times, so each pass submits its own receive and send.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from .weights import digest


def stages_of(model: Any) -> list[Any]:
    """The modules that send and receive, if the model is a part of a pipeline."""
    return [part for part in model.modules() if getattr(part, "pipeline_size", 1) > 1]


@contextmanager
def alone(stages: list[Any]) -> Iterator[None]:
    """The rank's layers run as if they were the whole model, so a probe holds up no other rank."""
    places = [(stage, stage.pipeline_rank, stage.pipeline_size) for stage in stages]
    try:
        for stage in stages:
            stage.pipeline_rank, stage.pipeline_size = 0, 1
        yield
    finally:
        for stage, rank, size in places:
            stage.pipeline_rank, stage.pipeline_size = rank, size


class Outbox(mx.array):
    """Follows the last layer's cache in a model's list.

    A model hangs its send on the last cache, by assigning to its `keys` or to those of its first
    item. This one submits the send instead.
    """

    def __getitem__(self, _: Any) -> "Outbox":
        return self

    @property
    def keys(self) -> mx.array:
        return self

    @keys.setter
    def keys(self, sent: mx.array) -> None:
        mx.async_eval(sent)


def whole_name(model: Any, version: str) -> str:
    """For the weights of all ranks, since a rank's rows depend on the layers before its own."""
    own = hashlib.sha256(digest(model, version).encode()).digest()
    every = mx.distributed.all_gather(mx.array(list(own), mx.uint8))
    return hashlib.sha256(bytes(every)).hexdigest()


def extremes(value: int) -> tuple[int, int]:
    """The least and the most among all ranks."""
    values: Any = mx.distributed.all_gather(mx.array([value], mx.int64)).tolist()
    return min(values), max(values)
