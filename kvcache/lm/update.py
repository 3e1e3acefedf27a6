"""What a layer returns in place of its keys and values while attention is routed."""

from typing import Any

import mlx.core as mx

from ..errors import KVCacheError
from ..spec.retention import retention_of
from .group import Group
from .masks import dense


class Update:
    """One layer's new tokens, on their way to attention."""

    __slots__ = ("arrays", "group", "keys", "layer", "lengths", "stored", "uses", "values")

    def __init__(self, group: Group, layer: int, keys: mx.array, values: mx.array) -> None:
        self.group, self.layer, self.keys, self.values = group, layer, keys, values
        self.lengths = group.stops and group.real_lengths(keys.shape[2])
        self.stored = False
        self.uses = 0
        self.arrays: tuple[mx.array, mx.array] | None = None

    def attend(
        self,
        queries: mx.array,
        scale: float | None = None,
        sinks: mx.array | None = None,
        softcap: float | None = None,
        latent: bool = False,
    ) -> mx.array:
        """KVCache.attend(), which stores the tokens unless that has been done."""
        group = self.group
        keys, values = (None, None) if self.stored else (self.keys, self.values)
        self.stored = True
        self.uses += 1
        # Spelled out, since a call with * or ** is slower, and every layer makes this one.
        out = group.cache.attend(
            self.layer,
            queries,
            keys,
            values,
            scale=scale,
            lengths=self.lengths,
            softcap=softcap,
            sinks=sinks,
            latent=latent,
        )
        # Submitting puts new recurrent state beside the old, a copy that rollback=0 rules out.
        due = self.layer in group.quarters and keys is not None
        if due and (group.rollback or not group.seating.slots):
            mx.async_eval(out)
        return out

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


def fetched(x: Any) -> Any:
    """The array that a stand-in stands for. Anything else is returned as it is."""
    return x.update.fetch()[x.side] if type(x) is StandIn else x
