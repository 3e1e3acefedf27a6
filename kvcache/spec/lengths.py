"""Which tokens each layer holds, and how far it can go back. Plain Python, with no arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..errors import RollbackError, StepError
from .retention import Retention

REWINDING, PREPARING = -1, -2


@dataclass(eq=False, slots=True)
class LayerLengths:
    """Per row, the tokens appended to a layer, and the oldest one held past the kept ones.

    Layers that have had the same calls share one object, so a step is planned once for them all.
    It is never changed.
    """

    retention: Retention
    held: tuple[int, ...]
    oldest: tuple[int, ...]

    def advanced(self, counts: Sequence[int]) -> "LayerLengths":
        held = tuple(map(int.__add__, self.held, counts))
        if not self.retention.bounded:
            return LayerLengths(self.retention, held, self.oldest)
        oldest = tuple(map(max, self.oldest, map(self.retention.oldest_held, held)))
        return LayerLengths(self.retention, held, oldest)

    def floor(self, row: int) -> int:
        """The lowest offset, above `keep`, at which this row still has a whole window."""
        return self.retention.lowest_offset(self.oldest[row])

    def ranges(self, row: int) -> list[range]:
        """The positions that a row holds: the kept ones, then the rest."""
        held = self.held[row]
        return [range(min(self.retention.keep, held)), range(self.oldest[row], held)]


class SequenceLengths:
    """What every layer holds. A step is open while some layer is ahead of `offsets`."""

    def __init__(self, layers: Sequence[LayerLengths]) -> None:
        self.layers = list(layers)
        self.offsets = self.layers[0].held
        self.ahead: set[int] = set()
        self.interrupted: int | None = None
        """The layer whose write has begun, REWINDING or PREPARING. Set first and cleared last."""
        self.prepared: object = None
        """Stands for the step that prepare() made, until that is committed or dropped."""

    @classmethod
    def empty(cls, retentions: Sequence[Retention], n_rows: int) -> "SequenceLengths":
        start = {r: LayerLengths(r, (0,) * n_rows, (r.keep,) * n_rows) for r in set(retentions)}
        return cls([start[retention] for retention in retentions])

    @classmethod
    def of_rows(cls, rows: Sequence[tuple["SequenceLengths", int]]) -> "SequenceLengths":
        """The lengths of rows that are taken from others, none of them in mid-step."""
        made: dict[Retention, LayerLengths] = {}
        shared: dict[int, LayerLengths] = {}
        for layer, layer_lens in enumerate(rows[0][0].layers):
            if id(layer_lens) in shared:
                continue
            if layer_lens.retention not in made:
                held = tuple(seq_lens.offsets[row] for seq_lens, row in rows)
                oldest = tuple(seq_lens.layers[layer].oldest[row] for seq_lens, row in rows)
                made[layer_lens.retention] = LayerLengths(layer_lens.retention, held, oldest)
            shared[id(layer_lens)] = made[layer_lens.retention]
        return cls([shared[id(layer_lens)] for layer_lens in rows[0][0].layers])

    @property
    def mid_step(self) -> bool:
        return bool(self.ahead or self.prepared) or self.interrupted is not None

    def distinct(self) -> Iterable[LayerLengths]:
        return dict.fromkeys(self.layers)

    def require_whole(self, action: str) -> None:
        if self.interrupted == REWINDING:
            problem = "A trim was interrupted"
        elif self.interrupted == PREPARING:
            problem = "A step was interrupted"
        elif self.interrupted is not None:
            problem = f"A write to layer {self.interrupted} was interrupted"
        elif 0 < len(self.ahead) < len(self.layers):
            own = {i for i, lens in enumerate(self.layers) if not lens.retention.companion}
            problem = f"Only {len(self.ahead & own)} of {len(own)} layers have this step"
            if own <= self.ahead:
                problem = "Some layers lack this step's index rows"
        elif self.ahead or self.prepared:
            problem = "A step has not been committed"
        else:
            return
        raise StepError(
            f"{problem}, so the cache cannot {action} in mid-step. Call trim(0) to return to "
            "the last whole step."
        )

    def catch_up(self) -> bool:
        """Move `offsets` to the layer that is furthest behind. Returns whether all are there."""
        distinct = set(self.layers)
        held = {layer_lens.held for layer_lens in distinct}
        if len(held) > 1:
            offsets = tuple(map(min, *held))
            self.ahead = {i for i, p in enumerate(self.layers) if p.held != offsets}
            self.offsets = offsets
            return False
        self.offsets, self.ahead = held.pop(), set()
        if len(distinct) > 1 and len(distinct) > len({p.retention for p in distinct}):
            self.layers = self._shared(self.offsets)
        return True

    def trimmable(self) -> list[int]:
        distinct = self.distinct()
        return [
            max(0, offset - max(layer_lens.floor(row) for layer_lens in distinct))
            for row, offset in enumerate(self.offsets)
        ]

    def check_rewind(self, targets: Sequence[int]) -> None:
        for layer_lens in self.distinct():
            keep = layer_lens.retention.keep
            for row, target in enumerate(targets):
                floor, offset = layer_lens.floor(row), self.offsets[row]
                if not keep < target < floor:
                    continue
                layer = f"layer {self.layers.index(layer_lens)}"
                ring = f"{layer} (window {layer_lens.retention.window:,})"
                if companion := layer_lens.retention.companion:
                    layer = ring = f"the ring of {companion}"
                if floor > offset:
                    raise RollbackError(
                        f"An unfinished step overwrote tokens that {layer} needs at offset "
                        f"{target:,} of row {row}. Call reset() and feed the sequence again; a "
                        f"`rollback` of {layer_lens.held[row] - target:,} would have covered it."
                    )
                raise RollbackError(
                    f"Row {row} cannot go back {offset - target:,} tokens from {offset:,}: {ring} "
                    f"can undo only {offset - floor:,}. Raise `rollback`, trim less, or call "
                    "reset()."
                )

    def move_to(self, targets: Sequence[int]) -> None:
        """Put every layer at `targets`, which check_rewind() has passed."""
        held = tuple(targets)
        distinct = set(self.layers)
        # After most steps they are there already.
        there = len(distinct) == len({lens.retention for lens in distinct if lens.held == held})
        layers = self.layers if there and self.ahead else self._shared(held)
        self.layers, self.offsets, self.ahead, self.prepared = layers, held, set(), None

    def _shared(self, held: tuple[int, ...]) -> list[LayerLengths]:
        """The layers at `held`, with a single LayerLengths for all of one retention."""
        distinct, oldest = self.distinct(), dict[Retention, tuple[int, ...]]()
        for layer_lens in distinct:
            known = oldest.get(layer_lens.retention)
            oldest[layer_lens.retention] = (
                layer_lens.oldest if known is None else tuple(map(max, known, layer_lens.oldest))
            )
        made = {
            r: LayerLengths(
                r, held, tuple(r.keep if n <= r.keep else o for n, o in zip(held, old, strict=True))
            )
            for r, old in oldest.items()
        }
        return [*map({old: made[old.retention] for old in distinct}.__getitem__, self.layers)]
