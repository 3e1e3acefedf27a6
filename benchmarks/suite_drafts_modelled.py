"""Recorded sessions through the engine's drafter, with each pass charged by a curve of costs.

No model runs, so the speeds are modelled: they leave out attention, replay and the host. Give
the recordings in $KVCACHE_RECORDINGS.
"""

import random
import statistics
import time
from collections.abc import Iterable, Iterator

import numpy as np
import recorded
from harness import K, Result, sized
from recorded import Turn

from kvcache.engine.costs import WIDTHS, Costs, Pace
from kvcache.engine.drafts import ContextDrafter, Draft

CONTEXT = 128 * K
# 4-bit matmuls on an M4 Pro, as reported in MLX's tracker (3852).
M4_PRO = Costs((1, 2, 3, 4, 5, 8, 10, 32), (1, 1, 1.13, 1.43, 1.75, 2.84, 4.5, 4.5))
STEEP = Costs((1, 32), (1, 1 + 31 * 0.45))  # a mixture of experts
LINEAR = Costs((1, 32), (1, 32))
CURVES = {
    "the M4 Pro's curve": (M4_PRO, 1.9),
    "the steep curve": (STEEP, 1.25),
    "a whole pass for each token": (LINEAR, 0.98),
}


class Reply:
    """Decoding as a running batch does it, where the model says what was recorded."""

    def __init__(self, turn: Turn, costs: Costs) -> None:
        self.said, self.known = turn.history + turn.reply, turn.history + turn.reply[:1]
        self.costs, self.pace, self.drafter = costs, Pace(costs), ContextDrafter()
        self.ahead = False

    def draft(self, most: int) -> list[Draft]:
        return [self.drafter.draft(self.known, most)]

    def settle(self) -> None:
        self.known += self.said[len(self.known) : len(self.known) + self.ahead]
        self.ahead = False

    def passes(self) -> Iterator[float]:
        while len(self.known) + self.ahead < len(self.said):
            wait = self.settle if self.ahead else None
            width, drafts = self.pace.plan(self.draft, WIDTHS[-1], wait)
            self.settle()
            self.ahead = width == 1
            for guess in [*drafts[0].tokens[: width - 1], None] if width > 1 else ():
                self.known.append(self.said[len(self.known)])
                if self.known[-1] != guess or len(self.known) == len(self.said):
                    break
            yield self.costs.of(width)


def modelled(name: str, turns: Iterable[Turn], costs: Costs, target: float) -> Result:
    n_tokens, passes = 0, []
    for turn in turns:
        n_tokens += len(turn.reply) - 1
        passes += Reply(turn, costs).passes()
    details = {"tokens": n_tokens, "tokens per pass": round(n_tokens / len(passes), 2)}
    meaning = "faster than plain steps (modelled)"
    return Result(name, sum(passes), n_tokens, "steps", target, meaning, details)


def drafting_time(history: list[int], reply: list[int]) -> Iterator[Result]:
    """The engine has a request's tokens as an array, with drafts or without."""
    ids, tokens, seconds = np.array(history), list(history), []
    start = time.process_time()
    drafter = ContextDrafter(ids)
    for token in reply:
        drafter.draft(tokens, WIDTHS[-1] - 1)
        seconds.append(time.process_time() - start)
        tokens.append(token)
        start = time.process_time()
    meaning = "less than a step at 100 tokens a second"
    for name, own in ("A turn's first draft", seconds[:1]), ("A later draft", seconds[1:]):
        yield Result(f"{name} on 128K", 1e3 * statistics.mean(own), 10, "ms", None, meaning)


def run() -> Iterator[Result]:
    chance = random.Random(0)
    words = chance.choices(range(32 * K), k=sized(40 * K, K))
    noise = [Turn(words[:n], words[n : n + 500]) for n in range(500, len(words) - 500, 2 * K)]
    for name, (costs, _) in [*CURVES.items()][:2]:
        yield modelled(f"Drafts on random tokens, {name}", noise, costs, 0.98)
    if not recorded.paths():
        return
    turns = [turn for path in recorded.paths() for turn in recorded.turns(path, CONTEXT)]
    for name, (costs, target) in CURVES.items():
        yield modelled(f"Drafts on recorded sessions, {name}", turns, costs, target)
    yield from drafting_time(*max(turns, key=lambda turn: (len(turn.history), len(turn.reply))))
