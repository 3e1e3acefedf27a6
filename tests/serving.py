"""Servers on a free loopback port: in a thread of this process, or as the real command."""

import contextlib
import json
import random
import threading
import time
from unittest import mock

from local_server import Client, server_thread

from kvcache.engine.messages import Cancellation
from kvcache.lm.batch_caches import BatchCache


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

    def send_chat(self, messages, **more):
        """The whole reply of a chat completion that succeeds."""
        connection = self.send({"messages": messages} | more, "/v1/chat/completions")
        with contextlib.closing(connection):
            body = json.load(response := connection.getresponse())
        assert response.status == 200, body
        return body

    def pool_bytes(self):
        return sum(pool.nbytes for pool in self.models.budget.pools())


@contextlib.contextmanager
def passes(client):
    """The rows and the tokens of each pass of the loaded model, without its draft's."""
    shapes, forward = [], BatchCache.forward

    def noting(cache, tokens, *args, **kwargs):
        if cache._model.model is client.models.loaded.drivers[0].model:
            shapes.append(tokens.shape)
        return forward(cache, tokens, *args, **kwargs)

    with mock.patch.object(BatchCache, "forward", noting):
        yield shapes


@contextlib.contextmanager
def served(model, *flags, ahead=False):
    """Computing ahead is off, since what is reused would follow how quick a test is."""
    flags += () if ahead else ("--no-compute-ahead",)
    offline = mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with offline, server_thread("--model", model, *flags) as started:
        yield Served(started)


def chat(client, text, max_tokens=8, **options):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(
        model="default_model", messages=messages, max_tokens=max_tokens, temperature=0, **options
    )
