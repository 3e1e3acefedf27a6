"""OpenAI's Responses, with nothing stored: each request brings its whole history."""

# pydantic copies its defaults.
# ruff: noqa: RUF012

import base64
import itertools
import uuid
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ..bodies import Body, Length, Shape
from ..errors import TOO_LONG, Refusal
from ..parts import Ended, Part, ReasoningDelta, TextDelta, ToolCall, Usage
from ..query import ChatMessage, Effort, Query, ToolUse, call_of, image_part, text_part, tool_of
from .base import Json, Translation, arguments_text

_OPAQUE = "base64:"  # `encrypted_content` only has to come back. It hides nothing.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "reasoning",
    "temperature",
    "text",
    "top_p",
)
_BY_TYPE = Field(discriminator="type")


def _flat(namespace: str | None, name: str) -> str:
    """Templates know of no namespaces."""
    return f"{namespace}__{name}" if namespace else name


class ItemText(Shape):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str = ""
    refusal: str = ""

    def part(self) -> Json:
        return text_part(self.text or self.refusal)


class ItemImage(Shape):
    type: Literal["input_image"]
    image_url: str

    def part(self) -> Json:
        return image_part(self.image_url)


ItemContent = Annotated[
    list[Annotated[ItemText | ItemImage, _BY_TYPE]],
    BeforeValidator(lambda text: [text_part(text)] if isinstance(text, str) else text),
]


def _reply_in(messages: list[ChatMessage], *later: str) -> ChatMessage:
    """The turn that an item belongs to. One that has any of the `later` fields has ended."""
    if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, later)):
        messages.append({"role": "assistant", "content": [], "reasoning": "", "tool_calls": []})
    return messages[-1]


class MessageItem(Shape):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: ItemContent

    def add_to(self, messages: list[ChatMessage]) -> None:
        parts = [each.part() for each in self.content]
        if self.role == "assistant":
            _reply_in(messages)["content"] += parts
        else:
            messages.append({"role": self.role, "content": parts})


class ReasoningItem(Shape):
    type: Literal["reasoning"]
    content: list[ItemText] = []
    summary: list[ItemText] = []
    encrypted_content: str = ""

    def add_to(self, messages: list[ChatMessage]) -> None:
        text = "".join(each.text for each in self.content)
        if not text and self.encrypted_content.startswith(_OPAQUE):
            try:
                text = base64.b64decode(self.encrypted_content.removeprefix(_OPAQUE)).decode()
            except ValueError:
                raise Refusal("An `encrypted_content` is not as the server sent it.") from None
        text = text or "\n\n".join(each.text for each in self.summary)
        _reply_in(messages, "content")["reasoning"] += text


class CallItem(Shape):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def add_to(self, messages: list[ChatMessage]) -> None:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        call = call_of(self.call_id, _flat(self.namespace, self.name), arguments)
        _reply_in(messages)["tool_calls"].append(call)


class ResultItem(Shape):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str = "Notice"
    output: ItemContent

    def add_to(self, messages: list[ChatMessage]) -> None:
        """Codex sends its own notices as results of no call, which templates have no place for."""
        parts = [each.part() for each in self.output]
        if self.call_id is not None:
            messages.append({"role": "tool", "content": parts, "tool_call_id": self.call_id})
            return
        if not messages or messages[-1]["role"] != "tool":
            messages.append({"role": "user", "content": []})
        messages[-1]["content"] += [text_part(f"{self.name}:"), *parts]


def _items(items: Any) -> Any:
    """A string is a user's message, and an item with no type is a message."""
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if isinstance(items, list):
        return [{"type": "message"} | each if isinstance(each, dict) else each for each in items]
    return items


class InputGrammar(Shape):
    syntax: str = ""
    definition: str = ""


class ResponsesTool(Shape):
    """A custom tool takes free text, which the model gives as a function's one argument."""

    type: Literal["function", "custom"]
    name: str
    description: str = ""
    parameters: Json = {}
    strict: bool = False
    format: InputGrammar = InputGrammar()


class ToolNamespace(Shape):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[ResponsesTool]


class NamedTool(Shape):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ResponsesAllowed(Shape):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class TextFormat(Shape):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = Field(default={}, alias="schema")


class TextConfig(Shape):
    format: TextFormat = TextFormat()


class ReasoningConfig(Shape):
    effort: Effort | None = None


class ResponsesBody(Body):
    unsupported: ClassVar = {
        **dict.fromkeys(
            ["previous_response_id", "conversation", "prompt"],
            "The server stores no responses. Send the whole history in `input`: the cache finds "
            "what it has computed of it.",
        ),
        "background": "Wait for the response, or stream it.",
        "top_logprobs": "Use /v1/chat/completions.",
    }

    input: Annotated[
        list[Annotated[MessageItem | ReasoningItem | CallItem | ResultItem, _BY_TYPE]],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(_items),
    ]
    instructions: str = ""
    max_output_tokens: Length | None = None
    tools: list[Annotated[ResponsesTool | ToolNamespace, _BY_TYPE]] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool | ResponsesAllowed = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: list[str] = []


class OpenAIResponse(Translation):
    id_prefix = "resp_"

    def read(self, fields: Json) -> Query:
        self._body = body = ResponsesBody.read(fields)
        if "message.output_text.logprobs" in body.include:
            raise Refusal("`include` cannot have logprobs. Use /v1/chat/completions.")
        messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
        for item in body.input:
            item.add_to(messages)
        self._echoed = {name: fields.get(name) for name in _ECHOED} | {
            "tools": fields.get("tools") or [],
            "tool_choice": fields.get("tool_choice") or "auto",
        }
        self._tools: dict[str, tuple[str | None, ResponsesTool]] = {}
        self._output: list[Json] = []
        self._status, self._open, self._numbers = "in_progress", False, itertools.count()
        wanted = body.text.format
        schemas = {"json_object": {"type": "object"}, "json_schema": wanted.json_schema}
        return Query(
            body,
            messages,
            tool_use=self._tool_use(body),
            schema=schemas.get(wanted.type),
            effort=body.reasoning.effort,
            max_tokens=body.max_output_tokens,
        )

    def _tool_use(self, body: ResponsesBody) -> ToolUse:
        use = ToolUse(parallel=body.parallel_tool_calls)
        for entry in body.tools:
            if isinstance(entry, ResponsesTool):
                self._add_tool(use, None, "", entry)
            for i, tool in enumerate(entry.tools if isinstance(entry, ToolNamespace) else ()):
                self._add_tool(use, entry.name, "" if i else entry.description, tool)
        match body.tool_choice:
            case ResponsesAllowed(mode=mode, tools=tools):
                use.mode, use.allowed = mode, [_flat(tool.namespace, tool.name) for tool in tools]
            case NamedTool(namespace=namespace, name=name):
                use.mode, use.allowed, use.parallel = "required", [_flat(namespace, name)], False
            case plain:
                use.mode = plain
        return use

    def _add_tool(self, use: ToolUse, space: str | None, about: str, tool: ResponsesTool) -> None:
        name, grammar = _flat(space, tool.name), tool.format.definition
        grammar = grammar and f"`input` follows this {tool.format.syntax} grammar:\n{grammar}"
        description = "\n\n".join(filter(None, [about, tool.description, grammar]))
        parameters = tool.parameters if tool.type == "function" else _FREE_TEXT
        use.tools.append(tool_of(name, description, parameters))
        self._tools[name] = space, tool
        if tool.strict:
            use.strict.add(name)

    def opening(self) -> Iterable[Json]:
        return [self._event(name, response=self._response()) for name in ("created", "in_progress")]

    def write(self, part: Part) -> Iterator[Json]:
        match part:
            case TextDelta(_, text):
                item: Json = {"type": "message", "role": "assistant"}
                yield from self._extend(item, {"type": "output_text", "annotations": []}, text)
            case ReasoningDelta(_, text):
                item = {"type": "reasoning", "summary": []}
                yield from self._extend(item, {"type": "reasoning_text"}, text)
            case ToolCall():
                yield from self._call(part)
            case Ended(_, reason, _):
                self._status = "incomplete" if reason == "length" else "completed"
                yield from self._close(self._status)

    def _begin(self, item: Json) -> Iterator[Json]:
        yield from self._close()
        prefix = {"message": "msg", "reasoning": "rs"}.get(item["type"], "fc")
        item = {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress"} | item
        self._output.append(dict(item))
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=item)

    def _extend(self, item: Json, content: Json, text: str) -> Iterator[Json]:
        if not self._open or self._output[-1]["type"] != item["type"]:
            yield from self._begin(item | {"content": []})
            self._output[-1]["content"], self._open = [content | {"text": ""}], True
            yield self._inner("content_part.added", content_index=0, part=content | {"text": ""})
        self._output[-1]["content"][0]["text"] += text
        yield self._inner(f"{content['type']}.delta", content_index=0, delta=text, logprobs=[])

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if self._open:
            item, self._open = self._output[-1], False
            (content,) = item["content"]
            text = content["text"]
            if item["type"] == "reasoning" and "reasoning.encrypted_content" in self._body.include:
                item["encrypted_content"] = _OPAQUE + base64.b64encode(text.encode()).decode()
            yield self._inner(f"{content['type']}.done", content_index=0, text=text, logprobs=[])
            yield self._inner("content_part.done", content_index=0, part=content)
            yield self._done(status)

    def _call(self, call: ToolCall) -> Iterator[Json]:
        namespace, tool = self._tools.get(call.name, (None, None))
        item = {"call_id": call.id, "name": tool.name if tool else call.name}
        item |= {"namespace": namespace} if namespace else {}
        kind, field, text = "function_call", "arguments", arguments_text(call.arguments)
        if tool and tool.type == "custom":
            kind, field, text = "custom_tool_call", "input", str(call.arguments.get("input", text))
        yield from self._begin(item | {"type": kind, field: ""})
        self._output[-1][field] = text
        yield self._inner(f"{kind}_{field}.delta", delta=text)
        yield self._inner(f"{kind}_{field}.done", name=item["name"], **{field: text})
        yield self._done("completed")

    def _done(self, status: str) -> Json:
        item = self._output[-1]
        item["status"] = status
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _inner(self, event: str, **fields: Any) -> Json:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return self._event(event, **place, **fields)

    def _event(self, event: str, **fields: Any) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}

    def _response(self, **fields: Any) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self._body.model,
            "status": self._status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": self._body.parallel_tool_calls,
            "store": False,
            **self._echoed,
            **fields,
        }

    def closing(self, usage: Usage) -> Iterable[Json]:
        return [self._event(self._status, response=self.whole(usage))]

    def keepalive(self, n_fed: int, n_tokens: int) -> Json:
        """An event, since a client that times its events sees no comments."""
        return self._event("in_progress", response=self._response(tools=[], instructions=None))

    def whole(self, usage: Usage) -> Json:
        cut = self._status == "incomplete"
        return self._response(
            output=self._output,
            incomplete_details={"reason": "max_output_tokens"} if cut else None,
            usage={
                "input_tokens": usage.n_prompt,
                "input_tokens_details": {"cached_tokens": usage.n_cached, "cache_write_tokens": 0},
                "output_tokens": usage.n_generated,
                "output_tokens_details": {"reasoning_tokens": usage.n_reasoning},
                "total_tokens": usage.n_prompt + usage.n_generated,
            },
        )

    def count(self, n_tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": n_tokens}

    def error_event(self, refusal: Refusal) -> Json:
        code = refusal.code or ("server_error" if refusal.status >= 500 else "invalid_prompt")
        error = {"code": code, "message": str(refusal)}
        return self._event("failed", response=self._response(status="failed", error=error))

    def streams(self, refusal: Refusal) -> bool:
        return refusal.code == TOO_LONG
