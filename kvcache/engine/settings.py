"""What holds for all of an engine's models and requests."""

from dataclasses import dataclass, field
from typing import Any

from ..lm.batch_caches import LateBits


@dataclass(frozen=True)
class Settings:
    options: dict[str, Any] = field(default_factory=dict)
    """For attach()."""
    no_pool: str = ""
    """Why the models are to have no pool, if they are not."""
    late_bits: LateBits | None = None
    """Only without a pool."""
    decode_concurrency: int = 32
    """The most sequences that run at a time, prefilling ones included."""
    prompt_concurrency: int = 8
    prefill_step_size: int = 2048
    prompt_cache_size: int = 10
    """The most prompts that are stored outside a pool. With 0, a pool stores none either."""
    prompt_cache_bytes: int | None = None
    """Only running requests may take more. Without it or `max_bytes`, a quarter of RAM."""
    drafts: bool = True
    compute_ahead: bool = True
    pipeline: bool = False
    """Whether ranks take some layers each, and not a slice of every layer."""
    trust_remote_code: bool = False
