"""Where a prompt ends that the pool was not shown, which decides where checkpoints are taken."""

from collections.abc import Callable

import mlx.core as mx

from ..model.cache import ModelCache
from ..spec.recurrence import NEAR, PROMPT_MARGIN
from . import callers


def guess(cache: ModelCache, n_tokens: int) -> None:
    """Before a pass of several tokens. Where nothing tells a prompt's length, any chunk may be its
    last, after which mlx-lm feeds one more token by itself.
    """
    cache.require_whole("take more tokens")
    counts = cache.real_lengths(n_tokens) or [n_tokens] * cache.n_rows
    for row, (offset, count) in enumerate(zip(cache.offsets, counts, strict=True)):
        if count <= 1 or offset + count <= cache.prompts[row].end:
            continue
        if n_left := callers.prompt_tokens_left():
            cache.end_prompt(row, offset + n_left, guessed=False)
        elif _is_chunk(cache, row, offset, count):
            cache.end_prompt(row, offset + count + 1, guessed=True)


def _is_chunk(cache: ModelCache, row: int, offset: int, n_tokens: int) -> bool:
    """A call that checks a draft is no chunk of a prompt. It is short, and follows its like."""
    prompt = cache.prompts[row]
    goes_on = prompt.guessed and offset in (0, prompt.end - 1)
    latest = [fed.n_tokens for span in cache.state.histories[row][-1:] for fed in span.fed[-1:]]
    new_turn = latest == [1] and offset >= prompt.end
    long = n_tokens > max(cache.shape.rollback, NEAR) + 1
    return n_tokens >= PROMPT_MARGIN and (goes_on or new_turn or long)


def feed_as_a_repeat_will(
    cache: ModelCache,
    tokens: mx.array,
    earlier: mx.array | None,
    feed: Callable[[mx.array], mx.array],
) -> mx.array:
    """A repeated prompt starts at its last checkpoint, and feeds the rest but one token in a pass.

    Rounding follows the shape of a pass, so the first time has to do the same. `earlier` are the
    tokens that the last pass fed past that checkpoint.

        ... | chunk        | chunk | last        as mlx-lm cuts them
        ... | chunk   |            | last        as they are fed
                      ^ checkpoint
    """
    (offset,), n_tokens, end = cache.offsets, tokens.shape[1], cache.prompts[0].end
    cut = end - PROMPT_MARGIN
    if earlier is not None and earlier.shape[1] == offset - cut and cache.can_trim(offset - cut):
        cache.trim(offset - cut)
        parts = [tail := mx.concatenate([earlier, tokens], axis=1)]
    elif offset < cut < offset + n_tokens and cut in cache.kv.pool.checkpoint_offsets(
        cache.kv, n_tokens
    ):
        parts = [tokens[:, : cut - offset], tail := tokens[:, cut - offset :]]
    else:
        parts = [tail := tokens]
    logits = mx.concatenate([*map(feed, parts)], axis=1)[:, -n_tokens:]
    if tail.shape[1] == offset + n_tokens - cut:
        cache.scratch["tail"] = tail
    return logits
