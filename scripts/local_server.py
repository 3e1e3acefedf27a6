"""Tiny models on disk, a server for them on a loopback port, and a check of what it answers."""

import argparse
import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
import tiny_models
from mlx.utils import tree_flatten
from mlx_lm.utils import load
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, models, pre_tokenizers

from kvcache.cli import serve
from kvcache.server.serving import Server

ROOT = Path(__file__).parent.parent
HOST = "127.0.0.1"
PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
TEMPLATE = "{% for m in messages %}w1 {{ m.content }} {% endfor %}w1"
# One layer of each kind, since a step's time goes by its layers. A token has 1,024 bytes in llama.
_SHALLOW = {
    **{
        name: {"num_hidden_layers": 2, "head_dim": 32}
        for name in ("llama", "gemma3_text", "qwen3_5")
    },
    "lfm2": {"num_hidden_layers": 2, "num_attention_heads": 2},
}


def save_tiny_model(folder: Path, name: str = "gemma3_text", seed: int = 0, **changes: Any) -> Path:
    """Its words are w0 to w95, and it never stops by itself."""
    folder.mkdir(exist_ok=True)
    changes = {"max_position_embeddings": 100_000} | _SHALLOW.get(name, {}) | changes
    if kinds := tiny_models.config(name, **changes).get("layer_types"):
        changes["layer_types"] = kinds[: changes.get("num_hidden_layers")]
    weights = dict(tree_flatten(tiny_models.build(name, seed, **changes).parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(tiny_models.config(name, **changes)))
    known = {f"w{i}": i for i in range(tiny_models.VOCABULARY)} | {"<end>": tiny_models.VOCABULARY}
    tokenizer = Tokenizer(models.WordLevel(known, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        # Without this, transformers puts a class of its own choice in for Qwen's. It is never run.
        "auto_map": {"AutoTokenizer": [None, "unused.Tokenizer"]},
        "eos_token": "<end>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def text_of(tokens: list[int]) -> str:
    return " ".join(f"w{token}" for token in tokens)


@dataclass
class Reply:
    status: int
    body: Any
    """The last JSON object that came."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    reused: int | None = None
    finish_reason: str | None = None

    @property
    def error(self) -> str:
        error = self.body.get("response", self.body).get("error") or ""
        return error if isinstance(error, str) else error["message"]


class Client:
    def __init__(self, port: int) -> None:
        self.port = port

    def send(self, body: Any, path: str = "/v1/completions") -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(HOST, self.port, timeout=300)
        connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
        return connection

    def start(self, prompt: list[int], max_tokens: Any = 8, **more: Any) -> Any:
        usage = {"stream_options": {"include_usage": True}}
        return self.send({"prompt": text_of(prompt), "max_tokens": max_tokens} | usage | more)

    def ask(self, prompt: list[int], max_tokens: Any = 8, **more: Any) -> Reply:
        return finish(self.start(prompt, max_tokens, **more))

    def chat(self, messages: Any, max_tokens: int = 8, **more: Any) -> Reply:
        body = {"messages": messages, "max_tokens": max_tokens} | more
        return finish(self.send(body, "/v1/chat/completions"))

    def start_chat(self, protocol: str, text: str, n_tokens: int, **more: Any) -> Any:
        """One message of a user's, in any of PATHS."""
        history, limit = [{"role": "user", "content": text}], "max_tokens"
        body: dict[str, Any] = {"messages": history, "stream_options": {"include_usage": True}}
        if protocol == "responses":
            body, limit = {"input": history}, "max_output_tokens"
        return self.send(body | {limit: n_tokens} | more, PATHS[protocol])

    def get(self, path: str) -> tuple[int, str]:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=60)) as link:
            link.request("GET", path)
            response = link.getresponse()
            return response.status, response.read().decode()

    def metrics(self) -> dict[str, float]:
        """Such as {"pauses_total": 2, "bytes live": 4096}."""
        return {
            " ".join([sample.name.removeprefix("kvcache_"), *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
        }

    def when(self, wanted: dict[str, float], seconds: float = 60) -> dict[str, float]:
        """The metrics, once they have these values."""
        deadline = time.monotonic() + seconds
        while not wanted.items() <= (now := self.metrics()).items():
            if time.monotonic() > deadline:
                raise TimeoutError(f"Wanted {wanted}, but got { {k: now.get(k) for k in wanted} }")
            time.sleep(0.02)
        return now

    def at_rest(self) -> dict[str, float]:
        return self.when({f"requests {state}": 0 for state in ("waiting", "paused", "running")})


def finish(connection: http.client.HTTPConnection) -> Reply:
    with contextlib.closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    lines = [text]
    if response.getheader("Content-type") == "text/event-stream":
        lines = [line[5:] for line in text.splitlines() if line.startswith("data: {")]
    events = [json.loads(line) for line in lines]
    reply, words = Reply(response.status, events[-1]), ""
    for event in events:
        whole = event.get("response", event)
        if usage := whole.get("usage"):
            details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
            reply.reused = details["cached_tokens"] if details else usage["cache_read_input_tokens"]
        blocks = [
            block for item in [whole, *whole.get("output", ())] for block in item.get("content", ())
        ]
        if event.get("type") == "content_block_delta":
            blocks = [event["delta"]]
        words += "".join(block.get("text", "") for block in blocks)
        for choice in event.get("choices", ()):
            reply.finish_reason = choice["finish_reason"] or reply.finish_reason
            message = choice.get("message") or choice.get("delta") or {}
            words += " " * (choice["index"] > 0 and "usage" in event)
            words += choice.get("text") or message.get("content") or ""
            reply.logprobs += [x["logprob"] for x in choice.get("logprobs", {}).get("content", ())]
    reply.tokens = [int(word[1:]) for word in words.split() if re.fullmatch(r"w\d+", word)]
    return reply


class Uncached:
    """The model with no cache at all: one pass over a prompt and its reply."""

    def __init__(self, folder: Path, adapter: Path | None = None) -> None:
        self.model = load(str(folder), adapter_path=adapter and str(adapter))[0]

    def fault(self, prompt: list[int], reply: Reply, greedy: bool = True, **inputs: Any) -> str:
        """What is wrong with a reply, or nothing. Only rounding may decide a near tie."""
        if not reply.tokens:
            return f"no tokens, but {reply.status} {reply.body}"
        logits = self.model(mx.array([prompt + reply.tokens[:-1]]), **inputs)[0, len(prompt) - 1 :]
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        chosen = logprobs[mx.arange(len(reply.tokens)), mx.array(reply.tokens)]
        if greedy and not (gap := (logprobs.max(axis=-1) - chosen).max().item()) < 1e-3:
            return f"a token is {gap:.4f} less likely than the best"
        if (
            reply.logprobs
            and not (off := abs(chosen - mx.array(reply.logprobs)).max().item()) < 1e-3
        ):
            return f"a log probability is off by {off:.4f}"
        return ""


@contextlib.contextmanager
def server_thread(*flags: Any) -> Iterator[Server]:
    """The server in this process, once it is healthy."""
    serve.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args([*map(str, ["--host", HOST, "--port", 0, *flags])])
    server = Server(serve.engine_settings(args), serve.server_config(args))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        while thread.is_alive() and not server.healthy:
            time.sleep(0.005)
        if not server.healthy:
            raise RuntimeError("The server did not start.")
        yield server
        if not thread.is_alive():
            raise RuntimeError("The server's engine died.")
    finally:
        server.stop()
        thread.join(60)


def pause(server: Server) -> None:
    """As a user who reads the reply: until all has been computed ahead."""
    deadline = time.monotonic() + 300
    while not (server.lookahead.rested and server.engine.rested.is_set()):
        if time.monotonic() > deadline:
            raise TimeoutError("The server does not come to rest.")
        time.sleep(0.01)


@contextlib.contextmanager
def server_process(*flags: Any, **popen: Any) -> Iterator[tuple[Client, subprocess.Popen]]:
    """`python -m kvcache serve`, once it is healthy. It never looks for a model online."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        client = Client(probe.getsockname()[1])
    command = [sys.executable, "-m", "kvcache", "serve", "--host", HOST, "--port", client.port]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | popen.pop("env", {})
    process = subprocess.Popen([*map(str, [*command, *flags])], cwd=ROOT, env=environment, **popen)
    try:
        while True:
            if process.poll() is not None:
                raise RuntimeError(f"The server exited with status {process.returncode}.")
            with contextlib.suppress(OSError):
                if client.get("/health")[0] == 200:
                    break
            time.sleep(0.1)
        yield client, process
    finally:
        process.kill()
        process.wait()
