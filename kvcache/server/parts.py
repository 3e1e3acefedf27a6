"""A reply as it comes, whichever protocol it goes out in."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

EndReason = Literal["stop", "stop string", "tool calls", "length"]


@dataclass
class Usage:
    n_prompt: int = 0
    n_cached: int = 0
    n_generated: int = 0
    n_reasoning: int = 0
    """Among those generated."""


class Admitted(NamedTuple):
    """It comes first, once for each prompt."""

    usage: Usage


class TextDelta(NamedTuple):
    choice: int
    text: str


class ReasoningDelta(NamedTuple):
    choice: int
    text: str


class ToolCall(NamedTuple):
    choice: int
    id: str
    name: str
    arguments: dict[str, Any]


class Score(NamedTuple):
    id: int
    token: str
    """As the vocabulary spells it."""
    text: str
    logprob: float


class Scored(NamedTuple):
    """One token, if the request asked for log probabilities."""

    choice: int
    score: Score
    top: list[Score]


class Ended(NamedTuple):
    choice: int
    reason: EndReason
    stop_string: str | None = None


Part = Admitted | TextDelta | ReasoningDelta | ToolCall | Scored | Ended
