"""Tiny vision checkpoints on disk, with their families' real processors, and images for them."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_vlm
import numpy as np
import PIL.Image
import tiny_vlms
from mlx.utils import tree_flatten
from tiny_vlms import BREAK, END, IMAGE, START, VOCABULARY
from tokenizers import Tokenizer, models, pre_tokenizers

SPECIAL = range(START, VOCABULARY)
_TEMPLATE = (
    "{% for m in messages %}w1 {% if m.content is string %}{{ m.content }} {% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'SHOWN' }} {% endfor %}"
    "{% endif %}{% endfor %}w1"
)
_GRID = {"patch_size": 2, "size": {"shortest_edge": 16, "longest_edge": 4096}}
_QWEN = (
    {START: "<|vision_start|>", IMAGE: "<|image_pad|>", END: "<|vision_end|>"},
    "<|vision_start|><|image_pad|><|vision_end|>",
    _GRID,
    {},
)
_GEMMA = {START: "<boi>", IMAGE: "<image>", END: "<eoi>"}
_GEMMA4 = _GEMMA, "<image>", {"patch_size": 2, "max_soft_tokens": 12, "pooling_kernel_size": 2}, {}
_MISTRAL = (
    {IMAGE: "[IMG]", BREAK: "[IMG_BREAK]", END: "[IMG_END]"},
    "[IMG]",
    {"patch_size": 2, "size": {"longest_edge": 12}},
    {},
)

# The special tokens, what the template writes for an image, and the settings of the image
# processor and of the whole processor.
FAMILIES: dict[str, tuple[dict[int, str], str, dict[str, Any], dict[str, Any]]] = {
    "gemma3": (
        _GEMMA,
        "<boi>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 12, "width": 12}},
        {"image_seq_length": 9},
    ),
    "gemma4": _GEMMA4,
    "gemma4_shared": _GEMMA4,
    "glm4v": (
        {START: "<|begin_of_image|>", IMAGE: "<|image|>", END: "<|end_of_image|>"},
        "<|begin_of_image|><|image|><|end_of_image|>",
        _GRID | {"image_processor_type": "Glm4vImageProcessor"},
        {},
    ),
    "lfm2_vl": (
        {START: "<|image_start|>", IMAGE: "<image>", END: "<|image_end|>"},
        "<image>",
        {"encoder_patch_size": 2, "min_image_tokens": 4, "max_image_tokens": 8}
        | {"do_image_splitting": False, "tile_size": 8, "max_num_patches": 32},
        {},
    ),
    "ministral3": _MISTRAL,
    "mistral3": _MISTRAL,
    "qwen2_5_vl": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "smolvlm": (
        {START: "<fake_token_around_image>", IMAGE: "<image>", END: "<global-img>"},
        "<image>",
        {"image_processor_type": "SmolVLMImageProcessor", "size": {"longest_edge": 16}}
        | {"max_image_size": {"longest_edge": 8}},
        {"image_seq_len": 4},
    ),
}


def save(folder: Path, name: str, **changes: Any) -> Path:
    """Its words are w0 to w89, and it never stops by itself."""
    special, shown, for_images, for_all = FAMILIES[name]
    changes = {"max_position_embeddings": 100_000} | changes
    if name == "ministral3":  # As in the published ones. mlx-lm would give it no rings.
        changes["layer_types"] = ["full_attention"] * 2
    folder.mkdir(exist_ok=True)
    weights = dict(tree_flatten(tiny_vlms.build(name, **changes).parameters()))
    if name == "gemma3":  # mlx-vlm always takes the embeddings for it.
        del weights["language_model.lm_head.weight"]
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    known = {special.get(i, f"w{i}"): i for i in range(VOCABULARY)} | {"<end>": VOCABULARY}
    tokenizer = Tokenizer(models.WordLevel(known, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([*special.values()])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"image_token": special[IMAGE], "boi_token": special.get(START, "w0")}
    files = {
        "config.json": tiny_vlms.config(name, **changes),
        "preprocessor_config.json": for_images,
        "processor_config.json": for_all | {"image_processor": for_images},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            # Or transformers puts a class of its own choice in for Qwen's. It is never run.
            "auto_map": {"AutoTokenizer": [None, "unused.Tokenizer"]},
            "eos_token": "<end>",
            "extra_special_tokens": named | {"eoi_token": special[END]},
            "chat_template": _TEMPLATE.replace("SHOWN", shown),
        },
    }
    for file, contents in files.items():
        (folder / file).write_text(json.dumps(contents))
    return folder


def picture(seed: int, size: tuple[int, int] = (12, 8)) -> Any:
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), "u1"))


def url_of(image: Any, kind: str = "PNG", **options: Any) -> str:
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def content(*parts: Any) -> list[dict[str, Any]]:
    """For the chat route. A part is some tokens of text, a data URL, or an image."""
    return [
        {"type": "text", "text": " ".join(f"w{token}" for token in part)}
        if isinstance(part, list)
        else {
            "type": "image_url",
            "image_url": {"url": part if type(part) is str else url_of(part)},
        }
        for part in parts
    ]


class Stock:
    """A checkpoint as mlx-vlm itself runs it."""

    def __init__(self, folder: Path) -> None:
        self.model, self.processor = mlx_vlm.load(str(folder), trust_remote_code=False)

    def inputs(self, *parts: Any, reply: str = "") -> dict[str, Any]:
        images = [part for part in parts if not isinstance(part, list)]
        messages = [{"role": "user", "content": content(*parts)}]
        text = self.processor.tokenizer.apply_chat_template(messages, tokenize=False)
        inputs = mlx_vlm.prepare_inputs(self.processor, images, prompts=[f"{text} {reply}"])
        return {"pixel_values": None} | {k: v for k, v in inputs.items() if k != "attention_mask"}

    def logprobs(self, parts: Any, reply: list[int]) -> mx.array:
        """Those of each token of the reply, among the tokens of text."""
        inputs = self.inputs(*parts, reply=" ".join(f"w{token}" for token in reply[:-1]))
        logits = tiny_vlms.fed(self.model, tiny_vlms.Prompt([], [], inputs))[0]
        logits = logits[-len(reply) :, :START]
        return (logits - mx.logsumexp(logits, -1, keepdims=True))[
            mx.arange(len(reply)), mx.array(reply)
        ]
