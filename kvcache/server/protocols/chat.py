"""OpenAI's chat completions."""

# pydantic copies its defaults.
# ruff: noqa: RUF012

from collections import Counter
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ..bodies import Shape
from ..errors import Refusal
from ..parts import ReasoningDelta, TextDelta, ToolCall
from ..query import Effort, Query, ToolUse, call_of, text_part
from .base import Json, arguments_text
from .completions import Choices, ChoicesBody


class ChatText(Shape):
    type: Literal["text"]
    text: str


class ImageUrl(Shape):
    url: str


class ChatImage(Shape):
    type: Literal["image_url", "input_image", "image"]
    image_url: str | ImageUrl = ""
    image: str | ImageUrl = ""


class ChatFunction(Shape):
    name: str = ""
    parameters: Json = {}
    strict: bool = False


class ChatTool(Shape):
    """Or a call of one, or a choice of one."""

    type: Literal["function"] = "function"
    function: ChatFunction = ChatFunction()


class ChatTurn(Shape):
    role: str
    content: Annotated[
        list[Annotated[ChatText | ChatImage, Field(discriminator="type")]],
        BeforeValidator(lambda text: [text_part(text)] if isinstance(text, str) else text),
    ] = []
    tool_calls: list[ChatTool] = []


class AllowedTools(Shape):
    mode: Literal["auto", "required"]
    tools: list[ChatTool]


class ChatAllowed(Shape):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatReasoning(Shape):
    effort: Effort | None = None


class ChatThinking(Shape):
    type: str


class ChatBody(ChoicesBody):
    unsupported: ClassVar = ChoicesBody.unsupported | {
        "audio": "Replies are text.",
        "web_search_options": "Give the model a search function in `tools`.",
        "functions": "Use `tools`.",
        "continue_final_message": "Use /v1/completions, or /v1/messages.",
    }

    messages: Annotated[list[ChatTurn], Field(min_length=1, fail_fast=True)]
    role_mapping: dict[str, str] | None = None
    tools: list[ChatTool] = []
    tool_choice: Literal["auto", "none", "required"] | ChatAllowed | ChatTool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    modalities: list[Literal["text"]] = []
    reasoning_effort: Effort | None = None
    # Other providers' ways to ask for reasoning.
    reasoning: ChatReasoning = ChatReasoning()
    thinking: ChatThinking | None = None
    enable_thinking: bool | None = None


def _tool_use(body: ChatBody, tools: list[Json]) -> ToolUse:
    strict = {tool.function.name for tool in body.tools if tool.function.strict}
    use = ToolUse(tools, strict=strict, parallel=body.parallel_tool_calls)
    match body.tool_choice:
        case ChatAllowed(allowed_tools=allowed):
            use.mode, use.allowed = allowed.mode, [tool.function.name for tool in allowed.tools]
        case ChatTool(function=function):
            use.mode, use.allowed, use.parallel = "required", [function.name], False
        case mode:
            use.mode = mode
    return use


class ChatCompletion(Choices):
    id_prefix = "chatcmpl-"
    kinds = "chat.completion", "chat.completion.chunk"

    def read(self, fields: Json) -> Query:
        self.body = body = ChatBody.read(fields)
        self._n_calls: Counter[int] = Counter()
        """By choice, for those that have begun."""
        if fields.get("add_generation_prompt") is False:
            raise Refusal("`add_generation_prompt` cannot be false. Use /v1/completions.")
        # Templates get the objects as they came, since some write out every key in its order.
        return body.query(
            body.logprobs,
            messages=fields["messages"],
            separator="",
            fetches_images=True,
            role_mapping=body.role_mapping,
            tool_use=_tool_use(body, fields.get("tools") or []),
            thinking=body.thinking.type != "disabled" if body.thinking else body.enable_thinking,
            effort=body.reasoning_effort or body.reasoning.effort,
        )

    def choice(self, index: int, parts: list[Any]) -> Json:
        stream, first = self.body.stream, index not in self._n_calls
        message: Json = {"role": "assistant"} if first else {}
        text = "".join(part.text for part in parts if isinstance(part, TextDelta))
        if text or not stream:
            message["content"] = text or None
        if reasoning := "".join(part.text for part in parts if isinstance(part, ReasoningDelta)):
            message["reasoning"] = reasoning
        calls = [part for part in parts if isinstance(part, ToolCall)]
        for number, part in enumerate(calls, self._n_calls[index]):
            call = call_of(part.id, part.name, arguments_text(part.arguments))
            message.setdefault("tool_calls", []).append(
                call | {"index": number} if stream else call
            )
        self._n_calls[index] += len(calls)
        return {"delta" if stream else "message": message}
