import contextlib
import functools
import logging
from unittest import mock

import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A tiny model's folder, by architecture and seed."""
    from local_server import save_tiny_model

    @functools.cache
    def folder(name="llama", seed=0, **changes):
        return save_tiny_model(tmp_path_factory.mktemp(name), name, seed, **changes)

    return folder


@pytest.fixture(scope="session")
def chatty(tmp_path_factory):
    """The folder of a tiny model with a family's template and markers."""
    from chat_models import save_chat_model

    @functools.cache
    def folder(family, **changes):
        small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
        small |= {"architecture": "llama", "num_attention_heads": 1}
        return save_chat_model(tmp_path_factory.mktemp(family), family, **small | changes)

    return folder


@pytest.fixture(scope="module")
def servers(chatty):
    """A server for each family that is asked for, whose `puppeteer` can script its replies.

    Those come many tokens at a time, unless the request has a seed.
    """
    from chat_models import Puppeteer, scripts_as_drafts
    from serving import served

    with scripts_as_drafts(), contextlib.ExitStack() as stack:

        @functools.cache
        def start(family):
            client = stack.enter_context(served(chatty(family), "--capacity", 3000))
            client.puppeteer = Puppeteer(client.server.engine, chatty(family), family)
            return client

        yield start


@pytest.fixture
def saying(servers):
    """A family's server, whose model will say these things in turn."""

    def scripted(family, *script):
        client = servers(family)
        client.puppeteer.script, client.puppeteer.heard = list(script), []
        client.heard = client.puppeteer.heard
        return client

    return scripted


@pytest.fixture(scope="session")
def check():
    """Asserts that a reply has so many tokens, and is the uncached model's."""
    from local_server import Uncached

    uncached = functools.cache(Uncached)

    def checker(folder, prompt, reply, n_tokens=8, adapter=None, greedy=True):
        assert (reply.status, reply.error, len(reply.tokens)) == (200, "", n_tokens)
        assert uncached(folder, adapter).fault(prompt, reply, greedy) == ""
        return reply

    return checker


@pytest.fixture(scope="module", autouse=True)
def patient_headers():
    """On a busy machine an error would otherwise come now with its status, and now as an event."""
    with mock.patch("kvcache.server.responder.HEADERS_SECONDS", 60):
        yield


@pytest.fixture(scope="session", autouse=True)
def one_probe_for_each_model():
    """Whether a model batches is found once in a server. Here it is found once for all servers."""
    from kvcache.engine import models

    probe, found = models._batches, {}

    def remembered(driver):
        kind = driver.shape()
        return found[kind] if kind in found else found.setdefault(kind, probe(driver))

    with mock.patch.object(models, "_batches", remembered):
        yield


@pytest.fixture(autouse=True)
def no_step_fails(caplog, request):
    """The server recovers from a failed step, which would hide a fault from these tests."""
    caplog.set_level(logging.INFO, "kvcache")
    yield
    errors = [r.getMessage() for r in caplog.get_records("call") if r.exc_info]
    assert not errors or "fails" in request.node.name


@pytest.fixture(scope="session", autouse=True)
def steady_costs():
    """Times would differ from run to run, and with them the drafts."""
    curve = {"tokens": [1, 4, 32, 128], "passes": [1.1, 1.3, 2, 2.5], "replay": 0.02}
    with mock.patch("kvcache.engine.timing.measure", return_value=curve):
        yield
