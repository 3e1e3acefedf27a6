"""A cache and attention in plain numpy and ml_dtypes, which keep everything and share no code
with the package."""

import ml_dtypes
import numpy as np


def hadamard(x):
    """Sylvester's transform, one stage at a time, in blocks of the largest power of two."""
    x, n, reach = x.copy(), x.shape[-1], 1
    while n % (2 * reach) == 0:
        low = np.flatnonzero(np.arange(n) & reach == 0)
        x[..., low], x[..., low + reach] = (
            x[..., low] + x[..., low + reach],
            x[..., low] - x[..., low + reach],
        )
        reach *= 2
    return x, reach


def quantized(rows, bits, group):
    """What a quantized side gives back for `rows`, before the final rounding to their dtype."""
    if bits is None:
        return rows
    f = np.float32
    with np.errstate(all="ignore"):
        block = hadamard(np.zeros(rows.shape[-1]))[1]
        x = hadamard(rows.astype(f) / f(block))[0]
        largest = np.abs(x).max(-1, keepdims=True, initial=0)
        unit = largest / f(127 if bits == 8 else 1900)
        scale = unit.astype(ml_dtypes.bfloat16)
        scale = np.where(scale < unit, np.nextafter(scale, np.full_like(scale, np.inf)), scale)
        scale = np.where(largest < 2.0**-100, 0, scale.astype(f))
        x = np.where(scale > 0, x / scale, f(0))
        if bits == 8:
            levels = np.rint(x + f(128)) - f(128)
        else:
            x = x.reshape(*x.shape[:-1], x.shape[-1] // group, group)
            low = f(16) * np.rint(x.min(-1, keepdims=True) / f(16))
            step = np.maximum(np.rint((x.max(-1, keepdims=True) - low) / f(15)), f(1))
            code = np.clip(np.rint((x - low) / step), 0, 15).astype(np.float64)
            whole = np.rint(x).astype(np.float64)
            centred = code - code.mean(-1, keepdims=True)
            slope, spread = ((group * centred * a).sum(-1, keepdims=True) for a in (whole, code))
            step = np.clip(np.rint(slope.astype(f) / np.maximum(spread, 1).astype(f)), 1, 255)
            low = np.rint((whole - step * code).mean(-1, keepdims=True) / 16)
            low = f(16) * np.clip(low, -128, 127).astype(f)
            levels = (low + np.clip(np.rint((x - low) / step), 0, 15) * step).reshape(rows.shape)
        limit = f(ml_dtypes.finfo(rows.dtype).max)
        decoded = np.clip(hadamard((levels * scale).astype(f))[0], -limit, limit)
        return np.where(np.isfinite(largest), decoded, f(np.nan))


def visible(position, window, keep):
    if window is None:
        return list(range(position + 1))
    recent = range(max(keep, position + 1 - (window - keep)), position + 1)
    return [*range(min(keep, position + 1)), *recent]


def attention(queries, keys, values, window=None, keep=0, scale=None, softcap=None, sinks=None):
    """In float64, for one row: [heads, tokens, dim] queries at the newest positions."""
    queries, keys, values = (x.astype(np.float64) for x in (queries, keys, values))
    keys, values = (np.repeat(x, len(queries) // len(x), axis=0) for x in (keys, values))
    out = np.zeros((*queries.shape[:2], values.shape[2]))
    for i in range(queries.shape[1]):
        seen = visible(keys.shape[1] - queries.shape[1] + i, window, keep)
        scores = np.einsum("hd,htd->ht", queries[:, i], keys[:, seen])
        scores *= keys.shape[2] ** -0.5 if scale is None else scale
        if softcap:
            scores = softcap * np.tanh(scores / softcap)
        extra = np.full(len(queries), -np.inf) if sinks is None else sinks.astype(np.float64)
        top = np.maximum(scores.max(1), extra)
        weights = np.exp(scores - top[:, None])
        total = weights.sum(1) + np.exp(extra - top)
        out[:, i] = np.einsum("ht,htd->hd", weights, values[:, seen]) / total[:, None]
    return out


class ReferenceCache:
    """rows[row][layer] is a pair of [heads, tokens, dim] arrays, or None."""

    def __init__(self, windows, keep=0, n_rows=1, key_bits=None, value_bits=None):
        self.windows, self.keep, self.bits = windows, keep, (key_bits, value_bits)
        self.rows = [[None] * len(windows) for _ in range(n_rows)]

    def append(self, layer, keys, values, lengths=None):
        value_group = 32 if values.shape[-1] % 32 == 0 else 16
        self.dtype = keys.dtype
        new = quantized(keys, self.bits[0], 16), quantized(values, self.bits[1], value_group)
        for i, row in enumerate(self.rows):
            pair = [x[i, :, : None if lengths is None else lengths[i]] for x in new]
            if row[layer] is not None:
                pair = [np.concatenate(both, axis=1) for both in zip(row[layer], pair, strict=True)]
            row[layer] = pair

    @property
    def offsets(self):
        return [min(0 if pair is None else pair[0].shape[1] for pair in row) for row in self.rows]

    def cut_to(self, offsets):
        for row, n in zip(self.rows, offsets, strict=True):
            row[:] = [pair and [x[:, :n] for x in pair] for pair in row]

    def read(self, layer, row):
        pair = self.rows[row][layer]
        seen = visible(pair[0].shape[1] - 1, self.windows[layer], self.keep)
        return [x[None, :, seen].astype(self.dtype) for x in pair]

    def attend(self, layer, queries, lengths=None, latent=False, **options):
        value_dim = self.rows[0][layer][0 if latent else 1].shape[2]
        out = np.zeros((*queries.shape[:3], value_dim))
        for i, row in enumerate(self.rows):
            n = queries.shape[2] if lengths is None else lengths[i]
            window = self.windows[layer]
            pair = (np.concatenate(row[layer], axis=2), row[layer][0]) if latent else row[layer]
            out[i, :, :n] = attention(queries[i, :, :n], *pair, window, self.keep, **options)
        return out

    def fork(self, rows):
        other = ReferenceCache(self.windows, self.keep, 0, *self.bits)
        other.rows, other.dtype = [list(self.rows[i]) for i in rows], getattr(self, "dtype", None)
        return other
