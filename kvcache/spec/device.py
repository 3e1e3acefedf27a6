"""What MLX and the machine allow at this moment."""

import os
import threading
from collections.abc import Callable
from functools import cache

import mlx.core as mx

from ..errors import DeviceMemoryError, KVCacheError
from ..spec.arguments import show_bytes


def _limits() -> tuple[int, int]:
    """The memory that the device can use without harm, and its largest single buffer.

    A Mac's GPU shares its RAM, and past its recommended working set the whole system swaps.
    """
    info = mx.device_info()
    names = "max_recommended_working_set_size", "memory_size", "total_memory"
    total = next(filter(None, map(info.get, names)), None)
    total = int(total or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return total, int(info.get("max_buffer_length") or total)


def largest_buffer() -> int:
    return _limits()[1]


@cache
def piece_bytes() -> int:
    """What a long call may gather at a time. A larger GPU has more memory, and more to fill."""
    return min(largest_buffer() // 32, 2**30)


def free_memory() -> int:
    return max(0, _limits()[0] - mx.get_active_memory())


def require_memory(n_bytes: int, in_one_buffer: int, advice: str) -> None:
    """For storage that is about to be allocated."""
    _require(n_bytes, free_memory(), in_one_buffer, advice)


def require_room_for(n_bytes: int, in_one_buffer: int, advice: str) -> None:
    """For a budget, which may be taken up later, when other things have gone."""
    _require(n_bytes, _limits()[0], in_one_buffer, advice)


def _require(n_bytes: int, available: int, in_one_buffer: int, advice: str) -> None:
    total, buffer_limit = _limits()
    if n_bytes > available:
        raise DeviceMemoryError(
            f"The cache needs {show_bytes(n_bytes)} of memory, but the device has "
            f"{show_bytes(free_memory())} free of a working set of {show_bytes(total)}. {advice}"
        )
    if in_one_buffer > buffer_limit:
        raise DeviceMemoryError(
            f"The cache needs {show_bytes(in_one_buffer)} of memory in one buffer, but the "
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


class _Farewell:
    """Kept in a thread's locals, to free what MLX holds for the thread before join() returns.

    MLX would free its compiled functions a moment later, and abort a process that is then exiting.
    """

    def __init__(self) -> None:
        thread = threading.current_thread()
        # A thread that Python did not start may lose its locals and go on using its streams.
        foreign = isinstance(thread, threading._DummyThread)
        lasting = foreign or thread.native_id == threading.main_thread().native_id
        self._owner = None if lasting else threading.get_ident()

    def __del__(self, running: Callable[[], int] = threading.get_ident) -> None:
        if self._owner == running():  # Not so for a daemon at exit, or after a fork.
            mx.clear_streams()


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
    if not hasattr(_ran, "farewell"):  # A thread's first call always comes here.
        _ran.farewell = _Farewell()
    try:
        mx.async_eval(_stale_tracer())
    except RuntimeError:
        return
    except ValueError:
        raise KVCacheError(
            "A KVCache cannot be used under mx.compile, mx.vmap or mx.grad: a trace would freeze "
            "its positions. Compile the code on either side of the cache call instead."
        ) from None
