"""The self-test, its fallback, and `python -m kvcache check`."""

import mlx.core as mx
import pytest
from plant_kernel_faults import FAULTS, planted
from support import feed, held, new_cache

from kvcache import KVCacheError, targets
from kvcache.cli.main import main
from kvcache.targets import launcher, selftest, tuning


@pytest.fixture
def broken(automatic, monkeypatch):
    """The automatic choice loses its writes."""
    monkeypatch.setattr(automatic, "append", lambda *args: None)
    return automatic


def test_check_passes(target, capsys):
    assert main(["check"]) == 0
    printed = capsys.readouterr().out
    assert f"target  {target}" in printed and "FAIL" not in printed
    assert ("PASS  forced ordering races" in printed) == (target != "ops")


def test_check_fails_on_lost_writes(broken, capsys):
    assert main(["check"]) == 1
    assert "FAIL  forced ordering races: a read after a delayed write" in capsys.readouterr().out


def test_an_automatic_target_warns_once_and_falls_back(broken):
    with pytest.warns(
        RuntimeWarning, match='failed its self-test.*Falling back to "ops"'
    ) as caught:
        first, second = new_cache(), new_cache()
    assert len(caught) == 1 and first.target == second.target == "ops"
    assert held(feed(first, [1])) == [1]


def test_a_named_target_raises(broken):
    with pytest.raises(KVCacheError, match="failed its self-test"):
        new_cache(target=broken.name)


def test_a_kernel_that_does_not_compile_falls_back(broken, monkeypatch):
    monkeypatch.delattr(broken, "append")
    monkeypatch.setattr(launcher, "assemble", lambda *args: ("", "no such statement;"))
    with pytest.warns(RuntimeWarning, match="compile"):
        assert new_cache().target == "ops"


@pytest.mark.parametrize(
    "fault", ["sums are not rescaled", "every lane gets the same query columns"]
)
def test_a_subtly_wrong_kernel_is_never_used(automatic, fault):
    with planted(FAULTS[fault]), pytest.warns(RuntimeWarning, match="fused attention is off"):
        assert new_cache().target == "ops"


@pytest.mark.parametrize(
    "options",
    [
        {"head_dim": 3, "value_dim": 1},
        {"head_dim": 16, "key_bits": 4, "value_bits": 4, "dtype": mx.float16},
        {"head_dim": 48, "value_dim": 16, "n_kv_heads": 1, "paged": True},
    ],
    ids=["not fused", "coarse", "latent"],
)
def test_sound_kernels_pass_on_the_smallest_shapes(kernels, restart, options):
    assert new_cache(**options).target == kernels


def test_an_absent_target_is_refused():
    absent = "metal" if mx.cuda.is_available() else "cuda"
    with pytest.raises(ValueError, match=f'"{absent}" target is not available'):
        new_cache(target=absent)


def test_launches_that_skip_the_ticket_are_caught(kernels, monkeypatch):
    """By the emulator's bookkeeping, which covers every test; on a GPU, by the forced race."""
    if mx.metal.is_available():
        pytest.skip("Metal's barriers cover all buffers, so an unchained launch may still wait")
    chained = launcher.Launch.run

    def unchained(self, inputs, *allocations):
        for allocation in allocations:
            allocation.ticket = launcher.first_ticket()
        return chained(self, inputs, *allocations)

    monkeypatch.setattr(launcher.Launch, "run", unchained)
    with pytest.raises((AssertionError, selftest.SelfTestFailure), match=r"skipped|delayed"):
        selftest.check_ordering(targets.untested(None), repeats=20)


def test_the_self_test_leaves_the_random_state_alone(kernels, restart):
    mx.random.seed(1)
    wanted = mx.random.uniform().item()
    mx.random.seed(1)
    new_cache()
    assert mx.random.uniform().item() == wanted


def test_an_append_is_one_launch_on_the_callers_own_arrays(emulated, monkeypatch):
    cache, seen, run = new_cache(), [], emulated.Kernel.__call__
    keys, values = (mx.ones((1, 3, 2, 16), mx.bfloat16).swapaxes(1, 2) for _ in range(2))

    def watching(self, *, inputs, **options):
        seen.append(
            (self.definition["ensure_row_contiguous"], inputs[1] is keys, inputs[2] is values)
        )
        return run(self, inputs=inputs, **options)

    monkeypatch.setattr(emulated.Kernel, "__call__", watching)
    cache.append(0, keys, values)
    assert seen == [(False, True, True)]


@pytest.mark.parametrize("lengths", [[5000], [512 * i for i in range(17)], [9000] * 5, [700] * 99])
def test_splits_cover_each_row_and_fill_the_gpu_once(lengths):
    size, splits, n_launched = tuning.split_history(tuning.CUDA, lengths, per_split=8, simdgroups=4)
    assert splits == [max(1, -(-n // size)) for n in lengths]
    assert 36 <= sum(splits) <= n_launched <= max(66, len(lengths))
