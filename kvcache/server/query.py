"""A request, whichever protocol it came in."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .bodies import Body

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ChatMessage = dict[str, Any]
"""As chat completions have it, which is what templates are written for."""


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def image_part(url: str) -> dict[str, str]:
    return {"type": "image", "image": url}


def call_of(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_of(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


@dataclass
class ToolUse:
    tools: list[dict[str, Any]] = field(default_factory=list)
    """As chat completions have them."""
    mode: Literal["auto", "none", "required"] = "auto"
    allowed: list[str] | None = None
    """The names that may be called, if not all."""
    strict: set[str] = field(default_factory=set)
    """The names whose arguments must fit their schema."""
    parallel: bool = True

    def schemas(self) -> dict[str, Any]:
        """Each tool's parameters, by its name."""
        functions = [tool.get("function") or tool for tool in self.tools]
        return {f["name"]: f.get("parameters") or {} for f in functions if "name" in f}


@dataclass
class Query:
    body: Body
    """The model, the sampling, and the other fields that all protocols share."""
    messages: list[ChatMessage] = field(default_factory=list)
    prompts: list[str | list[int]] = field(default_factory=list)
    """In the place of messages. Their replies are plain text, which is not parsed."""
    separator: str = "\n\n"
    """What goes between the texts of one message."""
    reply_start: str = ""
    """Text that the reply is to go on from."""
    fetches_images: bool = False
    """Whether an image may be an http or https URL."""
    role_mapping: dict[str, str] | None = None
    """For a model without a chat template."""
    tool_use: ToolUse = field(default_factory=ToolUse)
    schema: dict[str, Any] | None = None
    """The JSON Schema of the reply's text."""
    thinking: bool | None = None
    effort: Effort | None = None
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    n: int = 1
    logprobs: int | None = None
    """How many of the likeliest tokens to report with each token's own."""
