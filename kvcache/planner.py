"""From a cache's calls to steps: what may be refused, what may be reused, and when work starts."""

from typing import Any

import mlx.core as mx

from .arguments import index, plain
from .call import Call
from .device import refuse_transforms
from .errors import StepError
from .positions import Ledger
from .step import Step
from .store import Store


class Planner:
    """Every layer's call lies between begin() and finish(), so both are kept short."""

    __slots__ = ("_calls", "_kind_of", "_ledger", "_steps", "capacity", "hands_over", "may_run_on")

    def __init__(self, store: Store, ledger: Ledger, capacity: int) -> None:
        self._kind_of, self._ledger, self.capacity = store.layout.kind_of, ledger, capacity
        self._calls: dict[int, Call] = {}
        self._steps: dict[int, Step] = {}
        self.hands_over = True
        """Whether each whole step is submitted here, rather than by the caller."""
        self.may_run_on = False
        """Whether the last whole step was a short prompt that was submitted here and gathered
        nothing. Waiting for it would free little memory, and only leave the host idle.
        """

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
    ) -> Step:
        """The step for this call, with its write on record. Nothing refuses the call after this."""
        ledger = self._ledger
        if type(layer) is not int or not 0 <= layer < len(self._kind_of):
            layer = index("layer", layer, len(self._kind_of))
        if ledger.interrupted is not None:
            ledger.require_whole("go on")
        if not ledger.ahead:
            if keys is not None or self.hands_over:
                refuse_transforms()
        elif queries is not None and keys is not None and layer in ledger.ahead:
            behind = next(i for i in range(len(ledger.layers) + 1) if i not in ledger.ahead)
            raise StepError(
                f"Layer {layer} already has this step's tokens, but layer {behind} does not. "
                "Give every layer its tokens once per step, or drop the step with trim(0)."
            )
        kind = self._kind_of[layer]
        call, step = self._calls.get(kind), self._steps.get(kind)
        try:
            signature: Any = (
                None if queries is None else (queries.shape, queries.dtype, scale, softcap),
                None if keys is None else (keys.shape, keys.dtype, values.shape, values.dtype),
                values is None,
                None if lengths is None else plain(lengths),
            )
            if call is not None and signature != call.signature:
                call = None
        except (AttributeError, TypeError):  # Not arrays: Call says what is wrong.
            signature = call = None
        if call is None:
            spec, n_rows = store.layout.layers[layer], len(ledger.offsets)
            call = Call(spec, n_rows, layer, queries, keys, values, lengths, scale, softcap)
            call.signature, self._calls[kind], step = signature, call, None
        if step is None or step.before is not ledger.layers[layer]:
            step = self._plan(store, layer, call)
        if step.writes:
            # Before the launch, so that Ctrl-C cannot hide what it overwrote.
            ledger.interrupted, ledger.layers[layer] = layer, step.after
        return step

    def _plan(self, store: Store, layer: int, call: Call) -> Step:
        kind = self._kind_of[layer]
        self._steps.pop(kind, None)
        step = Step(store, kind, self._ledger.layers[layer], call)
        if not call.has_keys:
            step.check_history(layer)
        elif step.writes:
            step.check_capacity(self.capacity)
            store.secure(step.starts, step.counts, self.capacity)
            if not self._ledger.ahead:
                self._steps.clear()
        self._steps[kind] = step
        return step

    def finish(self, layer: int, step: Step, out: mx.array | None = None) -> None:
        ledger = self._ledger
        if step.writes:
            if step.after.held != ledger.offsets:
                ledger.ahead.add(layer)
            completed = len(ledger.ahead) == len(ledger.layers) and ledger.catch_up()
            ledger.interrupted = None
            if completed:
                self.may_run_on = step.is_long and all(
                    other.is_long and other.fused and not other.is_heavy
                    for other in self._steps.values()
                )
                self._steps.clear()
                step.store.settle(ledger)
        if not ledger.ahead and (self.hands_over or step.may_trail):
            # With the output, the device gets the whole step at once and can overlap its parts.
            step.store.hand_over([out] if out is not None and self.hands_over else ())
        elif out is not None and step.is_heavy:
            step.store.target.pace(step.running, out)
