"""Threads that wait for the disk in their caller's place, so that the caller can stop waiting."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_N_THREADS = min(max(os.cpu_count() or 1, 2), 12)


class Readers:
    """Unlike a ThreadPoolExecutor's, these threads let the process end while a disk hangs."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        for _ in range(_N_THREADS):
            threading.Thread(target=self._serve, name="kvcache reader", daemon=True).start()

    def submit(self, action: Callable[..., T], *arguments: Any) -> "Future[T]":
        future: Future[T] = Future()
        self._queue.put((future, partial(action, *arguments)))
        return future

    def close(self) -> None:
        for _ in range(_N_THREADS):
            self._queue.put(None)

    def _serve(self) -> None:
        while (item := self._queue.get()) is not None:
            self._run(*item)
            del item  # It may hold a large buffer.

    @staticmethod
    def _run(future: "Future[T]", action: Callable[[], T]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(error)
