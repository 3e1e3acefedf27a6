"""Compile kernels once, and launch them in order."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, cast

import mlx.core as mx

from .base import MAX_BACKLOG, Allocation, Region
from .sources import assemble

Kernel = Callable[..., list[mx.array]]

# MLX puts inputs of fewer than 8 elements in Metal's `constant` address space.
LEAST_DEVICE_SIZE = 8
_GPU = mx.Device(mx.gpu)


def build_kernel(
    cuda: bool,
    name: str,
    defines: Mapping[str, object],
    inputs: Sequence[str],
    outputs: Sequence[str],
    contiguous: bool = False,
) -> Kernel:
    """`contiguous` lets MLX copy strided inputs. A copy of storage would swallow the write."""
    header, body = assemble(name, defines, cuda)
    make = mx.fast.cuda_kernel if cuda else mx.fast.metal_kernel
    kernel = make(
        f"kvcache_{name}", inputs, outputs, body, header, ensure_row_contiguous=contiguous
    )
    return cast(Kernel, kernel)


@cache
def first_ticket() -> mx.array:
    """What an allocation holds before its first launch."""
    ticket = mx.zeros((LEAST_DEVICE_SIZE,), mx.uint32)
    mx.eval(ticket)
    return ticket


def integers(values: Sequence[int]) -> mx.array:
    return mx.array([*values, *[0] * (LEAST_DEVICE_SIZE - len(values))], mx.int32)


def pages(table: mx.array | None, region: Region) -> tuple[Any, ...]:
    """The inputs that only a pool's kernels have."""
    return () if table is None else (table, region.on_device)


class Launch:
    """All of a launch but its inputs, so that layers and steps can share it."""

    __slots__ = ("_backlog", "start")

    def __init__(
        self,
        kernel: Kernel,
        groups: tuple[int, int, int],
        threads: int,
        outputs: Sequence[tuple[Sequence[int], mx.Dtype]] = (),
        n_tickets: int = 0,
        backlog: int = 1,
    ) -> None:
        if groups[0] * threads >= 2**31:
            raise ValueError(
                f"This call needs {groups[0] * threads:,} GPU threads in a row, and the limit is "
                '2^31. Split it, or use target="ops".'
            )
        self._backlog = backlog
        self.start = partial(
            kernel,
            output_shapes=[(LEAST_DEVICE_SIZE,)] * n_tickets + [tuple(size) for size, _ in outputs],
            output_dtypes=[mx.uint32] * n_tickets + [dtype for _, dtype in outputs],
            # Whole threadgroups only: Metal would cut the last one short where CUDA rounds it up.
            grid=(groups[0] * threads, *groups[1:]),
            threadgroup=(threads, 1, 1),
            stream=_GPU,
        )
        """Takes the `inputs` of a kernel that touches no storage."""

    def run(
        self, inputs: list[Any], storage: Allocation, source: Allocation | None = None
    ) -> list[mx.array]:
        """Run the kernel. This is the only way in to storage.

        Each allocation adds its buffer and its ticket to the inputs, and takes a new ticket from
        the start of the outputs. That chain is all that orders reads and writes in place.
        """
        # One statement takes all the tickets, so that Ctrl-C cannot come between them. A launch
        # that only one allocation knew of would run out of order on the other.
        if source is None:
            inputs += (storage.buffer, storage.ticket)
            storage.ticket, *outputs = self.start(inputs=inputs)
        else:
            inputs += (source.buffer, source.ticket, storage.buffer, storage.ticket)
            source.ticket, storage.ticket, *outputs = self.start(inputs=inputs)
        storage.backlog += self._backlog
        if storage.backlog >= MAX_BACKLOG:
            # Bounds the graph of a layer that nobody evaluates. In a normal decoding loop a
            # ticket this old is long finished, and waiting for it costs nothing.
            old, storage.old_ticket, storage.backlog = storage.old_ticket, storage.ticket, 0
            mx.eval(old)
        return outputs
