import gc
import os
import tempfile
from collections import defaultdict
from dataclasses import replace

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle threads spin.

import quick_mlx  # noqa: F401

# isort: split
import emulator
import mlx.core as mx
import pytest
import sweeps
from hypothesis import HealthCheck, settings
from support import new_cache

import kvcache.storage.table
import kvcache.targets

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
os.environ.pop("KVCACHE_TARGET", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each child compiles the package again.
# Float32 products are otherwise rounded to tf32 on CUDA, in stock attention and in the models.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
_REMEMBERED = tempfile.TemporaryDirectory(prefix="kvcache-tests-")
os.environ["KVCACHE_CACHE_DIR"] = _REMEMBERED.name
kvcache.targets._races = defaultdict(lambda: None)  # No test's target may depend on a timing.
# A self-test for each variant would double what is launched. tests/targets runs them.
kvcache.targets._failures = defaultdict(lambda: None)

_GPU_TARGETS = ("metal", "cuda") if mx.default_device() == mx.gpu else ()
_ON_GPU = [name for name in _GPU_TARGETS if kvcache.targets.available(name)]
KERNEL_TARGETS = [pytest.param(name, id=name) for name in _ON_GPU]
if emulator.USABLE and not _ON_GPU:
    emulator.install()
    # Otherwise MLX's thread takes the core from the test's at every operation that it is handed.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    KERNEL_TARGETS.append(pytest.param("metal", id="emulator"))


def pytest_report_header():
    names = ["ops", *(param.id for param in KERNEL_TARGETS)]
    return f"targets: {', '.join(names)} on {mx.device_info().get('device_name')}"


def pytest_configure(config):
    config.addinivalue_line("markers", "sweep: runs each value of each parameter, not each mix")
    if config.getoption("dist", None) == "load":  # What -n implies.
        config.option.dist = "worksteal"  # Keeps most modules, and their fixtures, in one worker.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Imports make many objects and little garbage.
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)  # After -k, so that the sample is of the cases that were asked for.
def pytest_collection_modifyitems(config, items):
    spare = sweeps.spare_cases(items)
    config.hook.pytest_deselected(items=list(spare))
    items[:] = [item for item in items if item not in spare]
    items.sort(key=lambda item: item.path.name != "test_docs.py")  # Too long to share out last.


def pytest_sessionstart():
    # A run that is meant to cover the kernels must not pass without them.
    wanted = os.environ.get("KVCACHE_TEST_REQUIRE")
    if wanted and wanted not in [param.id for param in KERNEL_TARGETS]:
        pytest.exit(f"KVCACHE_TEST_REQUIRE={wanted}, which is not available here", returncode=1)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Or each collection of garbage walks all that earlier tests have imported and kept."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["ops", *KERNEL_TARGETS])
def target(request, monkeypatch):
    """Every target present. Naming it rules out a silent fallback."""
    monkeypatch.setenv("KVCACHE_TARGET", request.param)
    return request.param


@pytest.fixture(params=KERNEL_TARGETS)
def kernels(request, monkeypatch):
    monkeypatch.setenv("KVCACHE_TARGET", request.param)
    return request.param


@pytest.fixture
def emulated(monkeypatch):
    if "emulator" not in [param.id for param in KERNEL_TARGETS]:
        pytest.skip("needs the emulator, which runs on Linux without a GPU")
    monkeypatch.setenv("KVCACHE_TARGET", "metal")
    return emulator


@pytest.fixture(params=["contiguous", "paged"])
def make(request, target):
    """Builds caches of either placement, on every target."""
    return lambda **options: new_cache(paged=request.param == "paged", **options)


@pytest.fixture
def build():
    """Tiny models, detached afterwards so that no patched module outlives its test."""
    import tiny_models  # Here, so that the other tests run without mlx-lm.

    from kvcache.lm import attach, detach

    models = []

    def builder(name="gemma3_text", attached=False, seed=0, **options):
        models.append(tiny_models.build(name, seed))
        if attached or options:
            attach(models[-1], **options)
        return models[-1]

    yield builder
    for model in models:
        detach(model)


@pytest.fixture
def patched_tables(monkeypatch):
    """Patch even small page tables rather than send them whole."""
    monkeypatch.setattr(kvcache.storage.table, "_SMALL", 0)


@pytest.fixture
def long_calls_fused(many_splits, monkeypatch):
    for name in ("metal", "cuda"):
        target = kvcache.targets._targets[name]
        monkeypatch.setattr(
            target, "tuning", replace(target.tuning, most_queries=64, most_scores=2**16)
        )


@pytest.fixture
def many_splits(patched_tables, monkeypatch):
    """Cut even short rows into splits, and patch page tables."""
    for name in ("metal", "cuda"):
        target = kvcache.targets._targets[name]
        monkeypatch.setattr(target, "tuning", replace(target.tuning, least_split=16, whole_row=0))
