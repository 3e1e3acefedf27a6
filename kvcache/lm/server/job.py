"""One request, as the thread that talks to its client and the scheduler both see it."""

from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .prompts import Prompt, Reader


class Refusal(Exception):
    """Why one request fails, with its HTTP status and OpenAI's code."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def too_long(message: str) -> Refusal:
    """Agents compact their history when they see this code."""
    return Refusal(message, code="context_length_exceeded")


class ModelKey(NamedTuple):
    model: str
    adapter: str | None
    draft: str | None


class Read(NamedTuple):
    """The model has been loaded, so the request's thread can make its prompt now."""

    reader: "Reader"


class Started(NamedTuple):
    n_reused: int


class Progress(NamedTuple):
    n_fed: int
    n_tokens: int


class Token(NamedTuple):
    id: int
    logprob: float
    top: list[tuple[int, float]]
    finish_reason: str | None


Event = Read | Started | Progress | Token | Refusal


@dataclass(eq=False)
class Job:
    name: str
    model: ModelKey
    request: Any
    """mlx-lm's CompletionRequest."""
    args: Any
    """mlx-lm's GenerationArguments."""
    salt: str | None
    arrived: float
    prompt: "Prompt | None" = None
    """None until a tokenizer for its model is at hand."""
    events: "SimpleQueue[Event]" = field(default_factory=SimpleQueue)

    def __getstate__(self) -> dict[str, Any]:
        """Other ranks get the request, and nobody reads their events."""
        return vars(self) | {"prompt": None, "events": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, events=SimpleQueue())


class Ready(NamedTuple):
    """The job of this name has its prompt."""

    name: str


class Gone(NamedTuple):
    """Nobody listens to the job of this name any more."""

    name: str


Message = Job | Ready | Gone | None
"""What the scheduler is told. None stops it."""
