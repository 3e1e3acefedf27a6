"""HTTP. Each request has a thread, which tokenizes, detokenizes and watches its client.

mlx-lm's handler reads the body and writes the reply. Here it gets its tokens from the scheduler.
"""

import contextlib
import json
import logging
import os
import select
import socket
import time
from collections.abc import Callable, Iterator
from itertools import zip_longest
from queue import Empty, SimpleQueue
from typing import Any

from prometheus_client.exposition import choose_encoder

from ..engine import events
from ..engine.engine import Generation
from ..engine.errors import EngineError
from ..engine.request import ModelKey, Penalties, Request, Sampling
from ..lm import private
from ..lm.http import APIHandler, GenerationContext, Response
from .errors import Refusal, refusal_for
from .prompts import Prompt, check_request

DEFAULT_MODEL = "default_model"
MOST_BODY_BYTES = 64 * 2**20
MOST_REQUESTS = 256

log = logging.getLogger("kvcache")
_WATCH_SECONDS = 0.05
_DRAIN_SECONDS = 5
_FRESH_SECONDS = 0.25  # A reply ends a moment before its pages are given back.

# OpenAI's clients send null for these to mean the default, which mlx-lm refuses.
_NULLABLE = {"max_tokens", "temperature", "top_p", "stream", "logprobs", "top_logprobs"}
_NULLABLE |= {"presence_penalty", "frequency_penalty"}


class _Escape(BaseException):
    """Takes an error past mlx-lm's handler, which would make a 404 of any."""


def key_of(flags: Any, model: str, adapter: str | None, draft: Any) -> ModelKey:
    """As in mlx-lm, the default model comes with the default adapter."""
    if model == DEFAULT_MODEL:
        model, adapter = flags.model, flags.adapter_path
    if model is None:
        raise Refusal("The server has no default model. Name one, or start it with --model.", 404)
    names = model, adapter, flags.draft_model if draft == DEFAULT_MODEL else draft
    return ModelKey(*(_plain(name) for name in names))


def _plain(name: Any) -> Any:
    """A folder is one model, however it is spelled."""
    return name and (os.path.realpath(name) if os.path.isdir(name) else name)


class _Generator:
    """What mlx-lm's handler asks of its ResponseGenerator, for one request."""

    def __init__(self, server: Any, handler: "Handler") -> None:
        self._server, self._handler = server, handler
        self.cli_args = server.flags
        self.job: Generation | None = None
        self._events: SimpleQueue[events.Event] = SimpleQueue()
        self._watched = time.monotonic()

    @property
    def is_healthy(self) -> bool:
        return self._server.healthy

    def generate(
        self, request: Any, args: Any, progress_callback: Callable[[int, int], None]
    ) -> tuple[Any, Iterator[Any]]:
        try:
            prompt = self._submit(request, args)
            event = self._next()
        except Exception as error:
            raise _Escape(error) from None
        assert isinstance(event, events.Started)
        disk = f", {event.n_from_disk:,} of them from disk" if event.n_from_disk else ""
        reused = f"reused {event.n_reused:,} of {len(prompt.tokens):,} tokens{disk}"
        log.info("%s: %s; %s", self._handler.request_id, reused, event.why)
        tokenizer = prompt.tokenizer
        context = GenerationContext(
            has_tool_calling=tokenizer.has_tool_calling,
            has_thinking=tokenizer.has_thinking,
            tool_parser=tokenizer.tool_parser,
            text_sm=prompt.text_states,
            initial_state=prompt.first_state,
            prompt=prompt.tokens,
            prompt_cache_count=event.n_reused,
        )
        self._handler.streaming = self._handler.stream
        return context, self._responses(prompt, progress_callback)

    def _submit(self, request: Any, args: Any) -> Prompt:
        server, handler = self._server, self._handler
        check_request(request, args, salt := handler.body.get("cache_salt"))
        key = key_of(server.flags, args.model.model, args.model.adapter, args.model.draft)
        limits = server.engine.limits(key)
        prompt = server.reader_for(key).read(request, args, salt, limits and limits.capacity)
        encode, ends = prompt.tokenizer.encode, prompt.tokenizer.eos_token_ids
        stops = [encode(word, add_special_tokens=False) for word in args.stop_words]
        asked = Request(
            model=key,
            tokens=prompt.tokens,
            name=handler.request_id,
            namespace=salt,
            max_tokens=args.max_tokens,
            stop=[[end] for end in ends] + stops,
            sampling=Sampling(**vars(args.sampling), xtc_spared=[*encode("\n"), *ends]),
            penalties=Penalties(**vars(args.logits) | {"logit_bias": args.logits.logit_bias or {}}),
            seed=args.seed,
            logprobs=max(args.top_logprobs, 0) if args.logprobs or args.top_logprobs > 0 else None,
            images=prompt.images,
            n_draft=args.num_draft_tokens,
            system_end=prompt.system_end,
            marks=prompt.segment_ends[:-1],
        )
        self.job = server.engine.submit(asked, self._events.put)
        return prompt

    def _next(self) -> events.Event:
        while True:
            if time.monotonic() - self._watched >= _WATCH_SECONDS:
                self._watched = time.monotonic()
                self._handler.require_client()
            with contextlib.suppress(Empty):
                event = self._events.get(timeout=_WATCH_SECONDS)
                if isinstance(event, events.Failed):
                    raise event.error
                return event

    def _tokens(self, progress: Callable[[int, int], None]) -> Iterator[Any]:
        """Each with the reason why it is the last, which the next event tells."""
        held: list[Any] = []
        while not isinstance(event := self._next(), events.Finished):
            if isinstance(event, events.Prefilling):
                progress(*event)
            elif isinstance(event, events.Generated):
                held += zip_longest(event.tokens, event.logprobs, fillvalue=(0.0, []))
                while len(held) > 1:
                    yield *held.pop(0), None
        yield *held.pop(), event.reason

    def _responses(self, prompt: Prompt, progress: Callable[[int, int], None]) -> Iterator[Any]:
        tokenizer = prompt.tokenizer
        detokenizer = tokenizer.detokenizer
        for token, (logprob, best), reason in self._tokens(progress):
            if reason != "stop":
                detokenizer.add_token(token)
            if reason is not None:
                detokenizer.finalize()
            top = tuple(
                {"id": other, "token": tokenizer.convert_ids_to_tokens(other), "logprob": value}
                for other, value in best
            )
            yield Response(detokenizer.last_segment, token, logprob, reason, top)
        self._handler.outcome = "answered"


class Handler(APIHandler):
    timeout = 60  # seconds, for a client that neither sends nor reads
    disable_nagle_algorithm = True

    def __init__(self, owner: Any, *args: Any) -> None:
        self._owner, self._generator = owner, _Generator(owner, self)
        self.arrived = time.monotonic()
        self.streaming = False
        """Whether the headers of a stream are out, so that an error has to be an event."""
        self.outcome = "refused"
        super().__init__(self._generator, *args, system_fingerprint=owner.fingerprint)

    @property
    def body(self) -> Any:
        return self._body

    @body.setter
    def body(self, body: Any) -> None:
        if isinstance(body, dict):
            body = {k: v for k, v in body.items() if v is not None or k not in _NULLABLE}
        self._body = body

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError, TimeoutError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        log.debug("%s %r", self.address_string(), format % args)

    def require_client(self) -> None:
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        if poll.poll(0) and not self.connection.recv(2**16):
            raise ConnectionAbortedError

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            return super().do_GET()
        encode, content_type = choose_encoder(self.headers.get("Accept", ""))
        self._owner.metrics.fresh.wait(_FRESH_SECONDS)
        body = encode(self._owner.metrics.registry)
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self) -> None:
        try:
            self._post()
        finally:
            self._owner.metrics.replies.labels(self.outcome).inc()

    def _post(self) -> None:
        if (refusal := self._size_refusal()) is not None:
            return self._refuse_unread(refusal)
        if not (places := self._owner.places).acquire(blocking=False):
            full = f"The server has {MOST_REQUESTS} requests, its limit. Try again later."
            return self._refuse_unread(Refusal(full, 429))
        try:
            super().do_POST()
        except _Escape as escape:
            self._fail(escape.args[0])
        except Exception as error:
            self._fail(error)
        finally:
            if (job := self._generator.job) is not None and self.outcome != "answered":
                job.cancel()
            places.release()

    def _size_refusal(self) -> Refusal | None:
        try:
            size = int(self.headers.get("Content-Length", 0))
        except ValueError:
            return None  # mlx-lm's handler says so.
        if size < 0:
            return Refusal(f"Content-Length is {size}.")
        if size > MOST_BODY_BYTES:
            return Refusal(f"The body has {size:,} bytes. The limit is {MOST_BODY_BYTES:,}.", 413)
        return None

    def _refuse_unread(self, refusal: Refusal) -> None:
        """Closing on a client that is still sending would reset it, and lose the answer."""
        self._send(refusal)
        self.connection.shutdown(socket.SHUT_WR)
        self.connection.settimeout(_DRAIN_SECONDS)
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self.connection.recv(2**20) and time.monotonic() < deadline:
            pass

    def validate_model_parameters(self) -> None:
        try:
            super().validate_model_parameters()
        except (TypeError, OverflowError):  # It raises these only for the values of this one.
            raise ValueError("logit_bias must be a dict of int to float") from None
        if not isinstance(self.stream_options, dict | None):  # type: ignore[has-type]
            raise ValueError("stream_options must be an object")
        self.stream_options = {"include_usage": False} | (self.stream_options or {})  # type: ignore[has-type]

    def handle_chat_completions(self) -> Any:
        messages = self.body.get("messages")
        if not (isinstance(messages, list) and all(isinstance(m, dict) for m in messages)):
            raise ValueError("`messages` must be a list of objects.")
        lists = [m["content"] for m in messages if isinstance(m.get("content"), list)]
        if not all(isinstance(part, dict) for parts in lists for part in parts):
            raise ValueError("A list in `content` must hold objects, each with a `type`.")
        return super().handle_chat_completions()

    def _fail(self, error: Exception) -> None:
        job = self._generator.job
        if isinstance(error, ConnectionError | TimeoutError):
            self.outcome = "dropped"
            log.info("%s: the client went away", getattr(self, "request_id", "A request"))
        elif isinstance(error, Refusal):
            self._send(error)
        elif isinstance(error, EngineError):
            self._send(refusal_for(error))
        elif job is None:
            self._send(Refusal(f"The body cannot be read: {type(error).__name__}: {error}"))
        else:
            log.error("%s: its reply could not be written.", self.request_id, exc_info=error)
            self._send(Refusal(f"The reply failed: {type(error).__name__}: {error}", 500))

    def _send(self, refusal: Refusal) -> None:
        message, ours = str(refusal), refusal.status >= 500
        self.outcome = "failed" if ours else "refused"
        name = getattr(self, "request_id", "A request")
        log.warning("%s: %d, %.300r", name, refusal.status, message)
        kind = "server_error" if ours else "invalid_request_error"
        error = {"message": message, "type": kind, "code": refusal.code}
        body = json.dumps({"error": message if refusal.status == 404 else error})
        if self.streaming:
            body = f"data: {body}\n\n"
        else:
            private.begin_json(self, refusal.status)
            self.end_headers()
        self.wfile.write(body.encode())
