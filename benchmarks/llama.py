"""A model of Llama 3 8B's shape with random weights."""

from functools import cache
from typing import Any

import mlx.core as mx
from harness import WARMING, memory_budget, sized
from layers import HEAD_DIM, KV_HEADS, LAYERS, QUERY_HEADS, TOKEN_BYTES
from mlx.utils import tree_map
from mlx_lm.models import llama

N_LAYERS = 4 if WARMING else LAYERS
WEIGHT_BYTES = sized(16 * 10**9, 0)


def fits(n_tokens: int) -> bool:
    return WEIGHT_BYTES + 1.3 * n_tokens * LAYERS * TOKEN_BYTES < memory_budget()


def _build(**more: Any) -> Any:
    return llama.Model(
        llama.ModelArgs(
            model_type="llama",
            hidden_size=sized(4096, 64),
            num_hidden_layers=N_LAYERS,
            intermediate_size=sized(14336, 64),
            num_attention_heads=QUERY_HEADS,
            num_key_value_heads=KV_HEADS,
            head_dim=HEAD_DIM,
            rms_norm_eps=1e-5,
            vocab_size=sized(128256, 256),
            max_position_embeddings=2**18,
            tie_word_embeddings=False,
            **more,
        )
    )


@cache
def weights() -> Any:
    def random(like: mx.array) -> mx.array:
        if like.ndim == 1:
            return mx.ones(like.shape, mx.bfloat16)
        weight = mx.random.normal(like.shape, mx.bfloat16) * 0.02
        mx.eval(weight)
        return weight

    return tree_map(random, _build().parameters())


def model(window: int | None = None) -> Any:
    """With a window, three layers in four slide. All models share one set of weights."""
    kinds = ["sliding_attention"] * 3 + ["full_attention"]
    more = {"sliding_window": window, "layer_types": kinds * (N_LAYERS // 4)} if window else {}
    made = _build(**more)
    made.update(weights())
    return made
