"""What attach() tells its caller."""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..pool import Pool


class PoolSource:
    """An attachment's pool, for a report that keeps neither the model nor an outdated pool."""

    def __init__(self, attachment: Any) -> None:
        self._attachment, self._latest = weakref.ref(attachment), attachment.latest_pool

    def current(self) -> Pool | None:
        attachment = self._attachment()
        if attachment is not None and attachment.attached and "max_bytes" in attachment.options:
            attachment.refresh()
        return self._latest[0]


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
    n_recurrent: int = 0
    """The recurrent layers whose state kvcache can trim, and in a pool reuse."""
    state_reason: str = ""
    """Why it cannot, for a model that has such layers."""
    _source: PoolSource | None = field(default=None, compare=False)
    compiled: bool = False
    """Whether decoding passes are traces. If `compile` was asked for in vain, `reason` says why."""

    @classmethod
    def of(cls, attachment: Any) -> "Report":
        setup, profile = attachment.setup, attachment.profile
        path = "fused" if profile.routed else "ops" if profile.taken else "own"
        reasons, target, compiled = [profile.reason], None, False
        if profile.taken:
            sample = attachment.sample()
            target = sample.target
            n_unfused = sum(not sample.layer(i).fused for i in range(len(profile.taken)))
            if profile.routed and n_unfused and target != "ops":
                reasons = [f"{n_unfused} gather first, as the kernel does not take their head size"]
            reasons.append(sample.target_reason)
        if attachment.remark and path != "fused":
            reasons = [attachment.remark, *reasons[1:]]
        if (limit := setup.reuse_limit) is not None:
            reasons.append(f"its RoPE changes past {limit:,} tokens, so no longer prompt is reused")
        if "compile" in attachment.options:
            compiled, why = attachment.captured()
            reasons.append(why and f"not compiled, since {why}")
        n_recurrent = len(setup.recurrence.places) if setup.recurrence else 0
        return cls(
            *(path, "; ".join(filter(None, reasons)), len(profile.taken), setup.kept, target),
            *(n_recurrent, setup.state_reason, PoolSource(attachment), bool(compiled)),
        )

    @property
    def pool(self) -> Pool | None:
        """The model's pool. It gets a new one if its keys change their shape or dtype."""
        return self._source.current() if self._source else None

    def __str__(self) -> str:
        parts = []
        if self.n_layers:
            how = "through attend()" if self.path == "fused" else "on the model's own attention"
            if self.path == "fused" and self.target != "ops":
                how = "fused"
            parts.append(f"{self.n_layers} layers {how}, target {self.target}")
        if self.n_recurrent:
            parts.append(f"{self.n_recurrent} recurrent layers with rollback and checkpoints")
        parts += ["compiled"] * self.compiled
        parts += [f"{n} keep their {name}" for name, n in Counter(self.kept).items()]
        reasons = [self.reason, self.state_reason and f"recurrent state: {self.state_reason}"]
        why = "; ".join(filter(None, reasons))
        return f"kvcache: {'; '.join(parts) or 'not used'}" + f" ({why})" * bool(why)

    __repr__ = __str__
