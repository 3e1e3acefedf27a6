"""mlx-lm's own server with kvcache attached.

In that server one exception from a cache ends generation for everybody. The subclasses here make
sure of a request's room before it joins the batch, and otherwise fail that request alone.
"""

import copy
import functools
import json
import logging
import sys
import time
from collections import deque
from typing import Any, ClassVar

from mlx_lm import server as stock
from mlx_lm.generate import BatchGenerator, PromptProcessingBatch
from mlx_lm.models.cache import make_prompt_cache

from ...errors import CacheOverflowError, KVCacheError
from ...spec.layout import check_bits
from ..attachment import Attachment, attach, attachment_of
from ..layer import groups_in
from ..prompt_cache import PromptCache


class _Provider(stock.ModelProvider):
    def __init__(self, cli_args: Any, options: dict[str, Any]) -> None:
        super().__init__(cli_args)
        # Left set, --kv-bits would turn batching off.
        bits, cli_args.kv_bits = check_bits("--kv-bits", cli_args.kv_bits), None
        self.options = {"key_bits": bits, "value_bits": bits} | options

    def _load(self, *paths: Any) -> None:
        super()._load(*paths)
        try:
            logging.info("%s", attach(self.model, **self.options))
            if self.draft_model is not None:
                shared = {k: self.options.get(k) for k in ("rollback", "target")}
                capacity = getattr(attachment_of(self.model), "capacity", None)
                logging.info(
                    "Draft model: %s", attach(self.draft_model, **shared, capacity=capacity)
                )
        except Exception:
            self.reset()
            raise


class _GuardedBatch(BatchGenerator):
    """Errors travel to their requests as progress reports, which the server passes on unread."""

    running: ClassVar[set[int]] = set()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._failed: dict[int, Exception | None] = {}
        self.running.clear()

    def insert_segments(self, *args: Any, **kwargs: Any) -> list[int]:
        uids = super().insert_segments(*args, **kwargs)
        self.running.update(uids)
        return uids

    def remove(self, uids: Any, return_prompt_caches: bool = False) -> Any:
        self.running.difference_update(uids)
        for uid in uids:
            self._failed.pop(uid, None)
        return super().remove(uids, return_prompt_caches)

    def _fail(self, errors: dict[int, Exception]) -> None:
        self.remove(list(errors))
        self._failed |= errors

    def _full_rows(self) -> dict[int, Exception]:
        errors: dict[int, Exception] = {}
        batch = self._generation_batch
        for group in groups_in(batch.prompt_cache):
            cache = group.cache
            for uid, offset in zip(batch.uids, cache.offsets, strict=True):
                if any(layer.window is None for layer in group.layers) and offset >= cache.capacity:
                    errors[uid] = CacheOverflowError(
                        f"The reply reached the cache's capacity of {cache.capacity:,} tokens. "
                        "Shorten the prompt, lower max_tokens, or raise --capacity."
                    )
        return errors

    def next(self) -> tuple[list[Any], list[Any]]:
        prompts: list[Any] = []
        tokens: list[Any] = []
        try:
            if full := self._full_rows():
                self._fail(full)
            prompts, tokens = super().next()
        except CacheOverflowError as error:
            # The device ran out of memory part-way, and the batch cannot be trusted any more.
            self._failed |= dict.fromkeys(self.running, error)
            self.running.clear()
            self._unprocessed_sequences.clear()
            self._currently_processing.clear()
            self._prompt_batch.filter([])
            self._generation_batch.filter([])
        self.running.difference_update(r.uid for r in tokens if r.finish_reason is not None)
        if self._failed and not (prompts or tokens):
            time.sleep(0.01)
        # The server forgets a request once it has stopped and has another report.
        for uid, failure in self._failed.items():
            prompts.append(PromptProcessingBatch.Response(uid, failure or (0, 0), False, False))
            self._failed[uid] = None
        return prompts, tokens


class _ServerPromptCache(PromptCache):
    """Hands over the cache for which room was secured when the request was admitted."""

    admitted: tuple[Any, list[int]] | None = None

    def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
        admitted, self.admitted = self.admitted, None
        return admitted or super().fetch_nearest_cache(model, tokens)

    def insert_cache(
        self, model: Any, tokens: list[int], prompt_cache: list[Any], **more: Any
    ) -> None:
        super().insert_cache(model, tokens, copy.deepcopy(prompt_cache), **more)
        # The server's loop variables outlive the request, and would keep its pages pinned.
        for group in groups_in(prompt_cache):
            group.abandon()


class _Refusal(BaseException):
    """Gets past the handler that would turn it into a 404."""


class _Generator(stock.ResponseGenerator):
    def __init__(self, *args: Any) -> None:
        self._waiting: deque[Any] = deque()
        super().__init__(*args)

    def _attachment(self) -> Attachment | None:
        model = self.model_provider.model
        attachment = None if model is None else attachment_of(model)
        return attachment if attachment is not None and attachment.profile.taken else None

    def _stop_of(self, attachment: Attachment, n_prompt: int, args: Any) -> int:
        """The highest offset that a request may reach. Raises if it can never be served."""
        drafts = args.num_draft_tokens if self.model_provider.draft_model is not None else 0
        stop = n_prompt + args.max_tokens + drafts
        if attachment.layout.first_global is not None:
            if n_prompt >= attachment.capacity:
                raise CacheOverflowError(
                    f"The prompt has {n_prompt:,} tokens, which leaves no room in a capacity of "
                    f"{attachment.capacity:,}. Shorten it, or raise --capacity."
                )
            stop = min(stop, attachment.capacity)
        pool = attachment.pool
        if pool is not None and not pool.lookup((), stop).fits_alone:
            raise CacheOverflowError(
                f"A prompt of {n_prompt:,} tokens with max_tokens {args.max_tokens:,} can never "
                f"fit the pool's {pool.nbytes:,} bytes. Shorten the prompt, lower max_tokens, or "
                "raise --max-bytes."
            )
        return stop

    def _must_wait(self, request: Any, args: Any) -> bool:
        attachment = self._attachment()
        if not _GuardedBatch.running or attachment is None or attachment.pool is None:
            return False
        try:
            tokenizer = self.model_provider.tokenizer
            prompt = super()._tokenize(tokenizer, copy.deepcopy(request), args)[0]
            stop = self._stop_of(attachment, len(prompt), args)
        except Exception:  # Met again, and reported, when the request is taken up.
            return False
        pool, key = attachment.pool, self.model_provider.model_key
        while not pool.lookup(prompt, max(stop - len(prompt), 1), key).fits:
            if not self._drop_stored_prompt():
                return True
        return False

    def _drop_stored_prompt(self) -> bool:
        """Prompts stored outside the pool's index, as a hybrid model's are, pin their pages."""
        n_stored = len(self.prompt_cache)
        self.prompt_cache.trim_to(n_sequences=n_stored - 1)
        return n_stored > 0

    def _next_request(self, timeout: float | None = None) -> Any:
        if (request := super()._next_request(None if self._waiting else timeout)) is not None:
            self._waiting.append(request)
        if self._waiting and not self._must_wait(*self._waiting[0][1:]):
            return self._waiting.popleft()
        return None

    def _tokenize(self, tokenizer: Any, request: Any, args: Any) -> Any:
        # The last point at which the server sends an exception to just its own request.
        tokenized = super()._tokenize(tokenizer, request, args)
        prompt, vision = tokenized[0], tokenized[4]
        self.prompt_cache.admitted = None
        if not prompt or args.max_tokens < 1:
            raise ValueError("A request needs a prompt, and a max_tokens of at least 1.")
        if (attachment := self._attachment()) is not None:
            stop = self._stop_of(attachment, len(prompt), args)
            if vision is None:
                self.prompt_cache.admitted = self._secured_cache(prompt, stop)
        return tokenized

    def _secured_cache(self, prompt: list[int], stop: int) -> tuple[Any, list[int]]:
        provider = self.model_provider
        cache, rest = self.prompt_cache.fetch_nearest_cache(provider.model_key, prompt)
        if cache is None:
            models = filter(None, (provider.model, provider.draft_model))
            cache = [layer for model in models for layer in make_prompt_cache(model)]
        while True:
            try:
                groups_in(cache)[0].reserve_to(stop)
                return cache, rest
            except CacheOverflowError:
                if not self._drop_stored_prompt():
                    raise

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().generate(*args, **kwargs)
        except KVCacheError as error:
            raise _Refusal(error) from None


class _Handler(stock.APIHandler):
    def handle_completion(self, request: Any, stop_words: list[str]) -> None:
        try:
            super().handle_completion(request, stop_words)
        except _Refusal as refusal:
            self._send_error(refusal.args[0], streaming=False)
        except KVCacheError as error:
            self._send_error(error, self.stream)
        except ConnectionError:
            logging.info("A client went away; its request is dropped.")

    def _send_error(self, error: Exception, streaming: bool) -> None:
        code = "context_length_exceeded" if isinstance(error, CacheOverflowError) else None
        body = json.dumps(
            {"error": {"message": str(error), "type": "invalid_request_error", "code": code}}
        )
        if streaming:
            body = f"data: {body}\n\n"
        else:
            self._headers_buffer: list[bytes] = []  # It may hold an unsent 200.
            self._set_completion_headers(400)
            self.end_headers()
        self.wfile.write(body.encode())


def serve(options: dict[str, Any], stock_arguments: list[str]) -> None:
    """Run until interrupted. `options` go to attach(), and the rest to mlx-lm's server."""
    stock.ModelProvider = functools.partial(_Provider, options=options)
    stock.ResponseGenerator = _Generator
    stock.BatchGenerator = _GuardedBatch
    stock.LRUPromptCache = _ServerPromptCache
    stock._run_http_server = functools.partial(stock._run_http_server, handler_class=_Handler)  # noqa: SLF001
    sys.argv = ["python -m kvcache serve", *stock_arguments]
    stock.main()
