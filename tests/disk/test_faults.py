"""A wrong file is a logged miss, and a bad disk costs only reuse."""

import errno
import logging
import os
import shutil
import sqlite3
import threading
import time
from pathlib import Path

import mlx.core as mx
import pytest
from disk_support import (
    after_restart,
    files,
    flushed_and_killed,
    new_pool,
    reused,
    settle,
    size_of,
    store,
    text,
    turn,
)
from support import assert_no_page_is_lost

from kvcache import KVCache, Pool
from kvcache.cli.main import main
from kvcache.disk import backlog, file_format, folder, prefetch, progress, restore, tier, writer

TOKENS = text(0, 700)


def flipped(data, place):
    data = bytearray(data)
    data[place] ^= 1
    return bytes(data)


def index_of(root):
    return Path(root, "kvcache-v1", "index.sqlite")


@pytest.mark.parametrize(
    "change",
    [
        {"weights": "retrained"},
        {"namespace": "a"},
        {"dtype": mx.float16},
        {"key_bits": 8},
        {"n_kv_heads": 1, "head_dim": 32},
        {"window": [1000, None]},
        {"checkpoints": True},
    ],
    ids=str,
)
def test_rows_are_found_only_under_what_made_them(tmp_path, change):
    store(tmp_path, TOKENS[:300])
    assert after_restart(tmp_path, TOKENS[:300], **change) == 0
    assert after_restart(tmp_path, TOKENS[:300], rollback=3) == 300


def test_new_weights_in_one_pool_keep_both_apart(tmp_path):
    with new_pool(tmp_path) as pool:
        turn(pool, TOKENS[:300])
        pool.weights = "adapted"
        assert turn(pool, TOKENS[:100]) == 0
    assert after_restart(tmp_path, TOKENS) == 300
    assert after_restart(tmp_path, TOKENS, weights="adapted") == 100


def test_names_stay_text(tmp_path, caplog):
    names = ["../../x", "/abs", "a\0b", "\ud800", "'; DROP TABLE files; --", "x" * 10**5, "1", 1]
    root = tmp_path / "deep" / "é ?#%20 'folder'"
    with new_pool(root, weights="../\n\ud800\x1b[2J") as pool:
        for length, name in enumerate([*names, ("a", (None, 2.5)), frozenset()], 1):
            assert turn(pool, TOKENS[:length], namespace=name) == 0
    assert "frozenset stay in memory" in caplog.text
    with new_pool(root, weights=pool.weights) as pool:
        assert [reused(pool, TOKENS, name) for name in names] == [*range(1, 9)]
        assert reused(pool, TOKENS, ("a", (None, 2.5))) == 9
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert sorted(written) == sorted([*files(root), index_of(root)]) and len(written) == 10
    assert not any(path.stat().st_mode & 0o077 for path in [root, *root.rglob("*")])


DAMAGE = {
    "empty": (lambda data, _: b"", "header is damaged"),
    "cut short": (lambda data, _: data[:-1], "bytes instead of"),
    "longer": (lambda data, _: data + b"\0", "bytes instead of"),
    "zeros": (lambda data, _: bytes(len(data)), "header is damaged"),
    "a row": (lambda data, _: flipped(data, -5), "checksum does not match"),
    "a token": (lambda data, _: flipped(data, -65536 - 9), "tokens were altered"),
    "its shape": (lambda data, _: data.replace(b'"U8"', b'"I8"'), "tokens were altered"),
    "its length": (lambda data, _: flipped(data, 7), "header is damaged"),
    "another of ours": (lambda _, other: other, "belongs to other tokens"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_logged_miss_and_is_written_again(tmp_path, damage, caplog):
    store(tmp_path, TOKENS)
    (first, second, _), (spoil, words) = files(tmp_path), DAMAGE[damage]
    second.write_bytes(spoil(second.read_bytes(), first.read_bytes()))
    with new_pool(tmp_path) as pool:
        assert turn(pool, TOKENS) == 256
        assert pool.flush()
        assert f"Cannot reuse {second}: it" in caplog.text and words in caplog.text
    assert not second.exists() and after_restart(tmp_path, TOKENS) == 700
    assert_no_page_is_lost(pool)


def test_every_byte_of_a_file_is_verified(tmp_path):
    store(tmp_path, TOKENS[:2])
    (path,) = files(tmp_path)
    data = path.read_bytes()
    file_format.verify(str(path))
    for place in range(len(data)):
        path.write_bytes(flipped(data, place))
        with pytest.raises(file_format.CacheFileError):
            file_format.verify(str(path))


def test_the_same_tokens_under_other_weights_are_not_taken(tmp_path, caplog):
    store(tmp_path / "a", TOKENS[:100])
    store(tmp_path / "b", TOKENS[:100], weights="retrained")
    shutil.copy(files(tmp_path / "b")[0], files(tmp_path / "a")[0])
    assert after_restart(tmp_path / "a", TOKENS[:100]) == 0 and "belongs to other" in caplog.text


def test_tokens_are_compared_whatever_the_index_says(tmp_path, monkeypatch):
    monkeypatch.setattr("kvcache.disk.index._sketch", lambda t: bytes(len(t) // 8 * 3))
    store(tmp_path, TOKENS[:100])
    assert after_restart(tmp_path, text(1, 100)) == 0


@pytest.mark.parametrize(("shape", "kind"), [("recurrent", file_format.STATE), ("sliding", 0)])
def test_damaged_state_falls_back_to_older_state(tmp_path, shape, kind):
    with flushed_and_killed(tmp_path, shape) as pool:
        turn(pool, TOKENS[:400], TOKENS[400:])
    last = [p for p in files(tmp_path) if file_format.read_head(str(p)).label.kind == kind][-1]
    last.write_bytes(flipped(last.read_bytes(), -100))
    assert after_restart(tmp_path, TOKENS, shape) == (392 if kind else 400)


@pytest.mark.parametrize("deleted", [False, True])
def test_many_bad_files_are_mended_at_once(tmp_path, deleted):
    with new_pool(tmp_path) as pool:
        turn(pool, TOKENS)
        pool.flush()
        for path in files(tmp_path):
            path.unlink() if deleted else path.write_bytes(flipped(path.read_bytes(), -1))
        if deleted:
            turn(pool, TOKENS)
        else:
            store(tmp_path, TOKENS)
    assert after_restart(tmp_path, TOKENS) == 700


@pytest.mark.parametrize("what", ["newer", "foreign"])
def test_what_the_tier_did_not_write_is_never_deleted(tmp_path, what, caplog):
    store(tmp_path, TOKENS)
    own = files(tmp_path)[0]
    if what == "newer":
        own.write_bytes(own.read_bytes().replace(b'"kvcache_disk":"1"', b'"kvcache_disk":"2"'))
    else:
        KVCache(n_layers=1, n_kv_heads=1, head_dim=8).save(own)
    beside = [tmp_path / "notes.txt", own.with_name("model.safetensors"), own.with_stem("0" * 32)]
    for path in beside:
        path.write_text("my own notes")
    os.mkfifo(own.with_stem("1" * 32))
    own.with_stem("2" * 32).mkdir()
    with new_pool(tmp_path, disk_bytes=300_000) as pool:
        assert reused(pool, TOKENS) == 0
        turn(pool, text(1, 700))
        pool.flush()
        pool.clear()
    assert ("version '2'" if what == "newer" else "another program") in caplog.text
    assert own.stat().st_size and all(path.read_text() == "my own notes" for path in beside)
    assert len(os.listdir(own.parent)) == 6


def sql(root, statement):
    with sqlite3.connect(index_of(root)) as db:
        db.execute(statement)
    db.close()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(b"not a database" * 999),
        lambda path: path.write_bytes(path.read_bytes()[:5000]),
        lambda path: path.write_bytes(path.read_bytes()[:8192].ljust(path.stat().st_size, b"\7")),
        lambda path: sql(path.parents[1], "PRAGMA user_version = 9"),
        lambda path: sql(path.parents[1], "UPDATE files SET name = '../' || name"),
    ],
)
def test_a_damaged_index_is_built_again(tmp_path, spoil, caplog):
    store(tmp_path, TOKENS, "everything")
    spoil(index_of(tmp_path))
    with new_pool(tmp_path, "everything") as pool:
        assert reused(pool, TOKENS) in (0, 700)
        pool.flush()
        assert reused(pool, TOKENS) == 700 and "Reading the headers" in caplog.text


def test_listing_a_folder_that_lost_its_budget_deletes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "DEFAULT_BYTES", 2**17)
    store(tmp_path, TOKENS, disk_bytes="1GB")
    before = files(tmp_path)
    index_of(tmp_path).unlink()
    assert main(["disk", str(tmp_path)]) == 0 and files(tmp_path) == before
    assert main(["disk", str(tmp_path / "kvcache-v1")]) == 2


def test_a_flush_tells_of_what_was_lost_before_it_began(tmp_path):
    with new_pool(tmp_path, disk_bytes="150kB") as pool:
        turn(pool, text(0, 2000))
        settle(pool)
        assert [pool.flush(), pool.flush()] == [False, True]


def test_long_names_that_begin_alike_are_cleared_apart(tmp_path):
    store(tmp_path, TOKENS, weights="x" * 300)
    with new_pool(tmp_path, weights="x" * 301) as pool:
        pool.clear()
    assert after_restart(tmp_path, TOKENS, weights="x" * 300) == len(TOKENS)


def test_starting_and_looking_up_open_no_file(tmp_path, monkeypatch):
    store(tmp_path, TOKENS)
    opened = []
    monkeypatch.setattr(file_format, "opened", opened.append)
    with new_pool(tmp_path) as pool:
        assert pool.lookup(TOKENS).n_from_disk == 699
    assert not opened


def test_clear_reaches_the_disk(tmp_path):
    store(tmp_path, TOKENS, weights="another")
    with new_pool(tmp_path) as pool:
        for name in "abc":
            turn(pool, TOKENS, namespace=name)
        pool.flush()
        turn(pool, text(1, 100), namespace="a")
        pool.clear("a")
        assert len(files(tmp_path)) == 9 and reused(pool, TOKENS, "a") == 0
        turn(pool, TOKENS[:50], namespace="a")
    with new_pool(tmp_path) as pool:
        assert [reused(pool, TOKENS, name) for name in "abc"] == [50, 700, 700]
        pool.clear()
    assert len(files(tmp_path)) == 3 and after_restart(tmp_path, TOKENS, weights="another") == 700


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_read_only_folder_still_serves(tmp_path, monkeypatch, caplog):
    store(tmp_path, TOKENS)
    connect = sqlite3.connect  # File modes would not stop a test that runs as root.
    monkeypatch.setattr(
        sqlite3, "connect", lambda p, *a, **k: connect(f"file:{p}?mode=ro", *a, **k, uri=True)
    )
    with new_pool(tmp_path) as pool:
        assert turn(pool, TOKENS + text(1, 300)) == 700
        assert not pool.flush() and caplog.text.count("Cannot write") == 1
        pool.clear()
        assert reused(pool, TOKENS) == 0 and len(files(tmp_path)) == 3


@pytest.mark.parametrize("known", [False, True])
def test_a_full_disk_costs_only_reuse(tmp_path, monkeypatch, caplog, known):
    with new_pool(tmp_path) as pool:
        pool.flush()
        with monkeypatch.context() as patch:
            if known:
                full = shutil.disk_usage(tmp_path)._replace(free=1000)
                patch.setattr(shutil, "disk_usage", lambda _: full)
            else:
                patch.setattr(folder.fcntl, "flock", failing(errno.ENOSPC))
            turn(pool, TOKENS)
            assert not pool.flush() and "space" in caplog.text
        assert not files(tmp_path) and turn(pool, TOKENS) == 699
        assert pool.flush() and pool.stats()["disk_bytes"] < size_of(tmp_path) + 3 * 4096
    assert after_restart(tmp_path, TOKENS) == 700


def test_a_folder_may_vanish_and_come_back(tmp_path, caplog):
    volume = tmp_path / "volume"
    store(volume / "cache", TOKENS)
    with new_pool(volume / "cache") as pool:
        assert reused(pool, TOKENS[:100]) == 100 and pool.flush()
        volume.rename(tmp_path / "unplugged")
        assert turn(pool, TOKENS[:300]) == 100
        assert not pool.flush() and not volume.exists() and "Cannot write" in caplog.text
        (tmp_path / "unplugged").rename(volume)
        assert reused(pool, TOKENS) == 700
        pool.flush()
        shutil.rmtree(volume / "cache")
        turn(pool, TOKENS)
    assert after_restart(volume / "cache", TOKENS) == 700


def test_another_users_folder_is_not_trusted(tmp_path, monkeypatch, caplog):
    store(tmp_path, TOKENS)
    if os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: 2**20)
    else:
        os.chown(tmp_path / "kvcache-v1", 2**20, -1)
    assert after_restart(tmp_path, TOKENS) == 0 and "belongs to another user" in caplog.text


@pytest.mark.parametrize("hangs", ["Folder.existing_index", "read_segment", "Folder.put"])
def test_nobody_waits_for_a_disk_that_hangs(tmp_path, monkeypatch, caplog, hangs):
    store(tmp_path, TOKENS)
    owner, name = (folder.Folder, hangs[7:]) if "." in hangs else (file_format, hangs)
    freed, action = threading.Event(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: freed.wait(60) and action(*a))
    limit = {"existing_index": (prefetch, "SEARCH_SECONDS"), "read_segment": (restore, "GRACE")}
    for setting in limit.get(name, (tier, "STALL_SECONDS")), (tier, "STALL_SECONDS"):
        monkeypatch.setattr(*setting, 0.1)
    monkeypatch.setattr(backlog, "RESCUE_BYTES", 0)
    monkeypatch.setattr(writer, "WAY_SECONDS", 0.1)
    pool, began = new_pool(tmp_path, max_bytes=2**18), time.monotonic()
    try:
        assert turn(pool, TOKENS) == (699 if name == "put" else 0)
        for seed in range(1, 4):
            turn(pool, text(seed, 600))
        if name != "read_segment":
            assert not pool.flush() and "does not answer" in caplog.text
        assert name == "put" or "too slow" in caplog.text
        assert time.monotonic() - began < 30
    finally:
        freed.set()
        monkeypatch.undo()
        pool.close()
    assert_no_page_is_lost(pool)


@pytest.mark.parametrize("terminal", [False, True])
def test_a_long_restore_shows_progress(tmp_path, monkeypatch, caplog, capsys, terminal):
    store(tmp_path, TOKENS)
    caplog.set_level(logging.INFO)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    after_restart(tmp_path, TOKENS)
    assert not caplog.text + capsys.readouterr().err
    monkeypatch.setattr(progress, "PATIENCE", 0)
    after_restart(tmp_path, TOKENS)
    assert "Reading 700 tokens from disk" in (capsys.readouterr().err if terminal else caplog.text)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": None}, "`disk` needs `weights`"),
        ({"disk": None, "disk_bytes": "1GB"}, "needs `disk`"),
        ({"disk": True}, "must be a folder"),
        ({"disk": ""}, "must name a folder"),
        ({"disk": __file__}, "is a file"),
        ({"disk_bytes": 50}, "at least 128.0 KiB"),
        ({"disk_bytes": "plenty"}, "Write a size like"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, options, words):
    shape = {"n_layers": 1, "n_kv_heads": 1, "head_dim": 8, "max_bytes": 2**16}
    with pytest.raises((ValueError, TypeError), match=words):
        Pool(**shape, **{"disk": tmp_path, "weights": "w"} | options)
    assert not os.listdir(tmp_path)
