"""Close every open tier when the process ends: normally, by Ctrl-C, or by SIGTERM."""

import atexit
import os
import signal
import threading
from contextlib import suppress
from typing import Protocol


class Closable(Protocol):
    def close(self) -> bool: ...
    def stop(self) -> None: ...


_open: set[Closable] = set()


def add(tier: Closable) -> None:
    _open.add(tier)
    # A program's own handler is left alone, and only the main thread may set one.
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, _on_sigterm)


def discard(tier: Closable) -> None:
    _open.discard(tier)


def _give_back_sigterm() -> None:
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _close_all() -> None:
    _give_back_sigterm()
    with suppress(KeyboardInterrupt):  # A second Ctrl-C means now.
        for tier in list(_open):
            tier.close()
    for tier in list(_open):
        tier.stop()


def _close_and_die() -> None:
    try:
        _close_all()
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


def _on_sigterm(*_: object) -> None:
    """The main thread may be in the middle of a change to a pool, and has to finish it."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_close_and_die, name="kvcache exit").start()


def _in_child() -> None:
    _open.clear()
    _give_back_sigterm()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_in_child)
