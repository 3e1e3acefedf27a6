"""Restoring beside decoding."""

import threading
from concurrent.futures import wait

import pytest
from disk_support import check, feed, flushed_and_killed, new_pool, reused, store, text, turn
from support import assert_no_page_is_lost

from kvcache.disk import file_format, index

TOKENS = text(0, 1100)
PROMPT = [*TOKENS, 0]


@pytest.fixture
def slow_disk(monkeypatch):
    """Reading stops at the third segment until the second event is set."""
    read, left = file_format.read_segment, iter(range(2))
    reached, goes_on = threading.Event(), threading.Event()

    def slowly(*arguments):
        if next(left, None) is None:
            reached.set()
            assert goes_on.wait(30)
        return read(*arguments)

    monkeypatch.setattr(file_format, "read_segment", slowly)
    monkeypatch.setattr("kvcache.disk.restore.GRACE", 60)
    yield reached, goes_on
    goes_on.set()


@pytest.mark.parametrize("shape", ["global", "sliding", "everything"])
def test_other_requests_go_on_beside_a_restore(tmp_path, shape, slow_disk, monkeypatch):
    store(tmp_path, TOKENS, shape)
    with new_pool(tmp_path, shape) as pool:
        assert pool.lookup(PROMPT, disk=False).n_reused == 0
        restoring = pool.prefetch(PROMPT, reserve=50)
        assert slow_disk[0].wait(30)
        assert pool.prefetch(text(1, 40)).result(30) == turn(pool, text(1, 40), [1, 2]) == 0
        assert not restoring.done()
        slow_disk[1].set()
        assert restoring.result(30) == 1100 and pool.flush()
        with monkeypatch.context() as no_disk:
            no_disk.setattr(index.Index, "entries", None)
            assert pool.lookup(PROMPT, 50, disk=False)[::3] == (1100, True)
            cache, n_reused = pool.open(PROMPT, 50, disk=False)
        check(pool, cache, TOKENS)
        assert n_reused == pool.stats()["disk_reused_tokens"] == 1100
        del cache
        assert not pool.stats()["live_bytes"]


@pytest.mark.parametrize("meanwhile", ["decodes", "grows", "shrinks", "has less"])
def test_so_they_do_while_the_pool_grows_for_it(tmp_path, target, monkeypatch, meanwhile):
    store(tmp_path, TOKENS[:600])
    with new_pool(tmp_path, grow=True, max_bytes=2**19) as pool:
        feed(pool, live := pool.open()[0], own := text(1, 20))
        arenas, swapped, goes_on = pool._arenas, threading.Event(), threading.Event()
        free_swapped, before = arenas.free_swapped, pool.nbytes

        def slowly():
            free_swapped()
            if threading.current_thread() is not threading.main_thread():
                swapped.set()
                assert goes_on.wait(30)

        monkeypatch.setattr(arenas, "free_swapped", slowly)
        restoring = pool.prefetch(TOKENS)
        assert swapped.wait(10) and len({arena.n_strips for arena in arenas.allocations}) == 2
        if meanwhile == "shrinks":
            pool.shrink()
        elif meanwhile == "has less":
            pool.max_bytes = before
        feed(pool, live, own := own + text(2, 400 if meanwhile == "grows" else 3))
        goes_on.set()
        assert restoring.result(60) == (0 if meanwhile == "has less" else 600)
        assert (
            sum(
                arena.whole.nbytes if arena.whole is not None else arena.buffer.nbytes
                for arena in arenas.allocations
            )
            == pool.nbytes
            <= pool.max_bytes
        )
        check(pool, live, own)
        cache, n_reused = pool.open(TOKENS, disk=False)
        check(pool, cache, TOKENS[:n_reused])


def test_on_every_target(tmp_path, target):
    store(tmp_path, TOKENS[:275], "everything")
    with new_pool(tmp_path, "everything") as pool:
        live, restoring = pool.open()[0], pool.prefetch(TOKENS)
        for n in range(1, 6):
            feed(pool, live, text(1, n))
        assert restoring.result(120) == 275
        check(pool, pool.open(TOKENS, disk=False)[0], TOKENS)


def test_a_cancelled_restore_stops_and_holds_nothing(tmp_path, slow_disk):
    store(tmp_path, TOKENS)
    with new_pool(tmp_path) as pool:
        futures = [pool.prefetch(PROMPT), pool.prefetch(TOKENS)]
        assert slow_disk[0].wait(30) and all(future.cancel() for future in futures)
        slow_disk[1].set()
        assert not wait(futures, 30).not_done
        assert not pool.stats()["live_bytes"] and pool.lookup(PROMPT, disk=False).n_reused < 1024
        assert reused(pool, TOKENS) == 1100
    assert_no_page_is_lost(pool)


def test_what_was_read_stays_until_the_future_is_dropped(tmp_path):
    store(tmp_path, TOKENS)
    with new_pool(tmp_path) as pool:
        pool.max_cached_bytes = 0
        restoring = pool.prefetch(PROMPT)
        assert restoring.result(30) == pool.lookup(PROMPT, disk=False).n_reused == 1100
        del restoring
    assert pool.stats()["free_bytes"] == pool.nbytes


def test_a_clear_during_a_restore_holds(tmp_path, slow_disk):
    store(tmp_path, TOKENS)
    with new_pool(tmp_path) as pool:
        restoring = pool.prefetch(PROMPT)
        assert slow_disk[0].wait(30) and pool.clear()
        slow_disk[1].set()
        assert restoring.result(30) == reused(pool, TOKENS) == 0


def test_a_restore_gives_way_to_live_caches(tmp_path, slow_disk):
    store(tmp_path, TOKENS)
    with new_pool(tmp_path, max_bytes=300_000) as pool:
        restoring = pool.prefetch(PROMPT)
        assert slow_disk[0].wait(30)
        feed(pool, live := pool.open()[0], text(1, 600))
        slow_disk[1].set()
        assert restoring.result(30) == 512
        check(pool, live, text(1, 600))


def test_a_branch_that_only_the_disk_knows_reaches_open(tmp_path):
    with flushed_and_killed(tmp_path, "recurrent") as pool:
        turn(pool, TOKENS)
    with new_pool(tmp_path, "recurrent") as pool:
        waiting = pool.prefetch(prompt := TOKENS[:333] + text(1, 100))
        assert waiting.result(30) == 0
        assert 333 in pool.checkpoint_offsets(pool.open(prompt, disk=False)[0], len(prompt))


def test_without_a_disk_there_is_nothing_to_wait_for(tmp_path):
    (closed := new_pool(tmp_path)).close()
    assert [pool.prefetch(TOKENS).result(0) for pool in (closed, new_pool(None))] == [0, 0]
    with pytest.raises(TypeError, match="token ids"):
        closed.prefetch("text")


def test_a_busy_thread_does_not_make_the_disk_look_slow(tmp_path, caplog):
    tokens, busy = text(0, 2**16), [True]
    options = {"n_layers": 1, "n_kv_heads": 1, "head_dim": 1}
    store(tmp_path, tokens, **options)

    def spin():
        while busy:
            pass

    with new_pool(tmp_path, **options) as pool:
        (thread := threading.Thread(target=spin)).start()
        try:
            found = pool.lookup(tokens)
        finally:
            busy.clear()
            thread.join()
    assert found.n_from_disk == 2**16 - 1 and "too slow" not in caplog.text
