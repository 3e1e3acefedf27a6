"""The modules that write recurrent state, and how to call one on a part of its tokens.

Such a module takes `[batch, tokens, ...]` arrays and a cache. Calling it on the first tokens, with
a cache that holds an earlier state, gives the state after those tokens. Whatever else it computes
is never evaluated.
"""

import copy
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..host import Host

Arrays = list[mx.array | None]
"""The slots of all of a model's ArraysCaches, one after another. None stands for zeros."""
Arguments = dict[str, Any]
"""What a module was given, by name, without its cache and its masks."""
Replay = Callable[[list[Arguments], Arrays, mx.array | None], Arrays]
"""The state after every module has run on its arguments from an earlier one.

The last argument, if any, is how many of each row's tokens count.
"""
MOST_PADDED = 32
"""The longest call that is replayed with padding, or as a trace."""


class _Running(threading.local):
    current: Any = None


running = _Running()


@dataclass(frozen=True)
class RecurrentModule:
    """One call that every forward pass makes."""

    host: Host
    module: Any
    names: tuple[str, ...]
    cache_name: str
    mask_names: tuple[str, ...]
    slots: range
    """Where its ArraysCache lies in Arrays."""
    written: tuple[int, ...]
    """Those of `slots` that are this module's. Another module may write the rest."""
    among: tuple[int, int] | None
    """If it takes a CacheList, and so attends too: its ArraysCache's place, and the length."""

    @functools.cached_property
    def only_name(self) -> str | None:
        """Most take just one array besides their cache and masks, as their first argument."""
        return self.names[0] if {*self.names[1:]} == {self.cache_name, *self.mask_names} else None

    def arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        named = dict(zip(self.names, args, strict=False), **kwargs)
        del named[self.cache_name]
        for name in self.mask_names:
            named.pop(name, None)
        return named

    def run(
        self, arguments: Arguments, before: Arrays, after: Arrays, lengths: mx.array | None = None
    ) -> Any:
        """Call the module apart from any real cache, and fill in `after`."""
        cache = given = self.host.arrays_cache(len(self.slots))
        cache.cache = before[self.slots.start : self.slots.stop]
        mask = None
        if lengths is not None:
            cache.lengths = copy.copy(lengths)  # The module counts them down in place.
            mask = cache.make_mask(next(filter(has_tokens, arguments.values())).shape[1])
        if self.among is not None:
            place, length = self.among
            given = self.host.cache_list(
                *(self.host.kv_cache() if i != place else cache for i in range(length))
            )
        rest = {**dict.fromkeys(self.mask_names, mask), self.cache_name: given}
        result = self.module.own_class.__call__(self.module, **arguments, **rest)
        for slot in self.written:
            # A slice would keep all of the module's input alive.
            after[slot] = mx.contiguous(cache[slot - self.slots.start])
        return result


def replayed(
    modules: Sequence[RecurrentModule],
    given: list[Arguments],
    before: Arrays,
    lengths: mx.array | None,
) -> Arrays:
    arrays = list(before)
    for module, arguments in zip(modules, given, strict=True):
        module.run(arguments, arrays, arrays, lengths)
    return arrays


def has_tokens(value: Any) -> bool:
    return isinstance(value, mx.array) and value.ndim > 1


def part_of(arguments: Arguments, rows: slice, start: int, stop: int) -> Arguments:
    part = {
        name: value[rows, start:stop] if has_tokens(value) else value
        for name, value in arguments.items()
    }
    if (offset := part.get("offset")) is not None:
        part["offset"] = (offset[rows] if getattr(offset, "ndim", 0) else offset) + start
    return part


def own_copy(arguments: Arguments) -> Arguments:
    return {name: mx.contiguous(x) if has_tokens(x) else x for name, x in arguments.items()}


def end_to_end(parts: Sequence[Arguments]) -> Arguments:
    if len(parts) == 1:
        return parts[0]
    return {
        name: mx.concatenate([part[name] for part in parts], axis=1) if has_tokens(first) else first
        for name, first in parts[0].items()
    }


def rows_of(arrays: Arrays, rows: slice) -> Arrays:
    return [x if x is None or rows == slice(0, len(x)) else x[rows] for x in arrays]


def stacked(parts: Sequence[tuple[Arrays, int]]) -> Arrays:
    """One batch from states with so many rows each."""

    def filled(x: mx.array | None, n_rows: int, like: mx.array) -> mx.array:
        if x is None:
            return mx.zeros((n_rows, *like.shape[1:]), like.dtype)
        if x.shape[1:] == like.shape[1:]:
            return x
        # A window over the last tokens that is not full yet.
        lacking = [(full - own, 0) for full, own in zip(like.shape, x.shape, strict=True)]
        return mx.pad(x, [(0, 0), *lacking[1:]])

    def slot(arrays: Sequence[mx.array | None]) -> mx.array | None:
        present = [x for x in arrays if x is not None]
        if not present:
            return None
        like = max(present, key=lambda x: x.shape[1:])
        return mx.concatenate([filled(x, n, like) for x, (_, n) in zip(arrays, parts, strict=True)])

    if len(parts) == 1:
        return parts[0][0]
    return [*map(slot, zip(*(arrays for arrays, _ in parts), strict=True))]


@functools.cache
def _hooked(own_class: Any) -> type:
    @functools.wraps(own_class.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        current = running.current
        if current is not None and (result := current.meet(self, args, kwargs)) is not None:
            return result
        return own_class.__call__(self, *args, **kwargs)

    namespace = {"__call__": call, "__module__": own_class.__module__}
    return type(
        own_class.__name__, (own_class,), namespace | {"own_class": own_class, "is_hooked": True}
    )


def is_hooked(module: Any) -> bool:
    return "is_hooked" in vars(type(module))


def hook(module: Any) -> None:
    own_class: Any = type(module)
    if not is_hooked(module):
        object.__setattr__(module, "__class__", _hooked(own_class))


def unhook(modules: Iterable[Any]) -> None:
    for module in modules:
        if is_hooked(module):
            object.__setattr__(module, "__class__", module.own_class)
