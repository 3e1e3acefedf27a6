"""No variant of a kernel runs before it has passed a test, and warming leaves none for later."""

import warnings

import mlx.core as mx
import pytest
import tiny_models
from plant_kernel_faults import FAULTS, PLAIN, planted
from support import new_cache

from kvcache import KVCacheError, capture
from kvcache.lm.driver import Copies, Driver
from kvcache.step import crossover
from kvcache.step.warm import warm
from kvcache.targets import launcher, race, selftest, variants
from kvcache.targets.kernels import KernelTarget

SINKS = mx.array([3.0, 4.0, 5.0, 6.0], mx.bfloat16)


@pytest.fixture(autouse=True)
def no_races(monkeypatch):
    monkeypatch.setattr(race, "run", lambda *args: 0.5)
    monkeypatch.setattr(crossover, "_race", lambda *args: 65)


def arrays(n_tokens):
    heads = enumerate((4, 2, 2))
    return [
        mx.random.normal((1, h, n_tokens, 16), mx.bfloat16, key=mx.random.key(i)) for i, h in heads
    ]


def with_sinks(step, *inputs):
    return step.attend(0, *inputs, sinks=SINKS)


def stepped(cache, forward, n_tokens=3):
    step = cache.prepare(n_tokens)
    out = forward(step, *arrays(n_tokens))
    step.commit()
    return out


@pytest.mark.sweep
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("forward", [with_sinks, capture], ids=["plain", "captured"])
def test_calls_that_need_a_wrong_variant_gather(automatic, paged, forward):
    forward = capture(with_sinks) if forward is capture else forward
    with planted(FAULTS["the sink is dropped"]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours, stock = new_cache(paged), new_cache(paged, target="ops")
        for n_tokens in 3, 3, 1:
            got, wanted = stepped(ours, forward, n_tokens), stepped(stock, with_sinks, n_tokens)
            assert mx.allclose(got, wanted, atol=0.01)
    assert ours.target == automatic.name
    assert len(caught) == 1 and "sinks) failed its self-test" in str(caught[0].message)


def test_calls_that_need_a_variant_that_does_not_compile_gather(automatic, monkeypatch):
    ours, stock = new_cache(), new_cache(target="ops")
    assemble = launcher.assemble
    monkeypatch.setattr(
        launcher,
        "assemble",
        lambda name, *more: (
            ("", "no such statement;") if name == "attend" else assemble(name, *more)
        ),
    )
    with pytest.warns(RuntimeWarning, match="(?s)compile.*gather instead"):
        assert mx.allclose(stepped(ours, with_sinks), stepped(stock, with_sinks), atol=0.01)


@pytest.mark.parametrize("paged", [False, True])
def test_a_named_target_refuses_a_wrong_variant_and_goes_on(automatic, paged):
    with planted(FAULTS["the sink is dropped"]):
        ours, stock = new_cache(paged, target=automatic.name), new_cache(paged, target="ops")
        for _ in range(2):
            with pytest.raises(KVCacheError, match=r'sinks\) failed its self-test.*target="ops"'):
                ours.attend(0, *arrays(1), sinks=SINKS)
            assert not ours.mid_step and ours.offsets == stock.offsets
            assert mx.allclose(ours.attend(0, *arrays(1)), stock.attend(0, *arrays(1)), atol=0.01)


@pytest.mark.parametrize(
    "fault", ["a gather screens nothing", "a gather takes a new token from storage"]
)
def test_a_wrong_gather_bars_only_the_layers_that_use_it(automatic, fault):
    with planted(FAULTS[fault]):
        assert new_cache().target == automatic.name
        with pytest.warns(RuntimeWarning, match="is off by"):
            assert new_cache(window=8).target == "ops"


@pytest.mark.parametrize(
    "fault", ["a spare split does not return", "the last split returns as a spare one"]
)
def test_only_the_spare_splits_of_a_rounded_grid_return_at_once(emulated, fault):
    """Not on a GPU, where a spare split that runs could take the process down."""
    target = KernelTarget("metal")
    with planted(FAULTS[fault]), pytest.raises(selftest.SelfTestFailure):
        selftest.check_attention(target, PLAIN.variant(target))


def test_a_variant_is_tested_once_on_a_machine_even_under_capture(automatic, restart, monkeypatch):
    tested, check = [], selftest.check_attention
    monkeypatch.setattr(selftest, "check_attention", lambda *a: tested.append(a[1]) or check(*a))
    for _ in range(2):
        restart()
        cache, captured = new_cache(), capture(with_sinks)
        for _ in range(2):
            stepped(cache, captured)
            assert captured.reason == ""
    assert [variant.sinks for variant in tested] == [None, mx.bfloat16]


def test_an_earlier_device_error_is_not_taken_for_a_failed_test(automatic, monkeypatch):
    def dropped():
        raise RuntimeError("The command buffer failed.")

    cache = new_cache()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="command buffer"):
        patch.setattr(mx, "synchronize", dropped)
        cache.attend(0, *arrays(1))
    cache.trim(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        cache.attend(0, *arrays(1))


@pytest.fixture
def launched(automatic, monkeypatch):
    """The kernels that this process has launched. They only give zeros, and no check objects."""
    found = set()

    def build(cuda, name, defines, *_):
        def launch(output_shapes, output_dtypes, **_):
            found.add((name, *defines.items()))
            return [*map(mx.zeros, output_shapes, output_dtypes)]

        return launch

    monkeypatch.setattr(variants, "build_kernel", build)
    monkeypatch.setattr(selftest, "expect", lambda *args, **options: None)
    monkeypatch.setattr(selftest, "expect_near", lambda *args, **options: None)
    return found


@pytest.mark.parametrize(
    ("name", "options", "pool"),
    [
        ("llama", {}, None),
        ("llama", {"key_bits": 8, "value_bits": 4}, {"max_bytes": "4MB"}),
        ("qwen3_5", {}, {"max_bytes": "4MB"}),
        ("llama", {"key_bits": 4, "value_bits": 4, "recent": 8}, None),
        ("gpt_oss", {}, {"max_bytes": "4MB"}),
        ("gemma2", {}, None),
        ("gemma4_text", {}, None),
        ("deepseek_v3", {}, {"max_bytes": "4MB"}),
    ],
)
def test_after_warming_short_calls_compile_nothing(launched, restart, name, options, pool):
    def of_layers():
        return {kernel for kernel in launched if kernel[0] != "transfer"}

    model = tiny_models.build(name)
    for _ in range(2):  # The second process remembers the passes, and must compile all the same.
        restart()
        launched.clear()
        driver = Driver(model, options, pool, Copies(0))
        try:
            line = warm(lambda: driver.new_cache().forward(mx.array([[1]]), n_logits=0))  # noqa: B023
            warmed, cache = of_layers(), driver.new_cache()
            for n_tokens in (1, 2, 3, 5, 8, 9, 13, 17, 25, 33, 64, 1, 2):
                cache.forward(mx.ones((1, n_tokens), mx.uint32), n_logits=0)
        finally:
            driver.close()
        assert of_layers() == warmed
    n_variants = sum(kernel[0] == "attend" for kernel in warmed)
    # The second process has launched nothing but what it warmed.
    assert line.startswith(f"Warmed {n_variants} variants of attention for calls of 1 to 64 tokens")


@pytest.mark.parametrize(
    ("heads", "dim", "most"), [((32, 8), 128, 10), ((16, 2), 256, 10)], ids=["Llama 3", "Qwen3.5"]
)
def test_real_shapes_need_few_variants(automatic, monkeypatch, launched, heads, dim, most):
    cache = new_cache(paged=True, n_kv_heads=heads[1], head_dim=dim)
    queries, keys = (mx.zeros((1, n, 1, dim), mx.bfloat16) for n in heads)
    assert int(warm(lambda: cache.attend(0, queries, keys, keys)).split()[1]) <= most


def test_warming_says_what_failed(launched, monkeypatch):
    monkeypatch.setattr(selftest, "check_attention", lambda _, variant: 1 / variant.inline)
    cache = new_cache()
    with pytest.warns(RuntimeWarning):
        assert "2 more failed the self-test" in warm(lambda: cache.attend(0, *arrays(1)))
    cache = new_cache(target="ops")
    assert "no attention kernel" in warm(lambda: cache.attend(0, *arrays(1)))
