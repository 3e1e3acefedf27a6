"""Check the overrides against the modules that they stand for.

The two round differently, and in half precision dozens of layers and their routers turn that into
logits as far apart as a mistake would. So each module is compared by itself, in float32, on the
inputs that the model gave it. The probe then compares logits with the modules' own results passed
on, which tests all the rest exactly.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from ...cache import KVCache
from ..cache import ModelCache
from ..forward import Pass
from ..layers import AttentionLayer
from .replacement import LayerHistory, Replaced, set_class


class _Call(NamedTuple):
    arguments: dict[str, Any]
    result: mx.array


class DryRun:
    def __init__(self, model: Any) -> None:
        self.modules = [part for part in model.modules() if isinstance(part, Replaced)]
        self._calls: dict[int, list[_Call]] = defaultdict(list)

    @contextmanager
    def _tapped(self, tap: Callable[[Any, _Call], mx.array]) -> Iterator[None]:
        def tapping(base: Any) -> type:
            def call(module: Any, *args: Any, **kwargs: Any) -> mx.array:
                result = base.__call__(module, *args, **kwargs)
                return tap(module, _Call(base.by_name(args, kwargs), result))

            return type(base.__name__, (base,), {"__call__": call})

        classes = [type(module) for module in self.modules]
        tapped = {base: tapping(base) for base in set(classes)}
        try:
            for module, base in zip(self.modules, classes, strict=True):
                set_class(module, tapped[base])
            yield
        finally:
            for module, base in zip(self.modules, classes, strict=True):
                set_class(module, base)

    def recording(self) -> Any:
        """Around the model's run on its own caches."""

        def record(module: Any, call: _Call) -> mx.array:
            self._calls[id(module)].append(call)
            return mx.array(call.result)  # The model may add to it in place.

        return self._tapped(record)

    def replaying(self) -> Any:
        """Around the same run on kvcache."""
        recorded = {key: iter(calls) for key, calls in self._calls.items()}
        return self._tapped(lambda module, call: mx.array(next(recorded[id(module)]).result))

    def agrees(self) -> bool:
        # A GPU may multiply float32 matrices with a mantissa of 10 bits.
        tolerance = 1e-4 if mx.default_device() == mx.cpu else 1e-2
        try:
            # No early exit: the ranks of a sharded model must make the same calls.
            errors = [_error(module, self._calls[id(module)]) for module in self.modules]
        except Exception:  # Another version of the host may have other names or arguments.
            return False
        return all(error <= tolerance for error in errors)


class _Forced(LayerHistory):
    """Takes one of an override's two ways whatever the lengths, which are all short here."""

    extending = False

    def extends(self, module: Any, n_new: int, cheaper: Callable[[Any, int, int], bool]) -> bool:
        return self.extending


def _overridden(module: Any, cache: ModelCache, arguments: dict[str, Any], extending: bool) -> Any:
    history = _Forced(AttentionLayer(cache, 0), module.host)
    history.extending = extending
    return module.run_override(dict(arguments), history)


def _error(module: Any, calls: Sequence[_Call]) -> float:
    """The distance of the override's results from the module's own, as a share of their size."""
    if not calls:
        return 0
    theirs = module.host.kv_cache()
    given = [c.arguments | {"x": c.arguments["x"].astype(mx.float32)} for c in calls]
    wanted = mx.concatenate(
        [module.own_class.__call__(module, **each | {"cache": theirs}) for each in given], axis=1
    )
    _, n_heads, _, head_dim = theirs.keys.shape
    shape = {"n_kv_heads": n_heads, "head_dim": head_dim, "value_dim": theirs.values.shape[3]}
    gaps = []
    for extending in (False, True):
        kv = KVCache(n_layers=1, **shape, dtype=mx.float32, capacity=theirs.offset, target="ops")
        cache = ModelCache(kv)
        got = [
            Pass(cache, True, 0).run(partial(_overridden, module, cache, arguments, extending))
            for arguments in given
        ]
        gaps.append(mx.square(mx.concatenate(got, axis=1) - wanted).sum())
    return float(mx.sqrt(mx.stack(gaps).max() / mx.maximum(mx.square(wanted).sum(), 1e-30)))
