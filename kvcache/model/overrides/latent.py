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
from .override import History, join_heads, split_heads

_PIECE_SCORES = 2**27  # of all rows and heads, at a time
_LEAST_PIECE, _LARGEST_PIECE = 512, 8192  # tokens


def _expands(module: Any, n_new: int, n_held: int) -> bool:
    """Whether expanding the history takes fewer products.

    Absorbing makes each score and each summed value as wide as the latent. Expanding pays once
    per stored token instead. On a long history that wins from 171 new tokens at DeepSeek-V3's
    sizes, and from 399 at GLM-4.7-Flash's.
    """
    rank, expanded = module.kv_lora_rank, module.qk_nope_head_dim + module.v_head_dim
    return n_new * (n_held + n_new) * (2 * rank - expanded) > n_held * rank * expanded


def _keys_and_values(module: Any, latent: mx.array, rotary: mx.array) -> tuple[mx.array, mx.array]:
    content = module.embed_q(latent, transpose=False)
    position = mx.broadcast_to(rotary, (*content.shape[:3], rotary.shape[3]))
    return mx.concatenate([content, position], axis=-1), module.unembed_out(latent)


def _expanded(
    module: Any, queries: mx.array, latent: mx.array, rotary: mx.array, mask: CausalMask
) -> mx.array:
    """Attention over pieces of the history, so that no temporary grows with it."""
    n_queries, n_keys = queries.size // queries.shape[3], latent.shape[2]
    # Matrix products are slower on odd sizes.
    step = min(max(_PIECE_SCORES // n_queries // _LEAST_PIECE, 1) * _LEAST_PIECE, _LARGEST_PIECE)
    if n_keys <= step:
        whole = _keys_and_values(module, latent, rotary)
        return mx.fast.scaled_dot_product_attention(
            queries, *whole, scale=module.scale, mask=mask.value
        )
    queries, out, total = queries * module.scale, mx.array(0.0), mx.array(-mx.inf)
    for start in range(0, n_keys, step):
        piece = slice(start, min(start + step, n_keys))
        keys, values = _keys_and_values(module, latent[:, :, piece], rotary[:, :, piece])
        scores = queries @ keys.swapaxes(2, 3)
        if (visible := mask.between(piece.start, piece.stop)) is not None:
            scores = mx.where(visible, scores, mx.finfo(scores.dtype).min)
        weights = mx.softmax(scores, axis=-1, precise=True)
        tops = (x.max(axis=-1, keepdims=True) for x in (scores, weights))
        before, (out, total) = out, _merged(out, total, weights @ values, *tops)
        # A GPU keeps every temporary until its batch of work ends. So two pieces run at most.
        del keys, values, scores, weights
        mx.async_eval(out, total)
        mx.eval(before)
    return out.astype(queries.dtype)


@mx.compile
def _merged(
    out: mx.array, total: mx.array, piece: mx.array, top_score: mx.array, top_weight: mx.array
) -> tuple[mx.array, mx.array]:
    """`total` is the logarithm of the softmax's denominator.

    That of a piece follows from any score and its weight. mx.logsumexp would round it to 16 bits.
    """
    own = top_score.astype(mx.float32) - mx.log(top_weight.astype(mx.float32))
    share = mx.sigmoid(own - total)
    return out + share * (piece - out), mx.logaddexp(total, own)


def _queries(module: Any, x: mx.array) -> mx.array:
    if "q_proj" in module:
        return module.q_proj(x)
    return module.q_b_proj(module.q_a_layernorm(module.q_a_proj(x)))


def attended(
    module: Any,
    history: History,
    x: mx.array,
    query_gain: Any = None,
    latent_gain: float | None = None,
    queries: mx.array | None = None,
) -> mx.array:
    """Each head's result, as [batch, heads, tokens, v_head_dim]."""
    queries = _queries(module, x) if queries is None else queries
    queries = split_heads(queries, module.qk_nope_head_dim + module.qk_rope_head_dim)
    if query_gain is not None:
        queries = queries * query_gain
    content, position = mx.split(queries, [module.qk_nope_head_dim], axis=-1)
    latent, rotary = mx.split(module.kv_a_proj_with_mqa(x)[:, None], [module.kv_lora_rank], axis=-1)
    latent = module.kv_a_layernorm(latent)
    if latent_gain is not None:
        latent = latent * latent_gain
    if "rope" in module:  # Kimi's recurrent layers carry the positions, so its others have none.
        position, rotary = (module.rope(y, history.offset) for y in (position, rotary))
    if history.extends(module, x.shape[1], _expands):
        queries = mx.concatenate([content, position], axis=-1)
        return _expanded(module, queries, *history.extend(latent, rotary))
    absorbed = mx.concatenate([module.embed_q(content), position], axis=-1)
    summed = history.attend(absorbed, latent, rotary, scale=module.scale, latent=True)
    return module.unembed_out(summed)


def deepseek_v3(module: Any, history: History, x: mx.array) -> mx.array:
    return module.o_proj(join_heads(attended(module, history, x)))


def bailing_hybrid(module: Any, history: History, x: mx.array) -> mx.array:
    return module.dense(join_heads(attended(module, history, x)))


def bailing_moe_v3(module: Any, history: History, x: mx.array) -> mx.array:
    heads = attended(module, history, x)
    gates = mx.sigmoid(module.g_proj(x).astype(mx.float32)).astype(heads.dtype)
    return module.dense(join_heads(heads * split_heads(gates, 1)))


def kimi_k3(module: Any, history: History, x: mx.array) -> mx.array:
    out = join_heads(attended(module, history, x))
    return module.o_proj(out * mx.sigmoid(module.g_proj(x)) if module.use_gate else out)


def longcat_flash(module: Any, history: History, x: mx.array) -> mx.array:
    gains = module.mla_scale_q_lora, module.mla_scale_kv_lora
    return module.o_proj(join_heads(attended(module, history, x, *gains)))


def mistral4(module: Any, history: History, x: mx.array, attn_scale: mx.array) -> mx.array:
    return module.o_proj(join_heads(attended(module, history, x, attn_scale)))
