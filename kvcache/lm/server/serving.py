"""Starting and stopping the server."""

import contextlib
import functools
import gc
import logging
import os
import signal
import socket
import threading
import time
from http.server import ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any

from mlx_lm.server import get_system_fingerprint

from . import ranks, settings
from .handler import MOST_REQUESTS, Handler
from .job import ModelKey, Refusal
from .metrics import Metrics
from .models import Models, key_of
from .prompts import Reader
from .scheduler import Scheduler

log = logging.getLogger("kvcache")
_LAST_WORDS_SECONDS = 2


class _Listener(ThreadingHTTPServer):
    # With the default of 5, agents that connect together wait a second for TCP to try again.
    request_queue_size = MOST_REQUESTS
    server_bind = TCPServer.server_bind  # HTTPServer's looks up a host name, which can take long.

    def __init__(self, host: str, port: int, handler: Any) -> None:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        self.address_family, _, _, _, address = found[0]
        super().__init__(address, handler)  # type: ignore[arg-type]


class Server:
    """`options` go to attach(), and `arguments` are the flags of mlx-lm's server."""

    def __init__(self, options: dict[str, Any], arguments: list[str]) -> None:
        chosen = settings.read(options, arguments)
        self.flags, self.fingerprint = chosen.flags, get_system_fingerprint()
        self.metrics, self._models = Metrics(), Models(chosen)
        self._scheduler = Scheduler(self._models, self.flags, self.metrics)
        self.inbox = self._scheduler.inbox
        self.places = threading.Semaphore(MOST_REQUESTS)
        self.healthy = self.stopped = False
        self._listener, self.port = None, None
        if ranks.first():
            handler = functools.partial(Handler, self)
            self._listener = _Listener(self.flags.host, self.flags.port, handler)
            self.port = self._listener.server_address[1]

    def reader_for(self, key: ModelKey) -> Reader | None:
        loaded = self._models.loaded
        return loaded.reader if loaded is not None and loaded.key == key else None

    def run(self) -> None:
        """Serve until stop(). The models live and die in the thread that calls this."""
        with contextlib.ExitStack() as stack:
            if (listener := self._listener) is not None:
                stack.callback(listener.server_close)
                threading.Thread(target=listener.serve_forever, args=[0.05], daemon=True).start()
                stack.callback(listener.shutdown)
            stack.callback(self._close)
            if self.flags.model is not None:
                default = settings.DEFAULT_MODEL
                try:
                    self._models.load(key_of(self.flags, default, None, default))
                except Refusal as refusal:
                    raise ValueError(str(refusal)) from None
                self.metrics.loads.inc()
            self.healthy = True
            if listener is not None:
                log.info("Serving at %s on port %d", self.flags.host, self.port)
            self._scheduler.run()

    def stop(self) -> None:
        """Safe in a signal handler, and from any thread."""
        self.healthy = False
        self.inbox.put(None)

    def _close(self) -> None:
        self.healthy, self.stopped = False, True
        self._models.unload()
        self._models.budget.close()  # This flushes the pools to disk.
        self._models.stored.trim_to(n_sequences=0)
        gc.collect()
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        for _ in range(MOST_REQUESTS):  # Requests that were cut short still have to say so.
            self.places.acquire(timeout=max(deadline - time.monotonic(), 0))


def serve(options: dict[str, Any], arguments: list[str]) -> None:
    """Run until Ctrl-C or SIGTERM. A second one does not wait for the disk."""
    server = Server(options, arguments)
    gc.freeze()  # Or each full collection would stop all replies to walk the imported modules.

    def stop(number: int, frame: Any) -> None:
        if not server.healthy:  # It is still loading, or already stopping.
            os._exit(128 + number)
        server.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    server.run()
