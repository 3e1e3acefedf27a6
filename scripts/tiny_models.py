"""Tiny random-weight models of mlx-lm's architectures, with windows of 8 tokens.

Each keeps what its family does to a cache: recurrent layers, shared keys, heads that differ by
layer, and sparse attention that starts to choose within a few dozen tokens.
"""

import copy
import importlib
import inspect
import pkgutil
import re
from typing import Any

import mlx.core as mx
import mlx_lm.models
from mlx.utils import tree_map

WINDOW, VOCABULARY = 8, 96
_MIXED = ["sliding_attention", "full_attention"] * 2


def _all(value: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


_COMMON: dict[str, Any] = {
    **_all(VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    **_all(64, "hidden_size n_embd d_model hidden_dim model_dim dim_model_base block_dim"),
    **_all(64, "intermediate_size ffn_hidden_size n_inner intermediate_size_mlp block_ff_dim"),
    **_all(32, "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size"),
    **_all(32, "shared_intermediate_size kv_lora_rank q_lora_rank ff_intermediate_size"),
    **_all(4, "num_hidden_layers n_layer n_layers num_layers num_transformer_layers"),
    **_all(4, "num_attention_heads n_head n_heads num_heads"),
    **_all(2, "num_key_value_heads num_kv_heads n_kv_heads num_attention_groups"),
    **_all(16, "head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim"),
    **_all(4, "num_experts n_routed_experts num_local_experts moe_num_experts"),
    **_all(2, "num_experts_per_tok moe_topk"),
    **_all(1, "n_shared_experts num_shared_experts first_k_dense_replace n_group topk_group"),
    **_all(1, "decoder_sparse_step moe_layer_freq num_shared_expert"),
    **_all(1e-5, "rms_norm_eps layer_norm_epsilon norm_eps layer_norm_eps layernorm_epsilon"),
    **_all(1.0, "routed_scaling_factor logits_scaling embedding_multiplier residual_multiplier"),
    **_all(1.0, "scale_depth scale_emb attention_multiplier logit_scale"),
    **_all(1.0, "lm_head_multiplier key_multiplier ssm_out_multiplier"),
    **_all(512, "max_position_embeddings n_positions n_ctx model_max_length"),
    **_all(False, "attention_bias mlp_bias use_bias tie_word_embeddings use_conv_bias conv_bias"),
    **_all(True, "norm_topk_prob use_qk_norm"),
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.5,
    "mlp_only_layers": [],
}
_SLIDING = {"sliding_window": WINDOW, "layer_types": _MIXED}
_PATTERN = {"sliding_window": WINDOW, "sliding_window_pattern": 2}
_ROPE = {"rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"}}
_LINEAR = {
    **_all(2, "linear_num_key_heads full_attention_interval"),
    "linear_num_value_heads": 4,
    **_all(32, "linear_key_head_dim linear_value_head_dim"),
    "linear_conv_kernel_dim": 3,
}
_LANES = 32  # mlx-lm's Metal kernels deal a recurrent state out among so many threads.
_MAMBA = {"state_size": _LANES, "conv_kernel": 3, "time_step_rank": 4, "n_groups": 1}
_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "rope_scaling": None}
_CONV = {
    "conv_L_cache": 3,
    "layer_types": ["conv", "full_attention"] * 2,
    "block_multiple_of": 8,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": False,
}
# A token that no head favours scores 0. With so many heads, no two of those tie.
_INDEXER = {"index_head_dim": 32, "index_n_heads": 16, "index_topk": 12}
_YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
_LONGCAT = {
    **_all(True, "mla_scale_q_lora mla_scale_kv_lora"),
    "attention_method": "MLA",
    "zero_expert_type": "identity",
    "zero_expert_num": 2,
}
_KIMI = {
    "linear_attn_config": {
        "kda_layers": [1, 3],
        "num_heads": 2,
        "head_dim": 32,
        "short_conv_kernel_size": 3,
    }
}
_GEMMA4 = {
    **_PATTERN,
    "num_hidden_layers": 6,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 16,
    "tie_word_embeddings": True,
}

_SPECIAL: dict[str, dict[str, Any]] = {
    **_all(_SLIDING, "afmoe gpt_oss olmo3 muse_glimmer"),
    **_all(_PATTERN, "gemma3_text gemma3 plamo3"),
    **_all(_LINEAR, "qwen3_next qwen3_5 qwen3_5_moe"),
    "mamba": _MAMBA | {"state_size": 8},
    **_all(_ROUTING, "glm4_moe solar_open"),
    "cohere2": _PATTERN | {"layer_norm_bias": False},
    "exaone4": {"sliding_window": WINDOW, "sliding_window_pattern": "LG", "rope_scaling": None},
    "exaone_moe": _SLIDING | {"is_moe_layer": [False, True] * 2},
    "gemma4_text": _GEMMA4,
    # The large Gemma 4s share no layers, and their global ones have fewer and wider heads.
    "gemma4": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "global_head_dim": 512,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
    },
    # The cap is low enough to bend these models' small scores.
    "gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16},
    "gemma3n": {
        **_SLIDING,
        "num_hidden_layers": 6,
        "layer_types": _MIXED + _MIXED[:2],
        "num_kv_shared_layers": 2,
        "rope_local_base_freq": 10000.0,
        "final_logit_softcapping": 30.0,
        "activation_sparsity_pattern": [0.0] * 6,
        "hidden_size_per_layer_input": 16,
        "altup_num_inputs": 2,
        "altup_coef_clip": 120.0,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
        "laurel_rank": 8,
    },
    "ministral3": _SLIDING
    | {
        "rope_parameters": _ROPE["rope_parameters"]
        | {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16}
    },
    "lfm2": _CONV,
    "lfm2_moe": _CONV | {"use_expert_bias": False, "num_dense_layers": 1},
    "mamba2": _MAMBA | {"time_step_limit": (0.0, 100.0)},
    "jamba": {
        **_all(1, "attn_layer_offset expert_layer_offset"),
        **_all(2, "attn_layer_period expert_layer_period mamba_expand"),
        "mamba_d_conv": 3,
        "mamba_d_state": 8,
    },
    "falcon_h1": {
        "mamba_d_ssm": 64,
        "mamba_n_heads": 4,
        "mamba_d_head": 16,
        "mamba_d_state": _LANES,
    },
    "nemotron_h": {
        **_MAMBA,
        "hybrid_override_pattern": list("M*M-*E"),
        "num_hidden_layers": 6,
        "moe_shared_expert_intermediate_size": 32,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "mamba_proj_bias": False,
        "ssm_state_size": _LANES,
    },
    "olmo_hybrid": _LINEAR
    | {"linear_allow_neg_eigval": True, "layer_types": ["linear_attention", "full_attention"] * 2},
    "recurrent_gemma": {
        "conv1d_width": 3,
        "logits_soft_cap": 30.0,
        "attention_window_size": WINDOW,
        "block_types": ["recurrent", "attention"],
    },
    "baichuan_m1": {
        "sliding_window": WINDOW,
        "sliding_window_layers": [0, 2],
        "conv_window": 2,
        "num_swa_attention_heads": 8,
        "num_swa_key_value_heads": 4,
    },
    "deepseek_v32": _INDEXER,
    "deepseek_v41": {
        **_INDEXER,
        **_all((1, 2), "kv_source_layer_ids index_source_layer_ids"),
        "compress_ratios": (0, 2, 1, 1),
        "head_dim": 32,
        "index_head_dim": 32,
        "sliding_window": WINDOW,
        "o_groups": 2,
        "o_lora_rank": 16,
    },
    "gpt_neox": {"rotary_emb_base": 10000, "rotary_pct": 0.5, "num_key_value_heads": 4},
    "deepseek_v2": {"rope_scaling": _YARN},
    "glm_moe_dsa": _ROUTING | _ROPE | _INDEXER,
    "minicpm3": {"rope_scaling": {"original_max_position_embeddings": 512}},
    "gptj": {"rotary_dim": 8},
    "gear": _SLIDING | {"layer_types": ["conv_mixer", *_MIXED[:2], "conv_mixer"]},
    "granitemoehybrid": {
        **_all(False, "mamba_proj_bias mamba_conv_bias"),
        "layer_types": ["mamba", "attention"] * 2,
        "position_embedding_type": "nope",
        "mamba_n_heads": 4,
        "mamba_d_head": 16,
        "mamba_d_state": _LANES,
        "mamba_d_conv": 3,
        "mamba_n_groups": 1,
    },
    "laguna": _SLIDING | {"num_attention_heads_per_layer": [6, 4] * 2},
    "nanbeige": {"num_loops": 2},
    "plamo2": {"hidden_size_per_head": 16, "mamba_num_heads": 4, "mamba_d_state": _LANES},
    "prism_hadamard_qwen35": {
        **_LINEAR,
        "hidden_size": 128,
        "num_experts": 0,
        "tensor_namespace": "mlx-vlm-qwen3_5",
        "quantization": {"bits": 2, "group_size": 128, "mode": "affine"},
        "modules": [
            {
                "path": "model.layers.0.mlp.up_proj",
                "block": 0,
                "embedding": False,
                "dtype": "float16",
            }
        ],
    },
    "lfm2-vl": _CONV,
    "lille-130m": {"block_size": 512},
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {
        "block_configs": [
            {"attention": attention, "ffn": {"ffn_mult": 1}}
            for attention in (
                {"n_heads_in_group": 2},
                {"no_op": True},
                {"n_heads_in_group": 4},
                {"n_heads_in_group": 2},
            )
        ]
    },
    "llama4": {
        "attention_chunk_size": 16,
        "interleave_moe_layer_step": 2,
        "rope_scaling": None,
        "num_experts_per_tok": 1,
    },
    "mellum": _SLIDING | {"rope_parameters": dict.fromkeys(_MIXED, _ROPE["rope_parameters"])},
    "mistral4": {"rope_parameters": _YARN | {"rope_theta": 10000.0, "llama_4_scaling_beta": 0.1}},
    "kimi_linear": _KIMI,
    **_all({"layer_group_size": 2, "group_norm_size": 1}, "bailing_hybrid bailing_moe_linear"),
    **_all(_LONGCAT, "longcat_flash longcat_flash_ngram"),
    "spark2_5": _SLIDING | {"rope_parameters": dict.fromkeys(_MIXED, _ROPE["rope_parameters"])},
    "step3p5": _SLIDING
    | {
        "moe_top_k": 2,
        "share_expert_dim": 32,
        "attention_other_setting": {"num_attention_heads": 6, "num_attention_groups": 2},
    },
    "qwen": {"kv_channels": 16, "num_key_value_heads": 4},
    "plamo": {"n_shared_head": 2},
    "phimoe": {
        "original_max_position_embeddings": 256,
        "rope_scaling": _all([1.0] * 8, "short_factor long_factor")
        | _all(1.2, "short_mscale long_mscale"),
    },
    "phixtral": {"rotary_dim": 8, "num_vocab": VOCABULARY},
    "rwkv7": _all(8, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim")
    | {"head_dim": _LANES},
    "minimax_m3_vl": {
        **_all([0, 1] * 2, "moe_layer_freq sparse_attention_freq"),
        "dense_intermediate_size": 64,
        "index_n_heads": 2,
        "index_head_dim": 32,
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
    "kimi_k3": _KIMI
    | {"num_experts_per_token": 2, "attn_res_block_size": 2, "mla_use_output_gate": True},
    "muse_spark": {
        **_SLIDING,
        **_ROPE,
        "output_multiplier": 1.0,
        "post_norm_eps": 1e-5,
        "layer_rope_theta": [10000.0] * 4,
        "final_logit_softcapping": 30.0,
        "moe_hidden_size": 32,
        "num_shared_experts": 0,
    },
    "gpt2": {"num_key_value_heads": 4},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "minimax": {"rotary_dim": 8},
    "mimo_v2_flash": {
        **_ROUTING,
        "hybrid_layer_pattern": [1, 0] * 2,
        "moe_layer_freq": [0, 1] * 2,
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "sliding_window_size": WINDOW,
        "swa_rope_theta": 10000.0,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 1,
        "swa_head_dim": 16,
        "swa_v_head_dim": 32,
        "v_head_dim": 32,
    },
    "openelm": {
        "ffn_dim_divisor": 8,
        "num_query_heads": [4] * 4,
        "num_kv_heads": [1, 2, 2, 4],
        "ffn_multipliers": [1.0] * 4,
    },
    "dbrx": {
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 10000.0},
    },
    "apertus": {"post_norm": False, "qk_norm": True},
    "phi3small": {
        "vocab_size": 100352,
        "dense_attention_every_n_layers": 2,
        "gegelu_limit": 20.0,
        "blocksparse_block_size": 32,
        "blocksparse_num_local_blocks": 1,
    },
    "stablelm": {"use_qkv_bias": False, "qk_layernorm": True},
    "llama4_text": {"no_rope_layers": [1, 0] * 2},
    "iquestloopcoder": {"loop_window_size": WINDOW},
    "hunyuan": {
        "use_mixed_mlp_moe": True,
        "use_cla": True,
        "cla_share_factor": 2,
        "rope_scaling": {"alpha": 1.0, "factor": 1.0, "type": "dynamic"},
    },
    "afm7": {"num_kv_reuse_layers": 2},
}
UNBUILT = {
    **_all("Its module can be imported only on Metal", "bitnet muse_spark"),
    "olmo": "Its module needs the package ai2-olmo",
}
_ALIASES = {"mistral_sliding": ("llama", _SLIDING)}
_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "llama",
    "pixtral": "llama",
}


def architectures() -> list[str]:
    """The name of every model file of mlx-lm, and of a few variants."""
    names = []
    for module in pkgutil.iter_modules(mlx_lm.models.__path__):
        with open(f"{mlx_lm.models.__path__[0]}/{module.name}.py", encoding="utf-8") as file:
            if re.search(r"^class Model\(|^from \.\w+ import Model\b", file.read(), re.MULTILINE):
                names.append(module.name)
    return sorted([*names, *_ALIASES], key=str.lower)


def config(name: str, **changes: Any) -> dict[str, Any]:
    model_type, special = _ALIASES.get(name, (name, _SPECIAL.get(name, {})))
    flat = copy.deepcopy(_COMMON | special | changes) | {"model_type": model_type}
    text = copy.deepcopy(flat) | {"model_type": _TEXT_TYPES.get(name, model_type)}
    fields = inspect.signature(importlib.import_module(f"mlx_lm.models.{model_type}").ModelArgs)
    if "text_config" in fields.parameters:
        return flat | {"text_config": text}
    return {
        key: value for key, value in flat.items() if key in fields.parameters or key == "model_type"
    }


def build(name: str, seed: int = 0, **changes: Any) -> Any:
    settings = config(name, **changes)
    module = importlib.import_module(f"mlx_lm.models.{settings['model_type']}")
    mx.random.seed(seed)
    model = module.Model(module.ModelArgs.from_dict(settings))
    sizes = tree_map(lambda weight: weight.size, model.parameters())
    if max(size for _, size in mlx_lm.utils.tree_flatten(sizes)) > 2**23:
        raise ValueError("some size that these settings miss makes it large")

    # Weights that start at zero, such as sinks, would hide the code that uses them.
    def shaken(weight: mx.array) -> mx.array:
        floating = mx.issubdtype(weight.dtype, mx.floating)
        return weight + 0.05 * mx.random.normal(weight.shape, weight.dtype) if floating else weight

    model.update(tree_map(shaken, model.parameters()))
    model.eval()
    mx.eval(model.parameters())
    return model
