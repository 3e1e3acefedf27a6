"""A model's short passes as traces, and the probe that says whether they give its logits."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

import mlx.core as mx

from ..step.capture import capture
from ..step.step import Step
from .cache import ModelCache
from .forward import Pass
from .probe import describe
from .recurrent.history import State
from .recurrent.modules import (
    MOST_PADDED,
    Arguments,
    Arrays,
    RecurrentModule,
    has_tokens,
    replayed,
    running,
)
from .recurrent.passes import RecurrentPass
from .state_probe import gap, rounding

Forward = Callable[[mx.array, Any], mx.array]
"""Calls the model on some tokens, with layers that are views of the second argument."""
_serials = itertools.count()


class _TracedPass:
    """Both the Pass and the model cache that layers see in a trace.

    It has no offsets and no KVCache, so a model that asks for what a trace would freeze fails.
    """

    routed, wary, drops_logits, quarters, offsets = True, False, False, frozenset[int](), None
    spans, narrows, group_positions = None, False, None

    def __init__(
        self, like: ModelCache, step: Step, arrays: Arrays, shifts: mx.array | None
    ) -> None:
        self.current, self.step, self.arrays, self.updates = self, step, arrays, dict[int, Any]()
        self.retentions, self.habits, self.special = (
            like.shape.retentions,
            like.habits,
            like.habits.shared_layers,
        )
        self.recent = like.shape.recent
        self.slots, self.n_layers, self.runner = like.slots, like.n_layers, like.runner
        positions = step.positions if shifts is None else step.positions + shifts
        self.offset = positions if like.batched else positions[0]

    @cached_property
    def offset_after(self) -> mx.array:
        return self.offset + self.step.n_tokens

    def goes_unused(self, layer: int, n_tokens: int) -> bool:
        return False


class CapturedModel:
    def __init__(self, forward: Forward, modules: Sequence[RecurrentModule]) -> None:
        self._like: list[ModelCache] = []
        self._captured = capture(partial(_traced, forward, modules, self._like))
        self._only_one_token = False
        self._modules, self._serial = modules, next(_serials)
        # As in step/capture.py, the serial tells this function from an earlier one at its address.
        self._replayed = mx.compile(lambda _, *state: replayed(modules, *state))

    def replay(self, given: list[Arguments], before: Arrays, lengths: mx.array | None) -> Arrays:
        """A trace for one row's few tokens, or for a padded batch. Other shapes are too many."""
        values = [x for named in given for x in named.values()]
        if all(has_tokens(x) and x.shape[1] <= MOST_PADDED for x in values) and (
            lengths is not None or all(len(x) == 1 for x in values)
        ):
            with suppress(ValueError):  # A module that reads its lengths cannot be traced.
                return self._replayed(self._serial, given, before, lengths)
        return replayed(self._modules, given, before, lengths)

    @property
    def n_traces(self) -> int:
        return self._captured.n_traces

    def run(
        self,
        run: Pass,
        recurrent: RecurrentPass | None,
        tokens: mx.array,
        plainly: Callable[[], Any],
    ) -> mx.array:
        """Inside Pass.run()."""
        if (self._only_one_token and tokens.shape[1] > 1) or run.group_positions is not None:
            return plainly()
        cache, step = run.cache, run.prepare(tokens.shape[1])
        try:
            self._like[:] = [cache]
            arrays, shifts = (
                recurrent.arrays if recurrent else [],
                run.shifts and _array(run.shifts),
            )
            found = self._captured.try_replay(step, tokens, arrays, shifts, cache.batched)
        except (ValueError, AttributeError, TypeError):
            # Some models read their offset only for several tokens. A real fault shows again below.
            if tokens.shape[1] == 1:
                raise
            found, self._only_one_token = None, True
        finally:
            self._like.clear()
            running.current = recurrent
        if found is None:
            return plainly()
        if recurrent:
            recurrent.arrays[:], recurrent.given[:] = found[1:]
        return found[0]

    @property
    def reason(self) -> str:
        return self._captured.reason


@lru_cache(maxsize=8)
def _array(shifts: tuple[int, ...]) -> mx.array:
    """They seldom change, and on CUDA an array from the host costs more than a step's launches."""
    return mx.array(shifts)


def _traced(
    forward: Forward,
    modules: Sequence[RecurrentModule],
    like: list[ModelCache],
    step: Step,
    tokens: mx.array,
    arrays: Arrays,
    shifts: mx.array | None,
    batched: bool,
) -> list[Any]:
    recurrent = RecurrentPass(modules, State(arrays, ()), (), step.n_tokens, None, (), 0)
    run = _TracedPass(like[0], step, recurrent.arrays, shifts)
    try:
        recurrent.wary, running.current = False, recurrent
        return [forward(tokens, run), recurrent.arrays, recurrent.given]
    finally:
        vars(run).clear()  # It refers to itself.


def objection(
    model: Any,
    new_cache: Callable[[], ModelCache],
    feed: Callable[[ModelCache, list[list[int]], CapturedModel | None], mx.array],
    captured: CapturedModel,
) -> str:
    """Why the model's passes must run plainly, or "". Each second pass here is a replay."""
    before: list[Any] = []
    try:
        long, short = new_cache(), new_cache()
        feed(short, [[6]], None)  # A module may keep what it works out from its weights.
        before = [(part, dict(part), dict(vars(part))) for part in model.modules()]
        feed(long, [[1, 2, 3, 4, 5]], None)
        got, wanted = [], []
        for cache in long, ModelCache.join([long, short]):
            plain, traced = cache.fork(), cache.fork()
            for tokens in ([[7]], [[8, 9, 1, 2, 3, 4]], [[9]]):
                how = captured if len(tokens[0]) == 1 else None
                got.append(feed(traced, tokens * cache.n_rows, how))
                if captured.reason:
                    return captured.reason
                if _changed(before):
                    return "it changes its own attributes in a pass"
                wanted.append(feed(plain, tokens * cache.n_rows, None))
        agrees = float(gap(got, wanted)) <= rounding(wanted)
    except Exception as error:  # Anything that a model does with an offset that is an array.
        return f"it cannot be traced ({describe(error)})"
    finally:
        for part, items, attributes in _changed(before):  # They may hold a trace's placeholders.
            for own, earlier in (part, items), (vars(part), attributes):
                dict.clear(own)
                dict.update(own, earlier)
    return "" if agrees else "a trace gives other logits"


def _changed(before: list[tuple[Any, dict[str, Any], dict[str, Any]]]) -> list[Any]:
    def same(now: dict[str, Any], then: dict[str, Any]) -> bool:
        return now.keys() == then.keys() and all(now[key] is then[key] for key in now)

    return [each for each in before if not (same(*each[:2]) and same(vars(each[0]), each[2]))]
