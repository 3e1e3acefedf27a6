"""What the disk tier writes, and how it copes with many files. It needs no GPU:

    KVCACHE_BENCH=real python benchmarks/run.py --only disk_counts

A model is stood in for by one layer of each kind, with its windows and the ratios between the
bytes of its kinds.
"""

import random
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
from harness import MODE, Result, in_turns, stopwatch
from suite_recomputed import SHAPES, Shape

from kvcache import Pool
from kvcache.disk import file_format
from kvcache.spec.arguments import token_ids
from kvcache.spec.layout import Layout

N_TURNS, N_FILES = (50, (10_000, 100_000)) if MODE == "real" else (3, (20, 200))
_DIM, _SYSTEM = 256, 4096
_HEAD_BYTES = 4 * _DIM


def _settle(pool: Pool) -> None:
    """Let the writer do all that is due, so that no turn is spared by being too quick for it."""
    backlog = pool._disk.writer.backlog
    while True:
        with pool._block_pool.lock:
            if backlog.next_work() is None:
                return
        time.sleep(0.002)


def written(shape: Shape, reasoning: bool, folder: str) -> tuple[int, int, int]:
    """The bytes written by an agent's turns and a flush, by its exit, and of its final cache."""
    rng, state_bytes = random.Random(0), shape.state_tokens * _HEAD_BYTES
    state = [mx.zeros((state_bytes,), mx.uint8)] if state_bytes else None

    def words(n: int) -> list[int]:
        return [rng.randrange(100_000) for _ in range(n)]

    with Pool(
        n_layers=len(shape.heads),
        n_kv_heads=shape.heads,
        head_dim=_DIM,
        window=shape.windows,
        checkpoints=state is not None,
        max_bytes=2**28,
        target="ops",
        weights="zeros",
        disk=folder,
    ) as pool:
        history = words(_SYSTEM)
        for _ in range(N_TURNS):
            prompt = history + words(rng.randrange(50, 600))
            thoughts, answer = words(300 * reasoning), words(rng.randrange(30, 300))
            tokens, history = prompt + thoughts + answer, prompt + answer
            cache = pool.open(prompt)[0]
            for stop in len(prompt), len(tokens):
                n = stop - cache.offsets[0]
                offsets = pool.checkpoint_offsets(cache, n) if state else []
                for layer, heads in enumerate(shape.heads):
                    cache.append(layer, *[mx.zeros((1, heads, n, _DIM), mx.bfloat16)] * 2)
                for offset in offsets:
                    pool.checkpoint(cache, state, offset)
            pool.release(cache, tokens, checkpoint=state)
            _settle(pool)
        pool.flush()
        flushed = pool.stats()["disk_written_bytes"]
    kinds = zip(shape.heads, shape.windows, strict=True)
    final = sum(heads * min(len(tokens), window or len(tokens)) for heads, window in kinds)
    return flushed, pool.stats()["disk_written_bytes"] - flushed, final * _HEAD_BYTES + state_bytes


def _small_pool(folder: str) -> Pool:
    shape = {"n_layers": 1, "n_kv_heads": 1, "head_dim": 1}
    return Pool(**shape, max_bytes=2**20, target="ops", weights="zeros", disk=folder)


def _populate(folder: str, n_files: int) -> list[int]:
    """Conversations of four files that all part after one system prompt. Returns one of them."""
    rng, data = random.Random(0), memoryview(bytes(4 * file_format.SPAN))
    with _small_pool(folder) as pool:
        hasher = file_format.Hasher(Layout(**pool.options), recurrent=False)
    system, first = token_ids([rng.randrange(100_000) for _ in range(_SYSTEM)]), 0
    while n_files > 0:
        text = system.tobytes() + rng.randbytes(8 * 4 * file_format.SPAN)
        hashes = hasher.hashes(("zeros", None), text)
        for start in range(first, hashes.n_tokens, file_format.SPAN):
            head = file_format.head_of(hashes.label(0, start, start + file_format.SPAN), [data])
            path = Path(folder, "kvcache-v1", f"{uuid.uuid4().hex}.safetensors")
            path.write_bytes(head.encode() + data)
            n_files -= 1
        first = _SYSTEM
    return memoryview(text).cast("q").tolist()


def many_files() -> Iterator[Result]:
    opened: list[str] = []
    sys.addaudithook(
        lambda event, details: (
            event == "open"
            and str(details[0]).endswith(".safetensors")
            and opened.append(details[0])
        )
    )
    with tempfile.TemporaryDirectory() as few, tempfile.TemporaryDirectory() as many:
        prompts = {f: _populate(f, n) for f, n in zip((many, few), N_FILES[::-1], strict=True)}
        rebuilt = [stopwatch(lambda f=f: _small_pool(f).close()) for f in prompts]
        assert len(opened) >= 2 * sum(N_FILES)
        opened.clear()
        checked = dict.fromkeys(prompts, 0.0)

        def look_up(pool: Pool, folder: str) -> None:
            assert pool.lookup([*prompts[folder], 0]).n_from_disk == len(prompts[folder])

        def start(folder: str) -> float:
            began = time.perf_counter()
            with _small_pool(folder) as pool:
                look_up(pool, folder)
                took = time.perf_counter() - began
            checked[folder] = time.perf_counter() - began
            return took * 1e3

        starts = in_turns(lambda: start(many), lambda: start(few), rounds=5)
        with _small_pool(many) as large, _small_pool(few) as small:
            large.flush(), small.flush()
            lookups = in_turns(
                lambda: stopwatch(lambda: look_up(large, many)) * 1e3,
                lambda: stopwatch(lambda: look_up(small, few)) * 1e3,
                rounds=101,
            )
        assert not opened, "Starting and looking up must read no rows."
    among, meaning = f"among {N_FILES[1]:,} files", f"of the speed among {N_FILES[0]:,}"
    details = {"background_check_s": [*checked.values()], "rebuilding_the_index_s": rebuilt}
    yield Result(f"Start and first lookup {among}", *starts, "ms", None, meaning, details)
    yield Result(f"Lookup {among}", *lookups, "ms", 0.8, meaning)


def run() -> Iterator[Result]:
    for name, shape in SHAPES.items():
        most = 2 if shape.state_tokens or any(shape.windows) else 1.2
        for reasoning in False, True:
            with tempfile.TemporaryDirectory() as folder:
                ours, at_exit, final = (n / 1e6 for n in written(shape, reasoning, folder))
            what = f"Written in {N_TURNS} turns, {name}{', reasoning dropped' * reasoning}"
            yield Result(what, ours, final, "MB", 1 / most, "of it is the final cache")
            yield Result(
                f"{what}, with the exit",
                ours + at_exit,
                final,
                "MB",
                None,
                "of it is the final cache",
            )
    yield from many_files()
