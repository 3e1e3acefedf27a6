"""Bring a model's attention to the cache.

mlx-lm has no attention hook, but most models pass what `update_and_fetch` returns straight to a
module-level `scaled_dot_product_attention`. So the layer returns stand-ins and stores nothing yet,
and that function is replaced by one that knows them. A stand-in is no array: a model that does
anything else with one fails loudly, which is how the probe learns that it cannot be routed.
"""

import sys
from collections import Counter
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import mlx.core as mx
from mlx_lm.models import base

from ..errors import KVCacheError
from ..spec.retention import retention_of
from .group import Group
from .masks import CausalMask, dense

_NAME = "scaled_dot_product_attention"
_stock_attention = base.scaled_dot_product_attention
_users: Counter[ModuleType] = Counter()


class Update:
    """One layer's new tokens, on their way to attention."""

    __slots__ = ("arrays", "group", "keys", "layer", "lengths", "stored", "uses", "values")

    def __init__(self, group: Group, layer: int, keys: mx.array, values: mx.array) -> None:
        self.group, self.layer, self.keys, self.values = group, layer, keys, values
        self.lengths = group.real_lengths(keys.shape[2])
        self.stored = False
        self.uses = 0
        self.arrays: tuple[mx.array, mx.array] | None = None

    def fetch(self) -> tuple[mx.array, mx.array]:
        """Store the tokens, and give the keys and values that stock attention would take."""
        if self.arrays is None:
            if self.stored:
                raise KVCacheError(
                    f"The model attends to layer {self.layer}'s keys again with a mask of its own, "
                    "which it did not do when it was attached. Use kvcache.lm.detach()."
                )
            view, self.stored = self.group.layers[self.layer], True
            before, retention = view.offsets, retention_of(view.window, view.keep)
            blocks = view.extend(self.keys, self.values, self.lengths)
            keys, values = dense(blocks, retention, before, self.keys.shape[2])
            self.arrays = keys.astype(self.keys.dtype), values.astype(self.values.dtype)
        return self.arrays


class StandIn:
    __slots__ = ("side", "update")

    def __init__(self, update: Update, side: int) -> None:
        self.update, self.side = update, side

    @property
    def dtype(self) -> mx.Dtype:
        return self.update.keys.dtype


def _is_causal(mask: Any, update: Update) -> bool:
    """Whether `mask` asks for just what KVCache.attend() does on this layer."""
    window = update.group.layers[update.layer].window
    if isinstance(mask, CausalMask):
        return mask.implied_by(window)
    if update.keys.shape[2] == 1:
        return mask is None or isinstance(mask, str)
    return isinstance(mask, str) and window is None


def attention(
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: mx.array | None = None,
) -> mx.array:
    if type(keys) is StandIn and type(values) is StandIn:
        update = keys.update
        if (
            values.update is update
            and (keys.side, values.side) == (0, 1)
            and queries.shape[2] == update.keys.shape[2]
            and _is_causal(mask, update)
        ):
            new = (None, None) if update.stored else (update.keys, update.values)
            update.stored = True
            update.uses += 1
            return update.group.cache.attend(
                update.layer, queries, *new, scale=scale, lengths=update.lengths, sinks=sinks
            )
    keys, values = (x.update.fetch()[x.side] if type(x) is StandIn else x for x in (keys, values))
    mask = mask.value if isinstance(mask, CausalMask) else mask
    return _stock_attention(queries, keys, values, cache, scale, mask, sinks)


def install(model: Any) -> list[ModuleType]:
    """Route attention in the modules that define `model`. Other caches pass through untouched."""
    names = {kind.__module__ for part in model.modules() for kind in type(part).__mro__}
    modules = [
        module
        for module in map(sys.modules.get, names)
        if module is not None and getattr(module, _NAME, None) in (_stock_attention, attention)
    ]
    for module in modules:
        _users[module] += 1
        setattr(module, _NAME, attention)
    return modules


def uninstall(modules: Iterable[ModuleType]) -> None:
    for module in modules:
        _users[module] -= 1
        if not _users[module] and getattr(module, _NAME) is attention:
            setattr(module, _NAME, _stock_attention)
