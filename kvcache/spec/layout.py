"""A cache's shape, layer by layer, checked once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx

from . import quantize
from .arguments import integer, one_each
from .formats import DTYPES, Format, dtype_name
from .retention import MAX_TOKENS, Global, Retention, Sliding

MAX_LAYERS = 4096
MAX_HEADS = 4096
MAX_HEAD_DIM = 65536
MAX_ROWS = 65535  # CUDA's limit on a grid's height and depth

PerLayer = int | Sequence[int]
PerLayerOrNone = int | Sequence[int | None] | None


@dataclass(frozen=True)
class LayerSpec:
    heads: int
    format: Format
    retention: Retention

    @cached_property
    def token_bytes(self) -> int:
        return self.heads * self.format.record_bytes


class Layout:
    """The spec of each layer. Layers with equal specs are of one *kind* and share their plans."""

    def __init__(
        self,
        *,
        n_layers: int,
        n_kv_heads: PerLayer,
        head_dim: PerLayer,
        value_dim: PerLayerOrNone = None,
        window: PerLayerOrNone = None,
        keep: PerLayer = 0,
        rollback: int = 16,
        dtype: mx.Dtype = mx.bfloat16,
        key_bits: int | None = None,
        value_bits: int | None = None,
    ) -> None:
        n_layers = integer("n_layers", n_layers, 1, MAX_LAYERS)
        if not isinstance(dtype, mx.Dtype) or dtype not in DTYPES.values():
            error = ValueError if isinstance(dtype, mx.Dtype) else TypeError
            raise error(f"`dtype` must be mx.bfloat16, mx.float16 or mx.float32, not {dtype!r}.")
        self.dtype = dtype
        self.rollback = integer("rollback", rollback, 0, MAX_TOKENS // 4)
        self.key_bits = check_bits("key_bits", key_bits)
        self.value_bits = check_bits("value_bits", value_bits)

        windows = one_each("window", window, n_layers, "layer")
        keeps = [integer("keep", k, 0) for k in one_each("keep", keep, n_layers, "layer")]
        if any(keeps) and not any(k and w is not None for k, w in zip(keeps, windows, strict=True)):
            raise ValueError(
                f"`keep` is {max(keeps)} but needs a sliding layer. Give a `window` too."
            )
        specs = [
            self._spec(*layer)
            for layer in zip(
                one_each("n_kv_heads", n_kv_heads, n_layers, "layer"),
                one_each("head_dim", head_dim, n_layers, "layer"),
                one_each("value_dim", value_dim, n_layers, "layer"),
                windows,
                keeps,
                strict=True,
            )
        ]
        self.kinds = list(dict.fromkeys(specs))
        self.kind_of = [self.kinds.index(spec) for spec in specs]
        self.layers = [self.kinds[kind] for kind in self.kind_of]
        self.first_global = next((i for i, w in enumerate(windows) if w is None), None)

    def _spec(self, heads: Any, key_dim: Any, value_dim: Any, window: Any, keep: int) -> LayerSpec:
        key_dim = _dim("head_dim", key_dim, self.key_bits)
        value_dim = _dim("value_dim", key_dim if value_dim is None else value_dim, self.value_bits)
        if self.key_bits is None and self.value_bits is not None and key_dim % 2:
            raise ValueError(f"`value_bits` needs an even `head_dim`, not {key_dim}.")
        retention: Retention = Global()
        if window is not None:
            retention = Sliding(integer("window", window, 1, MAX_TOKENS // 2), keep, self.rollback)
            if keep >= window:
                raise ValueError(
                    f"`keep` is {keep} but must be below the window of {window}, "
                    "since kept tokens count in it."
                )
        row_format = Format(self.dtype, key_dim, value_dim, self.key_bits, self.value_bits)
        return LayerSpec(integer("n_kv_heads", heads, 1, MAX_HEADS), row_format, retention)

    def options(self) -> dict[str, Any]:
        """The arguments that build this layout again, with a list only where layers differ."""
        columns: dict[str, list[Any]] = {
            "n_kv_heads": [spec.heads for spec in self.layers],
            "head_dim": [spec.format.key_dim for spec in self.layers],
            "value_dim": [spec.format.value_dim for spec in self.layers],
            "window": [spec.retention.window for spec in self.layers],
            "keep": [spec.retention.keep for spec in self.layers],
        }
        return {
            "n_layers": len(self.layers),
            **{name: v[0] if len(set(v)) == 1 else v for name, v in columns.items()},
            "rollback": self.rollback,
            "dtype": self.dtype,
            "key_bits": self.key_bits,
            "value_bits": self.value_bits,
        }

    def difference(self, other: "Layout") -> str | None:
        """How `other` differs, in words, or None if the two store tokens alike."""
        if self.layers == other.layers:
            return None
        theirs = other.options()
        return ", ".join(
            f"{name} {_show(value)} against {_show(theirs[name])}"
            for name, value in self.options().items()
            if value != theirs[name]
        )

    def nbytes(self, capacity: int, n_rows: int = 1) -> int:
        return n_rows * sum(
            spec.retention.slots(capacity) * spec.token_bytes for spec in self.layers
        )


def check_bits(name: str, bits: Any) -> int | None:
    if bits is not None and integer(name, bits, -(2**63)) not in quantize.BITS:
        raise ValueError(f"`{name}` must be 8, 4 or None, not {bits}.")
    return None if bits is None else int(bits)


def _dim(name: str, value: Any, bits: int | None) -> int:
    dim = integer(name, value, 1, MAX_HEAD_DIM)
    if bits is not None and (dim % quantize.DIM_MULTIPLE or dim > quantize.MAX_DIM):
        raise ValueError(
            f"`{name}` is {dim}, but {bits}-bit rows need a multiple of {quantize.DIM_MULTIPLE} "
            f"up to {quantize.MAX_DIM}. Leave that side unquantized."
        )
    return dim


def _show(value: Any) -> str:
    return dtype_name(value) if isinstance(value, mx.Dtype) else str(value)
