"""Eight agents on one 16K system prompt take three turns each, over HTTP, beside mlx_lm.server.

Both servers run with their default flags, on random weights of Llama 3.2 3B's shape. The text is
Python's standard library, and the tokenizer a byte-level BPE trained on it: nothing is downloaded.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
from harness import WARMING, K, Result, repeats, sized, unclaimed_memory
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import kvcache

AGENTS, TURNS = 8, 3
SYSTEM, MESSAGE, REPLY = sized((16 * K, 64, 32), (512, 8, 4))  # tokens
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2 if WARMING else sized(28, 1),
    "hidden_size": sized(3072, 32),
    "intermediate_size": sized(8192, 32),
    "num_attention_heads": sized(24, 2),
    "num_key_value_heads": sized(8, 1),
    "head_dim": sized(128, 16),
    "vocab_size": sized(128_256, 1000),
    "max_position_embeddings": 128 * K,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# Each with its share of the memory. mlx-lm holds a copy of the system prompt for each agent.
COMMANDS = {"kvcache serve": 0.25, "mlx_lm server": 0.75}
_LIMITED = (
    "import runpy, sys, mlx.core as mx; mx.set_memory_limit(int(sys.argv.pop(1))); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)
HOST = "127.0.0.1"


class Texts:
    """Passages of a given number of tokens, each one new."""

    def __init__(self) -> None:
        files = sorted(Path(argparse.__file__).parent.glob("*.py"))[: sized(40, 4)]
        sources = [file.read_text(encoding="utf-8") for file in files]
        self.tokenizer = tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=CONFIG["vocab_size"],
            special_tokens=["<|start|>", "<|end|>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(sources, trainer)
        self._tokens = (token for source in sources for token in tokenizer.encode(source).ids)

    def take(self, n_tokens: int) -> str:
        return self.tokenizer.decode([*itertools.islice(self._tokens, n_tokens)])

    def messages(self) -> list[list[str]]:
        return [[self.take(MESSAGE) for _ in range(TURNS)] for _ in range(AGENTS)]


def save_model(folder: Path, tokenizer: Tokenizer) -> None:
    mx.random.seed(0)
    shapes = tree_flatten(llama.Model(llama.ModelArgs.from_dict(CONFIG)).parameters())
    for number, (name, like) in enumerate(shapes):
        dtype = sized(mx.bfloat16, mx.float32)
        weight = mx.random.normal(like.shape, dtype) * 0.02 + (like.ndim == 1)
        mx.save_safetensors(str(folder / f"model-{number}.safetensors"), {name: weight})
    mx.clear_cache()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": TEMPLATE})
    )
    (folder / "config.json").write_text(json.dumps(CONFIG))


@contextlib.contextmanager
def started(name: str, folder: Path) -> Iterator[int]:
    """It loads the model when a request names it, so it can start before the model is saved."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    flags = ["--host", HOST, "--port", str(port)]
    with open(folder / f"{port}.log", "w+") as log:
        path = os.pathsep.join([str(Path(kvcache.__file__).parents[1]), *sys.path[1:]])
        offline = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": path}
        limit = str(int(COMMANDS[name] * unclaimed_memory()))
        command = [sys.executable, "-c", _LIMITED, limit, *name.split(), *flags]
        process = subprocess.Popen(command, stderr=log, env=offline, cwd=folder)
        try:
            yield port
        except Exception as error:
            error.add_note(f"{name} logged: {Path(log.name).read_text()[-2000:]}")
            raise
        finally:
            process.kill()
            process.wait()


def wait_for(port: int) -> None:
    for _ in range(1200):
        with contextlib.suppress(OSError), socket.create_connection((HOST, port)):
            return
        time.sleep(0.1)
    raise TimeoutError("A server did not start.")


class Turn(NamedTuple):
    wait: float
    text: str
    n_prompt: int
    n_reused: int
    n_generated: int


def ask(port: int, messages: list[dict[str, str]]) -> Turn:
    body = {"model": ".", "messages": messages, "max_tokens": REPLY, "stream": True}
    body["stream_options"] = {"include_usage": True}
    start, wait, text = time.perf_counter(), 0.0, ""
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=120)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                wait, event = wait or time.perf_counter() - start, json.loads(line[5:])
                text += "".join(c["delta"].get("content", "") for c in event["choices"])
    usage = event["usage"]
    n_reused = usage["prompt_tokens_details"]["cached_tokens"]
    return Turn(wait, text, usage["prompt_tokens"], n_reused, usage["completion_tokens"])


def converse(port: int, system: str, texts: list[str]) -> list[Turn]:
    messages, turns = [{"role": "system", "content": system}], []
    for text in texts:
        messages.append({"role": "user", "content": text})
        turns.append(ask(port, messages))
        messages.append({"role": "assistant", "content": turns[-1].text})
    return turns


def team(port: int, system: str, messages: list[list[str]]) -> tuple[list[Turn], float]:
    """All agents' turns, and the seconds that they took together."""
    start = time.perf_counter()
    with ThreadPoolExecutor(len(messages)) as threads:
        turns = [*itertools.chain(*threads.map(lambda m: converse(port, system, m), messages))]
    return turns, time.perf_counter() - start


def figures(port: int, system: str, messages: list[list[str]]) -> tuple[float, float]:
    """The median wait for a first token, and the time per token of all agents, in ms."""
    turns, seconds = team(port, system, messages)
    n_tokens = sum(turn.n_generated for turn in turns)
    return 1e3 * statistics.median(turn.wait for turn in turns), 1e3 * seconds / n_tokens


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        ports = [stack.enter_context(started(name, Path(folder))) for name in COMMANDS]
        texts = Texts()
        save_model(Path(folder), texts.tokenizer)
        system = texts.take(SYSTEM)

        def warm_up(port: int) -> None:
            wait_for(port)
            converse(port, system, ["Hello."])
            team(port, system, first)

        first = [turns[:2] for turns in texts.messages()]
        with ThreadPoolExecutor() as threads:
            list(threads.map(warm_up, ports))
        rounds = []
        for _ in range(repeats(3)):
            messages = texts.messages()
            rounds.append([figures(port, system, messages) for port in ports])
        for i, name, target in ((0, "first token", 2), (1, "time per token of all", 2.1)):
            sides = [[side[i] for side in own] for own in zip(*rounds, strict=True)]
            ours, peer = (statistics.median(side) for side in sides)
            name = f"Eight agents over HTTP, {name}"
            yield Result(name, ours, peer, "ms", target, details={"rounds": sides}, cuda_only=True)

        turns, seconds = team(ports[0], texts.take(SYSTEM), [m[:1] for m in texts.messages()])
        yield Result(
            "Eight agents from a cold start, tokens prefilled",
            sum(turn.n_prompt - turn.n_reused for turn in turns),
            SYSTEM,
            "tok",
            1 / 1.2,
            "of one system prompt's",
            {"seconds": seconds},
        )
