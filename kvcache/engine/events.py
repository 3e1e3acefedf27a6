"""What the engine tells of a request.

Started comes first. Each choice then has its Generated events and one Finished. Failed can come at
any point, and is the request's last.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from .errors import EngineError

FinishReason = Literal["stop", "length", "cancelled"]


class Started(NamedTuple):
    n_reused: int
    n_from_disk: int
    """Among those reused."""
    why: str
    """Why no more was reused, for people."""
    differs_at: int | None
    """Where the prompt leaves a stored one that goes on otherwise."""


class Prefilling(NamedTuple):
    n_fed: int
    n_tokens: int


class Logprob(NamedTuple):
    value: float
    top: list[tuple[int, float]]
    """The likeliest tokens and theirs, best first."""


class Generated(NamedTuple):
    choice: int
    tokens: list[int]
    logprobs: list[Logprob]
    """One for each token, if the request asked for them."""


class Finished(NamedTuple):
    choice: int
    reason: FinishReason


class Failed(NamedTuple):
    error: EngineError


Event = Started | Prefilling | Generated | Finished | Failed
Listener = Callable[[Event], None]
"""Called in the engine's thread, so it must be quick and must not raise."""
