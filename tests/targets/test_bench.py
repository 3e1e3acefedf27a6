"""`python -m kvcache bench`, on sizes that say nothing about speed."""

import json
import re

import mlx.core as mx
import pytest
from support import new_cache

from kvcache import targets
from kvcache.cli import bench
from kvcache.cli.bench import tuner, work
from kvcache.cli.bench.stock import StockSide
from kvcache.cli.main import main
from kvcache.step import crossover
from kvcache.step.warm import warm
from kvcache.targets import memo, race, selftest, timing, tuning

PLAIN = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "hidden_size": 64,
    "intermediate_size": 64,
    "vocab_size": 64,
    "rms_norm_eps": 1e-5,
}
SLIDING = PLAIN | {
    "head_dim": 64,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 24,
}
LATENT = PLAIN | {
    "model_type": "deepseek_v3",
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
QUICK = ["--seconds", "0", "--context", "64"]


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return str(tmp_path)

    return save


def table(printed, first_title="Work"):
    lines = printed[printed.index(f"| {first_title} |") :].split("\n\n")[0].splitlines()
    header, rule, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in lines)
    assert {len(row) for row in (rule, *rows)} == {len(header)}
    return {row[0]: row[1:] for row in rows}


@pytest.mark.parametrize(
    ("config", "layers", "n_rows"),
    [
        (SLIDING, "1 sliding of 2 x 64 over 24 tokens, 1 global of 2 x 64; 4 query heads", 9),
        (LATENT, "2 latent of 1 x (32 + 8); 4 query heads", 7),
    ],
)
def test_a_config_alone_gives_a_report(saved, capsys, config, layers, n_rows):
    assert main(["bench", saved(config), "--target", "ops", *QUICK]) == 0
    printed = capsys.readouterr().out
    assert layers in printed and f"MLX {mx.__version__}" in printed
    rows = table(printed)
    assert len(rows) == n_rows and "1 new token on 64, in a pool" in rows
    assert all(re.fullmatch(r"\d+\.\d\dx", row[2]) for row in rows.values())


@pytest.mark.parametrize(("config", "n_new"), [(PLAIN, 5), (SLIDING, 5), (LATENT, 1)])
def test_both_sides_do_the_same_work(saved, config, n_new):
    layers = work.read_model(saved(config)).layers(2)
    sides = StockSide(layers, 0, 2 * n_new), work.Work(0, n_new).side(layers, "ops")
    for factor in (1, -0.5):
        arrays = [[x * factor for x in layer] for layer in timing.inputs(layers, n_new)]
        stock, ours = (side.step(arrays)[0] for side in sides)
        assert mx.abs(stock).max() > 0.3 and mx.allclose(stock, ours, atol=0.04).item()


def test_the_columns_are_per_layer_and_above_one_is_a_win(saved, capsys, monkeypatch):
    monkeypatch.setattr(timing, "take_turns", lambda *args: [[6e-6, 6e-6, 1.0], [2e-6] * 3])
    main(["bench", saved(PLAIN), "--target", "ops", *QUICK])
    # 64 tokens of 2 heads of 2 x 16 x 2 bytes, in a microsecond.
    assert table(capsys.readouterr().out)["1 new token on 64"] == ["3", "1", "3.00x", "8.2"]


def test_a_row_that_fails_leaves_the_others(saved, capsys, monkeypatch):
    def refuse(**options):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(work, "Pool", refuse)
    assert main(["bench", saved(PLAIN), "--target", "ops", *QUICK]) == 1
    printed = capsys.readouterr().out
    assert [row[1] for row in table(printed).values()].count("failed") == 1
    assert "out of memory" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--context", "8"], "must be from 64"),
        (["--context", "64k"], r"needs 6\S* GiB .* Use --context 10922 or less"),
        (["--tune", "--target", "ops"], "no kernels to tune"),
        (["./no/such/folder"], "no file or folder"),
    ],
)
def test_what_cannot_be_timed_is_refused(capsys, monkeypatch, flags, message):
    monkeypatch.setattr(work, "free_memory", lambda: 2**30)
    assert main(["bench", *flags]) == 2
    assert re.search(message, capsys.readouterr().err)


def test_absurd_query_heads_are_refused(saved, capsys):
    config = PLAIN | {"model_type": "unheard of", "num_attention_heads": 10**9}
    assert main(["bench", saved(config)]) == 2
    assert "`num_attention_heads`" in capsys.readouterr().err


def test_the_default_context_shrinks_to_fit(monkeypatch):
    monkeypatch.setattr(work, "_on_gpu", lambda: True)
    for free, wanted in ((2**30, 8192), (2**36, 65536)):
        monkeypatch.setattr(work, "free_memory", lambda free=free: free)
        assert work.longest_context(work.read_model(None), None) == wanted


@pytest.fixture
def staged(automatic, monkeypatch):
    """Real caches on a clock. A tuning's turns take the times listed, the last for ever, or 1."""
    times = {}

    def cost(side):
        own = times.get(side._cache._store.target.tuning, [1])
        return own.pop(0) if len(own) > 1 else own[0]

    for name in ("check_storage", "check_attention", "check_ordering"):
        monkeypatch.setattr(selftest, name, lambda *args: None)
    monkeypatch.setattr(timing, "take_turns", lambda sides, *args: [[cost(s)] for s in sides])
    monkeypatch.setattr(race, "run", lambda *args: 0.5)
    monkeypatch.setattr(crossover, "_race", lambda *args: 65)
    monkeypatch.setattr(bench, "works", lambda *args: [])
    monkeypatch.setattr(tuner, "_works", lambda context: [work.Work(1)])
    return times


def test_tune_remembers_the_fastest(automatic, staged, saved, restart, capsys):
    default, good, best, *_ = tuning.candidates(automatic.name)
    staged.update({good: [0.8], best: [0.5]})
    assert main(["bench", saved(PLAIN), "--tune", *QUICK]) == 0
    printed, title = capsys.readouterr().out, tuner.describe(best, default)
    assert table(printed, "Tuning")[title] == ["2.00x"] and f"tuning: {title}" in printed
    restart()
    assert new_cache()._store.target.tuning == best

    staged.clear()
    main(["bench", saved(PLAIN), "--tune", *QUICK])
    restart()
    assert new_cache()._store.target.tuning == default


@pytest.mark.parametrize("times", [[0.99], [0.5, 1]], ids=["narrow", "lucky"])
def test_tune_keeps_the_default_without_a_clear_gain(automatic, staged, saved, capsys, times):
    staged[tuning.candidates(automatic.name)[1]] = list(times)
    main(["bench", saved(PLAIN), "--tune", *QUICK])
    assert "No tuning clearly beat" in capsys.readouterr().out
    assert targets.tuned(automatic) is automatic


def test_tune_never_takes_a_tuning_that_is_wrong(automatic, staged, saved, capsys, monkeypatch):
    default, wrong, *_ = tuning.candidates(automatic.name)
    staged[wrong] = [0.1]

    def check(target, case):
        assert target.tuning != wrong

    monkeypatch.setattr(selftest, "check_storage", check)
    main(["bench", saved(PLAIN), "--tune", *QUICK])
    assert table(capsys.readouterr().out, "Tuning")[tuner.describe(wrong, default)] == ["failed"]
    assert targets.tuned(automatic) is automatic


def test_tune_says_when_it_cannot_save(staged, saved, capsys):
    memo.folder().parent.write_text("a file, where the folder should be")
    assert main(["bench", saved(PLAIN), "--tune", *QUICK]) == 0
    assert f"could not be saved. Set ${memo.FOLDER_VARIABLE}" in capsys.readouterr().out


def test_bench_runs_the_race_again(automatic, staged, saved, restart, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(race, "run", lambda *args: 3.0)
        assert new_cache(n_layers=2).target == "ops"
    main(["bench", saved(PLAIN), *QUICK])
    assert f"outside a pool gets {automatic.name}" in capsys.readouterr().out
    restart()
    assert new_cache(n_layers=2).target == automatic.name


def test_bench_races_gathering_again(automatic, staged, saved, restart, capsys, monkeypatch):
    main(["bench", saved(PLAIN), *QUICK])
    monkeypatch.setattr(crossover, "_race", lambda target, shape, paged: 5 if paged else 7)
    main(["bench", saved(PLAIN), *QUICK])
    assert "global layers gather from 7 new tokens, in a pool from 5" in capsys.readouterr().out
    restart()
    monkeypatch.setattr(crossover, "_race", lambda *args: 99)
    cache, x = new_cache(paged=True), mx.zeros((1, 4, 1, 16), mx.bfloat16)
    assert "quicker from 5 tokens" in warm(lambda: cache.attend(0, x, x[:, :2], x[:, :2]))


def test_query_heads_that_a_config_leaves_out_are_mlx_lms(saved):
    inner = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 6}
    assert work.read_model(saved({"model_type": "gemma3", "text_config": inner})).query_heads == 8
