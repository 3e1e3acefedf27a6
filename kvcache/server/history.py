"""A query's messages, in a form in which the model's template shows all of them, in their order.

What becomes of a message never depends on those after the next reply. So a longer history starts
with the same tokens.
"""

import json
import re
from itertools import takewhile
from typing import Any

from .errors import Refusal
from .habits import REASONING_FIELDS, Habits
from .query import ChatMessage, image_part, text_part

# Claude Code starts its system prompt with this line, which is different in every request.
_BILLING = re.compile(r"^x-anthropic-billing-header:.*\n*", re.M)


def plain(messages: list[ChatMessage], separator: str) -> list[ChatMessage]:
    """Copies whose content is a string, or a list of parts if it has images."""
    return [_plain(message, separator) for message in messages]


def _plain(message: ChatMessage, separator: str) -> ChatMessage:
    message, content = dict(message), message.get("content") or ""
    parts = [_part(part) for part in content] if isinstance(content, list) else [text_part(content)]
    if message["role"] in ("system", "developer"):
        message["role"] = "system"
        parts = [p | {"text": _BILLING.sub("", p["text"])} if "text" in p else p for p in parts]
    if message["role"] == "assistant":
        separator, reasoning = "", _reasoning(message)
        message = {k: v for k, v in message.items() if k not in REASONING_FIELDS}
        message |= dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else {}
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    if any("image" in part for part in parts):
        return message | {"content": parts}
    return message | {"content": separator.join(part["text"] for part in parts if part["text"])}


def _part(part: dict[str, Any]) -> dict[str, str]:
    if part["type"] == "text":
        return text_part(part["text"])
    image = part.get("image_url") or part.get("image") or ""
    return image_part(image["url"] if isinstance(image, dict) else image)


def _reasoning(message: ChatMessage) -> str:
    """Clients send it back under many names."""
    found = [message.get(name) for name in (*REASONING_FIELDS, "reasoning_text")]
    if isinstance(details := message.get("reasoning_details"), list):
        found.append("".join(str(d.get("text") or "") for d in details if isinstance(d, dict)))
    return next((text for text in found if text and isinstance(text, str)), "")


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    if not (function := call.get("function")):
        return call
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise Refusal(
            f"A tool call's `arguments` must be JSON, not {arguments!r:.60}: {error}."
        ) from None
    return call | {"function": function | {"arguments": arguments}}


def fitted(messages: list[ChatMessage], habits: Habits) -> list[ChatMessage]:
    """Plain messages, changed only where the template would refuse or lose something."""
    messages = _images_after_results(_one_call_each(messages, habits), habits)
    result: list[ChatMessage] = []
    leading = True
    for message in messages:
        role, last = message["role"], result[-1]["role"] if result else None
        leading &= role == "system"
        if role == "system" and not _stays_system(habits, leading, first=last is None):
            # As a user's turn of its own, it would make the template drop the reasoning before it.
            joins, message = last in ("system", "user", "tool"), message | {"role": "user"}
        else:
            joins = role == last == "user" and not habits.several_users
        if joins:
            result[-1] = result[-1] | {
                "content": _joined(result[-1]["content"], message["content"])
            }
        else:
            result.append(_with_one_text(message, habits))
    return result


def _stays_system(habits: Habits, leading: bool, first: bool) -> bool:
    if first:
        return habits.system
    return habits.several_systems if leading else habits.later_system


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, str) and isinstance(second, str):
        return "\n\n".join(filter(None, [first, second]))
    return [p for c in (first, second) for p in ([text_part(c)] if isinstance(c, str) else c)]


def _with_one_text(message: ChatMessage, habits: Habits) -> ChatMessage:
    """gpt-oss's template takes reasoning or text before a call, and shows either as reasoning."""
    crowded = all(map(message.get, ("tool_calls", "reasoning", "content")))
    if not crowded or habits.reasoning_and_text_in_a_call:
        return message
    text = _joined(message["reasoning"], message["content"])
    return message | dict.fromkeys(REASONING_FIELDS, text) | {"content": ""}


def _one_call_each(messages: list[ChatMessage], habits: Habits) -> list[ChatMessage]:
    """Where a turn can have one call, several become as many turns, each followed by its result."""
    result, at = [], 0
    while at < len(messages):
        message, calls, at = messages[at], messages[at].get("tool_calls", ()), at + 1
        if len(calls) < 2 or habits.several_calls:
            result.append(message)
            continue
        results = list(takewhile(lambda later: later["role"] == "tool", messages[at:]))
        at += len(results)
        for call in calls:
            own = [each for each in results if each.get("tool_call_id") == call.get("id")][:1]
            result += [message | {"tool_calls": [call]}, *own]
            results = [each for each in results if not any(each is taken for taken in own)]
            message = {"role": "assistant", "content": ""}
        result += results
    return result


def _images_after_results(messages: list[ChatMessage], habits: Habits) -> list[ChatMessage]:
    """Where a tool's result can have no image, the user shows it after the results."""
    result: list[ChatMessage] = []
    images: list[Any] = []
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        content = message["content"]
        if message["role"] == "tool" and isinstance(content, list) and not habits.images_in_results:
            images += [part for part in content if "image" in part]
            message = message | {"content": "\n\n".join(p["text"] for p in content if "text" in p)}
        result.append(message)
        if images and following.get("role") != "tool":
            result.append({"role": "user", "content": images})
            images = []
    return result
