"""Seeded requests from many clients in all protocols: drops, bad bodies, switches, a tight pool.

Every reply is compared with the uncached model, and the server's memory with that after the first
waves. The seed fixes the requests; how they interleave is up to the machine.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from local_server import (
    PATHS,
    Client,
    Reply,
    Uncached,
    finish,
    save_tiny_model,
    server_process,
    text_of,
)
from tqdm import tqdm

MODELS = ("llama", "gemma3_text", "qwen3_5")
POOL_BYTES = 1_200_000  # about nine conversations of the dense model, for all three
WAVES = 10
SETTLED = 2  # waves, after which memory must not grow
LOAD_BYTES = 150_000  # mlx-lm's load_model() alone leaves about 120 KB behind, each time
# glibc keeps what the largest prompt took in each of many heaps, which looks like a slow leak.
ONE_HEAP = {"MALLOC_ARENA_MAX": "1"}
BAD: list[dict[str, Any]] = [
    dict.fromkeys(["prompt", "messages", "input"], ("w3", 4)),
    dict.fromkeys(["prompt", "messages", "input"], ()),
    dict.fromkeys(["prompt", "input"], "w3 " * 20_000)
    | {"messages": [{"role": "user", "content": "w3 " * 20_000}]},
    dict.fromkeys(["max_tokens", "max_output_tokens"], -1),
    {"logit_bias": {"5000": 1}},
    {"temperature": "hot"},
    {"stop": [None], "stop_sequences": [None], "previous_response_id": "a"},
    {"cache_salt": 3},
    {"model": "/no/such/model"},
]
Answer = tuple[str, list[int], Reply, int, bool]


class Agent:
    """Keeps a conversation with each model, and now and then edits it or starts again."""

    def __init__(self, client: Client, folders: dict[str, Path], seed: int, number: int) -> None:
        self.client, self.folders = client, folders
        self.random = random.Random(f"{seed} {number}")
        self.system = random.Random(f"{seed} {number % 3}").choices(range(96), k=40)
        self.salt = [None, "a", "b", None][number % 4]
        self.protocol = [*PATHS, "text"][(number + number // 4) % 4]
        self.histories = {name: list(self.system) for name in folders}
        self.counts: Counter[str] = Counter()
        self.answers: list[Answer] = []
        self.faults: list[str] = []

    def request(self, usual: str) -> None:
        chance, between = self.random.random, self.random.randint
        name = usual if chance() < 0.98 else self.random.choice(MODELS)
        history = self.histories[name]
        if len(history) > 160 or chance() < 0.1:
            del history[between(0, min(len(history), 100)) :]
        history += self.random.choices(range(96), k=between(1, 12))
        prompt, n_tokens, kind = list(history), self.random.choice([1, 3, 6, 12, 24]), chance()
        more: dict[str, Any] = {"model": str(self.folders[name]), "cache_salt": self.salt}
        scored = self.protocol in ("text", "chat")
        more |= {"stream": chance() < 0.4, "logprobs": scored and chance() < 0.7}
        if kind < 0.05:
            self.counts["bad"] += 1
            bad = self.random.choice(BAD)
            reply = finish(self.start([3], 1, more | bad | {"stream": False}))
            if not 400 <= reply.status < 500:
                self.faults.append(f"{reply.status} for {bad!r:.60} over {self.protocol}")
        elif kind < 0.13:
            self.counts["dropped"] += 1
            connection = self.start(prompt, 32_000, more)
            time.sleep(chance() * 0.2)
            connection.close()
        else:
            self.counts[f"answered over {self.protocol}"] += 1
            if not (greedy := kind < 0.9 or not scored):
                more |= {"temperature": 1.0, "seed": between(0, 99), "logprobs": True}
            reply = finish(self.start(prompt, n_tokens, more))
            rendered = prompt if self.protocol == "text" else [1, *prompt, 1]
            self.answers.append((name, rendered, reply, n_tokens, greedy))
            history += rendered[len(prompt) + 1 :] + reply.tokens

    def start(self, prompt: list[int], n_tokens: int, more: dict[str, Any]) -> Any:
        if self.protocol == "text":
            body = {"prompt": text_of(prompt), "max_tokens": n_tokens} | more
            return self.client.send(body | {"stream_options": {"include_usage": True}})
        return self.client.start_chat(self.protocol, text_of(prompt), n_tokens, **more)

    def wave(self, n_requests: int, progress: tqdm) -> None:
        for i in range(n_requests):
            self.request(MODELS[len(MODELS) * i // n_requests])
            progress.update()

    def check(self, uncached: dict[str, Uncached]) -> None:
        for name, prompt, reply, n_tokens, greedy in self.answers:
            fault = uncached[name].fault(prompt, reply, greedy)
            if fault or len(reply.tokens) != n_tokens:
                self.faults.append(f"{name}, {len(prompt)} tokens: {fault or reply.body}")
        self.answers = []


def resident_bytes(pid: int) -> int:
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)]))


def soak(folder: Path, n_requests: int, n_clients: int, seed: int, max_bytes: int) -> list[str]:
    folders = {name: save_tiny_model(folder / name, name) for name in MODELS}
    uncached = {name: Uncached(path) for name, path in folders.items()}
    flags = ["--model", folders[MODELS[0]], "--max-bytes", max_bytes, "--prefill-step-size", 64]
    n_waves = min(WAVES, max(n_requests // n_clients // len(MODELS), 1))
    shares = [len(range(i, n_requests, n_waves * n_clients)) for i in range(n_waves * n_clients)]
    faults, sizes = [], []
    with (
        open(folder / "log", "w") as log,
        server_process(*flags, stderr=log, env=ONE_HEAP) as (client, process),
        ThreadPoolExecutor(n_clients) as threads,
        tqdm(total=n_requests, disable=None) as progress,
    ):
        agents = [Agent(client, folders, seed, number) for number in range(n_clients)]
        for wave in range(n_waves):
            for running in [threads.submit(a.wave, shares.pop(), progress) for a in agents]:
                running.result()
            for agent in agents:
                agent.check(uncached)
            client.ask([3], 1)  # so that the same weights are loaded at every measurement
            now = client.at_rest()
            pools = sum(now[f"bytes {state}"] for state in ("live", "cached", "free"))
            resident = resident_bytes(process.pid)
            unexplained = resident - LOAD_BYTES * now["model_loads_total"]
            sizes.append((now["device_bytes"] - pools, unexplained))
            progress.write(
                f"wave {wave + 1}: pools {pools:,.0f} bytes, other arrays {sizes[-1][0]:,.0f}, "
                f"resident {resident:,} after {now['model_loads_total']:.0f} loads"
            )
            if now["bytes live"] or pools > max_bytes or client.get("/health")[0] != 200:
                faults.append(f"At rest after wave {wave + 1}: {now}")
    (arrays, resident), (last_arrays, last_resident) = sizes[:SETTLED][-1], sizes[-1]
    if last_arrays > arrays + POOL_BYTES / 4 or last_resident > 1.1 * resident:
        faults.append(f"Memory grew from {sizes[:SETTLED][-1]} to {sizes[-1]}.")
    if "Traceback" in (text := (folder / "log").read_text()):
        faults.append(text[text.index("Traceback") :][:3000])
    names = ("pauses", "evictions", "model_loads", "prompt_tokens", "prefilled_tokens")
    counts = sum((agent.counts for agent in agents), Counter())
    print(", ".join(f"{n:,} {kind}" for kind, n in counts.items()))
    print(", ".join(f"{now[f'{name}_total']:,.0f} {name}" for name in names))
    return faults + [fault for agent in agents for fault in agent.faults]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--max-bytes", type=int, default=POOL_BYTES)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        faults = soak(Path(folder), args.requests, args.clients, args.seed, args.max_bytes)
    print(*faults[:20], f"{len(faults)} faults", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
