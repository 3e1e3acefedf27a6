"""Families whose queries score an index, and then attend to the tokens that win."""

import copy
from typing import Any

import mlx.core as mx

from . import latent
from .override import Index, SparseHistory, join_heads, split_heads


def _altered(module: Any, **changes: Any) -> Any:
    other = copy.copy(module)
    for name, value in changes.items():
        setattr(other, name, value)
    return other


def deepseek_v32(module: Any, history: SparseHistory, x: mx.array) -> mx.array:
    """Latent attention to the best tokens. The indexer's constant factor changes no choice."""
    indexer, low_rank = module.indexer, module.q_a_layernorm(module.q_a_proj(x))
    asking = split_heads(indexer.wq_b(low_rank), indexer.head_dim)
    rows = indexer.k_norm(indexer.wk(x))[:, None]
    asking, rows = (indexer.rope(y, offset=history.offset) for y in (asking, rows))
    weights = indexer.weights_proj(x).swapaxes(1, 2)
    history.choose(asking, rows, indexer.index_topk, weights=weights)
    heads = latent.attended(module, history, x, queries=module.q_b_proj(low_rank))
    return module.o_proj(join_heads(heads))


def deepseek_v32_index(module: Any) -> Index:
    def with_budget(k: int) -> Any:
        return _altered(module, indexer=_altered(module.indexer, index_topk=k))

    return Index(module.indexer.head_dim, 1, with_budget)


def minimax_m3(module: Any, history: SparseHistory, x: mx.array) -> mx.array:
    """Each KV head has an index head, which chooses blocks by their best token."""
    asking = module.index_q_norm(split_heads(module.index_q_proj(x), module.index_head_dim))
    rows = module.index_k_norm(module.index_k_proj(x))[:, None]
    asking, rows = (module.index_rope(y, offset=history.offset) for y in (asking, rows))
    k, local = module.index_topk_blocks, module.index_local_blocks
    history.choose(asking, rows, k, module.index_block_size, local=local)
    queries, keys, values = (
        split_heads(project(x), module.head_dim)
        for project in (module.q_proj, module.k_proj, module.v_proj)
    )
    if module.use_qk_norm:
        queries, keys = module.q_norm(queries), module.k_norm(keys)
    queries, keys = (module.rope(y, offset=history.offset) for y in (queries, keys))
    return module.o_proj(join_heads(history.attend(queries, keys, values, scale=module.scale)))


def minimax_m3_index(module: Any) -> Index:
    def with_budget(k: int) -> Any:
        n_blocks = k + module.index_local_blocks
        return _altered(module, index_topk_blocks=n_blocks, index_block_size=3)

    return Index(module.index_head_dim, 1, with_budget)


def qwen4(
    module: Any, history: SparseHistory, x: mx.array, position_ids: mx.array | None = None
) -> mx.array:
    """A group of tokens is scored by the mean of their rows, rotated as its first token is."""
    indexer, rotate, (n_rows, n_tokens, _) = module.indexer, module.rotary_emb.apply_rotary, x.shape
    group = indexer.compress_ratio
    if position_ids is None:
        position_ids = mx.array(history.offset).reshape(-1, 1) + mx.arange(n_tokens)
    positions = mx.broadcast_to(position_ids, (3, n_rows, n_tokens))

    def summarize(groups: mx.array, firsts: mx.array) -> mx.array:
        means = indexer.k_layernorm(groups.astype(mx.float32).mean(axis=3).astype(groups.dtype))
        if (begun := history.group_positions()) is None:
            begun = positions[..., :1] - mx.arange(group - 1, 0, -1)
        begun = mx.broadcast_to(begun, (3, n_rows, group - 1))
        starts = mx.concatenate([begun, positions], axis=2)[..., :n_tokens]
        return rotate(means, means, starts, unsqueeze_dim=1)[0]

    both = split_heads(indexer.index_qk_proj(x), indexer.head_dim)
    asking, rows = mx.split(both, [indexer.n_heads], axis=1)
    asking = rotate(indexer.q_layernorm(asking), rows, positions, unsqueeze_dim=1)[0]
    history.choose(asking, rows, indexer.block_topk, group, weights=mx.ones(1), summarize=summarize)
    queries, gates = mx.split(split_heads(module.q_proj(x), 2 * module.head_dim), 2, axis=3)
    keys, values = (split_heads(own(x), module.head_dim) for own in (module.k_proj, module.v_proj))
    queries, keys = rotate(module.q_norm(queries), module.k_norm(keys), positions, unsqueeze_dim=1)
    heads = history.attend(queries, keys, values, scale=module.scale)
    return module.o_proj(join_heads(heads * mx.sigmoid(gates)))


def qwen4_index(module: Any) -> Index:
    def with_budget(k: int) -> Any:
        return _altered(module, indexer=_altered(module.indexer, block_topk=k))

    return Index(module.indexer.head_dim, module.indexer.compress_ratio, with_budget)
