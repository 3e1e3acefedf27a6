"""A layer of a model cache, as an override sees it."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..attention import routed
from ..host import Host
from ..layers import fetched
from ..masks import CausalMask, dense

MOST_FUSED = 64  # tokens: such calls are not bound by arithmetic, so they always attend()


class LayerHistory:
    """The History of a layer whose attention is routed."""

    def __init__(self, layer: Any, host: Host) -> None:
        self._layer, self._attention, self.offset = layer, routed(host.attention), layer.offset
        self._run = layer.model_cache.current

    def _mask(self, n_tokens: int) -> CausalMask:
        run = self._run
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
        if n_new <= MOST_FUSED:
            return False
        recent = self._layer.model_cache.shape.recent  # Only attend() shows queries those tokens.
        return not recent and cheaper(module, n_new, self._layer.size())


class IndexedHistory(LayerHistory):
    """The SparseHistory of a layer. No code of the host's can read one, so it serves every call."""

    _chosen: mx.array | None = None

    def choose(self, queries: mx.array, rows: mx.array, k: int, block: int = 1, **how: Any) -> None:
        layer, run, n_tokens = self._layer, self._run, rows.shape[2]
        if run is None:  # The call comes by way of an inner module.
            cache = layer.begin_alone(len(rows))
            self._calls, self._more = cache.kv, {"lengths": cache.real_lengths(n_tokens)}
        else:
            self._calls, self._more = layer.begin(n_tokens), {}
        offsets = layer.held() if run is None else run.offsets  # A trace has none.
        if offsets and max(offsets) + n_tokens <= k * block:
            summarize = how.get("summarize")
            self._calls.append_index(layer.index, rows, summarize=summarize, **self._more)
        else:
            how |= self._more | {"block": block}
            self._chosen = self._calls.choose(layer.index, queries, rows, k, **how)
            self._more["block"] = block

    def group_positions(self) -> mx.array | None:
        return self._run and self._run.group_positions

    def attend(
        self, queries: mx.array, keys: mx.array, values: mx.array, scale: Any = None, **how: Any
    ) -> mx.array:
        index, chosen, how = self._layer.index, self._chosen, how | self._more | {"scale": scale}
        if chosen is None:
            out = self._calls.attend(index, queries, keys, values, **how)
        else:
            out = self._calls.attend_chosen(index, queries, keys, values, chosen, **how)
        if self._run and index in self._run.quarters:
            mx.async_eval(out)
        return out

    def extend(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array, CausalMask]:
        mask = self._mask(keys.shape[2])
        blocks = self._calls.extend(self._layer.index, keys, values)
        return *dense(blocks, mask.retention, mask.offsets, keys, values), mask

    def extends(self, module: Any, n_new: int, cheaper: Callable[[Any, int, int], bool]) -> bool:
        reads_all = self._chosen is None and self._run is not None
        return reads_all and super().extends(module, n_new, cheaper)
