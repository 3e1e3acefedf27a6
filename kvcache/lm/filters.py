"""mlx-lm's ways to bend logits, so that a setting means here what it means there.

The draw itself is left to the caller, since mlx-lm's takes no random key.
"""

from mlx_lm.sample_utils import (
    apply_min_p,
    apply_top_k,
    apply_top_p,
    apply_xtc,
    make_logits_processors,
)

__all__ = ["apply_min_p", "apply_top_k", "apply_top_p", "apply_xtc", "make_logits_processors"]
