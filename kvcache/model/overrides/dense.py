"""Families with ordinary keys and values."""

from typing import Any

import mlx.core as mx

from .override import History, join_heads, split_heads


def gemma2(module: Any, history: History, x: mx.array) -> mx.array:
    """mlx-lm spells this attention out, since its stock one cannot cap the scores."""
    queries, keys, values = (
        split_heads(project(x), module.head_dim)
        for project in (module.q_proj, module.k_proj, module.v_proj)
    )
    queries, keys = (module.rope(y, offset=history.offset) for y in (queries, keys))
    softcap = module.attn_logit_softcapping
    out = history.attend(queries, keys, values, scale=module.scale, softcap=softcap)
    return module.o_proj(join_heads(out))


def stablelm(module: Any, history: History, x: mx.array) -> mx.array:
    """mlx-lm copies all the keys to float32 at each step. The kernel scores in float32 anyway."""

    def rotated(project: Any, norm: str) -> mx.array:
        heads = mx.unflatten(project(x), -1, (-1, module.head_dim))
        heads = module[norm](heads) if module.qk_layernorm else heads
        return module.rope(heads.swapaxes(1, 2), offset=history.offset)

    queries, keys = rotated(module.q_proj, "q_layernorm"), rotated(module.k_proj, "k_layernorm")
    out = history.attend(queries, keys, split_heads(module.v_proj(x), module.head_dim))
    return module.o_proj(join_heads(out))
