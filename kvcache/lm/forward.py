"""One forward pass of a model on a group: all of its layers take the step, or trim(0) undoes it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from ..errors import KVCacheError
from ..spec.recurrence import NEAR, PROMPT_MARGIN, STRIDE
from . import callers
from .group import Group
from .provenance import RowFacts, Weights
from .recurrent.sites import Arrays, Site, running
from .recurrent.step import Step

_BETWEEN_PASSES = dict.fromkeys(("running", "routed", "stepping", "drops_logits"), False)


def batch_shape(*given: Any) -> tuple[int, int]:
    """The rows and tokens of a call. With embeddings, its array of tokens may be empty."""
    for value in given:
        if isinstance(value, mx.array) and value.ndim > 1 and value.size:
            return value.shape[0], value.shape[1]
    return 1, 0


def note_weights(group: Group, weights: Weights) -> None:
    """Before these weights add to the group's rows."""
    made, histories = [], list(group.histories)
    for row, (facts, offset) in enumerate(zip(group.facts, group.offsets, strict=True)):
        if not offset and not group.loose:
            facts = RowFacts.begun(weights)._replace(
                prompt_end=facts.prompt_end, guessed=facts.guessed
            )
        elif facts.weights is not None and not facts.weights.same_as(weights):
            if facts.reused:
                raise KVCacheError(
                    "This stored prompt was made by other weights than the model has now. "
                    "Fetch it again, and give each model a key of its own."
                )
            warnings.warn(
                "The model's weights are not those that made this cache's tokens. It goes on "
                "from them, but will never be stored for reuse.",
                stacklevel=5,
            )
            facts, histories[row : row + 1] = facts._replace(mixed=True), [()]
        made.append(facts._replace(weights=weights, reused=False))
    vars(group).update(facts=tuple(made), histories=tuple(histories), checked=weights)


def run(
    group: Group,
    routed: bool,
    sites: Sequence[Site],
    n_tokens: int,
    forward: Callable[[], Any],
    step_class: type[Step] = Step,
    dropped: bool = False,
) -> Any:
    group.rounds.clear()
    if group.goal is not None:
        group.require_whole("take more tokens")
    if not group.cache.mid_step:
        group.owned()
    try:
        group.running, group.routed = True, routed
        group.drops_logits = dropped and group.last_fits_a_piece(n_tokens)
        if sites:
            return _run_recurrent(group, sites, n_tokens, forward, step_class)
        return group.cache.run_step(forward)
    finally:
        vars(group).update(_BETWEEN_PASSES, deferred=None, fetched={})


def _run_recurrent(
    group: Group,
    sites: Sequence[Site],
    n_tokens: int,
    forward: Callable[[], Any],
    step_class: type[Step],
) -> Any:
    group.require_whole("take more tokens")
    cache, before, offsets = group.cache, group.state, group.offsets
    lengths = group.real_lengths(n_tokens)
    counts = lengths or [n_tokens] * len(offsets)
    cuts = [_cuts(group, row, *pair) for row, pair in enumerate(zip(offsets, counts, strict=True))]
    step = step_class(sites, before, offsets, n_tokens, lengths, cuts, group.rollback)
    step.wary, group.decoding = not (group.decoding and n_tokens == 1), n_tokens == 1
    try:
        vars(group).update(goal=(before, offsets), arrays=step.arrays, stepping=True)
        running.step = step
        if group.seating.stand_in:
            result = forward()
            view = group.layers[0]
            zeros = mx.zeros((len(offsets), view.n_kv_heads, n_tokens, view.head_dim), mx.float16)
            cache.append(0, zeros, zeros, lengths)
        else:
            result = cache.run_step(forward)
        running.step = None
        group.settle(step.result())
    except BaseException:
        running.step = None
        if not cache.mid_step and cache.offsets == offsets:
            group.settle(before)  # Refused before any layer stored a key.
        group.decoding = False
        raise
    for row, own in enumerate(cuts if step.followed else ()):
        for n in own:
            arrays = checkpoint_of(step.state_at(row, n))
            cache.pool.checkpoint(cache, arrays, offsets[row] + n, row)
    return result


def checkpoint_of(arrays: Arrays) -> list[mx.array]:
    return [x for x in arrays if x is not None]


def _cuts(group: Group, row: int, offset: int, n_tokens: int) -> list[int]:
    """After how many of its next tokens a row's state is worth a checkpoint."""
    cache, stop = group.cache, offset + n_tokens
    if cache.pool is None:
        return []
    if n_tokens > 1 and stop > group.facts[row].prompt_end:
        _mark_prompt_end(group, row, offset, stop)
    if offset >= group.facts[row].prompt_end and offset // STRIDE == stop // STRIDE:
        return []
    return [at - offset for at in cache.pool.checkpoint_offsets(cache, n_tokens, row)]


def _mark_prompt_end(group: Group, row: int, offset: int, stop: int) -> None:
    """For a prompt that the pool was not shown. Where nothing tells its length, any chunk may be
    its last, after which mlx-lm feeds one more token by itself.
    """
    if n_left := callers.prompt_tokens_left():
        end = offset + n_left
    elif _is_chunk(group, row, offset, stop - offset):
        end = stop + 1
    else:
        return
    group.cache.pool.end_prompt(group.cache, end, row)
    facts = group.facts[row]._replace(prompt_end=end, guessed=not n_left)
    group.facts = (*group.facts[:row], facts, *group.facts[row + 1 :])


def _is_chunk(group: Group, row: int, offset: int, n_tokens: int) -> bool:
    """A call that checks a draft is no chunk of a prompt. It is short, and follows its like."""
    facts = group.facts[row]
    goes_on = facts.guessed and offset in (0, facts.prompt_end - 1)
    latest = [fed.n_tokens for span in group.histories[row][-1:] for fed in span.fed[-1:]]
    new_turn = latest == [1] and offset >= facts.prompt_end
    long = n_tokens > max(group.rollback, NEAR) + 1
    return n_tokens >= PROMPT_MARGIN and (goes_on or new_turn or long)
