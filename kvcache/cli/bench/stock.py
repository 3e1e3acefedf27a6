"""The other side of the table: MLX's own attention at its quickest, on plain arrays.

It does what mlx-lm's caches do, without needing mlx-lm: write the new tokens into a buffer in
place, and attend over a slice of it. Where mlx-lm does more, this does not. A sliding layer is
never reordered or given an array mask, and a latent history is never expanded.
"""

from collections.abc import Sequence

import mlx.core as mx

from ...targets.timing import Layer, after

_GROWTH = 256  # mlx-lm's buffers are multiples of this, and MLX has a path for slices of those.


def _slots(layer: Layer, n_tokens: int, n_new: int) -> int:
    return -(-(layer.spec.retention.n_seen(n_tokens) + n_new) // _GROWTH) * _GROWTH


class StockSide:
    """Holds `n_tokens`, and has room for `n_new` more."""

    def __init__(self, layers: Sequence[Layer], n_tokens: int, n_new: int) -> None:
        self._layers, self._offset, self._buffers = layers, n_tokens, []
        for i, layer in enumerate(layers):
            shape, record_format = (
                (1, layer.spec.heads, _slots(layer, n_tokens, n_new)),
                layer.spec.format,
            )
            self._buffers.append(
                [
                    mx.random.normal((*shape, side.dim), record_format.dtype, key=mx.random.key(i))
                    for side in record_format.sides
                ]
            )
            mx.eval(self._buffers[-1])

    def step(self, arrays: Sequence[Sequence[mx.array]]) -> list[mx.array]:
        out, n_new = None, arrays[0][0].shape[2]
        for layer, buffers, (queries, *new) in zip(
            self._layers, self._buffers, arrays, strict=True
        ):
            first = layer.spec.retention.n_seen(self._offset + 1) - 1
            for buffer, tokens in zip(buffers, new, strict=True):
                buffer[:, :, first : first + n_new] = tokens
            keys, values = (buffer[:, :, : first + n_new] for buffer in buffers)
            out = _attend(layer, after(out, queries), keys, values)
        self._offset += n_new
        assert out is not None
        return [out]

    def trim(self, n_tokens: int) -> None:
        self._offset -= n_tokens


def _attend(layer: Layer, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
    scale, attention = queries.shape[-1] ** -0.5, mx.fast.scaled_dot_product_attention
    if not layer.latent:
        mask = "causal" if queries.shape[2] > 1 else None
        return attention(queries, keys, values, scale=scale, mask=mask)
    # As mlx-lm's latent models decode: the rotary part's scores go in as an additive mask.
    absorbed, rotary = mx.split(queries, [keys.shape[-1]], axis=-1)
    rotary_scores = (rotary * scale) @ values.swapaxes(2, 3)
    return attention(absorbed, keys, keys, scale=scale, mask=rotary_scores)
