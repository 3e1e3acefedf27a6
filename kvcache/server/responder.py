"""One request for a reply, over HTTP: its body, its stream, and its client's going away."""

import asyncio
import json
import logging
import time
from collections.abc import Coroutine, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Send

from ..engine.engine import Engine
from ..engine.errors import EngineError
from ..engine.relay import Relay
from . import bodies
from .catalog import Catalog
from .errors import Refusal, refusal_for
from .exchange import Exchange, in_thread
from .lookahead import Lookahead
from .protocols.base import Json, Translation

HEADERS_SECONDS = 0.5
"""So long a stream's headers wait for an error, which clients take better with its status."""
KEEPALIVE_SECONDS = 2.0
SILENCE_SECONDS = 60.0
"""For a client that neither sends nor reads."""

log = logging.getLogger("kvcache")
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def json_response(content: Json, status: int = 200) -> Response:
    """In ASCII, so that half a surrogate pair in a message is no second error."""
    return Response(json.dumps(content), status, media_type="application/json")


@dataclass(frozen=True)
class Backend:
    engine: Engine
    catalog: Catalog
    relay: Relay
    lookahead: Lookahead
    fingerprint: str


class Responder:
    def __init__(
        self, backend: Backend, kind: type[Translation], request: HttpRequest, send: Send
    ) -> None:
        self._backend, self._kind, self._request, self._send = backend, kind, request, send
        self._arrived = self._last_sent = time.monotonic()
        self._translation: Translation | None = None
        self._exchange: Exchange | None = None
        self._streaming = False
        """Whether the headers of a stream are out, so that an error has to be an event."""

    async def respond(self, counts: bool) -> str:
        """Gives the outcome, for the metrics. With `counts` the prompt is only counted."""
        try:
            translation, exchange = await self._read()
            if counts:
                await self._whole(translation.count(await exchange.count()))
                return "answered"
            pulse = [self._pulse()] if translation.query.body.stream else []
            await _first_of(self._reply(translation, exchange), self._watch(), *pulse)
            self._log(logging.INFO, f"ended by {exchange.reasons()}")
            await self._finish(translation, exchange)
            if answered := exchange.answered():
                self._backend.lookahead.add(answered)
            return "answered"
        except (ClientDisconnect, TimeoutError):
            self._log(logging.INFO, "the client went away")
            return "dropped"
        except Refusal as refusal:
            return await self.refuse(refusal)
        except EngineError as error:
            return await self.refuse(refusal_for(error))
        except Exception as error:
            log.exception("A reply could not be written.")
            failure = f"The reply failed: {type(error).__name__}: {error}"
            return await self.refuse(Refusal(failure, 500))
        finally:
            if self._exchange is not None:
                self._exchange.close()

    async def _read(self) -> tuple[Translation, Exchange]:
        backend, body = self._backend, await self._body()
        self._translation = translation = await in_thread(
            lambda: self._kind(bodies.read_json(body), backend.fingerprint)
        )
        self._exchange = Exchange(
            translation.query, translation.id, backend.catalog, backend.engine
        )
        return translation, self._exchange

    async def _body(self) -> bytes:
        chunks, size = [], 0
        declared = int(self._request.headers.get("content-length", 0))
        async with asyncio.timeout(SILENCE_SECONDS) as silence:
            async for chunk in self._request.stream():
                if (most := max(declared, size := size + len(chunk))) > bodies.MOST_BYTES:
                    limit = f"The limit is {bodies.MOST_BYTES:,}."
                    raise Refusal(f"The body has at least {most:,} bytes. {limit}", 413)
                chunks.append(chunk)
                silence.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)
        return b"".join(chunks)

    async def _reply(self, translation: Translation, exchange: Exchange) -> None:
        stream = translation.query.body.stream
        coming: Any = exchange.parts(self._backend.relay, self._arrived)
        async with aclosing(coming):
            async for parts in coming:
                events = (event for part in parts for event in translation.write(part))
                if stream:
                    await self._stream(events)
                else:
                    list(events)

    async def _finish(self, translation: Translation, exchange: Exchange) -> None:
        if self._streaming:
            await self._last(translation.closing(exchange.usage()))
        else:
            await self._whole(translation.whole(exchange.usage()))

    async def _watch(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    async def _pulse(self) -> None:
        """It also notices a client that has stopped reading, since it then cannot send either."""
        assert self._translation is not None and self._exchange is not None
        await asyncio.sleep(HEADERS_SECONDS)
        while True:
            wait = self._last_sent + KEEPALIVE_SECONDS - time.monotonic()
            if self._streaming and wait > 0:
                await asyncio.sleep(wait)
                continue
            keepalive = map(self._translation.keepalive, *zip(self._exchange.progress))
            async with asyncio.timeout(SILENCE_SECONDS):
                await self._stream(keepalive)

    async def _stream(self, events: Iterable[Json | str], more: bool = True) -> None:
        """`events` is read only after the opening ones have been made, as they may be numbered."""
        translation = self._translation
        assert translation is not None
        opening, first = b"", not self._streaming
        if first:
            self._streaming, opening = True, translation.encode(translation.opening())
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)}
            )
        if (data := opening + translation.encode(events)) or not more:
            self._last_sent = time.monotonic()
            await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def _last(self, events: Iterable[Json | str]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(SILENCE_SECONDS):
                await self._stream(events, more=False)

    async def _whole(self, content: Json, status: int = 200) -> None:
        await json_response(content, status)(self._request.scope, self._request.receive, self._send)

    async def refuse(self, refusal: Refusal) -> str:
        self._log(logging.WARNING, f"{refusal.status}, {str(refusal)!r:.400}")
        translation = self._translation
        if translation is not None and (
            self._streaming or (translation.query.body.stream and translation.streams(refusal))
        ):
            await self._last(map(translation.error_event, [refusal]))
        else:
            await self._whole(self._kind.error(refusal), refusal.status)
        return "failed" if refusal.status >= 500 else "refused"

    def _log(self, level: int, ending: str) -> None:
        if log.isEnabledFor(level):
            name = self._translation.id if self._translation else self._request.url.path
            clauses = self._exchange.summary(self._arrived) if self._exchange else []
            log.log(level, "%s: %s", name, "; ".join([*clauses, ending]))


async def _first_of(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run them until one ends, and end as the first in the list that has."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()
