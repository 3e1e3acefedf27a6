"""Bring a model's attention to the cache.

No host has an attention hook, but most models pass what `update_and_fetch` returns straight to a
module-level `scaled_dot_product_attention`. So the layer returns stand-ins and stores nothing yet,
and that function is replaced by one that knows them.

Attention modules that do more with their keys are replaced instead: see overrides/.
"""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import mlx.core as mx

from .host import Host
from .layers import Update, Values, fetched
from .masks import CausalMask, is_causal

_NAME = "scaled_dot_product_attention"
_users: Counter[ModuleType] = Counter()


@functools.cache
def routed(stock: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """What takes the place of a host's attention. Its last two arguments are for overrides."""

    def attention(
        queries: mx.array,
        keys: Any,
        values: Any,
        cache: Any,
        scale: float | None,
        mask: Any,
        sinks: mx.array | None = None,
        softcap: float | None = None,
        latent: bool = False,
    ) -> mx.array:
        if type(keys) is Update and type(values) is Values and values.update is keys:
            run, layer, new = keys.run, keys.layer, keys.new
            step, window = run.step, run.retentions[layer].window
            plain = type(mask) is CausalMask and mask.window in (None, window)
            if layer in run.habits.chunked_layers:  # Their first chunk is plainly causal.
                plain = max(run.offsets) + step.n_tokens <= window
            if queries.shape[2] == step.n_tokens and (
                plain or is_causal(mask, window, step.n_tokens)
            ):
                keys.new, keys.uses = None, keys.uses + 1
                keys, values = new or (None, None)
                out = step.attend(
                    layer,
                    queries,
                    keys,
                    values,
                    scale=scale,
                    softcap=softcap,
                    sinks=sinks,
                    latent=latent,
                )
                if new and layer in run.quarters:
                    mx.async_eval(out)
                return out
            stored = new is None and keys.arrays is None
            if stored and (n_lacking := step.n_tokens - queries.shape[2]) > 0:
                # Only attend() shows queries their recent tokens, and it takes one for each token.
                padded = mx.pad(queries, [(0, 0), (0, 0), (n_lacking, 0), (0, 0)])
                out = attention(padded, keys, values, cache, scale, mask, sinks, softcap, latent)
                return out[:, :, n_lacking:]
        mask = mask.for_last(queries.shape[2]) if isinstance(mask, CausalMask) else mask
        return stock(queries, fetched(keys), fetched(values), cache, scale, mask, sinks)

    attention.__module__ = stock.__module__  # It tells which host a model is written for.
    return attention


@dataclass
class Routing:
    """Attention in the files that define a model. Other caches pass through untouched."""

    stock: Callable[..., mx.array]
    files: list[ModuleType]

    @classmethod
    def of(cls, model: Any, host: Host) -> "Routing":
        names = {kind.__module__ for part in model.modules() for kind in type(part).__mro__}
        known = host.attention, routed(host.attention)
        files = [file for file in map(sys.modules.get, names) if getattr(file, _NAME, 0) in known]
        return cls(host.attention, [*filter(None, files)])

    def __post_init__(self) -> None:
        for file in self.files:
            _users[file] += 1
            setattr(file, _NAME, routed(self.stock))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Routing":
        return Routing(self.stock, self.files)

    def undo(self) -> None:
        for file in self.files:
            _users[file] -= 1
            if not _users[file] and getattr(file, _NAME) is routed(self.stock):
                setattr(file, _NAME, self.stock)
