"""The memory that an emulated kernel sees."""

import ctypes
import mmap

import mlx.core as mx
import numpy as np
from native import SANITIZE

_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}
_LARGEST_GUARDED = 2**20
_CANARY = 0xA5
_libc = ctypes.CDLL(None)


def raw_view(array):
    """The array's own memory, writable, with its strides."""
    words = array if array.dtype in _UNSIGNED.values() else array.view(_UNSIGNED[array.itemsize])
    mx.eval(words)
    return np.array(words, copy=False)


def dense_view(view, shape=None):
    """Storage as kernels address it: by its shape, whatever its strides."""
    shape = shape or view.shape
    size = ctypes.c_uint8 * (int(np.prod(shape)) * view.itemsize)
    return np.frombuffer(size.from_address(view.ctypes.data), view.dtype).reshape(shape)


class Buffer:
    """A copy of an array's memory that ends at an unreadable page, with canaries before it.

    Large arrays are used where they lie, since copying them for each launch would take too long.
    """

    _spare: dict[int, list[np.ndarray]] = {}  # noqa: RUF012

    def __init__(self, view):
        self.view = view
        reach = [(n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)]
        before = -sum(min(r, 0) for r in reach)
        size = before + sum(max(r, 0) for r in reach) + view.itemsize if view.size else 0
        self.address, self.copy, self.pages = view.ctypes.data, None, None
        if size == 0 or (size > _LARGEST_GUARDED and not SANITIZE):
            return
        lowest = (ctypes.c_uint8 * size).from_address(view.ctypes.data - before)
        self.original = np.frombuffer(lowest, np.uint8)
        if SANITIZE:  # The sanitizer guards both ends of what malloc returns.
            self.copy = self.original.copy()
        else:
            self.pages = self._guarded_pages(size + 64)
            self.start = (len(self.pages) - size) // 16 * 16
            self.pages[self.start - 32 :] = _CANARY
            self.copy = self.pages[self.start : self.start + size]
            self.copy[:] = self.original
        self.address = self.copy.ctypes.data + before

    @classmethod
    def _guarded_pages(cls, size):
        size = max(1 << (size - 1).bit_length(), mmap.PAGESIZE)
        if cls._spare.get(size):
            return cls._spare[size].pop()
        memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
        _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0)
        return memory[:size]

    def finish(self, name, may_change):
        if self.copy is None:
            return
        if self.pages is not None:
            around = (
                self.pages[self.start - 32 : self.start],
                self.pages[self.start + len(self.copy) :],
            )
            assert (np.concatenate(around) == _CANARY).all(), f"a write outside `{name}`"
            self._spare.setdefault(len(self.pages), []).append(self.pages)
        if may_change:
            self.original[:] = self.copy
        else:
            assert np.array_equal(self.original, self.copy), f"a write to the input `{name}`"
