"""`bench --tune`: time each candidate tuning against the default, and keep a clear winner."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict

from ... import targets
from ...errors import KVCacheError
from ...targets import memo, timing, tuning
from ...targets.tuning import Tuning
from .work import Model, Work

_CLEAR_GAIN = 1.03
_ROUNDS = 7


def describe(candidate: Tuning, default: Tuning) -> str:
    changed = asdict(candidate).items() - asdict(default).items()
    return ", ".join(f"{name}={value}" for name, value in sorted(changed)) or "default"


def _works(context: int) -> list[Work]:
    return [Work(context // 64), Work(context // 8), Work(context), Work(context, 8)]


def _gain(
    name: str, candidate: Tuning, model: Model, works: Sequence[Work], seconds: float
) -> float:
    """The candidate's speed over the default's. Raises if it fails the self-test."""
    ratios = []
    for work in works:
        layers, sides = work.layers(model), []
        for each in (tuning.candidates(name)[0], candidate):
            with targets.trying(name, each):
                sides.append(work.side(layers, name))
        arrays = timing.inputs(layers, work.n_new)
        times = timing.take_turns(sides, arrays, work.n_steps, _ROUNDS, seconds / len(works))
        ratios.append(timing.median_ratio(*times))
    return statistics.geometric_mean(ratios)


def tune(
    name: str, model: Model, context: int, seconds: float, progress: Callable[[str], None]
) -> list[str]:
    """Adopt the best tuning, and return the lines that report it."""
    default, *others = tuning.candidates(name)
    works = _works(context)
    share = seconds / (len(others) + 1)
    gains, lines = {}, ["| Tuning | Speed against the default |", "|---|---:|"]
    for i, candidate in enumerate(others, 1):
        title = describe(candidate, default)
        progress(f"tuning {i} of {len(others)}: {title}")
        try:
            gains[candidate] = _gain(name, candidate, model, works, share)
            lines.append(f"| {title} | {gains[candidate]:.2f}x |")
        except (KVCacheError, RuntimeError, ValueError) as error:
            progress(str(error))
            lines.append(f"| {title} | failed |")

    best = max(gains, key=gains.__getitem__, default=default)
    if best != default and gains[best] >= _CLEAR_GAIN:
        # The best of several may only have been lucky, so it must win once more.
        progress(f"timing {describe(best, default)} again")
        gains[best] = _gain(name, best, model, works, share)
    if gains.get(best, 0) < _CLEAR_GAIN:
        best, verdict = default, "No tuning clearly beat the default, which stays."
    else:
        verdict = f"The best is {describe(best, default)}: {gains[best]:.2f}x when timed again."
    if not targets.adopt(name, best):
        verdict += f" That could not be saved. Set ${memo.FOLDER_VARIABLE} to a writable folder."
    return [*lines, "", verdict]
