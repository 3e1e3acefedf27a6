"""How plans reach the device. CUDA's way is plain MLX, so it runs anywhere."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from attention_pair import Pair
from support import assert_holds, new_cache

from kvcache import targets
from kvcache.targets import cuda_uploads, tuning
from kvcache.targets.base import Allocation
from kvcache.targets.cuda_uploads import CudaUploads
from kvcache.targets.uploads import FIXED_FIELDS, Uploads


def allocation():
    return Allocation(mx.zeros((8,)), mx.zeros((8,)))


@pytest.fixture
def sent(monkeypatch):
    """The lists that were written on the host."""
    found, on_device = [], cuda_uploads._on_device
    monkeypatch.setattr(cuda_uploads, "_on_device", lambda x: found.append(x) or on_device(x))
    cuda_uploads._difference.cache_clear()
    return found


def test_every_plan_arrives_whole_whatever_came_before():
    rng, uploads, owners = random.Random(0), CudaUploads(), [allocation(), allocation()]
    arrived = []
    for _ in range(300):
        # A negative scale's bits are a negative number, so its differences would overflow.
        fixed = [rng.choice([2**31 - 1, -(2**31)]), *[7] * (FIXED_FIELDS - 1)]
        fields = fixed + [rng.choice([0, 1, 2**31 - 1]) for _ in range(rng.choice([2, 2, 2, 5]))]
        arrived.append((uploads.plan(rng.choice(owners), rng.choice("ab"), fields), fields))
    for array, fields in arrived:
        assert array.dtype == mx.int32 and array.tolist() == fields


def test_steady_decoding_writes_one_plan_and_one_difference(sent):
    uploads, owner = CudaUploads(), allocation()
    for start in range(50):
        array = uploads.plan(owner, "attend", [1] * FIXED_FIELDS + [start, 1])
    assert array.tolist()[-2:] == [49, 1]
    assert sent == [[1] * FIXED_FIELDS + [0, 1], [0] * FIXED_FIELDS + [1, 0]]


def test_plans_go_with_their_allocation():
    uploads, owner = CudaUploads(), allocation()
    uploads.plan(owner, "attend", list(range(8)))
    assert len(uploads._latest.plans) == 1
    del owner
    gc.collect()
    assert not uploads._latest.plans


def test_a_plan_that_was_never_launched_holds_up_no_other_thread():
    uploads, owner = CudaUploads(), allocation()
    uploads.plan(owner, "attend", [1] * 8)
    with ThreadPoolExecutor(1) as thread:
        arrived = thread.submit(lambda: uploads.plan(owner, "attend", [1] * 7 + [2]).tolist())
    assert arrived.result() == [1] * 7 + [2]


def test_decoding_on_plans_made_by_difference(kernels, monkeypatch, sent):
    monkeypatch.setattr(targets._targets[kernels], "uploads", CudaUploads())
    pair = Pair(new_cache, n_rows=2, window=12)
    pair.append(5, [5, 2])
    sent.clear()
    for _ in range(30):
        pair.check(1)
    assert 0 < len(sent) < 15
    assert_holds(pair.cache, pair.reference)


def test_the_emulator_runs_metals_own_tuning_and_uploads(emulated):
    target = targets.resolve("metal")
    assert target.tuning == tuning.METAL and type(target.uploads) is Uploads
    pair = Pair(new_cache)
    pair.append(tuning.METAL.whole_row)
    for launches in (["attend"], ["attend", "merge"]):
        emulated.launches.clear()
        pair.check(1)
        assert emulated.launches == launches
