import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from support import SMALL, active_memory, feed, held, numbered

from kvcache import CacheOverflowError, KVCache, KVCacheError, Pool

PAGE = 16 * 128  # bytes, for one layer of SMALL
MIXED = {"n_layers": 2, "window": [20, None]}


def new_pool(n_pages=64, **options):
    return Pool(**SMALL | options, max_bytes=n_pages * PAGE)


def pages(pool):
    stats = pool.stats()
    assert stats["live_bytes"] + stats["cached_bytes"] + stats["free_bytes"] == pool.nbytes
    return stats["live_bytes"] // PAGE, stats["cached_bytes"] // PAGE


def serve(pool, tokens, n_layers=1, **options):
    """Open, feed what was not reused, check the contents and release. Returns the tokens reused."""
    tokens = list(tokens)
    cache, n_reused = pool.open(tokens, **options)
    feed(cache, tokens[n_reused:], n_layers)
    for layer in range(n_layers):
        seen = held(cache, layer)
        assert seen == tokens[-len(seen) :]
    pool.release(cache, tokens)
    return n_reused


def test_storage_is_allocated_once_and_within_the_budget(target):
    new_pool()
    before = active_memory()
    pool = Pool(**SMALL, max_bytes=2**22 + 100)
    serve(pool, range(200))
    assert pool.nbytes == 2**22
    assert active_memory() - before == pytest.approx(2**22, rel=0.01)


def test_reuse_is_to_the_token_and_leaves_one_to_feed(target):
    pool = new_pool(**MIXED)
    assert serve(pool, range(100), 2) == 0
    assert serve(pool, [*range(98), 200, 201], 2) == 98
    assert serve(pool, range(100), 2) == 99
    assert serve(pool, [0], 2) == 0
    assert {"hits": 2, "misses": 2, "reused_tokens": 197}.items() <= pool.stats().items()


def test_a_sliding_model_reuses_turns_edits_and_a_shared_system_prompt(target):
    pool, system = new_pool(**MIXED), list(range(90))
    first = [*system, *range(100, 180)]
    serve(pool, first, 2)
    assert serve(pool, [*first, 7, 8, 9], 2) == len(first)
    assert serve(pool, [*first[:-50], *range(200, 250)], 2) == len(first) - 50
    assert serve(pool, [*system, 3, 4], 2) == len(system)


def test_a_prefix_whose_sliding_rows_are_gone_is_no_hit(target):
    pool = new_pool(17, **MIXED)  # Room for 13 global pages, but not for 13 sliding ones too.
    serve(pool, range(200), 2)
    assert pool.open([*range(100), 0])[1] == 0
    cache, n_reused = pool.open(range(199))
    assert (n_reused, held(cache)) == (198, list(range(178, 198)))


def test_tokens_with_equal_hashes_and_other_namespaces_miss(target):
    pool = new_pool()
    assert hash((-1,) * 16) == hash((-2,) * 16)
    serve(pool, [-1] * 20, namespace="a")
    assert pool.open([-2] * 20, namespace="a")[1] == 0
    assert pool.open([-1] * 20, namespace="b")[1] == pool.open([-1] * 20)[1] == 0
    assert pool.open(mx.array([-1] * 20), namespace="a")[1] == 19


def test_forks_and_reuse_share_pages_and_copy_one_on_write(target):
    pool = new_pool()
    cache = feed(pool.open()[0], range(100))
    pool.release(cache.fork(), range(100))
    batch, reused = cache.fork([0] * 8), pool.open(range(101))[0]
    assert pages(pool) == (7, 0)
    feed(batch, [200])
    assert pages(pool) == (7 + 8, 0)
    reused.trim(60)
    feed(reused, [201])
    assert held(cache) == list(range(100)) and held(reused) == [*range(40), 201]
    assert held(batch, row=7) == [*range(100), 200]


def test_joining_and_leaving_a_batch_launches_nothing(emulated):
    pool = new_pool()
    rows = [feed(pool.open()[0], range(n)) for n in (40, 3)]
    emulated.launches.clear()
    left = KVCache.join(rows).fork([1])
    assert emulated.launches == [] and held(left) == [0, 1, 2]


def test_memory_follows_live_tokens(target):
    pool = new_pool()
    batch = feed(pool.open()[0].fork([0] * 8), range(250), lengths=[250] + [10] * 7)
    assert batch.nbytes == (16 + 7) * PAGE
    snapshot = batch.fork([0])
    snapshot.trim(230)
    del batch
    assert pages(pool) == (2, 0)
    del snapshot
    assert pages(pool) == (0, 0)


def test_pages_behind_the_window_are_cached_not_live(target):
    pool = new_pool(8, window=20)
    cache = pool.open()[0]
    for i in range(0, 1600, 16):
        feed(cache, range(16))
        assert pages(pool)[0] <= 3 and (i < 200 or pages(pool) == (3, 5))
    assert len(cache._store.rows[0].tables[0].passed) <= 16
    del cache
    assert pages(pool) == (0, 0)


def test_the_least_recently_used_prefix_goes_first_and_from_its_end(target):
    pool = new_pool(6)
    prompts = [range(first, first + 32) for first in (0, 50, 100)]
    for prompt in (*prompts, prompts[0]):
        serve(pool, prompt)
    serve(pool, range(150, 160))
    assert [pool.open([*prompt, 0])[1] for prompt in prompts] == [32, 16, 32]
    assert pool.stats()["evictions"] == 1


def test_a_full_pool_refuses_a_step_and_harms_nobody(target):
    pool = new_pool(4)
    serve(pool, range(100, 116))
    batch = feed(pool.open()[0].fork([0, 0]), range(16))
    before = pool.stats()
    with pytest.raises(CacheOverflowError, match=r"needs 8\.0 KiB.*leave 4\.0 KiB.*max_bytes"):
        feed(batch, range(17))
    assert pool.stats() == before
    assert held(feed(batch, [16]), row=1) == list(range(17))


@pytest.mark.parametrize("window", [None, 20])
def test_a_reservation_holds_against_everybody_else(target, window):
    pool = new_pool(16, window=window)
    cache, greedy = pool.open(range(20), reserve=100)[0], []
    with pytest.raises(CacheOverflowError):
        for _ in range(16):
            greedy.append(feed(pool.open()[0], [1]))
    with pytest.raises(CacheOverflowError, match="Reserving"):
        pool.open([1], reserve=1)
    feed(cache, range(20))
    for i in range(20, 120):
        feed(cache, [i])
    assert held(cache)[-20:] == list(range(100, 120))
    del cache
    greedy.append(feed(pool.open()[0], [1]))


def test_tokens_that_differ_only_in_a_high_byte_do_not_match(target):
    pool = new_pool()
    pool.release(feed(pool.open()[0], range(40)), range(40))
    for place in (0, 15, 16, 39):
        tokens = [*range(place), place + 2**40, *range(place + 1, 45)]
        assert pool.open(tokens)[1] == place


def test_release_refuses_what_would_poison_the_index(target):
    pool = new_pool(n_layers=2)
    cache = feed(pool.open()[0], range(5), 2)
    for error, message, arguments in (
        (ValueError, "holds 5 tokens but `tokens` has 6", (cache, range(6))),
        (ValueError, "has 2 rows", (cache.fork([0, 0]), range(5))),
        (ValueError, "not come from this pool", (new_pool().open()[0], [])),
        (TypeError, "token ids", (cache, "hello")),
        (TypeError, "token ids", (cache, bytearray(40))),
        (TypeError, "token ids", (cache, mx.arange(5.0))),
        (TypeError, "64-bit token ids", (cache, [2**63] * 5)),
        (KVCacheError, "mid-step", (feed(cache.fork(), [9]), range(5))),
    ):
        with pytest.raises(error, match=message):
            pool.release(*arguments)
    assert pool.open(range(9))[1] == 0
    pool.release(cache, range(5))
    with pytest.raises(KVCacheError, match=r"consumed by Pool\.release"):
        cache.read(0)


def test_a_file_loads_into_a_pool_of_its_shape(target, tmp_path):
    options = MIXED | {"keep": 2}
    feed(KVCache(**SMALL | options), range(150), 2).save(tmp_path / "a")
    pool = new_pool(**options)
    cache = feed(KVCache.load(tmp_path / "a", pool=pool), [150], 2)
    assert held(cache) == [0, 1, *range(133, 151)]
    pool.release(cache, range(151))
    assert pool.open(range(12))[1] == 0  # The file no longer had those sliding rows.
    with pytest.raises(ValueError, match="n_layers 2 against 1"):
        KVCache.load(tmp_path / "a", pool=new_pool())
    with pytest.raises(CacheOverflowError, match="Loading"):
        KVCache.load(tmp_path / "a", pool=new_pool(8, **options))


def test_many_threads_share_one_pool(target):
    pool, errors = new_pool(60, **MIXED), []

    def work(seed):
        try:
            for turn in range(8):
                serve(pool, [*range(30), *[seed + 100] * (turn + 1), *[turn] * 20], 2)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert errors == []
    pool.clear()
    gc.collect()
    assert pages(pool) == (0, 0)


def test_a_page_table_that_no_launch_has_used_passes_to_another_thread(target, patched_tables):
    cache = new_pool().open()[0].fork([0, 0])
    assert held(cache, row=1) == []
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lambda: held(feed(cache, [7]), row=1)).result() == [7]


def test_one_thread_may_pause_in_mid_step_while_another_works(target):
    pool, started, finished = new_pool(**MIXED), threading.Event(), []
    thread = threading.Thread(
        target=lambda: (started.wait(), finished.append(serve(pool, range(9), 2)))
    )
    thread.start()
    cache = feed(pool.open()[0], [5])
    started.set()
    thread.join()
    cache.append(1, numbered([5]), -numbered([5]))
    assert finished == [0] and held(cache, 0) == held(cache, 1) == [5]


def test_forks_share_their_full_pages_until_one_goes_back_into_them(target):
    pool = new_pool()
    parent = feed(pool.open()[0], range(100))
    first, second = parent.fork(), parent.fork()
    assert pages(pool) == (7, 0)
    first.trim(70)
    feed(first, [200])
    assert pages(pool) == (8, 0)
    del parent
    assert held(second) == list(range(100))
    del second
    assert held(first) == [*range(30), 200] and pages(pool) == (2, 0)
