"""The sizes that differ between GPUs, and how attention's work is cut up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tuning:
    simdgroups: int
    """Simdgroups in a threadgroup of the attention kernel."""
    threadgroups: int
    """How many of those threadgroups fill the GPU."""
    least_split: int
    """The fewest tokens worth a threadgroup."""
    whole_row: int
    """Rows up to this length are not split, which saves the launch that merges."""
    most_queries: int = 0
    """Calls past a ring's least slack are fused up to this length, where that is safe."""
    most_scores: int = 0
    """A bound on those calls' queries x heads x history, which the kernel's time follows."""


# Measured on Hopper: see docs/benchmarks.md.
CUDA = Tuning(
    simdgroups=4,
    threadgroups=384,
    least_split=128,
    whole_row=1024,
    most_queries=64,
    most_scores=2**24,
)

# Unmeasured. MLX's vector attention also goes to two passes at 1,024 tokens on the larger chips,
# with 32 to 1,024 threadgroups per KV head. 128 threads fit any kernel on any Apple GPU.
METAL = Tuning(simdgroups=4, threadgroups=512, least_split=128, whole_row=1024)


def candidates(name: str) -> list[Tuning]:
    """The tunings worth timing on a target, its default first. All fit Apple's limits."""
    default = CUDA if name == "cuda" else METAL
    filling = (default.threadgroups * n // 4 for n in (1, 2, 8))
    return [
        default,
        *(replace(default, threadgroups=n) for n in filling),
        replace(default, least_split=2 * default.least_split),
    ]


def split_history(tuning: Tuning, lengths: Sequence[int], per_split: int) -> tuple[int, list[int]]:
    """The tokens in a split, and each row's number of splits.

    `per_split` threadgroups work on each split. Rows are cut by their own lengths, so a short row
    beside a long one costs only its own tokens.
    """
    wanted = max(1, tuning.threadgroups // per_split)
    size = max(tuning.least_split, -(-sum(lengths) // wanted))
    if max(lengths) <= tuning.whole_row:
        size = max(size, tuning.whole_row)
    while True:
        size = -(-size // 16) * 16
        splits = [max(1, -(-length // size)) for length in lengths]
        # Every row rounds up, and a few threadgroups too many would run after all the others.
        if sum(splits) <= wanted or 2 * len(lengths) > wanted:
            return size, splits
        size += size // 16
