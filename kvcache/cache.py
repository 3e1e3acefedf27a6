"""KVCache, the class that users hold."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import mlx.core as mx

from . import targets
from .errors import KVCacheError, TrimPastStartError
from .files import saved as files
from .files import snapshot
from .spec.arguments import index, integer, one_each, plain, show_bytes
from .spec.device import refuse_transforms
from .spec.formats import dtype_name
from .spec.layout import MAX_ROWS, Layout, PerLayer, PerLayerOrNone
from .spec.lengths import SequenceLengths
from .spec.origin import Origin
from .spec.retention import MAX_TOKENS
from .step import sparse
from .step.call import gather
from .step.planner import Planner
from .step.step import Extended, Step
from .storage.contiguous import ContiguousStore
from .storage.store import Store

T = TypeVar("T")
Lengths = int | Sequence[int] | mx.array | None


class PoolLike(Protocol):
    """What a cache asks of the Pool that it is loaded into."""

    def _store_for(
        self, saved: snapshot.Snapshot, target: str | None
    ) -> tuple[Store, snapshot.Snapshot]: ...


class KVCache:
    """The attention keys and values of a decoding loop, stored and read in place.

    Arrays are `[batch, heads, tokens, head_dim]`. A *step* gives every layer the same new tokens.

        >>> cache = KVCache(n_layers=1, n_kv_heads=2, head_dim=64, window=128)
        >>> keys = values = mx.ones((1, 2, 5, 64))
        >>> cache.attend(0, mx.ones((1, 8, 5, 64)), keys, values).shape
        (1, 8, 5, 64)
        >>> cache.trim(2)
        >>> cache.offsets
        [3]

    Args:
        n_layers, n_kv_heads, head_dim: The model's shape.
        capacity: The most tokens per row in a global layer.
        window: None for global layers, or how many tokens a sliding layer sees.
        keep: First tokens that a sliding layer never evicts. They count in the window.
        rollback: How far trim() can always go below the highest offset reached.
        reserve: Start with room for this many tokens and grow. None allocates everything now.
        value_dim: The size of a value, if not `head_dim`.
        key_bits, value_bits: 8 or 4 to quantize that side.
        recent: With bits, each query sees so many of its newest tokens as they were given.
        index_dim: The size of a sparse layer's index rows, which choose() scores.
        index_group: How many tokens share one index row.
        target: "metal", "cuda" or "ops". By default $KVCACHE_TARGET, or else the best one here.

    `n_kv_heads`, `head_dim`, `value_dim`, `window`, `keep` and `index_dim` also take one entry
    per layer.
    """

    metadata: dict[str, str]
    """What save() stores by default, and what load() found."""
    checkpoint: list[mx.array] | None = None
    """From a Pool with `checkpoints`: the arrays that were valid where open() left off."""
    _pool: PoolLike | None = None
    _consumed_by = ""

    def __init__(
        self,
        *,
        n_layers: int,
        n_kv_heads: PerLayer,
        head_dim: PerLayer,
        capacity: int = 8192,
        window: PerLayerOrNone = None,
        keep: PerLayer = 0,
        rollback: int = 16,
        reserve: int | None = None,
        batch_size: int = 1,
        dtype: mx.Dtype = mx.bfloat16,
        value_dim: PerLayerOrNone = None,
        key_bits: int | None = None,
        value_bits: int | None = None,
        recent: int | None = None,
        index_dim: PerLayerOrNone = None,
        index_group: int = 1,
        target: str | None = None,
    ) -> None:
        layout = Layout(
            n_layers=n_layers,
            n_kv_heads=n_kv_heads,
            head_dim=head_dim,
            value_dim=value_dim,
            window=window,
            keep=keep,
            rollback=rollback,
            dtype=dtype,
            key_bits=key_bits,
            value_bits=value_bits,
            recent=recent,
            index_dim=index_dim,
            index_group=index_group,
        )
        capacity = integer("capacity", capacity, 1, MAX_TOKENS)
        reserve = None if reserve is None else integer("reserve", reserve, 1)
        n_rows = integer("batch_size", batch_size, 1, MAX_ROWS)
        store = _contiguous_store(layout, target, n_rows, capacity, reserve)
        self._set_up(
            store,
            SequenceLengths.empty([spec.retention for spec in layout.layers], n_rows),
            capacity,
        )

    @classmethod
    def _of(
        cls, store: Store, seq_lens: SequenceLengths, capacity: int, pool: PoolLike | None
    ) -> "KVCache":
        cache = cls.__new__(cls)
        cache._pool = pool
        cache._set_up(store, seq_lens, capacity)
        return cache

    def _set_up(self, store: Store, seq_lens: SequenceLengths, capacity: int) -> None:
        self._live_store: Store | None = store
        self._seq_lens = seq_lens
        self._layout = store.layout
        self._planner = Planner(store, seq_lens, capacity)
        self.metadata = {}

    @property
    def _store(self) -> Store:
        if self._live_store is None:
            raise KVCacheError(
                f"This cache was consumed by {self._consumed_by}. To go on using a cache, pass "
                "a fork() of it instead."
            )
        return self._live_store

    def _consume(self, by: str) -> Store:
        store, self._live_store, self._consumed_by = self._store, None, by
        del self._planner  # It holds the store.
        return store

    @property
    def options(self) -> dict[str, Any]:
        """The shape and format, as the arguments of KVCache or Pool that give the same."""
        return self._layout.options()

    @property
    def pool(self) -> Any:
        """The Pool that this cache draws from, or None."""
        return self._pool

    @property
    def mid_step(self) -> bool:
        """Whether a step is unfinished, or was interrupted."""
        return self._seq_lens.mid_step

    @property
    def state_bytes(self) -> int:
        """Recurrent state that the caller holds beside this cache. Set it for Pool.stats()."""
        return self._store.state_bytes

    @state_bytes.setter
    def state_bytes(self, n_bytes: int) -> None:
        self._store.state_bytes = integer("state_bytes", n_bytes, 0)

    @property
    def origins(self) -> list[Origin | None]:
        """Per row, which weights made it. A pool keeps these up to date, and files carry them."""
        return self._store.origins

    @property
    def offsets(self) -> list[int]:
        """Per row, the tokens that every layer has had. It stays put during a step."""
        self._store  # noqa: B018
        return list(self._seq_lens.offsets)

    @property
    def trimmable(self) -> list[int]:
        """Per row, the most that trim() can take. Going to `keep` tokens or fewer works too."""
        self._store  # noqa: B018
        return self._seq_lens.trimmable()

    @property
    def capacity(self) -> int:
        """The most tokens per row in a global layer. Assign to it to change it."""
        self._store  # noqa: B018
        return self._planner.capacity

    @capacity.setter
    def capacity(self, capacity: int) -> None:
        held = max(max(layer_lens.held) for layer_lens in self._seq_lens.distinct())
        least = 1 if self._layout.first_global is None else max(held, 1)
        capacity = integer("capacity", capacity, least, MAX_TOKENS)
        self._store.extend_to(capacity)
        self._planner.forget()
        self._planner.capacity = capacity

    @property
    def nbytes(self) -> int:
        """The storage allocated now. On a pool, the pages that this cache pins."""
        return self._store.nbytes

    @property
    def target(self) -> str:
        return self._store.target.name

    @property
    def target_reason(self) -> str:
        """Why an automatic choice took "ops" over the kernels, or "" if it did not."""
        return targets.reason_for(self._store.target)

    @property
    def state(self) -> list[mx.array]:
        """Arrays whose evaluation finishes all pending work. Their contents mean nothing."""
        return self._store.tickets()

    def __repr__(self) -> str:
        if self._live_store is None:
            return f"<KVCache consumed by {self._consumed_by}>"
        options = self._layout.options()
        options["dtype"] = dtype_name(options["dtype"])
        if options["value_dim"] == options["head_dim"]:
            del options["value_dim"]
        if options["window"] is None and not self._layout.recent:
            del options["rollback"]
        if self._layout.first_global is not None:
            options["capacity"] = self.capacity
        options |= {"offsets": self.offsets, "target": self.target}
        shown = ", ".join(f"{name}={value}" for name, value in options.items() if value)
        unfinished = ", mid-step" if self._seq_lens.mid_step else ""
        return f"KVCache({shown}, {show_bytes(self.nbytes)}{unfinished})"

    def prepare(self, lengths: Lengths, padded_to: int | None = None) -> Step:
        """Begin a step of so many new tokens: one number, or one per row.

        Its arrays are as long as the longest row, or `padded_to`. If there is no room, this raises
        CacheOverflowError and changes nothing. No later call of the step can run out of room.
        """
        self._store  # noqa: B018
        return self._planner.prepare(lengths, padded_to)

    def append(self, layer: int, keys: mx.array, values: mx.array, lengths: Lengths = None) -> None:
        """Store `[batch, n_kv_heads, tokens, dim]` keys and values.

        `lengths` gives the real tokens in each row; the rest are padding, on the right.
        """
        self._store  # noqa: B018
        self._planner.call(Step.append, layer, (keys, values), lengths, {})

    def attend(
        self,
        layer: int,
        queries: mx.array,
        keys: mx.array | None = None,
        values: mx.array | None = None,
        *,
        scale: float | None = None,
        lengths: Lengths = None,
        softcap: float | None = None,
        sinks: mx.array | None = None,
        latent: bool = False,
    ) -> mx.array:
        """Append `keys` and `values`, and give causal attention over what the layer holds.

        `queries` is `[batch, query heads, tokens, head_dim]`, and the result has its dtype. With
        no keys, the queries stand at the layer's newest positions. Padded queries give zeros.
        `scale` defaults to `head_dim ** -0.5`. `softcap` turns a score s into
        `softcap * tanh(s / softcap)`. `sinks` holds one logit per query head, which joins the
        softmax without a value.

        With `latent`, a query is `head_dim + value_dim` long and meets each key and value side by
        side, and the result is a weighted sum of the keys. That is multi-head latent attention,
        with the latent stored as the key and the rotary part as the value.
        """
        self._store  # noqa: B018
        how = {"scale": scale, "softcap": softcap, "sinks": sinks, "latent": latent}
        return self._planner.call(Step.attend, layer, (queries, keys, values), lengths, how)

    def append_index(
        self,
        layer: int,
        rows: mx.array,
        *,
        summarize: sparse.Summarize | None = None,
        lengths: Lengths = None,
    ) -> None:
        """Store a sparse layer's index rows, `[batch, 1, tokens, index_dim]`: see choose()."""
        stores = sparse.index_write(self._store.layout, len(self._seq_lens.offsets), layer, rows)
        how = {"summarize": summarize}
        self._planner.call(Step.append_index, layer, (rows,), lengths, how, stores)

    def choose(
        self,
        layer: int,
        queries: mx.array,
        rows: mx.array,
        k: int,
        *,
        weights: mx.array | None = None,
        block: int | None = None,
        local: int = 0,
        summarize: sparse.Summarize | None = None,
        lengths: Lengths = None,
    ) -> mx.array:
        """Append index `rows`, score the index, and give each query's `k` best blocks of tokens.

        `queries` is `[batch, index heads, tokens, index_dim]`. With `weights`, which broadcast to
        `[batch, index heads, tokens]`, a row scores the weighted sum of the heads' positive
        products, and there is one list. Without, each head makes a list by its own products.
        A `block` of tokens scores what its best row does, and the newest `local` always win.

        The result is `[batch, lists, tokens, k]`, ascending and padded with -1. With an
        `index_group`, blocks are groups, and one more entry names the query's unfinished one.
        `summarize(groups, firsts)` then turns `[batch, 1, tokens, index_group, index_dim]` rows,
        which begin at the `[batch, tokens]` positions, into `[batch, 1, tokens, index_dim]`.
        """
        stores = sparse.index_write(self._store.layout, len(self._seq_lens.offsets), layer, rows)
        how = {"weights": weights, "block": block, "local": local, "summarize": summarize}
        return self._planner.call(Step.choose, layer, (queries, rows, k), lengths, how, stores)

    def attend_chosen(
        self,
        layer: int,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        chosen: mx.array,
        *,
        block: int = 1,
        scale: float | None = None,
        lengths: Lengths = None,
        softcap: float | None = None,
        sinks: mx.array | None = None,
        latent: bool = False,
    ) -> mx.array:
        """attend() on a global layer, where each query reads only the tokens on its list.

        `chosen` holds integers, `[batch, 1 or n_kv_heads, tokens, any]`. Entry e stands for the
        `block` tokens from `e * block`. Negative entries and tokens after the query are ignored.
        """
        stores = index("layer", layer, self._store.layout.n_layers), (keys, values)
        how = {"block": block, "scale": scale, "softcap": softcap, "sinks": sinks, "latent": latent}
        arrays = queries, keys, values, chosen
        return self._planner.call(Step.attend_chosen, layer, arrays, lengths, how, stores)

    def layer(self, layer: int) -> "LayerView":
        """One layer's shape, offsets and state, and a way to attend to its keys by hand."""
        return LayerView(self, index("layer", layer, self._layout.n_layers))

    def run_step(self, forward: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Step.run() for a `forward` that gives every layer its tokens by attend() or append()."""
        self._store  # noqa: B018
        self._seq_lens.require_whole("take more tokens")
        return self._planner.run(forward, args, kwargs)

    def read(self, layer: int, row: int | None = None) -> tuple[mx.array, mx.array]:
        """A snapshot of the keys and values that the layer's newest token sees, oldest first.

        `row` picks one sequence, as a batch of one. Rows of different lengths need it.
        """
        store, seq_lens = self._store, self._seq_lens
        layer = index("layer", layer, store.layout.n_layers)
        if seq_lens.interrupted is not None:
            self._seq_lens.require_whole("be read")
        refuse_transforms()
        first = 0 if row is None else index("row", row, len(seq_lens.offsets))
        held = seq_lens.layers[layer].held[first : None if row is None else first + 1]
        if len(set(map(self._layout.layers[layer].retention.n_seen, held))) > 1:
            raise ValueError(
                f"The rows of layer {layer} hold {list(held)} tokens, which no one array fits. "
                "Pass `row` to read them one by one."
            )
        starts, counts = [max(n - 1, 0) for n in held], [min(n, 1) for n in held]

        def seen_in(layer: int) -> Sequence[mx.array]:
            plan = store.plan(self._layout.kind_of[layer], starts, counts, first_row=first)
            seen = gather(store, store.regions[layer], plan)
            return seen.keys, seen.values

        def copy_out() -> tuple[mx.array, mx.array]:
            sides = seen_in(layer)
            if (ring := self._layout.recent_of.get(layer)) is not None:
                sides = [
                    mx.concatenate([old[:, :, : old.shape[2] - new.shape[2]], new], axis=2)
                    for old, new in zip(sides, seen_in(ring), strict=True)
                ]
            return store.target.detach(sides[0]), store.target.detach(sides[1])

        return store.exclusively(copy_out)

    def trim(self, n: int | Sequence[int]) -> None:
        """Forget the newest `n` tokens (one number, or one per row), exactly.

        Counts from `offsets`, so trim(0) drops an unfinished step. Raises RollbackError, changing
        nothing, if a sliding layer has evicted what the shorter sequence would see.
        """
        offsets = self.offsets
        counts = [integer("n", count, 0) for count in one_each("n", n, len(offsets), "row")]
        for row, (count, offset) in enumerate(zip(counts, offsets, strict=True)):
            if count > offset:
                raise TrimPastStartError(
                    f"Row {row} holds {offset:,} tokens, so {count:,} cannot be trimmed. "
                    "To empty it, call reset()."
                )
        self._rewind([offset - count for offset, count in zip(offsets, counts, strict=True)])

    def reset(self, row: int | None = None) -> None:
        """Empty one row, or all. Like trim(), this drops an unfinished step. Storage stays."""
        offsets = self.offsets
        emptied = range(len(offsets)) if row is None else [index("row", row, len(offsets))]
        self._rewind([0 if i in emptied else offset for i, offset in enumerate(offsets)])

    def _rewind(self, offsets: Sequence[int]) -> None:
        store, seq_lens = self._store, self._seq_lens
        seq_lens.check_rewind(offsets)
        refuse_transforms()
        self._planner.forget()
        self.checkpoint = None
        store.settle(seq_lens, offsets, seq_lens.mid_step)

    def fork(self, rows: Sequence[int] | None = None) -> "KVCache":
        """An independent cache with these rows, all by default. A row may be named many times.

        On a pool this shares pages, and copies one only when it is written.
        """
        store, n_rows = self._store, len(self._seq_lens.offsets)
        if rows is None:
            self._seq_lens.require_whole("be forked")
            whole = [(store, row) for row in range(n_rows)]
            return self._derive(
                whole, SequenceLengths(self._seq_lens.layers), self.capacity, moving=False
            )
        if not isinstance(picked := plain(rows), list):
            raise TypeError(f"`rows` must be a list of row numbers, such as [0, 0], not {rows!r}.")
        return self._assemble([(self, index("row", row, n_rows)) for row in picked], "be forked")

    def __deepcopy__(self, memo: dict[int, Any]) -> "KVCache":
        return self.fork()

    __copy__ = fork

    def __reduce__(self) -> Any:
        raise TypeError("A KVCache cannot be pickled. Use save() and KVCache.load().")

    @staticmethod
    def join(caches: Iterable["KVCache"]) -> "KVCache":
        """One batch with the rows of all `caches`, in order. They cannot be used afterwards."""
        caches = list(caches)
        if not all(isinstance(cache, KVCache) for cache in caches):
            raise TypeError(f"join() takes a list of KVCache objects, not {caches!r}.")
        if len(set(map(id, caches))) < len(caches):
            raise ValueError("join() was given the same cache twice. Pass a fork() for the second.")
        rows = [(cache, row) for cache in caches for row in range(len(cache.offsets))]
        joined = KVCache._assemble(rows, "be joined", moving=True)
        for cache in caches:
            cache._consume("KVCache.join()").close()
        return joined

    @staticmethod
    def from_rows(rows: Iterable[tuple["KVCache", int]]) -> "KVCache":
        """One batch of these (cache, row) pairs, for an engine that reshapes its batches.

        The caches stay as they are. On a pool, each row shares its reservation with its source.
        """
        picked = []
        for cache, row in rows:
            if not isinstance(cache, KVCache):
                raise TypeError(f"from_rows() takes (KVCache, row) pairs, not {(cache, row)!r}.")
            picked.append((cache, index("row", row, len(cache.offsets))))
        return KVCache._assemble(picked, "be batched", moving=True)

    @staticmethod
    def _assemble(
        rows: Sequence[tuple["KVCache", int]], action: str, moving: bool = False
    ) -> "KVCache":
        integer("the number of rows", len(rows), 1, MAX_ROWS)
        first, caches = rows[0][0], dict.fromkeys(cache for cache, _ in rows)
        for cache in caches:
            cache._seq_lens.require_whole(action)
            if cache is first:
                continue
            if difference := first._layout.difference(cache._layout):
                raise ValueError(f"Caches of different shapes cannot {action}: {difference}.")
            if cache.target != first.target or cache._pool is not first._pool:
                raise ValueError(
                    f"Caches on different targets or pools cannot {action}: {first!r} and "
                    f"{cache!r}. Move one over with save() and KVCache.load()."
                )
        seq_lens = SequenceLengths.of_rows([(cache._seq_lens, row) for cache, row in rows])
        capacity = max(cache.capacity for cache in caches)
        return first._derive(
            [(cache._store, row) for cache, row in rows], seq_lens, capacity, moving
        )

    def _derive(
        self,
        rows: Sequence[tuple[Store, int]],
        seq_lens: SequenceLengths,
        capacity: int,
        moving: bool,
    ) -> "KVCache":
        refuse_transforms()
        store = self._store.of_rows(rows, seq_lens, capacity, moving)
        made = KVCache._of(store, seq_lens, capacity, self._pool)
        made.metadata = dict(self.metadata)
        return made

    def save(self, path: str | os.PathLike[str], metadata: Mapping[str, str] | None = None) -> None:
        """Write the live tokens to one safetensors file, atomically. The suffix is optional."""
        files.write(path, self._snapshot(self.metadata if metadata is None else metadata))

    def _snapshot(self, metadata: Mapping[str, str]) -> snapshot.Snapshot:
        store = self._store
        self._seq_lens.require_whole("be saved")
        return snapshot.take(store, self._seq_lens, self.capacity, metadata)

    def to_arrays(self) -> dict[str, mx.array]:
        """What save() would write, for an engine that keeps it in a file of its own."""
        description, tensors = files.pack(self._snapshot(self.metadata))
        return {"description": mx.array(list(description.encode()), mx.uint8), **tensors}

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, mx.array], target: str | None = None, pool: PoolLike | None = None
    ) -> "KVCache":
        """The reverse of to_arrays(), with the checks of load()."""
        return cls._restore(files.unpack_arrays(arrays), target, pool)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], target: str | None = None, pool: PoolLike | None = None
    ) -> "KVCache":
        """Continue from a file written by save(), or by mlx-lm's save_prompt_cache()."""
        return cls._restore(files.read(path), target, pool)

    def quantized(
        self, key_bits: int | None, value_bits: int | None, recent: int | None = None
    ) -> "KVCache":
        """A copy outside any pool, in these bits. `recent` is by default the cache's own."""
        bits: dict[str, Any] = {"key_bits": key_bits, "value_bits": value_bits}
        bits["recent"] = self._layout.recent if recent is None else recent
        layout = Layout(**self.options | bits)
        target = None if self.target_reason else self.target  # That reason held for the old format.
        return self._restore(snapshot.converted(self._snapshot(self.metadata), layout), target)

    @classmethod
    def _restore(
        cls, saved: snapshot.Snapshot, target: str | None = None, pool: PoolLike | None = None
    ) -> "KVCache":
        n_rows = len(saved.seq_lens.offsets)
        if pool is None:
            store = _contiguous_store(saved.layout, target, n_rows, saved.capacity, saved.reserve)
            store.origins = list(saved.origins) or store.origins
        else:
            store, saved = pool._store_for(saved, target)
        snapshot.restore(saved, store)
        cache = cls._of(store, saved.seq_lens, saved.capacity, pool)
        cache.metadata = dict(saved.metadata)
        return cache


class LayerView:
    """What KVCache.layer() returns. It follows the cache, and copies nothing."""

    __slots__ = ("_cache", "_layer", "head_dim", "keep", "n_kv_heads", "value_dim", "window")

    def __init__(self, cache: KVCache, layer: int) -> None:
        self._cache, self._layer = cache, layer
        spec = cache._store.layout.layers[layer]
        self.n_kv_heads = spec.heads
        self.head_dim, self.value_dim = spec.format.key_dim, spec.format.value_dim
        self.window, self.keep = spec.retention.window, spec.retention.keep

    @property
    def index_dim(self) -> int | None:
        return self._cache._layout.index_dim(self._layer)

    @property
    def offsets(self) -> tuple[int, ...]:
        """Per row, the tokens that this layer has had, those of an unfinished step included."""
        return self._cache._seq_lens.layers[self._layer].held

    @property
    def nbytes(self) -> int:
        """On a pool, this counts a shared block once for each row that holds it."""
        store = self._cache._store
        return sum(map(store.layer_bytes, store.layout.with_companions(self._layer)))

    @property
    def fused(self) -> bool:
        """Whether short calls of attend() read this layer in place."""
        store = self._cache._store
        return store.target.fuses(store.layout.layers[self._layer])

    @property
    def state(self) -> mx.array:
        """An array whose evaluation finishes this layer's pending work."""
        store = self._cache._store
        with store.guard:  # On a pool, another thread's is lazy until it lets go.
            own, *more = (
                store.regions[layer].allocation.ticket
                for layer in store.layout.with_companions(self._layer)
            )
            return mx.depends([own], more)[0] if more else own

    def extend(self, keys: mx.array, values: mx.array, lengths: Lengths = None) -> Extended:
        """Step.extend(), in the step that the call implies."""
        self._cache._store  # noqa: B018
        return self._cache._planner.call(Step.extend, self._layer, (keys, values), lengths, {})


def _contiguous_store(
    layout: Layout, target: str | None, n_rows: int, capacity: int, reserve: int | None
) -> Store:
    refuse_transforms()
    runner = targets.for_cache(target, layout, KVCache)
    return ContiguousStore(layout, runner, n_rows, capacity, reserve)
