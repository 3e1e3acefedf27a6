"""mlx-lm's ways to bend logits, so that a setting means here what it means there.

What is random is left to the caller, since mlx-lm takes no key for it.
"""

from mlx_lm.sample_utils import (
    apply_min_p,
    apply_top_k,
    apply_top_p,
    make_logits_processors,
)

__all__ = ["apply_min_p", "apply_top_k", "apply_top_p", "make_logits_processors"]
