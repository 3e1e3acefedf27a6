"""Up to which length a model's rows depend on their tokens alone.

Dynamic RoPE scaling picks its base by how long the sequence is when a call is made. Past the
trained length, the same tokens at the same position then get other keys in another request.
"""

from contextlib import suppress
from typing import Any

import mlx.core as mx

from ..spec.retention import MAX_TOKENS

_MOST_HEADS = 128


def _varies(rope: Any, position: int, n_heads: int, head_dim: int) -> bool:
    """Whether a position is turned otherwise at the end of a call than at the next one's start."""
    x = mx.ones((1, n_heads, 2, getattr(rope, "dims", head_dim)))
    last, first = rope(x, offset=position - 1)[:, :, 1], rope(x, offset=position)[:, :, 0]
    return not mx.allclose(last, first, rtol=0, atol=1e-6)


def reuse_limit(model: Any, head_dim: int) -> int | None:
    """None if there is no such length. It is one of a RoPE module's own numbers."""
    ropes = {
        (type(part), value): part
        for part in model.modules()
        if any(word in type(part).__name__.lower() for word in ("rope", "rotary"))
        for value in vars(part).values()
        if type(value) is int and 2 < value < MAX_TOKENS
    }
    limits = []
    for (_, length), rope in ropes.items():
        with suppress(Exception):  # It takes other arguments than RoPE usually does.
            before, at, past = (_varies(rope, length + n, 1, head_dim) for n in (-2, -1, 1))
            if (at or past) and not before:
                # InternLM adds its number of heads to the offset, in place of the call's length.
                early = _varies(rope, length - 2, _MOST_HEADS, head_dim)
                limits.append(max(length - _MOST_HEADS * early, 0))
    return min(limits, default=None)
