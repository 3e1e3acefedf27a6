"""One memory budget over the pools of all the models that the engine switches between."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import mlx.core as mx
import psutil

from ..errors import CacheOverflowError
from ..lm.driver import Copies
from ..pool import Pool
from ..spec.device import free_memory
from ..spec.layout import Layout
from . import ranks

_BYTES_PER_PREFILL_TOKEN = 2**19  # activations: about eight bf16 vectors of a 32K-wide MLP
_POOL_SHARE = 0.8  # The rest is for attention over a long history, and for growing.
_STALE_AFTER = 100  # requests
_TOO_SMALL = ValueError, CacheOverflowError  # for a pool's first block, or for pinned pages


def prefill_bytes(step_size: int) -> int:
    return step_size * _BYTES_PER_PREFILL_TOKEN


def token_bytes(pool: Pool) -> int:
    """At least what one token takes in all layers together."""
    layers = Layout(**pool.options).layers
    width = sum(spec.heads * (spec.format.key_dim + spec.format.value_dim) for spec in layers)
    return width * pool.options["dtype"].size


class Budget:
    """The loaded model's pools may grow into all that the idle ones do not hold.

    An idle pool gives way to any running request. To stored prompts it gives way only if it is the
    larger, or stale, so a small model that is called now and then keeps its few prompts.
    """

    def __init__(
        self, max_bytes: int | None, stored_bytes: int | None, step_size: int, stored: Copies
    ) -> None:
        self._given, self._step_size, self._stored = max_bytes, step_size, stored
        if stored_bytes is None and max_bytes is None:
            stored_bytes = ranks.least(psutil.virtual_memory().total // 4)
        self.stored_bytes = stored_bytes
        """Only running requests may take more than this."""
        self._borrowed = 0
        self.owed = 0
        """What the system wants back from prompts outside a pool. Another thread sets it."""
        self.total = max_bytes or 0
        self.active: dict[Hashable, Pool] = {}
        self.idle: dict[Hashable, Pool] = {}
        """Least recently used first."""
        self._clock = 0
        self._idle_since: dict[Hashable, int] = {}
        self.past_evictions = 0
        """Those of pools that are gone."""

    def pools(self) -> list[Pool]:
        return list((self.idle | self.active).values())

    def park(self) -> None:
        """The loaded model has gone."""
        for key, pool in self.active.items():
            self.idle[key], self._idle_since[key] = pool, self._clock
        self.active = {}

    def clear_for_weights(self, n_bytes: int) -> None:
        while (short := n_bytes + prefill_bytes(self._step_size) - free_memory()) > 0:
            if not self._take(short, list(self.idle)):
                return

    def spare(self) -> int:
        """The budget, with the weights that are loaded now."""
        free = free_memory() + sum(pool.nbytes for pool in self.pools()) + self._stored.nbytes
        spare = max(_POOL_SHARE * (free - prefill_bytes(self._step_size)), free / 4)
        return self._given or ranks.least(int(spare))

    def activate(self, total: int, pools: dict[Hashable, Pool]) -> None:
        self.total = total
        for key, pool in pools.items():
            if self.idle.get(key, pool) is not pool:  # The model at that path has another shape.
                self._drop(key)
            self.idle.pop(key, None)
        self.active = pools
        for pool in pools.values():  # This holds while running requests have borrowed, too.
            pool.max_cached_bytes = self.stored_bytes
        # Stored prompts outside a pool cannot take room bit by bit, so they get half at once.
        held = sum(pool.nbytes for pool in pools.values())
        least = max(self._limit // 16, held) if pools else self._limit // 2
        while self._left() < least and self._take(least - self._left(), list(self.idle)):
            pass
        self._hold_to_limit()

    def _hold_to_limit(self) -> None:
        """Or to as little more as the active pools' live pages need."""
        while True:
            try:
                return self._divide(self._left(), may_shrink=True)
            except _TOO_SMALL:
                if not self._find_more():
                    raise

    @property
    def _limit(self) -> int:
        if self.stored_bytes is None:
            return self.total
        return min(self.stored_bytes + self._borrowed, self.total)

    def _left(self) -> int:
        outside = self._stored.nbytes if self.active else 0
        return self._limit - outside - sum(pool.nbytes for pool in self.idle.values())

    def _find_more(self) -> bool:
        if self._take(self._limit // 16, list(self.idle)):
            return True
        before = self._limit
        self._borrowed += max(before // 4, 2**16)
        return self._limit > before

    def _divide(self, n_bytes: int, may_shrink: bool = False) -> None:
        """A model and its draft get room for equally many tokens."""
        weights = {pool: token_bytes(pool) for pool in self.active.values()}
        for pool, weight in weights.items():
            share = max(n_bytes * weight // sum(weights.values()), 1)
            if may_shrink or share > pool.max_bytes:
                pool.max_bytes = share

    def _take(self, n_bytes: int, keys: list[Hashable]) -> bool:
        if keys:
            try:
                pool = self.idle[keys[0]]
                pool.max_bytes = max(pool.nbytes - max(n_bytes, 1), 1)
            except _TOO_SMALL:
                self._drop(keys[0])
            return True
        before = self._stored.nbytes
        if self.active and before:
            self._stored.shrink(before - n_bytes)
        return self._stored.nbytes < before

    def _drop(self, key: Hashable) -> None:
        pool = self.idle.pop(key)
        del self._idle_since[key]
        self.past_evictions += pool.stats()["evictions"]
        pool.close()

    def reclaim(self) -> bool:
        """Find more memory for a running request. False if there is none."""
        if found := self._find_more():
            self._divide(self._left())
        return not ranks.everywhere(not found)

    def borrow_for_checkpoints(self, n_running: int) -> None:
        """For a request that is about to be stored. Without one, a hybrid's rows are of no use."""
        for pool in self.active.values():
            stats = pool.stats()
            wanted = stats["live_bytes"] + 2 * stats["state_bytes"] // n_running
            while pool.max_bytes < wanted and self._find_more():
                self._divide(self._left())

    def rest(self) -> None:
        """No request is running, so what they borrowed goes back."""
        if self._borrowed:
            self._borrowed = 0
            self.activate(self.total, self.active)

    def expect(self, pool: Pool, n_tokens: int) -> None:
        """Make room for tokens at idle models' cost, where that is fairer than `pool` evicting."""
        while keys := [
            key
            for key, idle in self.idle.items()
            if idle.nbytes > pool.max_bytes or self._clock - self._idle_since[key] > _STALE_AFTER
        ]:
            if pool.stats()["free_bytes"] + pool.max_bytes - pool.nbytes >= (
                n_tokens * token_bytes(pool) + self._limit // 32
            ):
                return
            self._take(self._limit // 16, keys)
            self._divide(self._left())

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Let the active pools count on the whole budget. What the disk restores meanwhile stays.

        Going back may wait for the disk, as for an eviction.
        """
        self._divide(self.total)
        try:
            yield
        finally:
            self._hold_to_limit()

    def has_room_for_state(self, n_running: int) -> bool:
        """For one more request's recurrent state, which lies outside the pools.

        A step makes a new state beside the old one, for all rows at once.
        """
        held = sum(pool.stats()["state_bytes"] for pool in self.active.values())
        return ranks.everywhere(not n_running or free_memory() >= held + 2 * held // n_running)

    def count_request(self) -> None:
        self._clock += 1

    def trim_stored(self) -> None:
        """Hold the prompts that are stored outside any pool to the budget."""
        if not self.active:
            self._stored.shrink(self._left())

    def pay(self) -> None:
        owed, self.owed = self.owed, 0
        if owed and self._stored.nbytes:
            self._stored.shrink(self._stored.nbytes - owed)
            mx.clear_cache()

    def close(self) -> None:
        self.park()
        for key in list(self.idle):
            self._drop(key)
