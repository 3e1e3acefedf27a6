"""Tiny random-weight models of mlx-vlm's families, with windows of 8 tokens, and their prompts.

Each keeps what its family does with an image: positions on a grid, tokens that see each other,
tiles with text between them, and inputs to further layers. Nothing here needs mlx-lm.
"""

import copy
import functools
import hashlib
import importlib
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_map
from mlx_vlm.models.cache import make_prompt_cache
from mlx_vlm.utils import update_module_configs

from kvcache.model.images import Image

WINDOW, VOCABULARY = 8, 96
START, IMAGE, END, BREAK, VIDEO, AUDIO = range(90, 96)
GRID = 1, 4, 6
"""In patches, of which 2 x 2 make a token."""
_PATCH = 2

_TOP = {
    **dict.fromkeys(["image_token_id", "image_token_index"], IMAGE),
    **dict.fromkeys(["video_token_id", "video_token_index"], VIDEO),
    **{"vision_start_token_id": START, "vision_end_token_id": END, "audio_token_id": AUDIO},
    **{"vocab_size": VOCABULARY, "eos_token_id": [], "pad_token_id": 0},
    **{"projector_hidden_size": 32, "spatial_merge_size": 2, "audio_config": None},
}
_TEXT = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "block_dim", "block_ff_dim"], 64),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCABULARY),
    **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    **{"rms_norm_eps": 1e-5, "rope_theta": 100.0, "max_position_embeddings": 512},
    "tie_word_embeddings": False,
}
_VISION = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "embed_dim"], 16),
    **dict.fromkeys(["depth", "num_hidden_layers", "num_global_layers"], 1),
    **dict.fromkeys(["num_heads", "num_attention_heads", "num_key_value_heads"], 2),
    **{"head_dim": 8, "global_head_dim": 8, "patch_size": _PATCH, "image_size": 12},
    **{"out_hidden_size": 64, "num_position_embeddings": 16, "num_patches": 16},
}
_MROPE = {"rope_scaling": {"type": "default", "mrope_section": [4, 2, 2]}}
_EXPERTS = {
    **{"num_experts": 4, "num_experts_per_tok": 2, "decoder_sparse_step": 1, "mlp_only_layers": []},
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 32),
    "norm_topk_prob": True,
}
_QWEN3_5 = {
    **dict.fromkeys(["linear_num_key_heads", "full_attention_interval"], 2),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 32),
    **{"linear_num_value_heads": 4, "linear_conv_kernel_dim": 3},
    "rope_parameters": {
        **{"type": "default", "mrope_section": [2, 1, 1]},
        **{"rope_theta": 100.0, "partial_rotary_factor": 0.5},
    },
}
_QWEN4 = _QWEN3_5 | {
    **{"indexer_n_heads": 16, "indexer_head_dim": 32, "indexer_budget": 8},
    **{"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    **{"hc_count": 2, "hc_lowrank": 8, "output_gate_type": "sigmoid"},
}
_NGRAMS = {
    **{"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50},
    **{"split_ngram_parts": 2, "ple_conv_kernel_size": 2, "eos_token_id": 89},
}
_GEMMA = {"sliding_window": WINDOW, "sliding_window_pattern": 2}
_GEMMA4 = _GEMMA | {
    **{"model_type": "gemma4_text", "global_head_dim": 32, "tie_word_embeddings": True},
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
_MINISTRAL = {
    **{"model_type": "ministral3", "sliding_window": WINDOW},
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 100.0},
        **{"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 16},
    },
}
_DEEPSTACK = {"depth": 2, "deepstack_visual_indexes": [0, 1]}
_GEMMA4_VISION = {"pooling_kernel_size": 2, "position_embedding_size": 16}

# The module, the text's settings, the vision tower's, and the form of the processor's output.
FAMILIES: dict[str, tuple[str, dict[str, Any], dict[str, Any], str]] = {
    "gemma3": (
        "gemma3",
        _GEMMA | {"model_type": "gemma3_text", "mm_tokens_per_image": 9, "rope_theta": 1e6},
        {"model_type": "siglip_vision_model"},
        "square",
    ),
    "gemma4": (
        "gemma4",
        _GEMMA4
        | {"use_bidirectional_attention": "vision", "attention_k_eq_v": True}
        | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0},
        _GEMMA4_VISION,
        "typed",
    ),
    "gemma4_shared": (
        "gemma4",
        _GEMMA4
        | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8},
        _GEMMA4_VISION,
        "typed",
    ),
    "glm4v": (
        "glm4v",
        {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        {"image_size": 8},
        "grid",
    ),
    "lfm2_vl": (
        "lfm2_vl",
        {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "block_multiple_of": 8}
        | {"norm_eps": 1e-5, "conv_bias": False, "conv_L_cache": 3}
        | {"block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": False},
        {},
        "packed",
    ),
    "llava": (
        "llava",
        {"model_type": "llama"},
        {"model_type": "clip_vision_model", "image_size": 6, "num_hidden_layers": 2},
        "small",
    ),
    "ministral3": ("mistral3", _MINISTRAL, {"model_type": "pixtral"}, "lines"),
    "mistral3": ("mistral3", {"model_type": "mistral"}, {"model_type": "pixtral"}, "lines"),
    "mllama": (
        "mllama",
        {"cross_attention_layers": [1], "num_key_value_heads": 4},
        {"vision_output_dim": 32, "intermediate_layers_indices": [0], "max_num_tiles": 1},
        "crossed",
    ),
    "qwen2_5_vl": ("qwen2_5_vl", _MROPE, {"fullatt_block_indexes": [0], "window_size": 8}, "grid"),
    "qwen2_vl": ("qwen2_vl", _MROPE, {"hidden_size": 64}, "grid"),
    "qwen3_5": ("qwen3_5", _QWEN3_5, {}, "grid"),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN3_5 | _EXPERTS, {}, "grid"),
    "qwen3_vl": ("qwen3_vl", _MROPE, _DEEPSTACK, "grid"),
    "qwen3_vl_moe": ("qwen3_vl_moe", _MROPE | _EXPERTS, _DEEPSTACK, "grid"),
    "qwen4": ("qwen4", _QWEN4, {}, "grid"),
    "qwen4_exp": ("qwen4_exp", _QWEN4 | _EXPERTS | _NGRAMS, {}, "grid"),
    "smolvlm": ("smolvlm", {}, {"model_type": "siglip_vision_model", "image_size": 8}, "tiles"),
}


def config(name: str, **changes: Any) -> dict[str, Any]:
    """As in config.json. `changes` are to the text's settings."""
    model_type, text, vision, _ = FAMILIES[name]
    own = {"model_type": model_type}
    text = _TEXT | own | text | changes
    parts = {"text_config": text, "vision_config": _VISION | own | vision}
    return copy.deepcopy(text | _TOP | own | parts)


def of_config(settings: dict[str, Any]) -> Any:
    module = importlib.import_module(f"mlx_vlm.models.{settings['model_type']}")
    parsed = module.ModelConfig.from_dict(settings)
    return module.Model(update_module_configs(parsed, module, settings, ["text", "vision"]))


def build(name: str, seed: int = 0, **changes: Any) -> Any:
    mx.random.seed(seed)
    model = of_config(config(name, **changes))

    # Weights that start at zero, such as gates, would hide the code that uses them.
    def shaken(weight: mx.array) -> mx.array:
        floating = mx.issubdtype(weight.dtype, mx.floating)
        return weight + 0.1 * mx.random.normal(weight.shape, weight.dtype) if floating else weight

    model.update(tree_map(shaken, model.parameters()))
    model.eval()
    mx.eval(model.parameters())
    return model


def picture(name: str, seed: int) -> tuple[list[int], dict[str, mx.array]]:
    """An image's tokens, and what the family's processor would make of it."""

    def pixels(*shape: int) -> dict[str, mx.array]:
        return {"pixel_values": mx.random.normal(shape, key=mx.random.key(seed))}

    _, height, width = GRID
    six, patches, size = [IMAGE] * 6, height * width, (height * _PATCH, width * _PATCH)
    forms = {
        "grid": (six, pixels(patches, 6 * _PATCH**2) | {"image_grid_thw": mx.array([GRID])}),
        "square": ([IMAGE] * 9, pixels(1, 3, 12, 12)),
        "small": ([IMAGE] * 9, pixels(1, 3, 6, 6)),
        "typed": (six, pixels(1, 3, *size)),
        "lines": (
            [*six[:3], BREAK, *six[:3]],
            pixels(1, 3, *size) | {"image_sizes": mx.array([size])},
        ),
        "tiles": ([*six[:4], BREAK, *six[:4]], pixels(1, 2, 3, 8, 8)),
        "packed": (
            six,
            pixels(1, patches, 3 * _PATCH**2)
            | {"spatial_shapes": mx.array([[height, width]])}
            | {"pixel_attention_mask": mx.ones((1, patches), mx.int32)},
        ),
        "crossed": (
            [IMAGE],
            pixels(1, 1, 1, 3, 12, 12)
            | {"aspect_ratio_ids": mx.array([[1]]), "aspect_ratio_mask": mx.array([[[1]]])},
        ),
    }
    return forms[FAMILIES[name][3]]


class Prompt(NamedTuple):
    tokens: list[int]
    images: list[Image]
    inputs: dict[str, Any]
    """What mlx-vlm's prepare_inputs() would give."""


def prompt(name: str, *parts: list[int] | int) -> Prompt:
    """Each part is some tokens of text, or the seed of an image."""
    form, tokens, images, outputs = FAMILIES[name][3], [], [], []
    for part in parts:
        if isinstance(part, list):
            tokens += part
            continue
        own, output = picture(name, part)
        digest, start = hashlib.sha256(b"%d" % part).hexdigest(), len(tokens) + 1
        load, grid = functools.partial(dict, output), GRID if form == "grid" else None
        images.append(Image(digest, start, start + len(own), load, grid))
        tokens += [START, *own, END]
        outputs.append(output)
    inputs: dict[str, Any] = {"input_ids": mx.array([tokens]), "pixel_values": None}
    for key in outputs[0] if outputs else ():
        inputs[key] = mx.concatenate([output[key] for output in outputs], int(form == "tiles"))
    if form == "typed":
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).astype(mx.int32)
    return Prompt(tokens, images, inputs)


def fed(model: Any, prompt: Prompt, caches: Any = None) -> tuple[mx.array, list[Any]]:
    """The logits after each token and the caches, from one call such as mlx-vlm's own."""
    given = dict(prompt.inputs)
    ids, pixels = given.pop("input_ids"), given.pop("pixel_values")
    features = model.get_input_embeddings(ids, pixels, **given).to_dict()
    given |= {key: value for key, value in features.items() if value is not None}
    caches = caches or make_prompt_cache(model.language_model)
    mx.eval(logits := model.language_model(ids, cache=caches, **given).logits[0])
    return logits, caches
