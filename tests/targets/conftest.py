"""Fixtures for what happens once per process, or once per machine."""

import pytest

from kvcache import targets
from kvcache.targets import memo
from kvcache.targets.kernels import KernelTarget


@pytest.fixture
def restart(monkeypatch, tmp_path):
    """Starts on a machine that remembers nothing. Each call stands for a new process there."""
    monkeypatch.setenv(memo.FOLDER_VARIABLE, str(tmp_path / "remembered"))

    def forget():
        for name in ("_failures", "_races", "_tunings"):
            monkeypatch.setattr(targets, name, {})
        for name in ("_warned", "_recalled"):
            monkeypatch.setattr(targets, name, set())

    forget()
    return forget


@pytest.fixture
def automatic(kernels, restart, monkeypatch):
    """A kernel target of the test's own, which is also the automatic choice."""
    runner, untested = KernelTarget(kernels), targets.untested
    monkeypatch.setitem(targets._targets, kernels, runner)
    monkeypatch.setattr(targets, "untested", lambda name: untested(name or kernels))
    monkeypatch.delenv("KVCACHE_TARGET")
    return runner
