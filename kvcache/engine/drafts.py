"""Drafts from the context: what followed the last time that a sequence ended in this way.

An agent mostly writes what it has seen: paths, code that it edits, tool calls. No index is built.
Each draft scans the sequence's own tokens, at 4 bytes each where attention reads thousands. So a
turn on a long history starts at once, and nothing is shared between requests.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_LONGEST = 24  # A longer match says no more.
_MOST_MATCHES = 48
_MOST_VOTERS = 12
_LEAST_CHANCE = 0.04
_BEFORE = np.arange(1, _LONGEST + 1)
_WEIGHTS = [0.0, *(float(n * n) for n in range(1, _LONGEST + 1))]
_AGING = 0.85  # Each older match of the same length counts so much of the last.

_LENGTH_CLASS = [0, 0, 1, 2, 3, 3, *[4] * 3, *[5] * 5, *[6] * 10, 7]
_PRIOR = (
    # alone, unanimous, by a clear majority, contested
    (0.20, 0.60, 0.40, 0.13),  # a match of 1 token
    (0.40, 0.75, 0.52, 0.22),  # 2
    (0.50, 0.85, 0.58, 0.24),  # 3
    (0.68, 0.90, 0.65, 0.28),  # 4 or 5
    (0.78, 0.93, 0.69, 0.32),  # 6 to 8
    (0.84, 0.96, 0.70, 0.33),  # 9 to 13
    (0.90, 0.97, 0.72, 0.37),  # 14 to 23
    (0.97, 0.98, 0.83, 0.42),  # 24 or more
)
"""How often such a guess is right in coding agents' replies."""
_PRIOR_WEIGHT = 6.0  # guesses


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]
    """For each token, that it and all before it will be accepted."""


NOTHING = Draft([], [])


class Rate:
    """How often a kind of guess has been right of late, starting from a prior."""

    def __init__(self, prior: float) -> None:
        self.value, self._weight = prior, _PRIOR_WEIGHT

    def note(self, right: bool) -> None:
        self._weight = min(self._weight + 1, 8 * _PRIOR_WEIGHT)
        self.value += (right - self.value) / self._weight


class ContextDrafter:
    """For one sequence. It learns from every token, whether or not its drafts are verified.

    >>> ContextDrafter().draft([1, 2, 3, 4, 5, 9, 1, 2, 3], most=2).tokens
    [4, 5]
    """

    def __init__(self, prompt: ArrayLike = ()) -> None:
        """`prompt` is how the tokens start. An array is far quicker to copy than their list."""
        self._ids = np.array(prompt, np.int32)
        self._n = len(self._ids)
        self._rates = [[*map(Rate, row)] for row in _PRIOR]
        self._guessed: list[tuple[int, Rate]] = []

    def draft(self, tokens: list[int], most: int) -> Draft:
        """`tokens` only grow from call to call."""
        self._take(tokens[self._n :])
        voters, draft, chance = self._matches(), Draft([], []), 1.0
        while voters and len(draft.tokens) < most:
            token, voters, rate = self._vote(voters, tokens, len(draft.tokens))
            self._guessed.append((token, rate))
            if (chance := chance * rate.value) < _LEAST_CHANCE:
                break
            draft.tokens.append(token)
            draft.chances.append(chance)
        return draft

    def _take(self, new: list[int]) -> None:
        for (guess, rate), token in zip(self._guessed, new, strict=False):
            rate.note(guess == token)
            if guess != token:
                break
        start, stop = self._n, self._n + len(new)
        if stop > len(self._ids):
            self._ids = np.resize(self._ids, stop + max(stop // 8, 1024))
        self._ids[start:stop], self._n, self._guessed = new, stop, []

    def _matches(self) -> list[tuple[int, int, float]]:
        """The best earlier places that end as the sequence does: where, how long, and a weight."""
        ids, n = self._ids, self._n
        ends = np.flatnonzero(ids[: n - 1] == ids[n - 1]) + 1
        for back in range(2, min(_LONGEST, n)):
            if len(ends) <= _MOST_MATCHES:
                break
            if not len(longer := ends[(ids.take(ends - back, mode="clip") == ids[n - back])]):
                break
            ends = longer
        if not len(ends := ends[: -_MOST_MATCHES - 1 : -1]):
            return []
        places = ends[:, None] - _BEFORE
        same = (ids.take(places, mode="clip") == ids.take(n - _BEFORE, mode="clip")) & (places >= 0)
        lengths = np.logical_and.accumulate(same, axis=1).sum(axis=1)
        best = np.argsort(-lengths, kind="stable")[:_MOST_VOTERS]
        pairs = zip(ends[best].tolist(), lengths[best].tolist(), strict=True)
        return [(end, size, _WEIGHTS[size] * _AGING**i) for i, (end, size) in enumerate(pairs)]

    def _vote(
        self, voters: list[tuple[int, int, float]], tokens: list[int], step: int
    ) -> tuple[int, list[tuple[int, int, float]], Rate]:
        """The next token, the matches that go on after it, and how often such a guess is right."""
        votes: dict[int, float] = {}
        for end, _, weight in voters:
            votes[tokens[end + step]] = votes.get(tokens[end + step], 0.0) + weight
        token = max(votes, key=votes.__getitem__)
        if len(votes) == 1:
            kind = int(len(voters) > 1)
        else:
            kind = 2 if 3 * votes[token] > 2 * sum(votes.values()) else 3
            voters = [voter for voter in voters if tokens[voter[0] + step] == token]
        rate = self._rates[_LENGTH_CLASS[min(voters[0][1] + step, _LONGEST)]][kind]
        return token, [voter for voter in voters if voter[0] + step + 1 < len(tokens)], rate
