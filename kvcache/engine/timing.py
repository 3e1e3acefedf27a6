"""Measuring what a model's wide passes cost on this device. It is done once, and remembered."""

import hashlib
import logging
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from ..lm.batch_caches import BatchCache
from ..lm.driver import Driver
from ..targets.memo import Memo
from . import ranks
from .costs import MOST_TOKENS, WIDTHS, Costs

log = logging.getLogger("kvcache")
_REPEATS, _PLAIN_STEPS, _HISTORY = 3, 6, 8
_HOPELESS = 0.75  # of a pass for each token. Wider passes are then taken to cost as much.
_LONGEST_SECONDS = 1.0  # Likewise after a pass this long, or loading could take minutes.

_found: dict[str, Costs] = {}
"""In case the user's cache folder cannot be written."""


def costs_of(driver: Driver, batches: bool) -> Costs | None:
    """None if there is no room to try a wide pass."""
    about = repr((driver.shape(), str(mx.default_device()), ranks.count(), batches, WIDTHS))
    question, memo = f"costs {hashlib.sha256(about.encode()).hexdigest()}", Memo("engine")
    if question not in _found:
        if (answer := ranks.from_first(memo.recall(question))) is None:
            log.info("Timing passes of several tokens, once for this model and device.")
            if (answer := measure(driver, batches)) is None:
                return None
            memo.remember(question, answer)
        _found[question] = Costs(**answer)
    return _found[question]


def measure(driver: Driver, batches: bool) -> dict[str, Any] | None:
    # Experts are chosen by the token, so the tokens must differ.
    draw: Any = partial(np.random.default_rng(0).integers, 0, driver.vocabulary)
    cache = driver.new_cache()
    if not ranks.everywhere(cache.reserve(_HISTORY + 2) and cache.most_drafts > 0):
        return None
    cache.forward(mx.array(draw((1, _HISTORY))), n_logits=0)
    most = ranks.least(cache.most_drafts) + 1
    widths = [width for width in (1, *WIDTHS) if width <= most]
    shapes = [(1, width) for width in widths]
    shapes += [
        (n // widths[-1], widths[-1]) for n in (64, MOST_TOKENS) if batches and n <= 8 * widths[-1]
    ]
    seconds: dict[int, float] = {}
    for n_rows, width in shapes:
        own = cache if n_rows == 1 else cache.fork([0] * n_rows)
        if not ranks.everywhere(own.reserve(width)):
            break
        n_tokens = n_rows * width
        seconds[n_tokens] = _timed(partial(_pass, own, mx.array(draw((n_rows, width)))))
        hopeless = n_tokens >= 4 and seconds[n_tokens] > _HOPELESS * n_tokens * seconds[1]
        if hopeless or (n_tokens > 1 and seconds[n_tokens] > _LONGEST_SECONDS):
            break
    if len(seconds) < 2:
        return None
    replay, width = 0.0, max(n for n in seconds if n <= 4)
    if not ranks.everywhere(not cache.replays):
        replay = _timed(partial(_pass, cache, mx.array(draw((1, width))), 1)) - seconds[width]
    plain = seconds[1]
    if plain < _LONGEST_SECONDS / 4 and ranks.everywhere(cache.reserve(2 * _PLAIN_STEPS)):
        _plain_steps(cache)
        plain = min(ranks.from_first(_plain_steps(cache)), plain)
    passes = [round(each / plain, 3) for each in accumulate(seconds.values(), max)]
    together = ranks.everywhere(cache.replays_together)
    replay = round(max(replay, 0) / plain, 3)
    return {"tokens": [*seconds], "passes": passes, "replay": replay, "together": together}


def _timed(work: Callable[[], float]) -> float:
    work()  # It may trace, and compile kernels.
    return ranks.from_first(statistics.median(work() for _ in range(_REPEATS)))


def _pass(cache: BatchCache, tokens: mx.array, n_rejected: int = 0) -> float:
    """Its seconds. The cache is left as it was."""
    (n_rows, width), start = tokens.shape, time.perf_counter()
    logits: Any = cache.forward(tokens, n_logits=width)
    mx.eval(mx.argmax(logits, axis=-1))
    if n_rejected:
        cache.trim([n_rejected] * n_rows)
        mx.eval(cache.pending())
    seconds = time.perf_counter() - start
    cache.trim([width - n_rejected] * n_rows)
    mx.eval(cache.pending())
    return seconds


def _plain_steps(cache: BatchCache) -> float:
    """The median seconds from one token to the next, with each step built while the last runs."""
    token, times = mx.array([[0]]), []
    for _ in range(_PLAIN_STEPS):
        logits: Any = cache.forward(token)
        last, token = token, mx.argmax(logits, axis=-1)
        mx.async_eval(token)
        mx.eval(last)
        times.append(time.perf_counter())
    mx.eval(token, cache.pending())
    return float(np.median(np.diff(times[1:])))
