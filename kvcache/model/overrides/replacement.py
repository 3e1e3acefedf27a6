"""Give an attention module a class that calls its override, and take it back."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn

from ..attention import routed
from ..host import Host
from ..layers import fetched
from ..masks import CausalMask, is_causal
from . import override_of
from .override import History, Override

MOST_FUSED = 64  # tokens: such calls are not bound by arithmetic, so they always attend()


class Replaced(nn.Module):
    """Comes before the module's own class, which still serves every cache but kvcache's."""

    host: ClassVar[Host]
    own_class: ClassVar[Any]
    override: ClassVar[Override]
    argument_names: ClassVar[tuple[str, ...]]

    @classmethod
    def by_name(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(cls.argument_names, args, strict=False), **kwargs)

    def run_override(self, arguments: dict[str, Any], history: History) -> mx.array:
        """This consumes `arguments`."""
        arguments.pop("mask", None)
        arguments.pop("cache", None)
        return type(self).override(self, history, **arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> mx.array:
        arguments = self.by_name(args, kwargs)
        cache, mask = arguments.get("cache"), arguments.get("mask")
        run = getattr(getattr(cache, "model_cache", None), "current", None)
        if cache is None or run is None or not run.routed:
            return self.own_class.__call__(self, *args, **kwargs)
        n_tokens, window = arguments["x"].shape[1], run.retentions[cache.index].window
        if is_causal(mask, window, n_tokens) and not run.goes_unused(cache.index, n_tokens):
            return self.run_override(arguments, LayerHistory(cache, self.host))
        mask = mask.value if isinstance(mask, CausalMask) else mask
        return self.own_class.__call__(self, **arguments | {"mask": mask, "cache": _Eager(cache)})


class LayerHistory:
    """The History of a layer whose attention is routed."""

    def __init__(self, layer: Any, host: Host) -> None:
        self._layer, self._attention, self.offset = layer, routed(host.attention), layer.offset

    def _mask(self, n_tokens: int) -> CausalMask:
        run = self._layer.model_cache.current
        return CausalMask(run.retentions[self._layer.index], run.offsets, n_tokens, None, False, 4)

    def attend(
        self, queries: mx.array, keys: mx.array, values: mx.array, scale: Any = None, **how: Any
    ) -> mx.array:
        stand_ins, mask = self._layer.update_and_fetch(keys, values), self._mask(keys.shape[2])
        return self._attention(queries, *stand_ins, None, scale, mask, **how)

    def extend(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array, CausalMask]:
        mask = self._mask(keys.shape[2])
        keys, values = map(fetched, self._layer.update_and_fetch(keys, values))
        return keys, values, mask

    def extends(self, module: Any, n_new: int, cheaper: Callable[[Any, int, int], bool]) -> bool:
        if self._layer.model_cache.shape.recent:  # Only attend() shows queries their exact tokens.
            return False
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
def _replaced(own_class: Any, override: Override, host: Host) -> type:
    namespace = {
        "__module__": own_class.__module__,
        "host": host,
        "own_class": own_class,
        "override": override,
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
        if not isinstance(module, Replaced) and (override := override_of(own_class, host)):
            set_class(module, _replaced(own_class, override, host))
            changed.append(module)
    return changed


def restore(modules: list[Replaced]) -> None:
    for module in modules:
        if isinstance(module, Replaced):
            set_class(module, module.own_class)
