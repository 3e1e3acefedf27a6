"""Every kernel variant, as MLX generates it for Metal, against emulator/metal_rules.py."""

import itertools
import re

import mlx.core as mx
import pytest
from emulator import metal_rules
from emulator.attention_variants import Variant
from emulator.compiler import compile_kernel
from emulator.generated import recording
from sweeps import one_in

from kvcache.spec.formats import Format
from kvcache.spec.layout import LayerSpec
from kvcache.spec.retention import Global
from kvcache.targets import sources
from kvcache.targets.base import Scoring
from kvcache.targets.kernels import KernelTarget
from kvcache.targets.plan import Plan, RowPlan, Run

DTYPES = [mx.bfloat16, mx.float16, mx.float32]
# Every pair of bit widths with every dtype. Head sizes rotate among them.
SIZES = itertools.cycle([(256, 256), (64, 64), (80, 80), (128, 96), (16, 128)])
FORMATS = [
    Format(dtype, *next(SIZES), *bits)
    for bits in itertools.product([None, 8, 4], repeat=2)
    for dtype in DTYPES
] + [Format(mx.float32, 576, 576), Format(mx.bfloat16, 1, 2), Format(mx.bfloat16, 512, 512, 4, 8)]


@pytest.fixture
def generated(emulated, monkeypatch):
    """A metal target that runs nothing, and the list of sources that it would have compiled."""
    found = []

    monkeypatch.setattr(mx.fast, "metal_kernel", recording(found))
    return KernelTarget("metal"), found


def check_all(found):
    for source in set(found):
        metal_rules.check_variant(source, re.findall(r"\[\[buffer", source), 0)
        metal_rules.check_precedents(source)
        metal_rules.check_names(source)
        metal_rules.check_address_spaces(source)


def launch_layer_kernels(target, record_format):
    spec = LayerSpec(1, record_format, Global())
    keys, values = (
        mx.zeros((1, 1, 1, side.dim), record_format.dtype) for side in record_format.sides
    )
    for table in (None, mx.zeros((1, 8, 1), mx.int32)):
        region = target.paged_region(target.allocate(1, 16, record_format), 0)
        for start, new, sinks in ((1, (keys, values), None), (9000, (None, None), mx.zeros((1,)))):
            plan = Plan(spec, [RowPlan(0, start, 1, 0)], table, 16)
            if target.fuses(spec):
                target.attend(region, plan, Scoring(1.0), keys, *new, sinks)
        target.append(region, plan, keys, values)
        for new, screen in itertools.product([(), (keys, values)], [False, True]):
            target.gather(region, plan, new, screen)
    run = Run(0, 0, 1)
    target.transfer(region.allocation, region.allocation, [(run, run)], 1, record_format)


@pytest.mark.parametrize(
    "record_format",
    one_in(4, FORMATS),
    ids=lambda f: "-".join(str(x) for x in (f.dtype, f.key_dim, f.key_bits, f.value_bits)),
)
def test_layer_kernels(generated, record_format):
    target, found = generated
    launch_layer_kernels(target, record_format)
    assert len(found) >= 5
    check_all(found)


@pytest.mark.parametrize("size", [1, 64], ids=["constant", "device"])
def test_other_kernels(generated, size):
    target, found = generated
    for dtype in DTYPES:
        x = mx.zeros((size,), dtype)
        target.saxpy(1, x, x), target.copy_rows(x, x, 1, 1, 0, range(1)), target.delay(x, 1)
    for dtype in (mx.uint8, mx.uint16, mx.uint32, mx.uint64):
        target.copy(mx.zeros((size,), dtype))
    assert len(found) == 13
    check_all(found)


def test_latent_attention_with_a_softcap(emulated):
    check_all(Variant(Format(mx.float16, 512, 64, 4), 20, latent=True, extras=True).sources())


def test_the_matrix_leaves_out_no_kernel():
    names = {"attend", "merge", "append", "gather", "transfer"}
    names |= {"saxpy", "kv_cache_copy", "delay", "copy"}
    names |= {"group", "score", "select"}  # test_sparse_kernels.py holds these to the rules.
    assert {path.stem for path in sources.FOLDER.glob("*.metal")} == names


def test_the_largest_heads_fit_threadgroup_memory(generated):
    target, found = generated
    launch_layer_kernels(target, Format(mx.float32, 576, 576))
    largest = max(compile_kernel(source).library.threadgroup_bytes() for source in found[:3])
    assert 16 * 1024 < largest <= metal_rules.MAX_THREADGROUP_BYTES


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("threadgroup float* results", "device float* results", "cannot initialize"),
        ("const device int* fields =", "const thread int* fields =", "cannot initialize"),
        ("const device int32_t* plan", "const constant int32_t* plan", "address space"),
        (
            "reinterpret_cast<const device uint4*>",
            "reinterpret_cast<const uint4*>",
            "space|not allowed",
        ),
        ("larger_score(const thread float*", "larger_score(const float*", "no address space"),
        ("float product = 0.0f", "double product = 0.0f", "lacks or reserves"),
        ("float product = 0.0f", "float product = 0.0", "double literal"),
        ("simd_sum(product)", "simd_product_of(product)", "no precedent"),
        ("#define LOG2_E", "#define Limits 1\n#define LOG2_E", "clash"),
        ("namespace kv {", "void helper();\nnamespace kv {", "outside namespace"),
    ],
)
def test_a_planted_fault_is_caught(generated, right, wrong, message):
    target, found = generated
    launch_layer_kernels(target, Format(mx.bfloat16, 64, 64))
    assert right in found[0]
    with pytest.raises(AssertionError, match=message):
        check_all([found[0].replace(right, wrong, 1)])
