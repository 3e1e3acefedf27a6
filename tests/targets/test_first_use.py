"""What runs before a machine's first cache, and what is remembered of it."""

import json
import warnings
from dataclasses import replace

import mlx.core as mx
import pytest
from support import feed, held, new_cache

from kvcache import KVCache, KVCacheError, targets
from kvcache.cli.main import main
from kvcache.spec.versions import TESTED, is_tested
from kvcache.targets import memo, race, selftest, selftest_sparse, sources, timing, tuning


@pytest.fixture
def ran(automatic, monkeypatch):
    """The checks and races that were started. Each check passes, and the kernels win each race."""
    log = []
    checks = {
        selftest: ("storage", "attention", "recent", "ordering", "copies"),
        selftest_sparse: ("taking", "chosen", "choosing"),
    }
    for module, kinds in checks.items():
        for name in (f"check_{kind}" for kind in kinds):
            monkeypatch.setattr(module, name, lambda *args, name=name, **options: log.append(name))
    monkeypatch.setattr(race, "run", lambda *args: log.append("race") or 0.5)
    return log


FIRST_USE = ["check_ordering", "check_storage", "check_attention", "race"]


def failing(*args):
    raise selftest.SelfTestFailure("a planted failure")


def test_a_second_process_launches_nothing_for_its_first_cache(emulated, restart):
    emulated.launches.clear()
    new_cache()
    assert {"append", "attend", "merge", "gather", "transfer"} <= set(emulated.launches)
    restart()
    emulated.launches.clear()
    assert new_cache().target == "metal" and emulated.launches == []


def test_a_pass_holds_for_one_format_and_placement(ran, restart):
    new_cache()
    restart()
    new_cache()
    assert ran == FIRST_USE
    for options in ({"head_dim": 32}, {"dtype": mx.float16}, {"paged": True}):
        ran.clear()
        new_cache(**options)
        assert ran.count("check_storage") == ran.count("check_attention") == 1


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (memo, "device_name", "Apple M9"),
        (memo.platform, "version", "Darwin Kernel Version 99"),
        (memo, "mlx_version", TESTED["mlx"][0] + ".0"),
        (memo, "source_digest", "edited"),
    ],
)
def test_a_change_of_circumstances_outdates_passes_and_races(
    ran, restart, monkeypatch, owner, name, value
):
    new_cache()
    restart()
    monkeypatch.setattr(owner, name, lambda: value)
    new_cache()
    assert ran == 2 * FIRST_USE


def test_the_digest_follows_every_header(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "FOLDER", tmp_path)
    (tmp_path / "include").mkdir()
    digests = set()
    for text in ("int a;", "int b;"):
        (tmp_path / "include" / "sweep.h").write_text(text)
        digests.add(memo.source_digest.__wrapped__())
    assert len(digests) == 2


def test_a_failure_is_not_remembered(ran, restart, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="planted"):
        patch.setattr(selftest, "check_storage", failing)
        assert "planted failure" in new_cache().target_reason
    restart()
    assert new_cache().target != "ops"


def test_ctrl_c_is_neither_a_pass_nor_a_failure(ran, monkeypatch):
    def interrupted(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(selftest, "check_storage", interrupted)
        new_cache()
    assert new_cache().target != "ops" and ran == FIRST_USE


def test_check_trusts_no_pass_and_a_failure_withdraws_them(ran, restart, monkeypatch):
    new_cache()
    with monkeypatch.context() as patch:
        patch.setattr(selftest, "check_ordering", failing)
        assert main(["check"]) == 1
    restart()
    ran.clear()
    new_cache()
    assert ran == FIRST_USE


def _with_answer(data):
    return json.dumps(json.loads(data) | {"answer": 9.0}).encode()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: bytes(len(data)),
        lambda data: b"\xff\xfe\xfd",
        lambda data: b"[1]",
        lambda data: b"[" * 4000,
        _with_answer,
    ],
)
def test_a_damaged_memory_is_made_again(ran, restart, damage):
    new_cache()
    for path in memo.folder().rglob("*.json"):
        path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        restart()
        assert new_cache().target != "ops"
    assert ran == 2 * FIRST_USE


@pytest.mark.filterwarnings("error")
def test_an_unwritable_memory_costs_one_self_test_per_process_and_no_race(ran, restart):
    memo.folder().parent.write_text("a file, where the folder should be")
    for _ in range(2):
        restart()
        assert new_cache().target == new_cache().target != "ops"
    assert ran == 2 * FIRST_USE[:-1]


@pytest.mark.parametrize(
    ("system", "variables", "wanted"),
    [
        ("darwin", {"XDG_CACHE_HOME": "/x"}, "/home/Library/Caches/kvcache/devices"),
        ("linux", {"XDG_CACHE_HOME": ""}, "/home/.cache/kvcache/devices"),
        ("linux", {"XDG_CACHE_HOME": "/x"}, "/x/kvcache/devices"),
        ("darwin", {memo.FOLDER_VARIABLE: "~/my café"}, "/home/my café/devices"),
    ],
)
def test_the_folder_is_the_systems_own(monkeypatch, system, variables, wanted):
    monkeypatch.setattr(memo.sys, "platform", system)
    for name, value in ({"HOME": "/home", memo.FOLDER_VARIABLE: ""} | variables).items():
        monkeypatch.setenv(name, value)
    assert str(memo.folder()) == wanted


def test_the_tested_range_is_closed_and_numeric():
    oldest, newest = TESTED["mlx"]
    assert is_tested("mlx", oldest) and is_tested("mlx", newest)
    for version in ("0.4.0", newest + "0", "1.0.0", newest + ".dev20260101+1a2b3c", "unknown"):
        assert not is_tested("mlx", version)


def test_an_untested_mlx_gets_the_whole_self_test_and_one_warning(
    ran, automatic, restart, monkeypatch
):
    monkeypatch.setattr(memo, "mlx_version", lambda: "9.0.0")
    for check in selftest.whole(automatic).values():
        check()
    for n_checks in (len(ran) + len(FIRST_USE[:-1]), 0):
        restart()
        ran.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert new_cache().target == new_cache().target == automatic.name
        assert len(caught) == 1 and "not on 9.0.0" in str(caught[0].message)
        assert sum(name != "race" for name in ran) == n_checks


def test_on_an_untested_mlx_any_failure_bars_the_kernels(ran, automatic, monkeypatch):
    monkeypatch.setattr(selftest, "check_copies", failing)
    assert new_cache().target == automatic.name
    monkeypatch.setattr(memo, "mlx_version", lambda: "9.0.0")
    with pytest.warns(RuntimeWarning) as caught:
        assert new_cache().target == "ops"
    assert "planted failure" in str(caught[-1].message)
    with pytest.raises(KVCacheError, match="planted failure"):
        new_cache(target=automatic.name)


def test_a_clear_loss_takes_ops_and_says_so(ran, automatic, restart, monkeypatch):
    monkeypatch.setattr(race, "run", lambda *args: ran.append("race") or 1.6)
    for _ in range(2):
        restart()
        cache = new_cache()
        assert cache.target == "ops" and held(feed(cache, [1, 2])) == [1, 2]
        assert "1.6 times as long" in cache.fork().target_reason
    assert cache.quantized(8, 8).target == automatic.name
    for options in ({"target": automatic.name}, {"paged": True}, {"key_bits": 8, "head_dim": 64}):
        assert new_cache(**options).target == automatic.name
    assert ran.count("race") == 1


def test_a_narrow_loss_keeps_the_kernels(ran, automatic, monkeypatch):
    monkeypatch.setattr(race, "run", lambda *args: 1.1)
    assert new_cache().target == automatic.name and new_cache().target_reason == ""


@pytest.fixture
def short_race(automatic, monkeypatch):
    """The real race, on a clock that each step moves by the next of its target's costs."""
    for name, value in (("_LEAST_TOKENS", 16), ("_MOST_TOKENS", 16), ("_STEPS", 1), ("_ROUNDS", 2)):
        monkeypatch.setattr(race, name, value)
    costs, now, step = {}, [0.0], timing.CacheSide.step

    def timed(side, arrays):
        now[0] += costs[side._cache.target].pop(0)
        return step(side, arrays)

    monkeypatch.setattr(timing.CacheSide, "step", timed)
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    return costs


@pytest.mark.parametrize(
    ("costs", "loses"),
    [([99, 1, 1], False), ([2] * 6, True), ([2, 2, 2, 1, 1, 1], False)],
    ids=["slow to compile", "slow", "slow for a moment"],
)
def test_the_race_times_steady_decoding(automatic, short_race, costs, loses):
    short_race.update({automatic.name: list(costs), "ops": [1] * 6})
    mx.random.seed(1)
    wanted = mx.random.uniform().item()
    mx.random.seed(1)
    assert (new_cache(n_layers=2, window=[8, None]).target == "ops") == loses
    assert short_race[automatic.name] == [] and mx.random.uniform().item() == wanted


def test_a_latent_cache_races_on_latent_attention(automatic, short_race):
    short_race.update({automatic.name: [2] * 6, "ops": [1] * 6})
    cache = new_cache(n_layers=2, n_kv_heads=1, head_dim=48, value_dim=16)
    assert cache.target == "ops" and all(layer.latent for layer in race.course(cache._layout)[0])


def test_with_no_room_to_race_the_kernels_stay_for_good(
    automatic, restart, short_race, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(race, "free_memory", lambda: 0)
        assert new_cache().target == automatic.name
    restart()
    short_race.update({automatic.name: [2] * 6, "ops": [1] * 6})
    assert new_cache().target == automatic.name
    targets.raced(automatic, new_cache()._layout, KVCache, again=True)
    assert new_cache().target == "ops"


def test_a_race_is_small_whatever_the_model():
    gemma = KVCache(
        n_layers=60,
        n_kv_heads=[16, 16, 16, 16, 16, 4] * 10,
        head_dim=[256, 256, 256, 256, 256, 512] * 10,
        window=[1024, 1024, 1024, 1024, 1024, None] * 10,
        reserve=1,
        target="ops",
    )
    layers, n_tokens = race.course(gemma._layout)
    assert [layer.spec.heads for layer in layers] == [16, 16, 16, 16, 16, 4]
    assert 2**27 < timing.held_bytes([layer.spec for layer in layers], n_tokens) <= 192 * 2**20


def test_a_tuning_outlives_an_update_of_mlx_but_not_of_the_kernels(
    ran, automatic, restart, monkeypatch
):
    default, best, *_ = tuning.candidates(automatic.name)
    assert targets.adopt(automatic.name, best)
    for name, wanted in (("mlx_version", best), ("source_digest", default)):
        restart()
        monkeypatch.setattr(memo, name, lambda: TESTED["mlx"][0] + ".0")
        for paged in (False, True):
            assert new_cache(paged=paged)._store.target.tuning == wanted


def test_a_tuning_that_is_no_candidate_is_ignored(ran, automatic, restart):
    targets.adopt(automatic.name, replace(automatic.tuning, simdgroups=0))
    restart()
    assert new_cache()._store.target.tuning == automatic.tuning


def test_a_tuning_that_fails_the_self_test_gives_way_to_the_default(ran, automatic, monkeypatch):
    targets.adopt(automatic.name, tuning.candidates(automatic.name)[1])
    monkeypatch.setattr(
        selftest, "check_storage", lambda target, _: target is automatic or failing()
    )
    assert new_cache()._store.target.tuning == automatic.tuning
