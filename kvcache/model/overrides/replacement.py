"""Give an attention module a class that calls its override, and take it back."""

import functools
import inspect
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn

from ..host import Host, leaves
from ..layers import AttentionLayer, fetched
from ..masks import CausalMask, is_causal
from . import family_of
from .histories import IndexedHistory, LayerHistory
from .override import Family, History


class Replaced(nn.Module):
    """Comes before the module's own class, which still serves every cache but kvcache's."""

    host: ClassVar[Host]
    own_class: ClassVar[Any]
    family: ClassVar[Family]
    argument_names: ClassVar[tuple[str, ...]]

    @classmethod
    def by_name(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(cls.argument_names, args, strict=False), **kwargs)

    def run_override(self, arguments: dict[str, Any], history: History) -> mx.array:
        """This consumes `arguments`."""
        arguments.pop("mask", None)
        arguments.pop("cache", None)
        return self.family.override(self, history, **arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> mx.array:
        arguments = self.by_name(args, kwargs)
        cache, mask = arguments.get("cache"), arguments.get("mask")
        if self.family.index_of and isinstance(layer := next(leaves([cache])), AttentionLayer):
            return self.run_override(arguments, IndexedHistory(layer, self.host))
        run = getattr(getattr(cache, "model_cache", None), "current", None)
        if cache is None or run is None or not run.routed:
            return self.own_class.__call__(self, *args, **kwargs)
        n_tokens, window = arguments["x"].shape[1], run.retentions[cache.index].window
        if is_causal(mask, window, n_tokens) and not run.goes_unused(cache.index, n_tokens):
            return self.run_override(arguments, LayerHistory(cache, self.host))
        mask = mask.value if isinstance(mask, CausalMask) else mask
        return self.own_class.__call__(self, **arguments | {"mask": mask, "cache": _Eager(cache)})


class _Eager:
    """A layer of a routed cache, for code that needs arrays in place of stand-ins."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    @property
    def offset(self) -> int | mx.array:
        return self._cache.offset

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        return tuple(map(fetched, self._cache.update_and_fetch(keys, values)))


@functools.cache
def _replaced(own_class: Any, family: Family, host: Host) -> type:
    namespace = {
        "__module__": own_class.__module__,
        "host": host,
        "own_class": own_class,
        "family": family,
        "argument_names": tuple(inspect.signature(own_class.__call__).parameters)[1:],
    }
    return type(own_class.__name__, (Replaced, own_class), namespace)


def set_class(module: Any, new_class: type) -> None:
    # Python looks __call__ up on the class, and other models share the original.
    object.__setattr__(module, "__class__", new_class)


def replace(model: Any, host: Host) -> list[Replaced]:
    """The modules of `model` that have an override, and had their own class until now."""
    changed = []
    for module in model.modules():
        own_class: Any = type(module)
        if not isinstance(module, Replaced) and (family := family_of(module, host)):
            set_class(module, _replaced(own_class, family, host))
            changed.append(module)
    return changed


def restore(modules: list[Replaced]) -> None:
    for module in modules:
        if isinstance(module, Replaced):
            set_class(module, module.own_class)
