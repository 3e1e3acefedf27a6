"""Multi-head latent attention, as in DeepSeek-V3.

A token stores one latent, from which `embed_q` and `unembed_out` can expand each head's key and
value, and one rotary part that all heads share. As in mlx-lm, the latent is the cache's key and
the rotary part its value.

For most calls those matrices are *absorbed*: they go to the query and the result instead, so the
history is read as it is stored. A long call *expands* the history, a piece at a time.
"""

from typing import Any

import mlx.core as mx

from ..masks import CausalMask
from .family import History, join_heads, split_heads

_ALWAYS_ABSORBED = 64  # tokens: such calls can be fused, and are not bound by arithmetic
_PIECE_SCORES = 2**27  # of all rows and heads, at a time
_LEAST_PIECE, _LARGEST_PIECE = 512, 8192  # tokens


def _expands(module: Any, n_new: int, n_held: int) -> bool:
    """Whether expanding the history takes fewer products.

    Absorbing makes each score and each summed value as wide as the latent. Expanding pays once
    per stored token instead. On a long history that wins from 171 new tokens at DeepSeek-V3's
    sizes, and from 399 at GLM-4.7-Flash's.
    """
    if n_new <= _ALWAYS_ABSORBED:
        return False
    rank, expanded = module.kv_lora_rank, module.qk_nope_head_dim + module.v_head_dim
    return n_new * (n_held + n_new) * (2 * rank - expanded) > n_held * rank * expanded


@mx.compile
def _weights(scores: mx.array, top: mx.array) -> mx.array:
    return mx.exp(scores.astype(mx.float32) - top).astype(scores.dtype)


def _expanded(
    module: Any, queries: mx.array, latent: mx.array, rotary: mx.array, mask: CausalMask
) -> mx.array:
    """A running softmax over pieces of the history, so that no temporary grows with it."""
    queries = queries * module.scale
    n_queries, n_keys = queries.size // queries.shape[3], latent.shape[2]
    step = min(max(_PIECE_SCORES // n_queries, _LEAST_PIECE), _LARGEST_PIECE)
    top, sums = mx.array(mx.finfo(mx.float32).min), mx.array(0.0)
    for start in range(0, n_keys, step):
        stop = min(start + step, n_keys)
        # Otherwise MLX may expand many pieces before it has summed the first.
        piece = mx.depends(latent[:, :, start:stop], sums)
        content, values = module.embed_q(piece, transpose=False), module.unembed_out(piece)
        position = mx.broadcast_to(rotary[:, :, start:stop], (*content.shape[:3], rotary.shape[3]))
        scores = queries @ mx.concatenate([content, position], axis=-1).swapaxes(2, 3)
        if (visible := mask.between(start, stop)) is not None:
            scores = mx.where(visible, scores, -mx.inf)
        # The weights add up to about 1 at most, which keeps their sums within float16.
        before, top = top, mx.maximum(top, mx.logsumexp(scores, axis=-1, keepdims=True))
        weights = _weights(scores, top)
        total = weights @ mx.ones((stop - start, 1), weights.dtype)
        sums = sums * mx.exp(before - top) + mx.concatenate([weights @ values, total], axis=-1)
    return (sums[..., :-1] / sums[..., -1:]).astype(queries.dtype)


def _queries(module: Any, x: mx.array) -> mx.array:
    if "q_proj" in module:
        flat = module.q_proj(x)
    else:
        flat = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(x)))
    return split_heads(flat, module.qk_nope_head_dim + module.qk_rope_head_dim)


def _heads(
    module: Any,
    history: History,
    x: mx.array,
    query_gain: Any = None,
    latent_gain: float | None = None,
) -> mx.array:
    """Each head's result, as [batch, heads, tokens, v_head_dim]."""
    queries = _queries(module, x)
    if query_gain is not None:
        queries = queries * query_gain
    content, position = mx.split(queries, [module.qk_nope_head_dim], axis=-1)
    latent, rotary = mx.split(module.kv_a_proj_with_mqa(x)[:, None], [module.kv_lora_rank], axis=-1)
    latent = module.kv_a_layernorm(latent)
    if latent_gain is not None:
        latent = latent * latent_gain
    if "rope" in module:  # Kimi's recurrent layers carry the positions, so its others have none.
        position, rotary = (module.rope(y, history.offset) for y in (position, rotary))
    if history.prefers(lambda n_held: _expands(module, x.shape[1], n_held)):
        queries = mx.concatenate([content, position], axis=-1)
        return _expanded(module, queries, *history.extend(latent, rotary))
    absorbed = mx.concatenate([module.embed_q(content), position], axis=-1)
    summed = history.attend(absorbed, latent, rotary, scale=module.scale, latent=True)
    return module.unembed_out(summed)


def deepseek_v3(module: Any, history: History, x: mx.array) -> mx.array:
    return module.o_proj(join_heads(_heads(module, history, x)))


def bailing_hybrid(module: Any, history: History, x: mx.array) -> mx.array:
    return module.dense(join_heads(_heads(module, history, x)))


def bailing_moe_v3(module: Any, history: History, x: mx.array) -> mx.array:
    heads = _heads(module, history, x)
    gates = mx.sigmoid(module.g_proj(x).astype(mx.float32)).astype(heads.dtype)
    return module.dense(join_heads(heads * split_heads(gates, 1)))


def kimi_k3(module: Any, history: History, x: mx.array) -> mx.array:
    out = join_heads(_heads(module, history, x))
    return module.o_proj(out * mx.sigmoid(module.g_proj(x)) if module.use_gate else out)


def longcat_flash(module: Any, history: History, x: mx.array) -> mx.array:
    gains = module.mla_scale_q_lora, module.mla_scale_kv_lora
    return module.o_proj(join_heads(_heads(module, history, x, *gains)))


def mistral4(module: Any, history: History, x: mx.array, attn_scale: mx.array) -> mx.array:
    return module.o_proj(join_heads(_heads(module, history, x, attn_scale)))
