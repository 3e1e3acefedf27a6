"""Saved caches. docs/file-format.md describes the format."""

import errno
import fcntl
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from safetensors import SafetensorError, safe_open

from ..errors import CacheFileError, SaveError
from ..spec.arguments import integer, show_bytes
from ..spec.formats import DTYPES, dtype_name
from ..spec.layout import MAX_ROWS, Layout
from ..spec.lengths import LayerLengths, SequenceLengths
from ..spec.origin import Origin
from ..spec.retention import MAX_TOKENS, Retention
from . import mlx_lm_files
from .snapshot import Snapshot, records_shape

VERSION = 2
"""A cache without companions is still saved as version 1."""
SUFFIX = ".safetensors"
_KEY = "kvcache"
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


def _path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`path` must be a str or a Path, not {path!r}.")
    return Path(path).expanduser()


def _suffixed(path: Path) -> Path:
    return path if path.suffix.lower() == SUFFIX else path.with_name(path.name + SUFFIX)


def _checksum(description: Mapping[str, Any], records: list[mx.array]) -> int:
    described = {key: value for key, value in description.items() if key != "crc32"}
    crc = zlib.crc32(json.dumps(described, sort_keys=True).encode())
    for array in records:
        if array.size:
            crc = zlib.crc32(np.ascontiguousarray(array.view(mx.uint8)).data, crc)
    return crc


def pack(saved: Snapshot) -> tuple[str, dict[str, mx.array]]:
    """A snapshot as a JSON description and named tensors."""
    if not isinstance(saved.metadata, Mapping) or not all(
        isinstance(text, str) for pair in saved.metadata.items() for text in pair
    ):
        raise TypeError(
            f"`metadata` must map strings to strings, not {saved.metadata!r}. "
            "Use json.dumps() for anything else."
        )
    description = {
        "version": VERSION if saved.layout.companion_options() else 1,
        "layout": saved.layout.options() | {"dtype": dtype_name(saved.layout.dtype)},
        "capacity": saved.capacity,
        "reserve": saved.reserve,
        "offsets": saved.seq_lens.offsets,
        "oldest": [layer_lens.oldest for layer_lens in saved.seq_lens.layers],
        "metadata": dict(saved.metadata),
    }
    if any(saved.origins):
        description["origins"] = [origin and origin.to_json() for origin in saved.origins]
    description["crc32"] = _checksum(description, saved.records)
    text = json.dumps(description)
    if len(json.dumps(text)) > _MAX_HEADER_BYTES // 2:
        raise ValueError(f"`metadata` makes a header of {len(text):,} bytes; the limit is 50 MB.")
    return text, {f"layer_{i}": array for i, array in enumerate(saved.records)}


def unpack(text: str, tensors: Mapping[str, mx.array]) -> Snapshot:
    """The reverse of pack(). No tensor is evaluated until all sizes agree."""
    try:
        description = json.loads(text)
        version = integer("version", description["version"], 1)
        if version > VERSION:
            raise CacheFileError(
                f"it has format version {version}, and this kvcache reads up to {VERSION}. "
                "Upgrade kvcache"
            )
        options = description["layout"]
        layout = Layout(**options | {"dtype": DTYPES[options["dtype"]]})
        capacity = integer("capacity", description["capacity"], 1, MAX_TOKENS)
        reserve = description["reserve"]
        reserve = None if reserve is None else integer("reserve", reserve, 1)
        seq_lens = _seq_lens(layout, description["offsets"], description["oldest"], capacity)
        metadata, crc = dict(description["metadata"]), description["crc32"]
        origins = tuple(o and Origin.from_json(o) for o in description.get("origins", ()))
    except CacheFileError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise CacheFileError(f"its header is damaged ({type(error).__name__}: {error})") from None

    names = [f"layer_{i}" for i in range(len(layout.layers))]
    if set(names) != set(tensors):
        raise CacheFileError(
            f"its header describes {len(names)} layers, which does not match its tensors: "
            f"{sorted(set(names) ^ set(tensors))[:3]} are missing or extra"
        )
    for layer, name in enumerate(names):
        shape, dtype = (
            records_shape(layout, seq_lens, layer),
            layout.layers[layer].format.record_dtype,
        )
        if (tensors[name].shape, tensors[name].dtype) != (shape, dtype):
            raise CacheFileError(
                f"its header describes {name} as {dtype_name(dtype)} of shape {list(shape)}, which "
                f"does not match the tensor: {dtype_name(tensors[name].dtype)} of shape "
                f"{list(tensors[name].shape)}"
            )
    records = [tensors[name] for name in names]
    if _checksum(description, records) != crc:
        raise CacheFileError("its checksum does not match, so it was damaged after it was saved")
    return Snapshot(layout, seq_lens, capacity, reserve, metadata, records, origins)


def unpack_arrays(arrays: Mapping[str, mx.array]) -> Snapshot:
    """unpack(), with the description as an array of bytes among the tensors."""
    tensors = dict(arrays)
    try:
        if "description" not in tensors:
            raise CacheFileError("they have no `description`")
        mx.eval(tensors["description"])  # bytes() holds the GIL, which reading an .npz needs.
        return unpack(bytes(tensors.pop("description")).decode(errors="replace"), tensors)
    except CacheFileError as error:
        raise CacheFileError(f"Cannot load a cache from these arrays: {error}.") from None


def _seq_lens(layout: Layout, offsets: Any, oldest: Any, capacity: int) -> SequenceLengths:
    integer("the number of rows", len(offsets), 1, MAX_ROWS)
    most = None if layout.first_global is None else capacity
    held = tuple(integer("offsets", offset, 0, most) for offset in offsets)
    made: dict[Retention, LayerLengths] = {}
    for spec, row_oldest in zip(layout.layers, oldest, strict=True):
        r = spec.retention
        if r not in made:
            bounds = [(r.oldest_held(n), max(r.keep, n - r.span)) for n in held]
            checked = [integer("oldest", o, *b) for o, b in zip(row_oldest, bounds, strict=True)]
            made[r] = LayerLengths(r, held, tuple(checked))
    return SequenceLengths([made[spec.retention] for spec in layout.layers])


def write(path: str | os.PathLike[str], saved: Snapshot) -> None:
    final = Path(os.path.realpath(_suffixed(_path(path))))
    text, tensors = pack(saved)
    if not final.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {final}: there is no folder {final.parent}.")
    # In a folder of its own, the file gets ordinary permissions and is cleaned up with it.
    with tempfile.TemporaryDirectory(prefix=".kvcache-", dir=final.parent) as folder:
        draft = Path(folder, "draft" + SUFFIX)
        try:
            mx.save_safetensors(str(draft), tensors, {_KEY: text})
            check_framing(draft)  # A full disk may cut a write short without an error.
            _sync(draft)
        except (CacheFileError, OSError, RuntimeError) as error:
            needed = show_bytes(sum(tensor.nbytes for tensor in tensors.values()))
            raise SaveError(
                f"Cannot save {final}: {error}. It takes {needed}, and that disk has "
                f"{show_bytes(shutil.disk_usage(folder).free)} free. Any older file is unchanged."
            ) from None
        if final.exists():
            draft.chmod(final.stat().st_mode & 0o777)
        draft.replace(final)
    with suppress(OSError):  # Some file systems cannot sync a folder.
        _sync(final.parent)


def _sync(path: Path) -> None:
    """On macOS, fsync() leaves the data in the drive's own cache, and F_FULLFSYNC does not."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if full := getattr(fcntl, "F_FULLFSYNC", None):
            fcntl.fcntl(descriptor, full)
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # as on a network share
            raise
    finally:
        os.close(descriptor)


def check_framing(path: Path) -> None:
    """Name what is wrong with a safetensors file's framing, which MLX reports late or never."""
    try:
        safe_open(path, "numpy")
    except SafetensorError as error:
        raise CacheFileError(
            "it is truncated, or not a safetensors file, or its header does not match its "
            f"{path.stat().st_size:,} bytes ({error})"
        ) from None


def read(path: str | os.PathLike[str]) -> Snapshot:
    given = _path(path)
    found = next((p for p in (_suffixed(given), given) if p.is_file()), None)
    if found is None:
        raise FileNotFoundError(f"There is no file {_suffixed(given)}.")
    try:
        check_framing(found)
        try:
            loaded: Any = mx.load(str(found), format="safetensors", return_metadata=True)
        except (RuntimeError, ValueError, IndexError, OverflowError) as error:
            raise CacheFileError(f"its header does not match its tensors ({error})") from None
        tensors, metadata = loaded
        if _KEY in metadata:
            return unpack(metadata[_KEY], tensors)
        return mlx_lm_files.read(tensors, metadata, unpack)
    except CacheFileError as error:
        raise CacheFileError(f"Cannot load {found}: {error}.") from None
