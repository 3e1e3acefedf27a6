"""When things are written, and what stays within the budget."""

import gc
import random
import threading
import time
import weakref

import pytest
from disk_support import (
    SHAPES,
    after_restart,
    feed,
    files,
    flushed_and_killed,
    new_pool,
    reused,
    settle,
    size_of,
    state_after,
    store,
    text,
    turn,
)
from interrupts import interrupt_everywhere
from support import assert_counts_agree, assert_no_page_is_lost

from kvcache import CacheOverflowError
from kvcache.disk import backlog, file_format, writer

TOKENS = text(0, 700)


def checkpoints(folder):
    found = [file_format.read_head(str(path)).label for path in files(folder)]
    return [label.start + label.first for label in found if label.kind == file_format.STATE]


def test_only_the_whole_spans_of_a_prompt_are_written_at_once(tmp_path):
    with new_pool(tmp_path) as pool:
        turn(pool, TOKENS[:600], TOKENS[600:])
        settle(pool)
        assert after_restart(tmp_path, TOKENS) == 512
        assert pool.flush()
        assert after_restart(tmp_path, TOKENS) == 700
        before = pool.stats()["disk_written_bytes"]
        assert before == sum(path.stat().st_size for path in files(tmp_path))
        turn(pool, TOKENS)
        assert pool.flush() and pool.stats()["disk_written_bytes"] == before
        turn(pool, [*TOKENS, 1, 2, 3])
    last = file_format.read_head(str(files(tmp_path)[-1]))
    assert last.n_bytes == (703 - 688) * 256  # From the start of the part-filled block.


def test_the_writer_rests_for_having_held_the_pool_only_while_caches_decode(tmp_path, monkeypatch):
    copy, copied_at = backlog.Backlog.copy, []

    def slow_copy(*arguments):
        time.sleep(0.02)  # Waiting for the device takes no processor time.
        copied_at.append(time.monotonic())
        return copy(*arguments)

    monkeypatch.setattr(backlog.Backlog, "copy", slow_copy)
    monkeypatch.setattr(writer, "_LOOK_SECONDS", 1.0)
    with new_pool(tmp_path) as pool:
        live, _ = pool.open()
        turn(pool, text(1, 600))
        while len(copied_at) < 2:
            feed(pool, live, text(2, live.offsets[0] + 1))
            time.sleep(0.05)
        assert copied_at[1] - copied_at[0] >= 40 * 0.02
        monkeypatch.setattr(writer, "_LOOK_SECONDS", 0.01)
        monkeypatch.setattr(writer, "_PAUSE", 10**6)
        monkeypatch.setattr(writer, "_LONGEST_REST", 10**6)
        turn(pool, text(3, 1024))
        settle(pool)  # The live cache is idle now, or this would never end.
        assert after_restart(tmp_path, text(3, 1024)) == 1024


def test_quick_turns_write_no_state_until_the_conversation_is_idle(tmp_path, monkeypatch):
    with new_pool(tmp_path, "recurrent") as pool:
        for n in range(30, 200, 30):
            turn(pool, TOKENS[:n], text(n, 10))  # The next prompt drops this reply.
            settle(pool)
        assert checkpoints(tmp_path) == []
        monkeypatch.setattr(backlog, "IDLE_SECONDS", 0.01)
        with pool._block_pool.lock:
            turn(pool, TOKENS[:210], TOKENS[210:220])
            busy = pool.open(TOKENS[:240])[0]
        time.sleep(0.1)
        settle(pool)
        assert checkpoints(tmp_path) == []
        del busy
        time.sleep(0.1)
        settle(pool)
        assert checkpoints(tmp_path) == [22, 52, 172, 202, 220]  # The first three are branches.


def test_a_conversation_that_is_never_idle_still_gets_a_checkpoint(tmp_path):
    tokens = text(0, 2400)
    with new_pool(tmp_path, "recurrent") as pool:
        for n in range(200, 2401, 200):
            turn(pool, tokens[: n - 20], tokens[n - 20 : n], checked=False)
            settle(pool)
        assert after_restart(tmp_path, tokens, "recurrent") > 1600
        assert len(checkpoints(tmp_path)) <= 8


@pytest.mark.parametrize("shape", ["sliding", "recurrent"])
def test_a_shared_start_outlasts_the_conversations_on_it(tmp_path, shape):
    system = TOKENS[:333]
    with new_pool(tmp_path, shape) as pool:
        turn(pool, system, shared=True)
        turn(pool, system + text(1, 300), text(2, 30))
    assert after_restart(tmp_path, system + text(3, 50), shape) == 333


@pytest.mark.parametrize("shape", ["sliding", "recurrent"])
def test_a_branch_that_only_the_disk_knows_gets_its_state(tmp_path, shape):
    system = TOKENS[:333]
    for seed, expected in enumerate([0, 0, 333]):
        with flushed_and_killed(tmp_path, shape) as pool:
            prompt = system + text(10 + seed, 900)
            found = pool.lookup(prompt)
            assert found.n_matched == (333 if seed else 0)
            assert turn(pool, prompt, text(2, 30)) == found.n_reused == expected
    assert found.reason == "differs"


def test_the_oldest_sequence_loses_its_end_first(tmp_path):
    chats, budget = [text(seed, 1024) for seed in range(4)], 990_000
    for chat in chats[:3]:
        store(tmp_path, chat, disk_bytes=budget)
    assert after_restart(tmp_path, chats[0]) == 1024
    store(tmp_path, chats[3][:512], weights="another")  # The folder remembers its budget.
    assert size_of(tmp_path) <= budget
    assert [after_restart(tmp_path, chat) for chat in chats[:3]] == [1024, 512, 1024]
    new_pool(tmp_path, disk_bytes=400_000).close()
    assert size_of(tmp_path) <= 400_000 and after_restart(tmp_path, chats[2]) == 1024


def test_outdated_state_goes_before_an_older_conversation(tmp_path):
    older = text(1, 300)
    store(tmp_path, older, "recurrent", disk_bytes=500_000)
    with new_pool(tmp_path, "recurrent") as pool:
        for n in range(30, 600, 30):
            turn(pool, TOKENS[: n - 10], TOKENS[n - 10 : n], checked=False)
            assert pool.flush()
        assert pool.stats()["disk_written_bytes"] > 500_000 >= size_of(tmp_path)
    assert after_restart(tmp_path, older, "recurrent") == 300
    assert after_restart(tmp_path, TOKENS[:570], "recurrent") == 570


def test_a_sequence_larger_than_the_budget_keeps_its_start(tmp_path, caplog):
    tokens = text(0, 2000)
    with new_pool(tmp_path, disk_bytes="300kB") as pool:
        with pool._block_pool.lock:
            turn(pool, tokens)
        pool.flush()
    assert "Raise `disk_bytes`" in caplog.text
    assert size_of(tmp_path) <= 300_000 and after_restart(tmp_path, tokens) == 512


def test_what_waits_outside_the_pool_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "RESCUE_BYTES", 2**17)
    with new_pool(tmp_path, max_bytes=2**18) as pool, pool._block_pool.lock:
        for seed in range(6):
            turn(pool, text(seed, 512), checked=False)
        copies = [write.copy for r in pool._disk.writer.backlog.released for write in r.owed]
        assert sum(size for copy in copies if copy for _, size in copy.parts) == 2**17


@pytest.mark.parametrize("how", ["open", "max_bytes"])
def test_a_quick_disk_is_given_time_before_a_large_eviction(tmp_path, monkeypatch, how):
    monkeypatch.setattr(backlog, "RESCUE_BYTES", 0)
    monkeypatch.setattr(writer, "WAY_SECONDS", 60)
    with new_pool(tmp_path, "sliding", max_bytes=2**17) as pool:
        turn(pool, TOKENS[:400], TOKENS[400:])
        if how == "open":
            turn(pool, text(1, 800))
        else:
            pool.max_bytes = 2**13
        assert pool.flush()
    assert after_restart(tmp_path, TOKENS, "sliding") == 700


def test_wide_models_get_smaller_files(tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "FILE_BYTES", 2**13)
    monkeypatch.setattr("kvcache.disk.restore.SEGMENT_BYTES", 3000)
    monkeypatch.setattr(file_format, "SEGMENT_BYTES", 3000)
    store(tmp_path, TOKENS, "everything")
    heads = [file_format.read_head(str(path)) for path in files(tmp_path)]
    assert max(head.n_bytes for head in heads if head.label.kind != file_format.STATE) == 2**13
    assert after_restart(tmp_path, TOKENS, "everything") == 700


def test_a_pool_without_room_reads_nothing(tmp_path):
    store(tmp_path, TOKENS)
    with new_pool(tmp_path, max_bytes=2**18) as pool:
        with pytest.raises(CacheOverflowError):
            pool.open(TOKENS, reserve=400)
        other = pool.open()[0]
        feed(pool, other, text(1, 600))
        assert pool.lookup(TOKENS).n_reused == pool.open(TOKENS)[1] == 0
        assert pool.stats()["cached_bytes"] == 0
        del other
        assert pool.open(TOKENS, reserve=200)[1] == 699


def test_a_closed_pool_goes_on_in_memory(tmp_path):
    with new_pool(tmp_path) as pool:
        assert pool.disk == str(tmp_path)
        turn(pool, TOKENS[:100])
    assert turn(pool, TOKENS) == 100 and pool.disk is None
    assert pool.flush() and pool.close()
    assert after_restart(tmp_path, TOKENS) == 100


@pytest.mark.parametrize("closed", [False, True])
def test_a_dropped_pool_is_flushed_and_freed(tmp_path, closed):
    before = set(threading.enumerate())
    gc.disable()
    try:
        pool = new_pool(tmp_path)
        turn(pool, TOKENS)
        arenas = weakref.ref(pool._arenas)
        if closed:
            pool.close()
        del pool
        for thread in set(threading.enumerate()) - before:
            thread.join(30)
        assert arenas() is None and set(threading.enumerate()) <= before
    finally:
        gc.enable()
    assert after_restart(tmp_path, TOKENS) == 700


def test_an_interrupt_leaves_a_pool_with_a_disk_sound(tmp_path):
    chat, other, numbers = TOKENS[:40], text(1, 70), iter(range(10**6))
    store(tmp_path, chat, "recurrent")
    pool = new_pool(tmp_path, "recurrent", max_bytes=2**16, rollback=0)
    writer = pool._disk.writer

    def set_up():
        """The chat is only on disk, and memory is full of what is not written yet."""
        with pool._block_pool.lock, pool._block_pool.changing():
            writer.backlog.drop(writer.backlog.released)
            pool._block_pool.index.clear(None)
        with pool._block_pool.lock:
            for _ in range(3):
                cache = pool.open(namespace=next(numbers))[0]
                feed(pool, cache, other)
                pool.release(cache, other, checkpoint=state_after(pool, other))

    def action(_):
        pool.release(pool.open([*chat, 0])[0], chat)

    def check(_):
        assert reused(pool, chat) == 40
        with pool._block_pool.lock:
            assert_counts_agree(pool)
            assert not pool.stats()["live_bytes"]

    seen = set()  # The core's own lines have their tests.
    with pool, pytest.MonkeyPatch.context() as patch:
        within = file_format.__file__.rpartition("/")[0]
        patch.setattr(writer, "_step", lambda: None)
        assert interrupt_everywhere(set_up, action, check, seen, within, sample=6) > 300
        assert any(name.endswith("copies.py") for name, _ in seen)
        patch.undo()
        assert_no_page_is_lost(pool)


@pytest.mark.parametrize("shape", SHAPES)
def test_random_conversations_on_threads_get_only_right_rows(tmp_path, shape, caplog):
    def converse(pool, seed, reuses):
        rng, tokens = random.Random(seed), TOKENS[:70]
        for _ in range(6):
            cut = rng.choice([len(tokens), len(tokens), rng.randrange(len(tokens))])
            prompt = tokens[: min(cut, 400)] + text(seed + cut, rng.randrange(1, 120))
            reply = text(cut, rng.randrange(40))
            reuses.append(turn(pool, prompt, reply))
            tokens = prompt + reply

    from_disk, reuses = 0, []
    for seeds in (0, 1), (1, 2):
        with new_pool(tmp_path, shape, max_bytes=2**19 + 2**18, disk_bytes=10**6) as pool:
            threads = [threading.Thread(target=converse, args=(pool, n, reuses)) for n in seeds]
            for step in threading.Thread.start, threading.Thread.join:
                [*map(step, threads)]
        from_disk += pool.stats()["disk_reused_tokens"]
        assert_no_page_is_lost(pool)
    assert len(reuses) == 24 and from_disk and size_of(tmp_path) <= 10**6
    assert "Cannot" not in caplog.text
