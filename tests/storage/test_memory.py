"""Memory is what `nbytes` says, and stays that way."""

import mlx.core as mx
import pytest
from support import active_memory, feed, held, new_cache, numbered

from kvcache import CacheOverflowError
from kvcache.storage.contiguous import rung

MIB = 2**20
WIDE = {"n_kv_heads": 2, "head_dim": 128}  # 1 KiB per token and layer


def wide(n_tokens):
    x = mx.ones((1, 2, n_tokens, 128), mx.bfloat16)
    mx.eval(x)
    return x


def test_nbytes_is_what_is_allocated(target):
    new_cache(**WIDE)  # The first cache of a format runs the self-test.
    before = active_memory()
    cache = new_cache(**WIDE, n_layers=3, window=[None, 1008, None], capacity=4096, batch_size=2)
    assert cache.nbytes == 2 * 9 * MIB
    assert active_memory() - before == pytest.approx(cache.nbytes, rel=0.01)
    del cache
    assert active_memory() - before < MIB / 10


def test_a_ring_keeps_its_window_plus_slack_after_a_long_prefill(target):
    cache, x = new_cache(**WIDE, window=128, reserve=1), wide(2048)
    before = active_memory()
    cache.append(0, x, x)
    mx.eval(cache.state)
    assert cache.nbytes == (128 + 16) * 1024
    assert active_memory() - before < 1.2 * cache.nbytes


@pytest.mark.parametrize("window", [None, 4096])
def test_an_append_copies_nothing_even_while_a_read_is_held(target, window):
    cache, x = new_cache(**WIDE, capacity=4200, window=window), wide(4)
    cache.append(0, wide(4096), wide(4096))
    snapshot = cache.read(0)
    mx.eval(snapshot, cache.state)
    before = active_memory()
    mx.reset_peak_memory()
    cache.append(0, 2 * x, 2 * x)
    mx.eval(cache.state)
    assert mx.get_peak_memory() - before < MIB / 4
    assert snapshot[0].max().item() == 1


def test_growth_takes_at_most_one_layer_extra(target):
    cache, x = new_cache(**WIDE, n_layers=8, reserve=512, capacity=9000), wide(1)
    for layer in range(8):
        cache.append(layer, wide(512), wide(512))
    mx.eval(cache.state)
    others = active_memory() - cache.nbytes
    assert cache.nbytes == 4 * MIB
    mx.reset_peak_memory()
    for layer in range(8):
        cache.append(layer, x, x)
    mx.eval(cache.state)
    assert cache.nbytes == 8 * MIB
    assert mx.get_peak_memory() - others <= cache.nbytes + MIB


def test_prefill_holds_the_gathers_of_only_a_few_layers(kernels):
    n_layers, shape = 24, {"n_kv_heads": 1, "head_dim": 256, "batch_size": 16}
    cache, x = new_cache(**shape, n_layers=n_layers), mx.ones((16, 1, 16, 256), mx.bfloat16)
    for _ in range(2):
        before, out = active_memory(), x
        mx.reset_peak_memory()
        for layer in range(n_layers):
            out = cache.attend(layer, out, x, x)
        mx.eval(out)
    one_layer = 5 * x.nbytes  # 32 keys, 32 values and 16 outputs
    assert mx.get_peak_memory() - before < 10 * one_layer


def test_later_growths_take_one_layer_per_step(target):
    cache, sizes = feed(new_cache(n_layers=4, reserve=4), range(100), 4), []
    for i in range(100, 140):
        sizes.append(feed(cache, [i], 4).nbytes)
    assert sorted(set(sizes)) == [128 * 128 * n for n in (4, 5, 6, 7, 8)]
    assert held(cache, 3) == list(range(140))


def test_growth_uses_few_sizes_and_wastes_little():
    assert len({rung(n) for n in range(256, 2**17, 50)}) == 22
    assert all(n <= rung(n) <= 1.25 * n for n in range(8192, 2**17, 50))


def test_endless_generation_stops_at_the_stated_limit(target):
    cache = new_cache(capacity=100, reserve=1)
    with pytest.raises(CacheOverflowError, match="holds 100 of 100 tokens"):
        for i in range(200):
            feed(cache, [i])
    assert cache.nbytes == 100 * 128


def test_appending_without_ever_reading_runs_in_constant_memory(target):
    # The second layer is never written, so no step ends and nothing else evaluates the first.
    cache = new_cache(n_layers=2, window=8)
    before, most = active_memory(), 0
    for i in range(10_000 if target == "ops" else 2000):
        x = mx.array([[[[float(i % 100)] * 16]] * 2], mx.bfloat16)
        cache.append(0, x, -x)
        most = max(most, mx.get_active_memory() - before)
    assert most < 64 * 1024
    assert held(cache) == list(range(92, 100))


def test_a_layer_larger_than_4_gib(kernels):
    if mx.default_device() != mx.gpu or mx.device_info().get("memory_size", 2**40) < 20 * 2**30:
        pytest.skip("needs a GPU with memory to spare")
    cache = new_cache(capacity=2**23, batch_size=5)
    assert cache.nbytes == 5 * 2**30
    feed(cache, range(5), lengths=[1, 2, 3, 4, 5])
    x = numbered([9], 5)
    means = cache.attend(0, 0 * x, x, -x)[:, 1, 0, 0].tolist()
    assert means == pytest.approx([-(sum(range(n)) + 9) / (n + 1) for n in range(1, 6)], rel=0.01)
    assert held(cache.fork([4])) == [0, 1, 2, 3, 4, 9]
