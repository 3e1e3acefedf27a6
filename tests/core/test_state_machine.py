"""Random sequences of calls, against the reference, bit for bit."""

import tempfile

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from reference import ReferenceCache
from support import BF16, F16, F32, MLX_TYPES, assert_holds, noise, to_mlx

from kvcache import CacheOverflowError, KVCache, RollbackError

CAPACITY = 150
FORMATS = {
    "bf16-odd": (BF16, 5, 2, None, None),
    "bf16": (BF16, 16, 16, None, None),
    "f16-1": (F16, 1, 1, None, None),
    "f32": (F32, 33, 7, None, None),
    "8-4": (BF16, 32, 32, 8, 4),
}


def awkward(rng, shape, dtype):
    """Noise with infinities, negative zeros and NaNs of any payload."""
    x = noise(rng, shape, dtype)
    odd = rng.random(shape) < 0.3 / shape[-1]
    x[odd] = rng.choice(np.array([np.inf, -np.inf, -0.0, np.nan]), odd.sum()).astype(dtype)
    bits = x.view(f"u{dtype.itemsize}")
    nans = np.isnan(x.astype(F32))
    bits[nans] |= rng.integers(0, 32, nans.sum()).astype(bits.dtype)
    return x


class Machine(RuleBasedStateMachine):
    def __init__(self, make, name):
        super().__init__()
        self.make = make
        self.dtype, self.key_dim, self.value_dim, *self.bits = FORMATS[name]

    @initialize(
        windows=st.lists(st.sampled_from([1, 2, 7, 20, None]), min_size=1, max_size=3),
        keep=st.sampled_from([0, 0, 1, 4, 17]),
        rollback=st.sampled_from([0, 3, 16]),
        reserve=st.sampled_from([None, 1, 10]),
        n_rows=st.integers(1, 3),
        seed=st.integers(0, 99),
    )
    def build(self, windows, keep, rollback, reserve, n_rows, seed):
        self.rng, self.windows, self.rollback = np.random.default_rng(seed), windows, rollback
        self.keep = min([keep, *(w - 1 for w in windows if w)]) if any(windows) else 0
        self.cache = self.make(
            n_layers=len(windows),
            head_dim=self.key_dim,
            value_dim=self.value_dim,
            capacity=CAPACITY,
            window=windows,
            keep=self.keep,
            rollback=rollback,
            reserve=reserve,
            batch_size=n_rows,
            dtype=MLX_TYPES[self.dtype],
            key_bits=self.bits[0],
            value_bits=self.bits[1],
        )
        self.reference = ReferenceCache(windows, self.keep, n_rows, *self.bits)
        self.highest = [0] * n_rows

    def feed(self, layers, n, lengths):
        n_rows = len(self.highest)
        for layer in layers:
            keys = awkward(self.rng, (n_rows, 2, n, self.key_dim), self.dtype)
            values = awkward(self.rng, (n_rows, 2, n, self.value_dim), self.dtype)
            self.cache.append(layer, to_mlx(keys), to_mlx(values), lengths)
            self.reference.append(layer, keys, values, lengths)

    def reach(self, n, lengths):
        counts = lengths or [n] * len(self.highest)
        return [
            offset + count for offset, count in zip(self.reference.offsets, counts, strict=True)
        ]

    @rule(n=st.sampled_from([0, 1, 1, 2, 5, 9, 33, 70]), ragged=st.booleans())
    def step(self, n, ragged):
        lengths = self.rng.integers(0, n + 1, len(self.highest)).tolist() if ragged else None
        order, reach = self.rng.permutation(len(self.windows)).tolist(), self.reach(n, lengths)
        if None in self.windows and max(reach) > CAPACITY:
            with pytest.raises(CacheOverflowError):
                self.feed(order[:1], n, lengths)
        else:
            self.feed(order, n, lengths)
            self.highest = list(map(max, self.highest, reach))

    @rule(n=st.sampled_from([1, 8, 40]))
    def abandon_a_step(self, n):
        offsets, reach = self.reference.offsets, self.reach(n, None)
        if len(self.windows) == 1 or max(reach) > CAPACITY:
            return
        self.feed([0], n, None)
        assert_holds(self.cache, self.reference)
        self.highest = list(map(max, self.highest, reach))
        if not self.rewind(offsets, lambda: self.cache.trim(0)):
            self.rewind([0] * len(offsets), self.cache.reset)

    def rewind(self, targets, call):
        try:
            call()
        except RollbackError:
            promised = zip(targets, self.highest, strict=True)
            assert any(self.keep < target < high - self.rollback for target, high in promised)
            return False
        self.reference.cut_to(targets)
        pairs = zip(targets, self.highest, strict=True)
        self.highest = [target if target <= self.keep else high for target, high in pairs]
        return True

    @rule(most=st.sampled_from([1, 3, 9, 30, 200]))
    def trim(self, most):
        offsets, allowed = self.reference.offsets, self.cache.trimmable
        counts = [int(self.rng.integers(0, min(most, offset) + 1)) for offset in offsets]
        targets = [offset - n for offset, n in zip(offsets, counts, strict=True)]
        done = self.rewind(targets, lambda: self.cache.trim(counts))
        rows = zip(counts, allowed, targets, strict=True)
        assert done == all(n <= limit or target <= self.keep for n, limit, target in rows)

    @rule()
    def trim_all_that_is_allowed(self):
        counts = self.cache.trimmable
        targets = [offset - n for offset, n in zip(self.reference.offsets, counts, strict=True)]
        assert self.rewind(targets, lambda: self.cache.trim(counts))

    @rule(row=st.integers(0, 2))
    def reset(self, row):
        row %= len(self.highest)
        targets = [0 if i == row else n for i, n in enumerate(self.reference.offsets)]
        assert self.rewind(targets, lambda: self.cache.reset(row))

    @rule(rows=st.lists(st.integers(0, 2), min_size=1, max_size=3), join=st.booleans())
    def fork(self, rows, join):
        rows = [row % len(self.highest) for row in rows]
        forks = [self.cache.fork([row]) for row in rows] if join else None
        self.cache = KVCache.join(forks) if join else self.cache.fork(rows)
        self.reference = self.reference.fork(rows)
        self.highest = [self.highest[row] for row in rows]

    @rule()
    def save_and_load(self):
        allowed = self.cache.trimmable
        with tempfile.TemporaryDirectory() as folder:
            self.cache.save(f"{folder}/cache")
            self.cache = KVCache.load(f"{folder}/cache")
        assert self.cache.trimmable == allowed

    @invariant()
    def agrees(self):
        assert_holds(self.cache, self.reference)


@pytest.mark.sweep
@pytest.mark.parametrize("name", FORMATS)
def test_any_sequence_of_calls_matches_the_reference(make, name):
    run_state_machine_as_test(
        lambda: Machine(make, name), settings=settings(max_examples=20, stateful_step_count=25)
    )
