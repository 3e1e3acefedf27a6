"""What a wide pass costs, and so how many drafted tokens are worth verifying."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .drafts import Draft

WIDTHS = 2, 3, 4, 5, 8, 16, 32
"""Tokens in each row of a pass. They are few, since each has traces of its own."""
MOST_TOKENS = 128
"""In all rows of a pass that verifies drafts."""
_LEAST_GAIN = 0.03  # of a pass. Less is within the error of the costs.


@dataclass(frozen=True)
class Costs:
    """In plain steps of one row, each built while the last one runs.

    >>> costs = Costs(tokens=(1, 2, 4), passes=(1, 1, 3))
    >>> costs.best([Draft([7, 8, 9], [0.9, 0.8, 0.3])], most=32)
    (2, 0.9)
    """

    tokens: Sequence[int]
    passes: Sequence[float]
    """A pass with so many tokens in all its rows, which the host waits for."""
    replay: float = 0.0
    """Taking back some of one row's tokens, which recurrent layers do by running again."""
    together: bool = False
    """Whether one replay serves all rows. It then grows with its tokens as a pass does."""

    @property
    def waiting(self) -> float:
        """What a step costs more if it is built only once the last one's token is known."""
        return max(self.passes[0] - 1, 0)

    def of(self, n_tokens: int) -> float:
        if n_tokens >= self.tokens[-1]:
            return self.passes[-1] * n_tokens / self.tokens[-1]
        above = max(bisect_left(self.tokens, n_tokens), 1)
        (a, b), (low, high) = self.tokens[above - 1 : above + 1], self.passes[above - 1 : above + 1]
        return low + (high - low) * (n_tokens - a) / (b - a)

    def best(self, drafts: Sequence[Draft], most: int) -> tuple[int, float]:
        """The width that gains most over plain steps, and that gain, in such steps of the batch."""
        n_rows, longest = len(drafts), max(len(draft.tokens) for draft in drafts)
        plain, best, narrower = self.of(n_rows) - self.waiting, (1, _LEAST_GAIN), 1
        for width in WIDTHS:
            if narrower > longest or width > most or width * n_rows > MOST_TOKENS:
                break
            accepted = sum([sum(draft.chances[: width - 1]) for draft in drafts])
            whole = sum([d.chances[width - 2] for d in drafts if len(d.chances) >= width - 1])
            wide, replays = self.of(n_rows * width), n_rows - whole
            if self.together and replays > 1:
                replays = max(wide / self.of(4), 1)
            cost = wide + self.replay * replays
            if (gain := accepted / n_rows - (cost - plain - self.waiting) / plain) > best[1]:
                best = width, gain
            narrower = width
        return best if best[0] > 1 else (1, 0.0)


class Pace:
    """One batch's choice between two ways to decode.

    Plain steps are built while the last one runs, when its token is not yet known. A draft needs
    that token. So a batch waits for it only while drafts have lately promised more than that costs,
    and one with nothing to propose runs as if there were no drafts.
    """

    def __init__(self, costs: Costs) -> None:
        self._costs, self._promise = costs, 0.0

    def plan(
        self, draft: Callable[[int], list[Draft]], most: int, wait: Callable[[], None] | None
    ) -> tuple[int, list[Draft]]:
        """The next pass's width, and its drafts. `wait` is given while a token is unknown."""
        if wait is not None:
            if not self._is_promising():
                self._weigh(draft(most - 1), most)
            if not self._is_promising():
                return 1, []
            wait()
        drafts = draft(most - 1)
        return self._weigh(drafts, most), drafts

    def _weigh(self, drafts: list[Draft], most: int) -> int:
        width, gain = self._costs.best(drafts, most)
        self._promise += (min(gain, 2) - self._promise) / 4
        return width

    def _is_promising(self) -> bool:
        return self._promise > max(self._costs.waiting, _LEAST_GAIN / 4)
