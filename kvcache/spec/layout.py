"""A cache's shape, layer by layer, checked once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx

from . import quantize
from .arguments import integer, one_each
from .formats import DTYPES, Format, dtype_name
from .retention import MAX_TOKENS, Global, Index, Recent, Retention, Sliding

MAX_LAYERS = 4096
MAX_HEADS = 4096
MAX_HEAD_DIM = 65536
MAX_INDEX_GROUP = 256
MAX_RECENT = 65536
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
    """The spec of each layer. Layers with equal specs are of one *kind* and share their plans.

    After the model's `n_layers` come their hidden *companions*, which hold index rows or
    recent tokens. Storage, files and the disk treat those as any other layer.
    """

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
        recent: int | None = None,
        index_dim: PerLayerOrNone = None,
        index_group: int = 1,
    ) -> None:
        self.n_layers = n_layers = integer("n_layers", n_layers, 1, MAX_LAYERS)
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
        self.index_group = integer("index_group", index_group, 1, MAX_INDEX_GROUP)
        self.index_of: dict[int, int] = {}
        """The companion that holds a layer's index rows."""
        for layer, dim in enumerate(one_each("index_dim", index_dim, n_layers, "layer")):
            if dim is not None:
                self.index_of[layer] = len(specs)
                specs.append(self._index_spec(layer, dim, windows[layer]))
        recent = 0 if recent is None else integer("recent", recent, 0, MAX_RECENT)
        self.recent = recent if specs[0].format.quantized else 0  # Plain rows are all exact.
        self.recent_of: dict[int, int] = {}
        """The companion that holds a layer's recent tokens."""
        for layer in range(n_layers if self.recent else 0):
            self.recent_of[layer] = len(specs)
            specs.append(self._recent_spec(specs[layer]))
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

    def _index_spec(self, layer: int, dim: Any, window: int | None) -> LayerSpec:
        """A row's halves are stored as a key and a value, which lie side by side in a record."""
        if (dim := integer("index_dim", dim, 2, MAX_HEAD_DIM)) % 2:
            raise ValueError(f"`index_dim` must be even, not {dim}. Pad the rows with a zero.")
        if window is not None:
            raise ValueError(
                f"Layer {layer} has a window of {window:,} and index rows, which need a global "
                "layer. Give None for its `window` or its `index_dim`."
            )
        return LayerSpec(1, Format(self.dtype, dim // 2, dim // 2), Index(self.index_group))

    def _recent_spec(self, own: LayerSpec) -> LayerSpec:
        plain = Format(self.dtype, own.format.key_dim, own.format.value_dim)
        ring = Recent(min(self.recent, own.retention.span), 0, self.rollback)
        return LayerSpec(own.heads, plain, ring)

    def index_dim(self, layer: int) -> int | None:
        companion = self.index_of.get(layer)
        return None if companion is None else 2 * self.layers[companion].format.key_dim

    def with_companions(self, layer: int) -> list[int]:
        return [layer, *(of[layer] for of in (self.index_of, self.recent_of) if layer in of)]

    def name_of(self, layer: int) -> str:
        """For messages, to begin a sentence with. Recent tokens go by their layer's name."""
        if layer < self.n_layers:
            return f"Layer {layer}"
        if (number := layer - self.n_layers) < len(self.index_of):
            return f"The index of layer {[*self.index_of][number]}"
        return f"Layer {number - len(self.index_of)}"

    def options(self) -> dict[str, Any]:
        """The arguments that build this layout again, with a list only where layers differ.

        Those of companions are left out where there are none, so that such files stay version 1.
        """
        own = self.layers[: self.n_layers]
        options = {
            "n_layers": self.n_layers,
            "n_kv_heads": _folded([spec.heads for spec in own]),
            "head_dim": _folded([spec.format.key_dim for spec in own]),
            "value_dim": _folded([spec.format.value_dim for spec in own]),
            "window": _folded([spec.retention.window for spec in own]),
            "keep": _folded([spec.retention.keep for spec in own]),
            "rollback": self.rollback,
            "dtype": self.dtype,
            "key_bits": self.key_bits,
            "value_bits": self.value_bits,
        }
        return options | self.companion_options()

    def companion_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"recent": self.recent} if self.recent else {}
        if self.index_of:
            dims = _folded([*map(self.index_dim, range(self.n_layers))])
            options |= {"index_dim": dims, "index_group": self.index_group}
        return options

    def difference(self, other: "Layout") -> str | None:
        """How `other` differs, in words, or None if the two store tokens alike."""
        if self.layers == other.layers and self.index_of == other.index_of:
            return None
        mine, theirs = self.options(), other.options()
        return ", ".join(
            f"{name} {_show(mine.get(name))} against {_show(theirs.get(name))}"
            for name in mine | theirs
            if mine.get(name) != theirs.get(name)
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


def _folded(values: list[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else values


def _show(value: Any) -> str:
    return dtype_name(value) if isinstance(value, mx.Dtype) else str(value)
