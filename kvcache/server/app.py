"""The routes, and who may use them."""

import hmac
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from prometheus_client import Counter
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from .config import ServerConfig
from .errors import Refusal
from .protocols.base import Json, Translation
from .protocols.chat import ChatCompletion
from .protocols.completions import TextCompletion
from .protocols.messages import AnthropicMessage
from .protocols.responses import OpenAIResponse
from .responder import Backend, Responder, json_response

MOST_REQUESTS = 256
REPLIES: dict[str, type[Translation]] = {
    "/v1/chat/completions": ChatCompletion,
    "/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/messages": AnthropicMessage,
    "/v1/responses": OpenAIResponse,
}
COUNTS: dict[str, type[Translation]] = {
    "/v1/messages/count_tokens": AnthropicMessage,
    "/v1/responses/input_tokens": OpenAIResponse,
}

log = logging.getLogger("kvcache")
_FRESH_SECONDS = 0.25  # A reply ends a moment before its pages are given back.


@dataclass
class _Endpoint:
    """Starlette hands anything but a function the connection itself."""

    serve: Callable[[HttpRequest, Send], object]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.serve(HttpRequest(scope, receive), send)  # type: ignore[misc]


class App:
    def __init__(self, config: ServerConfig, backend: Backend, healthy: Callable[[], bool]) -> None:
        self._key, self._backend, self._healthy = config.api_key, backend, healthy
        self._n_requests, self._started = 0, int(time.time())
        self._replies = Counter(
            "kvcache_replies",
            "Requests for a completion that have ended.",
            ["outcome"],
            registry=backend.engine.metrics.registry,
        )
        routes = [
            *(Route(path, _Endpoint(self._reply), methods=["POST"]) for path in REPLIES | COUNTS),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
        ]
        self._routes = Starlette(routes=routes, exception_handlers={HTTPException: self._no_route})
        self.asgi = CORSMiddleware(
            self._guarded, config.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HttpRequest(scope, receive)
        if scope["path"] != "/health" and not self._has_key(request):
            advice = "Send it as `Authorization: Bearer KEY`, or as `x-api-key`."
            refusal = Refusal(f"The API key is missing or wrong. {advice}", 401, "invalid_api_key")
            await _refused(request, refusal)(scope, receive, send)
        elif request.method == "OPTIONS":
            await Response(status_code=204)(scope, receive, send)
        else:
            await self._routes(scope, receive, send)

    def _has_key(self, request: HttpRequest) -> bool:
        if self._key is None:
            return True
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        offered = request.headers.get("x-api-key", ""), bearer * (scheme.lower() == "bearer")
        return any(
            hmac.compare_digest(key.encode("latin-1"), self._key.encode()) for key in offered
        )

    async def _reply(self, request: HttpRequest, send: Send) -> None:
        path = request.scope["path"]
        responder = Responder(self._backend, (REPLIES | COUNTS)[path], request, send)
        self._n_requests += 1
        try:
            if self._n_requests > MOST_REQUESTS:
                full = f"The server has {MOST_REQUESTS} requests, its limit. Try again later."
                outcome = await responder.refuse(Refusal(full, 429))
            else:
                with self._backend.lookahead.giving_way():
                    outcome = await responder.respond(counts=path in COUNTS)
        finally:
            self._n_requests -= 1
        if path in REPLIES:
            self._replies.labels(outcome).inc()

    async def _health(self, request: HttpRequest) -> Response:
        if self._healthy():
            return json_response({"status": "ok"})
        return json_response({"status": "unavailable"}, 503)

    def _metrics(self, request: HttpRequest) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        metrics = self._backend.engine.metrics
        metrics.fresh.wait(_FRESH_SECONDS)
        return Response(encode(metrics.registry), media_type=content_type)

    def _models(self, request: HttpRequest) -> Response:
        """A list in both OpenAI's and Anthropic's fields. One model is itself, and a list of it."""
        catalog, wanted = self._backend.catalog, request.path_params.get("name")
        names = [n for n in catalog.names() if not wanted or n == catalog.model_for(wanted)]
        cards = [self._card(name) for name in names]
        listed = {"object": "list", "data": cards, "has_more": False}
        return json_response(listed | cards[0] if wanted and cards else listed)

    def _card(self, name: str) -> Json:
        when = datetime.fromtimestamp(self._started, UTC).isoformat()
        openai = {"id": name, "object": "model", "created": self._started, "owned_by": "local"}
        return openai | {"type": "model", "display_name": name, "created_at": when}

    async def _no_route(self, request: HttpRequest, error: Exception) -> Response:
        asked, known = f"{request.method} {request.scope['path']:.200}", ", ".join(REPLIES)
        return _refused(request, Refusal(f"There is no {asked}. POST to one of {known}.", 404))


def _refused(request: HttpRequest, refusal: Refusal) -> Response:
    path = request.scope["path"]
    log.warning("%s %.200r: %d, %.400r", request.method, path, refusal.status, str(refusal))
    kind = AnthropicMessage if "anthropic-version" in request.headers else Translation
    return json_response(kind.error(refusal), refusal.status)
