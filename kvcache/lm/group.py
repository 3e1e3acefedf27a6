"""The one KVCache behind a model's list of per-layer caches, and the recurrent state beside it."""

import copy
import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from operator import add, sub
from typing import Any, NamedTuple

import mlx.core as mx

from ..cache import KVCache, LayerView
from ..errors import RollbackError, StepError
from ..spec.arguments import integer
from ..spec.device import piece_bytes
from ..spec.layout import check_bits
from .provenance import RowFacts, Weights
from .recurrent import history
from .recurrent.history import History, Sizes, State
from .recurrent.sites import Arrays, Site
from .rounds import Rounds


class Seating(NamedTuple):
    slots: tuple[range, ...] = ()
    """For each recurrent layer, its part of Group.arrays."""
    first: int = 0
    """The seat that comes first in the model's list."""
    stand_in: bool = False
    """Whether the model has no attention, and the KVCache only counts its tokens."""

    @classmethod
    def of(cls, sizes: Sequence[int], first: int, stand_in: bool) -> "Seating":
        ends = pairwise(accumulate(sizes, initial=0))
        return cls(tuple(range(*pair) for pair in ends), first, stand_in)


class Group:
    """mlx-lm copies caches freely, and often only to throw most of the copy away. So copies of a
    group share one KVCache until one of them changes it.

    What describes the rows changes in one update of the attributes, which no interrupt can split.
    """

    cache: KVCache
    layers: list[LayerView]
    quantized: bool
    rollback: int
    quarters: frozenset[int]
    """The layers after which a pass submits what it has built, to keep the GPU busy."""
    _sharers: "weakref.WeakSet[Group]"

    def __init__(self, cache: KVCache, batched: bool = False) -> None:
        self.batched = batched
        """Whether mlx-lm expects offsets as an array."""
        self.running = False
        """Whether the attached model's own call is feeding it."""
        self.routed = False
        """Whether the running model's attention comes to routing.py."""
        self.drops_logits = False
        """Whether nothing is likely to want this pass's result, once every layer has its keys."""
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
        self.rounds = Rounds()
        self.facts = (RowFacts.begun(None),) * len(cache.offsets)
        self.checked: Weights | None = None
        """The weights that `facts` were last brought up to date for."""

        self.seating = Seating()
        self.arrays: Arrays = []
        """The recurrent state. Only a running step writes into this list."""
        self.histories: tuple[History, ...] = ()
        self._sizes = Sizes()
        self.stepping = False
        self.decoding = False
        """Whether the last step had one token, so that another like it needs fewer checks."""
        self.loose = False
        """Whether the state was last written from outside, and so goes with no known offset."""
        self.goal: tuple[State, list[int]] | None = None
        """While state and keys may disagree: the state and the offsets that trim(0) gives."""
        self._hold(cache)

    def _hold(self, cache: KVCache, **changes: Any) -> None:
        options, before = cache.options, vars(self).get("_sharers")
        # On ops, a write that is submitted early may have to copy its layer.
        n_layers, parts = options["n_layers"], () if cache.target == "ops" else (1, 2, 3)
        vars(self).update(
            cache=cache,
            layers=[cache.layer(i) for i in range(n_layers)],
            quarters=frozenset(n_layers * part // 4 - 1 for part in parts),
            quantized=bool(options["key_bits"] or options["value_bits"]),
            rollback=options["rollback"],
            _sharers=weakref.WeakSet([self]),
            **changes,
        )
        if before is not None:
            before.discard(self)
        self.count_state()

    def seat_state(self, seating: Seating, arrays: Arrays | None = None) -> None:
        arrays = arrays or [None] * sum(map(len, seating.slots))
        vars(self).update(seating=seating, arrays=arrays, histories=((),) * self.n_rows)
        self.count_state()

    def count_state(self) -> None:
        if self.seating.slots and self.pooled:
            if not (self._sizes.token if self.rollback else self._sizes.row):
                self._sizes = Sizes.of(self.state)
            kept = self._sizes.of_histories(self.histories)
            self.cache.state_bytes = self._sizes.row * len(self.histories) + kept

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

    @property
    def n_seats(self) -> int:
        return len(self.layers) * (not self.seating.stand_in) + len(self.seating.slots)

    @property
    def state(self) -> State:
        return State(self.arrays, self.histories) if self.goal is None else self.goal[0]

    @property
    def offsets(self) -> list[int]:
        """Those of the last whole step."""
        return self.cache.offsets if self.goal is None else self.goal[1]

    @property
    def mid_step(self) -> bool:
        return self.goal is not None or self.cache.mid_step

    def reusable(self) -> bool:
        return all(facts.reusable() for facts in self.facts)

    def require_whole(self, action: str) -> None:
        if self.mid_step:
            raise StepError(
                f"The cache cannot {action} in mid-step. Call trim(0) to return to the last whole "
                "step."
            )

    def loosen(self) -> None:
        """Before the state is written by anything but the attached model's own __call__."""
        facts = self.facts
        if self.seating.stand_in:  # Then nothing counts the tokens.
            facts = tuple(row._replace(mixed=True) for row in facts)
        histories = ((),) * self.n_rows
        vars(self).update(arrays=list(self.arrays), histories=histories, loose=True, facts=facts)

    def doubt_weights(self) -> None:
        """Before a step that comes by way of an inner module, where no weights are noted."""
        self.facts = tuple(row._replace(mixed=not row.reusable()) for row in self.facts)

    def owned(self) -> KVCache:
        """The cache, for changing."""
        if len(self._sharers) > 1:
            self._hold(KVCache.from_rows([(self.cache, row) for row in range(self.n_rows)]))
        return self.cache

    def copy(self, batched: bool) -> "Group":
        self.require_whole("be copied")
        other = copy.copy(self)
        other.batched, other.stops, other.rounds, other.fetched = batched, None, Rounds(), {}
        other.running = other.routed = other.stepping = other.hides_trim = False
        other.drops_logits = False
        self._sharers.add(other)
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        other = self.copy(self.batched)
        other.stops = self.stops
        return other

    def trim(self, n: int) -> int:
        n = min(integer("n", n, 0), *self.offsets)
        if not n and not self.mid_step:
            return 0
        targets = [offset - n for offset in self.offsets]
        # A program that puts back a state by hand then trims the attention layers alone.
        if not self.seating.slots or (self.loose and self.goal is None and any(targets)):
            self.owned().trim(n)
        else:
            if n and (problem := self._why_no_replay(targets)):
                raise RollbackError(problem)
            state = history.rewound(self.state, targets, self._sites()) if n else self.state
            cache, earlier = self.owned(), self.goal
            try:
                self.goal = state, targets
                cache.trim([*map(sub, cache.offsets, targets)])
            except RollbackError:
                self.goal = earlier
                raise
            self.settle(state)
        if 0 in targets:
            self.checked = None
        return n

    def settle(self, state: State) -> None:
        """The keys are at this state's offsets now."""
        vars(self).update(arrays=state.arrays, histories=state.histories, goal=None, loose=False)
        self.count_state()

    def compact(self) -> None:
        """For a row that leaves a batch, or is stored: let go of the other rows' state."""
        if self.seating.slots and self.n_rows == 1 and not (self.mid_step or self.loose):
            self.settle(history.compacted(self.state))

    def _sites(self) -> Sequence[Site]:
        """The model's, if it is still attached and has the weights that the histories need."""
        attachment, made_by = self.attachment, {facts.weights for facts in self.facts}
        setup = attachment.setup if attachment and attachment.attached else None
        if setup and setup.recurrence and all(w is not None and w.in_use() for w in made_by):
            return setup.recurrence.sites
        return ()

    def _why_no_replay(self, targets: Sequence[int]) -> str | None:
        rows = zip(self.state.histories, self.offsets, targets, strict=True)
        for row, (spans, offset, target) in enumerate(rows):
            floor = spans[0].start if spans else offset
            if 0 < target < floor:
                return (
                    f"Row {row} cannot go back {offset - target:,} tokens from {offset:,}: its "
                    f"recurrent layers can undo only {offset - floor:,}. Attach the model with a "
                    "higher `rollback`, trim less, or trim all."
                )
        if any(targets) and not self._sites():
            return (
                "Recurrent layers go back by running again, but the model that filled this cache "
                "has been detached or has other weights. Make a new cache."
            )
        return None

    def can_trim_keys(self, n: int) -> bool:
        """For a group of one row."""
        keep = min(layer.keep if layer.window else 2**62 for layer in self.layers)
        return n <= self.cache.trimmable[0] or 0 <= self.cache.offsets[0] - n <= keep

    def can_trim(self, n: int) -> bool:
        """For a group of one row."""
        if n and self.seating.slots and self._why_no_replay([self.offsets[0] - n]):
            return False
        return self.can_trim_keys(n)

    def become(self, rows: Sequence[tuple["Group", int]]) -> None:
        """Hold these rows in place of its own."""
        groups = list(dict.fromkeys(group for group, _ in rows))
        for group in groups:
            group.require_whole("be batched")
        # A cache from a file moves to where the model's own are.
        host = max(groups, key=lambda group: (group.pooled, group.attachment is not None))
        place = host.cache.pool, host.cache.target, host.cache.options
        caches = {group: group.moved(*place) for group in groups}
        cache = KVCache.from_rows([(caches[group], row) for group, row in rows])
        changes: dict[str, Any] = {
            "facts": tuple(group.facts[row] for group, row in rows),
            "checked": None,
            "loose": any(group.loose for group in groups),
        }
        if all(group.seating.slots for group in groups):
            states = {group: (group.state, group.offsets) for group in groups}
            picked = [(states[group][0], row, states[group][1][row]) for group, row in rows]
            changes |= history.of_rows(picked)._asdict()
        else:
            changes["seating"] = Seating()
        self._hold(cache, **changes)

    def moved(self, pool: Any, target: str | None, options: dict[str, Any]) -> KVCache:
        """The cache, or if it lies outside a pool, a copy in this place and with these bits."""
        cache, bits = self.cache, (options["key_bits"], options["value_bits"])
        if self.pooled:
            return cache
        if any(bits) and not self.quantized:
            cache = cache.quantized(*bits)
        if pool is None and cache.target == target:
            return cache
        return KVCache.from_arrays(cache.to_arrays(), target, pool)

    def relocate(self, pool: Any) -> None:
        """Move into this pool, or with None out of any."""
        self._hold(KVCache.from_arrays(self.cache.to_arrays(), self.cache.target, pool))

    def adopt(self, target: str | None, capacity: int | None) -> None:
        """A cache from a file follows the options that the model was attached with."""
        if self.pooled or self.mid_step:
            return
        if target not in (None, self.cache.target):
            self._hold(KVCache.from_arrays(self.cache.to_arrays(), target))
        if capacity is not None and capacity != self.cache.capacity:
            self.owned().capacity = max(capacity, *self.offsets)

    def rows(self) -> list[tuple["Group", int]]:
        return [(self, row) for row in range(self.n_rows)]

    def select(self, rows: Sequence[int]) -> None:
        if list(rows) != list(range(self.n_rows)):
            self.become([(self, row) for row in rows])

    def extend(self, other: "Group") -> None:
        self.become(self.rows() + other.rows())

    def extract(self, row: int) -> "Group":
        other = self.copy(batched=False)
        if self.n_rows > 1 or self.pooled:
            other.become([(self, row)])
            other.reserve_to(None)
        if self.n_rows > 1:
            other.compact()
        return other

    @staticmethod
    def merge(groups: Sequence["Group"]) -> "Group":
        merged = groups[0].copy(batched=True)
        if len(groups) > 1:
            merged.become([row for group in groups for row in group.rows()])
        return merged

    def reserve_to(self, stop: int | None) -> None:
        """On a pool, guarantee room up to offset `stop`, or with None withdraw the guarantee."""
        if self.pooled:
            cache = self.cache if stop is None else self.owned()
            cache.pool.reserve(cache, max((stop or 0) - min(cache.offsets), 0))

    def quantize(self, bits: int) -> None:
        if check_bits("kv_bits", bits) and self.pooled:
            raise ValueError(
                f"A pooled cache cannot turn to kv_bits={bits} part-way. Attach the model with "
                f"key_bits={bits} and value_bits={bits} instead."
            )
        self._hold(self.cache.quantized(bits, bits))

    def expect_padding(self, lengths: Sequence[int] | None) -> None:
        """The next calls feed these many real tokens to each row, then padding. None ends that."""
        offsets = self.offsets
        self.stops = None if lengths is None else [*map(add, offsets, lengths)]

    def last_fits_a_piece(self, n_tokens: int) -> bool:
        """Whether all that a call sees in the last layer may be gathered at once."""
        view, dtype = self.layers[-1], self.cache.options["dtype"]
        seen = sum(min(held, view.window or held) + n_tokens for held in view.offsets)
        return (
            seen * view.n_kv_heads * (view.head_dim + view.value_dim) * dtype.size <= piece_bytes()
        )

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
