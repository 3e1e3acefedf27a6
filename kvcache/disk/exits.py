"""Close every open tier when the process ends: normally, by Ctrl-C, by SIGTERM or by SIGHUP."""

import atexit
import os
import signal
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Protocol


class Closable(Protocol):
    def close(self) -> bool: ...
    def stop(self) -> None: ...


_SIGNALS = signal.SIGTERM, signal.SIGHUP
_open: set[Closable] = set()


def _replace(old: Any, new: Any, numbers: Iterable[int] = _SIGNALS) -> None:
    """A program's own handler is left alone, and only the main thread may set one."""
    for number in numbers:
        if signal.getsignal(number) is old:
            with suppress(ValueError):
                signal.signal(number, new)


def add(tier: Closable) -> None:
    _open.add(tier)
    _replace(signal.SIG_DFL, _on_signal)


def discard(tier: Closable) -> None:
    _open.discard(tier)
    if not _open:
        _replace(_on_signal, signal.SIG_DFL)


def _close_all() -> None:
    _replace(_on_signal, signal.SIG_DFL)
    with suppress(KeyboardInterrupt):  # A second Ctrl-C means now.
        for tier in list(_open):
            tier.close()
    for tier in list(_open):
        tier.stop()


def _close_and_die(number: int) -> None:
    try:
        _close_all()
    finally:
        if number == signal.SIGHUP:  # It is ignored now, and this thread cannot change that.
            os._exit(128 + number)
        os.kill(os.getpid(), number)


def _on_signal(number: int, _: object) -> None:
    """The main thread may be in the middle of a change to a pool, and has to finish it."""
    # A terminal that closes sends SIGHUP, and its shell another, which does not mean "now".
    _replace(_on_signal, signal.SIG_IGN, [signal.SIGHUP])
    _replace(_on_signal, signal.SIG_DFL)
    _replace(signal.default_int_handler, signal.SIG_DFL, [signal.SIGINT])
    threading.Thread(target=_close_and_die, args=(number,), name="kvcache exit").start()


def _in_child() -> None:
    _open.clear()
    _replace(_on_signal, signal.SIG_DFL)


atexit.register(_close_all)
os.register_at_fork(after_in_child=_in_child)
