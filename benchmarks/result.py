"""One row of a benchmark."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Result:
    """`ratio` is peer / ours, so above 1 is a win, and `target` is the least ratio wanted."""

    name: str
    ours: float
    peer: float
    unit: str
    target: float | None = None
    meaning: str = "faster than mlx-lm"
    details: dict[str, Any] = field(default_factory=dict)
    cuda_only: bool = False
    """The peer takes a slow path of MLX's CUDA backend, so the ratio says nothing about a Mac."""

    @property
    def ratio(self) -> float:
        return self.peer / self.ours if self.ours else float("inf")

    @property
    def verdict(self) -> str:
        return "" if self.target is None else "met" if self.ratio >= self.target else "MISSED"
