"""Append plus attention on the shapes of real models, against the time to read the history once."""

import importlib.util
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
from harness import (
    MODE,
    K,
    Result,
    Timing,
    against_floor,
    clean,
    layers_that_fit,
    race,
    share,
    size_name,
    sized,
)

from kvcache import KVCache


class Case(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    n_tokens: int = 1
    history: int = 128 * K
    bits: int | None = None
    rows: int = 1
    rotary: int = 0
    """The size of the rotary part, in latent attention."""

    def __str__(self) -> str:
        shape = f"latent, {self.heads} heads" if self.rotary else f"{self.kv_heads} x {self.dim}"
        bits = f", {self.bits} bits" if self.bits else ""
        rows = f"{self.rows} rows of " if self.rows > 1 else ""
        return f"{self.n_tokens} on {rows}{size_name(self.history)}, {shape}{bits}"

    def cache(self, n_layers: int, capacity: int) -> KVCache:
        return KVCache(
            n_layers=n_layers,
            n_kv_heads=self.kv_heads,
            head_dim=self.dim,
            value_dim=self.rotary or self.dim,
            capacity=capacity,
            reserve=capacity,
            batch_size=self.rows,
            key_bits=self.bits,
            value_bits=self.bits,
        )

    @property
    def live_bytes(self) -> int:
        return self.cache(1, 256).nbytes // 256 * self.history


LLAMA, QWEN_DENSE, QWEN_MOE = Case(32, 8, 128), Case(24, 4, 256), Case(16, 2, 256)
GEMMA, GPT_OSS, GLM = Case(32, 4, 512), Case(64, 8, 64), Case(20, 1, 512, rows=4, rotary=64)
SHARE_OF_FLOOR = {
    LLAMA: 0.9,
    QWEN_DENSE: 0.85,
    QWEN_MOE: 0.8,
    GEMMA: 0.75,
    **{case._replace(n_tokens=4): 0.6 for case in (LLAMA, QWEN_DENSE, QWEN_MOE, GEMMA, GPT_OSS)},
    GLM: 0.5,
    # Decoding the codes takes time too, which weighs most on the quickest memory.
    LLAMA._replace(bits=8): 0.79,
    LLAMA._replace(bits=4): 0.54,
}
CHUNKS = [LLAMA._replace(n_tokens=n, history=64 * K) for n in (16, 64)]


def stepper(case: Case, n_layers: int) -> Callable[[], mx.array]:
    """A step on a filled cache. Each layer takes the last one's output, so none can overlap."""

    def noise(heads: int, n_tokens: int, dim: int) -> mx.array:
        x = mx.random.normal((case.rows, n_tokens, heads, dim), mx.bfloat16).swapaxes(1, 2)
        mx.eval(x)
        return x

    def new(n_tokens: int) -> list[mx.array]:
        return [noise(case.kv_heads, n_tokens, dim) for dim in (case.dim, case.rotary or case.dim)]

    cache, piece = case.cache(n_layers, case.history + K), new(min(case.history, 32 * K))
    while cache.offsets[0] < case.history:
        for layer in range(n_layers):
            cache.append(layer, *piece)
    mx.eval(cache.state)
    queries = noise(case.heads, case.n_tokens, case.dim + case.rotary)
    keys, values = new(case.n_tokens)

    def step() -> mx.array:
        if cache.offsets[0] > case.history + K // 4:
            cache.trim(cache.offsets[0] - case.history)
        out = keys if case.rotary else queries
        for layer in range(n_layers):
            if case.rotary:
                out = cache.attend(layer, queries, out[:, :1], values, latent=True)
            else:
                out = cache.attend(layer, out, keys, values)
        return out

    return step


def _timed(case: Case) -> tuple[Case, Timing]:
    clean()
    case = sized(case, case._replace(history=16))
    n_layers = layers_that_fit(case.live_bytes, min(16, 2**33 // case.live_bytes))
    return case, race([stepper(case, n_layers)], n_layers, overlaps=[True], n=40)[0]


def _flash_attention(cases: Iterable[Case]) -> list[float]:
    """In a process of its own, so that the two allocators do not compete."""
    clean()
    command = [sys.executable, str(Path(__file__).with_name("flash_attention.py"))]
    command += [f"{case.n_tokens},{case.history}" for case in cases]
    return list(map(float, subprocess.check_output(command).split()))


def run() -> Iterator[Result]:
    chunks: dict[Case, Timing] = {}
    for wanted in share([*SHARE_OF_FLOOR, *CHUNKS]):
        case, timing = _timed(wanted)
        yield against_floor(str(case), timing, case.live_bytes, SHARE_OF_FLOOR.get(wanted))
        if case in CHUNKS:
            chunks[case] = timing
    if chunks and MODE == "real" and mx.cuda.is_available() and importlib.util.find_spec("torch"):
        for (case, timing), peer in zip(chunks.items(), _flash_attention(chunks), strict=True):
            name, meaning = f"{case}, against FlashAttention", "of FlashAttention's speed"
            yield Result(name, timing.median, peer, "us", None, meaning)
