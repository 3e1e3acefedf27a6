"""Compile kernels once, and launch them in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

import mlx.core as mx

from .base import MAX_BACKLOG, Allocation
from .sources import assemble

Kernel = Callable[..., list[mx.array]]

# MLX puts inputs of fewer than 8 elements in Metal's `constant` address space.
LEAST_DEVICE_SIZE = 8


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


def new_ticket() -> mx.array:
    return mx.zeros((LEAST_DEVICE_SIZE,), mx.uint32)


@lru_cache(maxsize=4)
def integers(values: tuple[int, ...]) -> mx.array:
    """Cached, since every layer of a fork or a growth asks for the same ones."""
    return mx.array([*values, *[0] * (LEAST_DEVICE_SIZE - len(values))], mx.int32)


@dataclass(slots=True)
class Launch:
    """All of a launch but its inputs, so that the layers of a step can share it."""

    kernel: Kernel
    options: dict[str, Any]
    backlog: int = 1

    @classmethod
    def prepare(
        cls,
        kernel: Kernel,
        groups: tuple[int, int, int],
        threads: int,
        outputs: Sequence[tuple[Sequence[int], mx.Dtype]] = (),
        n_tickets: int = 0,
        backlog: int = 1,
    ) -> "Launch":
        if groups[0] * threads >= 2**31:
            raise ValueError(
                f"This call needs {groups[0] * threads:,} GPU threads in a row, and the limit is "
                '2^31. Split it, or use target="ops".'
            )
        # Whole threadgroups only: Metal would cut the last one short where CUDA rounds it up.
        options = {
            "output_shapes": [(LEAST_DEVICE_SIZE,)] * n_tickets + [shape for shape, _ in outputs],
            "output_dtypes": [mx.uint32] * n_tickets + [dtype for _, dtype in outputs],
            "grid": (groups[0] * threads, groups[1], groups[2]),
            "threadgroup": (threads, 1, 1),
            "stream": mx.gpu,
        }
        return cls(kernel, options, backlog)

    def __call__(self, inputs: list[Any], *allocations: Allocation) -> list[mx.array]:
        """Run the kernel. This is the only way in to storage.

        Each allocation adds its buffer and its ticket to the inputs, and takes a new ticket from
        the start of the outputs. That chain is all that orders reads and writes in place.
        """
        for allocation in allocations:
            inputs += (allocation.buffer, allocation.ticket)
        outputs = self.kernel(inputs=inputs, **self.options)
        for allocation in allocations:
            allocation.ticket = outputs.pop(0)
            allocation.backlog += self.backlog
            if allocation.backlog >= MAX_BACKLOG:
                # Bounds the graph of a layer that nobody evaluates. In a normal decoding loop a
                # ticket this old is long finished, and waiting for it costs nothing.
                old, allocation.checkpoint = allocation.checkpoint, allocation.ticket
                allocation.backlog = 0
                mx.eval(old)
        return outputs
