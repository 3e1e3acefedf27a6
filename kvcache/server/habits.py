"""What a chat template can take, found by trying it.

Given what it does not know, a template raises an error, or silently leaves a message out.
"""

from functools import cached_property
from typing import Any, get_args

from .query import ChatMessage, Effort, call_of, image_part, text_part, tool_of

EFFORTS: tuple[str, ...] = get_args(Effort)
REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"
_TOOLS = [tool_of("W0", "W1", {"type": "object", "properties": {}})]


def _said(role: str, text: Any, **more: Any) -> ChatMessage:
    return {"role": role, "content": text, **more}


def _calling(text: str, *names: str, **more: Any) -> ChatMessage:
    calls = [call_of(f"abcdefg{name}", name, {"key": "value"}) for name in names]
    return _said("assistant", text, tool_calls=calls, **more)


def _result(name: str, content: Any = "done") -> ChatMessage:
    return _said("tool", content, tool_call_id=f"abcdefg{name}")


_ASKED, _REASONED = _said("user", "W2"), dict.fromkeys(REASONING_FIELDS, "W3")


class Habits:
    """Each is tried when it is first asked for."""

    def __init__(self, tokenizer: Any, processor: Any) -> None:
        self._tokenizer, self._processor = tokenizer, processor

    def _render(self, messages: list[ChatMessage], **options: Any) -> str:
        options = {"add_generation_prompt": True, "tokenize": False} | options
        try:
            return self._tokenizer.apply_chat_template(messages, **options)
        except Exception:  # Templates raise whatever they like.
            return ""

    def _shows(self, words: str, *messages: ChatMessage, **options: Any) -> bool:
        """Whether the text has these words, in this order."""
        text, at = self._render(list(messages), **options), 0
        return all((at := text.find(word, at)) >= 0 for word in words.split())

    @cached_property
    def system(self) -> bool:
        return self._shows("W4", _said("system", "W4"), _ASKED)

    @cached_property
    def later_system(self) -> bool:
        """Whether a system message after the first stays where it is."""
        later = _said("assistant", "W5"), _said("system", "W6"), _said("user", "W7")
        return self._shows("W2 W5 W6 W7", _said("system", "W4"), _ASKED, *later)

    @cached_property
    def several_systems(self) -> bool:
        """At the start."""
        return self._shows("W4 W5", _said("system", "W4"), _said("system", "W5"), _ASKED)

    @cached_property
    def several_users(self) -> bool:
        """In a row."""
        return self._shows("W2 W4", _ASKED, _said("user", "W4"))

    @cached_property
    def tools(self) -> bool:
        return self._shows("W0", _said("system", "W4"), _ASKED, tools=_TOOLS)

    @cached_property
    def tools_without_description(self) -> bool:
        function = {"name": "W0", "parameters": {"type": "object", "properties": {}}}
        return self._shows("W0", _ASKED, tools=[{"type": "function", "function": function}])

    @cached_property
    def several_calls(self) -> bool:
        results = _result("W4"), _result("W5")
        return self._shows("W4 W5", _ASKED, _calling("", "W4", "W5"), *results, tools=_TOOLS) or (
            not self._shows("W4", _ASKED, _calling("", "W4"), _result("W4"), tools=_TOOLS)
        )

    @cached_property
    def reasoning_and_text_in_a_call(self) -> bool:
        return self._shows("W2", _ASKED, _calling("W5", "W4", **_REASONED), _result("W4"))

    @cached_property
    def images_in_results(self) -> bool:
        result = _result("W4", [text_part("W5"), image_part("")])
        return self._shows(self._processor.marker, _ASKED, _calling("", "W4"), result)

    @cached_property
    def keeps_reasoning_of_calls(self) -> bool:
        return self._shows("W3", _ASKED, _calling("", "W4", **_REASONED), _result("W4"))

    @cached_property
    def keeps_reasoning_of_turns(self) -> bool:
        return self._shows("W3", _ASKED, _said("assistant", "W4", **_REASONED), _ASKED)

    @cached_property
    def efforts(self) -> list[str]:
        """Those that it does not refuse."""
        return [effort for effort in EFFORTS if self._render([_ASKED], reasoning_effort=effort)]

    @cached_property
    def reply_header(self) -> str:
        """What it writes before a reply."""
        without = self._render([_ASKED], add_generation_prompt=False)
        return self._render([_ASKED]).removeprefix(without)

    @cached_property
    def openings(self) -> set[int]:
        """How many tokens two prompts share that have only the template in common."""
        chats = [[_said("user", text)] for text in "AZ"]
        chats += [[_said("system", text), _ASKED] for text in "AZ"]
        prompts = [self._render(chat, tokenize=True) for chat in chats]
        return {n_common(prompts[a], prompts[b]) for a, b in ((0, 1), (2, 3), (0, 2))}


def n_common(a: Any, b: Any) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))
