"""Sessions that the pi coding agent recorded, as a model with Qwen3.5's habits would see them."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

VARIABLE = "KVCACHE_RECORDINGS"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Turn(NamedTuple):
    history: list[int]
    reply: list[int]


def paths() -> list[Path]:
    """Files of JSON lines, or folders of them, divided as in $PATH."""
    given = [Path(path) for path in os.environ.get(VARIABLE, "").split(os.pathsep) if path]
    return [
        f for path in given for f in (sorted(path.glob("*.jsonl")) if path.is_dir() else [path])
    ]


def _text(part: dict[str, Any]) -> str:
    if part["type"] == "thinking":
        return f"<think>\n{part['thinking']}\n</think>\n\n"
    if part["type"] != "toolCall":
        return part.get("text", "")
    arguments = "".join(
        f"<parameter={name}>\n{value if isinstance(value, str) else json.dumps(value)}\n"
        "</parameter>\n"
        for name, value in part["arguments"].items()
    )
    return f"\n<tool_call>\n<function={part['name']}>\n{arguments}</function>\n</tool_call>"


def messages(path: Path) -> Iterator[tuple[str, str]]:
    """Each one's role and text."""
    for line in filter(str.strip, path.read_text(encoding="utf-8-sig").split("\n")):
        message = json.loads(line).get("message", {})
        if isinstance(content := message.get("content"), list):
            content = "".join(map(_text, content))
        if content:
            yield message["role"], content


def turns(path: Path, context: int) -> Iterator[Turn]:
    """Each reply, after the last `context` tokens of all that came before it."""
    tokenizer = Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json"))
    history: list[int] = []
    for role, text in messages(path):
        history += tokenizer.encode(f"<|im_start|>{role}\n").ids
        own = tokenizer.encode(f"{text}<|im_end|>\n").ids
        if role == "assistant":
            yield Turn(history[-context:], own)
        history += own
