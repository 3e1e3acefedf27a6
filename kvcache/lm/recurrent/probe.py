"""Find the modules that write a model's recurrent state, and try them on a few tokens.

A deep model in 16 bits turns one rounding into other logits. So calls of different lengths are
compared module by module, on the same arguments, and logits only after calls of the same lengths.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import cache as stock

from ...cache import KVCache
from .. import forward as passes
from ..group import Group, Seating
from ..probe import Forward, Profile
from ..seat import leaves
from . import history
from .layer import StateLayer
from .sites import Arrays, Site, hook, part_of
from .step import Step

_FIRST, _SECOND, _THIRD, _WRONG = [1, 2, 3, 4], [5], [6, 7], [9, 8, 7]
_CUT = 2
_HALF = mx.bfloat16, mx.float16
_STAND_IN_DIM = 16
_STAND_IN_TOKENS = 2**16
"""So many tokens of a stand-in layer take as much as one state. A pool's pages follow from it."""


@dataclass(frozen=True)
class Recurrence:
    sites: tuple[Site, ...]
    places: tuple[int, ...]
    """Those of the ArraysCaches among the leaves of the model's list."""
    seating: Seating

    def take_over(self, caches: list[Any], group: Group) -> None:
        """Move the state of the stock caches in this list to the group, and make them its views."""
        found = list(leaves(caches))
        layers = [found[place] for place in self.places]
        group.seat_state(self.seating, [x for layer in layers for x in layer.cache])
        for seat, layer in enumerate(layers, group.n_seats - len(layers)):
            view = StateLayer(group, seat)
            view.lengths = layer.lengths
            layer.__class__, layer.__dict__ = StateLayer, vars(view)

    def restored(self, checkpoint: Sequence[mx.array]) -> Arrays:
        written = sorted({slot for site in self.sites for slot in site.written})
        by_slot = dict(zip(written, checkpoint, strict=True))
        return [*map(by_slot.get, range(self.seating.slots[-1].stop))]


class _Unfit(Exception):
    """Why a model's state is left to it."""


class _Spy(stock.ArraysCache):
    writes: list[tuple[FrameType, "_Spy", int]]

    def __setitem__(self, slot: int, value: mx.array) -> None:
        frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
        while frame and not (frame.f_code.co_name == "__call__" and _module_of(frame) is not None):
            frame = frame.f_back
        if frame is None:
            raise _Unfit("no module writes it")
        self.writes.append((frame, self, slot))
        super().__setitem__(slot, value)


def _module_of(frame: FrameType) -> Any:
    module = frame.f_locals.get("self")
    return module if isinstance(module, nn.Module) else None


def _site(frame: FrameType, spy: _Spy, slots: range, written: set[int]) -> Site:
    module = _module_of(frame)
    names = tuple(inspect.signature(module.__call__).parameters)
    masks = tuple(name for name in names if "mask" in name)
    own = tuple(slots[slot] for slot in sorted(written))
    for name in names:
        given = frame.f_locals.get(name)
        listed = given.caches if isinstance(given, stock.CacheList) else ()
        if given is spy or spy in listed:
            among = (listed.index(spy), len(listed)) if listed else None
            return Site(module, names, name, masks, slots, own, among)
    raise _Unfit(f"{type(module).__name__} writes it without taking it as an argument")


def _watched(
    forward: Forward, caches: list[Any], places: Sequence[int], seating: Seating
) -> tuple[tuple[Site, ...], mx.array]:
    """The sites, and the logits of the second call on the model's own caches."""
    found = list(leaves(caches))
    slots, writes, seen = {}, [], []  # type: ignore[var-annotated]
    for place, own in zip(places, seating.slots, strict=True):
        found[place].__class__, found[place].writes, slots[found[place]] = _Spy, writes, own
    for tokens in (_FIRST, _SECOND):
        logits = forward(mx.array([tokens]), cache=caches)
        calls: dict[tuple[FrameType, _Spy], set[int]] = {}
        for frame, spy, slot in writes:
            calls.setdefault((frame, spy), set()).add(slot)
        writes.clear()
        seen.append([_site(frame, spy, slots[spy], own) for (frame, spy), own in calls.items()])
    first, second = ([(id(site.module), site.written) for site in each] for each in seen)
    if not first or first != second:
        raise _Unfit("prefill and decoding do not write it by the same modules")
    return tuple(seen[0]), logits


def _arrays(tree: Any) -> list[Any]:
    return [*dict(tree_flatten(tree)).values()]


def _gap(got: Any, wanted: Any) -> mx.array:
    """The largest distance between two trees' arrays, each as a share of its size."""
    gaps = [mx.array(0.0)]
    for x, y in zip(_arrays(got), _arrays(wanted), strict=True):
        if y is not None and y.size:
            x, y = x.astype(mx.float32), y.astype(mx.float32)
            error = mx.square(mx.where(x == y, 0, x - y)).sum()
            size = mx.square(mx.where(mx.isfinite(y), y, 0)).sum()
            gaps.append(mx.sqrt(error / mx.maximum(size, 1e-30)))
    return mx.stack(gaps).max()


class _Audit(Step):
    """Also runs each site in two pieces, as for a checkpoint, and in one."""

    gaps: list[mx.array]

    def meet(self, module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        site = self.sites[len(self._given)]
        given, before = site.arguments(args, kwargs), self.before.arrays
        whole, cut = list(before), list(before)
        wanted = site.run(given, before, whole)
        ends = (0, _CUT), (_CUT, self.n_tokens)
        *_, got = (site.run(part_of(given, slice(None), *pair), cut, cut) for pair in ends)
        self.gaps.append(_gap([cut[i] for i in site.written], [whole[i] for i in site.written]))
        if site.among is None:
            self.gaps.append(_gap(got, [x[:, _CUT:] for x in _arrays(wanted)]))
        return super().meet(module, args, kwargs)


def _try(
    forward: Forward, caches: list[Any], profile: Profile, found: Recurrence, wanted: mx.array
) -> None:
    group = Group(KVCache(**profile.shape, capacity=16, reserve=16, target="ops"))
    caches = profile.substitute(caches, group)
    found.take_over(caches, group)

    def feed(caches: list[Any], tokens: list[int], step_class: type[Step] = Step) -> mx.array:
        own = next(c.group for c in leaves(caches) if isinstance(c, StateLayer))
        call = functools.partial(forward, mx.array([tokens]), cache=caches)
        return passes.run(own, False, found.sites, len(tokens), call, step_class)

    gaps: list[mx.array] = []
    feed(caches, _FIRST, type("Audit", (_Audit,), {"gaps": gaps}))
    if not group.histories[0]:
        raise _Unfit("its modules do not run in a fixed order")
    fork, first = copy.deepcopy(caches), group.state
    feed(caches, _WRONG)
    group.cache.trim(len(_WRONG))
    group.settle(first._replace(arrays=found.restored(passes.checkpoint_of(first.arrays))))
    resumed = feed(caches, _SECOND)
    feed(caches, _THIRD)
    fed = tuple(fed for span in group.histories[0] for fed in span.fed)
    from_start = group.state._replace(histories=((group.histories[0][0]._replace(fed=fed),),))
    replayed = history.rewound(from_start, group.offsets, found.sites).arrays
    # A short convolution's state holds only the last call's tokens, so an earlier one is tried too.
    early = history.rewound(from_start, (len(_FIRST),), found.sites).arrays
    checks = {
        "its logits differ from those on its own cache": _gap(feed(fork, _SECOND), wanted),
        "two halves of a prompt differ from the whole": mx.stack(gaps).max(),
        "it goes on differently from a checkpoint": _gap(resumed, wanted),
        "a replay differs from an uninterrupted run": _gap(
            [replayed, early], [group.arrays, first.arrays]
        ),
    }
    mx.eval(checks)
    # Kernels for different lengths round differently, and a GPU may multiply float32 in 10 bits.
    precise = all(
        x.dtype != dtype for x in (wanted, *passes.checkpoint_of(replayed)) for dtype in _HALF
    )
    allowed = (1e-3 if mx.default_device() == mx.cpu else 1e-2) if precise else 5e-2
    for problem, gap in checks.items():
        if not float(gap) <= allowed:
            raise _Unfit(problem)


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
    forward: Forward, make_stock: Callable[[], list[Any]], profile: Profile, hooked: list[Any]
) -> tuple[Profile, Recurrence | None, str]:
    """The profile, with a stand-in's shape if it needs one, and the state or why it is left alone.

    Modules that get a hook are added to `hooked`.
    """
    if "ArraysCache" not in profile.others:
        return profile, None, ""
    if rest := sorted(set(profile.others) - {"ArraysCache", "NoneType"}):
        return profile, None, f"it goes with the model's own {', '.join(rest)}"
    try:
        caches = make_stock()
        found = list(leaves(caches))
        places = tuple(i for i, cache in enumerate(found) if type(cache) is stock.ArraysCache)
        first = 0 if profile.taken and profile.taken[0] < places[0] else len(profile.taken)
        seating = Seating.of([len(found[i].cache) for i in places], first, not profile.taken)
        sites, wanted = _watched(forward, caches, places, seating)
        fitted = profile
        if seating.stand_in:
            fitted = replace(profile, shape=stand_in_shape(sum(found[i].nbytes for i in places)))
        for site in sites:
            hooked.append(site.module)
            hook(site.module)
        recurrence = Recurrence(sites, places, seating)
        _try(forward, make_stock(), fitted, recurrence, wanted)
    except _Unfit as unfit:
        return profile, None, str(unfit)
    except Exception as error:  # Anything that a module does with a part of its arguments.
        line = str(error).strip().partition("\n")[0][:100]
        return profile, None, f"its modules cannot be run again ({type(error).__name__}: {line})"
    return fitted, recurrence, ""
