import contextlib
import errno
import json
import os
import random
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import pytest
from mlx_lm.models import cache as stock
from support import active_memory, assert_same_bits, feed, held, new_cache, numbered

from kvcache import KVCache, KVCacheError
from kvcache.files import saved as files


@pytest.fixture
def saved(tmp_path):
    cache = new_cache(n_layers=2, window=[None, 6], keep=1, batch_size=2, target="ops")
    feed(cache, range(40), 2, [40, 3]).save(tmp_path / "cache")
    return tmp_path / "cache.safetensors"


def rewrite(path, change):
    """Apply `change` to the safetensors header and to the description inside it."""
    data = path.read_bytes()
    end = 8 + struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8:end])
    description = json.loads(header["__metadata__"]["kvcache"])
    change(header, description)
    header["__metadata__"]["kvcache"] = json.dumps(description)
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data[end:])


@pytest.mark.parametrize("bits", [None, 4])
def test_a_loaded_cache_continues_bit_for_bit_on_another_target(make, tmp_path, bits):
    x = mx.random.normal((2, 2, 60, 16), key=mx.random.key(0))
    cache = make(window=9, keep=2, batch_size=2, key_bits=bits, value_bits=bits)
    cache.append(0, x, -x, [60, 4])
    cache.save(tmp_path / "a")
    KVCache.load(tmp_path / "a", target="ops").save(tmp_path / "b")
    loaded = KVCache.load(tmp_path / "b")
    assert loaded.trimmable == cache.trimmable == [16, 4]
    outputs = []
    for each in (cache, loaded):
        each.trim([16, 1])
        outputs.append(each.attend(0, x[:, :, :3], x[:, :, :3], x[:, :, :3]))
    assert_same_bits(*outputs)


def test_only_live_tokens_are_in_the_file(make, tmp_path):
    cache = feed(make(), range(100))
    cache.trim(90)
    cache.save(tmp_path / "a")
    (tensor,) = mx.load(str(tmp_path / "a.safetensors")).values()
    assert tensor.shape == (2, 10, 32) and tensor.max().item() == 9


@pytest.mark.parametrize("name", ["plain", "a.safetensors", "v1.2", 'späce "and" $(quotes)'])
@pytest.mark.parametrize("kind", [str, Path])
def test_paths_with_and_without_the_suffix(tmp_path, name, kind):
    feed(new_cache(), [3]).save(kind(tmp_path / name))
    (written,) = tmp_path.iterdir()
    assert written.name == name.removesuffix(".safetensors") + ".safetensors"
    for path in (tmp_path / name, written, written.with_suffix("")):
        assert held(KVCache.load(kind(path))) == [3]
    assert held(KVCache.load(written.rename(tmp_path / "renamed.bin"))) == [3]


def test_metadata_stays_text(tmp_path):
    metadata = {"kvcache": '"}{', "version": "99", "a.b": "é\n\0\ud800", "": ""}
    new_cache().save(tmp_path / "a", metadata)
    loaded = KVCache.load(tmp_path / "a")
    assert loaded.metadata == loaded.fork().metadata == metadata and loaded.offsets == [0]


def test_a_failed_save_leaves_the_old_file_whole(saved, monkeypatch):
    before = saved.read_bytes()

    def half_written(path, *args):
        Path(path).write_bytes(before[: len(before) // 2])

    monkeypatch.setattr(mx, "save_safetensors", half_written)
    with pytest.raises(KVCacheError, match="truncated"):
        new_cache().save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]
    with pytest.raises(FileNotFoundError, match="no folder"):
        new_cache().save(saved.parent / "absent" / "a")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h, d: d.update(version=files.VERSION + 1), "format version 3.*Upgrade"),
        (lambda h, d: d["layout"].update(head_dim=2**16), "does not match the tensor"),
        (lambda h, d: d["layout"].update(n_layers=10**9), "at most 4,096"),
        (lambda h, d: d.update(offsets=[40, 4]), "does not match the tensor"),
        (lambda h, d: d.update(offsets=[10**12, 3]), "`offsets` must be at most"),
        (lambda h, d: d.update(capacity=2**30), "checksum"),
        (lambda h, d: d.pop("oldest"), "header is damaged"),
        (lambda h, d: h.pop("layer_1"), "header does not match its"),
        (lambda h, d: h.update(other=h.pop("layer_1")), r"does not match its tensors.*layer_1"),
        (lambda h, d: h["layer_0"].update(shape=[2, 2**30, 32]), "does not match"),
    ],
)
def test_a_header_that_lies_is_refused_before_any_allocation(saved, change, message):
    rewrite(saved, change)
    before = active_memory()
    mx.reset_peak_memory()
    with pytest.raises(KVCacheError, match=f"Cannot load .*cache.safetensors: .*{message}"):
        KVCache.load(saved)
    assert mx.get_peak_memory() - before < 2**20


def test_truncated_foreign_and_missing_files(saved):
    data = saved.read_bytes()
    for content, message in (
        *((data[:n], "truncated") for n in (0, 5, 100, len(data) - 1)),
        (b"version https://git-lfs.github.com/spec/v1\n", "not a safetensors file"),
        (data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
    ):
        saved.write_bytes(content)
        with pytest.raises(KVCacheError, match=message):
            KVCache.load(saved)
    mx.save_safetensors(str(saved), {"weight": mx.zeros((4,))})
    with pytest.raises(KVCacheError, match="foreign"):
        KVCache.load(saved)
    with pytest.raises(FileNotFoundError, match=r"absent\.safetensors"):
        KVCache.load(saved.parent / "absent")


def mutations(data, n):
    rng, header = random.Random(0), 8 + struct.unpack("<Q", data[:8])[0]
    for _ in range(n):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(rng.choice([header, header, len(data)]))
            damaged[at] = rng.choice([*b'0123456789-e.[]{}",', rng.randrange(256)])
        yield bytes(damaged[: rng.choice([None, None, None, rng.randrange(len(data))])])


def test_a_fuzzed_file_loads_unchanged_or_is_refused(saved):
    n_refused = 0
    for damaged in mutations(saved.read_bytes(), 1500):
        saved.write_bytes(damaged)
        try:
            cache = KVCache.load(saved, target="ops")
        except KVCacheError:
            n_refused += 1
        else:
            assert held(cache, 0) == list(range(40)) and held(cache, 1, 1) == [0, 1, 2]
    assert n_refused > 1400


@pytest.mark.parametrize("junk", [None, -1, 2**70, 1.5, "x", [], [[]], {}, True, [None] * 2])
def test_a_description_with_any_field_replaced_is_refused(saved, junk):
    data = saved.read_bytes()
    description = json.loads(mx.load(str(saved), return_metadata=True)[1]["kvcache"])
    for part, fields in (
        (lambda d: d, description),
        (lambda d: d["layout"], description["layout"]),
    ):
        for key in (key for key, value in fields.items() if value != junk or junk is True):
            saved.write_bytes(data)
            rewrite(saved, lambda h, d, key=key, part=part: part(d).update({key: junk}))
            with pytest.raises(KVCacheError, match="Cannot load"):
                KVCache.load(saved)


def stock_layers(calls):
    layers, done = [stock.KVCache(), stock.RotatingKVCache(8, keep=2), stock.RotatingKVCache(8)], 0
    for n in calls:
        tokens = numbered(range(done, done := done + n))
        for layer in layers:
            layer.update_and_fetch(tokens, -tokens)
    return layers


@pytest.mark.parametrize(
    "calls", [[3], [1] * 5, [1] * 8, [1] * 21, [40], [20, 1, 1], [1] * 11 + [5]]
)
@pytest.mark.parametrize("older", [False, True])
def test_mlx_lms_own_files_load(target, tmp_path, calls, older):
    path, n, layers = str(tmp_path / "stock.safetensors"), sum(calls), stock_layers(calls)
    if older:
        tensors, metadata = {}, {"1.model": "tiny", "0.0": ""}
        for i, c in enumerate(layers):
            tensors[f"{i}.0"], tensors[f"{i}.1"] = c.keys_and_values()
            numbers = (c.keep, c.max_size, c.offset, c._idx) if i else ()
            metadata |= {f"2.{i}": type(c).__name__} | {
                f"0.{i}.{j}": str(x) for j, x in enumerate(numbers)
            }
        mx.save_safetensors(path, tensors, metadata)
    else:
        stock.save_prompt_cache(path, layers, {"model": "tiny"})
    cache = KVCache.load(path)
    assert cache.metadata == {"model": "tiny"}
    everything = list(range(n + 1))
    feed(cache, [n], 3)
    wanted = [everything, [0, 1, *everything[2:][-6:]], everything[-8:]]
    assert [held(cache, layer) for layer in range(3)] == wanted


def test_mlx_lms_quantized_recurrent_and_damaged_files(tmp_path):
    path, x = tmp_path / "stock.safetensors", numbered(range(5), dim=64)
    layer = stock.QuantizedKVCache()
    layer.update_and_fetch(x, -x)
    stock.save_prompt_cache(str(path), [layer])
    assert held(KVCache.load(path)) == [0, 1, 2, 3, 4]
    stock.save_prompt_cache(str(path), [layer, stock.ArraysCache(1)])
    with pytest.raises(KVCacheError, match="layer 1 is an mlx-lm ArraysCache"):
        KVCache.load(path)
    stock.save_prompt_cache(str(path), stock_layers([12, 1]))
    for damaged in mutations(path.read_bytes(), 500):
        path.write_bytes(damaged)
        with contextlib.suppress(KVCacheError):  # Such files have no checksum, so some load.
            assert len(KVCache.load(path, target="ops").offsets) == 1


def test_a_file_of_format_version_1_loads():
    cache = KVCache.load(Path(__file__).parent / "data" / "version_1")
    assert (cache.offsets, cache.metadata) == ([40, 3], {"made by": "0.1.0"})
    assert [held(cache, 0, 1), held(cache, 1, 0)] == [[0, 1, 2], [0, 35, 36, 37, 38, 39]]
    quantized = KVCache.load(Path(__file__).parent / "data" / "version_1_quantized")
    keys, values = (side[0, 0, 0, :4].tolist() for side in quantized.read(0))
    assert keys == pytest.approx([0, 1, 2, 3], abs=0.2) and values[:3] == [-3.9375, 1.5625, 4.6875]


def test_arrays_come_back_from_an_npz_file(tmp_path):
    """In a process of its own, since a lazy array of such a file can hang the interpreter."""
    cache = KVCache(n_layers=1, n_kv_heads=1, head_dim=16, capacity=8, target="ops")
    cache.append(0, *[mx.ones((1, 1, 3, 16))] * 2)
    mx.savez(path := str(tmp_path / "kv.npz"), **cache.to_arrays())
    program = (
        "import sys, kvcache, mlx.core as mx\n"
        "print(kvcache.KVCache.from_arrays(mx.load(sys.argv[1]), 'ops').offsets)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, path], timeout=60) == b"[3]\n"


@pytest.mark.parametrize("code", [0, errno.ENOTSUP, errno.EIO])
def test_on_a_mac_a_save_reaches_the_drive_itself(tmp_path, monkeypatch, code):
    synced = []

    def full_sync(descriptor, command):
        synced.append((command, os.fstat(descriptor).st_ino, (tmp_path / "a.safetensors").exists()))
        if code:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(files, "fcntl", SimpleNamespace(F_FULLFSYNC=51, fcntl=full_sync))
    if code == errno.EIO:
        with pytest.raises(KVCacheError, match="Input/output error"):
            new_cache().save(tmp_path / "a")
    else:
        new_cache().save(tmp_path / "a")
        file, folder = (path.stat().st_ino for path in (tmp_path / "a.safetensors", tmp_path))
        assert synced == [(51, file, False), (51, folder, True)]
