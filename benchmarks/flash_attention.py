"""Print PyTorch's FlashAttention time, in microseconds, for each `tokens,history` argument.

The shape is Llama 3 8B's. The figure is device time alone, from a replayed CUDA graph, with no
mask and no append, and for the quicker of two ways to lay the queries out.
"""

import statistics
import sys

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_LAYERS = 8


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, 128, device="cuda", dtype=torch.bfloat16)


def _time(queries: torch.Tensor, layers: torch.Tensor) -> float:
    def step() -> None:
        for keys, values in layers:
            torch.nn.functional.scaled_dot_product_attention(queries, keys, values, enable_gqa=True)

    step()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        step()
    for _ in range(15):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / _LAYERS)
    return statistics.median(times)


if __name__ == "__main__":
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for argument in sys.argv[1:]:
            n_tokens, history = map(int, argument.split(","))
            layers = _noise(_LAYERS, 2, 1, 8, history)
            grouped, stacked = _noise(1, 32, n_tokens), _noise(1, 8, 4 * n_tokens)
            print(min(_time(grouped, layers), _time(stacked, layers)))
