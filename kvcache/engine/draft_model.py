"""Drafts from a second, smaller model, for the rows of one running batch."""

from itertools import takewhile
from typing import Any

import mlx.core as mx

from ..lm.batch_caches import BatchCache
from .costs import Costs
from .drafts import NOTHING, Draft
from .sequence import Sequence

_CHUNK = 512
_RECOVERY = 0.005  # A model that is not asked cannot show that it has become useful again.


def _n_right(row: Sequence) -> int:
    start, guesses = row.guessed
    pairs = zip(guesses, row.tokens[start:], strict=False)
    return len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])


def improved(
    drafts: list[Draft], rows: list[Sequence], cache: BatchCache, costs: Costs, most: int
) -> list[Draft]:
    """Each row's draft, or the model's where that promises more. It runs only if that pays."""
    hopes = [_hope(row, min(most, cache.most_drafts)) for row in rows]
    better = [sum(own.chances) < sum(hope.chances) for own, hope in zip(drafts, hopes, strict=True)]
    hoped = [(own, hope)[wins] for own, hope, wins in zip(drafts, hopes, better, strict=True)]
    n_guesses = min(costs.best(hoped, most + 1)[0] - 1, max(len(hope.tokens) for hope in hopes))
    lag = max(len(row.tokens) - offset for row, offset in zip(rows, cache.offsets, strict=True))
    if not (any(better) and n_guesses and cache.reserve(lag + n_guesses)):
        for row in rows:
            row.draft_rate.value += _RECOVERY * (1 - row.draft_rate.value)
        return drafts
    for i, guesses in enumerate(_guess(rows, cache, n_guesses)):
        rows[i].guessed = len(rows[i].tokens), guesses
        if better[i]:
            chances = hopes[i].chances[:n_guesses]
            drafts[i] = Draft(guesses[: len(chances)], chances)
    return drafts


def _hope(row: Sequence, most: int) -> Draft:
    """The chances of a draft that has not been made yet."""
    (start, guesses), n_right = row.guessed, _n_right(row)
    for i in range(min(n_right + 1, len(guesses), len(row.tokens) - start)):
        row.draft_rate.note(i < n_right)
    row.guessed = 0, []
    if (n := min(most, row.request.n_draft, row.n_left - 1)) <= 0:
        return NOTHING
    return Draft([0] * n, [row.draft_rate.value ** (i + 1) for i in range(n)])


def _guess(rows: list[Sequence], cache: BatchCache, n_guesses: int) -> Any:
    known = min(driver.vocabulary for driver in rows[0].drivers)
    while any(
        unfed := [row.tokens[n:-1][:_CHUNK] for row, n in zip(rows, cache.offsets, strict=True)]
    ):
        lengths = [*map(len, unfed)]
        padded = mx.array([own + [0] * (max(lengths) - len(own)) for own in unfed])
        ragged = min(lengths) < max(lengths)
        cache.forward(mx.minimum(padded, known - 1), lengths if ragged else None, n_logits=0)
    inputs, guesses = mx.minimum(mx.array([row.tokens[-1:] for row in rows]), known - 1), []
    for _ in range(n_guesses):
        logits: Any = cache.forward(inputs)
        inputs = mx.argmax(logits[..., :known], axis=-1)
        mx.async_eval(inputs)
        guesses.append(inputs)
    return mx.concatenate(guesses, axis=1).tolist()


def take_back(rows: list[Sequence], cache: BatchCache) -> None:
    """After a pass: leave in the cache only tokens of the rows, short of their last."""
    ends = [
        min(row.guessed[0] + _n_right(row), len(row.tokens) - 1) if row.guessed[1] else offset
        for row, offset in zip(rows, cache.offsets, strict=True)
    ]
    cache.trim([max(offset - end, 0) for offset, end in zip(cache.offsets, ends, strict=True)])
