"""Print the error of each sparse family's logits in 16 bits, against that on its own cache.

A token's error is the distance of its logits from those of the same weights in float32, in tiny
random models of several seeds. Now and then rounding makes another block win, on either cache, and
that token's error is far above the rest. So a cell has the ratio of the medians, and then the
counts of such tokens: kvcache's, and the model's own.
"""

import sys
from typing import Any

import mlx.core as mx
import numpy as np
import tiny_models
import tiny_vlms
from mlx.utils import tree_map

import kvcache.lm

NAMES = "deepseek_v32", "glm_moe_dsa", "minimax_m3_vl", "qwen4"
"""qwen4_exp has the attention of qwen4, and experts that MLX runs on a CPU only in float32."""
CALLS = 5, 30, 1, 1, 4, 54, 1
_NO_ROUTERS = {"num_hidden_layers": 2, "first_k_dense_replace": 2}
_DENSE = {"minimax_m3_vl": {"moe_layer_freq": [0, 0], "sparse_attention_freq": [1, 1]}}


def _logits(model: Any) -> mx.array:
    caches, outputs = model.make_cache(), []
    for n in CALLS:
        tokens = mx.random.randint(0, 89, (1, n), key=mx.random.key(len(outputs)))
        output = model(tokens, cache=caches)
        outputs.append(getattr(output, "logits", output).astype(mx.float32))
    mx.eval(logits := mx.concatenate(outputs, axis=1))
    return logits


def _cast(model: Any, dtype: mx.Dtype) -> None:
    def cast(x: mx.array) -> mx.array:
        return x.astype(dtype) if mx.issubdtype(x.dtype, mx.floating) else x

    model.update(tree_map(cast, model.parameters()))


def errors(name: str, dtype: mx.Dtype, n_seeds: int) -> tuple[np.ndarray, np.ndarray]:
    """Each token's, on kvcache and on the model's own cache."""
    ours, stock = [], []
    for seed in range(n_seeds):
        if name in tiny_vlms.FAMILIES:
            model = tiny_vlms.build(name, seed).language_model
        else:
            model = tiny_models.build(name, seed, **_NO_ROUTERS | _DENSE.get(name, {}))
        _cast(model, dtype)
        _cast(model, mx.float32)
        exact = _logits(model)
        _cast(model, dtype)
        stock += mx.linalg.norm(_logits(model) - exact, axis=2)[0].tolist()
        if (report := kvcache.lm.attach(model)).path != "fused" or report.kept:
            sys.exit(f"{name}: {report}")
        ours += mx.linalg.norm(_logits(model) - exact, axis=2)[0].tolist()
        kvcache.lm.detach(model)
    return np.array(ours), np.array(stock)


def _cell(ours: np.ndarray, stock: np.ndarray) -> str:
    usual = np.median(stock)
    return f"{np.median(ours) / usual:.2f}x; {sum(ours > 10 * usual)}, {sum(stock > 10 * usual)}"


def main() -> None:
    print("| Architecture | bfloat16 | float16 |\n|---|---|---|")
    for name in sys.argv[1:] or NAMES:
        cells = (_cell(*errors(name, dtype, 4)) for dtype in (mx.bfloat16, mx.float16))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
