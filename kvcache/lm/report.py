"""What attach() tells its caller."""

from collections import Counter
from dataclasses import dataclass

from ..pool import Pool


@dataclass(frozen=True)
class Report:
    path: str
    """How attention runs: "fused" through KVCache.attend(), "ops" as the model's own code on keys
    that kvcache stores, or "own" on the model's own cache."""
    reason: str
    """Why the path is not "fused", or what else is worth knowing."""
    n_layers: int
    """The layers that kvcache stores."""
    kept: tuple[str, ...]
    """The classes of the caches that the model keeps."""
    target: str | None
    pool: Pool | None = None

    def __str__(self) -> str:
        parts = []
        if self.n_layers:
            how = "through attend()" if self.path == "fused" else "on the model's own attention"
            if self.path == "fused" and self.target != "ops":
                how = "fused"
            parts.append(f"{self.n_layers} layers {how}, target {self.target}")
        parts += [f"{n} keep their {name}" for name, n in Counter(self.kept).items()]
        return f"kvcache: {'; '.join(parts) or 'not used'}" + (
            f" ({self.reason})" * bool(self.reason)
        )

    __repr__ = __str__
