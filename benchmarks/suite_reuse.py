"""After a reply to an 8K prompt, the wait for a prompt whose last 50 tokens differ."""

import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import llama
import mlx.core as mx
from harness import K, Result, clean
from layers import LAYERS, TOKEN_BYTES
from mlx_lm.generate import generate_step
from mlx_lm.models import llama as stock_llama
from mlx_lm.models.cache import LRUPromptCache, make_prompt_cache

import kvcache.lm

_LAST_PASS = 64


def _first_token(model: Any, stored: Any, prompt: list[int]) -> float:
    start = time.perf_counter()
    caches, rest = stored.fetch_nearest_cache("model", prompt)
    caches = caches or make_prompt_cache(model)
    tokens = generate_step(mx.array(rest), model, prompt_cache=caches, max_tokens=4)
    reply = [next(tokens)[0]]
    wait = time.perf_counter() - start
    reply += [token for token, _ in tokens]
    stored.insert_cache("model", prompt + reply, caches)
    return wait * 1e3


def _in_one_pass(model: Any, stored: Any, prompt: list[int]) -> float:
    """The same for a loop that samples straight from the prompt's pass."""
    start = time.perf_counter()
    caches, rest = stored.fetch_nearest_cache("model", prompt)
    caches = caches or make_prompt_cache(model)
    while len(rest) > _LAST_PASS:  # Long chunks need no logits.
        n = min(2 * K, len(rest) - _LAST_PASS)
        model(mx.array([rest[:n]]), cache=caches)
        mx.eval([cache.state for cache in caches])
        rest = rest[n:]
    model(mx.array([rest]), cache=caches)[0, -1].argmax().item()
    wait = time.perf_counter() - start
    stored.insert_cache("model", prompt, caches)
    return wait * 1e3


class _NoCache:
    """Stores nothing, but has the keys and values computed. One serves all layers."""

    offset = 0
    _latest: tuple[mx.array, ...] = ()

    def update_and_fetch(self, *arrays: mx.array) -> tuple[mx.array, ...]:
        self._latest = arrays
        return arrays

    @property
    def state(self) -> None:
        """Submits the pass and does not wait for it, as kvcache does for a prompt this short."""
        if self._latest:
            mx.async_eval(self._latest)
            self._latest = ()


def _no_attention(queries: mx.array, keys: mx.array, values: mx.array, **_: Any) -> mx.array:
    return mx.depends([queries], [keys, values])[0]


def _floor(model: Any, prompt: list[int]) -> float:
    """The wait if a cache and its attention cost nothing."""
    with mock.patch.object(stock_llama, "scaled_dot_product_attention", _no_attention):
        start = time.perf_counter()
        caches = [_NoCache()] * len(model.layers)
        tokens = generate_step(mx.array(prompt), model, prompt_cache=caches, max_tokens=4)
        next(tokens)
        wait = time.perf_counter() - start
        list(tokens)
    return wait * 1e3


def run() -> Iterator[Result]:
    if not llama.fits(24 * K):
        return
    clean()
    ours, peer, unmasked = llama.model(window=1024), llama.model(window=1024), llama.model()
    kvcache.lm.attach(ours, max_bytes=12 * K * LAYERS * TOKEN_BYTES)
    stored, stock_stored = kvcache.lm.PromptCache(), LRUPromptCache(max_size=1)
    shared = [i % 1000 for i in range(8 * K - 50)]
    edits = ([1000 + i] * 50 for i in itertools.count())
    contestants = (
        lambda: _first_token(ours, stored, shared + next(edits)),
        lambda: _floor(unmasked, next(edits)),
        lambda: _first_token(peer, stock_stored, shared + next(edits)),
        lambda: _in_one_pass(ours, stored, shared + next(edits)),
        lambda: _in_one_pass(peer, stock_stored, shared + next(edits)),
    )
    rounds = [[statistics.median(f() for _ in range(3)) for f in contestants] for _ in range(10)]
    mine, floor, theirs, my_pass, their_pass = zip(*rounds[1:], strict=True)
    for name, sides, target, meaning in (
        ("by generate_step", (mine, theirs), 10, "faster than mlx-lm"),
        ("the same with no cache at all", (floor, theirs), None, "at most, for any cache"),
        ("in one pass", (my_pass, their_pass), 10, "faster than mlx-lm"),
    ):
        details = {"median_rounds_ms": list(map(statistics.median, sides))}
        name = f"First token after an edit, {name}"
        yield Result(name, *map(min, sides), "ms", target, meaning, details)
