"""The objects that a model gets in place of its own caches, one for each layer."""

from collections.abc import Sequence
from typing import Any, NoReturn

import mlx.core as mx

from ..errors import KVCacheError
from ..spec.device import refuse_transforms
from ..spec.retention import LEAST_SLACK
from .cache import ModelCache
from .masks import CausalMask, dense
from .weights import is_reusable


class Update:
    """One layer's new tokens, on their way to attention. It stands in for the keys.

    A stand-in is no array: a model that does anything else with one fails loudly, which is how the
    probe learns that it cannot be routed. It has no __init__, which would cost every layer a call.
    """

    run: Any
    layer: int
    dtype: mx.Dtype
    new: tuple[mx.array, mx.array] | None
    """The keys and values, until they are stored."""
    arrays: tuple[mx.array, mx.array] | None = None
    uses = 0

    def fetch(self) -> tuple[mx.array, mx.array]:
        """Store the tokens, and give the keys and values that stock attention would take."""
        if self.arrays is None:
            if self.new is None:
                raise KVCacheError(
                    f"The model attends to layer {self.layer}'s keys again with a mask of its own, "
                    "which it did not do when it was attached. Use kvcache.lm.detach()."
                )
            run, new, self.new = self.run, self.new, None
            blocks = run.step.extend(self.layer, *new)
            self.arrays = dense(blocks, run.retentions[self.layer], run.offsets, *new)
        return self.arrays


class Values:
    """Stands in for the values."""

    update: Update

    @property
    def dtype(self) -> mx.Dtype:
        return self.update.dtype


def stand_ins(update: Update) -> tuple[Update, Values]:
    values = Values()
    values.update = update
    return update, values


def fetched(x: Any) -> Any:
    """The array that a stand-in stands for. Anything else is returned as it is."""
    if type(x) is Update:
        return x.fetch()[0]
    return x.update.fetch()[1] if type(x) is Values else x


def _refuse_own_index() -> NoReturn:
    raise KVCacheError(
        "This cache holds a sparse layer's index in a form that the model's own code cannot read. "
        "Call kvcache.lm.attach(model) again to go on with it, or make a new cache."
    )


class LayerCache:
    """One of a model cache's layers, by its number there."""

    def __init__(self, model_cache: ModelCache, index: int) -> None:
        self.model_cache, self.index = model_cache, index

    def held(self) -> Sequence[int]:
        """Each row's tokens, between passes."""
        cache = self.model_cache
        attends = isinstance(self, AttentionLayer)
        return cache.shape.views[self.index].offsets if attends else cache.offsets


class AttentionLayer(LayerCache):
    @property
    def offset(self) -> int | mx.array:
        cache = self.model_cache
        if (run := cache.current) is None:
            return cache.as_offset(self.held())
        return run.offset_after if self.index in run.updates else run.offset

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        run, index = self.model_cache.current, self.index
        if run is None:
            return self._update_alone(keys, values)
        if run.wary:
            refuse_transforms()
        if run.step is None:
            run.prepare(keys.shape[2])
        update, stand_in = Update(), Values()
        update.run, update.layer, update.new, update.dtype = run, index, (keys, values), keys.dtype
        stand_in.update, run.updates[index] = update, None
        if index in run.special:
            n_tokens, shared = keys.shape[2], index in run.habits.shared_layers
            run.updates[index] = update if shared else None
            # A long call overwrites part of a ring before the next layer could attend to it.
            # With `recent`, the step keeps what it overwrote.
            gathers = shared and not run.recent
            ring = gathers and run.retentions[index].bounded
            overwritten = ring and (n_tokens > LEAST_SLACK or run.drops_logits)
            if run.goes_unused(index, n_tokens) or overwritten or (gathers and run.narrows):
                return update.fetch()
        return (update, stand_in) if run.routed else update.fetch()

    def begin(self, n_tokens: int) -> Any:
        """The step of the pass that is running, for code that gives it this layer's tokens."""
        run = self.model_cache.current
        if run.wary:
            refuse_transforms()
        step, run.updates[self.index] = run.step or run.prepare(n_tokens), None
        return step

    def begin_alone(self, n_rows: int) -> ModelCache:
        """For a call that comes by way of an inner module, or after detach()."""
        refuse_transforms()
        cache = self.model_cache
        if not cache.kv.mid_step:
            cache.scratch = {}
            if n_rows != cache.n_rows == 1 and self.empty() and not cache.batched:
                cache.select([0] * n_rows)
            cache.spoil(unless=is_reusable)
            if cache.slots.of_layer:
                cache.loosened()
        return cache

    def _update_alone(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        if self.model_cache.shape.views[self.index].index_dim:
            _refuse_own_index()
        cache, index = self.begin_alone(keys.shape[0]), self.index
        view = cache.shape.views[index]
        offsets, blocks = view.offsets, view.extend(keys, values, cache.real_lengths(keys.shape[2]))
        seen = dense(blocks, cache.shape.retentions[index], offsets, keys, values)
        if index in cache.habits.shared_layers:
            cache.scratch[f"seen {index}"] = view.offsets, seen
        return seen

    def keys_and_values(self) -> tuple[Any, Any]:
        cache, index = self.model_cache, self.index
        if cache.current is not None and (update := cache.current.updates.get(index)) is not None:
            update.uses += 1
            return update.arrays or stand_ins(update)
        offsets, seen = cache.scratch.get(f"seen {index}", (None, None))
        return seen if offsets is cache.shape.views[index].offsets else cache.kv.read(index)

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> Any:
        cache, index = self.model_cache, self.index
        if (run := cache.current) is None:
            # A model asks for its mask first, so no layer has changed yet.
            if cache.shape.indexed and not (cache.runner and cache.runner.installed):
                _refuse_own_index()
            retention, offsets = cache.shape.retentions[index], cache.shape.views[index].offsets
        else:
            retention, offsets = run.retentions[index], run.offsets
        if window_size and retention.window and window_size > retention.window:
            if run is not None:
                run.masks_wider_than_a_ring = True
            if cache.runner is not None:
                cache.runner.check_window(index, window_size)
        mask = CausalMask(retention, offsets, N, window_size, return_array, cache.habits.mask_rank)
        if run is not None and run.spans is not None:
            # A model that is about to edit its mask may skip that for anything but an array.
            run.routed = run.routed and not return_array
            if run.spans and N > 1:
                return mask.opened(run.spans)
        return mask if run is not None and run.routed else mask.value

    def size(self) -> int:
        view = self.model_cache.shape.views[self.index]
        return min(max(view.offsets), view.window or 2**62)

    def empty(self) -> bool:
        return self.size() == 0


class ChunkedLayer(AttentionLayer):
    """For a model whose tokens see only their own chunk, and which makes that mask by itself.

    It is a ring with a window of one chunk, which always holds what they see.
    """

    @property
    def start_position(self) -> int:
        """That of the first key that the next call gets."""
        (offset,) = self.model_cache.offsets
        return self.model_cache.shape.retentions[self.index].oldest_seen(offset)

    def maybe_trim_front(self) -> None:
        """A ring does that by itself."""


class RecurrentLayer(LayerCache):
    """Comes before the host's ArraysCache, which models may ask for."""

    left_padding: Any = None
    lengths: Any = None

    def __init__(self, model_cache: ModelCache, index: int) -> None:
        self.model_cache, self.index = model_cache, index
        of_layer = model_cache.slots.of_layer
        self.slots = tuple(of_layer[index - model_cache.n_layers + len(of_layer)])

    def __getitem__(self, slot: Any) -> Any:
        try:
            return self.model_cache.current.arrays[self.slots[slot]]
        except (AttributeError, TypeError):  # No pass follows the state, or this is a slice.
            arrays = (
                getattr(self.model_cache.current, "arrays", None) or self.model_cache.state.arrays
            )
            return arrays[self.slots[0] : self.slots[-1] + 1][slot]

    def __setitem__(self, slot: int, value: mx.array | None) -> None:
        try:
            self.model_cache.current.arrays[self.slots[slot]] = value
        except (AttributeError, TypeError):
            self.model_cache.loosened()[self.slots[slot]] = value

    @property
    def cache(self) -> list[Any]:
        slots = _Slots(self[:])
        slots.layer = self
        return slots

    @cache.setter
    def cache(self, arrays: list[Any]) -> None:
        for slot, array in enumerate(arrays):
            self[slot] = array

    @property
    def offset(self) -> int | mx.array:
        cache = self.model_cache
        return cache.as_offset(self.held()) if cache.current is None else cache.current.offset


class _Slots(list[Any]):
    """A recurrent layer's `cache`, whose items a program may assign."""

    layer: RecurrentLayer

    def __setitem__(self, slot: Any, value: Any) -> None:
        super().__setitem__(slot, value)
        if isinstance(slot, int):
            self.layer[slot] = value
        else:
            self.layer.cache = list(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)
