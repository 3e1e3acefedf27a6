"""A cache and its reference, compared on attention."""

import numpy as np
from reference import ReferenceCache
from support import BF16, F16, F32, MLX_TYPES, noise, to_mlx, to_numpy

TOLERANCE = {BF16: 0.02, F16: 0.003, F32: 2e-5}


def error(got, wanted):
    return np.linalg.norm(to_numpy(got).astype(np.float64) - wanted) / np.linalg.norm(wanted)


class Pair:
    """A cache and its reference, fed the same random tokens."""

    def __init__(
        self, make, dims=(16, 16), heads=(4, 2), dtype=BF16, n_rows=1, latent=False, **options
    ):
        self.rng, self.dtype, self.n_rows = np.random.default_rng(0), dtype, n_rows
        self.dims, self.heads, self.latent = dims, heads, latent
        shape = {"n_kv_heads": heads[1], "head_dim": dims[0], "value_dim": dims[1]}
        self.cache = make(**shape, dtype=MLX_TYPES[dtype], batch_size=n_rows, **options)
        bits = options.get("key_bits"), options.get("value_bits")
        self.reference = ReferenceCache(
            [options.get("window")], options.get("keep", 0), n_rows, *bits
        )

    def tokens(self, n):
        query_dim = sum(self.dims) if self.latent else self.dims[0]
        sizes = zip((*self.heads, self.heads[1]), (query_dim, *self.dims), strict=True)
        return [noise(self.rng, (self.n_rows, heads, n, dim), self.dtype) for heads, dim in sizes]

    def append(self, n, lengths=None):
        _, keys, values = self.tokens(n)
        self.cache.append(0, to_mlx(keys), to_mlx(values), lengths)
        self.reference.append(0, keys, values, lengths)

    def attend(self, n, lengths=None, tokens=None, append=True, sinks=None, **options):
        queries, keys, values = tokens or self.tokens(n)
        new = [to_mlx(keys), to_mlx(values)] if append else []
        options["latent"] = self.latent
        their_sinks = None if sinks is None else to_mlx(sinks)
        got = self.cache.attend(
            0, to_mlx(queries), *new, lengths=lengths, sinks=their_sinks, **options
        )
        if append:
            self.reference.append(0, keys, values, lengths)
        return got, self.reference.attend(0, queries, lengths, sinks=sinks, **options)

    def check(self, n, *args, **options):
        got, wanted = self.attend(n, *args, **options)
        assert got.shape == wanted.shape
        assert error(got, wanted) < TOLERANCE[self.dtype]
        assert not to_numpy(got).astype(F32)[wanted == 0].any()
