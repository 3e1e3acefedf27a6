"""One forward pass of a model: all of its layers take the step, or trim(0) undoes it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from operator import add
from typing import Any

import mlx.core as mx

from ..errors import RollbackError
from ..spec.device import piece_bytes
from ..spec.recurrence import STRIDE
from ..spec.retention import LEAST_SLACK
from ..step.step import Step
from .cache import ModelCache
from .recurrent.modules import Arrays, RecurrentModule, running
from .recurrent.passes import RecurrentPass
from .shifts import GroupStarts, Shifts


class Pass:
    """What the layers of a model cache share while the model runs."""

    shifts: tuple[int, ...] | None = None
    """What each row's offset lacks to be its position, unless that is 0 for all."""
    spans: Sequence[tuple[int, int]] | None = None
    """With images: the ranges of its tokens that the cache's masks let see all of themselves."""
    narrows = False
    """Whether the layers that share keys may have fewer queries than the pass has tokens."""
    _unshifted = False

    def __init__(self, cache: ModelCache, routed: bool, n_tokens: int) -> None:
        """With `routed`, the model's attention comes to attention.py."""
        cache.scratch = {}
        cache.require_whole("take more tokens")
        cache.owned()
        self.cache, self.routed, self.n_tokens = cache, routed, n_tokens
        self.retentions, self.habits = cache.shape.retentions, cache.habits
        self.offsets: Any = tuple(cache.offsets)
        self.positions = self._shifted() if any(cache.shifts) else self.offsets
        if any(cache.group_starts):
            cache.group_starts = tuple(map(GroupStarts.before, cache.group_starts, self.offsets))
        self.offset = cache.as_offset(self.positions)
        """As RoPE takes it."""
        self.step: Any = None
        """Prepared by the first layer, which alone knows how many tokens the model really has."""
        self.updates: dict[int, Any] = {}
        """The layers that have been given their tokens."""
        self.recent = cache.shape.recent
        self.special = self.habits.shared_layers
        """Those for which update_and_fetch() has more to decide."""
        self.drops_logits = False
        self.wary = n_tokens > 1 or not cache.decoding
        """Whether to look out for a layer that a program has compiled by itself."""
        self.arrays: Arrays | None = None
        """The recurrent state that the model reads and writes, if the pass follows it."""
        self.masks_wider_than_a_ring = False
        # Submitting puts new recurrent state beside the old, a copy that rollback=0 rules out.
        early = cache.shape.rollback or not cache.slots.of_layer
        self.quarters = cache.shape.quarters if early else frozenset()

    def _shifted(self) -> tuple[int, ...]:
        cache = self.cache  # What a trim has cut off must go before the rows grow past it.
        cache.shifts = tuple(map(Shifts.until, cache.shifts, self.offsets))
        shifts = tuple(map(Shifts.at, cache.shifts, self.offsets))
        self.shifts = shifts if any(shifts) else None
        return tuple(map(add, self.offsets, shifts))

    def unshift(self) -> None:
        """For a call that brings its own positions. The layers' `offset` then counts tokens."""
        self.shifts, self.positions, self._unshifted = None, self.offsets, True
        self.offset = self.cache.as_offset(self.offsets)

    def take_images(self, routed: bool, spans: Sequence[tuple[int, int]] = ()) -> None:
        """Before the model runs. Without `routed` it gets arrays for its masks and keys."""
        self.routed, self.spans = self.routed and routed and not spans, spans

    @cached_property
    def offset_after(self) -> int | mx.array:
        return self.cache.as_offset(tuple(map(add, self.positions, self.step.lengths)))

    @cached_property
    def group_positions(self) -> mx.array | None:
        """`[3, rows, 1]`: where each row's unfinished group begins, if an image may be near."""
        cache, group = self.cache, self.cache.shape.index_group
        if group == 1 or not (self._unshifted or any(cache.shifts) or any(cache.group_starts)):
            return None
        found, as_text = [], []
        rows = zip(self.offsets, cache.shifts, cache.group_starts, strict=True)
        for offset, shifts, starts in rows:
            first = offset - offset % group
            found.append(starts.at(first) or (first + shifts.at(first),) * 3)
            as_text.append((first + shifts.at(offset),) * 3)
        return None if found == as_text and not self._unshifted else mx.array(found).T[..., None]

    def prepare(self, n_tokens: int) -> Step:
        self.step = self.cache.kv.prepare(self.cache.real_lengths(n_tokens) or n_tokens, n_tokens)
        return self.step

    def drop_logits(self) -> None:
        """Nothing is likely to want the result, once every layer has its keys."""
        view, size = self.cache.shape.views[-1], self.cache.shape.dtype.size
        seen = sum(min(held, view.window or held) + self.n_tokens for held in self.offsets)
        if seen * view.n_kv_heads * (view.head_dim + view.value_dim) * size <= piece_bytes():
            self.drops_logits, self.special = True, self.special | {len(self.retentions) - 1}

    def goes_unused(self, layer: int, n_tokens: int) -> bool:
        """Whether to leave this layer to the model's own attention.

        That is lazy, and so never runs, where Step.attend() starts at once. But a few tokens
        attend in less time than it takes to gather, unless later layers would have to run too.
        """
        last = self.drops_logits and layer == len(self.retentions) - 1
        return last and (n_tokens > LEAST_SLACK or layer in self.habits.shared_layers)

    def recurrent_part(
        self, modules: Sequence[RecurrentModule], kind: type[RecurrentPass] = RecurrentPass
    ) -> RecurrentPass:
        cache, offsets, n_tokens = self.cache, self.offsets, self.n_tokens
        lengths = cache.real_lengths(n_tokens)
        cuts = [
            _cuts(cache, row, offsets[row], n)
            for row, n in enumerate(lengths or [n_tokens] * len(offsets))
        ]
        made = kind(modules, cache.state, offsets, n_tokens, lengths, cuts, cache.shape.rollback)
        made.wary = self.wary
        return made

    def run(self, forward: Callable[[], Any], recurrent: RecurrentPass | None = None) -> Any:
        cache = self.cache
        try:
            cache.current, cache.decoding, running.current = self, False, recurrent
            self.arrays = recurrent.arrays if recurrent else None
            result = cache.kv.run_step(self._whole, forward, recurrent)
            cache.current = running.current = None
        except BaseException:
            cache.current = running.current = None
            self._drop_if_refused()
            raise
        finally:
            self.updates = {}  # They refer to this pass.
        if recurrent:
            cache.settle(recurrent.result(cache.kv.offsets))
            self._store_checkpoints(recurrent)
        cache.decoding = self.step is not None and self.step.n_tokens == 1
        return result

    def _whole(self, forward: Callable[[], Any], recurrent: RecurrentPass | None) -> Any:
        result = forward()
        if recurrent and self.cache.slots.stand_in:
            view, n_tokens = self.cache.shape.views[0], recurrent.n_tokens
            shape = len(self.offsets), view.n_kv_heads, n_tokens, view.head_dim
            zeros = mx.zeros(shape, mx.float16)
            (self.step or self.prepare(n_tokens)).append(0, zeros, zeros)
        if self.step is not None:
            self.step.commit()
        return result

    def _drop_if_refused(self) -> None:
        """A pass that failed before any layer stored a key leaves the cache as it was."""
        if self.step and all(view.offsets == self.offsets for view in self.cache.shape.views):
            with suppress(RollbackError):
                self.step.drop()

    def _store_checkpoints(self, recurrent: RecurrentPass) -> None:
        kv = self.cache.kv
        for row, cuts in enumerate(recurrent.cuts if recurrent.followed else ()):
            for n in cuts:
                arrays = checkpoint_of(recurrent.state_at(row, n))
                kv.pool.checkpoint(kv, arrays, self.offsets[row] + n, row)


def checkpoint_of(arrays: Arrays) -> list[mx.array]:
    return [x for x in arrays if x is not None]


def _cuts(cache: ModelCache, row: int, offset: int, n_tokens: int) -> list[int]:
    """After how many of its next tokens a row's state is worth a checkpoint."""
    in_a_reply = offset >= cache.prompts[row].end
    if not cache.pooled or (in_a_reply and offset // STRIDE == (offset + n_tokens) // STRIDE):
        return []
    if grid := cache.grid:
        end, wanted = offset + n_tokens, cache.kv.pool.checkpoint_offsets
        serves = (
            end % grid == 0 and max(wanted(cache.kv, n_tokens + grid - 1, row), default=0) >= end
        )
        return [n_tokens] * serves
    return [at - offset for at in cache.kv.pool.checkpoint_offsets(cache.kv, n_tokens, row)]
