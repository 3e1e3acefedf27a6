"""One query on its way through the engine, and the line that the log has of it."""

import asyncio
import dataclasses
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from ..engine import events
from ..engine.engine import Engine, Generation
from ..engine.relay import Channel, Relay
from ..engine.request import Request
from .catalog import Catalog
from .parts import Admitted, Part, ReasoningDelta, TextDelta, ToolCall, Usage
from .prompts import Prompt
from .query import ChatMessage, Query, call_of
from .replies import Decoder
from .translator import Translator

T = TypeVar("T")


async def in_thread(work: Callable[[], T]) -> T:
    """In a thread of its own, so that a download holds up neither other requests nor the exit."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # A panic in Rust is no Exception.
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(error))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


@dataclasses.dataclass(eq=False)
class Answered:
    """A chat whose reply has ended."""

    translator: Translator
    query: Query
    prompt: Prompt
    request: Request
    parts: list[Part]

    def follows(self, other: "Answered") -> bool:
        """Whether it has gone on from the other's prompt."""
        ours, theirs, start = self.request, other.request, other.prompt.messages
        same_place = (ours.model, ours.namespace) == (theirs.model, theirs.namespace)
        return same_place and self.prompt.messages[: len(start)] == start

    def guess(self) -> Request:
        """With the tokens that the next prompt will start with. Raises Refusal."""
        start = self.translator.next_start(self.query, self._sent_back())
        return dataclasses.replace(
            self.request, tokens=start.tokens, images=start.images, system_end=start.system_end
        )

    def _sent_back(self) -> ChatMessage:
        """The reply as history. A client that has never sent reasoning back will not now."""
        text, reasoning = (
            "".join(part.text for part in self.parts if isinstance(part, kind))
            for kind in (TextDelta, ReasoningDelta)
        )
        calls = [call_of(p.id, p.name, p.arguments) for p in self.parts if isinstance(p, ToolCall)]
        earlier = [message for message in self.prompt.messages if message["role"] == "assistant"]
        echoes = not earlier or any("reasoning" in message for message in earlier)
        reply = {"role": "assistant", "content": self.query.reply_start + text}
        return reply | {"reasoning": reasoning * echoes, "tool_calls": calls}


class Exchange:
    def __init__(self, query: Query, name: str, catalog: Catalog, engine: Engine) -> None:
        self._query, self._name, self._catalog, self._engine = query, name, catalog, engine
        self._prompts: list[Prompt] = []
        self._decoders: list[Decoder] = []
        """For each prompt, `n` of them."""
        self._requests: list[Request] = []
        self._generations: list[Generation] = []
        self._parts: list[Part] = []
        self._started: dict[int, events.Started] = {}
        self.progress = 0, 0
        """The prompt's tokens that have been fed, and all of them."""
        self._first_token: float | None = None

    def _read(self) -> None:
        body = self._query.body
        self._key = self._catalog.key_for(body.model, body.adapters, body.draft_model)
        self._translator = self._catalog.translator(self._key)
        limits = self._engine.limits(self._key)
        self._prompts = self._translator.prompts(self._query, limits.capacity if limits else None)

    async def count(self) -> int:
        await in_thread(self._read)
        return self.usage().n_prompt

    def _prepare(self) -> list[Request]:
        self._read()
        query, translator, requests = self._query, self._translator, []
        for i, prompt in enumerate(self._prompts):
            requests.append(translator.request(query, prompt, self._key, self._name))
            requests[-1].key  # noqa: B018  It is made here, and not in the event loop.
            choices = range(i * query.n, (i + 1) * query.n)
            self._decoders += [translator.decoder(query, prompt, choice) for choice in choices]
        return requests

    async def parts(self, relay: Relay, arrived: float) -> AsyncIterator[list[Part]]:
        """Raises Refusal or EngineError. close() must follow."""
        self._requests, channel = await in_thread(self._prepare), Channel(relay)
        self.progress = 0, self.usage().n_prompt
        for i, request in enumerate(self._requests):
            self._generations.append(self._engine.submit(request, partial(channel.put, i), arrived))
        running = dict(enumerate(self._decoders))
        while running:
            parts: list[Part] = []
            error = None
            for index, event in await channel.get():
                if isinstance(event, events.Failed):
                    error = event.error
                else:
                    parts += self._handle(index, event)
            for choice, decoder in list(running.items()):
                parts += decoder.take()
                if decoder.ended:
                    del running[choice]
                    self._generations[choice // self._query.n].cancel(choice % self._query.n)
            if parts:
                self._parts += parts
                yield parts
            if error is not None and running:
                raise error

    def _handle(self, index: int, event: events.Event) -> list[Part]:
        match event:
            case events.Generated():
                self._first_token = self._first_token or time.monotonic()
                self._decoders[index * self._query.n + event.choice].feed(event)
            case events.Finished(choice, reason) if reason != "cancelled":
                self._decoders[index * self._query.n + choice].finish(reason)
            case events.Prefilling():
                self.progress = event
            case events.Started():
                self._started[index] = event
                return [Admitted(self.usage())]
        return []

    def close(self) -> None:
        if not all(decoder.ended for decoder in self._decoders):
            for generation in self._generations:
                generation.cancel()

    def answered(self) -> Answered | None:
        """Once parts() has ended. Of several choices, nobody knows which will be kept."""
        if self._query.n > 1 or not self._prompts[0].messages:
            return None
        prompt, request = self._prompts[0], self._requests[0]
        return Answered(self._translator, self._query, prompt, request, self._parts)

    def usage(self) -> Usage:
        return Usage(
            n_prompt=sum(len(prompt.tokens) for prompt in self._prompts),
            n_cached=sum(started.n_reused for started in self._started.values()),
            n_generated=sum(decoder.n_tokens for decoder in self._decoders),
            n_reasoning=sum(decoder.n_reasoning for decoder in self._decoders),
        )

    def reasons(self) -> str:
        return ", ".join(dict.fromkeys(d.ended.reason for d in self._decoders if d.ended))

    def summary(self, arrived: float) -> list[str]:
        """What has been done for it so far, as clauses for the log."""
        if not self._started:
            return []
        usage, (index, started) = self.usage(), min(self._started.items())
        reused = f"reused {usage.n_cached:,} of {usage.n_prompt:,} tokens"
        if n_from_disk := sum(each.n_from_disk for each in self._started.values()):
            reused += f", {n_from_disk:,} of them from disk"
        prompter, prompt = self._translator.prompter, self._prompts[index]
        clauses = [reused, prompter.why_no_more(prompt, started.why, started.differs_at)]
        if self._first_token is None:
            return [*clauses, f"computed {max(self.progress[0] - usage.n_cached, 0):,}"]
        seconds, n_later = time.monotonic() - self._first_token, usage.n_generated - 1
        speed = f" at {n_later / seconds:,.1f} a second" if n_later > 0 and seconds else ""
        return [
            *clauses,
            f"computed {usage.n_prompt - usage.n_cached:,}",
            f"first token after {self._first_token - arrived:.2f} s",
            f"{usage.n_generated:,} tokens{speed}",
        ]
