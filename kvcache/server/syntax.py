"""How a model divides its reply into reasoning, text and tool calls."""

import re
from bisect import bisect_left
from collections.abc import Iterable

from ..lm.text import Markers, ModelText
from .calls import HARMONY

# The states of a reply, by mlx-lm's names. What is written in any other state is dropped.
TEXT, REASONING, CALL = "normal", "reasoning", "tool"

# gpt-oss writes a reply as several messages, each with a header that names its channel:
#
#   <|channel|>analysis<|message|>reasoning<|end|>
#   <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{}<|call|>
#   <|start|>assistant<|channel|>final<|message|>text<|return|>
HARMONY_TEXT = "<|channel|>final<|message|>"
HARMONY_REASONING = "<|channel|>analysis<|message|>"
_HARMONY = Markers(
    think=None,
    call=("to=", "<|call|>"),
    call_family=HARMONY,
    parse_calls=None,
    ignored=(),
    transitions={
        "header": [(HARMONY_REASONING, REASONING), ("<|message|>", TEXT), ("to=", CALL)],
        **{state: [("<|end|>", "header")] for state in (TEXT, REASONING, CALL)},
    },
    first_state="header",
)


class Needles:
    """Strings to find in a text that comes bit by bit."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._sorted = sorted(filter(None, strings))
        self._longest = max(map(len, self._sorted), default=0)
        self._starts = {string[0] for string in self._sorted}

    def split(self, text: str) -> tuple[str, str | None, str]:
        """The text before the first of them, that one, and the rest.

        If there is none, the rest is an end of the text that may yet become one.
        """
        if self._starts.isdisjoint(text):
            return text, None, ""
        found = [(at, -len(each), each) for each in self._sorted if (at := text.find(each)) >= 0]
        if found:
            at, _, string = min(found)
            return text[:at], string, text[at + len(string) :]
        for at in range(max(len(text) - self._longest + 1, 0), len(text)):
            index = bisect_left(self._sorted, end := text[at:])
            if index < len(self._sorted) and self._sorted[index].startswith(end):
                return text[:at], None, end
        return text, None, ""


class Syntax:
    def __init__(self, text: ModelText) -> None:
        tokenizer, markers = text.tokenizer, text.markers
        self.added: dict[str, int] = {
            token.content: number for number, token in tokenizer.added_tokens_decoder.items()
        }
        """The tokens that markers are made of, if they are not plain text."""
        self.added_ids = set(self.added.values())
        self.ends: set[int] = set(tokenizer.eos_token_ids)
        self.is_harmony = "<|call|>" in self.added and "<|channel|>" in str(tokenizer.chat_template)
        if self.is_harmony:
            markers = _HARMONY
            self.ends.add(self.added["<|call|>"])
        self.markers = markers
        self.transitions = _transitions(markers)
        self.needles = {state: Needles(edges) for state, edges in self.transitions.items()}

    def state_after(self, prompt_end: str) -> str:
        think = self.markers.think
        thinking = think is not None and prompt_end.rstrip().endswith(think[0])
        return self.markers.first_state or (REASONING if thinking else TEXT)

    def pieces(self, marker: str) -> list[str]:
        """A marker, cut at what may be single tokens."""
        return [piece for piece in re.split(r"(<[^<>]+>)", marker) if piece]


def _transitions(markers: Markers) -> dict[str, dict[str, str]]:
    """For each state, its markers and the states that they lead to."""
    edges = [(TEXT, marker, TEXT) for marker in markers.ignored]
    own = [(state, *edge) for state, listed in markers.transitions.items() for edge in listed]
    if think := markers.think:
        edges += [(TEXT, think[0], REASONING), (REASONING, think[1], TEXT)]
    if call := markers.call:
        edges.append((CALL, call[1], TEXT))
        if think:
            edges.append((REASONING, call[0], CALL))
        if all(after != CALL for _, _, after in own):
            edges.append((TEXT, call[0], CALL))
    transitions: dict[str, dict[str, str]] = {TEXT: {}}
    for state, marker, after in edges + own:
        transitions.setdefault(state, {})[marker] = after
        transitions.setdefault(after, {})
    return transitions
