"""Exits and kills, the command, and a folder that an earlier release wrote."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import kill_writers
import mlx.core as mx
import numpy as np
import pytest
from disk_support import after_restart, files, new_pool, store, text
from safetensors import safe_open

from kvcache.cli.main import main

TOKENS = text(0, 300)
PROGRAM = """
import os, signal, sys, time
from disk_support import new_pool, text, turn
signal.signal(signal.SIGHUP, signal.SIG_DFL)
pool = new_pool(sys.argv[1], "recurrent")
turn(pool, text(0, 300)[:250], text(0, 300)[250:])
if number := int(sys.argv[2]):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pool._block_pool.lock:
        os.kill(os.getpid(), number)
        time.sleep(0.1)
    time.sleep(60)
"""


@pytest.mark.parametrize("number", [0, signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_every_orderly_end_flushes(tmp_path, number):
    ended = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path, str(int(number))],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        timeout=50,
    )
    assert ended.returncode == (128 + number if number == signal.SIGHUP else -number), ended.stderr
    assert after_restart(tmp_path, TOKENS, "recurrent") == 300


def test_a_programs_own_handler_is_left_alone(tmp_path):
    before = signal.signal(signal.SIGTERM, print)
    try:
        new_pool(tmp_path).close()
        assert signal.getsignal(signal.SIGTERM) is print
    finally:
        signal.signal(signal.SIGTERM, before)


def test_the_last_pool_to_close_gives_the_signals_back(tmp_path, monkeypatch):
    monkeypatch.setattr("kvcache.disk.exits._open", set())
    before = {n: signal.signal(n, signal.SIG_DFL) for n in (signal.SIGTERM, signal.SIGHUP)}
    try:
        for pool in [new_pool(tmp_path), new_pool(tmp_path)]:
            assert signal.SIG_DFL not in map(signal.getsignal, before)
            pool.close()
        assert set(map(signal.getsignal, before)) == {signal.SIG_DFL}
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def test_killed_writers_leave_only_right_rows(tmp_path):
    assert kill_writers.run(str(tmp_path), n_kills=3)["hits"]


def test_the_command_lists_and_clears_by_model(tmp_path, capsys):
    def output(*arguments, code=0):
        assert main(["disk", *map(str, arguments)]) == code
        return "".join(capsys.readouterr())

    assert "holds no prompts" in output(tmp_path) and not os.listdir(tmp_path)
    assert "There is no folder" in output(tmp_path / "typo", code=2)
    store(tmp_path, TOKENS, weights="llama:5f0c", disk_bytes="1GiB")
    store(tmp_path, TOKENS[:10], weights="qwen:\x1b77")
    rows = [line.split()[:4] for line in output(tmp_path).splitlines()]
    assert rows[1:3] == [["qwen:\\x1b77", "1", "4.0", "KiB"], ["llama:5f0c", "2", "80.0", "KiB"]]
    assert "of 1.0 GiB" in output(tmp_path)
    assert "It has qwen:" in output(tmp_path, "--clear", "--model", "gemma", code=2)
    assert "Deleted 4.0 KiB" in output(tmp_path, "--clear", "--model", "qwen")
    assert after_restart(tmp_path, TOKENS, weights="llama:5f0c") == 300
    (tmp_path / "kvcache-v1" / "index.sqlite").write_text("damaged" * 99)
    (tmp_path / "kvcache-v1" / "notes.txt").write_text("mine")
    assert "'notes.txt'" in output(tmp_path, "--clear") and not files(tmp_path)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_folder_of_version_1_still_serves(tmp_path, indexed):
    """It was written by store(folder, range(260), "everything", **options), and then copied."""
    options = {"n_kv_heads": 1, "n_layers": 2, "window": [24, None], "key_bits": 8, "value_bits": 4}
    shutil.copytree(Path(__file__).parent / "data", tmp_path, dirs_exist_ok=True)
    if not indexed:
        (tmp_path / "kvcache-v1" / "index.sqlite").unlink()
        new_pool(tmp_path).close()
    assert after_restart(tmp_path, [*range(260)], "everything", **options) == 260


def test_the_files_are_safetensors_as_the_manual_says(tmp_path):
    with new_pool(tmp_path) as pool:
        cache = pool.open()[0]
        keys = np.arange(2 * 2 * 5 * 16, dtype=np.uint16).reshape(2, 1, 2, 5, 16)
        for layer in range(2):
            cache.append(
                layer, *[mx.array(x).view(mx.bfloat16) for x in (keys[layer], keys[layer] + 999)]
            )
        pool.release(cache, TOKENS[:5])
    with safe_open(files(tmp_path)[0], "numpy") as file:
        assert file.get_tensor("tokens").tolist() == TOKENS[:5]
        assert json.loads(file.metadata()["about"])["model"] == "tiny"
        rows = file.get_tensor("data").view(np.uint16).reshape(2, 2, 5, 32)
    np.testing.assert_array_equal(rows, np.concatenate([keys, keys + 999], axis=-1)[:, 0])
