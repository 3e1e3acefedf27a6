"""The one KVCache behind a model's list of per-layer caches."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import mlx.core as mx

from ..cache import KVCache
from ..errors import StepError
from ..spec.layout import check_bits

T = TypeVar("T")


class Group:
    """mlx-lm copies caches freely, and often only to throw most of the copy away. So copies of a
    group share one KVCache until one of them changes it.
    """

    def __init__(
        self, cache: KVCache, batched: bool = False, sharers: "weakref.WeakSet[Group] | None" = None
    ) -> None:
        self._hold(cache, sharers)
        self.batched = batched
        """Whether mlx-lm expects offsets as an array."""
        self.routed = False
        """Whether the running model's attention comes to routing.py."""
        self.reused_layers: frozenset[int] = frozenset()
        """Layers whose keys later layers attend to as well."""
        self.mask_rank = 4
        self.masks_wider_than_a_ring = False
        self.fetched: dict[int, Any] = {}
        """What update_and_fetch() returned for those layers in this step."""
        self.deferred: Any = None
        """The latest update that was left for attention to store."""
        self._attachment: Callable[[], Any] = lambda: None
        self.hides_trim = False
        self.stops: list[int] | None = None
        """While a padded prompt is fed, the offset at which each row's real tokens end."""
        self._offsets: tuple[Any, Any] = None, None
        self._round: tuple[Hashable, set[int], Any] | None = None

    def _hold(self, cache: KVCache, sharers: "weakref.WeakSet[Group] | None" = None) -> None:
        self.cache = cache
        options = cache.options
        self.layers = [cache.layer(i) for i in range(options["n_layers"])]
        self.quantized = bool(options["key_bits"] or options["value_bits"])
        self._sharers = weakref.WeakSet() if sharers is None else sharers
        self._sharers.add(self)

    def _replace(self, cache: KVCache) -> None:
        self._sharers.discard(self)
        self._hold(cache)

    @property
    def attachment(self) -> Any:
        """That of the model which this group is known to fit. A stored prompt must not keep it."""
        return self._attachment()

    @attachment.setter
    def attachment(self, attachment: Any) -> None:
        self._attachment = weakref.ref(attachment)

    @property
    def pooled(self) -> bool:
        return self.cache.pool is not None

    @property
    def n_rows(self) -> int:
        return len(self.layers[0].offsets)

    def rows(self, rows: Sequence[int] | None = None) -> list[tuple[KVCache, int]]:
        return [(self.cache, row) for row in (range(self.n_rows) if rows is None else rows)]

    def owned(self) -> KVCache:
        """The cache, for changing."""
        self._round = None
        if len(self._sharers) > 1:
            self._replace(KVCache.from_rows(self.rows()))
        return self.cache

    def abandon(self) -> None:
        """Let go of the cache now, although something that will never use it holds this group."""
        self._sharers.discard(self)
        del self.cache, self.layers

    def copy(self, batched: bool) -> "Group":
        if self.cache.mid_step:
            raise StepError(
                "The cache cannot be copied in mid-step. Call trim(0) to return to the last whole "
                "step."
            )
        return self.derive(Group(self.cache, batched, self._sharers))

    def derive(self, other: "Group") -> "Group":
        other.reused_layers, other.mask_rank = self.reused_layers, self.mask_rank
        other._attachment = self._attachment  # noqa: SLF001
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        other = self.copy(self.batched)
        other.stops = self.stops
        return other

    def once(self, layer: int, call: Hashable, action: Callable[[], T]) -> T:
        """mlx-lm makes each change layer by layer. The first layer makes it for all of them."""
        if self._round is not None and self._round[0] == call and layer in self._round[1]:
            _, waiting, result = self._round
        else:
            result, waiting = action(), set(range(len(self.layers)))
        waiting.discard(layer)
        self._round = (call, waiting, result) if waiting else None
        return result

    def trim(self, n: int) -> int:
        n = min(n, *self.cache.offsets)
        if n or self.cache.mid_step:
            self.owned().trim(n)
        return n

    def can_trim(self, n: int) -> bool:
        """For a group of one row."""
        keep = min(layer.keep if layer.window else 2**62 for layer in self.layers)
        return n <= self.cache.trimmable[0] or 0 <= self.cache.offsets[0] - n <= keep

    def select(self, rows: Sequence[int]) -> None:
        if list(rows) != list(range(self.n_rows)):
            self._replace(KVCache.from_rows(self.rows(rows)))

    def extend(self, other: "Group") -> None:
        self._replace(KVCache.from_rows(self.rows() + other.rows()))

    def extract(self, row: int) -> "Group":
        if self.n_rows == 1 and not self.pooled:
            return self.copy(batched=False)
        other = self.derive(Group(KVCache.from_rows(self.rows([row]))))
        other.reserve_to(None)
        return other

    def reserve_to(self, stop: int | None) -> None:
        """On a pool, guarantee room up to offset `stop`, or with None withdraw the guarantee."""
        if self.pooled:
            cache = self.cache if stop is None else self.owned()
            cache.pool.reserve(cache, max((stop or 0) - min(cache.offsets), 0))

    @staticmethod
    def merge(groups: Sequence["Group"]) -> "Group":
        if len(groups) == 1:
            return groups[0].copy(batched=True)
        cache = KVCache.from_rows([row for group in groups for row in group.rows()])
        return groups[0].derive(Group(cache, batched=True))

    def quantize(self, bits: int) -> None:
        if check_bits("kv_bits", bits) and self.pooled:
            raise ValueError(
                f"A pooled cache cannot turn to kv_bits={bits} part-way. Attach the model with "
                f"key_bits={bits} and value_bits={bits} instead."
            )
        self._replace(self.cache.quantized(bits, bits))

    def expect_padding(self, lengths: Sequence[int] | None) -> None:
        """The next calls feed these many real tokens to each row, then padding. None ends that."""
        offsets = self.cache.offsets
        self.stops = None if lengths is None else [*map(int.__add__, offsets, lengths)]

    def real_lengths(self, n_tokens: int) -> list[int] | None:
        if self.stops is None:
            return None
        offsets = self.cache.offsets
        return [min(n_tokens, stop - n) for stop, n in zip(self.stops, offsets, strict=True)]

    def on_device(self, held: tuple[int, ...]) -> mx.array:
        """Offsets as an array, which all layers of a step share."""
        if self._offsets[0] != held:
            self._offsets = held, mx.array(held)
        return self._offsets[1]
