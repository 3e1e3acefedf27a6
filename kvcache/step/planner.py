"""A cache's steps: those that prepare() makes, and those that bare calls to a layer imply."""

from collections.abc import Callable
from operator import add, sub
from typing import Any, TypeVar

import mlx.core as mx

from ..errors import CacheOverflowError, StepError
from ..spec.arguments import index, integer
from ..spec.device import refuse_transforms
from ..spec.lengths import PREPARING, SequenceLengths
from ..storage.store import Store
from .signature import MAX_CALL_TOKENS, Signatures, check_array, checked_lengths
from .step import Step

T = TypeVar("T")


class Planner:
    def __init__(self, store: Store, seq_lens: SequenceLengths, capacity: int) -> None:
        self._store, self._seq_lens, self.capacity = store, seq_lens, capacity
        self._signatures = Signatures(store.layout, len(seq_lens.offsets))
        self._implied: Step | None = None
        self._padded = self._has_room = False
        """Whether that step may write. One that was made for reading may not."""

    def forget(self) -> None:
        """After a change to what the implied step was planned for."""
        self._implied = None

    def prepare(self, lengths: Any, padded_to: Any) -> Step:
        seq_lens = self._seq_lens
        seq_lens.require_whole("take more tokens")
        most = MAX_CALL_TOKENS
        if padded_to is not None:
            most = integer("padded_to", padded_to, 0, most)
        counts = checked_lengths(lengths, len(seq_lens.offsets), most)
        self._implied = None
        self._store.hold(self._allocate, (seq_lens.offsets, counts), {})
        seq_lens.prepared, seq_lens.interrupted = object(), None
        return self._step(seq_lens.offsets, counts, max(counts) if padded_to is None else most)

    def _step(self, starts: tuple[int, ...], counts: tuple[int, ...], n_tokens: int) -> Step:
        return Step(self._store, self._seq_lens, self._signatures, starts, counts, n_tokens)

    def _allocate(self, starts: tuple[int, ...], counts: tuple[int, ...]) -> None:
        """Leaves the cache marked as interrupted, unless it refuses."""
        layer, stops = self._store.layout.first_global, [*map(add, starts, counts)]
        if layer is not None and max(stops) > self.capacity:
            row = stops.index(max(stops))
            where = f"Row {row} of layer" if len(counts) > 1 else "Layer"
            raise CacheOverflowError(
                f"{where} {layer} holds {starts[row]:,} of "
                f"{self.capacity:,} tokens and cannot take {counts[row]:,} more. "
                "Raise `capacity`, call trim(), or give the layer a `window`."
            )
        self._seq_lens.interrupted = PREPARING
        try:
            self._store.allocate(starts, counts, self.capacity)
        except CacheOverflowError:
            self._seq_lens.interrupted = None
            raise

    def run(self, forward: Callable[..., T], args: Any, kwargs: Any) -> T:
        try:
            return self._store.hold(self._whole, (forward, args, kwargs), {})
        except BaseException:
            self._implied = None  # A plan that was not launched may be lazy.
            raise

    def _whole(self, forward: Callable[..., T], args: Any, kwargs: Any) -> T:
        result = forward(*args, **kwargs)
        self._seq_lens.require_whole("go on")
        return result

    def call(
        self,
        method: Callable[..., T],
        layer: int,
        arrays: Any,
        lengths: Any,
        how: dict[str, Any],
        stores: tuple[int, Any] | None = None,
    ) -> T:
        """Make one of Step's calls in the step that it implies, which ends with its last layer.

        Layers may take their tokens in calls of different lengths, so that several such steps
        overlap. Offsets move on as far as all layers have come. A call whose `arrays` are not
        those of attend() or append() says in which layer it `stores` which keys and values.
        """
        store, seq_lens = self._store, self._seq_lens
        if bare := not store.running:
            refuse_transforms()
        with store.guard:
            prepared = seq_lens.prepared
            try:
                store.running = True
                if stores is not None:
                    step = self._step_for(*stores, lengths, {})
                else:
                    if type(layer) is not int or not 0 <= layer < store.layout.n_layers:
                        layer = index("layer", layer, store.layout.n_layers)
                    step = self._step_for(layer, arrays, lengths, how)
                result = method(step, layer, *arrays, **how)
                store.running, seq_lens.prepared = not bare, None
                if len(seq_lens.ahead) == len(seq_lens.layers):
                    self._catch_up()
                if (bare and store.shared) or (not seq_lens.ahead and (bare or step._unsubmitted)):
                    # With the output, the device gets the whole step and can overlap its parts.
                    store.submit([result] if isinstance(result, mx.array) else ())
            except BaseException as error:
                store.running, self._implied = not bare, None
                store.abandon()
                refused = isinstance(error, Exception) and seq_lens.interrupted is None
                if refused and seq_lens.prepared is not prepared:  # It only had room made.
                    seq_lens.prepared = None
                    if not seq_lens.ahead:
                        store.settle(seq_lens, seq_lens.offsets, submit=False)
                raise
        return result

    def _catch_up(self) -> None:
        seq_lens = self._seq_lens
        seq_lens.interrupted = PREPARING
        if seq_lens.catch_up():
            self._implied = None
            self._store.deallocate(seq_lens)
        seq_lens.interrupted = None

    def _step_for(self, layer: Any, arrays: Any, lengths: Any, how: dict[str, Any]) -> Step:
        seq_lens = self._seq_lens
        if seq_lens.interrupted is not None or seq_lens.prepared is not None:
            seq_lens.require_whole("go on")
        queries, keys, values = arrays if how else (None, *arrays)
        # The usual case: the next layer of a step. That step checks the arrays.
        step, held = self._implied, seq_lens.layers[layer].held
        usual = (
            step
            and self._has_room
            and not self._padded
            and lengths is None
            and held == step.offsets
        )
        if step and usual and layer not in seq_lens.ahead and _n_tokens(keys) == step.n_tokens:
            return step
        if how and queries is None:
            check_array("queries", queries, (), layer)
        if how and keys is not None and layer in seq_lens.ahead:
            first = min({*range(len(seq_lens.layers))} - seq_lens.ahead)
            behind = self._store.layout.name_of(first).lower()
            raise StepError(
                f"Layer {layer} already has this step's tokens, but {behind} does not. "
                "Give every layer its tokens once per step, or drop the step with trim(0)."
            )
        given = queries, keys, values, how.get("sinks")
        scoring = how.get("scale"), how.get("softcap"), how.get("latent", False)
        n_tokens = self._signatures.of(layer, given, *scoring).n_tokens
        counts = checked_lengths(n_tokens if lengths is None else lengths, len(held), n_tokens)
        starts = held if keys is not None else _starts_of_stored(layer, held, counts)
        same = step and (step.offsets, step.lengths, step.n_tokens) == (starts, counts, n_tokens)
        if step and same and (keys is None or self._has_room):
            return step
        self._implied, self._has_room, self._padded = None, keys is not None, lengths is not None
        step = self._step(starts, counts, n_tokens)
        if keys is not None and any(counts):
            self._allocate(starts, counts)
            seq_lens.prepared, seq_lens.interrupted = object(), None  # Until a layer has it.
        self._implied = step
        return step


def _n_tokens(keys: Any) -> int | None:
    return keys.shape[2] if isinstance(keys, mx.array) and keys.ndim == 4 else None


def _starts_of_stored(
    layer: int, held: tuple[int, ...], counts: tuple[int, ...]
) -> tuple[int, ...]:
    starts = tuple(map(sub, held, counts))
    if min(starts) < 0:
        row = starts.index(min(starts))
        raise ValueError(
            f"Row {row} has {counts[row]:,} queries but layer {layer} holds only "
            f"{held[row]:,} tokens. Pass the keys and values too, or append them first."
        )
    return starts
