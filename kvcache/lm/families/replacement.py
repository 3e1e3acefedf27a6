"""Give an attention module a class that calls its family's function, and take it back."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn

from ...spec.retention import retention_of
from ..masks import CausalMask, is_causal
from ..update import fetched
from . import family_of
from .family import Family, History

MOST_FUSED = 64  # tokens: such calls are not bound by arithmetic, so they always attend()


class Replaced(nn.Module):
    """Comes before the module's own class, which still serves every cache but kvcache's."""

    own_class: ClassVar[Any]
    family: ClassVar[Family]
    argument_names: ClassVar[tuple[str, ...]]

    @classmethod
    def by_name(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(cls.argument_names, args, strict=False), **kwargs)

    def run_family(self, arguments: dict[str, Any], history: History) -> mx.array:
        """This consumes `arguments`."""
        arguments.pop("mask", None)
        arguments.pop("cache", None)
        return type(self).family(self, history, **arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> mx.array:
        arguments = self.by_name(args, kwargs)
        cache, mask = arguments.get("cache"), arguments.get("mask")
        group = getattr(cache, "group", None)
        if cache is None or group is None or not group.routed:
            return self.own_class.__call__(self, *args, **kwargs)
        n_tokens = arguments["x"].shape[1]
        unused = group.drops_logits and cache.goes_unused(n_tokens)
        if not unused and is_causal(mask, group.layers[cache.index].window, n_tokens):
            return self.run_family(arguments, LayerHistory(cache))
        mask = mask.value if isinstance(mask, CausalMask) else mask
        return self.own_class.__call__(self, **arguments | {"mask": mask, "cache": _Eager(cache)})


class LayerHistory:
    """The History of a layer whose attention is routed."""

    def __init__(self, layer: Any) -> None:
        self._layer, self.offset = layer, layer.offset

    def attend(self, queries: mx.array, keys: mx.array, values: mx.array, **how: Any) -> mx.array:
        return self._layer.update_and_fetch(keys, values)[0].update.attend(queries, **how)

    def extend(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array, CausalMask]:
        view = self._layer.view
        retention = retention_of(view.window, view.keep)
        mask = CausalMask(retention, view.offsets, keys.shape[2], None, as_array=False, rank=4)
        keys, values = map(fetched, self._layer.update_and_fetch(keys, values))
        return keys, values, mask

    def extends(self, module: Any, n_new: int, cheaper: Callable[[Any, int, int], bool]) -> bool:
        return n_new > MOST_FUSED and cheaper(module, n_new, self._layer.size())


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
def _replaced(own_class: Any) -> type | None:
    family = family_of(own_class)
    if family is None or issubclass(own_class, Replaced):
        return None
    namespace = {
        "__module__": own_class.__module__,
        "own_class": own_class,
        "family": family,
        "argument_names": tuple(inspect.signature(own_class.__call__).parameters)[1:],
    }
    return type(own_class.__name__, (Replaced, own_class), namespace)


def set_class(module: Any, new_class: type) -> None:
    # Python looks __call__ up on the class, and other models share the original.
    object.__setattr__(module, "__class__", new_class)


def replace(model: Any) -> list[Replaced]:
    """The modules of `model` that have a family, and had their own class until now."""
    changed = []
    for module in model.modules():
        own_class: Any = type(module)
        if family_of(own_class) and (new_class := _replaced(own_class)):
            set_class(module, new_class)
            changed.append(module)
    return changed


def restore(modules: list[Replaced]) -> None:
    for module in modules:
        if isinstance(module, Replaced):
            set_class(module, module.own_class)
