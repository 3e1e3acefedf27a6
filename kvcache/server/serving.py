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

from ..engine import ranks
from ..engine.engine import Engine
from ..engine.models import weight_bytes
from ..engine.request import ModelKey
from ..engine.settings import Settings
from ..lm.http import get_system_fingerprint, load_text
from .errors import Refusal
from .handler import DEFAULT_MODEL, MOST_REQUESTS, Handler, key_of
from .prompts import Reader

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
    def __init__(self, settings: Settings, flags: Any) -> None:
        self.flags, self.fingerprint = flags, get_system_fingerprint()
        self.engine = Engine(settings)
        self.metrics = self.engine.metrics
        self._latest: tuple[str, Reader] | None = None
        self.places = threading.Semaphore(MOST_REQUESTS)
        self.healthy = False
        self._listener, self.port = None, None
        if ranks.first():
            handler = functools.partial(Handler, self)
            self._listener = _Listener(self.flags.host, self.flags.port, handler)
            self.port = self._listener.server_address[1]

    def reader_for(self, key: ModelKey) -> Reader:
        latest, loaded = self._latest, self.engine.limits(key) is not None
        if not loaded:
            weight_bytes(key)
        if latest is None or latest[0] != key.model or not loaded:
            options = {"trust_remote_code": self.flags.trust_remote_code}
            if self.flags.chat_template:
                options["chat_template"] = self.flags.chat_template
            try:
                reader = Reader(*load_text(key.model, options), self.flags)
            except Exception as error:
                raise Refusal(f"The model cannot be loaded: {error}", 404) from None
            self._latest = latest = key.model, reader
        return latest[1]

    def run(self) -> None:
        """Serve until stop(). The models live and die in the thread that calls this."""
        with contextlib.ExitStack() as stack:
            if (listener := self._listener) is not None:
                stack.callback(listener.server_close)
                threading.Thread(target=listener.serve_forever, args=[0.05], daemon=True).start()
                stack.callback(listener.shutdown)
            stack.callback(self._close)
            if self.flags.model is not None:
                self.engine.load(key := key_of(self.flags, DEFAULT_MODEL, None, DEFAULT_MODEL))
                self.reader_for(key)
            self.healthy = True
            if listener is not None:
                log.info("Serving at %s on port %d", self.flags.host, self.port)
            self.engine.run()

    def stop(self) -> None:
        """Safe in a signal handler, and from any thread."""
        self.healthy = False
        self.engine.stop()

    def _close(self) -> None:
        self.healthy = False
        self.engine.close()
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        for _ in range(MOST_REQUESTS):  # Requests that were cut short still have to say so.
            self.places.acquire(timeout=max(deadline - time.monotonic(), 0))


def serve(settings: Settings, flags: Any) -> None:
    """Run until Ctrl-C or SIGTERM. A second one does not wait for the disk."""
    server = Server(settings, flags)
    gc.freeze()  # Or each full collection would stop all replies to walk the imported modules.

    def stop(number: int, frame: Any) -> None:
        if not server.healthy:  # It is still loading, or already stopping.
            os._exit(128 + number)
        server.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    server.run()
