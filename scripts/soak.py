"""Many mixed operations on a contiguous and a pooled cache, checked bit for bit, in flat memory.

    python scripts/soak.py [--operations 1000000] [--streams 2] [--bits 4]

Results are collected lazily and compared now and then, so that the device is kept busy and a launch
that overtakes another has the chance to show.
"""

import argparse
import gc
import os
import random
import sys
import time
from dataclasses import replace

import mlx.core as mx
import numpy as np

from kvcache import KVCache, Pool, targets
from kvcache.targets.kernels import KernelTarget

WINDOWS, KEEP, DIM, LONGEST = [None, 24] * 8, 2, 64, 300
SHAPE = {
    "n_layers": len(WINDOWS),
    "n_kv_heads": 1,
    "head_dim": DIM,
    "window": WINDOWS,
    "keep": KEEP,
}
BANK = 4096
CALLS = [1, 1, 1, 1, 2, 4, 8, 14, 30, 50]


def seen(tokens: list[int], window: int | None) -> list[int]:
    if window is None or len(tokens) <= window:
        return tokens
    return tokens[:KEEP] + tokens[KEEP - window :]


class Soak:
    """A token's key in layer l is row `token + l` of a bank, and its value is the next row."""

    def __init__(self, seed: int, bits: int | None) -> None:
        self.random = random.Random(seed)
        bank = mx.random.normal((1, 1, BANK + 64, DIM), mx.bfloat16, key=mx.random.key(seed))
        self.bank, self.rows = bank, np.array(bank[0, 0].astype(mx.float32))
        options = {"key_bits": bits, "value_bits": bits}
        plain = KVCache(n_layers=1, n_kv_heads=1, head_dim=DIM, target="ops", **options)
        plain.append(0, bank, bank)
        self.keys, self.values = (np.array(x[0, 0].astype(mx.float32)) for x in plain.read(0))
        self.pool = Pool(**SHAPE, **options, max_bytes="8 MiB", grow=True, checkpoints=True)
        caches = KVCache(**SHAPE, **options, capacity=LONGEST + 64, reserve=8), self.pool.open()[0]
        self.sequences: list[tuple[KVCache, list[int]]] = [(cache, []) for cache in caches]
        self.got: list[mx.array] = []
        self.wanted: list[np.ndarray] = []
        self.tolerances: list[float] = []
        self.n_operations = self.n_wrong = 0

    def expect(self, got: mx.array, wanted: np.ndarray, tolerance: float = 0.0) -> None:
        self.got.append(got.reshape(-1, DIM))
        self.wanted.append(wanted)
        self.tolerances += [tolerance] * len(wanted)

    def step(self, cache: KVCache, tokens: list[int]) -> None:
        n, attending = self.random.choice(CALLS), self.random.random() < 0.5
        first, watched = self.random.randrange(BANK - n), self.random.randrange(len(WINDOWS))
        tokens += range(first, first + n)
        pieces = [self.bank[:, :, first + i : first + i + n] for i in range(len(WINDOWS) + 1)]
        for layer in range(len(WINDOWS)):
            if not attending:
                cache.append(layer, pieces[layer], pieces[layer + 1])
                continue
            out = cache.attend(layer, pieces[0], pieces[layer], pieces[layer + 1])
            if layer == watched:
                visible = np.array(seen(tokens, WINDOWS[layer])) + layer
                scores = self.keys[visible] @ self.rows[tokens[-1]] / DIM**0.5
                weights = np.exp(scores - scores.max())
                self.expect(
                    out[:, :, -1], (weights / weights.sum() @ self.values[visible + 1])[None], 0.05
                )
        self.n_operations += len(WINDOWS)

    def state(self, tokens: list[int]) -> list[mx.array]:
        return [self.bank[0, 0, mx.array(tokens)]]

    def manage(self, cache: KVCache, tokens: list[int]) -> None:
        """Calls on the pool that move its pages, while launches may be pending."""
        choice = self.random.random()
        if choice < 0.02:
            self.pool.clear()
        elif choice < 0.1:
            self.pool.max_bytes = self.random.choice(["4 MiB", "6 MiB", "8 MiB"])
        elif choice < 0.3:
            self.pool.reserve(cache, self.random.choice([0, 60]))
        elif tokens:
            self.pool.checkpoint(cache, self.state(tokens))

    def act(self) -> None:
        which = self.random.randrange(2)
        cache, tokens = self.sequences[which]
        choice = self.random.random()
        if len(tokens) > LONGEST and which:
            self.pool.release(cache, tokens, checkpoint=self.state(tokens))
            cache, n_reused = self.pool.open(tokens[: self.random.randrange(LONGEST)])
            self.sequences[which] = cache, tokens[:n_reused]
            if n_reused:
                self.expect(cache.checkpoint[0], self.rows[tokens[:n_reused]])
        elif which and choice > 0.9:
            self.manage(cache, tokens)
        elif len(tokens) > LONGEST:
            cache.reset()
            tokens.clear()
        elif choice < 0.5 or not tokens:
            self.step(cache, tokens)
            return
        elif choice < 0.8:
            layer = self.random.randrange(len(WINDOWS))
            visible = np.array(seen(tokens, WINDOWS[layer])) + layer
            keys, values = cache.read(layer)
            self.expect(keys, self.keys[visible])
            self.expect(values, self.values[visible + 1])
        elif choice < 0.99:
            n = self.random.randint(0, min(cache.trimmable[0], 9))
            cache.trim(n)
            del tokens[len(tokens) - n :]
        else:
            other = cache.fork()
            self.step(cache, list(tokens))  # A write to the original must not reach the fork.
            self.sequences[which] = other, tokens
        self.n_operations += 1

    def compare(self) -> None:
        got = np.array(mx.concatenate(self.got).astype(mx.float32))
        errors = np.abs(got - np.concatenate(self.wanted)).max(axis=1)
        self.n_wrong += int((~(errors <= self.tolerances)).sum())
        self.got, self.wanted, self.tolerances = [], [], []


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bits", type=int, choices=[8, 4])
    args = parser.parse_args(argv)
    streams = [mx.new_stream(mx.default_device()) for _ in range(args.streams)]
    soak, memory, start = Soak(args.seed, args.bits), [], time.perf_counter()
    while soak.n_operations < args.operations:
        while len(soak.got) < 200:
            with mx.stream(soak.random.choice(streams)):
                soak.act()
        soak.compare()
        if soak.n_operations * 20 >= args.operations * len(memory):
            gc.collect()
            for stream in streams:
                mx.synchronize(stream)
            memory.append(mx.get_active_memory() - soak.sequences[0][0].nbytes - soak.pool.nbytes)
            so_far = f"{soak.n_wrong} wrong rows, {max(memory) - memory[0]:,} bytes grown"
            print(f"{soak.n_operations:,} operations, {so_far}", file=sys.stderr)
    growth = max(memory) - memory[0]
    print(
        f"{soak.n_operations:,} operations on {soak.sequences[0][0].target}, {args.streams} "
        f"stream(s), {time.perf_counter() - start:.0f} s: {soak.n_wrong} wrong rows; memory grew "
        f"by at most {growth:,} bytes"
    )
    return int(soak.n_wrong > 0 or growth > 2**20)


if __name__ == "__main__":
    # On CUDA, cuDNN would compile a plan for every length that a long call meets.
    os.environ.setdefault("MLX_CUDA_USE_CUDNN_SDPA", "0")
    if isinstance(runner := targets.resolve(None), KernelTarget):  # Longer rows go in splits.
        runner.tuning = replace(runner.tuning, whole_row=128, least_split=64)
    sys.exit(main())
