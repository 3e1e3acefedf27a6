"""Noticing that the device has dropped some work.

When a Metal command buffer fails, MLX marks its arrays as evaluated all the same, and keeps the
error with the stream. It is raised once, as a RuntimeError, by whichever of these comes first:

- mx.synchronize() on that stream.
- The next launch on that stream, in some later mx.eval() or mx.async_eval().
- A wait, in any thread, for an array that the stream was still working on. Waiting for one that is
  already finished raises nothing, so evaluating a ticket confirms nothing.

So the error does not tell whose work was lost. That may even have been a page table, after which
writes go to any page. Nothing in the pool is trusted afterwards.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

_NOTE = "The pool has forgotten what it held in memory, and its live caches have to start again."
_NO_STREAM = "in current thread"
_REFUSALS = _NO_STREAM, "alloc"  # MLX raises these before the device gets the work.


class _Streams(threading.local):
    def __init__(self) -> None:
        self.unconfirmed: list[mx.Stream] = []


class DeviceErrors:
    """It needs no lock, so an error counts from the moment when it is seen."""

    def __init__(self) -> None:
        self.count, self._streams = 0, _Streams()

    def saw(self, error: RuntimeError) -> None:
        harmless = type(error) is not RuntimeError or any(text in str(error) for text in _REFUSALS)
        if not harmless and _NOTE not in getattr(error, "__notes__", ()):
            self.count += 1
            error.add_note(_NOTE)

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.saw(error)
            raise

    def note_stream(self) -> None:
        """The stream that is in use now is about to write to the pool."""
        if (stream := mx.default_stream(mx.default_device())) not in self._streams.unconfirmed:
            self._streams.unconfirmed.append(stream)

    def confirm(self) -> None:
        """Wait for all that this thread has submitted, and raise if the device dropped any."""
        self.note_stream()
        while self._streams.unconfirmed:
            try:
                mx.synchronize(self._streams.unconfirmed[-1])
            except RuntimeError as error:
                if _NO_STREAM not in str(error):  # After mx.clear_streams().
                    self.saw(error)
                    raise
            self._streams.unconfirmed.pop()
