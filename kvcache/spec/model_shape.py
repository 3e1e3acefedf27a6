"""What a model's cache holds, and as much of that as a config tells without the model's code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .arguments import integer
from .layout import MAX_LAYERS
from .model_config import context_length, text_config

STATE = "recurrent state"


class Kept(NamedTuple):
    """Arrays of one row that are no plain keys and values, so that no format applies to them."""

    kind: str
    token_bytes: float
    """In a model of 16 bits."""
    widens: bool
    """Whether they have the model's dtype."""
    most_tokens: int = 1

    def nbytes(self, n_tokens: int, wide: bool = False) -> int:
        factor = 2 if wide and self.widens else 1
        return round(self.token_bytes * factor * min(n_tokens, self.most_tokens))


@dataclass(frozen=True)
class ModelShape:
    options: dict[str, Any] | None
    """KVCache's arguments for the layers that it stores, if there are any."""
    context: int | None
    kept: Sequence[Kept] = ()
    notes: Sequence[str] = ()
    """What was left out."""
    stand_in: dict[str, Any] | None = None
    """For a model with only recurrent state, the small layer that its pool counts tokens by."""


_QWEN4 = "qwen4", "qwen4_text", "qwen4_exp", "qwen4_exp_text"
# What mlx-lm assumes where a config is silent. Tests hold these to its models' own shapes.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3": {"num_attention_heads": 8, "num_key_value_heads": 4},
    "gemma3_text": {"head_dim": 256, "sliding_window": 512, "sliding_window_pattern": 6},
    "gemma4_text": {"global_head_dim": 512, "sliding_window_pattern": 5},
    "cohere2": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "gpt_oss": {"sliding_window": 128, "sliding_window_pattern": 2},
    "olmo3": {"sliding_window_pattern": 4},
    "qwen3_next": {"full_attention_interval": 4},
    "gpt_bigcode": {"multi_query": True},
    "bailing_moe_v3": {"layer_group_size": 4},
    "plamo2": {"mamba_step": 2},
    "deepseek_v32": {"index_head_dim": 128},
    **{
        name: {"full_attention_interval": 4, "indexer_compress_ratio": 4}
        | {"indexer_head_dim": 128 if "exp" in name else 256}
        for name in _QWEN4
    },
}
_NEVER_SLIDE = {"gemma2", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "smollm3"}
_EXPANDED_LATENTS = {"deepseek_v2", "minicpm3", "youtu_llm"}
_ATTENTION_TYPES = {
    *("full_attention", "attention", "sliding_attention"),
    *("indexed_attention", "qwen_sparse_attention"),
}
# In these, every attention layer has index rows, whose size has this name.
_INDEX_DIMS = {
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), "index_head_dim"),
    **dict.fromkeys(_QWEN4, "indexer_head_dim"),
}
_RECURRENT_TYPES = {"linear_attention", "mamba", "conv"}
# Signs of a mix of layers that only the model's code can tell apart.
_UNREADABLE = (
    *("attn_layer_period", "hybrid_override_pattern", "hybrid_layer_pattern", "block_types"),
    *("linear_attn_config", "layer_group_size", "full_attn_idxs", "block_configs", "mamba_step"),
    *("sliding_window_layers", "attention_chunk_size", "cla_share_factor", "index_topk"),
    *("num_kv_reuse_layers", "zero_expert_num", "loop_num"),
)
_UNREADABLE_TYPES = {"dbrx", "iquestloopcoder", "plamo", "step3p5"}


def _number(config: Mapping[str, Any], *names: str, default: int | None = None) -> int:
    name = next((name for name in names if config.get(name) is not None), None)
    if name is None:
        if default is None:
            raise ValueError(f"The config has no `{names[0]}`. Is this a transformer's config?")
        return default
    return integer(name, config[name], 0)


def _layer_types(config: Mapping[str, Any]) -> list[str]:
    """Of the layers that have a cache of their own."""
    n_layers = _number(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
    integer("num_hidden_layers", n_layers, 1, MAX_LAYERS)
    pattern = config.get("sliding_window_pattern") or config.get("_sliding_window_pattern")
    if config.get("layer_types"):
        types = config["layer_types"]
        if not isinstance(types, list | tuple) or len(types) < n_layers:
            raise ValueError(
                f"The config's `layer_types` must list all {n_layers} layers, but it is "
                f"{f'{len(types)} long' if isinstance(types, list) else repr(types)}."
            )
        types = list(types[:n_layers])
    elif isinstance(pattern, str):
        letters = (pattern * n_layers)[:n_layers]
        types = ["sliding_attention" if letter == "L" else "full_attention" for letter in letters]
    else:
        other = "sliding_attention" if pattern else "linear_attention"
        period = integer(
            "the layer pattern", pattern or config.get("full_attention_interval") or 1, 1
        )
        types = [other if (i + 1) % period else "full_attention" for i in range(n_layers)]
    if unknown := set(map(str, types)) - _ATTENTION_TYPES - _RECURRENT_TYPES:
        raise ValueError(f"The config has layers of unknown types {sorted(unknown)}.")
    return types[: len(types) - _number(config, "num_kv_shared_layers", default=0)]


def _heads_and_sizes(config: Mapping[str, Any], kind: str) -> tuple[int, int, int]:
    n_heads = _number(config, "num_attention_heads", "n_head", "n_heads", "num_heads")
    integer("num_attention_heads", n_heads, 1)
    if config.get("kv_lora_rank"):
        rotated = _number(config, "qk_rope_head_dim")
        if config.get("model_type") not in _EXPANDED_LATENTS:
            return 1, _number(config, "kv_lora_rank"), rotated
        value_dim = _number(config, "v_head_dim", default=_number(config, "hidden_size") // n_heads)
        return n_heads, _number(config, "qk_nope_head_dim") + rotated, value_dim
    default = 1 if config.get("multi_query") else n_heads
    heads = _number(config, "num_key_value_heads", "num_kv_heads", "n_kv_heads", default=default)
    dim = _number(config, "head_dim", default=0)
    dim = dim or _number(config, "hidden_size", "n_embd", "d_model") // n_heads
    if kind == "full_attention":
        dim = _number(config, "global_head_dim", default=dim)
        if config.get("attention_k_eq_v"):
            heads = _number(config, "num_global_key_value_heads", default=heads)
    return heads, dim, dim


def _index_dims(config: Mapping[str, Any], model_type: str, n_layers: int) -> list[int | None]:
    if model_type in _INDEX_DIMS:
        return [_number(config, _INDEX_DIMS[model_type])] * n_layers
    own = {**config, **(config.get("sparse_attention_config") or {})}  # as in MiniMax M3
    if not (own.get("sparse_block_size") or own.get("index_block_size")):
        return []
    dim = _number(own, "sparse_index_dim", "index_head_dim")
    return [dim if on else None for on in own.get("sparse_attention_freq") or [True] * n_layers]


def with_defaults(config: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """The language model's part of a config, with what mlx-lm assumes, and that model's type."""
    inner = text_config(config)
    outer_type, inner_type = str(config.get("model_type")), str(inner.get("model_type"))
    inner_type = f"{inner_type}_text" if inner_type in ("gemma3", "gemma4") else inner_type
    return {**_DEFAULTS.get(outer_type, {}), **_DEFAULTS.get(inner_type, {}), **inner}, inner_type


def from_config(config: Mapping[str, Any]) -> ModelShape:
    """The keys and values that this model has under mlx-lm, for where that cannot be asked."""
    context = context_length(config)
    config, inner_type = with_defaults(config)
    signs = [key for key in _UNREADABLE if config.get(key) and not config.get("layer_types")]
    if inner_type in _INDEX_DIMS:
        signs = [key for key in signs if key != "index_topk"]
    signs += ["num_loops"] * (_number(config, "num_loops", default=1) > 1)
    signs += ["model_type"] * (inner_type in _UNREADABLE_TYPES)
    if signs:
        raise ValueError(
            f"The config's `{signs[0]}` describes layers that `plan` cannot size without the "
            "model's code."
        )
    every = _layer_types(config)
    types = [kind for kind in every if kind in _ATTENTION_TYPES]
    if not types:
        raise ValueError("This model has no attention layers, so it needs no key-value cache.")
    slides = inner_type not in _NEVER_SLIDE
    heads, key_dims, value_dims = zip(
        *(_heads_and_sizes(config, kind) for kind in types), strict=True
    )
    options: dict[str, Any] = {
        "n_layers": len(types),
        "n_kv_heads": heads,
        "head_dim": key_dims,
        "value_dim": value_dims,
        "window": [
            _number(config, "sliding_window") if slides and kind == "sliding_attention" else None
            for kind in types
        ],
    }
    left_out = "any recurrent state, index keys or other arrays beside keys and values"
    if any(index_dims := _index_dims(config, inner_type, len(types))):
        options["index_dim"] = index_dims
        options["index_group"] = _number(config, "indexer_compress_ratio", default=1)
        left_out = "any other arrays beside keys, values and index rows"
    if n_recurrent := len(every) - len(types):
        left_out = f"the state of {n_recurrent} recurrent layers"
    return ModelShape(options, context, notes=[f"This leaves out {left_out}."])
