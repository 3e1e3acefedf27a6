"""What other threads tell the scheduler, and the first rank passes on to the others."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .events import Event, Listener
from .request import Request


def _unheard(event: Event) -> None:
    pass


@dataclass(frozen=True)
class Submission:
    number: int
    request: Request
    arrived: float
    listener: Listener = _unheard

    def __reduce__(self) -> Any:
        """Nobody listens on the other ranks."""
        return Submission, (self.number, self.request, self.arrived)


class Cancellation(NamedTuple):
    number: int
    choice: int | None
    """None for all of them."""


class NextTurn(NamedTuple):
    guess: Request
    """Its tokens are those that the conversation's next prompt is likely to start with."""
    after: Request


Message = Submission | Cancellation | NextTurn | None
"""None stops the scheduler."""
