"""A step: prepared once, launched per layer, committed per row."""

from collections.abc import Callable, Sequence
from functools import cached_property
from operator import add
from typing import Any, TypeVar

import mlx.core as mx

from ..errors import RollbackError, StepError
from ..spec.arguments import index, integer, one_each
from ..spec.lengths import LayerLengths, SequenceLengths
from ..storage.store import Store
from ..targets.base import Reader
from . import readers, sparse
from .call import SHORT_TOKENS, Call, is_heavy
from .readers import Request
from .recent import RecentCall
from .signature import NOT_ARRAYS, Signature, Signatures, cast_back, check_array

T = TypeVar("T")
Extended = list[tuple[slice, mx.array, mx.array]]


class Step:
    """The same new tokens for every layer of a cache. KVCache.prepare() makes one.

    >>> from kvcache import KVCache
    >>> cache, x = KVCache(n_layers=2, n_kv_heads=1, head_dim=64), mx.ones((1, 1, 3, 64))
    >>> step = cache.prepare(3)
    >>> for layer in range(2):
    ...     x = step.attend(layer, x, x, x)
    >>> step.commit(2)
    >>> cache.offsets
    [2]
    """

    def __init__(
        self,
        store: Store,
        seq_lens: SequenceLengths,
        signatures: Signatures,
        offsets: tuple[int, ...],
        lengths: tuple[int, ...],
        n_tokens: int,
    ) -> None:
        self.offsets = offsets
        """Per row, the position of the step's first token."""
        self.lengths = lengths
        """Per row, the step's real tokens."""
        self.n_tokens = n_tokens
        """The length of the step's arrays, padding included."""
        self._store, self._seq_lens, self._signatures = store, seq_lens, signatures
        self._layout, self._regions, self._n_rows = store.layout, store.regions, len(offsets)
        self._kind_of = store.layout.kind_of[: store.layout.n_layers]
        self._ticket = seq_lens.prepared
        """None for a step that bare calls imply."""
        self._latest: dict[int, Call] = {}
        """By kind of layer."""
        self._calls: dict[tuple[Signature, LayerLengths], Call] = {}
        self._readers: dict[tuple[int, Request, int], Reader] = {}
        self._running: list[mx.array] = []
        self._gathered: dict[int, Any] = {}
        # A long call, or a first one, has outputs that do not wait for its writes.
        self._unsubmitted = n_tokens > SHORT_TOKENS or not any(offsets)

    @cached_property
    def positions(self) -> mx.array:
        """`offsets` as an array, which is what RoPE needs under kvcache.capture()."""
        return self._store.target.positions(self._regions[0], self.offsets)

    def attend(
        self,
        layer: int,
        queries: mx.array,
        keys: mx.array | None = None,
        values: mx.array | None = None,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: mx.array | None = None,
        latent: bool = False,
    ) -> mx.array:
        """Store a layer's keys and values, and attend. The arguments are KVCache.attend()'s.

        Without keys, it attends again to a layer that has had the step, as shared layers do.
        """
        seq_lens = self._seq_lens
        if not self._store.running:
            how = {"scale": scale, "softcap": softcap, "sinks": sinks, "latent": latent}
            return self._alone(self.attend, layer, queries, keys, values, **how)
        try:
            call = self._latest[self._kind_of[layer]]
            looks = (
                (queries.shape, queries.dtype),
                keys is values is None or (keys.shape, keys.dtype, values.shape, values.dtype),  # type: ignore[union-attr]
                sinks is None or (sinks.shape, sinks.dtype),
                *(scale, softcap, latent),
            )
            planned = (
                call.looks == looks
                and call.before is seq_lens.layers[layer]
                and call.moves == self._store.moves
                and seq_lens.interrupted is None
                and layer >= 0
            )
        except (LookupError, *NOT_ARRAYS):
            planned = False
        if not planned:
            layer = index("layer", layer, len(self._kind_of))
            if queries is None:
                check_array("queries", queries, (), layer)
            call = self._call(layer, (queries, keys, values, sinks), scale, softcap, latent)
        if call.writes:
            # Before the launch, so that Ctrl-C cannot hide what it overwrote.
            seq_lens.interrupted, seq_lens.layers[layer] = layer, call.after
            seq_lens.ahead.add(layer)
        region = self._regions[layer] if call.ring is None else self._writing_ring(call, layer)
        if call.is_plain:
            out = (call.fused or call).attend(region, queries, keys, values, sinks)
        else:
            out = self._cast_and_paced(call, region, (queries, keys, values, sinks))
        seq_lens.interrupted = None
        return out

    def _cast_and_paced(self, call: Call, region: Any, arrays: Sequence[Any]) -> mx.array:
        casts = call.signature.casts
        out = (call.fused or call).attend(
            region, *(call.signature.cast(*arrays) if casts else arrays)
        )
        if self.n_tokens > SHORT_TOKENS:
            self._pace(out)
        return cast_back(out, arrays[0]) if casts else out

    def _writing_ring(self, call: Call, layer: int) -> Any:
        """_region(), after noting that the call is about to write the layer's recent tokens."""
        if call.ring is not None and call.writes:
            self._seq_lens.layers[ring := self._layout.recent_of[layer]] = call.ring.after
            self._seq_lens.ahead.add(ring)
        return self._region(layer)

    def _region(self, layer: int) -> Any:
        if (ring := self._layout.recent_of.get(layer)) is None:
            return self._regions[layer]
        return self._regions[layer], self._regions[ring], self._gathered

    def append(self, layer: int, keys: mx.array, values: mx.array) -> None:
        """Store a layer's keys and values, and no more."""
        self._put(index("layer", layer, len(self._kind_of)), keys, values)

    def extend(self, layer: int, keys: mx.array, values: mx.array) -> Extended:
        """append(), returning what the new tokens see, for a model that attends by itself.

        There is one (rows, keys, values) for each range of rows that have the same lengths.
        With `recent`, these are still all decoded from their codes.
        """
        blocks = self._write("extend", index("layer", layer, len(self._kind_of)), keys, values)
        return [(rows, seen.keys, seen.values) for rows, seen in blocks]

    def append_index(
        self, layer: int, rows: mx.array, *, summarize: sparse.Summarize | None = None
    ) -> None:
        """Store a sparse layer's index rows, and no more."""
        self._held(sparse.append_index, layer, rows, summarize)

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
    ) -> mx.array:
        """Store a layer's index rows, and give each query's best blocks, as KVCache.choose()."""
        return self._held(sparse.choose, layer, queries, rows, k, weights, block, local, summarize)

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
        softcap: float | None = None,
        sinks: mx.array | None = None,
        latent: bool = False,
    ) -> mx.array:
        """Store keys and values, and attend to those `chosen`, as KVCache.attend_chosen()."""
        layer, arrays = index("layer", layer, len(self._kind_of)), (queries, keys, values, sinks)
        signature = self._signatures.of(layer, arrays, scale, softcap, latent)
        return self._held(sparse.attend_chosen, layer, signature, arrays, chosen, block)

    # The calls above that take several launches are made of these four, which a trace replaces.

    def _held(self, call: Callable[..., T], *args: Any) -> T:
        return call(self, *args) if self._store.running else self._alone(call, self, *args)

    def _put(self, layer: int, keys: mx.array, values: mx.array) -> None:
        self._write("write", layer, keys, values)

    def _reader(self, layer: int, request: Request) -> Reader:
        self._require_open()
        key = self._layout.kind_of[layer], request, self._store.moves
        if key not in self._readers:
            plan = self._store.plan(key[0], self.offsets, self.lengths)
            self._readers[key] = request.reader(self._store.target, self._regions[layer], plan)
            if (watch := readers.watcher.get()) is not None:
                watch(self._store.target, request, plan)
        return self._readers[key]

    def _pace(self, out: mx.array) -> None:
        layers_follow = 0 < len(self._seq_lens.ahead) < len(self._regions)
        if layers_follow and is_heavy(self.n_tokens, self.lengths):
            self._store.target.pace(self._running, out)

    def _write(self, launch: str, layer: int, keys: Any, values: Any) -> Any:
        if not self._store.running:
            return self._alone(self._write, launch, layer, keys, values)
        seq_lens = self._seq_lens
        call = self._call(layer, (None, keys, values, None), None, None, False)
        if call.signature.casts:
            _, keys, values, _ = call.signature.cast(None, keys, values, None)
        if call.writes:
            seq_lens.interrupted, seq_lens.layers[layer] = layer, call.after
            seq_lens.ahead.add(layer)
        result = getattr(call, launch)(self._writing_ring(call, layer), keys, values)
        seq_lens.interrupted = None
        return result

    def _call(
        self, layer: int, arrays: Sequence[Any], scale: Any, softcap: Any, latent: bool
    ) -> Call:
        self._require_open()
        signature = self._signatures.of(layer, arrays, scale, softcap, latent)
        call = self._planned(layer, signature, self._seq_lens.layers[layer])
        self._latest[signature.kind] = call
        return call

    def _planned(self, layer: int, signature: Signature, before: LayerLengths) -> Call:
        call = self._calls.get((signature, before))
        if call is not None and call.moves == self._store.moves:
            return call
        name_of = self._layout.name_of
        if signature.n_tokens != self.n_tokens:
            raise StepError(
                f"{name_of(layer)} was given {signature.n_tokens:,} tokens in a step of "
                f"{self.n_tokens:,}. If the rest is padding, pass `padded_to` to prepare()."
            )
        if signature.has_keys and before.held != self.offsets:
            raise StepError(f"{name_of(layer)} already has this step's tokens. Give it them once.")
        if not signature.has_keys and before.held != tuple(map(add, self.offsets, self.lengths)):
            raise StepError(f"Layer {layer} lacks this step's tokens. Pass its keys and values.")
        at = self.offsets, self.lengths
        if signature.recent is None:
            call = Call(self._store, signature, before, *at)
        else:
            ring_before = self._seq_lens.layers[self._layout.recent_of[layer]]
            if ring_before.held != before.held:  # A replay plans all its calls first.
                ring_before = ring_before.advanced(self.lengths)
            ring = Call(self._store, signature.recent, ring_before, *at)
            call = RecentCall(ring, self._store, signature, before, *at)
        if not signature.has_keys:
            call.check_history(layer)
        self._calls[signature, before] = call
        return call

    def _require_open(self) -> None:
        if self._ticket and self._seq_lens.prepared is not self._ticket:
            raise StepError("This step has been committed or dropped. Call prepare() again.")
        if self._seq_lens.interrupted is not None:
            self._seq_lens.require_whole("go on")

    def run(self, forward: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `forward`, which makes this step's calls, and return its result.

        This is quicker than bare calls, which each look out for transforms and for other threads.
        The caller evaluates the result. On a pool, other threads wait until `forward` ends.
        """
        try:
            return self._store.hold(forward, args, kwargs)
        except BaseException:
            self._forget()
            raise

    def _alone(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        self._unsubmitted = True
        return self.run(method, *args, **kwargs)

    def _forget(self) -> None:
        """A plan that was not launched may be lazy, and so of no use to another thread."""
        self._latest, self._calls, self._readers, self._running = {}, {}, {}, []
        self._gathered = {}
        vars(self).pop("positions", None)

    def commit(self, accepted: int | Sequence[int] | mx.array | None = None) -> None:
        """End the step, and keep each row's first `accepted` tokens: by default all.

        Raises RollbackError, leaving the step open, if a sliding layer cannot give the rest back.
        """
        seq_lens, n_layers = self._seq_lens, len(self._kind_of)
        self._require_open()
        if len(seq_lens.ahead) < len(seq_lens.layers) and any(self.lengths):
            lacking = self._layout.name_of(min({*range(len(seq_lens.layers))} - seq_lens.ahead))
            raise StepError(
                f"Only {len(seq_lens.ahead.intersection(range(n_layers)))} of {n_layers} layers "
                f"have this step, and {lacking.lower()} does not. Give every layer its tokens, or "
                "drop the step with trim(0)."
            )
        self._end(tuple(map(add, self.offsets, self._accepted(accepted))), self._unsubmitted)

    def _accepted(self, accepted: Any) -> Sequence[int]:
        if accepted is None:
            return self.lengths
        given = zip(
            one_each("accepted", accepted, len(self.lengths), "row"), self.lengths, strict=True
        )
        counts = [integer("accepted", n, 0, most) for n, most in given]
        for layer_lens in self._seq_lens.distinct():
            for row, (offset, n) in enumerate(zip(self.offsets, counts, strict=True)):
                if layer_lens.retention.keep < offset + n < (floor := layer_lens.floor(row)):
                    companion = layer_lens.retention.companion
                    ring = f"the ring of {companion}" if companion else "a sliding layer"
                    raise RollbackError(
                        f"Row {row} must keep {floor - offset:,} of its {self.lengths[row]:,} new "
                        f"tokens, not {n:,}: {ring} has evicted what it would see. Raise "
                        "`rollback`, or accept more."
                    )
        return counts

    def drop(self) -> None:
        """End the step and keep none of it, as trim(0) does. An ended step is left as it is."""
        if self._seq_lens.prepared is self._ticket:
            self._seq_lens.check_rewind(self.offsets)
            self._end(self.offsets, True)

    def _end(self, offsets: Sequence[int], submit: bool) -> None:
        self._forget()
        self._store.settle(self._seq_lens, offsets, submit)
