"""Anthropic's Messages."""

# pydantic copies its defaults.
# ruff: noqa: RUF012

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ..bodies import Body, Length, Shape, Stops
from ..errors import Refusal
from ..parts import Admitted, Ended, Part, ReasoningDelta, TextDelta, ToolCall, Usage
from ..query import ChatMessage, Effort, Query, ToolUse, call_of, image_part, text_part, tool_of
from .base import Json, Translation, arguments_text

_SIGNATURE = "unsigned"  # Without one, clients send a thinking block back as text, or not at all.
_STOP_REASONS = {
    "stop": "end_turn",
    "stop string": "stop_sequence",
    "tool calls": "tool_use",
    "length": "max_tokens",
}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_BLOCKS = BeforeValidator(lambda text: [text_part(text)] if isinstance(text, str) else text)
_BY_TYPE = Field(discriminator="type")


class TextBlock(Shape):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class ImageSource(Shape):
    type: Literal["base64"]
    media_type: str
    data: str


class ImageBlock(Shape):
    type: Literal["image"]
    source: ImageSource

    def part(self) -> Json:
        return image_part(f"data:{self.source.media_type};base64,{self.source.data}")


class DocumentSource(Shape):
    type: Literal["text"]
    data: str


class DocumentBlock(Shape):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""

    def part(self) -> Json:
        return text_part("\n".join(filter(None, [self.title, self.context, self.source.data])))


class ThinkingBlock(Shape):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Shape):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


ContentBlock = TextBlock | ImageBlock | DocumentBlock


class ToolResultBlock(Shape):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[ContentBlock, _BY_TYPE]], _BLOCKS] = []


class UserTurn(Shape):
    role: Literal["user", "system"]
    content: Annotated[list[Annotated[ContentBlock | ToolResultBlock, _BY_TYPE]], _BLOCKS]

    def add_to(self, messages: list[ChatMessage]) -> None:
        parts: list[Json] | None = None
        for block in self.content:
            if isinstance(block, ToolResultBlock):
                content, parts = [each.part() for each in block.content], None
                messages.append(
                    {"role": "tool", "content": content, "tool_call_id": block.tool_use_id}
                )
            elif parts is None:
                messages.append({"role": self.role, "content": (parts := [block.part()])})
            else:
                parts.append(block.part())


class AssistantTurn(Shape):
    role: Literal["assistant"]
    content: Annotated[list[Annotated[TextBlock | ThinkingBlock | ToolUseBlock, _BY_TYPE]], _BLOCKS]

    def add_to(self, messages: list[ChatMessage]) -> None:
        """Several in a row are one turn."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "reasoning": "", "tool_calls": []})
        for block in self.content:
            if isinstance(block, TextBlock):
                messages[-1]["content"] += block.text
            elif isinstance(block, ThinkingBlock):
                messages[-1]["reasoning"] += block.thinking
            else:
                messages[-1]["tool_calls"].append(call_of(block.id, block.name, block.input))


class ClientTool(Shape):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json
    strict: bool = False


class MessagesToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Shape):
    type: str


class OutputFormat(Shape):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Shape):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(Body):
    unsupported: ClassVar = dict.fromkeys(
        ["container", "mcp_servers"], "The server runs no tools. Give them in `tools`."
    )

    messages: Annotated[
        list[Annotated[UserTurn | AssistantTurn, Field(discriminator="role")]],
        Field(min_length=1, fail_fast=True),
    ]
    system: Annotated[list[TextBlock], _BLOCKS] = []
    max_tokens: Length | None = None
    stop_sequences: Stops = []
    tools: list[ClientTool] = []
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None


def _tool_use(body: MessagesBody) -> ToolUse:
    choice = body.tool_choice
    return ToolUse(
        [tool_of(tool.name, tool.description, tool.input_schema) for tool in body.tools],
        mode="required" if choice.type == "any" or choice.type == "tool" else choice.type,
        allowed=[choice.name] if choice.type == "tool" else None,
        strict={tool.name for tool in body.tools if tool.strict},
        parallel=not (choice.disable_parallel_tool_use or choice.type == "tool"),
    )


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.n_prompt - usage.n_cached,
        "cache_read_input_tokens": usage.n_cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.n_generated,
    }


class AnthropicMessage(Translation):
    id_prefix = "msg_"

    def read(self, fields: Json) -> Query:
        body, start = MessagesBody.read(fields), ""
        messages: list[ChatMessage] = []
        if body.system:
            messages.append({"role": "system", "content": [block.part() for block in body.system]})
        for turn in body.messages:
            turn.add_to(messages)
        if messages and messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]:
            start = messages.pop()["content"]
        wanted = body.output_config.format or body.output_format
        self._blocks: list[Json] = []
        self._open = False
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        return Query(
            body,
            messages,
            reply_start=start,
            tool_use=_tool_use(body),
            schema=wanted.json_schema if wanted else None,
            thinking=body.thinking.type != "disabled" if body.thinking else None,
            effort=body.output_config.effort,
            max_tokens=body.max_tokens,
            stop=body.stop_sequences,
        )

    def write(self, part: Part) -> Iterator[Json]:
        match part:
            case Admitted(usage):
                yield {"type": "message_start", "message": self.whole(usage) | {"content": []}}
            case TextDelta(_, text):
                yield from self._extend("text", text)
            case ReasoningDelta(_, text):
                yield from self._extend("thinking", text)
            case ToolCall(_, call_id, name, arguments):
                yield from self._begin(
                    {"type": "tool_use", "id": call_id, "name": name, "input": {}}
                )
                self._blocks[-1]["input"] = arguments
                yield self._delta("input_json", partial_json=arguments_text(arguments))
                yield from self._close()
            case Ended(_, reason, stop_string):
                yield from self._close()
                self._ending = {"stop_reason": _STOP_REASONS[reason], "stop_sequence": stop_string}

    def _extend(self, kind: str, text: str) -> Iterator[Json]:
        if not self._open or self._blocks[-1]["type"] != kind:
            unsigned = {"signature": ""} if kind == "thinking" else {}
            yield from self._begin({"type": kind, kind: ""} | unsigned)
        self._blocks[-1][kind] += text
        yield self._delta(kind, **{kind: text})

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._blocks.append(dict(block))
        self._open = True
        yield self._event("start", content_block=block)

    def _close(self) -> Iterator[Json]:
        if self._open:
            self._open = False
            if self._blocks[-1]["type"] == "thinking":
                self._blocks[-1]["signature"] = _SIGNATURE
                yield self._delta("signature", signature=_SIGNATURE)
            yield self._event("stop")

    def _delta(self, kind: str, **fields: str) -> Json:
        return self._event("delta", delta={"type": f"{kind}_delta", **fields})

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def closing(self, usage: Usage) -> Iterable[Json]:
        yield {"type": "message_delta", "delta": self._ending, "usage": _usage(usage)}
        yield {"type": "message_stop"}

    def keepalive(self, n_fed: int, n_tokens: int) -> Json:
        return {"type": "ping"}

    def whole(self, usage: Usage) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.query.body.model,
            "content": self._blocks,
            **self._ending,
            "usage": _usage(usage),
        }

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        kind = _ERROR_TYPES.get(refusal.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": str(refusal)}}
