"""`python -m kvcache plan`: how large a model's cache is, from its config alone."""

import argparse
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

import mlx.core as mx

from ..spec.arguments import integer, show_bytes
from ..spec.layout import MAX_LAYERS, MAX_ROWS, Layout
from ..spec.model_config import context_length, read_config, text_config
from ..spec.retention import MAX_TOKENS
from .options import count, size

HELP = "size a model's cache from its config.json"

_BITS = {"8, 8 bits": (8, 8), "8, 4 bits": (8, 4), "4, 4 bits": (4, 4)}

# What mlx-lm assumes where a config is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3": {"num_attention_heads": 8, "num_key_value_heads": 4},
    "gemma3_text": {"head_dim": 256, "sliding_window": 512, "sliding_window_pattern": 6},
    "gemma4_text": {"global_head_dim": 512, "sliding_window_pattern": 5},
    "cohere2": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "gpt_oss": {"sliding_window": 128, "sliding_window_pattern": 2},
    "olmo3": {"sliding_window_pattern": 4},
    "qwen3_next": {"full_attention_interval": 4},
    "gpt_bigcode": {"multi_query": True},
}
_NEVER_SLIDE = {"gemma2", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "smollm3"}
_EXPANDED_LATENTS = {"deepseek_v2", "minicpm3", "youtu_llm"}
_ATTENTION_TYPES = {"full_attention", "attention", "sliding_attention"}
_RECURRENT_TYPES = {"linear_attention", "mamba", "conv"}
# Signs of a mix of layers that only the model's code can tell apart.
_UNREADABLE = (
    *("attn_layer_period", "hybrid_override_pattern", "hybrid_layer_pattern", "block_types"),
    *("linear_attn_config", "layer_group_size", "full_attn_idxs", "block_configs", "mamba_step"),
    *("sliding_window_layers", "attention_chunk_size", "cla_share_factor", "index_topk"),
    *("num_kv_reuse_layers", "zero_expert_num", "loop_num"),
)


def _number(config: Mapping[str, Any], *names: str, default: int | None = None) -> int:
    name = next((name for name in names if config.get(name) is not None), None)
    if name is None:
        if default is None:
            raise ValueError(f"The config has no `{names[0]}`. Is this a transformer's config?")
        return default
    value = config[name]
    return integer(name, int(value) if isinstance(value, float) and value % 1 == 0 else value, 0)


def _layer_types(config: Mapping[str, Any]) -> list[str]:
    n_layers = _number(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
    integer("num_hidden_layers", n_layers, 1, MAX_LAYERS)
    pattern = config.get("sliding_window_pattern") or config.get("_sliding_window_pattern")
    if config.get("layer_types"):
        types = list(config["layer_types"])[:n_layers]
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
    own = types[: len(types) - _number(config, "num_kv_shared_layers", default=0)]
    return [kind for kind in own if kind in _ATTENTION_TYPES]


def _heads_and_sizes(config: Mapping[str, Any], kind: str) -> tuple[int, int, int]:
    n_heads = _number(config, "num_attention_heads", "n_head", "n_heads", "num_heads")
    if config.get("kv_lora_rank"):
        rotated = _number(config, "qk_rope_head_dim")
        if config.get("model_type") not in _EXPANDED_LATENTS:
            return 1, _number(config, "kv_lora_rank"), rotated
        value_dim = _number(config, "v_head_dim", default=config["hidden_size"] // n_heads)
        return n_heads, _number(config, "qk_nope_head_dim") + rotated, value_dim
    default = 1 if config.get("multi_query") else n_heads
    heads = _number(config, "num_key_value_heads", "num_kv_heads", "n_kv_heads", default=default)
    dim = _number(config, "head_dim", default=0)
    dim = dim or _number(config, "hidden_size", "n_embd", "d_model") // integer("heads", n_heads, 1)
    if kind == "full_attention":
        dim = _number(config, "global_head_dim", default=dim)
        if config.get("attention_k_eq_v"):
            heads = _number(config, "num_global_key_value_heads", default=heads)
    return heads, dim, dim


def cache_shape(config: Mapping[str, Any]) -> dict[str, Any]:
    """KVCache's arguments for the cache that this model has under mlx-lm."""
    inner = text_config(config)
    outer_type, inner_type = str(config.get("model_type")), str(inner.get("model_type"))
    inner_type = f"{inner_type}_text" if inner_type in ("gemma3", "gemma4") else inner_type
    config = _DEFAULTS.get(outer_type, {}) | _DEFAULTS.get(inner_type, {}) | inner
    if signs := [key for key in _UNREADABLE if config.get(key) and not config.get("layer_types")]:
        raise ValueError(
            f"The config's `{signs[0]}` describes layers that `plan` cannot size. Attach the model "
            "and add up the `nbytes` of make_prompt_cache(model)."
        )
    types = _layer_types(config)
    if not types:
        raise ValueError("This model has no attention layers, so it needs no key-value cache.")
    slides = inner_type not in _NEVER_SLIDE
    heads, key_dims, value_dims = zip(
        *(_heads_and_sizes(config, kind) for kind in types), strict=True
    )
    return {
        "n_layers": len(types),
        "n_kv_heads": heads,
        "head_dim": key_dims,
        "value_dim": value_dims,
        "window": [
            _number(config, "sliding_window") if slides and kind == "sliding_attention" else None
            for kind in types
        ],
    }


def longest_context(layout: Layout, n_rows: int, budget: int) -> int:
    return bisect_right(range(1, MAX_TOKENS + 1), budget, key=lambda n: layout.nbytes(n, n_rows))


def plan(model: str, context: int | None, n_rows: int, budget: int | None) -> str:
    config = read_config(model)
    shape, trained = cache_shape(config), context_length(config)
    integer("--batch", n_rows, 1, MAX_ROWS)
    if context is None and budget is None:
        context = trained
        if context is None:
            raise ValueError("The config gives no context length. Pass --context or --budget.")
    if context is not None:
        integer("--context", context, 1, MAX_TOKENS)

    layouts = {"16 bits": Layout(**shape), "32 bits": Layout(**shape, dtype=mx.float32)}
    notes = [] if trained is None else [f"The model's own context length is {trained:,}."]
    for name, (key_bits, value_bits) in _BITS.items():
        try:
            layouts[name] = Layout(**shape, key_bits=key_bits, value_bits=value_bits)
        except ValueError as error:
            notes.append(f"No {name}: {error}")
    windows = [window for window in shape["window"] if window is not None]
    sliding = f", {len(windows)} of them sliding over {windows[0]:,} tokens" if windows else ""
    lines = [f"{model}: {shape['n_layers']} attention layers{sliding}; batch of {n_rows}", ""]
    header = f"{'Format':10}"
    header += "" if context is None else f"{f'At {context:,} tokens':>22}{'Bytes':>20}"
    header += "" if budget is None else f"{f'Longest context in {show_bytes(budget)}':>34}"
    lines.append(header)
    for name, layout in layouts.items():
        line = f"{name:10}"
        if context is not None:
            n_bytes = layout.nbytes(context, n_rows)
            line += f"{show_bytes(n_bytes):>22}{n_bytes:>20,}"
        if budget is not None:
            longest = longest_context(layout, n_rows, budget)
            line += f"{({0: 'none fits', MAX_TOKENS: 'any'}).get(longest, f'{longest:,}'):>34}"
        lines.append(line)
    return "\n".join([*lines, "", *notes]).rstrip()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face name, a folder or a config file")
    parser.add_argument("--context", type=count, help="tokens per row; default: the model's")
    parser.add_argument("--batch", type=count, default=1, help="rows")
    parser.add_argument("--budget", type=size, help="find the longest context in, say, 16GB")


def run(args: argparse.Namespace, rest: list[str]) -> int:
    print(plan(args.model, args.context, args.batch, args.budget))
    return 0
