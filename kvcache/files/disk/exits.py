"""Close every open tier when the process ends: normally, by Ctrl-C, or by SIGTERM."""

import atexit
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

_closers: set[Callable[[], object]] = set()


def add(close: Callable[[], object]) -> None:
    _closers.add(close)
    # A program's own handler is left alone, and only the main thread may set one.
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, _on_sigterm)


def discard(close: Callable[[], object]) -> None:
    _closers.discard(close)


def _close_all() -> None:
    with suppress(KeyboardInterrupt):  # A second Ctrl-C means now.
        for close in list(_closers):
            close()


def _close_and_die() -> None:
    try:
        _close_all()
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


def _on_sigterm(*_: object) -> None:
    """The main thread may be in the middle of a change to a pool, and has to finish it."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_close_and_die, name="kvcache exit").start()


def _in_child() -> None:
    _closers.clear()
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


atexit.register(_close_all)
os.register_at_fork(after_in_child=_in_child)
