import functools
import gc
import logging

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
def quick_collections():
    """As in the command. A server collects garbage whenever it loads a model."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def no_step_fails(caplog, request):
    """The server recovers from a failed step, which would hide a fault from these tests."""
    caplog.set_level(logging.INFO, "kvcache")
    yield
    errors = [r.getMessage() for r in caplog.get_records("call") if r.exc_info]
    assert not errors or "fails" in request.node.name
