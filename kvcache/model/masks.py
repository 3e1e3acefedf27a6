"""Dense keys and masks, for attention that the model computes by itself.

Rows are padded on the left so that the new tokens line up, as in mlx-lm's batch caches:

    row 0   . . h h h | n n n        h  history
    row 1   h h h h h | n n .        n  new token
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx

from ..spec.retention import Retention


def _starts(retention: Retention, offsets: Sequence[int]) -> list[int]:
    return [n - retention.oldest_seen(n) + retention.keep for n in offsets]


def dense(
    blocks: Sequence[tuple[slice, mx.array, mx.array]],
    retention: Retention,
    offsets: Sequence[int],
    keys: mx.array,
    values: mx.array,
) -> tuple[mx.array, mx.array]:
    """One pair of arrays from what Step.extend() returned for these tokens at `offsets`."""
    starts, n_tokens = _starts(retention, offsets), keys.shape[2]
    longest = max(starts)
    if len(blocks) == 1 and blocks[0][1].shape[2] == longest + n_tokens:
        return blocks[0][1].astype(keys.dtype), blocks[0][2].astype(values.dtype)

    def padded(rows: slice, x: mx.array) -> mx.array:
        left = longest - starts[rows.start]
        return mx.pad(x, [(0, 0), (0, 0), (left, longest + n_tokens - left - x.shape[2]), (0, 0)])

    return (
        mx.concatenate([padded(rows, x) for rows, x, _ in blocks]).astype(keys.dtype),
        mx.concatenate([padded(rows, x) for rows, _, x in blocks]).astype(values.dtype),
    )


@dataclass
class CausalMask:
    """The mask that a model asked for. Fused attention needs only to know that it is this one."""

    retention: Retention
    offsets: Sequence[int]
    n_tokens: int
    window: int | None
    as_array: bool
    rank: int
    """The number of axes in the mask of a ragged batch."""

    def implied_by(self, window: int | None) -> bool:
        """Whether a layer that keeps so much hides by itself all that the mask would."""
        return self.window is None or (window or self.window + 1) <= self.window

    @cached_property
    def value(self) -> mx.array | str | None:
        """The mask for dense() keys, in the forms that mlx-lm's caches give."""
        n_keys = max(_starts(self.retention, self.offsets)) + self.n_tokens
        if self._only_causal and self.n_tokens > 1 and not self.as_array:
            return "causal"
        return self.between(0, n_keys)

    def for_last(self, n_queries: int) -> mx.array | str | None:
        """Layers that store nothing may run on only the tokens whose logits are wanted."""
        narrower = n_queries < self.n_tokens and isinstance(self.value, mx.array)
        return self.value[..., -n_queries:, :] if narrower else self.value  # type: ignore[index]

    def opened(self, spans: Sequence[tuple[int, int]]) -> mx.array:
        """With each of these ranges of the new tokens seeing all of itself."""
        n_held = max(_starts(self.retention, self.offsets))
        seen, at = mx.arange(-n_held, self.n_tokens), mx.arange(self.n_tokens)[:, None]
        mask = self.between(0, n_held + self.n_tokens)
        for start, stop in spans:
            mask = mask | ((start <= at) & (at < stop) & (start <= seen) & (seen < stop))  # type: ignore[operator]
        return mask  # type: ignore[return-value]

    @cached_property
    def _only_causal(self) -> bool:
        starts = _starts(self.retention, self.offsets)
        windows = [w for w in (self.retention.window, self.window) if w is not None]
        return min(starts) == max(starts) and all(starts[0] + self.n_tokens <= w for w in windows)

    def between(self, start: int, stop: int) -> mx.array | None:
        """The mask for these of the dense() keys, or None if it would hide none of them."""
        starts, keep = _starts(self.retention, self.offsets), self.retention.keep
        longest = max(starts)
        if self._only_causal and stop <= longest + 1:
            return None
        seen = mx.arange(start, stop)
        distance = mx.arange(longest, longest + self.n_tokens)[:, None] - seen
        ragged = min(starts) < longest
        padding = longest - mx.array(starts).reshape(-1, *[1] * (self.rank - 1)) if ragged else 0
        position = seen - padding
        mask = (distance >= 0) & (position >= 0)
        mask &= (position < keep) | (distance < self.retention.span)
        if self.window is None or self.implied_by(self.retention.window):
            return mask
        return mask & (distance < self.window)


def is_causal(mask: Any, window: int | None, n_tokens: int) -> bool:
    """Whether `mask` asks for just what Step.attend() does on a layer with this window."""
    if isinstance(mask, CausalMask):
        return mask.implied_by(window)
    if n_tokens == 1:
        return mask is None or isinstance(mask, str)
    return isinstance(mask, str) and window is None
