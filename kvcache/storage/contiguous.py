"""Linear and ring placement: one allocation per layer, with a strip for each row and head."""

import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import mlx.core as mx

from ..spec.device import require_memory
from ..spec.layout import Layout
from ..spec.lengths import SequenceLengths
from ..targets.base import Allocation, Region, Target
from ..targets.plan import Plan, RowPlan, Run, ring_runs
from .store import Store

_DOUBLING_ENDS = 8192
_ADVICE = "Lower `capacity` or `batch_size`, start small with `reserve`, or set `key_bits`."


def rung(n_tokens: int) -> int:
    """The next size to grow to: powers of two up to 8,192, then four sizes to each doubling.

    Few distinct sizes let MLX reuse freed buffers; close ones waste little on long contexts.
    """
    power = 1 << max(n_tokens - 1, 0).bit_length()
    step = power if power <= _DOUBLING_ENDS else power // 8
    return max(-(-n_tokens // step), 1) * step


def _submit_all(stores: Iterable[Store]) -> None:
    for store in stores:
        store.submit()


class ContiguousStore(Store):
    def __init__(
        self,
        layout: Layout,
        target: Target,
        n_rows: int,
        capacity: int,
        reserve: int | None,
        n_tokens: int = 0,
    ) -> None:
        self.layout, self.target, self.n_rows, self.reserve = layout, target, n_rows, reserve
        self.slots = [self._room(layer, n_tokens, capacity) for layer in range(len(layout.layers))]
        self._require(self.slots, [0] * len(self.slots))
        self.regions = [Region(self._allocate(*sized)) for sized in enumerate(self.slots)]
        self._grow_above = [self._threshold(layer) for layer in range(len(self.slots))]
        self._safe_up_to = min(self._grow_above)
        self._written, self.origins = n_tokens, [None] * n_rows
        self.guard = threading.RLock()
        mx.eval([(region.allocation.buffer, region.allocation.ticket) for region in self.regions])

    def _room(self, layer: int, n_tokens: int, capacity: int) -> int:
        most = self.layout.layers[layer].retention.slots(capacity)
        if self.reserve is None:
            return most
        return min(most, self.reserve if n_tokens <= self.reserve else rung(n_tokens))

    def _allocate(self, layer: int, slots: int) -> Allocation:
        spec = self.layout.layers[layer]
        return self.target.allocate(self.n_rows * spec.heads, slots, spec.format)

    def _require(self, slots: Sequence[int], old_slots: Sequence[int]) -> None:
        """Check that the layers can go from `old_slots` to `slots`, one at a time."""
        growing = [
            (new * self.n_rows * spec.token_bytes, old * self.n_rows * spec.token_bytes)
            for spec, new, old in zip(self.layout.layers, slots, old_slots, strict=True)
            if new > old
        ]
        if growing:
            extra = sum(new - old for new, old in growing) + max(old for _, old in growing)
            require_memory(extra, max(growing)[0], _ADVICE)

    @property
    def nbytes(self) -> int:
        return sum(map(self.layer_bytes, range(len(self.slots))))

    def layer_bytes(self, layer: int) -> int:
        return self.n_rows * self.slots[layer] * self.layout.layers[layer].token_bytes

    def slot_of(self, kind: int, row: int, position: int) -> int:
        retention = self.layout.kinds[kind].retention
        return retention.keep + (position - retention.keep) % (retention.span + retention.slack)

    def skipped(self, kind: int, row: int, start: int, count: int) -> tuple[int, int]:
        retention = self.layout.kinds[kind].retention
        first, stop = max(retention.keep - start, 0), retention.oldest_held(start + count) - start
        return (first, stop) if first < stop else (0, 0)

    def overruns(self, kind: int, count: int) -> bool:
        return self.layout.kinds[kind].retention.overruns(count)

    def runs(self, layer: int, row: int, positions: range) -> list[Run]:
        spec, first = self.layout.layers[layer], positions.start
        keep = spec.retention.keep
        phase = 0 if first < keep else self.slot_of(self.layout.kind_of[layer], row, first) - first
        pieces = ring_runs(first, positions.stop, keep, phase, self.slots[layer])
        return [Run(row * spec.heads, *piece) for piece in pieces]

    def plan_of(self, kind: int, rows: list[RowPlan]) -> Plan:
        return Plan(self.layout.kinds[kind], rows)

    def _head_start(self, layer: int, slots: int) -> int:
        """How many tokens before it is full a layer grows.

        A different number for each layer spreads a growth over as many decoding steps, so that no
        single token waits for the whole cache to be copied.
        """
        grown = self.reserve is not None and slots > self.reserve
        return layer + 1 if grown and slots >= 8 * len(self.slots) else 0

    def _threshold(self, layer: int) -> float:
        """The offset above which the layer wants to grow."""
        spec, slots = self.layout.layers[layer], self.slots[layer]
        if spec.retention.bounded and slots == spec.retention.slots(0):
            return math.inf
        return slots - self._head_start(layer, slots)

    def _grown(self, layer: int, highest: int, capacity: int) -> int:
        if highest <= self._grow_above[layer]:
            return self.slots[layer]
        wanted = highest + self._head_start(layer, rung(highest))
        return max(self.slots[layer], self._room(layer, wanted, capacity))

    def allocate(self, starts: Sequence[int], counts: Sequence[int], capacity: int) -> None:
        highest = max(map(int.__add__, starts, counts))
        if highest > self._safe_up_to:
            self._resize(
                [self._grown(layer, highest, capacity) for layer in range(len(self.slots))]
            )
        self._written = max(self._written, highest)

    def extend_to(self, capacity: int) -> None:
        if self.reserve is None:
            self._resize([self._room(layer, 0, capacity) for layer in range(len(self.slots))])

    def even_out(self) -> None:
        most = dict(sorted({*zip(self.layout.kind_of, self.slots, strict=True)}))
        if (slots := [*map(most.__getitem__, self.layout.kind_of)]) != self.slots:
            self._resize(slots)

    def _resize(self, slots: Sequence[int]) -> None:
        """Grow layers to `slots`, never holding more than one layer's worth beyond the result."""
        self._require(slots, self.slots)
        growing = [layer for layer, n in enumerate(slots) if n > self.slots[layer]]
        old_bytes = {layer: self.layer_bytes(layer) for layer in growing}
        new_bytes = {layer: n // self.slots[layer] * slots[layer] for layer, n in old_bytes.items()}
        headroom = sum(new_bytes.values()) - sum(old_bytes.values())
        headroom += max(old_bytes.values(), default=0)
        batch: list[int] = []
        for layer in growing:
            if new_bytes[layer] > headroom:
                self._grow(batch, slots)
                mx.synchronize()  # An old buffer is freed only once its copy has run.
                headroom, batch = headroom + sum(old_bytes[grown] for grown in batch), []
            batch.append(layer)
            headroom -= new_bytes[layer]
        self._grow(batch, slots)
        self._safe_up_to = min(self._grow_above)

    def _grow(self, layers: Sequence[int], slots: Sequence[int]) -> None:
        copies = [self._copy(layer, slots[layer]) for layer in layers]
        self.target.schedule([array for copy in copies for array in (copy.buffer, copy.ticket)])
        for layer, copy in zip(layers, copies, strict=True):
            self.regions[layer].allocation, self.slots[layer] = copy, slots[layer]
            self._grow_above[layer] = self._threshold(layer)

    def _copy(self, layer: int, slots: int) -> Allocation:
        spec, copy = self.layout.layers[layer], self._allocate(layer, slots)
        if self._written:
            # A ring comes round only at its full size, so until then slots are positions.
            length = min(self._written, self.slots[layer])
            runs = [Run(row * spec.heads, 0, length) for row in range(self.n_rows)]
            moves = [(run, run) for run in runs]
            source = self.regions[layer].allocation
            self.target.transfer(source, copy, moves, spec.heads, spec.format)
        return copy

    def deallocate(self, seq_lens: SequenceLengths) -> None:
        """Nothing to do: freed slots are simply written again."""

    def fit(self, seq_lens: SequenceLengths, capacity: int) -> None:
        self.allocate([0] * self.n_rows, seq_lens.offsets, capacity)

    def of_rows(
        self,
        rows: Sequence[tuple[Any, int]],
        seq_lens: SequenceLengths,
        capacity: int,
        moving: bool,
    ) -> "ContiguousStore":
        longest = max(seq_lens.offsets)
        made = ContiguousStore(self.layout, self.target, len(rows), capacity, self.reserve, longest)
        made.origins = [store.origins[row] for store, row in rows]
        stores = {made, *(store for store, _ in rows)}
        try:
            made._copy_rows(rows, seq_lens)
            _submit_all(stores)
        except BaseException:  # The sources' tickets have moved on, and may go to another thread.
            _submit_all(stores)
            raise
        return made

    def _copy_rows(self, rows: Sequence[tuple[Any, int]], seq_lens: SequenceLengths) -> None:
        for layer, spec in enumerate(self.layout.layers):
            moves: dict[ContiguousStore, list[tuple[Run, Run]]] = {}
            for new_row, (store, row) in enumerate(rows):
                for positions in seq_lens.layers[layer].ranges(new_row):
                    old, new = (
                        store.runs(layer, row, positions),
                        self.runs(layer, new_row, positions),
                    )
                    moves.setdefault(store, []).extend(zip(old, new, strict=True))
            for store, some in moves.items():
                if some:
                    source, target = store.regions[layer].allocation, self.regions[layer].allocation
                    self.target.transfer(source, target, some, spec.heads, spec.format)
