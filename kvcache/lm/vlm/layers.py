"""What mlx-vlm asks of a layer beyond what mlx-lm does."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from mlx_vlm.models import cache as stock

from ...errors import KVCacheError
from ...model.cache import ModelCache
from .. import callers, layers


def refuse_drafter(*_: Any) -> NoReturn:
    raise KVCacheError(
        "mlx-vlm's drafters work on the insides of its own caches, so they cannot run on an "
        "attached model. Leave `draft_model` out, or call kvcache.lm.detach(model) first."
    )


class _ForVlm(layers.Listed):
    start_speculation = refuse_drafter

    def is_trimmable(self) -> bool:
        """A PromptCacheState starts afresh at a no, and takes a yes to mean any distance."""
        cache, distance = self.model_cache, callers.vlm_trim_distance()
        return super().is_trimmable() and (distance is None or cache.can_trim(distance))

    def to_batch(self, left_padding: Sequence[int]) -> Any:
        """An empty row for each, whose calls begin with so many columns of padding."""
        cache = self.model_cache
        self._once("to_batch", tuple(left_padding), lambda: _to_batch(cache, left_padding))
        return self

    @property
    def _offset(self) -> int:
        """Where models cut the prompt's arrays, which a trace is never given."""
        run = self.model_cache.current
        if run is not None and run.offsets is None:
            if not run.runner.brings_positions:
                raise KVCacheError("The model reads how many tokens its cache holds.")
            return 0
        return max(self.held() if run is None else run.offsets)

    def prefix_cache_snapshot(self) -> Any:
        """For APCManager, and BatchGenerator.suspend(). It shares the cache's memory."""
        if callers.vlm_stores_on_disk():
            raise KVCacheError(
                "An APCManager cannot write an attached model's caches to its disk. Make it "
                "without `disk`, or call kvcache.lm.detach(model) first."
            )
        return copy.copy(self)

    def prefix_cache_restore(self, snapshot: Any) -> None:
        vars(self).update(vars(copy.copy(snapshot)))

    def prefix_cache_merge(self, rows: Sequence[Any], prefix_lens: Any) -> Any:
        return self.merge(rows)


def _to_batch(cache: ModelCache, left_padding: Sequence[int]) -> None:
    if any(left_padding) and not cache.runner.holds_all:
        kept = ", ".join(sorted(set(cache.runner.setup.kept)))
        raise KVCacheError(
            f"The model keeps its own {kept}, which stores padding where kvcache does not. Make "
            "the BatchGenerator with prefill_batch_size=1, or call kvcache.lm.detach(model) first."
        )
    cache.select([0] * len(left_padding))
    cache.batched = True
    cache.expect_left_padding(left_padding)


class KVCacheLayer(_ForVlm, layers.KVCacheLayer):
    @property
    def extract(self) -> Callable[[int], Any]:
        """A model that finds this in a pass takes the batch apart, to get rid of its padding."""
        if self.model_cache.current is not None:
            raise AttributeError("A row cannot be extracted while the model runs.")
        return super().extract

    @property
    def preserve_auxiliary_kv_state(self) -> NoReturn:
        """Only the schemes that would otherwise pass over this layer in silence ask for it."""
        raise ValueError(
            "kvcache has its own formats, and no TurboQuant. Pass kv_bits=8 or 4 with the uniform "
            "scheme, or attach the model with `key_bits` and `value_bits`."
        )


class StateLayer(_ForVlm, layers.StateLayer, stock.ArraysCache):
    stock_class = stock.ArraysCache
    lengths, state = stock.ArraysCache.lengths, stock.ArraysCache.state


class CacheList(layers.LayerList, stock.CacheList):
    pass
