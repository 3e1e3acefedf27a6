"""Threads that wait for the disk in their caller's place, so that the caller can stop waiting."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import mlx.core as mx

T = TypeVar("T")


class Threads:
    """Unlike a ThreadPoolExecutor's, these let the process end while a disk hangs."""

    def __init__(self, name: str, count: int = 1) -> None:
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name=f"kvcache {name}", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, action: Callable[..., T], *arguments: Any) -> "Future[T]":
        future: Future[T] = Future()
        self._queue.put((future, partial(action, *arguments)))
        return future

    def close(self, patience: float = 0) -> None:
        """What was submitted is still done."""
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join(patience)

    def _serve(self) -> None:
        while (item := self._queue.get()) is not None:
            self._run(*item)
            del item  # It may hold a large buffer.
        mx.clear_streams()

    @staticmethod
    def _run(future: "Future[T]", action: Callable[[], T]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(error)
