"""PyTorch's best fused attention on the same card, as an outside yardstick. Needs CUDA and torch.

Its figure is device time alone, from a replayed CUDA graph, with no append. Ours includes the
append and the host.
"""

import importlib.util
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

_CASES = {
    "1K": ([1024], 1),
    "32K": ([32768], 1),
    "128K": ([131072], 1),
    "16 rows of 512 to 8,192": ([512 * (i + 1) for i in range(16)], 1),
    "4,096 tokens, 4 queries": ([4096], 4),
}
_LAYERS = 32


def _graph_time(attend: Callable[[int], Any]) -> float:
    import torch

    attend(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in range(_LAYERS):
            attend(layer)
    times = []
    for _ in range(10):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / _LAYERS)
    return statistics.median(times)


def _candidates(lengths: list[int], n_queries: int) -> dict[str, Callable[[int], Any]]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def noise(*shape: int) -> Any:
        return torch.randn(*shape, 128, device="cuda", dtype=torch.bfloat16)

    if len(lengths) > 1:
        queries, layers = noise(len(lengths), 32), noise(_LAYERS, 2, sum(lengths), 8)
        ends = torch.tensor([0, *lengths], device="cuda").cumsum(0).int()
        rows = torch.arange(len(lengths) + 1, device="cuda").int()
        arguments = rows, ends, 1, max(lengths), 0.0, False, False
        flash = torch.ops.aten._flash_attention_forward
        return {"flash varlen": lambda i: flash(queries, *layers[i], *arguments)}

    layers = noise(_LAYERS, 2, 1, 8, lengths[0])

    def through(backend: Any, queries: Any) -> Callable[[int], Any]:
        def attend(layer: int) -> Any:
            with sdpa_kernel(backend):
                return torch.nn.functional.scaled_dot_product_attention(
                    queries, *layers[layer], enable_gqa=queries.shape[1] > 8
                )

        return attend

    return {
        f"{backend.name.lower()}, {form}": through(backend, queries)
        for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)
        for form, queries in (
            ("grouped", noise(1, 32, n_queries)),
            ("stacked", noise(1, 8, 4 * n_queries)),
        )
    }


def _measure() -> None:
    best = {}
    for name, case in _CASES.items():
        times = {}
        for backend, attend in _candidates(*case).items():
            try:
                times[backend] = _graph_time(attend)
            except RuntimeError as error:
                print(f"{backend} does not take {name}: {error}", file=sys.stderr)
        if times:
            best[name] = min(times.items(), key=lambda item: item[1])
    print(json.dumps(best))


def run() -> Iterator[Any]:
    import mlx.core as mx
    from harness import Result, clean, race
    from layers import LAYERS, our_cache, our_step

    if not (mx.cuda.is_available() and importlib.util.find_spec("torch")):
        return
    clean()
    # In a process of its own, so that the two allocators do not compete.
    printed = subprocess.run([sys.executable, __file__], stdout=subprocess.PIPE, check=True).stdout
    for name, (backend, peer) in json.loads(printed).items():
        lengths, n_queries = _CASES[name]
        ours = race([our_step(our_cache(LAYERS, lengths), LAYERS, n_queries)], LAYERS)[0].median
        yield Result(f"Against PyTorch, {name}", ours, peer, "us", None, f"of {backend}")


if __name__ == "__main__":
    _measure()
