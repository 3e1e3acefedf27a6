"""Starting and stopping the server, and what each flag means."""

import importlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from unittest import mock

import mlx.core as mx
import pytest
from chat_models import Puppeteer
from local_server import HOST, ROOT, finish, server_process
from serving import served, tokens

from kvcache.cli.main import main

ENDLESS = 90_000


def test_with_no_flags_a_pool_grows_on_demand_and_one_line_says_so(saved, caplog):
    with served(saved(num_hidden_layers=4, head_dim=16)) as client:
        small = client.pool_bytes()
        client.ask(tokens(2100), 1)
        assert small < client.pool_bytes() < 8 * 2**20 < client.at_rest()["budget_bytes"]
        assert client.get("/health") == (200, '{"status": "ok"}')
        assert client.get("/nowhere")[0] == 404
    assert sum("a pool that grows on demand, up to" in line for line in caplog.messages) == 1


@pytest.mark.parametrize("name", ["plamo3"])
def test_a_model_that_cannot_be_pooled_still_serves(saved, check, caplog, name):
    folder, prompts = saved(name), [tokens(5), tokens(6, 1)]
    with served(folder) as client:
        started = client.together(*[(prompt, 2, {}) for prompt in prompts])
        for prompt, connection in zip(prompts, started, strict=True):
            reply = check(folder, prompt, finish(connection), 2)
        assert client.ask([*prompt, *reply.tokens, 3], 1).reused >= 6
    assert "no pool" in caplog.text


@pytest.mark.parametrize(
    ("name", "flags", "reason"),
    [
        ("plamo3", ["--max-bytes", "8MB"], "cannot be honoured"),
        ("llama", ["--max-bytes", "100"], "max_bytes"),
        ("llama", ["--kv-bits", "3"], "--kv-bits"),
        ("llama", ["--prefill-step-size", "0"], "--prefill-step-size"),
        ("llama", ["--temp", "-1"], "temperature"),
        ("llama", ["--api-key", ""], "--api-key"),
        ("llama", ["--disk-bytes", "1GB"], "--disk"),
        ("llama", ["--adapter-path", "/no/such/folder"], "/no/such/folder"),
    ],
)
def test_a_refused_option_ends_the_command_with_its_reason(
    saved, capsys, monkeypatch, name, flags, reason
):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(["serve", "--model", str(saved(name)), "--port", "0", *flags]) == 2
    assert reason in capsys.readouterr().err


def test_a_missing_private_name_says_which_version_to_install(saved, capsys, monkeypatch):
    monkeypatch.delattr("mlx_lm.utils._download")
    assert main(["serve", "--model", str(saved())]) == 2
    error = capsys.readouterr().err
    assert "utils._download" in error and "pip install mlx-lm==" in error


def test_kv_bits_quantizes_the_model_and_its_draft_and_keeps_batching(saved):
    folder = saved()
    with served(folder, "--kv-bits", 8) as client:
        long = client.start(tokens(5), ENDLESS)
        client.when({"requests running": 1})
        assert len(client.ask(tokens(20)).tokens) == 8
        long.close()
        assert len(client.ask(tokens(20), draft_model=str(folder)).tokens) == 8
        pools = client.models.budget.active.values()
        assert [pool.options["key_bits"] for pool in pools] == [8, 8]


def test_quantized_kv_start_keeps_the_first_tokens_exact(saved, check):
    folder, prompt = saved(), tokens(10)
    with served(folder, "--kv-bits", 4, "--quantized-kv-start", 20) as client:
        check(folder, prompt, client.ask(prompt, 10, logprobs=True), 10)
        late = client.ask(prompt, 30, logprobs=True)
    with pytest.raises(AssertionError, match=r"off by|less likely"):
        check(folder, prompt, late, 30)


@pytest.mark.parametrize(("size", "reused"), [(0, [0, 0, 0, 0]), (1, [0, 29, 0, 0])])
def test_prompt_cache_size(saved, size, reused):
    with served(saved(), "--prompt-cache-size", size) as client:
        assert [client.ask(tokens(30, seed), 1).reused for seed in (0, 0, 1, 0)] == reused


@pytest.mark.parametrize("flags", [[], ["--reserve", 16]], ids=["pooled", "contiguous"])
def test_prompt_cache_bytes_limits_what_is_stored_and_not_what_runs(saved, check, flags):
    with served(saved(), "--prompt-cache-bytes", 100_000, *flags) as client:
        check(saved(), tokens(400), client.ask(tokens(400)))
        assert [client.ask(tokens(30, 1), 1).reused for _ in range(2)] == [0, 29]
        assert 0 < client.at_rest()["bytes cached"] <= 100_000


def test_the_flags_for_requests_and_templates(saved, check):
    template = "{{ first }} {% for m in messages %}{{ m.content }} {% endfor %}"
    flags = ["--chat-template", template, "--chat-template-args", '{"first": "w9"}']
    with served(saved(), "--max-tokens", 3, *flags) as client:
        body = {"messages": [{"role": "user", "content": "w4 w5"}], "logprobs": True}
        for path in ("/chat/completions", "/v1/chat/completions"):
            check(saved(), [9, 4, 5], finish(client.send(body, path)), 3)


def test_the_help_is_one_and_is_about_this_server(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    text = capsys.readouterr().out
    assert text.count("usage:") == 1 and "batching" not in text
    with pytest.raises(SystemExit), mock.patch("sys.argv", ["server", "--help"]):
        importlib.import_module("mlx_lm.server").main()
    theirs = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.M))
    assert len(theirs) > 20 and theirs <= set(re.findall(r"--[\w-]+", text))


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ([], (0, 0)),
        (["--generation-config"], (1, 20)),
        (["--generation-config", "--temp", 0.5], (0.5, 20)),
    ],
)
def test_sampling_comes_from_the_models_file_only_when_asked(chatty, flags, wanted):
    with served(chatty("glm"), *flags) as client:
        heard = Puppeteer(client.server.engine, chatty("glm"), "glm").heard
        for more in ({}, {"temperature": 0, "top_k": 3}):
            client.chat([{"role": "user", "content": "a"}], 1, **more)
    given = [(each.request.sampling.temperature, each.request.sampling.top_k) for each in heard]
    assert given == [wanted, (0, 3)]


def test_a_model_without_a_template_gets_mlx_lms_plain_one(chatty, tmp_path):
    from mlx_lm.server import convert_chat

    shutil.copytree(chatty("glm"), tmp_path, dirs_exist_ok=True)
    settings = json.loads((path := tmp_path / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"chat_template": None}))
    messages = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
    with served(tmp_path, "--use-default-chat-template") as client:
        heard = Puppeteer(client.server.engine, tmp_path, "glm").heard
        for roles in (None, {"user": "Q: ", "assistant": "A: "}):
            client.chat(messages, 1, role_mapping=roles)
            assert heard[-1].prompt == convert_chat(messages, roles)


def test_a_restart_reuses_what_a_signal_flushed_to_disk(saved, check, tmp_path):
    folder, history, wanted = saved("lfm2"), tokens(600), 0
    flags = ["--model", folder, "--disk", tmp_path, "--disk-bytes", "50MB"]
    for number in (signal.SIGTERM, signal.SIGINT):
        with server_process(*flags, stderr=subprocess.PIPE, text=True) as (client, process):
            reply = check(folder, history, client.ask(history, logprobs=True))
            assert reply.reused == client.metrics()["reused_tokens_total disk"] == wanted
            cut_short = client.start(tokens(4, 1), ENDLESS)
            client.when({"requests running": 1})
            process.send_signal(number)
            assert finish(cut_short).status == 503
            log = process.communicate(timeout=60)[1]
            assert process.returncode == 0 and "Traceback" not in log
        assert not wanted or f"{wanted} of them from disk" in log
        wanted = len(history) + 7
        history = history + reply.tokens + tokens(300, 2)
    with served(*flags[1:]) as client:
        assert check(folder, history, client.ask(history, logprobs=True)).reused == wanted


@pytest.mark.skipif(mx.cuda.is_available(), reason="the ring backend runs on the CPU")
def test_two_ranks_serve_one_sharded_model(saved, check, tmp_path):
    with socket.socket() as a, socket.socket() as b:
        for listener in (a, b):
            listener.bind((HOST, 0))
        hosts = [[f"{HOST}:{listener.getsockname()[1]}"] for listener in (a, b)]
    (tmp_path / "hosts.json").write_text(json.dumps(hosts))
    first, second = ({"MLX_HOSTFILE": str(tmp_path / "hosts.json"), "MLX_RANK": r} for r in "01")
    # Ranks compile the same functions at the same moment, and MLX does not lock its files.
    first["TMPDIR"] = os.path.join(tempfile.gettempdir(), f"kvcache-tests-rank-0-{os.getuid()}")
    os.makedirs(first["TMPDIR"], 0o700, exist_ok=True)
    flags, prompts = ["--model", str(saved()), "--max-bytes", "80KiB"], [tokens(30), tokens(9, 1)]
    command = [sys.executable, "-m", "kvcache", "serve", *flags]
    other = subprocess.Popen(command, cwd=ROOT, env=os.environ | second | {"HF_HUB_OFFLINE": "1"})
    try:
        with server_process(*flags, env=first) as (client, process):
            leaving = client.start(tokens(5, 2), ENDLESS)
            client.when({"requests running": 1})
            leaving.close()
            hot = {"temperature": 2, "logprobs": True}
            for prompt, connection in [(p, client.start(p, 12, **hot)) for p in prompts]:
                check(saved(), prompt, finish(connection), 12, greedy=False)
            assert check(saved(), prompts[0], client.ask(prompts[0])).reused == 29
            assert len(client.ask(prompts[1], 3, n=2, **hot).tokens) == 6
            first, again = (client.ask(prompts[0], 4, seed=7, **hot) for _ in range(2))
            assert check(saved(), prompts[0], first, 4, greedy=False).tokens == again.tokens
            process.terminate()
            assert (process.wait(60), other.wait(60)) == (0, 0)
    finally:
        other.kill()
