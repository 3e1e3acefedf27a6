"""What reading requests and writing their events costs the decoding loop, with 16 streams.

The same requests go over HTTP from another process, in all three protocols, and straight into the
same engine. The model has almost no width, so Python is its limit, and it feels all that the
server does with Python's lock. Each request has 12 tools and 41 messages, which are in the cache.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from harness import ON_GPU, Result, repeats, sized

sys.path.append(str(Path(__file__).parents[1] / "scripts"))

from chat_models import Puppeteer, save_chat_model
from local_server import PATHS, server_thread

from kvcache.engine import events, relay
from kvcache.server import exchange, responder

STREAMS, REPLY, ROUNDS = 16, sized(200, 8), repeats(3)
LAYERS = 32 if ON_GPU else 2  # A CPU needs as long for 2 as a real step.
_CLIENT = """
import http.client, json, sys
from concurrent.futures import ThreadPoolExecutor

def ask(request):
    link = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
    link.request("POST", *request)
    return link.getresponse().read()

for line in sys.stdin:
    requests = json.loads(line)
    print(len(b"".join(ThreadPoolExecutor(len(requests)).map(ask, requests))), flush=True)
"""


def bodies(protocol: str) -> list[tuple[str, str]]:
    text = Path(textwrap.__file__).read_text(encoding="utf-8")
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in "abcd"}}
    tools = [{"name": f"tool{i}", "description": text[i * 300 :][:300]} for i in range(12)]
    messages = [
        {"role": ("user", "assistant")[i % 2], "content": text[i * 400 :][:400]} for i in range(40)
    ]
    field, limit, tools = {
        "chat": (
            "messages",
            "max_tokens",
            [{"function": t | {"parameters": schema}} for t in tools],
        ),
        "messages": ("messages", "max_tokens", [t | {"input_schema": schema} for t in tools]),
        "responses": (
            "input",
            "max_output_tokens",
            [t | {"type": "function", "parameters": schema} for t in tools],
        ),
    }[protocol]
    common = {"tools": tools, limit: REPLY, "stream": True}
    return [
        (
            PATHS[protocol],
            json.dumps(common | {field: [*messages, {"role": "user", "content": f"{i}"}]}),
        )
        for i in range(STREAMS)
    ]


class Clocks:
    """The processor time of the server's threads. Python's lock is held for no more than that."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._reading: list[float] = []
        self._loop, in_thread, one_round = 0.0, exchange.in_thread, relay.Relay._round

        def timed(work: Callable[[], Any]) -> Any:
            return in_thread(lambda: (work(), self._reading.append(time.thread_time()))[0])

        def noting(own: relay.Relay) -> None:
            self._loop = time.thread_time()
            one_round(own)

        stack.enter_context(mock.patch.object(relay.Relay, "_round", noting))
        for module in (exchange, responder):
            stack.enter_context(mock.patch.object(module, "in_thread", timed))

    def now(self) -> float:
        return self._loop + sum(self._reading)


def directly(engine: Any, requests: list[Any]) -> tuple[float, float]:
    """The seconds, and the processor time."""
    ended, start, busy = threading.Semaphore(0), time.perf_counter(), time.process_time()
    for request in requests:
        engine.submit(request, lambda event: isinstance(event, events.Finished) and ended.release())
    for _ in requests:
        ended.acquire()
    return time.perf_counter() - start, time.process_time() - busy


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        narrow = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
        shape = narrow | {"architecture": "llama", "num_hidden_layers": LAYERS}
        model, clocks = save_chat_model(Path(folder), "qwen", None, 4000, **shape), Clocks(stack)
        flags = ["--model", model, "--window", 16, "--prefill-step-size", 256]
        flags += ["--no-drafts", "--no-compute-ahead"]  # Both sides do the same work.
        server = stack.enter_context(server_thread(*flags, "--prompt-concurrency", STREAMS))
        submit = server.engine.submit
        puppeteer = Puppeteer(server.engine, model, "qwen")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        client = subprocess.Popen([sys.executable, "-c", _CLIENT, str(server.port)], **pipes)
        stack.enter_context(client)

        def over_http(requests: Any) -> tuple[float, float]:
            line, before, start = json.dumps(requests), clocks.now(), time.perf_counter()
            print(line, file=client.stdin, flush=True)
            if not client.stdout.readline():
                raise RuntimeError("The client has failed.")
            return time.perf_counter() - start, clocks.now() - before

        asked = [bodies(list(PATHS)[i % len(PATHS)])[i] for i in range(STREAMS)]
        over_http(asked)
        server.engine.submit, requests = submit, [heard.request for heard in puppeteer.heard]
        rounds = [(*directly(server.engine, requests), *over_http(asked)) for _ in range(ROUNDS)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    alone, busy, served, own = (1e3 * seconds / REPLY for seconds in medians)
    details = {"rounds": rounds, "prompt tokens": len(requests[0].tokens)}
    name, meaning = f"A step of {STREAMS} streams over HTTP", "of the engine's speed alone"
    yield Result(name, served, alone, "ms", 1 / 1.05, meaning, details)
    # On a busy machine the step's time would flatter, and with several cores its processor time.
    meaning = "less than the engine's"
    yield Result(f"{name}, the server's processor time", own, min(alone, busy), "ms", 20, meaning)
