"""The arguments of a call to a layer, checked once for as long as calls keep looking the same."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..spec.arguments import finite, integer, one_each
from ..spec.layout import LayerSpec
from ..targets.base import Scoring
from ..targets.plan import Launches

MAX_CALL_TOKENS = 2**24


def check_array(name: str, array: Any, shape: Sequence[int | None], layer: int) -> None:
    """`shape` is [batch, heads, tokens, dim], with None for any size."""
    if not isinstance(array, mx.array):
        raise TypeError(f"`{name}` must be an mx.array, not {type(array).__name__}.")
    if not mx.issubdtype(array.dtype, mx.floating):
        raise TypeError(f"`{name}` must hold floats, not {array.dtype}. Cast it with astype().")
    if array.ndim != len(shape) or any(
        wanted not in (None, size) for wanted, size in zip(shape, array.shape, strict=True)
    ):
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        axes = "batch, heads, tokens, head size" if len(shape) == 4 else "query heads"
        raise ValueError(
            f"`{name}` has shape {list(array.shape)}, but layer {layer} takes [{sizes}] ({axes}). "
            "Check the axis order, and that this cache was made for this model."
        )


def cast(array: mx.array, dtype: mx.Dtype) -> mx.array:
    if array.dtype == mx.float64:  # No GPU has it.
        return array.astype(dtype, stream=mx.cpu)
    return array.astype(dtype)


class Call:
    def __init__(
        self,
        spec: LayerSpec,
        n_rows: int,
        layer: int,
        queries: Any,
        keys: Any,
        values: Any,
        lengths: Any,
        scale: Any,
        softcap: Any,
        latent: bool,
    ) -> None:
        self.spec, self.n_rows = spec, n_rows
        key_dim, value_dim = spec.format.key_dim, spec.format.value_dim
        self.query_dim = key_dim + value_dim if latent else key_dim
        self.out_dim = key_dim if latent else value_dim
        self.n_tokens = self._check(layer, queries, keys, values)
        self.counts = self._counts(lengths)
        self.has_keys, self.has_queries = keys is not None, queries is not None
        self.n_heads = queries.shape[1] if self.has_queries else 0
        dtype = spec.format.dtype
        self.casts = any(x is not None and x.dtype != dtype for x in (queries, keys, values))
        self.scoring = _scoring(self.query_dim, scale, softcap, latent)
        self.signature: Any = None
        """Equal for the calls that look like this one."""
        self.launches: dict[str, Launches] = {}
        """Shared by the plans of this call at every position."""

    def _check(self, layer: int, queries: Any, keys: Any, values: Any) -> int:
        n_rows, heads, record_format = self.n_rows, self.spec.heads, self.spec.format
        n_tokens = None
        if keys is not None or values is not None or queries is None:
            check_array("keys", keys, (n_rows, heads, None, record_format.key_dim), layer)
            n_tokens = keys.shape[2]
            check_array("values", values, (n_rows, heads, n_tokens, record_format.value_dim), layer)
        if queries is not None:
            check_array("queries", queries, (n_rows, None, n_tokens, self.query_dim), layer)
            n_tokens = queries.shape[2]
            if queries.shape[1] % heads or not queries.shape[1]:
                raise ValueError(
                    f"`queries` has {queries.shape[1]} heads, which is not a multiple of layer "
                    f"{layer}'s {heads} KV heads."
                )
        return integer("the number of tokens in a call", n_tokens, 0, MAX_CALL_TOKENS)

    def _counts(self, lengths: Any) -> tuple[int, ...]:
        n_rows = self.n_rows
        if lengths is None:
            return (self.n_tokens,) * n_rows
        lengths = one_each("lengths", lengths, n_rows, "row")
        return tuple(integer("lengths", length, 0, self.n_tokens) for length in lengths)


def _scoring(dim: int, scale: Any, softcap: Any, latent: bool) -> Scoring:
    if softcap is not None and (softcap := finite("softcap", softcap)) < 2.0**-149:
        raise ValueError(
            f"`softcap` must be above 0 in float32, or None for no cap, not {softcap}."
        )
    return Scoring(dim**-0.5 if scale is None else finite("scale", scale), softcap, bool(latent))
