"""What MLX and the machine allow at this moment."""

import os
import threading
from functools import cache

import mlx.core as mx

from .arguments import show_bytes
from .errors import DeviceMemoryError, KVCacheError


@cache
def _limits(on_gpu: bool) -> tuple[int, int]:
    """The device's memory, and its largest single buffer."""
    info = mx.device_info(mx.gpu) if on_gpu else {}
    total = info.get("memory_size") or info.get("total_memory")
    total = int(total or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return total, int(info.get("max_buffer_length") or total)


def require_memory(n_bytes: int, largest_buffer: int, advice: str) -> None:
    total, buffer_limit = _limits(mx.default_device() == mx.gpu)
    free = max(0, total - mx.get_active_memory())
    if n_bytes > free:
        raise DeviceMemoryError(
            f"The cache needs {show_bytes(n_bytes)} of memory, but the device has "
            f"{show_bytes(free)} free of {show_bytes(total)}. {advice}"
        )
    if largest_buffer > buffer_limit:
        raise DeviceMemoryError(
            f"The cache needs {show_bytes(largest_buffer)} of memory in one buffer, but the "
            f"device's limit is {show_bytes(buffer_limit)}. {advice}"
        )


@cache
def _stale_tracer() -> mx.array:
    leaked: list[mx.array] = []

    def leak(x: mx.array) -> mx.array:
        leaked.append(x + 1)
        return x

    mx.vmap(leak)(mx.zeros((1,)))
    return leaked[0]


_ran = threading.local()


@mx.compile
def _note_if_run(x: mx.array) -> mx.array:
    _ran.flag = True
    return x


def refuse_transforms() -> None:
    """Raise inside mx.compile, mx.vmap and mx.grad, which would freeze or drop the writes.

    MLX has no query for this. But an array left over from an earlier trace counts as a tracer
    exactly while some trace is running, and async_eval then rejects it with another exception.
    """
    # That costs an exception, so first a cheaper test: only a tracer makes a compiled function
    # run its Python again.
    _ran.flag = False
    _note_if_run(_stale_tracer())
    if not _ran.flag:
        return
    try:
        mx.async_eval(_stale_tracer())
    except RuntimeError:
        return
    except ValueError:
        raise KVCacheError(
            "A KVCache cannot be used under mx.compile, mx.vmap or mx.grad: a trace would freeze "
            "its positions. Compile the code on either side of the cache call instead."
        ) from None
