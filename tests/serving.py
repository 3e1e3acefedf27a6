"""Servers on a free loopback port: in a thread of this process, or as the real command."""

import argparse
import contextlib
import random
import threading
import time
from unittest import mock

from local_server import HOST, Client, server_process

from kvcache.cli import serve
from kvcache.engine.messages import Cancellation
from kvcache.lm.driver import BatchCache
from kvcache.server.serving import Server


def tokens(n, seed=0):
    """Different seeds differ from the first token on."""
    return [2 + seed % 90, *random.Random(seed).choices(range(2, 92), k=n - 1)]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "waited for 30 s"
        time.sleep(0.005)


class Served(Client):
    def __init__(self, server):
        super().__init__(server.port)
        self.server, self.models = server, server.engine.models
        self.inbox = server.engine.scheduler.inbox

    @contextlib.contextmanager
    def held(self):
        """Stops the scheduler between two rounds, so that a test decides what arrives together."""
        scheduler, stopped, go = self.server.engine.scheduler, threading.Event(), threading.Event()
        take = scheduler._take_messages

        def wait(idle):
            stopped.set()
            go.wait()
            return take(False)

        with mock.patch.object(scheduler, "_take_messages", wait):
            self.inbox.put(Cancellation(-1, None))
            assert stopped.wait(60)
            try:
                yield
            finally:
                go.set()

    def together(self, *requests):
        """Starts each (prompt, max_tokens, options), in order, before the scheduler sees any."""
        inbox, connections = self.inbox, []
        with self.held():
            for prompt, max_tokens, more in requests:
                size = inbox.qsize() + 1
                connections.append(self.start(prompt, max_tokens, **more))
                until(lambda size=size: inbox.qsize() >= size)
        return connections

    def pool_bytes(self):
        return sum(pool.nbytes for pool in self.models.budget.pools())


@contextlib.contextmanager
def passes(client):
    """The rows and the tokens of each pass of the loaded model, without its draft's."""
    shapes, forward = [], BatchCache.forward

    def noting(cache, tokens, *args, **kwargs):
        if cache._driver is client.models.loaded.drivers[0]:
            shapes.append(tokens.shape)
        return forward(cache, tokens, *args, **kwargs)

    with mock.patch.object(BatchCache, "forward", noting):
        yield shapes


@contextlib.contextmanager
def served(model, *flags):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    args = parser.parse_args([*map(str, ["--model", model, "--host", HOST, "--port", 0, *flags])])
    started = Server(serve.engine_settings(args), args)
    thread = threading.Thread(target=started.run, daemon=True)
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        thread.start()
        try:
            until(lambda: started.healthy or not thread.is_alive())
            assert started.healthy
            yield Served(started)
            assert thread.is_alive(), "the scheduler died"
        finally:
            started.stop()
            thread.join(60)


@contextlib.contextmanager
def server(model, *flags):
    """The command, with OpenAI's own client."""
    with server_process("--model", model, *flags) as (client, _):
        yield openai_client(client)


def openai_client(client):
    import openai

    url, direct = f"http://{HOST}:{client.port}/v1", openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=url, api_key="none", max_retries=0, timeout=300, http_client=direct
    )


def chat(client, text, max_tokens=8, **options):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(
        model="default_model", messages=messages, max_tokens=max_tokens, temperature=0, **options
    )
