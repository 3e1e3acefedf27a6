"""What turns a model's text and images into tokens and back, as mlx-lm loads it. No weights."""

import contextlib
import json
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NamedTuple

import mlx.core as mx
from huggingface_hub import CacheNotFound, scan_cache_dir
from mlx_lm import utils

from . import hosts, loading, private
from .processors import LmProcessor, Processor

_MODEL_FILES = {"config.json", "model.safetensors.index.json", "tokenizer_config.json"}
_TEXT_AS_A_PART = (
    "{%- set changed = namespace(all=[]) %}{%- for m in messages %}{%- set changed.all = "
    "changed.all + [dict(m, content=[{'type': 'text', 'text': m.content}]) if m.content is string "
    "else m] %}{%- endfor %}{%- set messages = changed.all -%}"
)


class TextSource(NamedTuple):
    model: str
    trust_remote_code: bool = False
    chat_template: str = ""
    """In the place of the model's own."""

    def stamp(self) -> list[tuple[str, int]]:
        """It changes when the model's files do."""
        files = private.model_folder(self.model).iterdir()
        return sorted((file.name, file.lstat().st_mtime_ns) for file in files)


class Markers(NamedTuple):
    """The strings with which a model divides its reply, as far as mlx-lm knows them."""

    think: tuple[str, str] | None
    call: tuple[str, str] | None
    """The second is empty where calls go on to the end of the reply."""
    call_family: str | None
    """The name of mlx-lm's parser for them."""
    parse_calls: Callable[[str, Any], Any] | None
    ignored: Sequence[str]
    transitions: dict[str, list[tuple[str, str]]]
    """Further markers, by the state in which they count, each with the state that follows."""
    first_state: str | None


@dataclass(frozen=True)
class ModelText:
    source: TextSource
    tokenizer: Any
    """mlx-lm's TokenizerWrapper."""
    markers: Markers
    processor: Processor | None
    """For a model that takes images."""
    generation_config: dict[str, Any]


def load_text(source: TextSource) -> ModelText:
    folder = private.model_folder(source.model)
    config, generation = utils.load_config(folder), {}
    options: dict[str, Any] = {"trust_remote_code": source.trust_remote_code}
    only_vlm = loading.needs_vlm(config) and not loading.lm_has_code(config)
    if source.chat_template:
        options["chat_template"] = source.chat_template
    elif only_vlm and (file := folder / "chat_template.json").exists():  # as mlx-vlm does
        options["chat_template"] = json.loads(file.read_bytes())["chat_template"]
    tokenizer = utils.load_tokenizer(folder, options, eos_token_ids=config.get("eos_token_id"))
    with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):  # as mlx-lm does
        generation = json.loads((folder / "generation_config.json").read_bytes())
    if only_vlm and tokenizer.has_chat_template and not _shows_a_string(tokenizer):
        tokenizer.chat_template = _TEXT_AS_A_PART + tokenizer.chat_template
    processor = _processor_of(source, config, tokenizer)
    return ModelText(source, tokenizer, _markers_of(tokenizer), processor, generation)


def _shows_a_string(tokenizer: Any) -> bool:
    """Some vision models' templates take only lists of parts, and pass over a plain text."""
    return "W1" in tokenizer.apply_chat_template(
        [{"role": "user", "content": "W1"}], tokenize=False
    )


def _processor_of(source: TextSource, config: dict[str, Any], tokenizer: Any) -> Processor | None:
    if not loading.needs_vlm(config):
        own = private.image_processor(config)
        return own and LmProcessor(own)
    if "mlx_vlm" not in hosts.installed():
        return None
    from .vlm.processor import VlmProcessor

    return VlmProcessor(private.model_folder(source.model), tokenizer, source.trust_remote_code)


def _markers_of(tokenizer: Any) -> Markers:
    parse = tokenizer.tool_parser
    return Markers(
        think=(tokenizer.think_start, tokenizer.think_end) if tokenizer.has_thinking else None,
        call=(tokenizer.tool_call_start, tokenizer.tool_call_end) if parse else None,
        call_family=parse.__module__.rpartition(".")[2] if parse else None,
        parse_calls=parse,
        # mlx-lm 0.32.0 has not all of these.
        ignored=getattr(tokenizer, "structural_markers", ()),
        transitions=getattr(tokenizer, "response_transitions", {}),
        first_state=getattr(tokenizer, "response_initial_state", None),
    )


def downloaded_models() -> list[str]:
    """The repositories in the Hugging Face cache that look as if mlx-lm made them."""
    try:
        repositories = scan_cache_dir().repos
    except CacheNotFound:
        return []
    return sorted(
        each.repo_id
        for each in repositories
        if each.repo_type == "model"
        and "main" in each.refs
        and {file.file_name for file in each.refs["main"].files} >= _MODEL_FILES
    )


def system_fingerprint() -> str:
    """As mlx-lm's server reports it."""
    device = mx.device_info()["architecture"]
    return f"{version('mlx-lm')}-{version('mlx')}-{platform.platform()}-{device}"
