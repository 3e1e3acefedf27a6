"""Starting and stopping the server. HTTP has a thread of its own, beside the engine's."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import os
import signal
import socket
import threading
from typing import Any

import uvicorn

from ..engine import ranks
from ..engine.engine import Engine
from ..engine.relay import Relay
from ..engine.settings import Settings
from ..lm.text import system_fingerprint
from .app import MOST_REQUESTS, App
from .bodies import DEFAULT_MODEL
from .catalog import Catalog
from .config import ServerConfig
from .errors import Refusal
from .lookahead import Lookahead
from .responder import SILENCE_SECONDS, Backend

log = logging.getLogger("kvcache")
_LAST_WORDS_SECONDS = 2  # Requests that were cut short still have to say so.


def _listen(host: str, port: int) -> socket.socket:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    family, _, _, _, address = found[0]
    both = family == socket.AF_INET6 and address[0] == "::" and socket.has_dualstack_ipv6()
    listener = socket.create_server(address, family=family, dualstack_ipv6=both)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


class Server:
    def __init__(self, settings: Settings, config: ServerConfig) -> None:
        self._config, self.engine = config, Engine(settings)
        self._catalog = Catalog(config, self.engine)
        self.lookahead = Lookahead(self.engine)
        self.healthy = False
        self._listener = _listen(config.host, config.port) if ranks.first() else None
        self.port: int | None = None
        if self._listener is not None:
            address, self.port = self._listener.getsockname()[:2]
            if config.api_key is None and not ipaddress.ip_address(address).is_loopback:
                log.warning(
                    "Other machines can reach %s, and any client may make the server load models "
                    "and fetch images. Give it an --api-key.",
                    address,
                )

    def run(self) -> None:
        """Serve until stop(). The models live and die in the thread that calls this."""
        with contextlib.ExitStack() as stack:
            if self._listener is not None:
                stack.enter_context(self._listener)
                stack.enter_context(self._http(self._listener))
            stack.callback(self._close)
            if self._config.model is not None:
                self.engine.load(key := self._catalog.key_for(DEFAULT_MODEL))
                try:
                    if self._listener is not None:
                        self._catalog.translator(key)
                except Refusal as refusal:
                    raise ValueError(str(refusal)) from None
            self.healthy = True
            if self._listener is not None:
                log.info("Serving at %s on port %d", self._config.host, self.port)
            self.engine.run()

    @contextlib.contextmanager
    def _http(self, listener: socket.socket) -> Any:
        options = uvicorn.Config(
            "",  # The app is made in the event loop.
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            backlog=MOST_REQUESTS,
            log_config=None,
            log_level=logging.WARNING,
            access_log=False,
            timeout_keep_alive=int(SILENCE_SECONDS),
            timeout_graceful_shutdown=_LAST_WORDS_SECONDS,
        )
        http, fingerprint = uvicorn.Server(options), system_fingerprint()

        async def serve() -> None:
            backend = Backend(self.engine, self._catalog, Relay(), self.lookahead, fingerprint)
            options.app = App(self._config, backend, lambda: self.healthy).asgi
            await http.serve([listener])

        thread = threading.Thread(target=asyncio.run, args=[serve()], name="http", daemon=True)
        thread.start()
        try:
            yield
        finally:
            http.should_exit = True
            thread.join(2 * _LAST_WORDS_SECONDS)

    def stop(self) -> None:
        """Safe in a signal handler, and from any thread."""
        self.healthy = False
        self.engine.stop()

    def _close(self) -> None:
        self.healthy = False
        self.engine.close()


def serve(settings: Settings, config: ServerConfig) -> None:
    """Run until Ctrl-C or SIGTERM. A second one does not wait for the disk."""
    server = Server(settings, config)
    gc.freeze()  # Or each full collection would stop all replies to walk the imported modules.

    def stop(number: int, frame: Any) -> None:
        if not server.healthy:  # It is still loading, or already stopping.
            os._exit(128 + number)
        server.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    server.run()
