"""What a pool's bytes buy, and when it takes them."""

import random

import mlx.core as mx
import pytest
from engine import Engine, planned, text
from support import active_memory, assert_counts_agree, assert_same_bits
from sweeps import sized

from kvcache import CacheOverflowError, KVCache, Pool
from kvcache.spec.layout import Layout
from kvcache.spec.retention import n_blocks
from kvcache.storage.geometry import Geometry

GIB = 2**30


def mixed(pattern, times):
    windows, heads, dims = zip(*pattern * times, strict=True)
    shape = {"window": list(windows), "n_kv_heads": list(heads), "head_dim": list(dims)}
    return {"n_layers": len(windows), **shape}


MODELS = {
    "Qwen3.6-27B": mixed([(None, 4, 256)], 16),
    "Qwen3.5-35B-A3B": mixed([(None, 2, 256)], 10),
    "Gemma 4 31B": mixed([(1024, 16, 256)] * 5 + [(None, 4, 512)], 10),
    "a small Gemma 4": mixed([(1024, 8, 256)] * 5 + [(None, 2, 512)], 1),
    "gpt-oss-20b": mixed([(128, 8, 64), (None, 8, 64)], 12),
    "GLM-4.7-Flash": mixed([(None, 1, 512)], 47) | {"value_dim": 64},
    "Llama 3 8B": mixed([(None, 8, 128)], 32),
}
FORMATS = [
    {},
    {"dtype": mx.float32},
    *({"key_bits": k, "value_bits": v} for k, v in [(8, 8), (4, 4), (8, 4), (None, 4), (8, None)]),
]


def share_held(options, n_tokens):
    """Of the tokens for which `plan` asks some bytes, the share that a pool of those holds."""
    layout = Layout(**options)
    max_bytes = layout.nbytes(n_tokens)
    geometry = Geometry(layout, max_bytes, 2**33)
    left, per_block = max_bytes // geometry.page_bytes, 0
    for spec, n_pages in zip(layout.kinds, geometry.block_pages, strict=True):
        if spec.retention.bounded:
            left -= n_pages * (n_blocks(spec.retention.slots(0)) + 1)
        else:
            per_block += n_pages
    return left // per_block * 16 / n_tokens


@pytest.mark.parametrize("model", MODELS)
def test_a_pool_holds_nine_tenths_of_what_plan_gives(model):
    for record_format in FORMATS:
        for n_tokens in (16_384, 131_072):
            assert share_held(MODELS[model] | record_format, n_tokens) >= 0.9, record_format


def odd_shape(rng):
    kinds = [
        (rng.choice([None, 40]) if i else None, rng.randint(1, 9), 64 * rng.randint(1, 8))
        for i in range(rng.randint(1, 3))
    ]
    return mixed([kind for kind in kinds for _ in range(rng.randint(1, 7))], 1)


def test_odd_shapes_waste_under_a_tenth_too():
    rng = random.Random(0)
    for _ in range(150):
        options = odd_shape(rng) | rng.choice(FORMATS)
        assert share_held(options, 16_384) >= 0.9, options


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_a_real_pool_takes_that_many_tokens(bits):
    options = MODELS["a small Gemma 4"] | {"key_bits": bits, "value_bits": bits, "target": "ops"}
    options |= {"window": [64] * 5 + [None], "head_dim": [64] * 5 + [128]}
    shape = {name: value for name, value in options.items() if name != "target"}
    cache = Pool(**options, max_bytes=Layout(**shape).nbytes(4096)).open()[0]
    with pytest.raises(CacheOverflowError):
        for _ in range(4200 // 64):
            for layer in range(6):
                x = mx.zeros((1, options["n_kv_heads"][layer], 64, options["head_dim"][layer]))
                cache.append(layer, x, x)
    assert cache.offsets[0] >= 0.9 * 4096


def test_rows_of_odd_shapes_do_not_overlap(target):
    rng, pieces = random.Random(1), set()
    for _ in range(sized(4, 12) if target == "ops" else sized(1, 2)):
        kinds = [(None, rng.randint(1, 7), 64), (rng.choice([None, 40]), rng.randint(1, 5), 64)]
        options = mixed([kinds[0]] * rng.randint(1, 3) + [kinds[1]] * rng.randint(1, 5), 1)
        options |= {"key_bits": rng.choice([None, 8]) if target == "ops" else None}
        pool, plain = Pool(**options, max_bytes=2**22), KVCache(**options, batch_size=2)
        pieces |= {packing.piece_tokens for packing in pool._arenas.geometry.packings}
        paged = pool.open()[0].fork([0, 0])
        for n in (37, 1, 5, 30):
            for layer, heads in enumerate(options["n_kv_heads"]):
                q, k, v = mx.random.normal((3, 2, heads, n, 64), mx.bfloat16)
                got, wanted = (cache.attend(layer, q, k, v) for cache in (paged, plain))
                assert mx.allclose(got, wanted, atol=0.03)
        for layer in range(options["n_layers"]):
            assert_same_bits(*(mx.concatenate(cache.read(layer)) for cache in (paged, plain)))
    assert target != "ops" or min(pieces) < 16


@pytest.fixture
def mac(monkeypatch):
    def pretend(working_set, buffer):
        info = {"memory_size": 16 * GIB, "max_recommended_working_set_size": working_set}
        monkeypatch.setattr(mx, "device_info", lambda: info | {"max_buffer_length": buffer})

    return pretend


def test_limits_follow_the_recommended_working_set(mac):
    mac(11 * GIB, 8 * GIB)
    shape = MODELS["Llama 3 8B"] | {"target": "ops"}
    for make in (
        lambda: Pool(**shape, max_bytes=15 * GIB),
        lambda: Pool(**shape, max_bytes=15 * GIB, grow=True),
        lambda: KVCache(**shape, capacity=15 * 8192),
    ):
        with pytest.raises(ValueError, match=r"needs 15.*working set of 11"):
            make()
    assert Pool(**shape, max_bytes=10 * GIB, grow=True).nbytes < 2**24


@pytest.mark.parametrize("kind", [{"windows": [None] * 8}, {"windows": [32] * 5 + [None] * 3}])
def test_a_pool_may_be_larger_than_the_largest_buffer(mac, kind):
    mac(11 * GIB, 2**20)
    engine = Engine(2**22, **kind, target="ops")
    assert max(a.buffer.nbytes for a in engine.pool._arenas.allocations) <= 2**20
    assert engine.serve(text(0, 3000)) == 0 and engine.serve(text(0, 3001)) == 3000


@pytest.mark.sweep
@pytest.mark.parametrize("n_layers", [2, 16])
def test_growth_holds_at_most_a_tenth_extra_and_clear_gives_it_back(target, n_layers):
    before, budget = active_memory(), 2**25
    engine = Engine(budget, windows=[None] * n_layers, heads=[32 // n_layers] * n_layers, grow=True)
    pool, sizes = engine.pool, set()
    assert pool.nbytes <= budget / 8
    live = engine.feed(pool.open()[0], text(99, 100))
    for seed in range(18):
        mx.reset_peak_memory()
        cache = engine.feed(pool.open()[0], text(seed, 1000), chunk=100)
        pool.release(cache, text(seed, 1000))
        assert mx.get_peak_memory() - before <= 1.1 * pool.nbytes + 2**20
        assert pool.nbytes == budget or not pool.stats()["evictions"]
        sizes.add(pool.nbytes)
    assert len(sizes) > 1 and max(sizes) == budget and engine.serve(text(17, 1001)) == 1000
    late = engine.feed(pool.open()[0], text(98, 100))
    pool.clear()
    assert active_memory() - before <= budget / 8
    engine.check(engine.feed(late, text(98, 130)), text(98, 130))
    engine.check(live, text(99, 100))


@pytest.mark.parametrize("grow", [False, True])
def test_the_budget_can_be_changed_while_caches_run(target, grow):
    engine = Engine(planned(4000), grow=grow)
    pool = engine.pool
    for seed in range(3):
        engine.serve(text(seed, 1000))
    live = engine.feed(pool.open()[0], text(9, 500))
    with pytest.raises(CacheOverflowError, match="Release them first"):
        pool.max_bytes = planned(400)
    pool.max_bytes = planned(1600)
    assert pool.nbytes == pool.max_bytes == planned(1600)
    assert [pool.lookup(text(seed, 1001)).n_reused for seed in (0, 2)] == [0, 1000]
    pool.max_bytes = planned(8000)
    engine.check(engine.feed(live, text(9, 6000)), text(9, 6000))
    assert engine.serve(text(2, 1001)) == 1000
    assert_counts_agree(pool)
