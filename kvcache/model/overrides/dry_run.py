"""Check the overrides against the modules that they stand for.

The two round differently, and in half precision dozens of layers and their routers turn that into
logits as far apart as a mistake would. So each module is compared by itself, in float32, on the
inputs that the model gave it. The probe then compares logits with the modules' own results passed
on, which tests all the rest exactly.

A sparse module reads all of so short a history. So it is compared once more on random inputs, with
its budget cut to a few blocks: the same code then runs as past thousands of tokens.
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
from ..host import leaves, nested_like
from ..layers import AttentionLayer
from .histories import IndexedHistory, LayerHistory
from .override import Index
from .replacement import Replaced, set_class

_BUDGET = 3  # blocks
_LONG_CALLS, _COMPARED = (89, 1, 6), 48
"""In tokens. The earlier queries have so few blocks that several may score 0, and tie."""
_MOST_TIES = 1 / 8
"""The share of queries that may differ, as two scores that are nearly equal can fall either way."""


class _Call(NamedTuple):
    arguments: dict[str, Any]
    result: mx.array


class DryRun:
    def __init__(self, model: Any) -> None:
        self.modules = [part for part in model.modules() if isinstance(part, Replaced)]
        self._calls: dict[int, list[_Call]] = defaultdict(list)

    @contextmanager
    def _tapped(
        self, tap: Callable[[Any, _Call], mx.array], only_sparse: bool = False
    ) -> Iterator[None]:
        def tapping(base: Any) -> type:
            def call(module: Any, *args: Any, **kwargs: Any) -> mx.array:
                result = base.__call__(module, *args, **kwargs)
                return tap(module, _Call(base.by_name(args, kwargs), result))

            return type(base.__name__, (base,), {"__call__": call})

        modules = [module for module in self.modules if module.family.index_of or not only_sparse]
        classes = [type(module) for module in modules]
        tapped = {base: tapping(base) for base in set(classes)}
        try:
            for module, base in zip(modules, classes, strict=True):
                set_class(module, tapped[base])
            yield
        finally:
            for module, base in zip(modules, classes, strict=True):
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

    def muted(self) -> Any:
        """Around other probes that compare logits. Sparse modules store tokens, and give zeros."""
        return self._tapped(lambda module, call: mx.zeros_like(call.result), only_sparse=True)

    def indexes(self) -> list[tuple[list[Any], Index]]:
        """After recording(): for each sparse module, the leaves of its own cache and its index."""
        called = [module for module in self.modules if self._calls[id(module)]]
        return [
            ([*leaves([self._calls[id(module)][0].arguments["cache"]])], index(module))
            for module in called
            if (index := module.family.index_of)
        ]

    def agrees(self) -> bool:
        # A GPU may multiply float32 matrices with a mantissa of 10 bits.
        tolerance = 1e-4 if mx.default_device() == mx.cpu else 1e-2
        try:
            # No early exit: the ranks of a sharded model must make the same calls.
            errors = [_error(module, self._calls[id(module)]) for module in self.modules]
        except Exception:  # Another version of the host may have other names or arguments.
            return False
        return all(error <= tolerance for error in errors)


def _overridden(module: Any, cache: ModelCache, arguments: dict[str, Any], extending: bool) -> Any:
    """It takes one of an override's two ways whatever the lengths, which are all short here."""
    kind = IndexedHistory if module.family.index_of else LayerHistory
    history: Any = kind(AttentionLayer(cache, 0), module.host)
    history.extends = lambda *_: extending
    return module.run_override(dict(arguments), history)


def _distances(
    module: Any, given: Sequence[dict[str, Any]], ways: Sequence[bool]
) -> tuple[mx.array, mx.array]:
    """Squared, by token: the override's farthest results from the module's, and their size."""
    like = [given[0]["cache"]]
    (theirs,) = nested_like(like, (type(cache)() for cache in leaves(like)))
    wanted = mx.concatenate(
        [module.own_class.__call__(module, **each | {"cache": theirs}) for each in given], axis=1
    )
    first = next(leaves([theirs]))
    _, n_heads, _, head_dim = first.keys.shape
    shape = {"n_kv_heads": n_heads, "head_dim": head_dim, "value_dim": first.values.shape[3]}
    if module.family.index_of:
        shape["index_dim"], shape["index_group"], _ = module.family.index_of(module)
    gaps = []
    for extending in ways:
        kv = KVCache(n_layers=1, **shape, dtype=mx.float32, capacity=first.offset, target="ops")
        cache = ModelCache(kv)
        got = [
            Pass(cache, True, 0).run(partial(_overridden, module, cache, arguments, extending))
            for arguments in given
        ]
        gaps.append(mx.square(mx.concatenate(got, axis=1) - wanted).sum((0, 2)))
    return mx.stack(gaps).max(0), mx.square(wanted).sum((0, 2))


def _error(module: Any, calls: Sequence[_Call]) -> float:
    """The distance of the override's results from the module's own, as a share of their size."""
    if not calls:
        return 0
    given = [c.arguments | {"x": c.arguments["x"].astype(mx.float32)} for c in calls]
    if not module.family.index_of:
        given = [each | {"cache": module.host.kv_cache()} for each in given]
    gaps, sizes = _distances(module, given, (False, True))
    error = gaps.sum() / mx.maximum(sizes.sum(), 1e-30)
    if module.family.index_of:
        narrow = module.family.index_of(module).with_budget(_BUDGET)
        gaps, sizes = _distances(narrow, [*_long_calls(given[0])], (False,))
        errors = mx.sort((gaps / mx.maximum(sizes, 1e-30))[-_COMPARED:])
        error = mx.maximum(error, errors[-1 - int(_COMPARED * _MOST_TIES)])
    return float(mx.sqrt(error))


def _long_calls(like: dict[str, Any]) -> Iterator[dict[str, Any]]:
    size, done = mx.square(like["x"]).mean().sqrt(), 0
    for n_tokens in _LONG_CALLS:
        x = size * mx.random.normal((1, n_tokens, like["x"].shape[2]), key=mx.random.key(done))
        mask = mx.tri(n_tokens, done + n_tokens, done, mx.bool_) if n_tokens > 1 else None
        yield {"x": x, "mask": mask, "cache": like["cache"]}
        done += n_tokens
