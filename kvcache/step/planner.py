"""From a cache's calls to steps: what may be refused, what may be reused, and when work starts."""

from contextlib import suppress
from typing import Any

import mlx.core as mx

from ..errors import CacheOverflowError, StepError
from ..spec.arguments import finite, index, plain
from ..spec.device import refuse_transforms
from ..spec.lengths import SequenceLengths
from ..storage.store import Store
from .call import Call
from .step import Step


class Planner:
    """Every layer's call lies between begin() and finish(), so both are kept short."""

    __slots__ = ("_calls", "_kind_of", "_seq_lens", "_steps", "capacity", "deferring")

    def __init__(self, store: Store, seq_lens: SequenceLengths, capacity: int) -> None:
        self._kind_of, self._seq_lens, self.capacity = store.layout.kind_of, seq_lens, capacity
        self._calls: dict[int, Call] = {}
        self._steps: dict[int, Step] = {}
        self.deferring = False
        """Whether KVCache.run_step() is running, and will submit what is left at its end."""

    def forget(self) -> None:
        """Drop the planned steps, after a change to what they were planned for."""
        self._steps.clear()

    def begin(
        self,
        store: Store,
        layer: int,
        queries: Any,
        keys: Any,
        values: Any,
        lengths: Any,
        scale: Any = None,
        softcap: Any = None,
        latent: bool = False,
    ) -> Step:
        """The step for this call, with its write on record. Nothing refuses the call after this."""
        seq_lens = self._seq_lens
        if type(layer) is not int or not 0 <= layer < len(self._kind_of):
            layer = index("layer", layer, len(self._kind_of))
        if seq_lens.interrupted is not None:
            seq_lens.require_whole("go on")
        if not self.deferring:
            refuse_transforms()
        if queries is not None and keys is not None and layer in seq_lens.ahead:
            behind = next(i for i in range(len(seq_lens.layers) + 1) if i not in seq_lens.ahead)
            raise StepError(
                f"Layer {layer} already has this step's tokens, but layer {behind} does not. "
                "Give every layer its tokens once per step, or drop the step with trim(0)."
            )
        # Arrays can be changed in place, and would still equal the signature that holds them.
        if scale is not None and type(scale) is not float:
            scale = finite("scale", scale)
        if softcap is not None and type(softcap) is not float:
            softcap = finite("softcap", softcap)
        kind = self._kind_of[layer]
        call, step = self._calls.get(kind), self._steps.get(kind)
        try:
            signature: Any = (
                None if queries is None else (queries.shape, queries.dtype),
                (scale, softcap, bool(latent)),
                None if keys is None else (keys.shape, keys.dtype, values.shape, values.dtype),
                values is None,
                None if lengths is None else plain(lengths),
            )
            if call is not None and signature != call.signature:
                call = None
        except (AttributeError, TypeError):  # Not arrays: Call says what is wrong.
            signature = call = None
        if call is None:
            spec, n_rows = store.layout.layers[layer], len(seq_lens.offsets)
            call = Call(spec, n_rows, layer, queries, keys, values, lengths, scale, softcap, latent)
            call.signature, self._calls[kind], step = signature, call, None
        if step is None or step.before is not seq_lens.layers[layer] or step.moves != store.moves:
            step = self._plan(store, layer, call)
        if step.writes:
            # Before the launch, so that Ctrl-C cannot hide what it overwrote.
            seq_lens.interrupted, seq_lens.layers[layer] = layer, step.after
        return step

    def abandon(self, store: Store) -> None:
        """After a call has failed: leave no launch pending that only this thread could start."""
        self.forget()  # A plan that was not launched may be lazy too.
        with suppress(ValueError):  # Under a transform, where nothing was launched.
            store.submit()

    def _plan(self, store: Store, layer: int, call: Call) -> Step:
        kind = self._kind_of[layer]
        self._steps.pop(kind, None)
        step = Step(store, kind, self._seq_lens.layers[layer], call)
        if not call.has_keys:
            step.check_history(layer)
        elif step.writes:
            step.check_capacity(self.capacity)
            self._seq_lens.interrupted = layer
            try:
                store.allocate(step.starts, step.counts, self.capacity)
            except CacheOverflowError:
                self._seq_lens.interrupted = None
                raise
            if not self._seq_lens.ahead:
                self._steps.clear()
        self._steps[kind] = step
        return step

    def finish(self, layer: int, step: Step, out: mx.array | None = None) -> None:
        seq_lens = self._seq_lens
        if step.writes:
            if step.after.held != seq_lens.offsets:
                seq_lens.ahead.add(layer)
            if len(seq_lens.ahead) == len(seq_lens.layers) and seq_lens.catch_up():
                self._steps.clear()
                step.store.deallocate(seq_lens)
            seq_lens.interrupted = None
        if out is not None and step.is_heavy and seq_lens.ahead:
            step.store.target.pace(step.running, out)
        if self.deferring:
            if not seq_lens.ahead and step.may_trail:
                step.store.submit()
        elif not seq_lens.ahead or step.store.shared:
            # With the output, the device gets the whole step at once and can overlap its parts.
            step.store.submit(() if out is None else [out])
