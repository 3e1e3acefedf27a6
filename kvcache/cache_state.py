"""What a KVCache consists of, and what can be asked of it without touching its rows."""

from typing import Any, Protocol

import mlx.core as mx

from . import targets
from .errors import KVCacheError
from .files import snapshot
from .spec.arguments import integer, show_bytes
from .spec.formats import dtype_name
from .spec.lengths import SequenceLengths
from .spec.retention import MAX_TOKENS
from .step.planner import Planner
from .storage.store import Store


class PoolLike(Protocol):
    """What a cache asks of the Pool that it is loaded into."""

    def _store_for(
        self, saved: snapshot.Snapshot, target: str | None
    ) -> tuple[Store, snapshot.Snapshot]: ...


class CacheState:
    metadata: dict[str, str]
    """What save() stores by default, and what load() found."""
    checkpoint: list[mx.array] | None = None
    """From a Pool with `checkpoints`: the arrays that were valid where open() left off."""
    _pool: PoolLike | None = None
    _consumed_by = ""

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
        self._planner.forget()
        store, self._live_store, self._consumed_by = self._store, None, by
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
        return self._planner.capacity

    @capacity.setter
    def capacity(self, capacity: int) -> None:
        held = max(max(layer_lens.held) for layer_lens in self._seq_lens.distinct())
        least = 1 if self._layout.first_global is None else max(held, 1)
        capacity = integer("capacity", capacity, least, MAX_TOKENS)
        self._planner.forget()
        self._store.extend_to(capacity)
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
        if options["window"] is None:
            del options["rollback"]
        if self._layout.first_global is not None:
            options["capacity"] = self.capacity
        options |= {"offsets": self.offsets, "target": self.target}
        shown = ", ".join(f"{name}={value}" for name, value in options.items() if value)
        unfinished = ", mid-step" if self._seq_lens.mid_step else ""
        return f"KVCache({shown}, {show_bytes(self.nbytes)}{unfinished})"
