"""The model cache: one KVCache for the attention layers, and the recurrent state beside it."""

import copy
import warnings
import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from operator import add, sub
from typing import Any, NamedTuple

import mlx.core as mx

from ..cache import KVCache, LayerView
from ..errors import KVCacheError, RollbackError, StepError, TrimPastStartError
from ..spec.arguments import index, integer, one_each
from ..spec.layout import check_bits
from ..spec.origin import Origin
from ..spec.retention import Retention, retention_of
from .recurrent import history
from .recurrent.history import Sizes, State
from .recurrent.modules import Arrays, Replay
from .shifts import GroupStarts, Shifts
from .weights import Weights, is_reusable


class StateSlots(NamedTuple):
    of_layer: tuple[range, ...] = ()
    """For each recurrent layer, its part of the state's arrays."""
    first: int = 0
    """The number of the layer that comes first in the model's list."""
    stand_in: bool = False
    """Whether the model has no attention, and the KVCache only counts its tokens."""

    @classmethod
    def of(cls, sizes: Sequence[int], first: int, stand_in: bool) -> "StateSlots":
        ends = pairwise(accumulate(sizes, initial=0))
        return cls(tuple(range(*pair) for pair in ends), first, stand_in)


class Prompt(NamedTuple):
    """What is known of one row's latest prompt."""

    end: int = 0
    guessed: bool = True
    """Whether `end` was inferred from the lengths of the calls."""
    fetched: bool = False
    """Whether the row is a stored prompt that has not been continued yet."""
    padding: int = 0
    """So many columns of the next calls come before its first token."""


class Habits(NamedTuple):
    """How the model uses its attention layers."""

    shared_layers: frozenset[int] = frozenset()
    """Those whose keys later layers attend to as well."""
    mask_rank: int = 4
    chunked_layers: frozenset[int] = frozenset()


class Shape:
    """What follows from a KVCache's options and target, worked out once."""

    def __init__(self, kv: KVCache) -> None:
        options = kv.options
        self.views: list[LayerView] = [kv.layer(i) for i in range(options["n_layers"])]
        known: dict[tuple[int | None, int], Retention] = {}
        for view in self.views:
            known.setdefault((view.window, view.keep), retention_of(view.window, view.keep))
        self.retentions = [known[view.window, view.keep] for view in self.views]
        self.quantized = bool(options["key_bits"] or options["value_bits"])
        self.recent = options.get("recent", 0)
        self.rollback, self.dtype = options["rollback"], options["dtype"]
        self.indexed, self.index_group = "index_dim" in options, options.get("index_group", 1)
        # On ops, a write that is submitted early may have to copy its layer.
        parts = () if kv.target == "ops" else (1, 2, 3)
        self.quarters = frozenset(len(self.views) * part // 4 - 1 for part in parts)
        """The layers after which a pass submits what it has built, to keep the GPU busy."""


class ModelCache:
    """A batch of sequences in one model. Attention layers are numbered first, then recurrent ones.

    Programs copy caches freely, and often only to throw most of the copy away. So copies share one
    KVCache until one of them changes it. What describes the rows changes in one update of the
    attributes, which no interrupt can split.
    """

    kv: KVCache
    shape: Shape
    _sharers: "weakref.WeakSet[ModelCache]"

    def __init__(self, kv: KVCache, batched: bool = False) -> None:
        self.batched = batched
        """Whether the model gets its offsets as an array."""
        self.current: Any = None
        """The pass that is running."""
        self.slots, self.state, self.habits = StateSlots(), State([], ()), Habits()
        self.prompts = (Prompt(),) * len(kv.offsets)
        self.shifts = (Shifts(),) * len(kv.offsets)
        self.group_starts = (GroupStarts(),) * len(kv.offsets)
        self.stops: list[int] | None = None
        """While a padded prompt is fed, the offset at which each row's real tokens end."""
        self.grid = 0
        """If set, checkpoints lie only at ends of passes on its multiples, and so change no bit."""
        self.checked: Weights | None = None
        """The weights that the rows' origins were last brought up to date for."""
        self.decoding = False
        """Whether the last pass had one token, so that another like it needs fewer checks."""
        self.scratch: dict[str, Any] = {}
        """For the layers, until the next pass or direct change."""
        self._runner: Callable[[], Any] = lambda: None
        self._sizes = Sizes()
        self._hold(kv)

    def _hold(self, kv: KVCache, **changes: Any) -> None:
        before = vars(self).get("_sharers")
        vars(self).update(kv=kv, shape=Shape(kv), _sharers=weakref.WeakSet([self]), **changes)
        if before is not None:
            before.discard(self)
        self._count_state()

    def _count_state(self) -> None:
        if self.slots.of_layer and self.kv.pool is not None:
            if not (self._sizes.token if self.shape.rollback else self._sizes.row):
                self._sizes = Sizes.of(self.state)
            kept = self._sizes.of_histories(self.state.histories)
            self.kv.state_bytes = self._sizes.row * self.n_rows + kept

    @property
    def runner(self) -> Any:
        """That of the model which this cache is known to fit. A stored prompt must not keep it."""
        return self._runner()

    def belong_to(self, runner: Any, habits: Habits) -> None:
        self._runner, self.habits = weakref.ref(runner), habits

    @property
    def pooled(self) -> bool:
        return self.kv.pool is not None

    @property
    def n_rows(self) -> int:
        return len(self.prompts)

    @property
    def n_layers(self) -> int:
        return len(self.shape.views) * (not self.slots.stand_in) + len(self.slots.of_layer)

    @property
    def offsets(self) -> list[int]:
        """Those of the last whole step."""
        return self.kv.offsets if self.state.offsets is None else list(self.state.offsets)

    @property
    def loose(self) -> bool:
        """Whether the state was last written from outside, and so goes with no known offset."""
        return bool(self.slots.of_layer) and self.state.offsets is None

    @property
    def mid_step(self) -> bool:
        offsets = self.state.offsets
        return self.kv.mid_step or (offsets is not None and list(offsets) != self.kv.offsets)

    def require_whole(self, action: str) -> None:
        if not self.mid_step:
            return
        if min(map(sub, self.kv.offsets, self.offsets)) < 0:
            raise StepError(
                f"The recurrent state is at {self.offsets}, but the KVCache was trimmed to "
                f"{self.kv.offsets} without it. Make a new cache, and trim with kvcache.lm.trim()."
            )
        n_ahead = sum(list(view.offsets) != self.kv.offsets for view in self.shape.views)
        n_layers = len(self.shape.views)
        how_far = f"Only {n_ahead} of {n_layers} layers have this step. " * (0 < n_ahead < n_layers)
        raise StepError(
            f"{how_far}The cache cannot {action} in mid-step. Call trim(0) to return to the last "
            "whole step."
        )

    def owned(self) -> KVCache:
        """The KVCache, for changing."""
        if len(self._sharers) > 1:
            self._hold(KVCache.from_rows([(self.kv, row) for row in range(self.n_rows)]))
        return self.kv

    def reusable(self) -> bool:
        return all(map(is_reusable, self.kv.origins))

    def note_weights(self, weights: Weights) -> None:
        """Before these weights add to the rows."""
        kv, histories = self.owned(), list(self.state.histories)
        origins, named = list(kv.origins), weights.name if self.pooled else weights
        for row, (origin, offset) in enumerate(zip(kv.origins, self.offsets, strict=True)):
            if not offset and not self.loose:  # A pool sees to its own rows here.
                origins[row] = origin if self.pooled else Origin.now(weights)
                continue
            origin = origin or Origin.now(None)
            if not weights.made(origin):
                if self.prompts[row].fetched:
                    raise KVCacheError(
                        "This stored prompt was made by other weights than the model has now. "
                        "Fetch it again, and give each model a key of its own."
                    )
                warnings.warn(
                    "The model's weights are not those that made this cache's tokens. It goes on "
                    "from them, but will never be stored for reuse.",
                    stacklevel=5,
                )
                origin, histories[row : row + 1] = origin._replace(reusable=False), [()]
            origins[row] = origin._replace(weights=named)
        state = self.state._replace(histories=tuple(histories[: len(self.state.histories)]))
        self.state, kv.origins[:], self.checked = state, origins, weights
        self.prompts = tuple(prompt._replace(fetched=False) for prompt in self.prompts)

    def mark_fetched(self) -> None:
        self.prompts = tuple(prompt._replace(fetched=True) for prompt in self.prompts)
        self.checked = None

    def spoil(self, unless: Callable[[Origin | None], bool] = lambda origin: False) -> None:
        """Never store these rows: tokens come that nothing can vouch for."""
        origins = self.owned().origins
        origins[:] = [o if unless(o) else (o or Origin())._replace(reusable=False) for o in origins]

    def end_prompt(self, row: int, end: int, guessed: bool) -> None:
        self.kv.pool.end_prompt(self.owned(), end, row)
        prompt = Prompt(end, guessed, padding=self.prompts[row].padding)
        self.prompts = (*self.prompts[:row], prompt, *self.prompts[row + 1 :])

    def hold_state(self, slots: StateSlots, arrays: Arrays | None = None) -> None:
        """Begin to follow recurrent layers, whose state at the present offsets is this."""
        arrays = arrays or [None] * sum(map(len, slots.of_layer))
        offsets = tuple(self.kv.offsets) if slots.of_layer else None
        vars(self).update(slots=slots, state=State(arrays, ((),) * self.n_rows, offsets))
        self._count_state()

    def settle(self, state: State) -> None:
        self.state = state
        self._count_state()

    def loosened(self) -> Arrays:
        """The state's arrays, for writing by anything but a pass."""
        if self.slots.stand_in:  # Then nothing counts the tokens.
            self.spoil()
        self.state = State(list(self.state.arrays), ((),) * self.n_rows)
        return self.state.arrays

    def compact(self) -> None:
        """For a row that leaves a batch, or is stored: let go of the other rows' state."""
        if self.slots.of_layer and self.n_rows == 1 and not (self.mid_step or self.loose):
            self.settle(history.compacted(self.state))

    def trim(self, n: Any) -> None:
        """KVCache.trim(), for the recurrent state too."""
        offsets = self.offsets
        counts = [integer("n", count, 0) for count in one_each("n", n, self.n_rows, "row")]
        targets = [*map(sub, offsets, counts)]
        if min(targets) < 0:
            row = targets.index(min(targets))
            raise TrimPastStartError(
                f"Row {row} holds {offsets[row]:,} tokens, so {counts[row]:,} cannot be trimmed."
            )
        if not any(counts) and not self.mid_step:
            return
        # A program that puts back a state by hand then trims the attention layers alone.
        if not self.slots.of_layer or (self.loose and any(targets)):
            self.owned().trim(counts)
        else:
            self._trim_with_state(targets)
        if 0 in targets:
            self.checked = None

    def _trim_with_state(self, targets: list[int]) -> None:
        earlier = state = self.state
        if min(map(sub, self.kv.offsets, targets)) < 0:
            self.require_whole("be trimmed")
        if targets != self.offsets or self.loose:
            if problem := self._why_no_replay(targets):
                raise RollbackError(problem)
            replay = self._replay() if any(targets) else None
            state = history.rewound(earlier, targets, replay, self.replays_together)
        kv = self.owned()
        try:
            self.state = state  # First: trim(0) can finish from here, and not the other way round.
            kv.trim([*map(sub, kv.offsets, targets)])
        except RollbackError:
            self.state = earlier
            raise
        self._count_state()

    @property
    def replays_together(self) -> bool:
        """Whether one replay serves rows that go back by different counts."""
        recurrence = self.runner and self.runner.setup.recurrence
        return bool(recurrence and recurrence.pads)

    def _replay(self) -> Replay | None:
        """The model's, if it is still attached and has the weights that the histories need."""
        return None if self.runner is None else self.runner.replay_for(self.kv.origins)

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
        if any(targets) and not self._replay():
            return (
                "Recurrent layers go back by running again, but the model that filled this cache "
                "has been detached or has other weights. Make a new cache."
            )
        return None

    def can_trim_keys(self, n: int) -> bool:
        """For a cache of one row."""
        keep = min(r.keep if r.bounded else 2**62 for r in self.shape.retentions)
        keep = 0 if self.shape.recent else keep
        return n <= self.kv.trimmable[0] or 0 <= self.kv.offsets[0] - n <= keep

    def can_trim(self, n: int) -> bool:
        """For a cache of one row."""
        if n and self.slots.of_layer and self._why_no_replay([self.offsets[0] - n]):
            return False
        return self.can_trim_keys(n)

    def copy(self, batched: bool | None = None) -> "ModelCache":
        self.require_whole("be copied")
        other = copy.copy(self)
        other.batched = self.batched if batched is None else batched
        other.current, other.checked, other.scratch = None, None, {}
        other.stops = self.stops if batched is None else None
        self._sharers.add(other)
        return other

    def rows(self) -> list[tuple["ModelCache", int]]:
        return [(self, row) for row in range(self.n_rows)]

    def select(self, rows: Sequence[int]) -> None:
        if list(rows) != list(range(self.n_rows)):
            self.become([(self, index("row", row, self.n_rows)) for row in rows])

    def fork(self, rows: Sequence[int] | None = None) -> "ModelCache":
        """An independent cache with these rows, and no reservation. One row is no batch."""
        rows = range(self.n_rows) if rows is None else rows
        other = self.copy(batched=len(rows) != 1)
        if self.pooled or list(rows) != list(range(self.n_rows)):
            other.become([(self, index("row", row, self.n_rows)) for row in rows])
            other.reserve(0)
        if self.n_rows > 1:
            other.compact()
        return other

    @staticmethod
    def join(caches: Sequence["ModelCache"]) -> "ModelCache":
        """One batch of all their rows. They stay usable, and share their reservations with it."""
        joined = caches[0].copy(batched=True)
        if len(caches) > 1:
            joined.become([row for cache in caches for row in cache.rows()])
        return joined

    def become(self, rows: Sequence[tuple["ModelCache", int]]) -> None:
        """Hold these rows in place of its own."""
        integer("the number of rows", len(rows), 1)
        caches = list(dict.fromkeys(cache for cache, _ in rows))
        for cache in caches:
            cache.require_whole("be batched")
        # A cache from a file moves to where the model's own are.
        home = max(caches, key=lambda cache: (cache.pooled, cache.runner is not None)).kv
        moved = {cache: cache.moved(home.pool, home.target, home) for cache in caches}
        kv = KVCache.from_rows([(moved[cache], row) for cache, row in rows])
        slots, state = StateSlots(), State([], ())
        if all(cache.slots.of_layer for cache in caches):
            offsets = {cache: cache.offsets for cache in caches}
            picked = [(cache.state, row, offsets[cache][row]) for cache, row in rows]
            slots, state = self.slots, history.of_rows(picked)
        prompts = tuple(cache.prompts[row] for cache, row in rows)
        shifts = tuple(cache.shifts[row] for cache, row in rows)
        group_starts = tuple(cache.group_starts[row] for cache, row in rows)
        by_row = {"prompts": prompts, "shifts": shifts, "group_starts": group_starts}
        self._hold(kv, slots=slots, state=state, checked=None, **by_row)

    def moved(self, pool: Any, target: str | None, like: Any) -> KVCache:
        """The KVCache, or if it lies outside a pool, a copy there with the bits of `like`."""
        if (kv := self.kv).pool is not None or kv is like:
            return kv
        bits = like.options["key_bits"], like.options["value_bits"]
        if any(bits) and not self.shape.quantized:
            kv = kv.quantized(*bits, like.options.get("recent"))
        if pool is None and kv.target == target:
            return kv
        return KVCache.from_arrays(kv.to_arrays(), target, pool)

    def relocate(self, pool: Any, target: str | None = None) -> None:
        """Move into this pool, or with None out of any."""
        self._hold(KVCache.from_arrays(self.kv.to_arrays(), target or self.kv.target, pool))

    def quantize(self, bits: int) -> None:
        if check_bits("kv_bits", bits) and self.pooled:
            raise ValueError(
                f"A pooled cache cannot turn to kv_bits={bits} part-way. Attach the model with "
                f"key_bits={bits} and value_bits={bits} instead."
            )
        self._hold(self.kv.quantized(bits, bits))

    def reserve(self, n_tokens: int) -> None:
        """Pool.reserve(), if there is a pool."""
        if self.pooled:
            self.kv.pool.reserve(self.owned() if n_tokens else self.kv, n_tokens)

    def expect_padding(self, lengths: Sequence[int] | None) -> None:
        """The next calls feed these many real tokens to each row, then padding. None ends that."""
        self.stops = None if lengths is None else [*map(add, self.offsets, lengths)]

    def expect_left_padding(self, columns: Sequence[int]) -> None:
        rows = zip(self.prompts, columns, strict=True)
        self.prompts = tuple(prompt._replace(padding=n) for prompt, n in rows)

    def real_lengths(self, n_tokens: int) -> list[int] | None:
        if self.stops is None:
            return None
        return [min(n_tokens, n) for n in map(sub, self.stops, self.kv.offsets)]

    def pending(self) -> list[Any]:
        """Arrays whose evaluation finishes all work on the cache."""
        return [self.kv.state, self.state.arrays]

    def as_offset(self, offsets: Sequence[int]) -> int | mx.array:
        """As the model takes them. All layers of a step share the array."""
        if not self.batched:
            return offsets[0]
        known = self.scratch.get("offsets")
        if known is None or known[0] != offsets:
            known = self.scratch["offsets"] = offsets, mx.array([*offsets])
        return known[1]
