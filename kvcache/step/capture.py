"""Trace a step's function once with mx.compile, and replay it at every later position.

A pass is a function from (arguments, positions, plans, page tables, buffers, tickets) to (results,
tickets). All that changes from step to step is in those arrays. What does not fit there, such as a
grid, takes few values, and each has a trace of its own.
"""

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import mlx.core as mx
from mlx.utils import tree_flatten

from .. import targets
from ..errors import StepError
from ..spec.arguments import index
from ..storage.store import Store
from ..targets.base import Allocation, Fused, Reader, Region
from .readers import Request
from .signature import Signature, Signatures, cast_back
from .step import Step

MOST_TRACES = 128
_serials = itertools.count()
_Launches = dict[Hashable, Fused | Reader]


class _Uncapturable(Exception):
    pass


class _Placement:
    """Which allocation each of a store's layers lies in. Equal keys can share traces."""

    def __init__(self, store: Store) -> None:
        numbers: dict[int, int] = {}
        self.of_layer = [numbers.setdefault(id(r.allocation), len(numbers)) for r in store.regions]
        self.firsts = [*map(self.of_layer.index, range(len(numbers)))]
        members = [region.member for region in store.regions]
        self.key = repr((id(store.target), store.layout.options(), self.of_layer, members))


_placements: "WeakKeyDictionary[Store, _Placement]" = WeakKeyDictionary()


class _Traced(Step):
    """What the function gets in place of the step. Without `fused` it only notes the calls."""

    def __init__(self, step: Step, positions: mx.array) -> None:
        self._step, self.n_tokens, self.positions = step, step.n_tokens, positions
        self._layout, self._kind_of, self._n_rows = step._layout, step._kind_of, step._n_rows
        self._signatures = Signatures(step._layout, len(step.offsets))
        self.calls: dict[Hashable, tuple[int, Signature | Request]] = {}
        """Each different one, with the first layer that makes it."""
        self.written: set[int] = set()
        self.fused: dict[Hashable, Any] | None = None
        self._regions, self._gathered = step._regions, {}

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise StepError(
            "A captured function may use its step's calls to layers, n_tokens and positions. "
            f"Anything else, such as `{name}`, would be frozen in the trace. Do that outside."
        )

    def attend(
        self,
        layer: int,
        queries: Any,
        keys: Any = None,
        values: Any = None,
        *,
        scale: Any = None,
        softcap: Any = None,
        sinks: Any = None,
        latent: bool = False,
    ) -> Any:
        layer, arrays = index("layer", layer, len(self._kind_of)), (queries, keys, values, sinks)
        return self._launch(layer, arrays, scale, softcap, latent)

    def _launch(self, layer: int, arrays: Sequence[Any], *scoring: Any) -> Any:
        signature, queries = self._signatures.of(layer, arrays, *scoring), arrays[0]
        if signature.has_keys == (layer in self.written):
            state = "already has" if signature.has_keys else "lacks"
            name = self._layout.name_of(layer)
            raise StepError(f"{name} {state} this step's tokens. Give it them once, first.")
        self.written |= {layer, self._layout.recent_of.get(layer, layer)}
        key = signature.kind, signature.looks
        self.calls.setdefault(key, (layer, signature))
        if self.fused is not None:
            out = self.fused[key].attend(self._region(layer), *signature.cast(*arrays))
        elif queries is not None:
            out = mx.zeros((*queries.shape[:3], signature.out_dim), queries.dtype)
        return None if queries is None else cast_back(out, queries)

    def _held(self, call: Callable[..., Any], *args: Any) -> Any:
        return call(self, *args)

    def _put(self, layer: int, keys: mx.array, values: mx.array) -> None:
        self._launch(layer, (None, keys, values, None), None, None, False)

    def _reader(self, layer: int, request: Request) -> Reader:
        key = self._layout.kind_of[layer], request
        self.calls.setdefault(key, (layer, request))
        if self.fused is not None:
            return self.fused[key]
        blank = request.blank(self._layout.layers[layer], self._n_rows)
        return Reader(lambda *_: blank, (), None)

    def _pace(self, out: mx.array) -> None:
        """Nothing is evaluated in a trace."""

    def extend(self, layer: int, keys: mx.array, values: mx.array) -> NoReturn:
        raise _Uncapturable("it asks for a layer's keys, whose number changes at every step")


class _Script:
    """The calls that the function makes on one shape of step, and its traces."""

    def __init__(self, function: Callable[..., Any], step: Step, args: Sequence[Any]) -> None:
        self.n_traces, self.reason, self._variants = 0, "", dict[Hashable, int]()
        # MLX knows a function by its address, and forgets a dead one only in the thread where it
        # died. A constant argument tells this one from any that had the address before.
        self._serial = next(_serials)
        dry_run = _Traced(step, mx.array(step.offsets))
        try:
            function(dry_run, *args)
        except _Uncapturable as reason:
            self.reason = str(reason)
        self._calls, self._written = dry_run.calls, dry_run.written
        self._now: list[Any] = []
        """The function, the step and its launches, for as long as a replay lasts."""
        self._compiled = step._store.target.compile(_tracer(self._now))

    def launches(self, step: Step) -> _Launches | None:
        """None unless every call of this step is fused."""
        found: _Launches = {}
        for key, (layer, call) in self._calls.items():
            fused: Fused | Reader | None
            if isinstance(call, Signature):
                before = step._seq_lens.layers[layer]
                if not call.has_keys:
                    before = before.advanced(step.lengths)
                fused = step._planned(layer, call, before).traceable()
            else:
                fused = step._reader(layer, call)
            if fused is None or fused.sizes is None:
                return None
            found[key] = fused
        return found

    def replay(self, function: Callable[..., Any], step: Step, fused: _Launches, args: Any) -> Any:
        seq_lens, regions = step._seq_lens, step._regions
        allocations = [regions[layer].allocation for layer in _placements[step._store].firsts]
        sizes = tuple([each.sizes for each in fused.values()])
        constants = self._serial, self._variants.setdefault(sizes, len(self._variants))
        plans = [each.arrays for each in fused.values()]
        storage = [a.buffer for a in allocations], [a.ticket for a in allocations]
        try:
            self._now[:] = function, step, fused, 0
            (result,), tickets = self._compiled(constants, step.positions, plans, *storage, args)
            self.n_traces += self._now[-1]
        finally:
            self._now.clear()
        after = {old: old.advanced(step.lengths) for old in seq_lens.distinct()}
        layers = [
            after[old] if i in self._written else old for i, old in enumerate(seq_lens.layers)
        ]
        seq_lens.interrupted, seq_lens.layers, seq_lens.ahead = 0, layers, set(self._written)
        # This loop runs in C, so that Ctrl-C cannot come between the tickets.
        deque(map(setattr, allocations, itertools.repeat("ticket"), tickets), maxlen=0)
        seq_lens.interrupted = None
        return result


def _tracer(now: list[Any]) -> Callable[..., Any]:
    """MLX keeps this function, which must therefore keep no cache and no model."""

    def trace(_: Any, positions: Any, plans: Any, buffers: Any, tickets: Any, args: Any) -> Any:
        function, step, fused, _ = now
        allocations = [*map(Allocation.traced, buffers, tickets)]
        traced, now[-1] = _Traced(step, positions), 1
        traced.fused = {k: f.reading(own) for (k, f), own in zip(fused.items(), plans, strict=True)}
        traced._regions = [
            Region(allocations[number], region.member, region.on_device)
            for number, region in zip(_placements[step._store].of_layer, step._regions, strict=True)
        ]
        return [function(traced, *args)], [allocation.ticket for allocation in allocations]

    return trace


class Captured:
    """What capture() returns. One thread at a time may call it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._scripts: OrderedDict[Hashable, _Script] = OrderedDict()
        self.reason = ""
        """Why the latest call ran plainly, or "" if it was captured."""

    @property
    def n_traces(self) -> int:
        return sum(script.n_traces for script in self._scripts.values())

    def __call__(self, step: Step, /, *args: Any) -> Any:
        if type(step) is not Step:
            raise TypeError(f"The first argument must be a step from prepare(), not {step!r:.60}.")
        found = step.run(self._replayed, step, args)
        return step.run(self._function, step, *args) if found is None else found[0]

    def try_replay(self, step: Step, /, *args: Any) -> Any:
        """As a call, but None where that would run plainly."""
        found = step.run(self._replayed, step, args)
        return found and found[0]

    def _replayed(self, step: Step, args: Sequence[Any]) -> list[Any] | None:
        store = step._store
        step._require_open()
        self.reason = targets.why_no_capture(store.target)
        if step._seq_lens.ahead or not any(step.lengths):
            self.reason = "the step is empty, or some layers have had it"
        if self.reason:
            return None
        store.even_out()
        if store not in _placements:
            _placements[store] = _Placement(store)
        key = _placements[store].key, len(step.offsets), step.n_tokens, _looks(args)
        if (script := self._scripts.pop(key, None)) is None:
            script = _Script(self._function, step, args)
        self._scripts[key] = script
        if script.reason or (fused := script.launches(step)) is None:
            self.reason = script.reason or "some layer gathers its keys for a step of this length"
            return None
        n_before, result = script.n_traces, script.replay(self._function, step, fused, args)
        while script.n_traces > n_before and max(self.n_traces, len(self._scripts)) > MOST_TRACES:
            self._scripts.popitem(last=False)
        return [result]


def _looks(args: Any) -> Hashable:
    leaves: Any = tree_flatten(args, is_leaf=lambda x: isinstance(x, mx.array))
    return tuple([(k, x.shape, x.dtype) if isinstance(x, mx.array) else (k, x) for k, x in leaves])


def capture(function: Callable[..., Any]) -> Captured:
    """mx.compile for a `function(step, *args)` that makes a step's calls.

        >>> from kvcache import KVCache
        >>> forward = capture(lambda step, x: step.attend(0, x, x, x))
        >>> step = KVCache(n_layers=1, n_kv_heads=1, head_dim=64).prepare(1)
        >>> forward(step, mx.ones((1, 1, 1, 64))).shape
        (1, 1, 1, 64)
        >>> step.commit()

    Its arguments and results are trees of arrays and plain values, and it takes positions from
    `step.positions`. A trace ignores later changes to anything else that the function reads. Steps
    that no trace can serve run plainly, and `reason` says why.
    """
    return Captured(function)
