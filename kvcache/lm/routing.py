"""Bring a model's attention to the cache.

mlx-lm has no attention hook, but most models pass what `update_and_fetch` returns straight to a
module-level `scaled_dot_product_attention`. So the layer returns stand-ins and stores nothing yet,
and that function is replaced by one that knows them. A stand-in is no array: a model that does
anything else with one fails loudly, which is how the probe learns that it cannot be routed.

The attention modules of some such models are replaced instead: see families/.
"""

import copy
import sys
from collections import Counter
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import mlx.core as mx
from mlx_lm.models import base

from .families import replacement
from .masks import CausalMask, is_causal
from .update import StandIn, fetched

_NAME = "scaled_dot_product_attention"
_stock_attention = base.scaled_dot_product_attention
_users: Counter[ModuleType] = Counter()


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
        update, n_tokens = keys.update, queries.shape[2]
        if (
            values.update is update
            and keys.side < values.side
            and n_tokens == update.keys.shape[2]
            and is_causal(mask, update.group.layers[update.layer].window, n_tokens)
        ):
            return update.attend(queries, scale, sinks)
    mask = mask.value if isinstance(mask, CausalMask) else mask
    return _stock_attention(queries, fetched(keys), fetched(values), cache, scale, mask, sinks)


@dataclass
class Hooks:
    """What install() changed. A deep copy, made along with the model's, is installed on that."""

    files: list[ModuleType]
    replaced: list[replacement.Replaced]

    def __post_init__(self) -> None:
        for file in self.files:
            _users[file] += 1
            setattr(file, _NAME, attention)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Hooks":
        return Hooks(self.files, copy.deepcopy(self.replaced, memo))


def install(model: Any) -> Hooks:
    """Route attention in the files that define `model`. Other caches pass through untouched."""
    names = {kind.__module__ for part in model.modules() for kind in type(part).__mro__}
    files = [
        file
        for file in map(sys.modules.get, names)
        if file is not None and getattr(file, _NAME, None) in (_stock_attention, attention)
    ]
    return Hooks(files, replacement.replace(model))


def uninstall(hooks: Hooks) -> None:
    replacement.restore(hooks.replaced)
    for file in hooks.files:
        _users[file] -= 1
        if not _users[file] and getattr(file, _NAME) is attention:
            setattr(file, _NAME, _stock_attention)
