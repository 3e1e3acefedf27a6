"""The arguments of a call to a layer, checked once for as long as calls keep looking the same."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..spec.arguments import finite, integer, one_each
from ..spec.layout import Layout
from ..targets.base import Scoring

MAX_CALL_TOKENS = 2**24
NOT_ARRAYS = AttributeError, TypeError, ValueError
"""What comparing the looks of bad arguments can raise. Signature says what is wrong with them."""
_MOST_KNOWN = 4  # signatures for each kind of layer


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


def checked_lengths(lengths: Any, n_rows: int, most: int) -> tuple[int, ...]:
    if type(lengths) is int and 0 <= lengths <= most:
        return (lengths,) * n_rows
    each = one_each("lengths", lengths, n_rows, "row")
    return tuple([integer("lengths", length, 0, most) for length in each])


class Signature:
    """Calls with equal `looks` need no more checks, and share their launches at every position."""

    def __init__(
        self,
        layout: Layout,
        n_rows: int,
        layer: int,
        arrays: Sequence[Any],
        scale: Any,
        softcap: Any,
        latent: bool,
    ) -> None:
        queries, keys, values, sinks = arrays
        self.kind, self.spec, self.n_rows = layout.kind_of[layer], layout.layers[layer], n_rows
        key_dim, value_dim = self.spec.format.key_dim, self.spec.format.value_dim
        self.query_dim = key_dim + value_dim if latent else key_dim
        self.out_dim = key_dim if latent else value_dim
        self.n_tokens = self._check(layer, queries, keys, values, sinks)
        self.has_keys, self.has_queries = keys is not None, queries is not None
        self.n_heads = queries.shape[1] if self.has_queries else 0
        self.scoring = _scoring(self.query_dim, scale, softcap, latent)
        wide_sinks = sinks is not None and sinks.dtype == mx.float64
        self.sinks = None if sinks is None else mx.float32 if wide_sinks else sinks.dtype
        given = [x.dtype for x in (queries, keys, values) if x is not None]
        self.casts = wide_sinks or any(dtype != layout.dtype for dtype in given)
        self.looks = _looks(arrays, scale, softcap, latent)
        self.launches: dict[str, Any] = {}
        self.admitted: object = None
        """The `sizes` of the latest launches, once their variant has passed its self-test."""
        self.recent: Signature | None = None
        """That of the same call on the layer's recent tokens."""
        if (ring := layout.recent_of.get(layer)) is not None:
            self.recent = Signature(layout, n_rows, ring, arrays, scale, softcap, latent)

    def _check(self, layer: int, queries: Any, keys: Any, values: Any, sinks: Any) -> int:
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
            if sinks is not None:
                check_array("sinks", sinks, (queries.shape[1],), layer)
        return integer("the number of tokens in a call", n_tokens, 0, MAX_CALL_TOKENS)

    def cast(self, queries: Any, keys: Any, values: Any, sinks: Any) -> list[Any]:
        """The arrays in the types that the launches take."""
        dtype = self.spec.format.dtype
        pairs: Any = (queries, dtype), (keys, dtype), (values, dtype), (sinks, self.sinks)
        return [x if x is None else cast(x, wanted) for x, wanted in pairs]


def cast_back(out: mx.array, queries: mx.array) -> mx.array:
    return out if queries.dtype == mx.float64 else out.astype(queries.dtype)


def _looks(arrays: Sequence[Any], scale: Any, softcap: Any, latent: bool) -> tuple[Any, ...]:
    """Step.attend() spells this out, to spare every layer a call."""
    queries, keys, values, sinks = arrays
    return (
        queries is None or (queries.shape, queries.dtype),
        keys is values is None or (keys.shape, keys.dtype, values.shape, values.dtype),
        sinks is None or (sinks.shape, sinks.dtype),
        *(scale, softcap, latent),
    )


class Signatures:
    """Those of one cache's latest calls."""

    def __init__(self, layout: Layout, n_rows: int) -> None:
        self._layout, self._n_rows = layout, n_rows
        self._known: dict[int, list[Signature]] = {}

    def of(
        self, layer: int, arrays: Sequence[Any], scale: Any, softcap: Any, latent: bool
    ) -> Signature:
        """`arrays` are the queries, keys, values and sinks. Raises if they do not fit the layer."""
        # One that came as an array could change in place, and would still equal itself.
        if scale is not None and type(scale) is not float:
            scale = finite("scale", scale)
        if softcap is not None and type(softcap) is not float:
            softcap = finite("softcap", softcap)
        latent, known = bool(latent), self._known.setdefault(self._layout.kind_of[layer], [])
        try:
            looks = _looks(arrays, scale, softcap, latent)
            for signature in known:
                if signature.looks == looks:
                    return signature
        except NOT_ARRAYS:
            pass
        made = Signature(self._layout, self._n_rows, layer, arrays, scale, softcap, latent)
        known[:] = made, *known[: _MOST_KNOWN - 1]
        return made


def _scoring(dim: int, scale: Any, softcap: Any, latent: bool) -> Scoring:
    if softcap is not None and (softcap := finite("softcap", softcap)) < 2.0**-149:
        raise ValueError(
            f"`softcap` must be above 0 in float32, or None for no cap, not {softcap}."
        )
    return Scoring(dim**-0.5 if scale is None else finite("scale", scale), softcap, bool(latent))
