"""Read the files that mlx-lm's save_prompt_cache() writes. Needs nothing from mlx-lm.

Such a file names each layer's class in its metadata and stores the layer's `state` as tensors
named "<layer>.<field>". Older releases put the integers among those fields in the metadata too.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import mlx.core as mx

from ..errors import CacheFileError
from ..spec.arguments import integer
from ..spec.layout import Layout
from ..spec.lengths import LayerLengths, SequenceLengths
from ..spec.retention import MAX_TOKENS, Retention
from .snapshot import Snapshot

ADAPTER_CLASS = "KVCacheLayer"
"""What kvcache.lm's layers are called in such a file."""


@dataclass
class StockLayer:
    """One stock cache's tokens, oldest first."""

    keys: mx.array
    values: mx.array
    offset: int
    window: int | None = None
    keep: int = 0

    @classmethod
    def linear(cls, keys: mx.array, values: mx.array, offset: int) -> "StockLayer":
        integer("offset", offset, 0, keys.shape[2])
        return cls(keys[:, :, :offset], values[:, :, :offset], offset)

    @classmethod
    def rotating(
        cls, keys: mx.array, values: mx.array, offset: int, keep: int, window: int, cursor: int
    ) -> "StockLayer":
        """`cursor` is the slot that the stock ring would write next."""
        integer("the ring's index", cursor, 0, keys.shape[2])

        def in_order(x: mx.array) -> mx.array:
            if cursor >= offset:
                return x[:, :, :offset]
            return mx.concatenate([x[:, :, :keep], x[:, :, cursor:], x[:, :, keep:cursor]], axis=2)

        layer = cls(in_order(keys), in_order(values), offset, window, keep)
        integer("the tokens in a ring", layer.keys.shape[2], min(offset, window), offset)
        return layer


def snapshot_of(layers: list[StockLayer], metadata: Mapping[str, str]) -> Snapshot:
    first = layers[0]
    if len({(layer.offset, layer.keys.shape[0], layer.keys.dtype) for layer in layers}) > 1:
        raise ValueError("the layers differ in offset, batch size or dtype")
    layout = Layout(
        n_layers=len(layers),
        n_kv_heads=[layer.keys.shape[1] for layer in layers],
        head_dim=[layer.keys.shape[3] for layer in layers],
        value_dim=[layer.values.shape[3] for layer in layers],
        window=[layer.window for layer in layers],
        keep=[layer.keep for layer in layers],
        dtype=first.keys.dtype,
    )
    n_rows, offset = integer("batch size", first.keys.shape[0], 1), first.offset
    oldest: dict[Retention, int] = {}
    for spec, layer in zip(layout.layers, layers, strict=True):
        r = spec.retention
        stored_from = r.keep + offset - layer.keys.shape[2]
        oldest[r] = max(oldest.get(r, 0), r.oldest_held(offset), stored_from)
    layer_lens = {r: LayerLengths(r, (offset,) * n_rows, (o,) * n_rows) for r, o in oldest.items()}
    records = []
    for spec, layer in zip(layout.layers, layers, strict=True):
        kept, recent = map(len, layer_lens[spec.retention].ranges(0))
        both = spec.format.encode(layer.keys, layer.values.astype(layout.dtype))
        both = mx.concatenate([both[:, :, :kept], both[:, :, both.shape[2] - recent :]], axis=2)
        records.append(both.swapaxes(0, 1).flatten(1, 2))
    seq_lens = SequenceLengths([layer_lens[spec.retention] for spec in layout.layers])
    return Snapshot(layout, seq_lens, MAX_TOKENS, max(offset, 1), metadata, records)


def _under(entries: Mapping[str, str], prefix: str) -> dict[str, str]:
    return {key[len(prefix) :]: text for key, text in entries.items() if key.startswith(prefix)}


def _layer(
    name: str, i: int, tensors: Mapping[str, mx.array], old_numbers: dict[str, str] | None
) -> StockLayer:
    if name not in ("KVCache", "RotatingKVCache", "QuantizedKVCache"):
        kind = "kvcache's" if name in (ADAPTER_CLASS, "StateLayer") else "an mlx-lm"
        raise CacheFileError(
            f"layer {i} is {kind} {name}, and not all layers are plain key-value caches. "
            "Import kvcache.lm, and open it with mlx-lm's load_prompt_cache()"
        )
    if old_numbers is None:
        fields = range(2, {"KVCache": 3, "QuantizedKVCache": 5, "RotatingKVCache": 6}[name])
        numbers = [integer("a field", tensors[f"{i}.{f}"].item(), 0) for f in fields]
    elif name == "RotatingKVCache":
        keep, window, offset, cursor = (int(old_numbers[f"{i}.{f}"]) for f in range(4))
        numbers = [offset, keep, window, cursor]
    elif name == "QuantizedKVCache":
        numbers = [int(text) for _, text in sorted(_under(old_numbers, f"{i}.").items())][-3:]
    else:
        numbers = [tensors[f"{i}.0"].shape[2]]

    if name == "QuantizedKVCache":
        keys, values = (
            mx.dequantize(*(tensors[f"{i}.{side}.{part}"] for part in range(3)), *numbers[1:])  # type: ignore[arg-type]
            for side in range(2)
        )
    else:
        keys, values = tensors[f"{i}.0"], tensors[f"{i}.1"]
    if keys.size == 0:
        raise CacheFileError(f"layer {i} of this mlx-lm cache is empty, so its shape is unknown")
    if keys.ndim != 4 or values.ndim != 4 or keys.shape[:3] != values.shape[:3]:
        raise ValueError(f"layer {i} has keys {keys.shape} and values {values.shape}")
    if name == "RotatingKVCache":
        return StockLayer.rotating(keys, values, *numbers)
    return StockLayer.linear(keys, values, numbers[0])


def read(
    tensors: Mapping[str, mx.array],
    metadata: Mapping[str, str],
    unpack: Callable[[str, Mapping[str, mx.array]], Snapshot],
) -> Snapshot:
    """`unpack` reads the caches that were saved with kvcache.lm attached."""
    older = "Cache" in metadata.get("2.0", "")
    classes = _under(metadata, "2." if older else "1.")
    if "0" not in classes:
        raise CacheFileError(
            "it is a foreign safetensors file, not a cache saved by kvcache or by mlx-lm"
        )
    user_metadata = _under(metadata, "1." if older else "0.")
    try:
        if set(classes.values()) == {ADAPTER_CLASS}:
            own = {
                name[len("0.tensors.") :]: x for name, x in tensors.items() if ".tensors." in name
            }
            saved = unpack(bytes(tensors["0.description"]).decode(), own)
            return replace(saved, metadata=user_metadata)
        numbers = _under(metadata, "0.") if older else None
        layers = [_layer(classes[str(i)], i, tensors, numbers) for i in range(len(classes))]
        saved = snapshot_of(layers, user_metadata)
        mx.eval(saved.records)
        return saved
    except CacheFileError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise CacheFileError(
            f"it is a damaged mlx-lm prompt cache ({type(error).__name__}: {error})"
        ) from None
