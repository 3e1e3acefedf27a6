"""The tokens that a trace of agents makes each prefix cache compute. It needs no GPU:

    KVCACHE_BENCH=real python benchmarks/run.py --only recomputed

A model is stood in for by a few small layers, with the real model's windows and the real
ratios between the bytes of its kinds. Every cache gets the same bytes, as a multiple of the working
set: the most that the agents' conversations take at one time, each stored by itself.
"""

import copy
import multiprocessing
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from itertools import pairwise, product
from typing import Any, NamedTuple

import mlx.core as mx
from agent_trace import Request, requests
from harness import MODE, Result
from mlx_lm.models import cache as stock

from kvcache import Pool

MULTIPLES = (0.5, 1, 2, 4)
# Eviction was tuned on seeds 0 to 2, so it is measured on others.
SEEDS, N_REQUESTS = ((3, 4, 5), 150) if MODE == "real" else ((3,), 8)
_DIM, _HEAD_BYTES = 16, 64
_PREFILL, _DECODE, _GRID, _BLOCK = 2048, 256, 2048, 16


class Shape(NamedTuple):
    heads: list[int]
    windows: list[int | None]
    state_tokens: int = 0
    """The recurrent state's size, in tokens of one head."""

    def n_bytes(self, n_tokens: int) -> int:
        kinds = zip(self.heads, self.windows, strict=True)
        held = sum(heads * min(n_tokens, window or n_tokens) for heads, window in kinds)
        return (held + self.state_tokens) * _HEAD_BYTES

    def state(self) -> list[mx.array]:
        return [mx.zeros((self.state_tokens * _HEAD_BYTES,), mx.uint8)]


SHAPES = {
    "Llama 3 8B": Shape([1], [None]),
    "gpt-oss-20b": Shape([1, 1], [128, None]),
    "Gemma 4 31B": Shape([2] * 5 + [1], [1024] * 5 + [None]),
    "Qwen3.6-27B": Shape([1], [None], 2400),
}


def _rows(heads: int, n_tokens: int) -> mx.array:
    return mx.zeros((1, heads, n_tokens, _DIM), mx.bfloat16)


def _chunks(start: int, request: Request) -> Iterator[tuple[int, int]]:
    """A reply comes in larger steps than decoding's, which end wherever a checkpoint can fall."""
    n_prompt = len(request.prompt)
    end = n_prompt + len(request.reply)
    cuts = {*range(start, n_prompt, _PREFILL), n_prompt, end}
    return pairwise(sorted(cuts | {n for n in range(0, end, _DECODE) if n > n_prompt}))


def through_pool(shape: Shape, trace: Sequence[Request], max_bytes: int) -> Iterator[int]:
    """Each of these yields the tokens reused, request by request."""
    recurrent = shape.state_tokens > 0
    pool = Pool(
        n_layers=len(shape.heads),
        n_kv_heads=shape.heads,
        head_dim=_DIM,
        window=shape.windows,
        max_bytes=max_bytes,
        grow=True,
        checkpoints=recurrent,
        target="ops",
    )
    for request in trace:
        cache, n_reused = pool.open(request.prompt)
        for start, stop in _chunks(n_reused, request):
            offsets = pool.checkpoint_offsets(cache, stop - start) if recurrent else []
            for layer, heads in enumerate(shape.heads):
                cache.append(layer, *[_rows(heads, stop - start)] * 2)
            for offset in offsets:
                pool.checkpoint(cache, shape.state(), offset)
        state = shape.state() if recurrent else None
        pool.release(cache, request.prompt + request.reply, checkpoint=state)
        yield n_reused


def through_mlx_lm(shape: Shape, trace: Sequence[Request], max_bytes: int) -> Iterator[int]:
    """As mlx_lm.server uses its cache, with no limit on the number of entries."""
    stored = stock.LRUPromptCache(max_size=2**30, max_bytes=max_bytes)

    def fresh() -> list[Any]:
        layers = [stock.RotatingKVCache(n) if n else stock.KVCache() for n in shape.windows]
        if shape.state_tokens:
            layers.append(stock.ArraysCache(1))
            layers[-1][0] = shape.state()[0]
        return layers

    def feed(layers: list[Any], n_tokens: int) -> None:
        for layer, heads in zip(layers, shape.heads, strict=False):
            for n in filter(None, (n_tokens - 1, 1)):  # The single token cuts a ring to size.
                layer.update_and_fetch(*[_rows(heads, n)] * 2)

    for request in trace:
        layers, rest = stored.fetch_nearest_cache("model", request.prompt)
        layers, done = layers or fresh(), len(request.prompt) - len(rest)
        yield done
        tokens, n_prompt = request.prompt + request.reply, len(request.prompt)
        ends = [(request.n_system, "system"), (n_prompt - 2, "user")] if request.n_system else []
        for end, kind in [*ends, (n_prompt - 1, "assistant"), (len(tokens), "assistant")]:
            if end > done:
                feed(layers, end - done)
                stored.insert_cache("model", tokens[:end], copy.deepcopy(layers), cache_type=kind)
                if end < len(tokens):  # As in a pool, the running sequence counts.
                    stored.trim_to(n_bytes=max_bytes - sum(layer.nbytes for layer in layers))
                done = end


def _prefix_names(tokens: Sequence[int]) -> list[int]:
    names = [0]
    for token in tokens:
        names.append(hash((names[-1], token)))
    return names


def through_grid(shape: Shape, trace: Sequence[Request], max_bytes: int) -> Iterator[int]:
    """A model of a paged cache that keeps state at ends and on a grid, and evicts by age."""
    held: OrderedDict[tuple[str, int], int] = OrderedDict()
    block_bytes, state_bytes = _BLOCK * _HEAD_BYTES, shape.state_tokens * _HEAD_BYTES
    for request in trace:
        names, n_prompt = _prefix_names(request.prompt + request.reply), len(request.prompt)
        end, n_rows = len(names) - 1, 0
        while n_rows + _BLOCK < n_prompt and ("rows", names[n_rows + _BLOCK]) in held:
            n_rows += _BLOCK
        reach = range(min(n_rows + _BLOCK, n_prompt) - 1, 0, -1)
        n_reused = next((n for n in reach if ("state", names[n]) in held), 0)
        yield n_reused
        grid = [n for n in range(0, end, _GRID) if n > n_reused]
        used = [(("state", names[n]), state_bytes) for n in (*grid, n_reused, n_prompt, end) if n]
        used += [(("rows", name), block_bytes) for name in names[_BLOCK::_BLOCK][::-1]]
        for key, n_bytes in used:
            held[key] = n_bytes
            held.move_to_end(key)
        excess = sum(held.values()) - max_bytes
        while excess > 0:
            excess -= held.popitem(last=False)[1]


def unchanged(trace: Sequence[Request]) -> int:
    """The prompt tokens that some earlier sequence began with too."""
    seen: set[int] = set()
    total = 0
    for request in trace:
        names = _prefix_names(request.prompt + request.reply)
        total += sum(name in seen for name in names[1 : len(request.prompt)])
        seen.update(names)
    return total


def working_set(shape: Shape, trace: Sequence[Request]) -> int:
    sizes, most = {}, 0
    for request in trace:
        sizes[request.agent] = shape.n_bytes(len(request.prompt) + len(request.reply))
        most = max(most, sum(sizes.values()))
    return most


@lru_cache
def _trace(seed: int) -> list[Request]:
    return list(requests(seed, 6, N_REQUESTS))


def _reused(job: tuple[str, str, float | None, int]) -> int:
    model, side, multiple, seed = job
    mx.set_default_device(mx.cpu)
    shape, trace = SHAPES[model], _trace(seed)
    max_bytes = round(multiple * working_set(shape, trace)) if multiple else 2**30
    if MODE != "real":  # So short a trace has too few conversations for half of them to hold one.
        max_bytes = max(max_bytes, 2**23)
    through = {"kvcache": through_pool, "mlx-lm": through_mlx_lm, "grid": through_grid}[side]
    return sum(through(shape, trace, max_bytes))


def run() -> Iterator[Result]:
    runs = [
        *product(SHAPES, ("kvcache", "mlx-lm"), MULTIPLES),
        *product(SHAPES, ["kvcache"], [None]),
    ]
    runs += product([name for name in SHAPES if SHAPES[name].state_tokens], ["grid"], MULTIPLES)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as workers:
        counts = workers.map(_reused, [(*one, seed) for one in runs for seed in SEEDS])
        reused = {one: sum(next(counts) for _ in SEEDS) for one in runs}
    n_prompt = sum(len(request.prompt) for seed in SEEDS for request in _trace(seed))
    n_unchanged = sum(unchanged(_trace(seed)) for seed in SEEDS)
    for model, multiple in product(SHAPES, MULTIPLES):
        name, details = (
            f"{model} in {multiple}x the working set",
            {"model": model, "memory": multiple},
        )
        ours, peer = (n_prompt - reused[model, side, multiple] for side in ("kvcache", "mlx-lm"))
        unbounded = n_prompt - reused[model, "kvcache", None]
        fewer = "fewer prompt tokens computed than mlx-lm"
        yield Result(name, ours, peer, "tok", 1, fewer, details | {"unbounded": unbounded})
        if multiple == 2:
            yield Result(
                f"{name}, against no limit", ours, unbounded, "tok", 1 / 1.1, "of no limit"
            )
        if (model, "grid", multiple) in reused:
            sides = ("kvcache", "grid", "mlx-lm")
            ours, grid, peer = (n_unchanged - reused[model, side, multiple] for side in sides)
            fewer = "fewer unchanged tokens than a grid of 2,048"
            target = 2 if multiple >= 1 else None  # Less cannot hold the conversations' own rows.
            yield Result(
                f"{name}, against a grid", ours, grid, "tok", target, fewer, {"mlx-lm": peer}
            )
