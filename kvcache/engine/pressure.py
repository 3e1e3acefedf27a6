"""Giving memory back when other programs need it."""

import logging
import threading

import mlx.core as mx
import psutil

from ..spec.arguments import show_bytes
from .budget import Budget

log = logging.getLogger("kvcache")
LOOK_SECONDS = 1.0
_SHORT, _ENOUGH = 1 / 20, 1 / 10  # of RAM, available


def shortfall() -> int:
    """The bytes to give back, or 0 while the system has enough."""
    memory = psutil.virtual_memory()
    short = memory.available < _SHORT * memory.total
    return int(_ENOUGH * memory.total - memory.available) if short else 0


class PressureWatch:
    """Stored prompts go to disk first, which takes long. So this has a thread of its own."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._stopped = budget, threading.Event()
        self._thread = threading.Thread(target=self._run, name="memory pressure", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(LOOK_SECONDS):
            if n_bytes := shortfall():
                try:
                    self._give_back(n_bytes)
                except Exception:
                    log.exception("Memory could not be given back.")

    def _give_back(self, n_bytes: int) -> None:
        given = 0
        for pool in self._budget.pools():
            before, stats = pool.nbytes, pool.stats()
            if given < n_bytes and stats["cached_bytes"] + stats["free_bytes"]:
                pool.shrink(max(stats["cached_bytes"] + stats["free_bytes"] - n_bytes + given, 0))
                given += max(before - pool.nbytes, 0)
        self._budget.owed = max(n_bytes - given, 0)
        mx.clear_cache()
        if given:
            log.warning("The system is short of memory, so %s was given back.", show_bytes(given))
