"""Real coding agents, each through a session of several turns with tool calls against the server.

The model is tiny, has a family's real chat template, and says what a script tells it to. BIN has
the agents' commands from npm, and TEMPLATES a FAMILY.jinja from each model's own repository. So
that an agent can reach nothing but the server, this runs only where loopback is the one network:

    unshare -n sh -c 'ip link set lo up && python scripts/run_agents.py BIN TEMPLATES OUT'

OUT gets each agent's session, for benchmarks/replay.py.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil
from chat_models import Call, Puppeteer, Speech, scripts_as_drafts
from local_server import HOST, server_thread
from sessions import Session, Step, for_family, perfect, save_replaying_model

from kvcache.server import history
from kvcache.server.exchange import Exchange

KEY, CONTEXT = "local", 65536
SOURCE = Path(textwrap.__file__).read_text(encoding="utf-8")
QUESTIONS = "What does 0.py do?", "Now look at 1.py.", "And at 2.py. Then sum it all up."


class Setup(NamedTuple):
    files: dict[str, str]
    environment: dict[str, str]
    first: list[str]
    """The arguments before the first question."""
    later: list[str]
    read: Callable[[str], Call]
    change: Callable[[str, str], Call]


def pi(api: str, port: int) -> Setup:
    url = f"http://{HOST}:{port}" + "/v1" * api.startswith("openai")
    model = {"id": "local", "reasoning": True, "contextWindow": CONTEXT}
    provider = {"baseUrl": url, "api": api, "apiKey": KEY, "models": [model]}
    flags = ["--provider", "kvcache", "--model", "local", "--print"]
    return Setup(
        {".pi/agent/models.json": json.dumps({"providers": {"kvcache": provider}})},
        {"PI_OFFLINE": "1", "PI_TELEMETRY": "0", "PI_SKIP_VERSION_CHECK": "1"},
        flags,
        ["--continue", *flags],
        lambda path: ("read", {"path": path, "limit": 60}),
        lambda path, text: ("write", {"path": path, "content": text}),
    )


def opencode(port: int) -> Setup:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"http://{HOST}:{port}/v1", "apiKey": KEY},
        "models": {"local": {"limit": {"context": CONTEXT, "output": 16384}}},
    }
    config = {"model": "kvcache/local", "provider": {"kvcache": provider}, "share": "disabled"}
    switches = "AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"
    return Setup(
        {".config/opencode/opencode.json": json.dumps(config)},
        {"OPENCODE_PURE": "1"} | {f"OPENCODE_DISABLE_{name}": "1" for name in switches},
        ["run"],
        ["run", "--continue"],
        lambda path: ("read", {"filePath": path, "limit": 60}),
        lambda path, text: ("write", {"content": text, "filePath": path}),
    )


def codex(port: int) -> Setup:
    config = f"""
        model = "local"
        model_provider = "kvcache"
        model_context_window = {CONTEXT}
        web_search = "disabled"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        otel = {{ exporter = "none", metrics_exporter = "none" }}
        features = {{ plugins = false, apps = false }}

        [model_providers.kvcache]
        name = "kvcache"
        base_url = "http://{HOST}:{port}/v1"
        env_key = "KVCACHE_API_KEY"
    """
    return Setup(
        {".codex/config.toml": textwrap.dedent(config)},
        {"KVCACHE_API_KEY": KEY},
        ["exec", "--skip-git-repo-check"],
        ["exec", "--skip-git-repo-check", "resume", "--last"],
        lambda path: ("exec_command", {"cmd": f"head -60 {path}", "login": False}),
        lambda path, text: ("exec_command", {"cmd": f"wc <<'END'\n{text}END", "login": False}),
    )


AGENTS: dict[str, Callable[[int], Setup]] = {
    "pi chat": lambda port: pi("openai-completions", port),
    "pi messages": lambda port: pi("anthropic-messages", port),
    "pi responses": lambda port: pi("openai-responses", port),
    "opencode chat": opencode,
    "codex responses": codex,
}


def script(setup: Setup, turn: int, work: Path) -> list[Speech]:
    def words(n_characters: int, start: int) -> str:
        return " ".join(SOURCE[turn * 1500 + start :][:n_characters].split())

    written = SOURCE[9000 + turn * 500 :][:500] + "\n"
    return [
        Speech(words(400, 0), "I will read it.", [setup.read(f"{work}/{turn}.py")]),
        Speech(words(300, 400), "", [setup.change(f"{work}/new{turn}.py", written)]),
        Speech(words(200, 700), f"Turn {turn} is done. {words(300, 900)}", []),
    ]


def converse(command: str, setup: Setup, puppeteer: Puppeteer, family: str) -> list[Speech]:
    """Raises unless the agent makes every request of the script, and prints every answer."""
    said: list[Speech] = []
    with tempfile.TemporaryDirectory() as folder:
        (work := Path(folder).resolve() / "work").mkdir()
        files = {f"work/{i}.py": SOURCE[i * 3000 :][:3000] for i in range(len(QUESTIONS))}
        for name, text in (setup.files | files).items():
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        environment = {"HOME": folder, "PATH": "/usr/local/bin:/usr/bin:/bin"} | setup.environment
        for turn, question in enumerate(QUESTIONS):
            puppeteer.script = [for_family(each, family) for each in script(setup, turn, work)]
            said += puppeteer.script
            done = subprocess.run(
                [command, *(setup.later if turn else setup.first), question],
                cwd=work,
                env=environment | {"PWD": str(work)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=300,
            )
            if done.returncode or puppeteer.script or f"Turn {turn} is done." not in done.stdout:
                raise RuntimeError(f"Turn {turn} failed:\n{done.stdout}\n{done.stderr[-3000:]}")
    return said


def session_of(query: Any, said: list[Speech]) -> Session:
    """From the agent's last request. Its replies are the script's, whatever the agent sent back."""
    messages, replies = history.plain(query.messages, query.separator), iter(said)
    first = next(i for i, message in enumerate(messages) if message["role"] != "system")
    steps = [Step([], [], next(replies))]
    for message in messages[first:]:
        if message["role"] == "assistant":
            steps.append(Step([], [], next(replies)))
        else:
            (steps[-1].results if message["role"] == "tool" else steps[-1].said).append(
                message["content"]
            )
    system = "\n\n".join(message["content"] for message in messages[:first])
    return Session(system, [tool["function"] for tool in query.tool_use.tools], steps)


class AgentPuppeteer(Puppeteer):
    """Agents also ask for a title, with no tools. Such requests are kept apart."""

    def speech_for(self, request: Any) -> Speech | str | None:
        return super().speech_for(request) if request.namespace else Speech("So.", "A title")


def run(name: str, commands: Path, port: int, puppeteer: Puppeteer, family: str) -> Any:
    """The session, and how many tokens were computed for each of its requests."""
    exchanges, begin = [], Exchange.__init__

    def noting(exchange: Exchange, query: Any, *more: Any) -> None:
        begin(exchange, query, *more)
        if query.tool_use.tools:
            query.body.cache_salt = name
            exchanges.append((query, exchange))

    with mock.patch.object(Exchange, "__init__", noting):
        said = converse(str(commands / name.split()[0]), AGENTS[name](port), puppeteer, family)
    usages = [exchange.usage() for _, exchange in exchanges]
    return session_of(exchanges[-1][0], said), [each.n_prompt - each.n_cached for each in usages]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("bin", "templates", "out"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--families", nargs="+", default=["qwen", "gemma", "glm", "gpt_oss"])
    args = parser.parse_args()
    if [name for name, state in psutil.net_if_stats().items() if state.isup] != ["lo"]:
        sys.exit("Run this in a network namespace that has only loopback. See --help.")
    args.out.mkdir(exist_ok=True)
    for family in args.families:
        with tempfile.TemporaryDirectory() as folder:
            model = save_replaying_model(Path(folder), family, args.templates)
            flags = ["--model", model, "--generation-config", "--api-key", KEY]
            flags += ["--capacity", CONTEXT, "--no-compute-ahead"]  # or counts would follow timing
            with server_thread(*flags) as server, scripts_as_drafts():
                puppeteer = AgentPuppeteer(server.engine, model, family)
                for name in args.agents:
                    session, computed = run(name, args.bin, server.port, puppeteer, family)
                    least = [need.n_new for need in perfect(session, model, family)]
                    print(
                        f"{name}, {family}: {len(computed)} requests computed {sum(computed):,} "
                        f"tokens, and a perfect cache {sum(least):,}; after the first request "
                        f"{sum(computed[1:]):,} and {sum(least[1:]):,}",
                        flush=True,
                    )
                    if not (path := args.out / f"{name.split()[0]}.json").exists():
                        path.write_text(json.dumps(session))


if __name__ == "__main__":
    main()
