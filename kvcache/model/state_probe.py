"""Find the modules that write a model's recurrent state, and try them on a few tokens.

A deep model in 16 bits turns one rounding into other logits. So calls of different lengths are
compared module by module, on the same arguments, and logits only after calls of the same lengths.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from .cache import ModelCache, StateSlots
from .forward import Pass, checkpoint_of
from .host import Host, leaves
from .overrides.replacement import set_class
from .probe import Forward, Profile
from .recurrent import history
from .recurrent.modules import Arguments, Arrays, RecurrentModule, hook, part_of, replayed, rows_of
from .recurrent.passes import RecurrentPass

_FIRST, _SECOND, _THIRD, _WRONG = [1, 2, 3, 4], [5], [6, 7], [9, 8, 7]
_CUT = 2
_HALF = mx.bfloat16, mx.float16
_STAND_IN_DIM = 16
_STAND_IN_TOKENS = 2**16
"""So many tokens of a stand-in layer take as much as one state. A pool's pages follow from it."""


@dataclass(frozen=True)
class Recurrence:
    modules: tuple[RecurrentModule, ...]
    places: tuple[int, ...]
    """Those of the ArraysCaches among the leaves of the model's list."""
    slots: StateSlots
    pads: bool = False
    """Whether a replay may have padding."""

    def replay(self, given: list[Arguments], before: Arrays, lengths: mx.array | None) -> Arrays:
        return replayed(self.modules, given, before, lengths)

    def take_over(self, caches: list[Any], cache: ModelCache) -> None:
        """Make a list's stock caches views of `cache`, which takes their state if it has none."""
        found = list(leaves(caches))
        layers, own_class = (
            [found[place] for place in self.places],
            self.modules[0].host.state_layer,
        )
        if not cache.slots.of_layer:
            cache.hold_state(self.slots, [x for layer in layers for x in layer.cache])
        for index, layer in enumerate(layers, cache.n_layers - len(layers)):
            view = own_class(cache, index)
            view.lengths = layer.lengths
            layer.__class__, layer.__dict__ = own_class, vars(view)

    def restored(self, checkpoint: Sequence[mx.array]) -> Arrays:
        written = sorted({slot for module in self.modules for slot in module.written})
        by_slot = dict(zip(written, checkpoint, strict=True))
        return [*map(by_slot.get, range(self.slots.of_layer[-1].stop))]


class _Unfit(Exception):
    """Why a model's state is left to it."""


def _watched(
    model: Any, forward: Forward, caches: list[Any], found: Recurrence, host: Host
) -> tuple[tuple[RecurrentModule, ...], mx.array]:
    """The modules that write state, and the logits of the second call on the model's own caches."""
    calls: list[tuple[Any, Sequence[Any], dict[str, Any], tuple[Any, ...]]] = []
    """Those that are running, each with the ones that it is inside."""
    writes: dict[tuple[int, int], tuple[Any, Any, set[int]]] = {}

    class Watched(list[Any]):
        """An ArraysCache's `cache`, where every way of writing state ends."""

        spy: Any

        def __setitem__(self, slot: Any, value: Any) -> None:
            if not calls:
                raise _Unfit("no module writes it")
            spy, call = self.spy, calls[-1]
            own = writes.setdefault((id(call), id(spy)), (call, spy, set()))[2]
            own.add(slot)
            for key, (inner, _, slots) in list(writes.items()):  # Its pieces run those too.
                if key[1] == id(spy) and id(call) in map(id, inner[3]):
                    own.update(slots)
                    del writes[key]
            super().__setitem__(slot, value)

    @functools.cache
    def noting(own_class: Any) -> type:
        @functools.wraps(own_class.__call__)
        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            calls.append((module, args, kwargs, (*calls,)))
            try:
                return own_class.__call__(module, *args, **kwargs)
            finally:
                calls.pop()

        return type(own_class.__name__, (own_class,), {"__call__": call})

    flat = list(leaves(caches))
    slots = {
        id(flat[place]): own for place, own in zip(found.places, found.slots.of_layer, strict=True)
    }
    for place in found.places:
        flat[place].cache = Watched(flat[place].cache)
        flat[place].cache.spy = flat[place]
    parts: list[Any] = [
        (part, type(part)) for part in model.modules() if callable(part) and part is not model
    ]
    seen = []
    try:
        for part, own_class in parts:
            set_class(part, noting(own_class))
        for tokens in (_FIRST, _SECOND):
            logits = forward(mx.array([tokens]), cache=caches)
            seen.append(
                [
                    _module(host, call, spy, slots[id(spy)], own)
                    for call, spy, own in writes.values()
                ]
            )
            writes.clear()
    finally:
        for part, own_class in parts:
            set_class(part, own_class)
    first, second = ([(id(each.module), each.written) for each in modules] for modules in seen)
    if not first or first != second:
        raise _Unfit("prefill and decoding do not write it by the same modules")
    return tuple(seen[0]), logits


def _module(host: Host, call: Any, spy: Any, slots: range, written: set[int]) -> RecurrentModule:
    module, args, kwargs, _ = call
    names = tuple(inspect.signature(module.__call__).parameters)
    masks = tuple(name for name in names if "mask" in name)
    own = tuple(slots[slot] for slot in sorted(written))
    for name, given in dict(zip(names, args, strict=False), **kwargs).items():
        listed = given.caches if isinstance(given, host.cache_list) else ()
        if given is spy or spy in listed:
            among = (listed.index(spy), len(listed)) if listed else None
            return RecurrentModule(host, module, names, name, masks, slots, own, among)
    raise _Unfit(f"{type(module).__name__} writes it without taking it as an argument")


def _arrays(tree: Any) -> list[Any]:
    return [*dict(tree_flatten(tree)).values()]


def gap(got: Any, wanted: Any) -> mx.array:
    """The largest distance between two trees' arrays, each as a share of its size."""
    gaps = [mx.array(0.0)]
    for x, y in zip(_arrays(got), _arrays(wanted), strict=True):
        if y is not None and y.size:
            x, y = x.astype(mx.float32), y.astype(mx.float32)
            error = mx.square(mx.where(x == y, 0, x - y)).sum()
            size = mx.square(mx.where(mx.isfinite(y), y, 0)).sum()
            gaps.append(mx.sqrt(error / mx.maximum(size, 1e-30)))
    return mx.stack(gaps).max()


class _Audit(RecurrentPass):
    """Also runs each module in two pieces, as for a checkpoint, and in one."""

    gaps: list[mx.array]

    def meet(self, called: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        module = self.modules[len(self.given)]
        given, before = module.arguments(args, kwargs), self.before.arrays
        whole, cut = list(before), list(before)
        wanted = module.run(given, before, whole)
        ends = (0, _CUT), (_CUT, self.n_tokens)
        *_, got = (module.run(part_of(given, slice(None), *pair), cut, cut) for pair in ends)
        self.gaps.append(gap([cut[i] for i in module.written], [whole[i] for i in module.written]))
        if module.among is None:
            self.gaps.append(gap(got, [x[:, _CUT:] for x in _arrays(wanted)]))
        return super().meet(called, args, kwargs)


def _try(
    forward: Forward,
    make_stock: Callable[[], list[Any]],
    profile: Profile,
    found: Recurrence,
    wanted: mx.array,
) -> Recurrence:
    cache = profile.trial_cache()

    def feed(cache: ModelCache, tokens: list[int], kind: Any = RecurrentPass) -> mx.array:
        caches = profile.substitute(make_stock(), cache)
        found.take_over(caches, cache)
        run = Pass(cache, False, len(tokens))
        call = functools.partial(forward, mx.array([tokens]), cache=caches)
        return run.run(call, run.recurrent_part(found.modules, kind))

    gaps: list[mx.array] = []
    feed(cache, _FIRST, type("Audit", (_Audit,), {"gaps": gaps}))
    if not cache.state.histories[0]:
        raise _Unfit("its modules do not run in a fixed order")
    fork, first = cache.copy(), cache.state
    feed(cache, _WRONG)
    cache.kv.trim(len(_WRONG))
    cache.settle(first._replace(arrays=found.restored(checkpoint_of(first.arrays))))
    resumed = feed(cache, _SECOND)
    feed(cache, _THIRD)
    (spans,) = cache.state.histories
    fed = tuple(fed for span in spans for fed in span.fed)
    from_start = history.State(cache.state.arrays, ((spans[0]._replace(fed=fed),),))
    replayed = history.rewound(from_start, cache.offsets, found.replay).arrays
    # A short convolution's state holds only the last call's tokens, so an earlier one is tried too.
    early = history.rewound(from_start, (len(_FIRST),), found.replay).arrays
    checks = {
        "its logits differ from those on its own cache": gap(feed(fork, _SECOND), wanted),
        "two halves of a prompt differ from the whole": mx.stack(gaps).max(),
        "it goes on differently from a checkpoint": gap(resumed, wanted),
        "a replay differs from an uninterrupted run": gap(
            [replayed, early], [cache.state.arrays, first.arrays]
        ),
    }
    mx.eval(checks)
    allowed = rounding([wanted, *checkpoint_of(replayed)])
    for problem, distance in checks.items():
        if not float(distance) <= allowed:
            raise _Unfit(problem)
    return replace(found, pads=_ignores_padding(found, fed[0].arguments, first.arrays, allowed))


def _ignores_padding(
    found: Recurrence, given: list[Arguments], before: Arrays, allowed: float
) -> bool:
    """A row of padding alone must keep every bit, since a slow decay could pass for rounding."""
    wanted = found.replay([part_of(own, slice(None), 0, _CUT) for own in given], before, None)
    twice: Any = tree_map(
        lambda x: mx.concatenate([x, x]) if isinstance(x, mx.array) and x.ndim else x,
        [given, before],
    )
    try:
        got = found.replay(twice[0], twice[1], mx.array([0, _CUT]))
        idle, cut = (rows_of(got, slice(row, row + 1)) for row in range(2))
        return float(gap(idle, before)) == 0 and float(gap(cut, wanted)) <= allowed
    except Exception:  # Anything that a module does with a mask or with lengths.
        return False


def rounding(arrays: Sequence[mx.array]) -> float:
    """The gap() that other kernels may cause. A GPU may multiply float32 in 10 bits."""
    if any(x.dtype in _HALF for x in arrays):
        return 5e-2
    return 1e-3 if mx.default_device() == mx.cpu else 1e-2


def stand_in_shape(state_bytes: int) -> dict[str, Any]:
    n_heads = state_bytes // (_STAND_IN_TOKENS * 2 * _STAND_IN_DIM * mx.float16.size)
    return {
        "n_layers": 1,
        "n_kv_heads": [min(max(n_heads, 1), 1024)],
        "head_dim": [_STAND_IN_DIM],
        "value_dim": [_STAND_IN_DIM],
        "window": [None],
        "keep": [0],
        "dtype": mx.float16,
    }


def probe_state(
    model: Any,
    forward: Forward,
    make_stock: Callable[[], list[Any]],
    profile: Profile,
    hooked: list[Any],
) -> tuple[Profile, Recurrence | None, str]:
    """The profile, with a stand-in's shape if it needs one, and the state or why it is left alone.

    Modules that get a hook are added to `hooked`.
    """
    if "ArraysCache" not in profile.others:
        return profile, None, ""
    if rest := sorted(set(profile.others) - {"ArraysCache", "NoneType"}):
        return profile, None, f"it goes with the model's own {', '.join(rest)}"
    try:
        caches, host = make_stock(), profile.host
        found = list(leaves(caches))
        places = tuple(i for i, cache in enumerate(found) if type(cache) is host.arrays_cache)
        first = 0 if profile.taken and profile.taken[0] < places[0] else len(profile.taken)
        slots = StateSlots.of([len(found[i].cache) for i in places], first, not profile.taken)
        modules, wanted = _watched(model, forward, caches, Recurrence((), places, slots), host)
        fitted = profile
        if slots.stand_in:
            fitted = replace(profile, shape=stand_in_shape(sum(found[i].nbytes for i in places)))
        for each in modules:
            hooked.append(each.module)
            hook(each.module)
        recurrence = _try(forward, make_stock, fitted, Recurrence(modules, places, slots), wanted)
    except _Unfit as unfit:
        return profile, None, str(unfit)
    except Exception as error:  # Anything that a module does with a part of its arguments.
        line = str(error).strip().partition("\n")[0][:100]
        return profile, None, f"its modules cannot be run again ({type(error).__name__}: {line})"
    return fitted, recurrence, ""
