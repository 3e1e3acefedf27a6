"""One conversation with a local server in each protocol, through that protocol's official SDK.

Each sends a reply back as the SDK gave it, and has the SDK check every reply against its types.
"""

import json
from functools import cache
from typing import Any, NamedTuple

import anthropic
import openai
from chat_models import Speech
from local_server import HOST


@cache
def _direct(sdk: Any) -> Any:
    """Making one reads the system's certificates, which takes a while."""
    return sdk.DefaultHttpxClient(trust_env=False)


def _options(sdk: Any, key: str) -> dict[str, Any]:
    checked = {"_strict_response_validation": True}
    return {"api_key": key, "max_retries": 0, "timeout": 300, "http_client": _direct(sdk)} | checked


def openai_sdk(port: int, key: str = "none") -> openai.OpenAI:
    return openai.OpenAI(base_url=f"http://{HOST}:{port}/v1", **_options(openai, key))


def anthropic_sdk(port: int, key: str = "none") -> anthropic.Anthropic:
    return anthropic.Anthropic(base_url=f"http://{HOST}:{port}", **_options(anthropic, key))


class Answer(NamedTuple):
    speech: Speech
    call_ids: list[str]
    reason: str
    n_prompt: int
    n_cached: int
    n_generated: int


class Conversation:
    """`tools` each have a name, a description and parameters. `more` goes into every body."""

    def __init__(self, port: int, system: str, tools: list[dict[str, Any]], **more: Any) -> None:
        self.port, self.system, self.tools, self.more = port, system, tools, more
        self.history: list[Any] = []

    def say(self, content: Any) -> None:
        self.history.append({"role": "user", "content": content})

    def report(self, call_id: str, content: Any) -> None:
        """A tool's result."""
        raise NotImplementedError

    def ask(self, stream: bool, **options: Any) -> Answer:
        raise NotImplementedError


class OverChat(Conversation):
    def report(self, call_id: str, content: Any) -> None:
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def ask(self, stream: bool, **options: Any) -> Answer:
        route = openai_sdk(self.port).chat.completions
        options |= {
            "model": "local",
            "messages": [{"role": "developer", "content": self.system}, *self.history],
            "tools": [{"type": "function", "function": tool} for tool in self.tools] or openai.omit,
            "extra_body": self.more,
        }
        if stream:
            with route.stream(**options, stream_options={"include_usage": True}) as events:
                reply = events.until_done().current_completion_snapshot
        else:
            reply = route.create(**options)
        (choice,), usage = reply.choices, reply.usage
        message, calls = choice.message, choice.message.tool_calls or []
        self.history.append(message.to_dict(warnings=False))
        written = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        return Answer(
            Speech(getattr(message, "reasoning", ""), message.content or "", written),
            [call.id for call in calls],
            choice.finish_reason,
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
            usage.completion_tokens,
        )


class OverMessages(Conversation):
    def report(self, call_id: str, content: Any) -> None:
        self.say([{"type": "tool_result", "tool_use_id": call_id, "content": content}])

    def prompt(self) -> dict[str, Any]:
        """As Claude Code does, it starts with a line that is different each time."""
        billing = f"x-anthropic-billing-header: cc_entrypoint=cli; cch={len(self.history):05x};"
        return {
            "model": "local",
            "system": [{"type": "text", "text": text} for text in (billing, self.system)],
            "messages": self.history,
            "tools": [
                {
                    "name": t["name"],
                    "description": t["description"],
                    "input_schema": t["parameters"],
                }
                for t in self.tools
            ],
            "extra_body": self.more,
        }

    def ask(self, stream: bool, **options: Any) -> Answer:
        route = anthropic_sdk(self.port).messages
        options = {"max_tokens": 8000} | self.prompt() | options
        if stream:
            with route.stream(**options) as events:
                reply = events.get_final_message()
        else:
            reply = route.create(**options)
        self.history.append({"role": "assistant", "content": reply.content})
        calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
        reasoning = "".join(block.thinking for block in reply.content if block.type == "thinking")
        text = "".join(block.text for block in reply.content if block.type == "text")
        return Answer(
            Speech(reasoning, text, [(call.name, call.input) for call in calls]),
            [call.id for call in calls],
            reply.stop_reason,
            usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
            usage.cache_read_input_tokens,
            usage.output_tokens,
        )


class OverResponses(Conversation):
    def report(self, call_id: str, content: Any) -> None:
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": content})

    def prompt(self) -> dict[str, Any]:
        return {
            "model": "local",
            "instructions": self.system,
            "input": self.history,
            "tools": [{"type": "function", "strict": False} | tool for tool in self.tools],
            "extra_body": self.more,
        }

    def ask(self, stream: bool, **options: Any) -> Answer:
        route, options = openai_sdk(self.port).responses, self.prompt() | options
        if stream:
            with route.stream(**options) as events:
                reply = list(events)[-1].response
        else:
            reply = route.create(**options)
        self.history += [item.to_dict(warnings=False) for item in reply.output]
        calls, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
        reasoning = "".join(i.content[0].text for i in reply.output if i.type == "reasoning")
        return Answer(
            Speech(
                reasoning, reply.output_text, [(c.name, json.loads(c.arguments)) for c in calls]
            ),
            [call.call_id for call in calls],
            reply.status,
            usage.input_tokens,
            usage.input_tokens_details.cached_tokens,
            usage.output_tokens,
        )


PROTOCOLS = {"chat": OverChat, "messages": OverMessages, "responses": OverResponses}
