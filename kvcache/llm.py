"""LLM: the server's engine for a Python program, with no HTTP."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue
from typing import Any

from .engine.engine import Engine
from .engine.events import Event, Failed, Finished, FinishReason, Generated, Started
from .engine.request import ModelKey, Request, Sampling
from .engine.settings import Settings
from .lm.text import TextSource, load_text
from .spec.arguments import finite, flag, integer, token_ids


class Reply:
    """Iterate over it for its tokens as they come. It is computed whether or not anyone does."""

    def __init__(self, llm: "LLM", engine: Engine, request: Request) -> None:
        self.tokens: list[int] = []
        """Those that have been read so far, a final stop token included."""
        self.n_reused = 0
        """The prompt's tokens that did not have to be computed."""
        self.n_passes = 0
        """The model's passes that gave `tokens`."""
        self.finish_reason: FinishReason | None = None
        self._llm, self._events = llm, SimpleQueue[Event]()
        self._error: Exception | None = None
        self._reading = threading.Lock()
        self._generation = engine.submit(request, self._events.put)

    def __iter__(self) -> Iterator[int]:
        n_read = 0
        while self.finish_reason is None or n_read < len(self.tokens):
            if n_read < len(self.tokens):
                yield self.tokens[(n_read := n_read + 1) - 1]
            elif self._error is not None:
                raise self._error
            else:
                self._wait_past(n_read)

    def _wait_past(self, n_read: int) -> None:
        """Another reader may have taken the event that this one came for."""
        with self._reading:
            if n_read == len(self.tokens) and not (self.finish_reason or self._error):
                self._note(self._events.get())

    def _note(self, event: Event) -> None:
        if isinstance(event, Started):
            self.n_reused = event.n_reused
        elif isinstance(event, Generated):
            self.tokens += event.tokens
            self.n_passes += 1
        elif isinstance(event, Finished):
            self.finish_reason = event.reason
        elif isinstance(event, Failed):
            self._error = event.error

    def text(self) -> str:
        """Wait for the whole reply, and decode it without its stop token."""
        tokens = list(self)
        return self._llm.tokenizer.decode(tokens[: len(tokens) - (self.finish_reason == "stop")])

    def cancel(self) -> None:
        """What has been computed is stored for reuse."""
        self._generation.cancel()


class LLM:
    """A model with batching, prefix reuse and drafts, which any thread may use.

        with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
            replies = [llm.submit([{"role": "user", "content": text}]) for text in questions]
            print([reply.text() for reply in replies])

    Args:
        model: A folder, or a repository id.
        drafts: Whether to verify several guessed tokens in a pass.
        options: Those of `kvcache.lm.attach`, such as `max_bytes`, `disk` and `key_bits`.
    """

    def __init__(self, model: Any, *, drafts: bool = True, **options: Any) -> None:
        self._key = ModelKey(str(model))
        given = {name: value for name, value in options.items() if value is not None}
        self._engine = engine = Engine(Settings(options=given, drafts=flag("drafts", drafts)))
        loaded = Future[None]()
        thread = threading.Thread(target=_serve, args=[engine, self._key, loaded], daemon=True)
        thread.start()
        self._finalizer = weakref.finalize(self, _stop, engine, thread)
        try:
            loaded.result()
            self.tokenizer = load_text(TextSource(self._key.model)).tokenizer
        except BaseException:
            self.close()
            raise

    def submit(
        self,
        prompt: str | Sequence[int] | Sequence[dict[str, Any]],
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
    ) -> Reply:
        """Start a reply to text, tokens or chat messages, and return at once."""
        temperature, top_p = finite("temperature", temperature), finite("top_p", top_p)
        if not (temperature >= 0 and 0 <= top_p <= 1):
            raise ValueError(
                f"`temperature` must be 0 or more and `top_p` 0 to 1, not {temperature}, {top_p}."
            )
        request = Request(
            self._key,
            self._tokens_of(prompt),
            max_tokens=None if max_tokens is None else integer("max_tokens", max_tokens, 1),
            stop=[[token] for token in self.tokenizer.eos_token_ids],
            sampling=Sampling(temperature, top_p, integer("top_k", top_k, 0)),
            seed=None if seed is None else integer("seed", seed, 0, 2**64 - 1),
        )
        return Reply(self, self._engine, request)

    def _tokens_of(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], dict):
            return self.tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True)
        try:
            return token_ids(prompt).tolist()
        except TypeError:
            raise TypeError(
                f"`prompt` must be text, or a list of tokens or of messages, not {prompt!r:.60}."
            ) from None

    def close(self) -> None:
        """End the running replies with an error, write what is stored to `disk`, and unload."""
        self._finalizer()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _serve(engine: Engine, key: ModelKey, loaded: Future[None]) -> None:
    with closing(engine):
        try:
            engine.load(key)
        except BaseException as error:
            return loaded.set_exception(error)
        loaded.set_result(None)
        engine.run()


def _stop(engine: Engine, thread: threading.Thread) -> None:
    engine.stop()
    if thread is not threading.current_thread():  # A collection can come in any thread.
        thread.join()
