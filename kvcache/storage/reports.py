"""What a pool tells its user."""

from typing import NamedTuple, TypedDict

from .hits import Reason


class PoolStats(TypedDict):
    live_bytes: int
    cached_bytes: int
    free_bytes: int
    checkpoints: int
    checkpoint_bytes: int
    state_bytes: int
    hits: int
    misses: int
    reused_tokens: int
    evictions: int
    disk_bytes: int
    disk_written_bytes: int
    disk_reused_tokens: int


class Lookup(NamedTuple):
    n_reused: int
    n_matched: int
    """The tokens in common with a stored sequence, whether or not they can all be reused."""
    reason: Reason
    """Why no more is reused."""
    fits: bool
    """Whether there is room now for the rest of the tokens, and for `reserve` more."""
    fits_alone: bool
    """Whether there would be, with no other live cache."""
    n_from_disk: int = 0
    """Those of `n_reused` that memory alone would not give."""
