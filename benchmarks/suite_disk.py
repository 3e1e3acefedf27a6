"""The disk tier's speed and memory. suite_disk_counts.py has what needs no GPU.

Files go to the temporary folder, about 9 GB at a time. They were just written, so every side reads
them from the system's file cache, which is quicker than an SSD and so harder to keep up with.
"""

import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import llama
import mlx.core as mx
from harness import WARMING, K, Result, clean, decoding_ms, in_turns, size_name, sized, stopwatch
from layers import HEAD_DIM, KV_HEADS, TOKEN_BYTES, fill, stock_caches
from mlx_lm.generate import generate_step
from mlx_lm.models import cache as stock

from kvcache import Pool
from kvcache.lm import attach, detach
from kvcache.model.weights import digest

N_TOKENS, N_LAYERS = 2 * K if WARMING else sized(32 * K, 512), llama.N_LAYERS
TOKENS = [n % 251 for n in range(N_TOKENS)]
MAX_BYTES = (N_TOKENS + 4 * K) * N_LAYERS * TOKEN_BYTES
STATE_BYTES = sized(150 * 2**20, 2**16)  # Qwen3.6-27B's
_PREFILL = 2048


def new_pool(folder: str, **options: Any) -> Pool:
    shape = {"n_layers": N_LAYERS, "n_kv_heads": KV_HEADS, "head_dim": HEAD_DIM}
    return Pool(**shape | {"max_bytes": MAX_BYTES} | options, disk=folder, weights="noise")


def extra_memory(action: Callable[[], Any]) -> float:
    """Its peak in megabytes, on the device and in Python together, without what it returns."""
    clean()
    mx.reset_peak_memory()
    tracemalloc.start()
    result = action()
    host = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    mx.synchronize()
    extra = max(mx.get_peak_memory() - mx.get_active_memory(), 0) + host
    del result
    return extra / 1e6


def restored(pool: Pool, tokens: list[int]) -> Any:
    cache, n_reused = pool.open([*tokens, 0])
    assert n_reused == pool.stats()["disk_reused_tokens"] == len(tokens)
    return cache


def memory(folder: str, name: str, tokens: list[int], state_bytes: int = 0) -> Iterator[Result]:
    """Leaves the sequence in the folder."""
    options = {"checkpoints": state_bytes > 0, "max_bytes": MAX_BYTES + state_bytes}
    limit, meaning = 256 + state_bytes / 1e6, "within the limit on extra memory"
    state = [mx.ones((state_bytes // 48 // 4,)) for _ in range(48)] if state_bytes else None
    with new_pool(folder, **options) as pool:
        cache = fill(pool.open()[0], N_LAYERS, [len(tokens)])
        if state:
            pool.checkpoint(cache, state)
        extra = extra_memory(lambda: (pool.release(cache, tokens), pool.flush()))
    yield Result(f"Memory to write {name}", extra, limit, "MB", 1, meaning)
    with new_pool(folder, **options) as pool:
        extra = extra_memory(lambda: restored(pool, tokens))
    yield Result(f"Memory to restore {name}", extra, limit, "MB", 1, meaning)


def restoring(folder: str, model: Any) -> Iterator[Result]:
    paths, buffer = sorted(Path(folder).rglob("*.safetensors")), bytearray(2**25 + 2**16)
    saved = str(Path(folder, "mlx-lm.safetensors"))
    stock.save_prompt_cache(saved, stock_caches(N_LAYERS, [N_TOKENS]))

    def restore() -> float:
        with new_pool(folder) as pool:
            return stopwatch(lambda: restored(pool, TOKENS).state)

    def read() -> None:
        for path in paths:
            with path.open("rb", buffering=0) as file:
                assert file.readinto(buffer) == path.stat().st_size

    def prefill(tokens: list[int]) -> None:
        caches = stock.make_prompt_cache(model)
        for first in range(0, len(tokens), _PREFILL):
            model(mx.array([tokens[first : first + _PREFILL]]), cache=caches)
            mx.eval([cache.state for cache in caches])

    times = in_turns(
        restore,
        lambda: stopwatch(read),
        lambda: stopwatch(lambda: [cache.state for cache in stock.load_prompt_cache(saved)]),
        rounds=3,
    )
    ours, plain, loaded = (1e3 * took for took in times)
    name, details = f"Restore {size_name(N_TOKENS)}", {"bytes": N_TOKENS * N_LAYERS * TOKEN_BYTES}
    yield Result(name, ours, plain, "ms", 0.6, "of reading the files plainly", details)
    yield Result(
        f"{name}, against loading", ours, loaded, "ms", None, "of load_prompt_cache's speed"
    )
    prefill(TOKENS[: 2 * _PREFILL])
    computed = 1e3 * stopwatch(lambda: prefill(TOKENS))
    yield Result(f"{name}, against prefill", ours, computed, "ms", None, "faster than prefill")


def decoding(folder: str, model: Any) -> Result:
    pool = attach(model, max_bytes=MAX_BYTES, disk=folder).pool
    long, names, speeds = fill(pool.open()[0], N_LAYERS, [N_TOKENS]), count(), []
    steps = generate_step(mx.array(TOKENS[: sized(512, 8)]), model, max_tokens=-1)
    n_steps = sized(48, 4)

    def while_writing() -> float:
        before, began = pool.stats()["disk_written_bytes"], time.perf_counter()
        pool.release(long.fork(), TOKENS, namespace=(name := next(names)))
        took = decoding_ms(lambda: next(steps), n_steps)
        speeds.append((pool.stats()["disk_written_bytes"] - before) / (time.perf_counter() - began))
        pool.clear(name)
        return took

    ours, alone = in_turns(
        while_writing, lambda: decoding_ms(lambda: next(steps), n_steps), rounds=15
    )
    pool.close()
    detach(model)
    details = {"written_mb_per_s": [round(speed / 1e6) for speed in speeds]}
    return Result("Decode while writing", ours, alone, "ms", 1 / 1.05, "of decoding alone", details)


def run() -> Iterator[Result]:
    model = llama.model()
    (took,) = in_turns(lambda: stopwatch(lambda: digest(model)), rounds=2)
    yield Result("Identity of 16 GB of weights", 1e3 * took, 1e3, "ms", 1, "within a second")
    with tempfile.TemporaryDirectory() as folder:
        yield decoding(folder, model)
        yield from memory(folder, size_name(N_TOKENS), TOKENS)
        yield from restoring(folder, model)
    with tempfile.TemporaryDirectory() as folder:
        few = TOKENS[: N_TOKENS // 8]
        yield from memory(folder, f"{size_name(len(few))} and a checkpoint", few, STATE_BYTES)
