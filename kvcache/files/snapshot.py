"""A cache's live tokens as ordinary arrays, apart from any placement or target."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import mlx.core as mx

from ..spec.layout import Layout
from ..spec.lengths import LayerLengths, SequenceLengths
from ..spec.origin import Origin
from ..spec.retention import Retention
from ..storage.store import Store
from ..targets.plan import Run


@dataclass(frozen=True)
class Snapshot:
    layout: Layout
    seq_lens: SequenceLengths
    capacity: int
    reserve: int | None
    metadata: Mapping[str, str]
    records: list[mx.array]
    """Per layer, [heads, tokens, record]: row after row, the positions of LayerLengths.ranges()."""
    origins: tuple[Origin | None, ...] = ()
    """Per row, if any is known."""


def n_records(layer_lens: LayerLengths) -> int:
    return sum(len(part) for row in range(len(layer_lens.held)) for part in layer_lens.ranges(row))


def records_shape(layout: Layout, seq_lens: SequenceLengths, layer: int) -> tuple[int, int, int]:
    spec = layout.layers[layer]
    width = spec.format.record_bytes // spec.format.record_dtype.size
    return spec.heads, n_records(seq_lens.layers[layer]), width


def _pairs(store: Store, seq_lens: SequenceLengths, layer: int) -> list[tuple[Run, Run]]:
    """Each run of storage, with its place in the snapshot."""
    pairs, done = [], 0
    for row in range(len(seq_lens.offsets)):
        for positions in seq_lens.layers[layer].ranges(row):
            for run in store.runs(layer, row, positions):
                pairs.append((run, Run(0, done, run.length)))
                done += run.length
    return pairs


def take(
    store: Store, seq_lens: SequenceLengths, capacity: int, metadata: Mapping[str, str]
) -> Snapshot:
    target = store.target

    def records_of(layer: int) -> mx.array:
        spec, shape = store.layout.layers[layer], records_shape(store.layout, seq_lens, layer)
        if shape[1] == 0:
            records = mx.zeros(shape, spec.format.record_dtype)
        else:
            packed = target.allocate(spec.heads, shape[1], spec.format)
            source, pairs = store.regions[layer].allocation, _pairs(store, seq_lens, layer)
            target.transfer(source, packed, pairs, spec.heads, spec.format)
            records = target.surrender(packed, spec.format)[: spec.heads]
        mx.eval(records)
        return records

    records = store.exclusively(lambda: [*map(records_of, range(len(seq_lens.layers)))])
    seq_lens, origins = SequenceLengths(seq_lens.layers), tuple(store.origins)
    return Snapshot(store.layout, seq_lens, capacity, store.reserve, metadata, records, origins)


def restore(saved: Snapshot, store: Store) -> None:
    """Fill an empty store of the same layout."""

    def fill() -> None:
        store.fit(saved.seq_lens, saved.capacity)
        for layer, spec in enumerate(store.layout.layers):
            pairs = [(packed, run) for run, packed in _pairs(store, saved.seq_lens, layer)]
            if pairs:
                source = store.target.adopt(saved.records[layer])
                allocation = store.regions[layer].allocation
                store.target.transfer(source, allocation, pairs, spec.heads, spec.format)

    store.exclusively(fill)


def converted(saved: Snapshot, layout: Layout) -> Snapshot:
    """The same tokens in a layout that differs only in its bits and its recent tokens."""
    old, lens = saved.layout, saved.seq_lens.layers
    sources = list(range(len(layout.layers) - len(layout.recent_of)))
    for layer, ring in layout.recent_of.items():
        own = old.recent_of.get(layer, layer)
        longer = old.layers[own].retention.span >= layout.layers[ring].retention.span
        sources.append(own if longer else layer)
    made: dict[Retention, LayerLengths] = {}
    for spec, source in zip(layout.layers, sources, strict=True):
        r, own_lens = spec.retention, lens[source]
        if r != own_lens.retention:  # A new ring, which keeps no first tokens.
            oldest = [
                max(r.oldest_held(n), 0 if first <= own_lens.retention.keep else first)
                for n, first in zip(own_lens.held, own_lens.oldest, strict=True)
            ]
            own_lens = LayerLengths(r, own_lens.held, tuple(oldest))
        oldest = [*map(max, own_lens.oldest, made.get(r, own_lens).oldest)]
        made[r] = LayerLengths(r, own_lens.held, tuple(oldest))
    seq_lens, records = SequenceLengths([made[spec.retention] for spec in layout.layers]), []
    for layer, (spec, source) in enumerate(zip(layout.layers, sources, strict=True)):
        array = _newest(saved.records[source], lens[source], seq_lens.layers[layer])
        if array.size == 0:
            array = mx.zeros(records_shape(layout, seq_lens, layer), spec.format.record_dtype)
        elif (old_format := old.layers[source].format) != spec.format:
            array = spec.format.encode(*old_format.decode(array))
            if (exact := old.recent_of.get(source)) is not None:
                newest = spec.format.encode(*old.layers[exact].format.decode(saved.records[exact]))
                array = _ending_in(array, seq_lens.layers[layer], newest, lens[exact])
        mx.eval(array)
        records.append(array)
    return replace(saved, layout=layout, seq_lens=seq_lens, records=records)


def _newest(records: mx.array, held: LayerLengths, wanted: LayerLengths) -> mx.array:
    """Of each row's records, the last ones: as many as `wanted` has."""
    if n_records(held) == n_records(wanted):
        return records
    parts, stop = [], 0
    for row in range(len(held.held)):
        stop += sum(map(len, held.ranges(row)))
        parts.append(records[:, stop - sum(map(len, wanted.ranges(row))) : stop])
    return mx.concatenate(parts, axis=1)


def _ending_in(
    records: mx.array, held: LayerLengths, ring: mx.array, in_ring: LayerLengths
) -> mx.array:
    """`records`, with each row's last ones taken from the ring, as far as both hold them."""
    parts, start, ring_stop = [], 0, 0
    for row in range(len(held.held)):
        (kept, rest), n_exact = map(len, held.ranges(row)), len(in_ring.ranges(row)[1])
        unbroken = kept + rest if held.oldest[row] <= held.retention.keep else rest
        stop, ring_stop, n = start + kept + rest, ring_stop + n_exact, min(unbroken, n_exact)
        parts += [records[:, start : stop - n], ring[:, ring_stop - n : ring_stop]]
        start = stop
    return mx.concatenate(parts, axis=1)
