"""Leaving memory and disk to the rest of the machine."""

import ctypes
import plistlib
import shutil
import threading
from types import SimpleNamespace

import pytest
from disk_support import (
    after_restart,
    check,
    feed,
    files,
    new_pool,
    reused,
    settle,
    state_after,
    text,
    turn,
)
from support import active_memory, assert_counts_agree

from kvcache.disk import backlog, folder

TOKEN_BYTES = 256


def test_stored_prompts_keep_to_their_cap_and_live_caches_need_not():
    pool = new_pool(None, grow=True, max_bytes=2**21)
    pool.max_cached_bytes = 1024 * TOKEN_BYTES
    for seed in range(8):
        turn(pool, text(seed, 512), checked=False)
        assert pool.stats()["cached_bytes"] <= pool.max_cached_bytes == 2**18
    assert pool.nbytes < 2 * 2**18
    assert [reused(pool, text(seed, 512)) for seed in (5, 6, 7)] == [0, 512, 512]
    feed(pool, live := pool.open()[0], text(9, 8000))
    del live
    pool.shrink()
    assert pool.nbytes < 2 * 2**18
    pool.max_cached_bytes = None
    turn(pool, text(9, 4000), checked=False)
    assert pool.max_cached_bytes is None and reused(pool, text(9, 4000)) == 4000


@pytest.mark.parametrize("shape", ["global", "everything"])
def test_what_passes_the_cap_goes_to_disk_first(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(backlog, "RESCUE_BYTES", 0)
    with new_pool(tmp_path, shape) as pool:
        pool.max_cached_bytes = 0
        turn(pool, text(0, 700)[:600], text(0, 700)[600:])
        settle(pool)
        assert not pool.stats()["cached_bytes"] and pool.flush()
        assert reused(pool, text(0, 700)) == 700


@pytest.mark.parametrize("shape", ["global", "everything"])
def test_shrinking_writes_first_and_gives_memory_back_while_caches_go_on(tmp_path, shape):
    with new_pool(tmp_path, shape, grow=True, max_bytes=2**24, n_layers=4) as pool:
        for seed in range(4):
            turn(pool, text(seed, 2000), checked=False)
        live, before, size = pool.open()[0], active_memory(), pool.nbytes
        (thread := threading.Thread(target=pool.shrink, args=(0,))).start()
        for n in range(1, 20):
            feed(pool, live, text(9, n))
        thread.join()
        assert pool.nbytes <= size / 2
        assert before - active_memory() >= 0.9 * (size - pool.nbytes)
        assert pool.lookup(text(0, 2001)).n_from_disk == reused(pool, text(0, 2000)) == 2000
        live.checkpoint = state_after(pool, text(9, 19))
        check(pool, live, text(9, 19))
        assert_counts_agree(pool)


def test_shrinking_by_a_part_keeps_the_newest():
    pool = new_pool(None, grow=True)
    for seed in range(3):
        turn(pool, text(seed, 512), checked=False)
    pool.shrink("128 KiB")
    assert [reused(pool, text(seed, 512)) for seed in range(3)] == [0, 0, 512]
    with pytest.raises(ValueError, match="`cached_bytes` must be at least 0"):
        pool.shrink(-1)


@pytest.mark.parametrize(("total", "kept"), [(10**12, 10**10), (32 * 10**9, 32 * 10**8)])
def test_room_is_left_for_swap(tmp_path, monkeypatch, total, kept):
    def usage(_):
        taken = sum(path.stat().st_size for path in tmp_path.glob("*/*.safetensors"))
        return SimpleNamespace(total=total, free=kept + 150_000 - taken)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    with new_pool(tmp_path) as pool:
        turn(pool, text(0, 1024))
    assert len(files(tmp_path)) == 2 and after_restart(tmp_path, text(0, 1024)) == 512


def test_a_percentage_is_of_the_disk(tmp_path):
    new_pool(tmp_path / "new" / "folder", disk_bytes="0.5%").close()
    index = folder.Folder(tmp_path / "new" / "folder").existing_index()
    assert index.budget() == pytest.approx(shutil.disk_usage(tmp_path).total / 200)


def test_on_a_mac_the_folder_is_kept_out_of_time_machine(tmp_path, monkeypatch):
    calls = []
    libc = SimpleNamespace(setxattr=lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(folder, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: libc)
    new_pool(tmp_path).close()
    ((path, name, value, size, *rest),) = calls
    assert (path, rest) == (bytes(tmp_path / "kvcache-v1"), [0, 0])
    assert name == b"com.apple.metadata:com_apple_backup_excludeItem" and size.value == len(value)
    assert value.startswith(b"bplist00") and plistlib.loads(value) == "com.apple.backupd"
