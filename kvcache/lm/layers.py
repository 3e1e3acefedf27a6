"""kvcache's layers, with the methods that mlx-lm and mlx-vlm call on their own caches.

They make each change layer by layer. The first layer to be asked makes it for all of them, and
the others then get the same result.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import takewhile
from operator import sub
from typing import Any, ClassVar, NamedTuple, NoReturn, Self, TypeVar

import mlx.core as mx

from ..cache import LayerView
from ..errors import RollbackError, StepError
from ..model.cache import ModelCache
from ..model.host import leaves
from ..model.layers import AttentionLayer, LayerCache, RecurrentLayer
from ..model.recurrent.history import Sizes
from ..spec.arguments import integer, one_each, plain
from . import callers
from .files import Saved, loaded

T = TypeVar("T")
_CHANGES = ("trim", "filter", "extend", "offset")


class _Round(NamedTuple):
    """A call that some layers have made, and others have yet to."""

    name: str
    argument: Hashable
    waiting: set[int]
    result: Any


class Listed(LayerCache):
    def _once(self, name: str, argument: Hashable, action: Callable[[], T], n_layers: int = 0) -> T:
        cache, changes = self.model_cache, name in _CHANGES
        rounds: list[_Round] = cache.scratch.setdefault("rounds", [])
        owed = [found for found in rounds if self.index in found.waiting]
        joined = next((found for found in owed if found[:2] == (name, argument)), None)
        skipped = next((found for found in owed if found.name in _CHANGES), None)
        if joined is None and changes and skipped:
            raise StepError(
                f"One layer was given {skipped.name}({skipped.argument}) and another "
                f"{name}({argument}). A model's layers change together, so give them all the same."
            )
        # What was taken before a change is not for a layer that has had the change.
        for found in takewhile(lambda found: found is not joined, owed if changes else ()):
            if found.name not in _CHANGES:
                found.waiting.discard(self.index)
        if joined is None:
            others = {*range(n_layers or cache.n_layers)} - {self.index}
            rounds.append(joined := _Round(name, argument, others, action()))
            if changes:
                cache.scratch = {"rounds": rounds}
        joined.waiting.discard(self.index)
        rounds[:] = [found for found in rounds if found.waiting]
        return joined.result

    def is_trimmable(self) -> bool:
        """LRUPromptCache would take a yes to mean any distance, so it is asked which it wants."""
        cache, distance = self.model_cache, callers.stock_trim_distance()
        if distance is None or cache.slots.of_layer:
            return distance is None
        return cache.kv.trimmable == cache.offsets or cache.can_trim_keys(distance)

    def _of(self, cache: ModelCache) -> Self:
        return type(self)(cache, self.index)

    def __copy__(self) -> Self:
        other = self._of(self._once("copy", None, self.model_cache.copy))
        vars(other).update(vars(self), model_cache=other.model_cache)
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if not memo:  # By itself, and not as a part of a list.
            return self.__copy__()
        if (key := id(self.model_cache)) not in memo:
            memo[key] = self.model_cache.copy()
        other = self._of(memo[key])
        vars(other).update(vars(self), model_cache=memo[key])
        return other

    def trim(self, n: int) -> int:
        """Exact, or RollbackError. mlx-lm ignores what this returns, so it cannot trim less."""

        def trim_all() -> int:
            cache = self.model_cache
            if (count := min(integer("n", n, 0), *cache.offsets)) or n:
                cache.require_whole(f"be trimmed by {n:,}")
            cache.trim(count)
            return count

        return self._once("trim", n, trim_all)

    def _assigned_offset(self) -> _Round | None:
        rounds = self.model_cache.scratch.get("rounds", ())
        return next((r for r in rounds if r.name == "offset" and self.index in r.waiting), None)

    def held(self) -> Sequence[int]:
        """Until it is assigned its own, a layer shows its old offset: `-= n` must trim once."""
        found = self._assigned_offset()
        return super().held() if found is None else found.result

    def _assign_offset(self, offset: Any) -> None:
        cache, held = self.model_cache, self.held()
        if cache.current is not None:
            raise AttributeError("A model cannot change a kvcache layer's `offset` while it runs.")
        given = one_each("offset", plain(offset), cache.n_rows, "row")
        wanted = [integer("offset", n, 0) for n in given]
        if wanted == list(held):
            return

        def trim_all() -> Sequence[int]:
            if min(counts := [*map(sub, cache.offsets, wanted)]) < 0:
                raise ValueError(
                    f"The cache holds {cache.offsets} tokens, so its `offset` cannot become "
                    f"{wanted}. A lower one trims. To go forward, feed the tokens, or keep a "
                    "kvcache.lm.fork() from before the trim."
                )
            self._require_way_back(max(counts))
            cache.trim(counts)
            return held

        self._once("offset", tuple(wanted), trim_all)

    def _require_way_back(self, n: int) -> None:
        pass

    def prepare(
        self, *, left_padding: Any = None, lengths: Any = None, right_padding: Any = None
    ) -> None:
        if left_padding is not None and any(plain(left_padding)):
            raise ValueError("kvcache stores no padding. Pad on the right, and pass `lengths`.")
        self.model_cache.expect_padding(plain(lengths))

    def finalize(self) -> None:
        self.model_cache.expect_padding(None)

    def filter(self, batch_indices: Any) -> None:
        rows = tuple(plain(batch_indices))
        self._once("filter", rows, lambda: self.model_cache.select(rows))

    def extend(self, other: Any) -> None:
        cache, (theirs,) = self.model_cache, _model_caches([other])
        self._once("extend", id(theirs), lambda: cache.become(cache.rows() + theirs.rows()))

    def extract(self, idx: int) -> Self:
        return self._of(self._once("extract", idx, lambda: self.model_cache.fork([idx])))

    @classmethod
    def merge(cls, layers: Sequence[Any]) -> Self:
        caches, first = _model_caches(layers), layers[0]
        ids, n_layers = tuple(map(id, caches)), min(cache.n_layers for cache in caches)
        joined = first._once("merge", ids, lambda: ModelCache.join(caches), n_layers)  # noqa: SLF001
        return cls(joined, first.index)


def _model_caches(layers: Sequence[Any]) -> list[ModelCache]:
    for layer in layers:
        if not isinstance(layer, LayerCache):
            raise TypeError(
                f"A batch cannot mix kvcache's layers with a stock {type(layer).__name__}. Make "
                "every cache in it after attach(), or every one before."
            )
    return [layer.model_cache for layer in layers]


def model_caches_in(caches: Sequence[Any]) -> list[ModelCache]:
    return [*dict.fromkeys(c.model_cache for c in leaves(caches) if isinstance(c, LayerCache))]


class _Copied(mx.array):
    """A layer's keys or values. On a stock cache, writing to them would change the cache."""

    def __setitem__(self, *_: Any) -> NoReturn:
        raise TypeError(
            "These are a copy of the layer's tokens, so writing to them would change nothing. To "
            "change the cache, trim it and feed it again. For an array of your own, use mx.array()."
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __setitem__


def _refuse(name: str) -> Callable[[Any, Any], NoReturn]:
    def setter(layer: Any, value: Any) -> NoReturn:
        raise AttributeError(
            f"A kvcache layer's `{name}` cannot be assigned. To go back, call trim() or lower its "
            "`offset`, or keep a kvcache.lm.fork() of the list and go on from that."
        )

    return setter


class KVCacheLayer(Listed, AttentionLayer):
    offset: Any = vars(AttentionLayer)["offset"].setter(Listed._assign_offset)  # noqa: SLF001
    # A stock ring's. They cannot be read either, and hasattr() says so.
    _idx, max_size = property(None, _refuse("_idx")), property(None, _refuse("max_size"))
    meta_state = property(None, _refuse("meta_state"))

    @property
    def view(self) -> LayerView:
        return self.model_cache.shape.views[self.index]

    def _side(self, side: int) -> mx.array | None:
        return None if self.empty() else _Copied(self.model_cache.kv.read(self.index)[side])

    keys = property(lambda self: self._side(0), _refuse("keys"))
    values = property(lambda self: self._side(1), _refuse("values"))
    state = property(lambda self: Saved(self, ticket=self.view.state), _refuse("state"))

    @property
    def nbytes(self) -> int:
        return self.view.nbytes

    def to_quantized(self, group_size: int = 64, bits: int = 4) -> "KVCacheLayer":
        """The host's `kv_bits`. The group size is the format's own, and bits once chosen stay."""
        if not self.model_cache.shape.quantized:
            self.model_cache.quantize(bits)
        return self

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "KVCacheLayer":
        return cls(*loaded(state))

    def __repr__(self) -> str:
        return f"<layer {self.index} of {self.model_cache.kv!r}>"


class StateLayer(Listed, RecurrentLayer):
    """Each host's entry has a subclass, which is one of its ArraysCaches too."""

    stock_class: ClassVar[Any]
    offset: Any = vars(RecurrentLayer)["offset"].setter(Listed._assign_offset)  # noqa: SLF001

    @property
    def nbytes(self) -> int:
        """The first layer counts what all of them keep for a trim."""
        state = self.model_cache.state
        kept = Sizes.of(state).of_histories(state.histories) if self.slots[0] == 0 else 0
        return sum(x.nbytes for x in self[:] if x is not None) + kept

    def is_trimmable(self) -> bool:
        return not self.model_cache.loose and super().is_trimmable()

    def trim(self, n: int) -> int:
        self._require_way_back(n)
        return super().trim(n)

    def _require_way_back(self, n: int) -> None:
        cache = self.model_cache
        if cache.loose and n > 0 and (cache.slots.stand_in or n < max(cache.offsets)):
            raise RollbackError(
                f"The recurrent state cannot go back {n:,} tokens: it was last written outside the "
                "attached model's own call. Make a new cache, and call the model itself."
            )

    def prepare(self, **padding: Any) -> None:
        super().prepare(**padding)
        # A pass that kvcache does not follow needs these, as on a stock cache.
        lengths = padding.get("lengths")
        self.lengths = None if lengths is None else mx.array(lengths)

    def finalize(self) -> None:
        super().finalize()
        self.lengths = None

    def extend(self, other: Any) -> None:
        if isinstance(other, StateLayer):
            super().extend(other)
            return
        # One from a file of an older release. The model's next pass takes the batch over again.
        own = self.stock_class(0)
        own.cache = list(self.cache)
        own.extend(other)
        self.__class__, self.__dict__ = self.stock_class, vars(own)

    @classmethod
    def merge(cls, layers: Sequence[Any]) -> Any:
        if all(isinstance(layer, StateLayer) for layer in layers):
            return super().merge(layers)
        return cls.stock_class.merge(layers)

    @property
    def state(self) -> tuple[list[Any], Any, Any]:
        """As ArraysCache's, but a file's account of the layers stands in for the left padding."""
        return list(self.cache), Saved(self), self.lengths

    @state.setter
    def state(self, state: Sequence[Any]) -> None:
        self.cache, self.lengths = state[0], state[2]

    @classmethod
    def from_state(cls, state: Sequence[Any]) -> "StateLayer":
        layer = cls(*loaded(state[1]))
        layer.model_cache.state.arrays[layer.slots[0] : layer.slots[-1] + 1] = state[0]
        return layer

    def __repr__(self) -> str:
        return f"<recurrent state beside {self.model_cache.kv!r}>"


class LayerList:
    """For a CacheList with a KVCacheLayer in it. mlx-lm's `kv_bits` passes over the stock one."""

    caches: Sequence[Any]

    def _attention(self) -> KVCacheLayer:
        return next(cache for cache in leaves(self.caches) if isinstance(cache, KVCacheLayer))

    @property
    def offset(self) -> int | mx.array:
        return self._attention().offset

    def to_quantized(self, group_size: int = 64, bits: int = 4) -> "LayerList":
        self._attention().to_quantized(group_size, bits)
        return self

    def extract(self, idx: int) -> "LayerList":
        return type(self)(*(cache.extract(idx) for cache in self.caches))
