"""Random use of a pool that is too small, against sequences that share nothing."""

import zlib
from collections import Counter
from contextlib import suppress
from itertools import accumulate

import mlx.core as mx
import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from reference import visible
from support import BF16, FINITE, assert_counts_agree, assert_same_bits, to_mlx
from sweeps import sized

from kvcache import CacheOverflowError, Pool, RollbackError

PICK = st.integers(0, 99)
RUNS = st.lists(
    st.tuples(st.integers(0, 1), st.sampled_from([1, 3, 16, 45, 90])), min_size=1, max_size=2
)
ANY_LIVE = precondition(lambda self: self.live)


def rows(tokens, layer, namespace):
    """As in a model, a token's row depends on everything before it."""
    start = zlib.crc32(repr((layer, namespace)).encode())
    sums = list(
        accumulate(tokens, lambda crc, token: zlib.crc32(bytes([token]), crc), initial=start)
    )
    halves = np.array(sums[1:], np.uint32).view(np.uint16).reshape(1, 1, -1, 2) & FINITE
    return np.tile(halves, 8).view(BF16)


def state(tokens, namespace):
    """A little more than a page."""
    return [to_mlx(np.tile(rows(tokens, "state", namespace)[0, 0, -1], 40))]


class Sequence:
    def __init__(self, cache, tokens, namespace, promised=0):
        self.cache, self.tokens, self.namespace, self.promised = cache, tokens, namespace, promised
        self.stale = False  # Whether it holds tokens from before a clear().


class PoolMachine(RuleBasedStateMachine):
    @initialize(
        windows=st.sampled_from([[None], [None, 20], [5, 5, None], [33], [8, 40]]),
        keep=st.sampled_from([0, 0, 3]),
        n_pages=st.sampled_from([12, 30, 200]),
        grow=st.booleans(),
        recurrent=st.sampled_from([False, False, True]),
    )
    def build(self, windows, keep, n_pages, grow, recurrent):
        self.windows, self.keep, self.roomy = windows, keep if any(windows) else 0, n_pages == 200
        shape = {"n_layers": len(windows), "n_kv_heads": 1, "head_dim": 16}
        shape |= {"window": windows, "keep": self.keep, "grow": grow, "checkpoints": recurrent}
        self.pool = Pool(**shape, max_bytes=n_pages * 1024)
        self.recurrent, self.roomy = recurrent, self.roomy and not recurrent
        self.live, self.stored = [], [([], None)]

    def extend(self, sequence, new):
        tokens = sequence.tokens + new
        sequence.stale &= bool(sequence.tokens or not new)
        try:
            for layer in range(len(self.windows)):
                x = to_mlx(rows(tokens, layer, sequence.namespace)[:, :, len(sequence.tokens) :])
                sequence.cache.append(layer, x, x)
            sequence.tokens = tokens
            if self.recurrent and len(new) > 1:
                at = len(tokens) - len(new) // 3
                self.pool.checkpoint(sequence.cache, state(tokens[:at], sequence.namespace), at)
        except CacheOverflowError:
            assert layer == 0 and len(tokens) > sequence.promised

    @rule(
        pick=PICK,
        cut=st.sampled_from([0, 2, 30]),
        runs=RUNS,
        reserve=st.sampled_from([0, 0, 40]),
        other=st.booleans(),
    )
    def open(self, pick, cut, runs, reserve, other):
        base, namespace = self.stored[pick % len(self.stored)]
        namespace = "other" if other and cut else namespace
        tokens = base[: max(len(base) - cut, 0)] + [t for t, n in runs for _ in range(n)]
        foreseen = self.pool.lookup(tokens, reserve, namespace)
        try:
            cache, n_reused = self.pool.open(tokens, reserve, namespace)
        except CacheOverflowError:
            assert reserve and not foreseen.fits
            return
        assert n_reused == foreseen.n_reused or not foreseen.fits
        if self.recurrent and n_reused:
            assert_same_bits(cache.checkpoint[0], state(tokens[:n_reused], namespace)[0])
        best = max(
            next(
                i
                for i in range(len(tokens))
                if i == len(tokens) - 1 or old[i : i + 1] != [tokens[i]]
            )
            for old in [[], *(old for old, space in self.stored if space == namespace)]
        )
        assert n_reused <= best
        if (
            self.roomy
            and not self.pool.stats()["evictions"]
            and self.pool.stats()["free_bytes"] + self.pool.max_bytes - self.pool.nbytes > 2**16
        ):
            assert n_reused == best
        self.live.append(
            Sequence(cache, tokens[:n_reused], namespace, reserve and len(tokens) + reserve)
        )
        self.check(self.live[-1])
        self.extend(self.live[-1], tokens[n_reused:])

    @ANY_LIVE
    @rule(pick=PICK, runs=RUNS)
    def append(self, pick, runs):
        for token, n in runs:
            self.extend(self.live[pick % len(self.live)], [token] * n)

    @ANY_LIVE
    @rule(pick=PICK)
    def fork(self, pick):
        old = self.live[pick % len(self.live)]
        try:
            self.live.append(Sequence(old.cache.fork(), old.tokens, old.namespace))
            self.live[-1].stale = old.stale
        except CacheOverflowError:
            assert any(sequence.promised for sequence in self.live)

    @ANY_LIVE
    @rule(pick=PICK, n=st.sampled_from([1, 5, 16, 40, 999]))
    def trim(self, pick, n):
        sequence = self.live[pick % len(self.live)]
        n = min(n, len(sequence.tokens))
        try:
            sequence.cache.trim(n)
            sequence.tokens, sequence.promised = (
                sequence.tokens[: len(sequence.tokens) - n],
                min(sequence.promised, 1),
            )
        except RollbackError:
            assert n > sequence.cache.trimmable[0]

    @ANY_LIVE
    @rule(pick=PICK, publish=st.sampled_from([True, True, False]))
    def finish(self, pick, publish):
        sequence = self.live.pop(pick % len(self.live))
        if publish:
            tokens, namespace = sequence.tokens, sequence.namespace
            last = state(tokens, namespace) if self.recurrent and tokens else None
            self.pool.release(sequence.cache, tokens, checkpoint=last, shared=pick % 5 == 0)
            if not sequence.stale:
                self.stored.append((tokens, namespace))

    @ANY_LIVE
    @rule(pick=PICK, n=st.sampled_from([0, 20, 100]))
    def reserve(self, pick, n):
        sequence = self.live[pick % len(self.live)]
        with suppress(CacheOverflowError):
            self.pool.reserve(sequence.cache, n)
            sequence.promised = n and len(sequence.tokens) + n

    @precondition(lambda self: len(self.stored) > 1)
    @rule(names=st.sampled_from([(), (None,), ("other",)]))
    def clear(self, names):
        self.pool.clear(*names)
        kept = [pair for pair in self.stored if names and pair[1] not in names]
        self.stored = [([], None), *kept]
        for sequence in self.live:
            sequence.stale |= not names or sequence.namespace in names

    @precondition(lambda self: len(self.stored) > 1)
    @rule(n_pages=st.sampled_from([12, 30, 60]))
    def change_the_budget(self, n_pages):
        with suppress(CacheOverflowError):
            self.pool.max_bytes, self.roomy = n_pages * 1024, False

    def check(self, sequence):
        assert sequence.cache.offsets == [len(sequence.tokens)]
        for layer, window in enumerate(self.windows):
            seen = visible(len(sequence.tokens) - 1, window, self.keep)
            wanted = rows(sequence.tokens, layer, sequence.namespace)[:, :, seen]
            assert_same_bits(
                mx.concatenate(sequence.cache.read(layer)), np.concatenate([wanted] * 2)
            )

    @invariant()
    def contents_and_counts_agree(self):
        references = Counter()
        for sequence in self.live:
            self.check(sequence)
            for table in sequence.cache._store.rows[0].tables:
                references.update(table.blocks.tolist())
        stats, blocks = self.pool.stats(), self.pool._arenas.blocks
        assert {block: n for block, n in enumerate(blocks.ref_count.tolist()) if n} == references
        assert blocks.live_pages == sum(blocks.size[block] for block in references)
        assert stats["live_bytes"] + stats["cached_bytes"] + stats["free_bytes"] == self.pool.nbytes
        assert self.pool.nbytes <= self.pool.max_bytes
        assert_counts_agree(self.pool)

    def teardown(self):
        if hasattr(self, "pool"):
            for sequence in self.live:
                sequence.cache._consume("the test").close()
            self.pool.clear()
            blocks = self.pool._arenas.blocks
            assert sorted(blocks._free_pages) == list(range(blocks.n_pages))
            assert not blocks.cache_count.any() and blocks.promised_pages == 0


def test_a_pool_behaves_as_unshared_caches_do(target, patched_tables):
    examples = sized(20, 120) if target == "ops" else sized(6, 25)
    run_state_machine_as_test(
        PoolMachine, settings=settings(max_examples=examples, stateful_step_count=30)
    )
