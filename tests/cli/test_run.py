"""`kvcache run`."""

import importlib
import json
import re
import sys
from types import SimpleNamespace

import pytest
from local_server import save_tiny_model
from mlx_lm import utils

from kvcache import KVCache
from kvcache.cli.main import main

WORDS = " ".join(f"w{(7 * i + 3) % 90}" for i in range(20))
QUIET = "--verbose", "False", "--max-tokens", "8"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    del settings["auto_map"]  # mlx-lm's benchmark would look for the code that it names.
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


@pytest.fixture
def run(capsys, monkeypatch):
    """Gives what was printed, and the options of each KVCache that took a step."""
    used, prepare = {}, KVCache.prepare

    def watched(cache, *args, **kwargs):
        if cache.capacity > 16:  # The probe's are no larger.
            used[repr(cache.options)] = cache.options | {"pooled": cache.pool is not None}
        return prepare(cache, *args, **kwargs)

    def call(*arguments):
        used.clear()
        status, (out, err) = main(["run", *arguments]), capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, used=list(used.values()))

    monkeypatch.setenv("KVCACHE_TARGET", "ops")
    monkeypatch.setattr(KVCache, "prepare", watched)
    return call


@pytest.fixture
def stock(capsys, monkeypatch):
    def call(name, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", [name, *arguments])
            importlib.import_module(f"mlx_lm.{name}").main()
        return capsys.readouterr().out

    return call


def test_generate_prints_what_mlx_lm_does_and_the_report_apart(run, stock, model):
    flags = "--model", model, "--prompt", WORDS, "--temp", "1", "--seed", "3", *QUIET
    result = run("generate", *flags, "--max-bytes", "1MB", "--rollback", "5")
    assert result.out == stock("generate", *flags) and len(result.out.split()) == 8
    assert "kvcache: 2 layers" in result.err
    assert [(cache["pooled"], cache["rollback"]) for cache in result.used] == [(True, 5)]
    assert importlib.import_module("mlx_lm.generate").load is utils.load


def test_a_draft_model_is_attached_with_rollback_for_its_tokens(run, stock, model, tmp_path):
    flags = "--model", model, "--prompt", WORDS, *QUIET, "--max-tokens", "22"
    draft = "--draft-model", str(save_tiny_model(tmp_path, "llama")), "--num-draft-tokens", "20"
    result = run("generate", *flags, *draft, "--max-bytes", "1MB")
    assert result.out == stock("generate", *flags) and "for the draft model" in result.err
    assert {(cache["pooled"], cache["rollback"]) for cache in result.used} == {
        (True, 20),
        (False, 20),
    }


def test_cache_prompt_writes_a_file_that_generate_goes_on_from(run, stock, model, tmp_path):
    def flags(name):
        return "--model", model, "--prompt-cache-file", str(tmp_path / f"{name}.safetensors")

    ask = "--prompt", "w5 w6", "--ignore-chat-template", *QUIET
    stock("cache_prompt", *flags("theirs"), "--prompt", WORDS)
    wanted = stock("generate", *flags("theirs"), *ask)
    assert run("cache_prompt", *flags("ours"), "--prompt", WORDS).used
    ours, theirs = (run("generate", *flags(name), *ask) for name in ("ours", "theirs"))
    assert ours.out == theirs.out == wanted and ours.used
    assert "mlx-lm's own cache" in theirs.err and "own cache" not in ours.err
    refused = run("generate", *flags("ours"), *ask, "--key-bits", "8")
    assert refused.status == 2 and "not saved with --key-bits 8" in refused.err
    run("cache_prompt", *flags("small"), "--prompt", WORDS, "--key-bits", "8", "--value-bits", "8")
    assert "with --kv-bits 4" in run("generate", *flags("small"), *ask, "--kv-bits", "4").err
    assert "Cannot read" in run("generate", *flags("missing"), *ask).err


@pytest.mark.parametrize("name", ["gemma3_text", "lfm2"])
def test_generate_reuses_a_prompt_from_disk(run, stock, tmp_path, name):
    start = " ".join([WORDS] * 15)
    flags = "--model", str(save_tiny_model(tmp_path / "model", name)), *QUIET
    disk = "--disk", str(tmp_path / "prompts")
    assert "reused 0 of 303" in run("generate", *flags, *disk, "--prompt", f"{start} w8").err
    second = run("generate", *flags, *disk, "--prompt", f"{start} w9")
    assert int(re.search(r"reused (\d+) of 303", second.err)[1]) >= 301 - 16
    assert second.out == stock("generate", *flags, "--prompt", f"{start} w9")


def test_a_reply_that_is_stopped_keeps_its_prompt(run, model, tmp_path, monkeypatch):
    module = importlib.import_module("mlx_lm.generate")
    flags, whole = (
        ("--model", model, "--prompt", WORDS, "--disk", str(tmp_path)),
        module.stream_generate,
    )

    def stopped(*args, **kwargs):
        yield next(whole(*args, **kwargs))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, "stream_generate", stopped)
        run("generate", *flags, *QUIET)
    assert "reused 21 of 22" in run("generate", *flags, *QUIET).err


def test_chat(run, stock, model, monkeypatch):
    ui, said = importlib.import_module("mlx_lm.chat").ChatUI, []
    lines = iter([WORDS, "w9", "r", "w9", "q"] * 2)
    monkeypatch.setattr(ui, "prompt", lambda self: next(lines))
    monkeypatch.setattr(ui, "stream_token", lambda self, text: said.append(text))
    flags = "--model", model, "--max-tokens", "3"
    assert run("chat", *flags, "--max-bytes", "1MB").used[0]["pooled"]
    stock("chat", *flags)
    assert len(said) == 18 and said[:9] == said[9:]


def test_benchmark(run, model):
    sizes = "-p", "12", "-g", "2", "-b", "2", "-n", "1"
    result = run("benchmark", "--model", model, *sizes, "--key-bits", "8", "--value-bits=4")
    assert "Averages" in result.out
    assert [(cache["key_bits"], cache["value_bits"]) for cache in result.used] == [(8, 4)]


def test_evaluate_says_what_to_install(run, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    monkeypatch.delitem(sys.modules, "mlx_lm.evaluate", raising=False)
    assert 'pip install "mlx-lm[evaluate]"' in run("evaluate", "--model", model).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "one of generate, chat"),
        (("lora",), "not 'lora'"),
        (("generate", "--kv-bits", "6"), "must be 8, 4"),
        (("generate", "--kv-bits", "8", "--max-bytes", "1MB"), "--key-bits 8 --value-bits 8"),
        (("generate", "--draft-model", "x", "--rollback", "1"), "cover the 3 draft tokens"),
        (("generate", "--disk-bytes", "1GB"), "that --disk names"),
        (("generate", "--prompt-cache-file", "x", "--max-bytes", "1MB"), "with --max-bytes"),
        (("generate", "--prompt-cache-file", "x", "--draft-model", "y"), "with --draft-model"),
        (("cache_prompt", "--prompt", "a", "--prompt-cache-file", "no/x"), "no folder no"),
        (("benchmark", "--disk", "x"), "Leave --disk out"),
        (("generate", "--disk", "x", "--draft-model", "y"), "not go with --draft-model"),
        (("generate", "--disk", "x", "--max-kv-size", "99"), "--window 99 --keep 4"),
    ],
)
def test_mistakes_are_refused_before_a_model_is_loaded(run, tmp_path, arguments, message):
    result = run(*arguments, *["--model", str(tmp_path)] * bool(arguments))
    assert result.status == 2 and message in result.err


def test_an_overflow_ends_with_its_message(run, model):
    result = run("generate", "--model", model, "--prompt", WORDS, "--capacity", "18")
    assert result.status == 2 and "of 18 tokens" in result.err


def test_help_lists_both_sets_of_flags(run, capsys):
    assert "cache_prompt" in run("--help").out
    with pytest.raises(SystemExit):
        main(["run", "generate", "--help"])
    printed = capsys.readouterr().out
    assert "--max-bytes" in printed and "--max-tokens" in printed
