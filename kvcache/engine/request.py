"""What the engine is asked for. All of it is plain data, which other ranks get as a pickle."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from ..model.images import Image, stand_in


class ModelKey(NamedTuple):
    """Folders or repository ids."""

    model: str
    adapter: str | None = None
    draft: str | None = None


@dataclass(frozen=True)
class Penalties:
    """Each looks at so many of the latest tokens, or at all of them for 0."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 0.0
    repetition_context_size: int = 20
    presence_penalty: float = 0.0
    presence_context_size: int = 20
    frequency_penalty: float = 0.0
    frequency_context_size: int = 20


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    xtc_spared: Sequence[int] = ()
    """The tokens that XTC never removes."""


class Matcher(Protocol):
    """Where one reply stands in a constraint."""

    def mask(self) -> np.ndarray:
        """The tokens that may come next: token `t` is bit `t % 32` of int32 number `t // 32`."""

    def advance(self, token: int) -> bool:
        """False, with nothing changed, if the token may not come next."""

    def rollback(self, n_tokens: int) -> None: ...


class Constraint(Protocol):
    def matcher(self, vocabulary: int) -> Matcher:
        """For the start of a reply. The masks cover `vocabulary` tokens."""


@dataclass(frozen=True, eq=False)
class Request:
    model: ModelKey
    tokens: Sequence[int]
    name: str = "A request"
    """For the log."""
    namespace: Hashable = None
    """Prompts are shared only within one."""
    max_tokens: int | None = None
    """The end of the context limits a reply too."""
    stop: Sequence[Sequence[int]] = ()
    """Runs of tokens, mostly of one, after which a reply ends."""
    sampling: Sampling = Sampling()
    penalties: Penalties = field(default_factory=Penalties)
    seed: int | None = None
    n: int = 1
    """How many replies, or choices, go on from the one prefill."""
    logprobs: int | None = None
    """Report each token's log probability, and those of so many of the likeliest."""
    constraint: Constraint | None = None
    images: Sequence[Image] = ()
    n_draft: int = 3
    """The most that a draft model guesses at a time. With 0, nothing is drafted in any way."""
    system_end: int = 0
    """Where a start ends that many prompts will have."""
    marks: Sequence[int] = ()
    """Other offsets that later prompts may go on from. A pool finds those by itself."""

    @cached_property
    def ids(self) -> np.ndarray:
        return np.array(self.tokens, np.int64)

    @cached_property
    def key(self) -> np.ndarray:
        """To compare prompts by. Two images of one size have the same tokens."""
        key = self.ids.copy() if self.images else self.ids
        for image in self.images:
            key[image.start : image.stop] = stand_in(image.digest)
        return key


def n_common(a: np.ndarray, b: np.ndarray) -> int:
    """The length of the start that two keys share."""
    n = min(len(a), len(b))
    different = np.flatnonzero(a[:n] != b[:n])
    return int(different[0]) if different.size else n
